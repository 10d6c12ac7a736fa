//! Keeps one rate limit's stock topped up. The decisions are in `quota.lua`.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{ErrorKind, RedisResult, Script};

use super::exchange::{LAPSE, Line, PERIOD};
use super::task::{Instance, Link};
use crate::mechanism::keyed::Keyed;
use crate::mechanism::rate_limit::{RateLimiter, TopUp, Usage, at_lower_rate};
use crate::runtime::clock::{self, Time, millis};

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("members.lua"), include_str!("quota.lua"))));

/// The time constant of the demand's average, in seconds: short enough to follow a shift of load within two seconds.
const SMOOTHING: f64 = 0.4;

pub(super) struct QuotaLink {
    limit: Arc<Keyed<RateLimiter>>,
    line: Line,
    instances: u32,
    /// In tokens a second, refused and waiting ones included.
    demand: f64,
    /// The fleet's rate when it was `measured`.
    rate: f64,
    measured: Time,
    last_call: Time,
    /// A running total, so that a report which is lost or repeated changes nothing.
    spent: i64,
    answered: Answered,
}

/// As of the last answer.
struct Answered {
    at: Time,
    spent: i64,
    /// When the fleet's bucket was created, which tells it from one that replaces it. 0 before the first answer.
    born: u64,
    /// The tokens in that bucket and in every instance's local quota.
    pool: f64,
}

impl QuotaLink {
    fn measure(&mut self, usage: &Usage, now: Time) {
        let elapsed = now.since(self.measured).max(PERIOD).as_secs_f64();
        let asked = (usage.spent as f64).max(0.0) + usage.refused as f64 + usage.queued as f64;
        // A caller that spins on refusals must not look busy for long after it stops.
        let sample = (asked / elapsed).min(2.0 * (usage.rate + usage.burst));
        self.demand = sample + (self.demand - sample) * (-elapsed / SMOOTHING).exp();
        let untold = at_lower_rate(self.spent.wrapping_sub(self.answered.spent), self.rate, usage.rate);
        self.spent = self.answered.spent.wrapping_add(untold).wrapping_add(usage.spent);
        (self.rate, self.measured) = (usage.rate, now);
        if asked > 0.0 {
            self.last_call = now;
        }
    }
}

impl Link for QuotaLink {
    type State = RateLimiter;

    fn new(limit: Arc<Keyed<RateLimiter>>, instance: &Instance) -> Self {
        let now = clock::now();
        Self {
            line: Line::new(&instance.prefix, "quota", &limit.name),
            limit,
            instances: instance.expected,
            demand: 0.0,
            rate: 0.0,
            measured: now,
            last_call: Time::MIN,
            spent: 0,
            answered: Answered { at: now, spent: 0, born: 0, pool: 0.0 },
        }
    }

    async fn exchange(&mut self, connection: &mut (impl ConnectionLike + Send)) -> RedisResult<()> {
        let Some(usage) = self.limit.unkeyed.usage() else { return Ok(()) };
        let now = clock::now();
        self.measure(&usage, now);
        let request = (self.line.request(&SCRIPT, ""))
            .with("rate", usage.rate / 1000.0)
            .with("burst", usage.burst)
            .with("instances", self.instances)
            .with("stock", usage.level)
            .with("spent", self.spent)
            .with("unit", usage.unit)
            .with("demand", self.demand / 1000.0)
            .with("queued", usage.queued)
            .with("stuck", usage.refused > 0 || usage.queued > 0)
            .with("idle", millis(now.since(self.last_call)))
            .with("hint", millis(usage.hint))
            .with("share", usage.share)
            .with("away", if usage.in_sync { 0 } else { millis(now.since(self.answered.at)) })
            .with("acknowledged", self.answered.spent)
            .with("born", self.answered.born)
            .with("pool", self.answered.pool);

        let (tokens, keep, share, pace, pool, born, pause): (f64, f64, f64, f64, f64, u64, u64) =
            request.send(connection).await?;
        if !([tokens, keep, pace, pool].iter().all(|number| number.is_finite()) && share > 0.0 && share < 1.0) {
            return Err((ErrorKind::UnexpectedReturnType, "the quota is out of range").into());
        }
        let at = clock::now();
        self.answered = Answered { at, spent: self.spent, born, pool };
        let (pace, pause) = (pace * 1000.0, Duration::from_millis(pause));
        self.limit.unkeyed.top_up(TopUp { tokens, keep, share, pace, pause, next: at + PERIOD, lapses: at + LAPSE });
        Ok(())
    }

    fn go_alone(&mut self) {
        self.limit.unkeyed.go_alone();
    }
}
