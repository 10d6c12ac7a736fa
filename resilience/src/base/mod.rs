//! The words that everything else speaks in: errors, rejections, verdicts, events and keys.

pub(crate) mod classify;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod failures;
pub(crate) mod key;
pub(crate) mod name;
pub(crate) mod priority;
pub(crate) mod rejection;
