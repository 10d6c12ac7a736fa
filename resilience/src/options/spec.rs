//! What a row of the option table says: an option's name, the values that it accepts and its default.

use std::fmt;

use super::input::Input;
use super::name::{MAX_NAME, name_mistake};
use super::set::Options;
use super::table::*;
use super::value::Value;

/// A group of options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    /// The options that stand outside any group, such as `timeout`.
    Policy,
    Circuit,
    Retry,
    Bulkhead,
    RateLimit,
    Hedge,
    Stream,
    Http,
    Chaos,
}

/// The most rows that a group may have.
pub(super) const MAX_ROWS: usize = 20;

impl Group {
    pub(crate) const ALL: [Self; 9] = [
        Self::Policy,
        Self::Circuit,
        Self::Retry,
        Self::Bulkhead,
        Self::RateLimit,
        Self::Hedge,
        Self::Stream,
        Self::Http,
        Self::Chaos,
    ];

    /// The groups that are state, shared by name.
    pub(crate) const STATES: [Self; 3] = [Self::Circuit, Self::Bulkhead, Self::RateLimit];

    const fn table(self) -> (&'static str, &'static [Spec]) {
        match self {
            Self::Policy => ("policy", PolicySettings::ROWS),
            Self::Circuit => ("circuit", CircuitSettings::ROWS),
            Self::Retry => ("retry", RetrySettings::ROWS),
            Self::Bulkhead => ("bulkhead", BulkheadSettings::ROWS),
            Self::RateLimit => ("rate_limit", RateLimitSettings::ROWS),
            Self::Hedge => ("hedge", HedgeSettings::ROWS),
            Self::Stream => ("stream", StreamSettings::ROWS),
            Self::Http => ("http", HttpSettings::ROWS),
            Self::Chaos => ("chaos", ChaosSettings::ROWS),
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        self.table().0
    }

    pub(crate) const fn rows(self) -> &'static [Spec] {
        self.table().1
    }

    pub(crate) const fn is_state(self) -> bool {
        matches!(self, Self::Circuit | Self::Bulkhead | Self::RateLimit)
    }

    pub(crate) const fn named(word: &str) -> Option<Self> {
        let mut index = 1;
        while index < Self::ALL.len() {
            if same(Self::ALL[index].name(), word) {
                return Some(Self::ALL[index]);
            }
            index += 1;
        }
        None
    }

    pub(crate) const fn find(self, word: &str) -> Option<Key> {
        let rows = self.rows();
        let mut row = 0;
        while row < rows.len() {
            if same(rows[row].name, word) {
                return Some(Key { group: self, row });
            }
            row += 1;
        }
        None
    }

    /// The option that this crate's own code names.
    pub(crate) const fn key(self, word: &str) -> Key {
        self.find(word).expect("the option is in the table")
    }

    pub(crate) fn keys(self) -> impl Iterator<Item = Key> {
        (0..self.rows().len()).map(move |row| Key { group: self, row })
    }
}

/// One option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub(crate) group: Group,
    pub(super) row: usize,
}

impl Key {
    pub(crate) const EXTENDS: Self = Group::Policy.key("extends");
    pub(crate) const IDEMPOTENT: [Self; 2] = [Group::Retry.key("idempotent"), Group::Hedge.key("idempotent")];
    pub(crate) const RATE: Self = Group::RateLimit.key("rate");

    /// The `name` of a state, which is its group's first row.
    pub(crate) const fn name_of(state: Group) -> Self {
        Self { group: state, row: 0 }
    }

    pub(crate) const fn is_name(self) -> bool {
        self.group.is_state() && self.row == 0
    }

    pub(crate) const fn spec(self) -> &'static Spec {
        &self.group.rows()[self.row]
    }

    /// The pieces of the option's full name, such as `retry.max`.
    pub(super) const fn path(self) -> [&'static str; 3] {
        match self.group {
            Group::Policy => ["", "", self.spec().name],
            group => [group.name(), ".", self.spec().name],
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().iter().try_for_each(|piece| f.write_str(piece))
    }
}

/// One row of the table.
pub(crate) struct Spec {
    pub name: &'static str,
    #[cfg_attr(not(feature = "config"), expect(dead_code, reason = "only the schema reads it"))]
    pub doc: &'static str,
    pub kind: Kind,
    pub default: Initial,
}

/// What an option is until something sets it.
pub(crate) enum Initial {
    Is(Input<'static>),
    /// On with this value, and `false` turns it off.
    On(Input<'static>),
    /// Off, and `false` turns it off again.
    Off,
    /// Follows from the rows above it.
    Derived(fn(&Options) -> Option<Value>),
    /// Decided where the option is used.
    Unset,
    /// As `Unset`, and `false` turns it off.
    Auto,
    Required,
}

pub(crate) const FOREVER: &str = "forever";

/// The values that an option accepts.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Count {
        min: u32,
        max: u32,
    },
    Ratio,
    Fraction,
    Factor,
    Duration,
    DurationOrZero,
    /// Or [`FOREVER`].
    CountOrForever,
    DurationOrForever,
    Flag,
    Choice(&'static [&'static str]),
    Name,
    Statuses,
    Methods,
    Header,
}

impl Kind {
    /// The words among its values.
    pub(super) fn words(self) -> &'static [&'static str] {
        match self {
            Self::Choice(words) => words,
            Self::CountOrForever | Self::DurationOrForever => &[FOREVER],
            _ => &[],
        }
    }
}

impl Spec {
    pub(crate) const fn can_be_off(&self) -> bool {
        matches!(self.default, Initial::On(_) | Initial::Off | Initial::Auto)
    }

    pub(super) const fn accepts(&self, input: Input<'_>) -> bool {
        // Every comparison is false for NaN.
        let number = match input {
            Input::Whole(whole) => whole as f64,
            Input::Number(number) => number,
            _ => f64::NAN,
        };
        match (self.kind, input) {
            (_, Input::Flag(false)) if self.can_be_off() => true,
            (Kind::Count { min, max }, _) => number >= min as f64 && number <= max as f64 && number.fract() == 0.0,
            (Kind::CountOrForever | Kind::DurationOrForever, Input::Text(text, None)) => same(text, FOREVER),
            (Kind::CountOrForever, _) => number >= 0.0 && number <= u32::MAX as f64 && number.fract() == 0.0,
            (Kind::Ratio, _) => number > 0.0 && number <= 1.0,
            (Kind::Fraction, _) => number >= 0.0 && number <= 1.0,
            (Kind::Factor, _) => number >= 1.0 && number.is_finite(),
            (Kind::Duration | Kind::DurationOrForever, Input::Duration(span) | Input::Text(_, Some(span))) => {
                !span.is_zero()
            }
            (Kind::DurationOrZero, Input::Duration(_) | Input::Text(_, Some(_))) => true,
            (Kind::Flag, Input::Flag(_)) => true,
            (Kind::Choice(words), Input::Text(text, _)) => any!(word in words => same(word, text)),
            (Kind::Name, Input::Text(text, _)) => name_mistake(text).is_none(),
            (Kind::Statuses, Input::Wholes(codes)) => !any!(code in codes => code < 100 || code > 599),
            (Kind::Methods, Input::Words(words)) => !any!(word in words => !is_token(word)),
            (Kind::Statuses, Input::Words([])) | (Kind::Methods, Input::Wholes([])) => true,
            (Kind::Header, Input::Text(text, _)) => is_token(text),
            _ => false,
        }
    }
}

/// `Iterator::any`, for a `const fn`.
macro_rules! any {
    ($item:ident in $items:expr => $test:expr) => {{
        let mut rest = $items;
        loop {
            let &[$item, ref tail @ ..] = rest else { break false };
            if $test {
                break true;
            }
            rest = tail;
        }
    }};
}
use any;

/// `==`, for a `const fn`.
pub(super) const fn same(left: &str, right: &str) -> bool {
    let (mut left, mut right) = (left.as_bytes(), right.as_bytes());
    loop {
        match (left, right) {
            ([a, left_rest @ ..], [b, right_rest @ ..]) if *a == *b => (left, right) = (left_rest, right_rest),
            ([], []) => return true,
            _ => return false,
        }
    }
}

/// Whether the text can be an HTTP method or header name.
const fn is_token(text: &str) -> bool {
    let plain = !any!(byte in text.as_bytes() => !byte.is_ascii_alphanumeric() && !matches!(byte, b'-' | b'_' | b'.'));
    plain && !text.is_empty() && text.len() <= MAX_NAME
}
