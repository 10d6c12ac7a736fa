//! A [`Retry`] that is cheap to carry, for calls that have no policy. It is checked only once an attempt has failed.

use std::time::Duration;

use super::check::Entry;
use super::input::Input;
use super::set::{Options, Origin};
use super::spec::{Group, Key};
use super::table::{Retry, RetrySettings};

#[derive(Clone, Copy)]
pub(crate) struct CompactRetry {
    rows: [Row; RetrySettings::ROWS.len()],
}

/// The inputs that a [`Retry`] can hold, in two fifths of the room.
#[derive(Clone, Copy)]
enum Row {
    Unset,
    Whole(i64),
    Number(f64),
    Flag(bool),
    Duration(u64, u32),
    /// Its first letter, which tells it from the option's other words.
    Word(u8),
}

impl CompactRetry {
    #[inline(always)]
    pub fn of(retry: &Retry) -> Self {
        let mut rows = [Row::Unset; RetrySettings::ROWS.len()];
        for (row, input) in rows.iter_mut().zip(retry.rows()) {
            *row = match *input {
                Some(Input::Whole(whole)) => Row::Whole(whole),
                Some(Input::Number(number)) => Row::Number(number),
                Some(Input::Flag(flag)) => Row::Flag(flag),
                Some(Input::Duration(span)) => Row::Duration(span.as_secs(), span.subsec_nanos()),
                Some(Input::Text(word, _)) => word.bytes().next().map_or(Row::Unset, Row::Word),
                _ => Row::Unset,
            };
        }
        Self { rows }
    }

    /// `None` unless the code says either way.
    #[inline(always)]
    pub fn idempotent(&self) -> Option<bool> {
        if let Row::Flag(flag) = self.rows[Key::IDEMPOTENT[0].row] { Some(flag) } else { None }
    }

    /// An option that is out of range is handed to `complain`, and has its default.
    pub fn settings(&self, mut complain: impl FnMut(String)) -> RetrySettings {
        let mut options = Options::default();
        let mut add = |inner, input| {
            options.add(Entry { word: "retry", inner, input }, &Origin::BuiltIn, &[]).unwrap_or_else(&mut complain);
        };
        add(None, Input::Flag(true));
        for (row, spec) in self.rows.into_iter().zip(Group::Retry.rows()) {
            let input = match row {
                Row::Unset => None,
                Row::Whole(whole) => Some(Input::Whole(whole)),
                Row::Number(number) => Some(Input::Number(number)),
                Row::Flag(flag) => Some(Input::Flag(flag)),
                Row::Duration(seconds, nanos) => Some(Input::Duration(Duration::new(seconds, nanos))),
                Row::Word(first) => (spec.kind.words().iter())
                    .find(|word| word.bytes().next() == Some(first))
                    .map(|word| Input::Text(word, None)),
            };
            input.into_iter().for_each(|input| add(Some(spec.name), input));
        }
        options.fill(Group::Retry, &Options::default());
        RetrySettings::read(&options)
    }
}
