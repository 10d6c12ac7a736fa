//! A few of the bucket's tokens, which calls may take without the lock or the exact clock.
//!
//! A batch is good for one tick of the coarse clock. Its tokens stay in the bucket, and whoever next takes the lock ends
//! the batch and charges what was spent, as of the latest moment that it can have been. So the limit is never passed.
//! The bucket can only miss refills by seeming full meanwhile, and no more than the batch. So one that is nearly full
//! issues only a millisecond's worth. On a paused clock a tick is one instant, and nothing is missed.

use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{AtomicU64, Ordering, publish};

/// Relaxed throughout: `left` alone decides who gets a token, and all else happens under the limit's lock.
#[derive(Default)]
pub(super) struct TokenBatch {
    left: AtomicU64,
    /// A reading of [`clock::soon`], which is after every moment of its tick.
    tick: AtomicU64,
}

impl TokenBatch {
    #[inline]
    pub fn take(&self, cost: u32) -> bool {
        let spend = |left: u64| left.checked_sub(cost.into()).filter(|_| left > 0);
        self.left.load(Ordering::Relaxed) > 0
            && self.tick.load(Ordering::Relaxed) == clock::soon().as_nanos()
            && self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }

    /// Under the lock: whether this is the second call to ask in a tick.
    pub fn is_wanted(&self) -> bool {
        let tick = clock::soon().as_nanos();
        let is_same_tick = self.tick.load(Ordering::Relaxed) == tick;
        publish(&self.tick, tick, Ordering::Relaxed);
        is_same_tick
    }

    /// Under the lock, once it is wanted. Returns `tokens`.
    pub fn issue(&self, tokens: u64) -> u64 {
        self.left.swap(tokens, Ordering::Relaxed);
        tokens
    }

    /// Under the lock: the tokens that were left, and a moment after the others were taken.
    pub fn end(&self) -> (u64, Time) {
        (self.left.swap(0, Ordering::Relaxed), Time::from_nanos(self.tick.load(Ordering::Relaxed)))
    }
}
