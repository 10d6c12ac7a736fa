//! The recent outcomes of a circuit, in constant memory.

use std::collections::VecDeque;
use std::ops::Range;

use crate::options::CircuitSettings;
use crate::runtime::clock::{Time, nanos};

/// Counted outcomes. One call can be both a failure and slow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub calls: u64,
    pub failures: u64,
    pub slow: u64,
}

impl Totals {
    fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, failures: self.failures + other.failures, slow: self.slow + other.slow }
    }
}

const BUCKETS: usize = 10;

#[derive(Clone)]
pub(super) enum Window {
    /// Newest first. The first bucket covers `width` nanoseconds from `start`.
    Timed { buckets: [Totals; BUCKETS], start: Time, width: u64 },
    /// Oldest first: whether each call failed, and whether it was slow.
    Counted { last: VecDeque<(bool, bool)>, capacity: usize, totals: Totals },
}

impl Window {
    pub fn new(settings: &CircuitSettings, now: Time) -> Self {
        match settings.window_calls {
            Some(calls) => Self::Counted { last: VecDeque::new(), capacity: calls as usize, totals: Totals::default() },
            None => {
                let width = (nanos(settings.window) / BUCKETS as u64).max(1);
                Self::Timed { buckets: Default::default(), start: now, width }
            }
        }
    }

    /// Lets old outcomes expire.
    pub fn advance(&mut self, now: Time) {
        let Self::Timed { buckets, start, width } = self else { return };
        // Threads read the clock before they take the lock, so a small step back is normal. A large one is a new clock.
        if now.as_nanos().saturating_add(*width) < start.as_nanos() {
            *start = now;
        }
        let steps = now.as_nanos().saturating_sub(start.as_nanos()) / *width;
        if steps > 0 {
            let expired = steps.min(BUCKETS as u64) as usize;
            buckets.rotate_right(expired);
            buckets[..expired].fill(Totals::default());
            *start = Time::from_nanos(start.as_nanos() + steps * *width);
        }
    }

    /// Adds outcomes as the newest.
    pub fn add(&mut self, new: Totals) {
        match self {
            Self::Timed { buckets, .. } => buckets[0] = buckets[0].plus(new),
            Self::Counted { last, capacity, totals } => {
                // The order within a batch is not known, so failures and slow calls are spread evenly over it.
                let share = |part: u64, upto: u64| u128::from(part) * u128::from(upto) / u128::from(new.calls);
                for index in 0..new.calls.min(*capacity as u64) {
                    let [failed, slow] =
                        [new.failures, new.slow].map(|part| share(part, index + 1) > share(part, index));
                    if last.len() == *capacity
                        && let Some((failed, slow)) = last.pop_front()
                    {
                        totals.calls -= 1;
                        totals.failures -= u64::from(failed);
                        totals.slow -= u64::from(slow);
                    }
                    last.push_back((failed, slow));
                    *totals = totals.plus(one(failed, slow));
                }
            }
        }
    }

    pub fn totals(&self) -> Totals {
        match self {
            Self::Timed { buckets, .. } => buckets.iter().copied().fold(Totals::default(), Totals::plus),
            Self::Counted { totals, .. } => *totals,
        }
    }

    /// What the totals would be after [`advance`](Self::advance).
    pub fn totals_at(&self, now: Time) -> Totals {
        let &Self::Timed { buckets, start, width } = self else { return self.totals() };
        let mut copy = Self::Timed { buckets, start, width };
        copy.advance(now);
        copy.totals()
    }

    /// The outcomes that expire last, together with any that are added now.
    pub fn newest(&self) -> Totals {
        match self {
            Self::Timed { buckets, .. } => buckets[0],
            Self::Counted { totals, .. } => *totals,
        }
    }

    /// The time during which new outcomes belong with the newest.
    pub fn current(&self) -> Range<Time> {
        match *self {
            Self::Timed { start, width, .. } => start..Time::from_nanos(start.as_nanos().saturating_add(width)),
            Self::Counted { .. } => Time::MIN..Time::MAX,
        }
    }

    /// The same outcomes in a window of another length or kind.
    pub fn reshaped(&self, settings: &CircuitSettings, now: Time) -> Self {
        match self {
            Self::Timed { buckets, start, width } => {
                let start_of = |age: usize| Time::from_nanos(start.as_nanos().saturating_sub(age as u64 * width));
                let mut window = Self::new(settings, start_of(BUCKETS - 1));
                for (age, bucket) in buckets.iter().enumerate().rev() {
                    window.advance(start_of(age));
                    window.add(*bucket);
                }
                window.advance(now);
                window
            }
            Self::Counted { last, .. } => {
                let mut window = Self::new(settings, now);
                last.iter().for_each(|&(failed, slow)| window.add(one(failed, slow)));
                window
            }
        }
    }
}

/// A single outcome.
pub(super) fn one(failed: bool, slow: bool) -> Totals {
    Totals { calls: 1, failures: failed.into(), slow: slow.into() }
}
