//! This instance's tokens of a quota that a fleet shares.
//!
//! An attempt takes its cost from the local quota as well as from the bucket. Someone else tops the local quota up; whenever that
//! stops, it refills by itself at the instance's share of the rate.
//!
//! A key's quota *rests* while the key has no calls: it holds nothing of the fleet's, and nobody tops it up. The call that
//! wakes it finds a *first stock*, for which the fleet keeps room.

use std::time::Duration;

use super::{Locked, RateLimiter};
use crate::options::RateLimitSettings;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Wakers;

/// A cost counts as recent for at least this long.
const RECENT: Duration = Duration::from_secs(5);
/// A top-up that is overdue is looked for again this soon.
const OVERDUE: Duration = Duration::from_millis(20);
/// How long a key that has woken refills by itself. `quota.lua` keeps room for that much, its `ROUND`.
const FIRST_REFILL: Duration = Duration::from_millis(250);
/// A key that has had no answer for this long after that is on its own: the fleet's task is not being run.
const FIRST_LAPSE: Duration = Duration::from_secs(2);

pub(super) struct LocalQuota {
    /// Negative after a caller has used more than it reserved. At rest, it is the most that the whole fleet can have.
    level: f64,
    /// In tokens a second, for the whole fleet.
    rate: f64,
    burst: f64,
    instances: u32,
    share: f64,
    updated: Time,
    supply: Supply,
    /// The most that the whole fleet could have when this started, or last woke.
    pool: f64,
    /// The largest cost since `costs_since`, and the largest of the last period that had any.
    costs: [u32; 2],
    costs_since: Time,
    /// These two are since the last [`Usage`].
    spent: i64,
    refused: u64,
    last_spent: Time,
    /// When the pause ends that a server has asked of this instance.
    hint_ends: Time,
}

#[derive(Clone, Copy)]
enum Supply {
    Alone,
    /// With the last top-up.
    Fleet(TopUp),
    Resting,
    /// A key that waits for its first answer.
    Woken {
        refills_until: Time,
    },
}

/// A shared limit now, and what has happened since it was last asked.
pub(crate) struct Usage {
    pub rate: f64,
    pub burst: f64,
    pub share: f64,
    pub level: f64,
    /// `None` at rest.
    pub in_sync: Option<bool>,
    /// These two are as in [`LocalQuota`].
    pub pool: f64,
    pub first_stock: f64,
    /// The largest recent cost.
    pub unit: u32,
    /// Net of settling.
    pub spent: i64,
    /// The time since the last of that.
    pub spent_ago: Duration,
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
    /// The stock that the fleet lets it gather, even in a shortage.
    pub capacity: f64,
    /// What is left of a pause that a server has asked of any instance.
    pub pause: Duration,
    pub next: Time,
    /// Without another top-up by then, the instance is on its own.
    pub lapses: Time,
}

impl LocalQuota {
    /// Starts on its own, with its share of the `tokens` in the bucket.
    fn new(settings: &RateLimitSettings, instances: u32, tokens: f64, now: Time) -> Self {
        let share = f64::from(instances).recip();
        let mut quota = Self {
            level: tokens * share,
            rate: 0.0,
            burst: 0.0,
            instances,
            share,
            updated: now,
            supply: Supply::Alone,
            pool: tokens,
            costs: [0, 1],
            costs_since: now,
            spent: 0,
            refused: 0,
            last_spent: now,
            hint_ends: now,
        };
        quota.configure(settings);
        quota
    }

    pub fn configure(&mut self, settings: &RateLimitSettings) {
        let rate = f64::from(settings.rate.unwrap_or(1)) / settings.per.as_secs_f64();
        let burst = f64::from(settings.burst.unwrap_or(1));
        if rate < self.rate || burst < self.burst {
            self.level = self.level.min(if self.is_resting() { burst } else { burst * self.share });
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
    fn is_in_sync(&self, now: Time) -> bool {
        matches!(&self.supply, Supply::Fleet(last) if now < last.lapses)
    }

    #[inline]
    fn is_resting(&self) -> bool {
        matches!(self.supply, Supply::Resting)
    }

    /// `None` at rest.
    pub fn in_sync(&self, now: Time) -> Option<bool> {
        (!self.is_resting()).then(|| self.is_in_sync(now))
    }

    pub fn level_at(&self, now: Time) -> f64 {
        let since = |time: Time| now.since(time.max(self.updated));
        let (refilled, share) = match self.supply {
            Supply::Alone => (since(self.updated), self.share),
            Supply::Fleet(last) => (since(last.lapses), self.share),
            Supply::Resting => (since(self.updated), 1.0),
            Supply::Woken { refills_until } => {
                (now.min(refills_until).since(self.updated) + since(refills_until + FIRST_LAPSE), self.share)
            }
        };
        let capacity = (self.burst * share).max(self.unit().into());
        (self.level + refilled.as_secs_f64() * self.rate * share).min(capacity).max(self.level)
    }

    /// The most that it can count on gathering.
    pub fn capacity(&self) -> u32 {
        match self.supply {
            Supply::Fleet(last) if self.is_in_sync(self.updated) => last.capacity as u32,
            _ => (self.burst * self.share) as u32,
        }
    }

    /// An equal part of the burst, but where that takes long to refill, half is left to the instances that have calls.
    fn first_stock(&self) -> f64 {
        (self.burst.min(self.burst / 2.0 + self.rate) / f64::from(self.instances)).max(self.unit().into())
    }

    /// Whether a key that is forgotten, and comes again, would get no more than it does now.
    pub fn is_as_new(&self, now: Time) -> bool {
        self.level_at(now) >= self.first_stock()
    }

    fn rest(&mut self, pool: f64) {
        (self.supply, self.level) = (Supply::Resting, pool.min(self.burst));
    }

    #[cold]
    fn wake(&mut self, cost: u32) {
        self.supply = Supply::Woken { refills_until: self.updated + FIRST_REFILL };
        (self.share, self.pool) = (f64::from(self.instances).recip(), self.level);
        self.level = self.pool.clamp(0.0, self.first_stock().max(cost.into()));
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
        if self.is_resting() {
            self.wake(cost);
        }
        let taken = self.level >= f64::from(cost) && take();
        if taken {
            self.costs[0] = self.costs[0].max(cost);
            self.adjust(-i64::from(cost));
        }
        taken
    }

    /// Notes an attempt that could not have its tokens at once.
    pub fn miss(&mut self, cost: u32, refused: bool) {
        if self.is_resting() {
            self.wake(cost);
        }
        self.costs[0] = self.costs[0].max(cost);
        if refused && self.level < f64::from(cost) {
            self.refused = self.refused.saturating_add(cost.into());
        }
    }

    /// Returns tokens, or takes more.
    #[inline]
    pub fn adjust(&mut self, tokens: i64) {
        self.level += tokens as f64;
        (self.spent, self.last_spent) = (self.spent.wrapping_sub(tokens), self.updated);
    }

    pub fn hint(&mut self, length: Duration) {
        self.hint_ends = self.hint_ends.max(self.updated + length);
    }

    /// The time until this many tokens can be expected.
    pub fn wait_for(&self, tokens: u64) -> Duration {
        let missing = tokens as f64 - self.level;
        let at = |pace: f64| Duration::try_from_secs_f64(missing / pace).unwrap_or(Duration::MAX);
        match self.supply {
            _ if missing <= 0.0 => Duration::ZERO,
            Supply::Fleet(last) if self.is_in_sync(self.updated) => {
                at(last.pace).max(last.next.since(self.updated)).max(OVERDUE)
            }
            Supply::Woken { .. } => at(self.rate * self.share).max(OVERDUE),
            // Rounded up, so that the tokens are there when it is over.
            _ => at(self.rate * self.share).saturating_add(Duration::from_nanos(1)),
        }
    }
}

/// Spending that the fleet has not been told of yet, as it counts once the rate has changed. In full it could be
/// minutes of a lower rate.
pub(crate) fn at_lower_rate(spent: i64, old: f64, new: f64) -> i64 {
    if new < old { (spent as f64 * new / old) as i64 } else { spent }
}

impl Locked {
    /// `None` if there is one already, or no rate.
    fn start_quota(&mut self, instances: u32) -> Option<&mut LocalQuota> {
        let tokens = self.preview().filter(|_| self.quota.is_none())?.tokens();
        Some(self.quota.insert(Box::new(LocalQuota::new(&self.settings, instances, tokens, clock::now()))))
    }
}

impl RateLimiter {
    /// Makes a `shared` limit one of this many that share its quota, and says whether that is news.
    pub fn share_among(&self, instances: u32) -> bool {
        self.lock().start_quota(instances).is_some()
    }

    /// As [`share_among`](Self::share_among), for a key's limit, which starts at rest.
    pub fn share_key_among(&self, instances: u32) {
        if let Some(quota) = self.lock().start_quota(instances) {
            quota.rest(quota.pool);
        }
    }

    pub(super) fn shared_like(self, model: &Locked) -> Self {
        model.quota.iter().for_each(|quota| self.share_key_among(quota.instances));
        self
    }

    /// `None` unless the limit is shared.
    pub fn usage(&self) -> Option<Usage> {
        self.update(&mut Wakers::default(), |locked, now, _| {
            let quota = locked.quota.as_mut()?;
            if quota.costs[0] > 0 && now.since(quota.costs_since) >= RECENT {
                (quota.costs, quota.costs_since) = ([0, quota.costs[0]], now);
            }
            // Once the fleet has this report, it keeps room only for the stock that is in it.
            if let Supply::Woken { refills_until } = &mut quota.supply {
                *refills_until = now.min(*refills_until);
            }
            Some(Usage {
                rate: quota.rate,
                burst: quota.burst,
                share: quota.share,
                level: quota.level,
                in_sync: quota.in_sync(now),
                pool: if quota.is_resting() { quota.level } else { quota.pool },
                first_stock: quota.first_stock(),
                unit: quota.unit(),
                spent: std::mem::take(&mut quota.spent),
                spent_ago: now.since(quota.last_spent),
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
                (quota.share, quota.supply) = (top_up.share, Supply::Fleet(top_up));
                bucket.pause(top_up.pause);
            }
        });
    }

    /// Stops waiting for top-ups.
    pub fn go_alone(&self) {
        self.change(&mut Wakers::default(), |locked, _| {
            locked.quota.iter_mut().filter(|quota| !quota.is_resting()).for_each(|quota| quota.supply = Supply::Alone);
        });
    }

    /// Gives up the stock, unless there has been a call since the last [`Usage`]. The whole fleet has `pool` at the most.
    pub fn rest(&self, pool: f64) -> bool {
        self.update(&mut Wakers::default(), |locked, _, _| {
            let is_quiet = locked.queue.is_empty();
            let quota = locked.quota.as_mut().filter(|quota| is_quiet && quota.spent == 0 && quota.refused == 0);
            quota.map(|quota| quota.rest(pool)).is_some()
        })
    }

    /// Whether it has nothing to ask of a fleet, and nothing to tell one that knows of a pause until `pause_ends`.
    pub fn is_at_rest(&self, pause_ends: Time) -> bool {
        let known = pause_ends.max(clock::now());
        self.lock()
            .quota
            .as_ref()
            .is_none_or(|quota| quota.is_resting() && quota.spent == 0 && quota.hint_ends <= known)
    }
}
