//! Values as users write them, before they are checked.

use std::time::Duration;

use super::name::MAX_NAME;
use super::spec::Group;

/// A value as it was written.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// A number without a fraction.
    Whole(i64),
    /// Any other number.
    Number(f64),
    /// `true` or `false`.
    Flag(bool),
    /// A string, and the duration that it spells, if any: durations cannot be parsed in a `const fn`.
    Text(&'a str, Option<Duration>),
    /// A duration.
    Duration(Duration),
    /// A list of small whole numbers.
    Wholes(&'a [u16]),
    /// A list of strings.
    Words(&'a [&'a str]),
    /// A whole group, such as a [`Retry`](crate::Retry): its name and its rows.
    Group(Group, Option<&'a str>, &'a [Option<Input<'static>>]),
    /// Something that no option accepts.
    Other,
}

/// Turns a typed value into an [`Input`] in a `const fn`, where traits cannot: each type has its own inherent `input`.
pub struct Constant<'a, T>(pub(super) &'a T);

/// The types that options take.
#[diagnostic::on_unimplemented(
    message = "an option cannot be a `{Self}`",
    label = "not an option's type",
    note = "options take a `u32`, `f64`, `bool`, `Duration` or `&str`, or a builder type such as `Backoff` or `Retry`"
)]
pub trait OptionType {}

/// Wraps a constant that the attribute was given.
pub const fn constant<T: OptionType>(value: &T) -> Constant<'_, T> {
    Constant(value)
}

macro_rules! scalars {
    ($($type:ty: |$value:ident| $input:expr;)*) => {$(
        impl OptionType for $type {}

        impl Constant<'_, $type> {
            /// The value, as an option's input.
            pub const fn input(self) -> Input<'static> {
                let $value = *self.0;
                $input
            }
        }
    )*};
}

scalars! {
    u32: |value| Input::Whole(value as i64);
    f64: |value| Input::Number(value);
    bool: |value| Input::Flag(value);
    Duration: |value| Input::Duration(value);
    &'static str: |value| Input::Text(value, None);
    &'static [u16]: |value| Input::Wholes(value);
    &'static [&'static str]: |value| Input::Words(value);
}

/// A `T`, or `false` to turn the option off.
#[diagnostic::on_unimplemented(message = "this option takes a `{T}` or `false`, not a `{Self}`")]
pub trait OrOff<T> {
    #[doc(hidden)]
    fn input(self) -> Input<'static>;
}

impl<T> OrOff<T> for bool {
    fn input(self) -> Input<'static> {
        Input::Flag(self)
    }
}

impl OrOff<f64> for f64 {
    fn input(self) -> Input<'static> {
        Input::Number(self)
    }
}

impl OrOff<Duration> for Duration {
    fn input(self) -> Input<'static> {
        Input::Duration(self)
    }
}

/// Text of bounded length that a `const fn` can build. What does not fit is cut at a character.
#[derive(Clone, Copy)]
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

/// A state's name inside a builder type. The spare bytes keep a name that is too long recognisable as one.
pub(super) type Name = Text<{ MAX_NAME + 4 }>;

impl<const N: usize> Text<N> {
    pub(super) const fn new() -> Self {
        Self { bytes: [0; N], len: 0 }
    }

    pub(super) const fn push(&mut self, text: &str) -> &mut Self {
        let (_, free) = self.bytes.split_at_mut(self.len);
        let len = text.floor_char_boundary(free.len());
        free.split_at_mut(len).0.copy_from_slice(text.as_bytes().split_at(len).0);
        self.len += len;
        self
    }

    /// The text so far.
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.len).0) {
            Ok(text) => text,
            Err(_) => "",
        }
    }
}

impl<const N: usize> std::fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_str().fmt(f)
    }
}
