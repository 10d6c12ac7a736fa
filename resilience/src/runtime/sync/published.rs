//! Values that are written under a lock and read without it.

use std::ops::Range;

use super::{AtomicU64, Ordering};
use crate::runtime::clock::Time;

/// A range of time. Relaxed: a reader that races with a change may see an old end with a new one, so each mix must lead
/// it to what was right just before, to what is right just after, or to the lock.
#[derive(Default)]
pub(crate) struct Published([AtomicU64; 2]);

impl Published {
    #[inline]
    pub fn get(&self) -> Range<Time> {
        Time::from_nanos(self.0[0].load(Ordering::Relaxed))..Time::from_nanos(self.0[1].load(Ordering::Relaxed))
    }

    #[inline]
    pub fn set(&self, range: Option<Range<Time>>) {
        let range = range.unwrap_or(Time::MIN..Time::MIN);
        publish(&self.0[0], range.start.as_nanos(), Ordering::Relaxed);
        publish(&self.0[1], range.end.as_nanos(), Ordering::Relaxed);
    }
}

/// Stores, unless nothing changes: a store would take the cache line from every reader.
#[inline]
pub(crate) fn publish(cell: &AtomicU64, value: u64, ordering: Ordering) {
    if cell.load(Ordering::Relaxed) != value {
        cell.store(value, ordering);
    }
}
