//! How long a policy's calls take, where its registry measures that. Each thread adds to its own stripe.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{Stripe, Striped};

/// With the last bucket and the sum, a stripe fills 128 bytes.
const BOUNDS_IN_MILLIS: [u64; 14] = [1, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 30_000, 60_000];
const BUCKETS: usize = BOUNDS_IN_MILLIS.len() + 1;
/// In microseconds: nanoseconds would overflow within a month at 10,000 calls in flight.
const SUM: usize = BUCKETS;

/// Relaxed throughout: each count stands alone, and only ever grows.
pub(crate) struct Histogram(Striped<[AtomicU64; BUCKETS + 1]>);

impl Histogram {
    pub fn new() -> Self {
        Self(Striped::wide())
    }

    #[inline(never)]
    pub fn add_since(&self, began: Time) {
        let latency = clock::now().since(began);
        let bucket = BOUNDS_IN_MILLIS.partition_point(|&bound| Duration::from_millis(bound) < latency);
        let stripe = self.0.get(Stripe::current());
        stripe[bucket].fetch_add(1, Ordering::Relaxed);
        stripe[SUM].fetch_add((clock::nanos(latency) + 500) / 1_000, Ordering::Relaxed);
    }

    pub fn read(&self) -> Latency {
        let sum =
            |index: usize| self.0.iter().map(|stripe| stripe[index].load(Ordering::Relaxed)).fold(0, u64::wrapping_add);
        Latency { counts: std::array::from_fn(sum), sum: Duration::from_micros(sum(SUM)) }
    }
}

/// How long a policy's calls took, each from its first poll to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Latency {
    counts: [u64; BUCKETS],
    sum: Duration,
}

impl Latency {
    /// The calls that were timed.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The time that they took together, each to the nearest microsecond.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bucket's upper bound, with the calls that took no longer than that and are in no earlier bucket. The last
    /// bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bounds = BOUNDS_IN_MILLIS.into_iter().map(|bound| Some(Duration::from_millis(bound)));
        bounds.chain([None]).zip(self.counts)
    }
}
