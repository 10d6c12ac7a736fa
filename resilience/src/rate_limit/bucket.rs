//! A token bucket that is given the time.

use std::time::Duration;

use crate::clock::{Time, nanos};
use crate::options::RateLimitSettings;

/// Amounts are in tokens times the nanoseconds of `per`, so that each nanosecond adds exactly `rate`.
pub(super) struct Bucket {
    /// Negative after a caller has used more than it reserved.
    level: i128,
    rate: i128,
    token: i128,
    capacity: i128,
    updated: Time,
    /// What is left, at `updated`, of a pause that the server asked for.
    pause: Duration,
}

impl Bucket {
    /// A full bucket, or `None` if nothing defines the rate.
    pub fn new(settings: &RateLimitSettings, now: Time) -> Option<Self> {
        let token = i128::from(nanos(settings.per));
        let (rate, capacity) = (i128::from(settings.rate?), i128::from(settings.burst?) * token);
        Some(Self { level: capacity, rate, token, capacity, updated: now, pause: Duration::ZERO })
    }

    /// Takes over the balance and the pause of the bucket that this one replaces.
    pub fn carry_over(&mut self, old: &Self) {
        let (whole, part) = (old.level / old.token, old.level % old.token);
        self.level = (whole * self.token + part * self.token / old.token).min(self.capacity);
        self.pause = old.pause;
    }

    /// If the clock has gone back, time goes on from `now`.
    #[inline]
    pub fn advance(&mut self, now: Time) {
        let elapsed = now.0.saturating_sub(self.updated.0);
        self.level = (self.level + i128::from(elapsed) * self.rate).min(self.capacity);
        if !self.pause.is_zero() {
            self.pause = self.pause.saturating_sub(Duration::from_nanos(elapsed));
        }
        self.updated = now;
    }

    #[inline]
    pub fn can_ever_hold(&self, tokens: u32) -> bool {
        i128::from(tokens) * self.token <= self.capacity
    }

    #[inline]
    pub fn take(&mut self, tokens: u32) -> bool {
        let amount = i128::from(tokens) * self.token;
        let taken = self.level >= amount && self.pause.is_zero();
        self.level -= if taken { amount } else { 0 };
        taken
    }

    /// The time until the bucket has produced this many tokens.
    pub fn wait_for(&self, tokens: u64) -> Duration {
        let missing = i128::from(tokens).saturating_mul(self.token).saturating_sub(self.level).max(0);
        let wait = u64::try_from(missing.unsigned_abs().div_ceil(self.rate.unsigned_abs())).unwrap_or(u64::MAX);
        Duration::from_nanos(wait).max(self.pause)
    }

    /// Returns tokens, or takes more.
    pub fn adjust(&mut self, tokens: i64) {
        let deepest_debt = -i128::from(u32::MAX) * self.token;
        self.level = (self.level + i128::from(tokens) * self.token).clamp(deepest_debt, self.capacity);
    }

    pub fn pause(&mut self, length: Duration) {
        self.pause = self.pause.max(length);
    }

    pub fn tokens(&self) -> f64 {
        self.level as f64 / self.token as f64
    }

    /// Whether it is as good as new.
    pub fn is_rested(&self) -> bool {
        self.level == self.capacity && self.pause.is_zero()
    }
}
