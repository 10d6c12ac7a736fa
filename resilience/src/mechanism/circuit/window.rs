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

/// [`Totals`] in less room, since each key has a window. Only successes can come fast enough to need 64 bits.
#[derive(Clone, Copy, Default)]
pub(super) struct Bucket {
    calls: u64,
    failures: u32,
    slow: u32,
}

impl Bucket {
    fn add(&mut self, new: Totals) {
        let Totals { calls, failures, slow } = self.totals().plus(new);
        let [failures, slow] = [failures, slow].map(|count| count.try_into().unwrap_or(u32::MAX));
        *self = Self { calls, failures, slow };
    }

    fn totals(&self) -> Totals {
        Totals { calls: self.calls, failures: self.failures.into(), slow: self.slow.into() }
    }
}

/// Outcomes from before a change of the window's length. They keep their dates, since each move from bucket to bucket
/// would round their age again.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    first: Time,
    /// They all expire by this one.
    last: Time,
    totals: Totals,
}

#[derive(Clone)]
pub(super) enum Window {
    /// The buckets are newest first, and the first covers `width` nanoseconds from `start`. What is `carried` is older,
    /// and oldest first.
    Timed { buckets: [Bucket; BUCKETS], carried: Box<[Batch]>, start: Time, width: u64 },
    /// Oldest first: whether each call failed, and whether it was slow.
    Counted { last: VecDeque<(bool, bool)>, capacity: usize, totals: Totals },
}

impl Window {
    pub fn new(settings: &CircuitSettings, now: Time) -> Self {
        match settings.window_calls {
            Some(calls) => Self::Counted { last: VecDeque::new(), capacity: calls as usize, totals: Totals::default() },
            None => {
                let width = (nanos(settings.window) / BUCKETS as u64).max(1);
                Self::Timed { buckets: Default::default(), carried: Box::default(), start: now, width }
            }
        }
    }

    /// Lets old outcomes expire.
    pub fn advance(&mut self, now: Time) {
        let Self::Timed { buckets, carried, start, width } = self else { return };
        // Threads read the clock before they take the lock, so a small step back is normal. A large one is a new clock.
        if now.as_nanos().saturating_add(*width) < start.as_nanos() {
            *start = now;
            carried.iter_mut().for_each(|batch| (batch.first, batch.last) = (now, now));
        }
        let steps = steps_between(*start, now, *width);
        if steps > 0 {
            let expired = steps.min(BUCKETS as u64) as usize;
            buckets.rotate_right(expired);
            buckets[..expired].fill(Bucket::default());
            *start = Time::from_nanos(start.as_nanos() + steps * *width);
            let oldest = oldest_start(*start, *width);
            carried.iter_mut().filter(|batch| batch.last < oldest).for_each(|batch| batch.totals = Totals::default());
            // Freed only all at once, since a successful call must not allocate.
            if carried.last().is_some_and(|newest| newest.last < oldest) {
                *carried = Box::default();
            }
        }
    }

    /// Adds outcomes as the newest.
    pub fn add(&mut self, new: Totals) {
        match self {
            Self::Timed { buckets, .. } => buckets[0].add(new),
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
            Self::Timed { buckets, carried, .. } => {
                let carried = carried.iter().map(|batch| batch.totals);
                buckets.iter().map(Bucket::totals).chain(carried).fold(Totals::default(), Totals::plus)
            }
            Self::Counted { totals, .. } => *totals,
        }
    }

    /// What the totals would be after [`advance`](Self::advance).
    pub fn totals_at(&self, now: Time) -> Totals {
        let Self::Timed { buckets, carried, start, width } = self else { return self.totals() };
        let steps = steps_between(*start, now, *width);
        let oldest = oldest_start(Time::from_nanos(start.as_nanos() + steps * width), *width);
        let carried = carried.iter().filter(|batch| batch.last >= oldest).map(|batch| batch.totals);
        let own = buckets.iter().map(Bucket::totals).take((BUCKETS as u64).saturating_sub(steps) as usize);
        own.chain(carried).fold(Totals::default(), Totals::plus)
    }

    /// The outcomes that expire last, together with any that are added now.
    pub fn newest(&self) -> Totals {
        match self {
            Self::Timed { buckets, .. } => buckets[0].totals(),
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

    /// The same outcomes in a window of another length or kind. This one must have been advanced to `now`.
    pub fn reshaped(&self, settings: &CircuitSettings, now: Time) -> Self {
        let mut window = Self::new(settings, now);
        match (self, &mut window) {
            (Self::Counted { last, .. }, _) => last.iter().for_each(|&(failed, slow)| window.add(one(failed, slow))),
            (_, Self::Counted { .. }) => self.batches(now).for_each(|batch| window.add(batch.totals)),
            (_, Self::Timed { carried, start, width, .. }) => {
                let oldest = oldest_start(*start, *width);
                *carried = merged(self.batches(now).filter(|batch| batch.last >= oldest), *width);
            }
        }
        window
    }

    /// A timed window's outcomes, oldest first. A bucket's are dated as late as they can be, so that none expires early.
    fn batches(&self, now: Time) -> impl Iterator<Item = Batch> {
        let (buckets, carried, start, width) = match self {
            Self::Timed { buckets, carried, start, width } => (&buckets[..], &carried[..], start.as_nanos(), *width),
            Self::Counted { .. } => Default::default(),
        };
        let own = buckets.iter().map(Bucket::totals).enumerate().rev().map(move |(age, totals)| {
            let last = now.min(Time::from_nanos((start + width - 1).saturating_sub(age as u64 * width)));
            Batch { first: last, last, totals }
        });
        carried.iter().copied().chain(own).filter(|batch| batch.totals.calls > 0)
    }
}

fn steps_between(start: Time, now: Time, width: u64) -> u64 {
    now.as_nanos().saturating_sub(start.as_nanos()) / width
}

/// Outcomes from before then have expired.
fn oldest_start(start: Time, width: u64) -> Time {
    Time::from_nanos(start.as_nanos().saturating_sub((BUCKETS as u64 - 1) * width))
}

/// If they are many, merges the neighbours that fit in one bucket, which bounds their number however many reloads come.
fn merged(batches: impl Iterator<Item = Batch>, width: u64) -> Box<[Batch]> {
    let mut batches = Vec::from_iter(batches);
    let are_many = batches.len() > 2 * BUCKETS;
    batches.dedup_by(|next, batch| {
        let fits = are_many && nanos(next.last.since(batch.first)) < width;
        if fits {
            (batch.last, batch.totals) = (next.last, batch.totals.plus(next.totals));
        }
        fits
    });
    batches.into()
}

/// A single outcome.
pub(super) fn one(failed: bool, slow: bool) -> Totals {
    Totals { calls: 1, failures: failed.into(), slow: slow.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, defaults, ms};
    use crate::options::Group;

    fn settings(millis: u64) -> CircuitSettings {
        CircuitSettings { window: ms(millis), ..CircuitSettings::read(&defaults(Group::Circuit)) }
    }

    #[test]
    fn outcomes_that_are_carried_into_a_shorter_window_expire_by_their_own_dates() {
        let mut window = Window::new(&settings(10_000), at(0));
        for millis in [0, 1_000] {
            window.advance(at(millis));
            window.add(one(true, false));
        }
        let mut window = window.reshaped(&settings(2_000), at(1_000));
        for (millis, calls) in [(2_799, 2), (2_800, 1), (2_999, 1), (3_000, 0)] {
            assert_eq!(window.totals_at(at(millis)).calls, calls);
            window.advance(at(millis));
            assert_eq!(window.totals().calls, calls);
        }
        assert_eq!(window.batches(at(3_000)).count(), 0);
        assert!(matches!(window, Window::Timed { carried, .. } if carried.is_empty()));
    }

    #[test]
    fn more_than_twenty_batches_are_merged_where_they_fit_in_one_bucket() {
        let calls = |count| {
            let batches =
                (0..count).map(|millis| Batch { first: at(millis), last: at(millis), totals: one(false, false) });
            Vec::from_iter(merged(batches, nanos(ms(10))).iter().map(|batch| batch.totals.calls))
        };
        assert_eq!((calls(20), calls(21)), (vec![1; 20], vec![10, 10, 1]));
    }
}
