//! A [`Retry`] that is cheap to carry, for calls that have no policy. It is checked only once an attempt has failed.

use std::time::Duration;

use super::check::Entry;
use super::input::Input;
use super::set::{Options, Origin};
use super::spec::{Group, Key};
use super::table::{Retry, RetrySettings};

const ROWS: usize = RetrySettings::ROWS.len();

/// The inputs that a [`Retry`] can hold, in a fifth of the room. All zeros is one with nothing set.
#[derive(Clone, Copy)]
pub(crate) struct CompactRetry {
    forms: [Form; ROWS],
    bits: [u64; ROWS],
}

/// What a row's bits stand for.
#[derive(Clone, Copy)]
enum Form {
    Unset,
    Whole,
    Number,
    Flag,
    Nanoseconds,
    /// Its first letter, which tells it from the option's other words.
    Word,
}

impl CompactRetry {
    #[inline(always)]
    pub fn of(retry: &Retry) -> Self {
        let mut compact = Self { forms: [Form::Unset; ROWS], bits: [0; ROWS] };
        for (row, input) in retry.rows().iter().enumerate() {
            (compact.forms[row], compact.bits[row]) = match *input {
                Some(Input::Whole(whole)) => (Form::Whole, whole.cast_unsigned()),
                Some(Input::Number(number)) => (Form::Number, number.to_bits()),
                Some(Input::Flag(flag)) => (Form::Flag, flag.into()),
                Some(Input::Duration(span)) => (Form::Nanoseconds, span.as_nanos().try_into().unwrap_or(u64::MAX)),
                Some(Input::Text(word, _)) => (Form::Word, word.bytes().next().unwrap_or(0).into()),
                _ => (Form::Unset, 0),
            };
        }
        compact
    }

    /// `None` unless the code says either way.
    #[inline(always)]
    pub fn idempotent(&self) -> Option<bool> {
        let row = Key::IDEMPOTENT[0].row;
        matches!(self.forms[row], Form::Flag).then_some(self.bits[row] != 0)
    }

    /// An option that is out of range is handed to `complain`, and has its default.
    pub fn settings(&self, mut complain: impl FnMut(String)) -> RetrySettings {
        let mut options = Options::default();
        let mut add = |inner, input| {
            options.add(Entry { word: "retry", inner, input }, &Origin::BuiltIn, &[]).unwrap_or_else(&mut complain);
        };
        add(None, Input::Flag(true));
        for ((form, bits), spec) in self.forms.into_iter().zip(self.bits).zip(Group::Retry.rows()) {
            let input = match form {
                Form::Unset => None,
                Form::Whole => Some(Input::Whole(bits.cast_signed())),
                Form::Number => Some(Input::Number(f64::from_bits(bits))),
                Form::Flag => Some(Input::Flag(bits != 0)),
                Form::Nanoseconds => Some(Input::Duration(Duration::from_nanos(bits))),
                Form::Word => (spec.kind.words().iter())
                    .find(|word| word.bytes().next().map(u64::from) == Some(bits))
                    .map(|word| Input::Text(word, None)),
            };
            input.into_iter().for_each(|input| add(Some(spec.name), input));
        }
        options.fill(Group::Retry, &Options::default());
        RetrySettings::read(&options)
    }
}
