//! A policy's counters. Each thread adds to its own stripe, and readers sum them.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::priority::Priority;
use crate::base::rejection::RejectionKind;
use crate::runtime::sync::{Stripe, Striped};

/// Why a failure that could be retried was not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// The call had used all of `max`.
    Exhausted,
    /// The policy's retry budget was spent.
    Budget,
    /// The circuit was open.
    CircuitOpen,
    /// The backoff could not have ended before the deadline.
    Deadline,
    /// The server's hint was beyond `max_delay`.
    Hint,
    /// The request was not safe to send twice.
    NotRepeatable,
}

impl StopReason {
    pub(crate) const ALL: [Self; 6] =
        [Self::Exhausted, Self::Budget, Self::CircuitOpen, Self::Deadline, Self::Hint, Self::NotRepeatable];

    /// The reason as metrics spell it, such as `circuit_open`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exhausted => "exhausted",
            Self::Budget => "budget",
            Self::CircuitOpen => "circuit_open",
            Self::Deadline => "deadline",
            Self::Hint => "hint",
            Self::NotRepeatable => "not_repeatable",
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    /// A call that succeeded at its first attempt. It stands for `Succeeded`, `Attempt`, `OtherCall` and `NotShed` in
    /// one write.
    FirstTrySuccess(Priority),
    /// Any other call, counted as soon as it is known to be one.
    OtherCall,
    Succeeded,
    Failed,
    Cancelled,
    Attempt,
    Timeout,
    Retry,
    Hedge,
    Fallback,
    /// An answer that was no first-try success.
    OtherAnswer,
    Rejected(RejectionKind),
    Stopped(StopReason),
    /// A call that a bulkhead or a rate limit refused.
    Shed(Priority),
    /// A call that ended in any other way.
    NotShed(Priority),
}

const REJECTED: usize = 13;
const STOPPED: usize = REJECTED + RejectionKind::ALL.len();
const SHED: usize = STOPPED + StopReason::ALL.len();
const NOT_SHED: usize = SHED + Priority::ALL.len();
const COUNTERS: usize = NOT_SHED + Priority::ALL.len();

impl Counter {
    /// What else a call of this priority counts as, if this is how it ends.
    #[inline(always)]
    pub fn by_priority(self, priority: Priority) -> Option<Self> {
        match self {
            Self::FirstTrySuccess(_) => None,
            Self::Rejected(RejectionKind::BulkheadFull | RejectionKind::RateLimited) => Some(Self::Shed(priority)),
            _ => Some(Self::NotShed(priority)),
        }
    }

    #[inline]
    fn index(self) -> usize {
        match self {
            Self::FirstTrySuccess(priority) => priority as usize,
            Self::Failed => 3,
            Self::Cancelled => 4,
            Self::Attempt => 5,
            Self::Timeout => 6,
            Self::Retry => 7,
            Self::Hedge => 8,
            Self::Fallback => 9,
            Self::OtherAnswer => 10,
            Self::OtherCall => 11,
            Self::Succeeded => 12,
            Self::Rejected(kind) => REJECTED + kind as usize,
            Self::Stopped(reason) => STOPPED + reason as usize,
            Self::Shed(priority) => SHED + priority as usize,
            Self::NotShed(priority) => NOT_SHED + priority as usize,
        }
    }
}

/// Relaxed throughout: each count stands alone, and only ever grows.
pub(crate) struct Counters {
    stripes: Striped<[AtomicU64; COUNTERS]>,
    id: u64,
}

/// The counters' sums at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    counts: [u64; COUNTERS],
    /// Tells a policy that was defined anew, and counts from zero, from one that came back with its counts.
    pub counters_id: u64,
}

impl Counters {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { stripes: Striped::wide(), id: NEXT.fetch_add(1, Ordering::SeqCst) }
    }

    #[inline]
    pub fn add(&self, counter: Counter) {
        self.add_on(Stripe::current(), counter);
    }

    #[inline]
    pub fn add_on(&self, stripe: Stripe, counter: Counter) {
        self.on(stripe)(counter);
    }

    /// What adds to the stripe's counters, for a caller that has several.
    #[inline(always)]
    pub fn on(&self, stripe: Stripe) -> impl Fn(Counter) {
        let owned = self.stripes.owned(stripe);
        move |counter| match owned.map(|counts| &counts[counter.index()]) {
            Some(count) => count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed),
            None => self.add_shared(counter.index(), stripe),
        }
    }

    #[cold]
    #[inline(never)]
    fn add_shared(&self, index: usize, stripe: Stripe) {
        self.stripes.get(stripe)[index].fetch_add(1, Ordering::Relaxed);
    }

    fn sum(&self, index: usize) -> u64 {
        self.stripes.iter().map(|stripe| stripe[index].load(Ordering::Relaxed)).sum()
    }

    /// The first-try successes, and one more count.
    fn first_tries_and(&self, other: Counter) -> u64 {
        let [low, normal, high] = Priority::ALL.map(Counter::FirstTrySuccess);
        let counts = self.stripes.iter().flat_map(|stripe| [low, normal, high, other].map(|one| &stripe[one.index()]));
        counts.map(|count| count.load(Ordering::Relaxed)).sum()
    }

    /// Counts up from one policy to the next.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The calls that the budget may count on.
    pub fn calls(&self) -> u64 {
        self.first_tries_and(Counter::OtherCall)
    }

    /// The attempts that ended in a success or a permanent error.
    pub fn answers(&self) -> u64 {
        self.first_tries_and(Counter::OtherAnswer)
    }

    pub fn totals(&self) -> Totals {
        Totals { counts: std::array::from_fn(|index| self.sum(index)), counters_id: self.id }
    }
}

impl Totals {
    pub fn get(&self, counter: Counter) -> u64 {
        let first_tries = |priority| self.counts[Counter::FirstTrySuccess(priority).index()];
        self.counts[counter.index()]
            + match counter {
                Counter::Succeeded | Counter::Attempt => Priority::ALL.into_iter().map(first_tries).sum(),
                Counter::NotShed(priority) => first_tries(priority),
                _ => 0,
            }
    }
}
