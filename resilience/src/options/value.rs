//! Values that have passed their option's check.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::input::Input;
use super::spec::{FOREVER, Kind};

/// An option's value. Two ways to write one value, such as `1` and `1.0`, are equal.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Count(u32),
    Number(f64),
    Duration(Duration),
    /// It reads as the greatest count or duration.
    Forever,
    /// `false` also stands for an option that is off.
    Flag(bool),
    Text(Arc<str>),
    /// Sorted.
    Statuses(Arc<[u16]>),
    /// Sorted, in capitals.
    Methods(Arc<[String]>),
}

impl Value {
    /// Converts an input that `kind` accepts.
    pub(super) fn new(kind: Kind, input: Input<'_>) -> Self {
        fn set<T: Ord>(items: impl Iterator<Item = T>) -> Arc<[T]> {
            items.collect::<std::collections::BTreeSet<T>>().into_iter().collect()
        }
        match (kind, input) {
            (_, Input::Flag(flag)) => Self::Flag(flag),
            (Kind::CountOrForever | Kind::DurationOrForever, Input::Text(_, None))
            | (Kind::DurationOrForever, Input::Duration(Duration::MAX)) => Self::Forever,
            (Kind::Count { .. } | Kind::CountOrForever, Input::Whole(whole)) => Self::Count(whole as u32),
            (Kind::Count { .. } | Kind::CountOrForever, Input::Number(number)) => Self::Count(number as u32),
            (_, Input::Whole(whole)) => Self::Number(whole as f64),
            (_, Input::Number(number)) => Self::Number(number),
            (Kind::Duration | Kind::DurationOrZero | Kind::DurationOrForever, Input::Text(_, Some(span)))
            | (_, Input::Duration(span)) => Self::Duration(span),
            (_, Input::Text(text, _)) => Self::Text(text.into()),
            (Kind::Statuses, Input::Wholes(codes)) => Self::Statuses(set(codes.iter().copied())),
            (Kind::Methods, Input::Words(words)) => Self::Methods(set(words.iter().map(|word| word.to_uppercase()))),
            // What is left is an empty list, which was read as one of the other type.
            (Kind::Statuses, _) => Self::Statuses([].into()),
            _ => Self::Methods([].into()),
        }
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// As a file would spell it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Number(number) => write!(f, "{number:?}"),
            Self::Duration(span) => write!(f, "\"{}\"", humantime::format_duration(*span)),
            Self::Forever => write!(f, "{FOREVER:?}"),
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Statuses(codes) => write!(f, "{codes:?}"),
            Self::Methods(words) => write!(f, "{words:?}"),
        }
    }
}

/// The type of a setting.
pub(crate) trait FromValue: Sized {
    fn from_value(value: Option<&Value>) -> Option<Self>;
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Option<&Value>) -> Option<Self> {
        Some(T::from_value(value))
    }
}

macro_rules! from_value {
    ($($variant:ident: $type:ty $(| $forever:expr)?,)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Option<&Value>) -> Option<Self> {
                match value? {
                    Value::$variant(value) => Some(Clone::clone(value)),
                    $(Value::Forever => Some($forever),)?
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    Count: u32 | u32::MAX,
    Number: f64,
    Duration: Duration | Duration::MAX,
    Flag: bool,
    Text: Arc<str>,
    Statuses: Arc<[u16]>,
    Methods: Arc<[String]>,
}
