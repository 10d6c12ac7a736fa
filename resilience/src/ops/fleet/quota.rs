//! Keeps one rate limit's stock topped up. The decisions are in `quota.lua`.

#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::time::Duration;

use redis::{ErrorKind, RedisResult, Script, Value};

use super::exchange::{KEY_PERIOD, LAPSE, LINGER, Line, PERIOD, REST_AFTER, Request, new_member};
use super::links::{Instance, Link, StateLink, Subject};
use crate::mechanism::keyed::ListedKey;
use crate::mechanism::rate_limit::{RateLimiter, TopUp, Usage, at_lower_rate};
use crate::runtime::clock::{self, Time, millis};

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("members.lua"), include_str!("quota.lua"))));

/// The time constant of the demand's average, in seconds: short enough to follow a shift of load within two seconds.
const SMOOTHING: f64 = 0.4;
/// An idle name reports in the first round after this, which is soon enough for it to keep its stock.
const HEARTBEAT: Duration = Duration::from_millis(2300);
/// A key's stock is topped up when it would last less than this many seconds.
const LOW: f64 = 0.5;

type Answer = (f64, f64, f64, f64, f64, f64, u64, u64, bool);

pub(super) struct QuotaLink {
    limit: Subject<RateLimiter>,
    line: Line,
    instances: u32,
    /// In tokens a second, refused and waiting ones included.
    demand: f64,
    /// The fleet's, when the demand was `measured`.
    rate: f64,
    burst: f64,
    measured: Time,
    last_call: Time,
    /// A running total, so that a report which is lost or repeated changes nothing.
    spent: i64,
    /// The stock in the last report, or `None` if that gave it back for good.
    reported: Option<f64>,
    answered: Answered,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// The fleet has no stock of this instance's on record.
    Outside,
    Member,
    /// The last exchange failed.
    Alone,
}

/// As of the last answer.
struct Answered {
    at: Time,
    serial: u64,
    spent: i64,
    /// When the fleet's bucket was created, which tells it from one that replaces it. 0 before the first answer.
    born: u64,
    /// The tokens in that bucket and in every instance's local quota.
    pool: f64,
    stock: f64,
    pause_ends: Time,
    /// Whether the fleet takes this instance to be short of tokens.
    is_short: bool,
    /// Whether the fleet has yet to learn of a stock that it cut, or of new settings.
    is_outdated: bool,
}

impl Answered {
    fn none(at: Time, spent: i64, pool: f64, pause_ends: Time) -> Self {
        Self { at, serial: 0, spent, born: 0, pool, stock: 0.0, pause_ends, is_short: false, is_outdated: false }
    }
}

impl QuotaLink {
    fn untold(&self) -> i64 {
        self.spent.wrapping_sub(self.answered.spent)
    }

    fn measure(&mut self, usage: &Usage, now: Time) {
        let elapsed = now.since(self.measured).max(PERIOD).as_secs_f64();
        let asked = (usage.spent as f64).max(0.0) + usage.refused as f64 + usage.queued as f64;
        // A caller that spins on refusals must not look busy for long after it stops.
        let sample = (asked / elapsed).min(2.0 * (usage.rate + usage.burst));
        self.demand = sample + (self.demand - sample) * (-elapsed / SMOOTHING).exp();
        let untold = at_lower_rate(self.untold(), self.rate, usage.rate);
        self.spent = self.answered.spent.wrapping_add(untold).wrapping_add(usage.spent);
        self.answered.is_outdated |= (self.rate, self.burst) != (usage.rate, usage.burst);
        (self.rate, self.burst, self.measured) = (usage.rate, usage.burst, now);
        if asked > 0.0 {
            self.last_call = now;
        }
    }

    fn has_new_hint(&self, usage: &Usage, now: Time) -> bool {
        !usage.hint.is_zero() && now + usage.hint > self.answered.pause_ends
    }

    /// A stock counts against the quota until its spending is reported, so reporting late never lets more calls through.
    fn is_due(&self, usage: &Usage, now: Time) -> bool {
        let (unit, since) = (f64::from(usage.unit), now.since(self.answered.at));
        let (is_busy, has_spent) = (now.since(self.last_call) < LINGER, self.untold() != 0);
        let may_be_refilled = usage.level < unit && since.as_secs_f64() >= unit / usage.rate / 4.0;
        let is_pressing = self.standing != Standing::Member
            || self.answered.is_outdated
            || usage.refused + usage.queued > 0
            || may_be_refilled
            || self.has_new_hint(usage, now);
        if self.line.is_for_key() {
            let is_low = usage.level < unit.max(self.demand * LOW).max(self.answered.stock / 2.0);
            is_pressing || (is_busy && self.answered.is_short) || (has_spent && (is_low || since >= KEY_PERIOD))
        } else {
            is_pressing || is_busy || has_spent || since >= HEARTBEAT
        }
    }

    /// Puts a key that has gone idle to rest, and says whether it is.
    fn rests(&self, usage: &Usage, now: Time) -> bool {
        let is_idle = self.line.is_for_key() && now.since(self.last_call) >= REST_AFTER;
        let pool =
            || self.answered.pool + now.since(self.answered.at).as_secs_f64() * usage.rate - self.untold() as f64;
        usage.in_sync.is_none() || (is_idle && self.limit.rest(pool()))
    }

    /// Whether a key at rest still has to give back its stock, or tell of something.
    fn must_leave(&mut self, usage: &Usage, now: Time) -> bool {
        let idle = now.since(self.last_call);
        // Once the bucket would have made up for what was spent, it is not worth keeping the key until Redis is back.
        if self.standing == Standing::Alone
            && idle >= REST_AFTER
            && idle.as_secs_f64() * usage.rate >= self.untold() as f64
        {
            self.step_outside(now, usage.pool, now + usage.hint);
        }
        self.standing != Standing::Outside || self.untold() != 0 || self.has_new_hint(usage, now)
    }

    fn step_outside(&mut self, now: Time, pool: f64, pause_ends: Time) {
        (self.standing, self.answered) = (Standing::Outside, Answered::none(now, self.spent, pool, pause_ends));
    }
}

impl StateLink for QuotaLink {
    type State = RateLimiter;

    fn new(limit: Subject<RateLimiter>, of_name: Option<&Self>, instance: &Instance) -> Self {
        // A key need not wait for an answer that its name is not getting.
        if of_name.is_some_and(|name| !name.is_in_sync()) {
            limit.go_alone();
        }
        let (now, key) = (clock::now(), limit.key.as_ref().map(ListedKey::digest));
        Self {
            // A member of its own, since its running total starts afresh.
            line: Line::new(&instance.prefix, "quota", &limit.keyed.name, key, new_member()),
            limit,
            instances: instance.expected,
            demand: 0.0,
            rate: 0.0,
            burst: 0.0,
            measured: now,
            last_call: Time::MIN,
            spent: 0,
            reported: None,
            answered: Answered::none(now, 0, 0.0, Time::MIN),
            standing: Standing::Outside,
        }
    }

    fn subject(&self) -> &Subject<RateLimiter> {
        &self.limit
    }

    fn is_at_rest(&self) -> bool {
        self.standing == Standing::Outside && self.untold() == 0 && self.limit.is_at_rest(self.answered.pause_ends)
    }
}

impl Link for QuotaLink {
    fn request(&mut self, now: Time, hurry: bool) -> Option<Request> {
        let usage = self.limit.usage()?;
        self.measure(&usage, now);
        if self.standing == Standing::Outside {
            (self.answered.at, self.answered.pool) = (now, usage.pool);
        }
        let leaves = self.rests(&usage, now);
        if !(if leaves { self.must_leave(&usage, now) } else { hurry || self.is_due(&usage, now) }) {
            return None;
        }
        self.reported = (!leaves).then_some(usage.level);
        let since = millis(now.since(self.answered.at));
        let was_away = self.standing == Standing::Alone || usage.in_sync == Some(false);
        let request = (self.line.report(&SCRIPT, ""))
            .with("rate", usage.rate / 1000.0)
            .with("burst", usage.burst)
            .with("instances", self.instances)
            .with("first_stock", usage.first_stock)
            .with("leaves", leaves)
            .with("stock", self.reported.unwrap_or(0.0))
            .with("spent", self.spent)
            .with("spent_ago", usage.spent_ago.as_millis() as u64)
            .with("unit", usage.unit)
            .with("demand", (self.demand / 1000.0) as f32)
            .with("queued", usage.queued)
            .with("stuck", usage.refused > 0 || usage.queued > 0)
            .with("idle", millis(now.since(self.last_call)))
            .with("hint", millis(usage.hint))
            .with("share", usage.share)
            .with("since", since)
            .with("away", if was_away { since } else { 0 })
            .with("answered", self.answered.serial)
            .with("acknowledged", self.answered.spent)
            .with("born", self.answered.born)
            .with("pool", self.answered.pool);
        Some(request)
    }

    fn follow(&mut self, answer: Value) -> RedisResult<()> {
        let (tokens, keep, share, pace, capacity, pool, born, pause, is_short): Answer =
            redis::from_redis_value(answer)?;
        if !([tokens, keep, pace, pool].iter().all(|number| number.is_finite()) && share > 0.0 && share < 1.0) {
            return Err((ErrorKind::UnexpectedReturnType, "the quota is out of range").into());
        }
        let (at, pace, pause) = (clock::now(), pace * 1000.0, Duration::from_millis(pause));
        let Some(reported) = self.reported else {
            self.limit.rest(pool);
            self.step_outside(at, pool, at + pause);
            return Ok(());
        };
        let (serial, spent, stock) = (self.line.serial(), self.spent, reported + tokens);
        let is_outdated = keep + 1e-6 < stock;
        self.answered =
            Answered { at, serial, spent, born, pool, stock, pause_ends: at + pause, is_short, is_outdated };
        self.standing = Standing::Member;
        let lapses = at + LAPSE + if self.line.is_for_key() { KEY_PERIOD + REST_AFTER } else { HEARTBEAT };
        self.limit.top_up(TopUp { tokens, keep, share, pace, capacity, pause, next: at + PERIOD, lapses });
        Ok(())
    }

    fn go_alone(&mut self) {
        self.standing = Standing::Alone;
        self.limit.go_alone();
    }

    fn is_in_sync(&self) -> bool {
        self.standing == Standing::Member
    }
}
