//! A token bucket that is given the time.

use std::time::Duration;

use crate::options::RateLimitSettings;
use crate::runtime::clock::{Time, nanos};

/// A bucket that is nearly full lets a batch have what this many nanoseconds produce.
const BATCH: i128 = 1_000_000;
/// A batch is charged as of a moment within this many nanoseconds of its start.
const LONGEST_BATCH: i128 = 20_000_000;
/// A timer that is on time rings within this many nanoseconds.
const TIMER_SLACK: i128 = 2_000_000;

/// Amounts are in tokens times the nanoseconds of `per`, so that each nanosecond adds exactly `rate`.
#[derive(Clone, Copy)]
pub(super) struct Bucket {
    /// Negative after a caller has used more than it reserved.
    level: i128,
    rate: i128,
    token: i128,
    capacity: i128,
    updated: Time,
    /// The nanoseconds left, at `updated`, of a pause that the server asked for.
    pause: u64,
}

impl Bucket {
    /// A full bucket, or `None` if nothing defines the rate.
    pub fn new(settings: &RateLimitSettings, now: Time) -> Option<Self> {
        let token = i128::from(nanos(settings.per));
        let (rate, capacity) = (i128::from(settings.rate?), i128::from(settings.burst?) * token);
        Some(Self { level: capacity, rate, token, capacity, updated: now, pause: 0 })
    }

    /// Takes over the balance and the pause of the bucket that this one replaces.
    pub fn carry_over(&mut self, old: &Self) {
        let (whole, part) = (old.level / old.token, old.level % old.token);
        self.level = (whole * self.token + part * self.token / old.token).min(self.capacity);
        self.pause = old.pause;
    }

    /// Adds what time has produced. Tokens that are `awaited` would have been taken as they came but for the timer's
    /// coarseness, so that much of them is kept beyond the capacity, until a [`spill`](Self::spill). If the clock has
    /// gone back, time goes on from `now`.
    #[inline]
    pub fn advance(&mut self, now: Time, awaited: bool) {
        let mut elapsed = now.as_nanos().saturating_sub(self.updated.as_nanos());
        if self.pause > 0 {
            let paused = elapsed.min(self.pause);
            (self.level, self.pause, elapsed) = (self.level_after(paused), self.pause - paused, elapsed - paused);
        }
        let room = self.capacity + if awaited { TIMER_SLACK * self.rate } else { 0 };
        self.level = (self.level + i128::from(elapsed) * self.rate).min(room);
        self.updated = now;
    }

    pub fn spill(&mut self) {
        self.level = self.level.min(self.capacity);
    }

    /// The level after this many nanoseconds in which nothing is taken.
    #[inline]
    fn level_after(&self, elapsed: u64) -> i128 {
        (self.level + i128::from(elapsed) * self.rate).min(self.capacity)
    }

    #[inline]
    pub fn can_ever_hold(&self, tokens: u32) -> bool {
        i128::from(tokens) * self.token <= self.capacity
    }

    #[inline]
    pub fn take(&mut self, tokens: u32) -> bool {
        let amount = i128::from(tokens) * self.token;
        let taken = self.level >= amount && self.pause == 0;
        self.level -= if taken { amount } else { 0 };
        taken
    }

    /// The tokens that may go into a batch, if they are enough to be worth one.
    #[inline]
    pub fn batch(&self) -> Option<u64> {
        let stays_below_capacity = self.level + LONGEST_BATCH * self.rate <= self.capacity;
        let amount = if stays_below_capacity { self.level } else { self.level.min(BATCH * self.rate) };
        (stays_below_capacity || BATCH * self.rate >= 4 * self.token).then(|| (amount.max(0) / self.token) as u64)
    }

    pub fn updated(&self) -> Time {
        self.updated
    }

    /// The time until the bucket has given out this many tokens. During a pause it only fills.
    pub fn wait_for(&self, tokens: u64) -> Duration {
        let level = if self.pause > 0 { self.level_after(self.pause) } else { self.level };
        let missing = i128::from(tokens).saturating_mul(self.token).saturating_sub(level).max(0);
        let wait = u64::try_from(missing.unsigned_abs().div_ceil(self.rate.unsigned_abs())).unwrap_or(u64::MAX);
        Duration::from_nanos(wait.saturating_add(self.pause))
    }

    /// Returns tokens, or takes more.
    pub fn adjust(&mut self, tokens: i64) {
        let deepest_debt = -i128::from(u32::MAX) * self.token;
        self.level = (self.level + i128::from(tokens) * self.token).clamp(deepest_debt, self.capacity);
    }

    pub fn pause(&mut self, length: Duration) {
        self.pause = self.pause.max(nanos(length));
    }

    pub fn tokens(&self) -> f64 {
        self.level as f64 / self.token as f64
    }

    /// Whether it is as good as new.
    pub fn is_rested(&self) -> bool {
        self.level == self.capacity && self.pause == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, defaults, ms};
    use crate::options::Group;

    fn after_taking(tokens: u32, rate: u32) -> Bucket {
        let defaults = RateLimitSettings::read(&defaults(Group::RateLimit));
        let mut bucket =
            Bucket::new(&RateLimitSettings { rate: Some(rate), burst: Some(100), ..defaults }, at(0)).unwrap();
        assert!(bucket.take(tokens));
        bucket
    }

    #[test]
    fn a_batch_has_all_unless_the_bucket_could_fill_meanwhile_and_then_a_milliseconds_worth_of_at_least_four() {
        assert_eq!([19, 20].map(|taken| after_taking(taken, 1_000).batch()), [None, Some(80)]);
        assert_eq!([3_999, 4_000].map(|rate| after_taking(0, rate).batch()), [None, Some(4)]);
    }

    #[test]
    fn tokens_that_a_late_timer_would_miss_are_kept_until_a_spill() {
        let mut bucket = after_taking(0, 1_000);
        bucket.advance(at(50), true);
        assert_eq!(bucket.tokens(), 102.0);
        bucket.spill();
        assert_eq!(bucket.tokens(), 100.0);
    }

    #[test]
    fn it_fills_during_a_pause_but_gives_nothing() {
        let mut bucket = after_taking(100, 1_000);
        bucket.pause(ms(30));
        assert_eq!([5, 50].map(|tokens| bucket.wait_for(tokens)), [ms(30), ms(50)]);
        bucket.advance(at(10), false);
        assert_eq!((bucket.tokens(), bucket.take(1)), (10.0, false));
    }
}
