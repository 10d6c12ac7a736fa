//! What the dependency is like with no queue, and the latency to steer to.

use super::round::Round;
use super::{LEAST_SAMPLES, MOST_SAMPLES};

/// The least limit over the dependency's capacity, and so its latency over the baseline. The excess keeps it busy.
const HEADROOM: f64 = 1.35;
/// How far above the target, in baselines, the queue of other processes can keep the latency while they back off.
const LONGEST_SHARED_QUEUE: f64 = 1.4;
/// The target over a latency that may be such a queue. Each process that adopts it raises the others' by this much.
const LEAST_HEADROOM: f64 = 1.02;
/// The attempts that an average remembers.
const MEMORY: f64 = MOST_SAMPLES / 2.0;

/// The dependency when we do not load it.
#[derive(Default)]
pub(super) struct Baseline {
    /// The mean of successes, in seconds.
    latency: Average,
    /// The variance of that latency. A short round may miss the rare slow call, and think itself precise.
    variance: Average,
    /// The seconds from one call to the next, in calm times.
    interval: Average,
    pub failure_ratio: f64,
}

impl Baseline {
    pub fn is_known(&self) -> bool {
        self.latency.attempts >= 2.0 * LEAST_SAMPLES
    }

    /// Until one is known, that of the round at hand.
    pub fn latency(&self, round: &Round) -> f64 {
        if self.is_known() { self.latency.value } else { round.latency() }
    }

    /// The latency to steer to. Where it varies widely anyway, a longer queue barely shows in the tail.
    pub fn target(&self, round: &Round) -> f64 {
        let latency = self.latency(round);
        HEADROOM * latency + 0.4 * self.variance.value.sqrt().min(1.5 * latency)
    }

    /// The standard error of a round's latency.
    pub fn error(&self, round: &Round) -> f64 {
        (round.variance().max(self.variance.value) / round.successes.max(1.0)).sqrt()
    }

    /// A round's latency, less what may be luck.
    pub fn least_latency(&self, round: &Round) -> f64 {
        round.latency() - 2.0 * self.error(round)
    }

    /// The calls per second in calm times.
    pub fn usual_rate(&self) -> Option<f64> {
        (self.is_known() && self.interval.value > 0.0).then(|| 1.0 / self.interval.value)
    }

    /// Whether a round's latency is about the baseline.
    pub fn expects(&self, round: &Round) -> bool {
        self.is_known() && (0.8..1.2).contains(&(round.latency() / self.latency.value))
    }

    /// Whether a round misses the target or fails more than usual, so that to adopt it would raise the baseline.
    pub fn is_exceeded_by(&self, round: &Round) -> bool {
        !self.is_known() || round.latency() > self.target(round) || round.fails_more_than(self.failure_ratio)
    }

    /// Follows the rounds between trials. Their latency and failures can raise it only if the limit played no part in
    /// them: failures that we cause would raise the baseline, that the limit, and that the failures again.
    pub fn learn(&mut self, round: &Round, is_overloaded: bool) {
        if !is_overloaded {
            self.failure_ratio +=
                (round.failure_ratio() - self.failure_ratio) * round.attempts / (round.attempts + MEMORY);
        }
        if round.saturated == 0.0 || round.latency() < 1.5 * self.target(round) {
            self.variance.add(round.variance(), round.attempts);
        }
        if round.is_calm() && !is_overloaded {
            self.latency.add(round.latency(), round.attempts);
            self.interval.add(round.span / (round.attempts - 1.0), round.attempts);
        }
    }

    /// Takes a trial's result. A latency that is a little higher may be the queue of other processes, so the baseline
    /// rises only until the target is within reach.
    pub fn adopt(&mut self, round: &Round) {
        let (known, found, error) = (self.latency(round), round.latency(), self.error(round));
        let target = self.target(round);
        let is_slower = found >= target + LONGEST_SHARED_QUEUE * known;
        let adopted = if is_slower {
            found
        } else if found > target {
            LEAST_HEADROOM * known * found / target
        } else {
            known.min(found + error)
        };
        self.latency = Average { value: adopted, attempts: MEMORY };
        if is_slower || adopted < known {
            // The dependency itself has changed, and its spread goes with its latency.
            self.variance.value *= (adopted / known).powi(2);
        }
        self.variance.add(round.variance(), round.attempts);
        self.failure_ratio = round.failure_ratio();
    }
}

/// A mean over the latest attempts.
#[derive(Default)]
struct Average {
    value: f64,
    attempts: f64,
}

impl Average {
    fn add(&mut self, value: f64, attempts: f64) {
        self.attempts = self.attempts.min(MEMORY) + attempts;
        self.value += (value - self.value) * attempts / self.attempts;
    }
}
