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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::mechanism::fixtures::{alone, assert_near, at, defaults, ms};
    use crate::mechanism::keyed::State;
    use crate::mechanism::rate_limit::Tokens;
    use crate::options::Group;

    fn settings(rate: u32, burst: u32) -> RateLimitSettings {
        let defaults = RateLimitSettings::read(&defaults(Group::RateLimit));
        RateLimitSettings { rate: Some(rate), burst: Some(burst), shared: true, ..defaults }
    }

    /// One of four instances that share 100 a second, and a burst of 40.
    fn quota() -> LocalQuota {
        LocalQuota::new(&settings(100, 40), 4, 40.0, at(0))
    }

    fn emptied() -> LocalQuota {
        let mut quota = quota();
        assert!(!quota.take(11, || true));
        assert_eq!((0..20).filter(|_| quota.take(1, || true)).count(), 10);
        quota
    }

    fn top_up(tokens: f64, keep: f64) -> TopUp {
        TopUp { tokens, keep, share: 0.5, pace: 50.0, capacity: 7.0, pause: ms(0), next: at(200), lapses: at(1_000) }
    }

    #[test]
    fn on_its_own_it_refills_at_its_share_of_the_rate_up_to_its_share_of_the_burst() {
        let mut quota = emptied();
        assert_eq!([200, 1_000].map(|millis| quota.level_at(at(millis))), [5.0, 10.0]);
        assert_eq!((quota.capacity(), quota.wait_for(5)), (10, ms(200) + Duration::from_nanos(1)));
        quota.advance(at(220));
        assert_eq!((quota.whole_tokens(), quota.wait_for(5)), (5, ms(0)));
    }

    #[test]
    fn in_sync_it_waits_for_top_ups_until_the_last_has_lapsed() {
        let mut quota = LocalQuota { supply: Supply::Fleet(top_up(0.0, 0.0)), ..emptied() };
        assert_eq!([999, 1_000].map(|millis| quota.in_sync(at(millis))), [Some(true), Some(false)]);
        assert_eq!([1_000, 1_200].map(|millis| quota.level_at(at(millis))), [0.0, 5.0]);
        assert_eq!((quota.capacity(), quota.wait_for(1), quota.wait_for(20)), (7, ms(200), ms(400)));
        quota.advance(at(1_000));
        assert_eq!((quota.capacity(), quota.wait_for(1)), (10, ms(40) + Duration::from_nanos(1)));
    }

    #[test]
    fn at_rest_it_follows_the_whole_fleets_bucket() {
        let mut quota = quota();
        quota.rest(5.0);
        assert_eq!(quota.in_sync(at(0)), None);
        assert_eq!([100, 1_000].map(|millis| quota.level_at(at(millis))), [15.0, 40.0]);
        assert_eq!([49, 50].map(|millis| quota.is_as_new(at(millis))), [false, true]);
    }

    #[test]
    fn a_key_that_wakes_has_a_first_stock_and_refills_for_one_round() {
        let woken = |rate, pool, cost| {
            let mut quota = LocalQuota::new(&settings(rate, 40), 4, 40.0, at(0));
            quota.rest(pool);
            quota.miss(cost, false);
            quota
        };
        let stocks = [woken(100, 40.0, 1), woken(4, 40.0, 1), woken(4, 40.0, 30), woken(100, 3.0, 1)];
        assert_eq!(stocks.map(|quota| quota.level), [10.0, 6.0, 30.0, 3.0]);

        let quota = woken(16, 0.0, 1);
        assert_eq!([125, 250, 2_250, 2_500].map(|millis| quota.level_at(at(millis))), [0.5, 1.0, 1.0, 2.0]);
        assert_eq!([quota.wait_for(2), woken(4_000, 0.0, 1).wait_for(1)], [ms(500), ms(20)]);
    }

    #[test]
    fn a_lower_rate_or_burst_cuts_the_stock_and_a_lower_rate_what_is_yet_to_be_told() {
        let after = |rate, burst| {
            let mut quota = LocalQuota { level: 30.0, spent: 60, ..quota() };
            quota.configure(&settings(rate, burst));
            (quota.level, quota.spent)
        };
        assert_eq!(
            [after(100, 40), after(200, 80), after(50, 40), after(100, 20)],
            [(30.0, 60), (30.0, 60), (10.0, 30), (5.0, 60)]
        );
    }

    #[test]
    fn only_a_refusal_for_want_of_local_quota_is_told_to_the_fleet() {
        let mut quota = quota();
        [(10, true), (12, false), (11, true)].into_iter().for_each(|(cost, refused)| quota.miss(cost, refused));
        assert_eq!((quota.refused, quota.unit()), (11, 12));
    }

    /// As `quota`, but so slow that real time adds nothing.
    fn limiter() -> RateLimiter {
        let settings = RateLimitSettings { per: Duration::from_hours(1_000_000), ..settings(1, 40) };
        let limiter = RateLimiter::new(&"shared".into(), Arc::new(settings), &Arc::default());
        assert_eq!([limiter.share_among(4), limiter.share_among(4)], [true, false]);
        limiter
    }

    fn take(limiter: &RateLimiter, cost: u32) -> bool {
        matches!(limiter.take(cost, Default::default(), || None, None), Tokens::Taken)
    }

    #[test]
    fn each_usage_has_what_was_spent_and_refused_since_the_last() {
        alone(|| {
            let limiter = limiter();
            assert_eq!([2, 2, 2, 2, 3].map(|cost| take(&limiter, cost)), [true, true, true, true, false]);
            limiter.settle(2, 1);
            let usages = [(); 2].map(|()| limiter.usage().unwrap());
            assert_eq!(usages.map(|usage| (usage.spent, usage.refused, usage.unit)), [(7, 3, 3), (0, 0, 3)]);
        });
    }

    #[test]
    fn a_cost_is_forgotten_after_two_periods_that_had_only_smaller_ones() {
        alone(|| {
            let limiter = limiter();
            let units = [Some(5), None, Some(2), Some(1)].map(|cost| {
                assert!(cost.is_none_or(|cost| take(&limiter, cost)));
                limiter.lock().quota.as_mut().unwrap().costs_since = Time::MIN;
                limiter.usage().unwrap().unit
            });
            assert_eq!(units, [5, 5, 2, 1]);
        });
    }

    #[test]
    fn a_top_up_adds_to_the_stock_up_to_what_it_may_keep() {
        alone(|| {
            let limiter = limiter();
            for (keep, level) in [(100.0, 15.0), (12.0, 12.0)] {
                limiter.top_up(TopUp { lapses: Time::MAX, ..top_up(5.0, keep) });
                assert_near(limiter.usage().unwrap().level, level);
            }
            assert_eq!(limiter.usage().map(|usage| (usage.share, usage.in_sync)), Some((0.5, Some(true))));
            limiter.go_alone();
            assert_eq!(limiter.usage().unwrap().in_sync, Some(false));
        });
    }

    #[test]
    fn it_rests_only_once_it_has_nothing_to_tell() {
        alone(|| {
            let limiter = limiter();
            assert!(!limiter.is_at_rest(Time::MIN));
            for cost in [1, 20] {
                take(&limiter, cost);
                assert!(!limiter.rest(30.0));
                limiter.usage();
            }
            assert!(limiter.rest(30.0) && limiter.is_at_rest(Time::MIN));
            limiter.go_alone();
            assert_eq!(limiter.usage().unwrap().in_sync, None);

            limiter.pause(ms(60_000));
            assert_eq!([Time::MIN, Time::MAX].map(|pause_ends| limiter.is_at_rest(pause_ends)), [false, true]);
        });
    }
}
