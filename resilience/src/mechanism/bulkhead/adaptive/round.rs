//! What a stretch of attempts says of the dependency.

use super::Measurement;
use crate::runtime::clock::Time;

/// From this share of failures the dependency is down, which is never taken as its baseline.
const DOWN: f64 = 0.9;

/// Sums over consecutive attempts.
#[derive(Clone, Copy, Default)]
pub(super) struct Round {
    pub attempts: f64,
    /// When the first ended, and the seconds from then until the last did.
    began: Option<Time>,
    pub span: f64,
    /// The attempts that ended while every slot was taken.
    pub saturated: f64,
    in_flight: f64,
    /// The attempts in flight as the first ended, and as the last did.
    first_in_flight: f64,
    last_in_flight: f64,
    /// Only successes are timed: a quick refusal would pass for a quick answer.
    pub successes: f64,
    seconds: f64,
    last_seconds: Option<f64>,
    squared_steps: f64,
}

impl Round {
    pub fn add(&mut self, measurement: Measurement, in_flight: u64, limit: u32) {
        if self.began.is_none() {
            self.first_in_flight = in_flight as f64;
        }
        self.last_in_flight = in_flight as f64;
        self.attempts += 1.0;
        self.span = measurement.ended.since(*self.began.get_or_insert(measurement.ended)).as_secs_f64();
        self.saturated += f64::from(in_flight >= limit.into());
        self.in_flight += in_flight as f64;
        if !measurement.overloaded {
            let seconds = measurement.seconds();
            self.successes += 1.0;
            self.seconds += seconds;
            self.squared_steps += self.last_seconds.replace(seconds).map_or(0.0, |last| (seconds - last).powi(2));
        }
    }

    /// Never zero, as it would be on a paused clock.
    pub fn latency(&self) -> f64 {
        (self.seconds / self.successes.max(1.0)).max(1e-6)
    }

    /// From the steps between neighbours, so that a trend does not pass for noise.
    pub fn variance(&self) -> f64 {
        self.squared_steps / (2.0 * self.successes.max(1.0))
    }

    pub fn concurrency(&self) -> f64 {
        self.in_flight / self.attempts
    }

    /// Answers per second, by Little's law, or zero if the dependency is down.
    pub fn throughput(&self) -> f64 {
        if self.is_down() { 0.0 } else { self.concurrency() / self.latency() }
    }

    /// Whether calls ended about as fast as they came, with slots to spare.
    pub fn is_calm(&self) -> bool {
        self.saturated == 0.0 && self.last_in_flight - self.first_in_flight < self.attempts / 4.0
    }

    pub fn goodput(&self) -> f64 {
        self.throughput() * (1.0 - self.failure_ratio())
    }

    pub fn failure_ratio(&self) -> f64 {
        1.0 - self.successes / self.attempts
    }

    pub fn is_down(&self) -> bool {
        self.failure_ratio() >= DOWN
    }

    /// By a tenth of the attempts, beyond what chance explains.
    pub fn fails_more_than(&self, usual: f64) -> bool {
        self.failure_ratio() > usual + 0.1 + 4.0 * (usual * (1.0 - usual) / self.attempts).sqrt()
    }
}
