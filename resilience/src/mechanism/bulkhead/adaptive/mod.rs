//! Finds a concurrency limit from latency and failures.
//!
//! Attempts are judged in rounds. By Little's law a dependency works on `throughput × unloaded latency` calls at once,
//! and the rest wait inside it, so the limit is steered to a little above that: the gradient of Netflix's limiters.
//!
//! A gradient alone cannot tell a queue that we cause from a dependency that has become slower, and never learns the
//! unloaded latency if it starts under overload. So, as in TCP BBR, that baseline comes from a trial: the limit dips
//! until throughput falls, which shows that nothing waits any more. The latency and the failures that are left are not
//! our doing, and become the baseline.
//!
//! Other processes may keep a queue there all through a trial. If each took that for the baseline and steered above it,
//! they would push one another up without end. So a baseline falls readily, and rises late and by little.
//!
//! While the ceiling is not reached, failures do not rise and traffic does not surge, the limit is left alone, whatever
//! the latency does.

mod baseline;
#[cfg(test)]
mod recorded;
mod round;
mod surge;
#[cfg(test)]
mod tests;

use baseline::Baseline;
use round::Round;
use surge::Surge;

use crate::runtime::clock::Time;

/// How one attempt went.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measurement {
    pub started: Time,
    pub ended: Time,
    /// It failed in a way that counts, timed out, or was told to come back later.
    pub overloaded: bool,
}

impl Measurement {
    fn seconds(self) -> f64 {
        self.ended.since(self.started).as_secs_f64()
    }
}

// These values were chosen with examples/simulation. Check a change with its `sweep`.

/// The most that the limit grows by in one round.
const MOST_GROWTH: f64 = 1.4;
/// The standard error, over the mean, at which a round's latency is known well enough.
const PRECISION: f64 = 0.07;
const LEAST_SAMPLES: f64 = 32.0;
const MOST_SAMPLES: f64 = 1000.0;
/// The attempts between two routine trials, over those in a trial. It bounds the throughput that trials cost.
const TRIAL_SPACING: f64 = 30.0;
/// A worse baseline is believed once it has held for so many attempts: other processes need a few rounds to back off.
const STEADY_SAMPLES: f64 = 3.0 * LEAST_SAMPLES;
/// The seconds after which a trial no longer waits for them, since it refuses calls all the while.
const LONG_TRIAL: f64 = 6.0;
/// The attempts of usual latency, less the slower ones, that end an overload.
const CALM_SAMPLES: f64 = 500.0;
/// So few attempts at once are not the cause of failures, and a cut would only refuse calls.
const HARMLESS_CONCURRENCY: f64 = 4.0;

pub(super) struct Adaptive {
    ceiling: f64,
    /// In force except during a trial.
    limit: f64,
    /// The highest `limit` that has worked since the last trial.
    peak: f64,
    /// The attempts of usual latency that it takes until an overload counts as over.
    until_calm: f64,
    trial: Option<Trial>,
    /// The attempts until a routine trial is due.
    until_trial: f64,
    /// The rounds in a row that found room to spare.
    roomy_rounds: u32,
    baseline: Baseline,
    round: Round,
    surge: Option<Surge>,
    /// The attempts still to be ignored, because they were admitted under an earlier limit.
    stale: u64,
    /// When a call first found no free slot, since an attempt last ended.
    blocked_since: Option<Time>,
    /// The longest of the recent attempts, in seconds.
    slowest: f64,
}

/// A dip of the limit, to measure the baseline.
#[derive(Clone, Copy)]
struct Trial {
    limit: f64,
    /// The round that called for it.
    cause: Round,
    /// The last round before the limit dipped this far.
    above: Round,
    /// The latest round, at this limit or above.
    last: Round,
    /// The attempts since the latency last fell.
    steady: f64,
    /// The seconds that its rounds have taken.
    spent: f64,
}

impl Adaptive {
    pub fn new(ceiling: u32) -> Self {
        let ceiling = ceiling.into();
        Self {
            ceiling,
            limit: ceiling,
            peak: ceiling,
            until_calm: 0.0,
            trial: None,
            until_trial: 0.0,
            roomy_rounds: 0,
            baseline: Baseline::default(),
            round: Round::default(),
            surge: None,
            stale: 0,
            blocked_since: None,
            slowest: 0.0,
        }
    }

    /// A limit that holds nothing back follows the ceiling up.
    pub fn set_ceiling(&mut self, ceiling: u32) {
        let limit = if self.holds_back() { self.limit } else { f64::INFINITY };
        self.ceiling = ceiling.into();
        self.peak = self.peak.min(self.ceiling);
        self.set_limit(limit);
    }

    pub fn limit(&self) -> u32 {
        self.trial.as_ref().map_or(self.limit, |trial| trial.limit).min(self.ceiling).round() as u32
    }

    /// The room in the queue. A long queue before a small limit would only move the latency to our side.
    pub fn queue(&self, configured: u32) -> u32 {
        let is_slow = || self.baseline.least_latency(&self.round) > 1.2 * self.baseline.target(&self.round);
        configured.min(match self.limit() {
            _ if !self.holds_back() => configured,
            // A single waiter would add half of the latency, or all of it.
            _ if self.limit < 2.5 => 0,
            _ if self.round.successes >= 2.0 && is_slow() => 1,
            limit => limit.div_ceil(3),
        })
    }

    /// Notes a call that finds no free slot. If no attempt has ended for long, a few that hang hold every slot and
    /// nothing would ever raise the limit, so it doubles.
    pub fn note_blocked(&mut self, now: Time) {
        let since = self.blocked_since.map_or(now, |since| since.min(now));
        self.blocked_since = Some(since);
        if now.since(since).as_secs_f64() >= (4.0 * self.slowest).max(1.0) {
            self.set_limit(2.0 * f64::from(self.limit()));
            (self.trial, self.round, self.blocked_since) = (None, Round::default(), Some(now));
        }
    }

    /// Takes an attempt that has ended. `in_flight` still includes it.
    pub fn observe(&mut self, measurement: Measurement, in_flight: u64) {
        self.blocked_since = None;
        self.slowest = measurement.seconds().max(0.9 * self.slowest);
        if self.stale > 0 {
            self.stale -= 1;
            return;
        }
        let limit = self.limit();
        self.round.add(measurement, in_flight, limit);
        if let Some(throughput) = self.watch_for_surge(measurement, in_flight) {
            let round = std::mem::take(&mut self.round);
            self.set_limit(throughput * self.baseline.target(&round));
            (self.peak, self.until_trial, self.until_calm) = (self.limit, 0.0, CALM_SAMPLES);
        } else if self.round_is_over() {
            let round = std::mem::take(&mut self.round);
            match self.trial.take() {
                Some(trial) => self.judge_trial(trial, round),
                None => self.steer(round),
            }
        }
        if self.limit() != limit {
            self.stale = in_flight;
        }
    }

    /// The dependency's throughput, if a surge is piling up in it.
    fn watch_for_surge(&mut self, measurement: Measurement, in_flight: u64) -> Option<f64> {
        let surge = self.surge.take();
        let is_watching = !self.holds_back() && self.trial.is_none();
        let usual_rate = self.baseline.usual_rate().filter(|_| is_watching)?;
        if measurement.seconds() <= self.baseline.target(&self.round) {
            return None;
        }
        let surge = surge.map_or(Surge::new(measurement.ended, in_flight), Surge::longer);
        self.surge.insert(surge).throughput(measurement.ended, in_flight, usual_rate)
    }

    fn holds_back(&self) -> bool {
        self.limit < self.ceiling
    }

    /// It outlasts a return to the ceiling, which may only mean that other processes have made way for this one.
    fn is_overloaded(&self) -> bool {
        self.holds_back() || self.until_calm > 0.0
    }

    fn note_calm(&mut self, round: &Round, pressed: bool) {
        if pressed && self.holds_back() {
            self.until_calm = CALM_SAMPLES;
        } else if self.until_calm > 0.0 {
            let is_usual = round.latency() < 1.15 * self.baseline.latency(round);
            self.until_calm =
                CALM_SAMPLES.min(self.until_calm + if is_usual { -round.attempts } else { round.attempts });
        }
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.clamp(1.0, self.ceiling);
    }

    /// A round lasts until its latency is precise, unless the next step is plain without that.
    fn round_is_over(&self) -> bool {
        let round = &self.round;
        if round.attempts < LEAST_SAMPLES {
            return false;
        }
        let error = self.baseline.error(round);
        let precise = error <= PRECISION * round.latency();
        let plain = match &self.trial {
            // A dip that went far too deep is costly to keep up.
            Some(Trial { above, .. }) => {
                above.is_down()
                    || (error <= 2.0 * PRECISION * round.latency() && round.throughput() < 0.5 * above.throughput())
            }
            None => {
                let far_too_slow = round.latency() - 3.0 * error > 1.5 * self.baseline.target(round);
                // The first calls to end are the quick ones.
                let is_typical = self.baseline.is_known() || round.attempts >= 2.0 * round.concurrency();
                (round.saturated == 0.0 && is_typical) || far_too_slow || self.is_climbing() || self.is_failing(round)
            }
        };
        // Quick failures can fill a round before any success has had the time to end.
        let fair = round.successes == round.attempts || round.span >= self.baseline.latency(round);
        let complete = precise && round.attempts >= 2.0 * round.concurrency();
        (fair && (plain || complete || round.is_down()))
            || round.attempts >= MOST_SAMPLES.max(2.0 * round.concurrency())
    }

    /// Far below the capacity, the limit grows in short rounds and whole steps.
    fn is_climbing(&self) -> bool {
        self.roomy_rounds > 2 && self.holds_back()
    }

    fn is_failing(&self, round: &Round) -> bool {
        round.is_down()
            || (round.concurrency() > HARMLESS_CONCURRENCY && round.fails_more_than(self.baseline.failure_ratio))
    }

    /// Moves the limit after an ordinary round. A large cut is put to a trial first.
    fn steer(&mut self, round: Round) {
        self.until_trial -= round.attempts;
        let failing = self.is_failing(&round);
        // A burst that touches the ceiling is what the queue is for.
        let pressed = round.saturated > round.attempts * if self.holds_back() { 0.1 } else { 0.5 };
        self.note_calm(&round, pressed);
        if !failing {
            self.peak = self.peak.max(self.limit);
            self.baseline.learn(&round, self.is_overloaded());
        }
        // Latency that may be luck is no reason to cut.
        let target = self.baseline.target(&round);
        let gradient = target / round.latency().min(self.baseline.least_latency(&round).max(target));
        self.roomy_rounds = match gradient {
            _ if failing => 0,
            1.25.. => self.roomy_rounds.saturating_add(1),
            // One unlucky round only slows a climb.
            1.0.. if self.is_climbing() && round.latency() > target => self.roomy_rounds - 1,
            _ => 0,
        };

        let wanted = match (failing, pressed) {
            (true, _) => round.concurrency() * gradient.min(0.9),
            (false, true) => self.limit * gradient.min(MOST_GROWTH),
            // Calls that leave slots free can still be the queue that keeps other processes out.
            (false, false) if self.is_overloaded() && gradient < 1.0 => self.limit * gradient,
            (false, false) => self.limit * gradient.clamp(1.05, MOST_GROWTH),
        };
        let rising = self.roomy_rounds > 0 && self.holds_back();
        let routine = self.until_trial <= 0.0 && round.saturated > 0.95 * round.attempts && !rising;
        if routine || (wanted < self.limit && wanted < 0.7 * self.peak) || round.is_down() {
            self.set_limit(wanted);
            self.dip(round, round, 0.0);
        } else if failing || self.is_climbing() {
            self.set_limit(wanted);
        } else {
            // Half the step, since a round's latency is partly luck.
            self.set_limit((self.limit * wanted).sqrt());
        }
    }

    /// Starts a trial, or its next step, safely below the capacity that `last` suggests.
    fn dip(&mut self, cause: Round, last: Round, spent: f64) {
        let capacity = last.throughput() * self.baseline.latency(&last);
        let limit = (0.75 * capacity).clamp(last.concurrency() / 3.0, last.concurrency() / 2.0).max(1.0);
        self.trial = Some(Trial { limit, cause, above: last, last, steady: 0.0, spent });
    }

    /// Dips further while that costs no throughput or shortens a queue. Then sets the limit from the new baseline.
    fn judge_trial(&mut self, trial: Trial, round: Round) {
        let (Trial { limit, cause, above, last, .. }, spent) = (trial, trial.spent + round.span);
        if round.is_down() {
            return self.dip(cause, round, 0.0);
        }
        let throughput = above.throughput();
        let kept_throughput = throughput > 0.0 && round.throughput() > 0.85 * throughput;
        // Failures that are not our doing would have left fewer successes.
        let still_excess = throughput > 0.0 && round.goodput() > 0.85 * above.goodput() && round.fails_more_than(0.0);
        let is_doubted = self.baseline.is_exceeded_by(&round) && spent < LONG_TRIAL && !above.is_down();
        let fell = round.latency() + self.baseline.error(&round) < 0.85 * (last.latency() - self.baseline.error(&last));
        let is_loaded = (kept_throughput && !self.baseline.expects(&round)) || still_excess || (is_doubted && fell);
        if is_loaded && round.saturated > 0.0 && limit >= 1.5 {
            self.set_limit(self.limit.min(MOST_GROWTH * round.concurrency()));
            return self.dip(cause, round, spent);
        }
        let steady = if fell { 0.0 } else { trial.steady + round.attempts };
        if is_doubted && (fell || self.baseline.is_known()) && steady < STEADY_SAMPLES {
            self.trial = Some(Trial { last: round, steady, spent, ..trial });
            return;
        }

        let was_failing = self.is_failing(&cause);
        self.baseline.adopt(&round);
        let by_latency = throughput.max(round.throughput()).max(cause.throughput()) * self.baseline.target(&round);
        let limit = if cause.is_down() || throughput == 0.0 {
            cause.concurrency() / 2.0
        } else if self.is_failing(&cause) {
            by_latency.min(0.9 * cause.concurrency())
        } else if was_failing {
            // The dip did not cure the failures.
            self.peak
        } else {
            by_latency
        };
        self.set_limit(limit);
        (self.peak, self.roomy_rounds) = (self.limit, 0);
        // A dependency that takes the whole ceiling in its stride is seldom worth another dip.
        self.until_trial = TRIAL_SPACING * round.attempts * if self.holds_back() { 1.0 } else { 4.0 };
    }
}
