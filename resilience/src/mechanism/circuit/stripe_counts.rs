//! The successes and the refusals that threads have counted without the lock, and that the machine has not been told of yet.

use crate::runtime::clock::Time;
use crate::runtime::sync::{AtomicU32, AtomicU64, MaybeStriped, Ordering, Stripe, StripeSet};

/// A stripe that has counted this many refuses more until it is enrolled again.
const FULL: u64 = u32::MAX as u64;

/// Relaxed throughout: a count that is read late is collected the next time, and all else happens under the lock.
#[derive(Default)]
struct Count {
    /// The epoch that it counts for, plus one so that none is 0, in the high half; the count in the low half.
    counted: AtomicU64,
    /// The count at the last collection.
    collected: AtomicU64,
    last_success: AtomicU64,
    /// These two wrap.
    refusals: AtomicU32,
    collected_refusals: AtomicU32,
}

pub(super) struct StripeCounts(MaybeStriped<Count>);

#[inline]
fn tag(epoch: u32) -> u64 {
    u64::from(epoch.wrapping_add(1)) << 32
}

impl StripeCounts {
    pub fn new(narrow: bool) -> Self {
        Self(if narrow { MaybeStriped::narrow() } else { MaybeStriped::wide() })
    }

    /// Counts a success, unless the stripe is not enrolled for its epoch.
    #[inline]
    pub fn count(&self, epoch: u32, stripe: Stripe, time: Time) -> bool {
        match self.0.owned(stripe) {
            Some(Count { counted, last_success, .. }) => {
                last_success.store(time.as_nanos(), Ordering::Relaxed);
                let next = next(counted.load(Ordering::Relaxed), epoch);
                next.map(|next| counted.store(next, Ordering::Relaxed)).is_some()
            }
            None => self.count_shared(epoch, stripe, time),
        }
    }

    #[cold]
    #[inline(never)]
    fn count_shared(&self, epoch: u32, stripe: Stripe, time: Time) -> bool {
        let Count { counted, last_success, .. } = self.0.get(stripe);
        last_success.store(time.as_nanos(), Ordering::Relaxed);
        counted.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| next(word, epoch)).is_ok()
    }

    /// Counts a refusal, unless that would make `limit` on the stripe since they were last collected.
    #[inline(always)]
    pub fn count_refusal(&self, stripe: Stripe, limit: u64) -> bool {
        let count = |count: &Count, refusals: u32| {
            let next = refusals.wrapping_add(1);
            let new = next.wrapping_sub(count.collected_refusals.load(Ordering::Relaxed));
            (u64::from(new) < limit.min(FULL)).then_some(next)
        };
        match self.0.owned(stripe) {
            Some(own) => {
                let next = count(own, own.refusals.load(Ordering::Relaxed));
                next.map(|next| own.refusals.store(next, Ordering::Relaxed)).is_some()
            }
            None => {
                let shared = self.0.get(stripe);
                shared.refusals.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| count(shared, word)).is_ok()
            }
        }
    }

    /// Under the lock.
    pub fn collect_refusals(&self) -> u64 {
        let new = |Count { refusals, collected_refusals, .. }: &Count| {
            let (refusals, collected) = (refusals.load(Ordering::Relaxed), collected_refusals.load(Ordering::Relaxed));
            if refusals != collected {
                collected_refusals.store(refusals, Ordering::Relaxed);
            }
            u64::from(refusals.wrapping_sub(collected))
        };
        self.0.iter().map(new).sum()
    }

    /// Under the lock: the successes since the last collection, and the time of the latest.
    pub fn collect(&self, enrolled: StripeSet) -> (u64, Time) {
        let new = |count: &Count| {
            let counted = count.counted.load(Ordering::Relaxed);
            let new = counted - count.collected.load(Ordering::Relaxed);
            if new > 0 {
                count.collected.store(counted, Ordering::Relaxed);
            }
            (new, if new > 0 { count.last_success.load(Ordering::Relaxed) } else { 0 })
        };
        let (sum, latest) = self.0.among(enrolled).map(new).fold((0, 0), |all, one| (all.0 + one.0, all.1.max(one.1)));
        (sum, Time::from_nanos(latest))
    }

    /// Under the lock, just after a collection, on the stripe's own thread: lets it count for this epoch.
    pub fn enrol(&self, stripe: Stripe, epoch: u32, enrolled: &mut StripeSet) {
        let count = self.0.get(stripe);
        let is_full = count.collected.load(Ordering::Relaxed) == tag(epoch) + FULL;
        if !self.0.is_in(*enrolled, stripe) || is_full {
            // A swap, since loom cannot order a plain store against another thread's update of a shared stripe.
            count.counted.swap(tag(epoch), Ordering::Relaxed);
            count.collected.store(tag(epoch), Ordering::Relaxed);
            self.0.add_to(enrolled, stripe);
        }
    }
}

#[inline]
fn next(word: u64, epoch: u32) -> Option<u64> {
    (word.wrapping_sub(tag(epoch)) < FULL).then(|| word + 1)
}
