//! Checks options against the table: each alone, then against each other.

use std::time::Duration;

use super::input::Input;
use super::mistake::{Message, Mistake};
use super::spec::{Group, Initial, Key, MAX_ROWS};
use super::table::ORDERED;

/// One thing that a user wrote: `word`, `word = input` or `word(inner = input)`. A bare word's input is `true`.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// A group, or an option outside any group.
    pub word: &'a str,
    /// An option of that group.
    pub inner: Option<&'a str>,
    /// The value.
    pub input: Input<'a>,
}

/// What an entry sets, by row.
type Rows<'a> = [Option<Input<'a>>; MAX_ROWS];

impl<'a> Entry<'a> {
    /// The group that the entry is about, and the values that it gives, all of them in range.
    pub(super) const fn check(self) -> Result<(Group, Rows<'a>), Mistake<'a>> {
        let mut rows: Rows<'a> = [None; MAX_ROWS];
        let group = match (Group::named(self.word), self.inner) {
            (Some(Group::Chaos), _) if !cfg!(feature = "chaos") => return Err(Mistake::NoChaos),
            (Some(group), None) => {
                match self.input {
                    Input::Flag(true) => {}
                    Input::Text(..) if group.is_state() => rows[0] = Some(self.input),
                    Input::Group(given, name, given_rows) if given as u8 == group as u8 => {
                        rows.split_at_mut(given_rows.len()).0.copy_from_slice(given_rows);
                        if let Some(name) = name {
                            rows[0] = Some(Input::Text(name, None));
                        }
                    }
                    _ => return Err(Mistake::NotAValue(group)),
                }
                group
            }
            (Some(group), Some(inner)) => match group.find(inner) {
                Some(key) => {
                    rows[key.row] = Some(self.input);
                    group
                }
                None => return Err(Mistake::Unknown(group, inner)),
            },
            (None, inner) => match (Group::Policy.find(self.word), inner) {
                (Some(key), None) => {
                    rows[key.row] = Some(self.input);
                    Group::Policy
                }
                (Some(key), Some(_)) => return Err(Mistake::NotAGroup(key)),
                (None, _) => return Err(Mistake::Unknown(Group::Policy, self.word)),
            },
        };
        let specs = group.rows();
        let mut row = 0;
        while row < specs.len() {
            if let Some(input) = rows[row]
                && !specs[row].accepts(input)
            {
                return Err(Mistake::OutOfRange(Key { group, row }));
            }
            row += 1;
        }
        Ok((group, rows))
    }
}

/// As much of a set of options as it takes to tell whether they fit together.
pub(super) struct Outline {
    groups: [bool; Group::ALL.len()],
    /// For each option that is set: its duration, if it is one.
    set: [[Option<Option<Duration>>; MAX_ROWS]; Group::ALL.len()],
}

impl Outline {
    pub(super) const EMPTY: Self =
        Self { groups: [false; Group::ALL.len()], set: [[None; MAX_ROWS]; Group::ALL.len()] };

    pub(super) const fn add_group(&mut self, group: Group) {
        self.groups[group as usize] = true;
    }

    pub(super) const fn add(&mut self, key: Key, duration: Option<Duration>) {
        self.set[key.group as usize][key.row] = Some(duration);
    }

    const fn has(&self, key: Key) -> bool {
        self.set[key.group as usize][key.row].is_some()
    }

    const fn duration(&self, key: Key) -> Option<Duration> {
        match (self.set[key.group as usize][key.row], &key.spec().default) {
            (Some(duration), _) => duration,
            (None, Initial::Is(Input::Duration(duration))) => Some(*duration),
            (None, _) => None,
        }
    }

    pub(super) const fn mistake(&self) -> Option<Mistake<'static>> {
        if self.groups[Group::Hedge as usize] && self.groups[Group::Retry as usize] {
            return Some(Mistake::HedgeWithRetry);
        }
        // A named limit may get its rate elsewhere.
        if self.groups[Group::RateLimit as usize] && !self.has(Key::RATE) && !self.has(Key::name_of(Group::RateLimit)) {
            return Some(Mistake::Missing(Key::RATE));
        }
        let mut pairs = ORDERED.as_slice();
        while let &[(lower, upper), ref rest @ ..] = pairs {
            if let (Some(low), Some(high)) = (self.duration(lower), self.duration(upper))
                && low.as_nanos() > high.as_nanos()
            {
                return Some(Mistake::Exceeds { lower, upper, lower_is_default: !self.has(lower) });
            }
            pairs = rest;
        }
        None
    }
}

/// The attribute's own options, which the macro takes out before the rest come here.
const CODE_ONLY: &[&str] =
    &["policy", "key", "cost", "priority", "classify", "on_reject", "on_retry", "fallback", "crate"];

const NOT_A_CONSTANT: &str =
    ". Write a literal, with text in quotes, or a constant; for a value known only at run time, use `Policy::builder`";

/// The first mistake in an attribute, with the index of the entry to point at.
pub type Finding = Option<(usize, Message)>;

/// Checks an attribute's entries, at compile time.
pub const fn check_attribute(entries: &[Entry<'_>]) -> Finding {
    let mut outline = Outline::EMPTY;
    // Which entry set each option, and, in the last column, which first named each group.
    let mut sources = [[0; MAX_ROWS + 1]; Group::ALL.len()];
    let mut index = 0;
    while index < entries.len() {
        let (group, rows) = match entries[index].check() {
            Ok(checked) => checked,
            Err(mistake) => {
                let mut message = mistake.message(CODE_ONLY);
                if let (Input::Other, Mistake::OutOfRange(_) | Mistake::NotAValue(_)) = (entries[index].input, mistake)
                {
                    message.push(NOT_A_CONSTANT);
                }
                return Some((index, message));
            }
        };
        if !outline.groups[group as usize] {
            outline.add_group(group);
            sources[group as usize][MAX_ROWS] = index;
        }
        let (mut row, len) = (0, group.rows().len());
        while row < len {
            if let Some(input) = rows[row] {
                let duration = match input {
                    Input::Duration(duration) => Some(duration),
                    Input::Text(_, duration) => duration,
                    _ => None,
                };
                outline.add(Key { group, row }, duration);
                sources[group as usize][row] = index;
            }
            row += 1;
        }
        index += 1;
    }
    // The parent may have what is missing here.
    let mistake = match outline.mistake() {
        Some(Mistake::Missing(_)) if outline.has(Key::EXTENDS) => return None,
        Some(mistake) => mistake,
        None => return None,
    };
    let (group, column) = match mistake {
        Mistake::Exceeds { upper: key, lower_is_default: true, .. } | Mistake::Exceeds { lower: key, .. } => {
            (key.group, key.row)
        }
        Mistake::Missing(key) => (key.group, MAX_ROWS),
        _ => (Group::Hedge, MAX_ROWS),
    };
    Some((sources[group as usize][column], mistake.message(CODE_ONLY)))
}
