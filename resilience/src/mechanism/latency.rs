//! How long a policy's calls take, where its registry measures that. Each thread adds to its own stripe.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{Stripe, Striped};

pub(crate) const BOUNDS_IN_MILLIS: [u64; 14] =
    [1, 5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 30_000, 60_000];
pub(crate) const BUCKETS: usize = BOUNDS_IN_MILLIS.len() + 1;

/// Relaxed throughout: each count stands alone, and only ever grows.
#[derive(Default)]
struct Bucket {
    calls: AtomicU64,
    /// Nanoseconds would overflow within a month at 10,000 calls in flight.
    micros: AtomicU64,
}

pub(crate) struct Histogram(Striped<[Bucket; BUCKETS]>);

impl Histogram {
    pub fn new() -> Self {
        Self(Striped::wide())
    }

    #[inline(never)]
    pub fn add_since(&self, began: Time) {
        let latency = clock::now().since(began);
        let bucket = BOUNDS_IN_MILLIS.partition_point(|&bound| Duration::from_millis(bound) < latency);
        let Bucket { calls, micros } = &self.0.get(Stripe::current())[bucket];
        calls.fetch_add(1, Ordering::Relaxed);
        micros.fetch_add((clock::nanos(latency) + 500) / 1_000, Ordering::Relaxed);
    }

    pub fn read(&self) -> Latency {
        let sums = |part: fn(&Bucket) -> &AtomicU64| {
            let of_stripes =
                |index: usize| self.0.iter().map(move |stripe| part(&stripe[index]).load(Ordering::Relaxed));
            std::array::from_fn(|index| of_stripes(index).fold(0, u64::wrapping_add))
        };
        Latency { counts: sums(|bucket| &bucket.calls), micros: sums(|bucket| &bucket.micros) }
    }
}

/// How long a policy's calls took, each from its first poll to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Latency {
    counts: [u64; BUCKETS],
    /// The time that the calls of each bucket took together.
    pub(crate) micros: [u64; BUCKETS],
}

impl Latency {
    /// The calls that were timed.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The time that they took together, each to the nearest microsecond.
    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.micros.into_iter().fold(0, u64::wrapping_add))
    }

    /// Each bucket's upper bound, with the calls that took no longer than that and are in no earlier bucket. The last
    /// bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bounds = BOUNDS_IN_MILLIS.into_iter().map(|bound| Some(Duration::from_millis(bound)));
        bounds.chain([None]).zip(self.counts)
    }
}
