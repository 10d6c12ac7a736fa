//! This instance's tokens of a quota that a fleet shares.
//!
//! An attempt takes its cost from the local quota as well as from the bucket. Someone else tops the local quota up; whenever that
//! stops, it refills by itself at the instance's share of the rate.

use std::time::Duration;

use super::RateLimiter;
use crate::options::RateLimitSettings;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Wakers;

/// A cost counts as recent for at least this long.
const RECENT: Duration = Duration::from_secs(5);
/// A top-up that is overdue is looked for again this soon.
const OVERDUE: Duration = Duration::from_millis(20);

pub(super) struct LocalQuota {
    /// Negative after a caller has used more than it reserved.
    level: f64,
    /// In tokens a second, for the whole fleet.
    rate: f64,
    burst: f64,
    share: f64,
    updated: Time,
    last: Option<TopUp>,
    /// The largest cost since `costs_since`, and the largest of the last period that had any.
    costs: [u32; 2],
    costs_since: Time,
    /// These two are since the last [`Usage`].
    spent: i64,
    refused: u64,
    /// When the pause ends that a server has asked of this instance.
    hint_ends: Time,
}

/// A shared limit now, and what has happened since it was last asked.
pub(crate) struct Usage {
    pub rate: f64,
    pub burst: f64,
    pub share: f64,
    pub level: f64,
    pub in_sync: bool,
    /// The largest recent cost.
    pub unit: u32,
    /// Net of settling.
    pub spent: i64,
    /// The cost of the attempts that were refused for want of local quota.
    pub refused: u64,
    pub queued: u64,
    pub hint: Duration,
}

/// The fleet's answer to a [`Usage`].
#[derive(Clone, Copy)]
pub(crate) struct TopUp {
    pub tokens: f64,
    /// Any local quota above this is given up.
    pub keep: f64,
    /// The part of the quota to go on with, if no more top-ups come.
    pub share: f64,
    /// The tokens a second that waiters can expect.
    pub pace: f64,
    /// What is left of a pause that a server has asked of any instance.
    pub pause: Duration,
    pub next: Time,
    /// Without another top-up by then, the instance is on its own.
    pub lapses: Time,
}

impl LocalQuota {
    /// Starts on its own, with its share of the `tokens` in the bucket.
    fn new(settings: &RateLimitSettings, share: f64, tokens: f64, now: Time) -> Self {
        let mut quota = Self {
            level: tokens * share,
            rate: 0.0,
            burst: 0.0,
            share,
            updated: now,
            last: None,
            costs: [0, 1],
            costs_since: now,
            spent: 0,
            refused: 0,
            hint_ends: now,
        };
        quota.configure(settings);
        quota
    }

    pub fn configure(&mut self, settings: &RateLimitSettings) {
        let rate = f64::from(settings.rate.unwrap_or(1)) / settings.per.as_secs_f64();
        let burst = f64::from(settings.burst.unwrap_or(1));
        if rate < self.rate || burst < self.burst {
            self.level = self.level.min(burst * self.share);
            self.spent = at_lower_rate(self.spent, self.rate, rate);
        }
        (self.rate, self.burst) = (rate, burst);
    }

    #[inline]
    pub fn advance(&mut self, now: Time) {
        if !self.is_in_sync(now) {
            self.level = self.level_at(now);
        }
        self.updated = now;
    }

    #[inline]
    pub fn is_in_sync(&self, now: Time) -> bool {
        self.last.as_ref().is_some_and(|last| now < last.lapses)
    }

    pub fn level_at(&self, now: Time) -> f64 {
        let alone = now.since(self.last.map_or(self.updated, |last| last.lapses.max(self.updated)));
        let capacity = (self.burst * self.share).max(self.unit().into());
        (self.level + alone.as_secs_f64() * self.rate * self.share).min(capacity).max(self.level)
    }

    pub fn whole_tokens(&self) -> u64 {
        self.level as u64
    }

    fn unit(&self) -> u32 {
        self.costs[0].max(self.costs[1]).clamp(1, self.burst as u32)
    }

    /// Spends the cost, if it is in the local quota and `take` takes it from the bucket too.
    #[inline]
    pub fn take(&mut self, cost: u32, take: impl FnOnce() -> bool) -> bool {
        let taken = self.level >= f64::from(cost) && take();
        if taken {
            self.costs[0] = self.costs[0].max(cost);
            self.adjust(-i64::from(cost));
        }
        taken
    }

    /// Notes an attempt that could not have its tokens at once.
    pub fn miss(&mut self, cost: u32, refused: bool) {
        self.costs[0] = self.costs[0].max(cost);
        if refused && self.level < f64::from(cost) {
            self.refused = self.refused.saturating_add(cost.into());
        }
    }

    /// Returns tokens, or takes more.
    #[inline]
    pub fn adjust(&mut self, tokens: i64) {
        self.level += tokens as f64;
        self.spent = self.spent.wrapping_sub(tokens);
    }

    pub fn hint(&mut self, length: Duration) {
        self.hint_ends = self.hint_ends.max(self.updated + length);
    }

    /// The time until this many tokens can be expected.
    pub fn wait_for(&self, tokens: u64) -> Duration {
        let missing = tokens as f64 - self.level;
        let at = |pace: f64| Duration::try_from_secs_f64(missing / pace).unwrap_or(Duration::MAX);
        match self.last.filter(|_| self.is_in_sync(self.updated)) {
            _ if missing <= 0.0 => Duration::ZERO,
            Some(last) => at(last.pace).max(last.next.since(self.updated)).max(OVERDUE),
            // Rounded up, so that the tokens are there when it is over.
            None => at(self.rate * self.share).saturating_add(Duration::from_nanos(1)),
        }
    }
}

/// Spending that the fleet has not been told of yet, as it counts once the rate has changed. In full it could be
/// minutes of a lower rate.
pub(crate) fn at_lower_rate(spent: i64, old: f64, new: f64) -> i64 {
    if new < old { (spent as f64 * new / old) as i64 } else { spent }
}

impl RateLimiter {
    /// Makes a `shared` limit one of this many that share its quota, unless it is already.
    pub fn share_among(&self, instances: u32) {
        let locked = &mut *self.lock();
        if let (Some(bucket), None) = (locked.preview(), &locked.quota) {
            let share = f64::from(instances).recip();
            locked.quota = Some(Box::new(LocalQuota::new(&locked.settings, share, bucket.tokens(), clock::now())));
        }
    }

    /// `None` unless the limit is shared.
    pub fn usage(&self) -> Option<Usage> {
        self.update(&mut Wakers::default(), |locked, now, _| {
            let quota = locked.quota.as_mut()?;
            if quota.costs[0] > 0 && now.since(quota.costs_since) >= RECENT {
                (quota.costs, quota.costs_since) = ([0, quota.costs[0]], now);
            }
            Some(Usage {
                rate: quota.rate,
                burst: quota.burst,
                share: quota.share,
                level: quota.level,
                in_sync: quota.is_in_sync(now),
                unit: quota.unit(),
                spent: std::mem::take(&mut quota.spent),
                refused: std::mem::take(&mut quota.refused),
                queued: locked.queue.weight(),
                hint: quota.hint_ends.since(now),
            })
        })
    }

    pub fn top_up(&self, top_up: TopUp) {
        self.change(&mut Wakers::default(), |locked, _| {
            if let (Some(bucket), Some(quota)) = (&mut locked.bucket, &mut locked.quota) {
                quota.level = (quota.level + top_up.tokens).min(top_up.keep);
                (quota.share, quota.last) = (top_up.share, Some(top_up));
                bucket.pause(top_up.pause);
            }
        });
    }

    /// Stops waiting for top-ups.
    pub fn go_alone(&self) {
        self.change(&mut Wakers::default(), |locked, _| locked.quota.as_mut().map(|quota| quota.last = None));
    }
}
