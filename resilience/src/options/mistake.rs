//! What can be wrong with options, and the words for it.

use super::input::Text;
use super::name::MAX_NAME;
use super::spec::{Group, Initial, Key, Kind};

/// The text of a mistake.
pub type Message = Text<512>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mistake<'a> {
    Unknown(Group, &'a str),
    OutOfRange(Key),
    /// A group was given a value in place of options.
    NotAValue(Group),
    /// An option was given options in place of a value.
    NotAGroup(Key),
    Missing(Key),
    Exceeds {
        lower: Key,
        upper: Key,
        lower_is_default: bool,
    },
    HedgeWithRetry,
    NoChaos,
}

impl Mistake<'_> {
    /// `also` lists the words that the caller itself accepts outside any group.
    pub(crate) const fn message(self, also: &[&'static str]) -> Message {
        let mut message = Message::new();
        match self {
            Self::Unknown(group, word) => message.unknown(group, word, also),
            Self::OutOfRange(key) => message.key(key).push(" must be ").accepted(key),
            Self::NotAValue(group) => {
                let what =
                    if group.is_state() { " takes a name, or options such as " } else { " takes options, such as " };
                message.word(group.name()).push(what).word(group.rows()[group.is_state() as usize].name)
            }
            Self::NotAGroup(key) => message.key(key).push(" has no options of its own: set it to ").accepted(key),
            Self::Missing(key) => message.key(key).push(" is required: set it to ").accepted(key),
            Self::Exceeds { lower, upper, lower_is_default } => {
                message.key(lower).push(if lower_is_default { ", at its default," } else { "" });
                message.push(" must not exceed ").key(upper).push(": lower the one or raise the other")
            }
            Self::HedgeWithRetry => message.push("`hedge` cannot be combined with `retry`: keep one of them"),
            Self::NoChaos => message.push("`chaos` needs the `chaos` feature of the `resilience` crate"),
        };
        message
    }
}

impl Message {
    const fn word(&mut self, word: &str) -> &mut Self {
        self.push("`").push(word.split_at(word.floor_char_boundary(64)).0).push("`")
    }

    const fn key(&mut self, key: Key) -> &mut Self {
        let [group, dot, name] = key.path();
        self.push("`").push(group).push(dot).push(name).push("`")
    }

    const fn number(&mut self, number: u32) -> &mut Self {
        if number >= 10 {
            self.number(number / 10);
        }
        self.push("0123456789".split_at(number as usize % 10).1.split_at(1).0)
    }

    const fn list(&mut self, words: &[&str], quote: &str) -> &mut Self {
        let mut index = 0;
        while index < words.len() {
            let separator = if index + 1 == words.len() { " or " } else { ", " };
            self.push(if index == 0 { "" } else { separator }).push(quote).push(words[index]).push(quote);
            index += 1;
        }
        self
    }

    const fn accepted(&mut self, key: Key) -> &mut Self {
        match key.spec().kind {
            Kind::Count { min, max } => self.push("a whole number from ").number(min).push(" to ").number(max),
            Kind::Ratio => self.push("a number above 0 and at most 1"),
            Kind::Fraction => self.push("a number from 0 to 1"),
            Kind::Factor => self.push("a finite number of at least 1"),
            Kind::Duration => self.push(r#"a duration above 0 with its unit, such as "250ms", "1.5s" or "2m""#),
            Kind::DurationOrZero => self.push(r#"a duration with its unit, such as "0s", "250ms" or "2m""#),
            Kind::CountOrForever => self.push("a whole number from 0 to ").number(u32::MAX).push(r#", or "forever""#),
            Kind::DurationOrForever => self.push(r#"a duration above 0 with its unit, such as "10m", or "forever""#),
            Kind::Flag => self.push("true or false"),
            Kind::Choice(words) => self.list(words, "\""),
            Kind::Name => {
                self.push("a name of 1 to ").number(MAX_NAME as u32).push(" bytes, with no space at either end")
            }
            Kind::Statuses => self.push("a list of statuses from 100 to 599, such as [502, 503]"),
            Kind::Methods => self.push(r#"a list of methods, such as ["GET", "PUT"]"#),
            Kind::Header => self.push(r#"a header's name, such as "Idempotency-Key""#),
        };
        self.push(if matches!(key.spec().default, Initial::On(_) | Initial::Auto) {
            ", or false to turn it off"
        } else {
            ""
        })
    }

    const fn unknown(&mut self, group: Group, word: &str, also: &[&'static str]) -> &mut Self {
        let top = matches!(group, Group::Policy);
        self.push("unknown option ").word(word);
        if !top {
            self.push(" in ").word(group.name());
        }

        let mut known = [""; 32];
        let mut len = 0;
        while len < group.rows().len() {
            known[len] = group.rows()[len].name;
            len += 1;
        }
        let mut index = 0;
        while index < Group::ALL.len() {
            let other = Group::ALL[index];
            if let Some(key) = other.find(word) {
                return self.push(": did you mean ").key(key).push(if index == 0 {
                    ", outside the group?"
                } else {
                    "?"
                });
            }
            if top && index > 0 {
                known[len] = other.name();
                len += 1;
            }
            index += 1;
        }
        if top {
            known.split_at_mut(len).1.split_at_mut(also.len()).0.copy_from_slice(also);
            len += also.len();
        }

        let known = known.split_at(len).0;
        match nearest(word, known) {
            Some(near) => self.push(": did you mean ").word(near).push("?"),
            None => self.push(": expected ").list(known, "`"),
        }
    }
}

/// The known word that `word` is most likely a slip for.
pub(crate) const fn nearest<'a>(word: &str, mut known: &[&'a str]) -> Option<&'a str> {
    let mut best = None;
    let mut limit = word.len() / 3 + 1;
    while let [candidate, rest @ ..] = known {
        let mut distance = edit_distance(word.as_bytes(), candidate.as_bytes());
        // `max_retries` for `max`, or `circuit_breaker` for `circuit`.
        if best.is_none() && distance > limit && distance == word.len().abs_diff(candidate.len()) && word.len() > 2 {
            distance = limit;
        }
        if distance < limit || (distance == limit && best.is_none()) {
            (best, limit) = (Some(*candidate), distance);
        }
        known = rest;
    }
    best
}

/// Levenshtein distance, ignoring case. No crate offers it as a `const fn`.
pub(crate) const fn edit_distance(left: &[u8], right: &[u8]) -> usize {
    const LONGEST: usize = 64;
    if left.len() >= LONGEST || right.len() >= LONGEST {
        return usize::MAX;
    }
    let mut row = [0; LONGEST];
    let mut i = 0;
    while i <= left.len() {
        let (mut j, mut diagonal) = (0, 0);
        while j <= right.len() {
            let mut cost = i + j;
            if i > 0 && j > 0 {
                let neighbour = if row[j] < row[j - 1] { row[j] } else { row[j - 1] };
                cost = diagonal + !left[i - 1].eq_ignore_ascii_case(&right[j - 1]) as usize;
                if neighbour + 1 < cost {
                    cost = neighbour + 1;
                }
            }
            (diagonal, row[j]) = (row[j], cost);
            j += 1;
        }
        i += 1;
    }
    row[right.len()]
}
