//! A failure's kind: short, fixed text with no user data, such as `ConnectionRefused` or `HTTP 503`.
//!
//! Kinds are interned in a table of fixed size, so that one fits in the spare bytes of a verdict or a call.

use std::fmt;
use std::hash::BuildHasher;
use std::io::Write;
use std::num::NonZeroU16;
use std::sync::OnceLock;

use crate::base::rejection::RejectionKind;

const LONGEST: usize = 64;
const SLOTS: usize = 2_048;
const MOST_PROBES: usize = 32;
const BUILT_IN: [&str; 12] = [
    "other",
    "timeout",
    "stalled",
    "panic",
    "bad_value",
    "broken_stream",
    "injected",
    "circuit_open",
    "bulkhead_full",
    "rate_limited",
    "unknown_policy",
    "no_replicas",
];

static INTERNED: [OnceLock<Box<str>>; SLOTS] = [const { OnceLock::new() }; SLOTS];

/// Its place among the built-in kinds and then the interned ones, from 1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FailureKind(NonZeroU16);

impl FailureKind {
    /// Stands for any kind that there is no room for.
    pub const OTHER: Self = Self::at(0);
    pub const TIMEOUT: Self = Self::at(1);
    pub const STALLED: Self = Self::at(2);
    pub const PANIC: Self = Self::at(3);
    /// An `Ok` that `classify` has judged a failure.
    pub const BAD_VALUE: Self = Self::at(4);
    pub const BROKEN_STREAM: Self = Self::at(5);

    const fn at(index: usize) -> Self {
        Self(NonZeroU16::MIN.saturating_add(index as u16))
    }

    pub fn named(name: &str) -> Self {
        let name = &name[..name.floor_char_boundary(LONGEST)];
        if let Some(index) = BUILT_IN.iter().position(|known| *known == name) {
            return Self::at(index);
        }
        let first = foldhash::fast::FixedState::default().hash_one(name) as usize % SLOTS;
        let mut slots = (first..first + MOST_PROBES).map(|slot| slot % SLOTS);
        let slot = slots.find(|slot| **INTERNED[*slot].get_or_init(|| name.into()) == *name);
        slot.map_or(Self::OTHER, |slot| Self::at(BUILT_IN.len() + slot))
    }

    /// It allocates only for a kind that is new.
    pub fn spelt(name: fmt::Arguments<'_>) -> Self {
        let mut buffer = [0; LONGEST];
        let mut free = &mut buffer[..];
        // What does not fit is cut off.
        let _ = free.write_fmt(name);
        let length = LONGEST - free.len();
        Self::named(buffer[..length].utf8_chunks().next().map_or("", |chunk| chunk.valid()))
    }

    pub fn of_type<E: ?Sized>() -> Self {
        Self::spelt(format_args!("{}", ShortName(std::any::type_name::<E>())))
    }

    #[inline]
    pub fn of_rejection(kind: RejectionKind) -> Self {
        match kind {
            RejectionKind::TimedOut | RejectionKind::DeadlineExceeded => Self::TIMEOUT,
            RejectionKind::Injected => Self::at(6),
            RejectionKind::CircuitOpen => Self::at(7),
            RejectionKind::BulkheadFull => Self::at(8),
            RejectionKind::RateLimited => Self::at(9),
            RejectionKind::UnknownPolicy => Self::at(10),
            RejectionKind::NoReplicas => Self::at(11),
        }
    }

    pub fn as_str(self) -> &'static str {
        let index = usize::from(self.0.get() - 1);
        let interned = || INTERNED[index - BUILT_IN.len()].get().map_or("", |name| &**name);
        BUILT_IN.get(index).copied().unwrap_or_else(interned)
    }
}

impl fmt::Debug for FailureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// A type's name without its modules. A bare `Error` would say nothing, so that keeps its crate.
struct ShortName(&'static str);

impl fmt::Display for ShortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.split_inclusive(['<', '>', ' ', '&', '(', '[']).try_for_each(|part| {
            let (Some((krate, _)), Some((_, name))) = (part.split_once("::"), part.rsplit_once("::")) else {
                return f.write_str(part);
            };
            let is_bare = name.trim_end_matches(|letter: char| !letter.is_alphanumeric()) == "Error";
            if is_bare && !matches!(krate, "core" | "std") { write!(f, "{krate}::{name}") } else { f.write_str(name) }
        })
    }
}
