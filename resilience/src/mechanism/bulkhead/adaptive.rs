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
//! While the ceiling is not reached and failures do not rise, the limit is left alone, whatever the latency does.

use crate::runtime::clock::Time;

/// How one attempt went.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measurement {
    pub started: Time,
    pub ended: Time,
    /// It failed in a way that counts, timed out, or was told to come back later.
    pub overloaded: bool,
}

// These values were chosen with examples/simulation. Check a change with its `sweep`.

/// The least limit over the dependency's capacity, and so its latency over the baseline. The excess keeps it busy.
const HEADROOM: f64 = 1.4;
/// The standard error, over the mean, at which a round's latency is known well enough.
const PRECISION: f64 = 0.07;
const LEAST_SAMPLES: f64 = 32.0;
const MOST_SAMPLES: f64 = 1000.0;
/// The attempts between two routine trials, over those in a trial. It bounds the throughput that trials cost.
const TRIAL_SPACING: f64 = 30.0;
/// From this share of failures the dependency is down, which is never taken as its baseline.
const DOWN: f64 = 0.9;
/// So few attempts at once are not the cause of failures, and a cut would only refuse calls.
const HARMLESS_CONCURRENCY: f64 = 4.0;

pub(super) struct Adaptive {
    ceiling: f64,
    /// In force except during a trial.
    limit: f64,
    /// The highest `limit` that has worked since the last trial.
    peak: f64,
    trial: Option<Trial>,
    /// The attempts until a routine trial is due.
    until_trial: f64,
    /// The rounds in a row that found room to spare.
    roomy_rounds: u32,
    baseline: Baseline,
    round: Round,
    /// The attempts still to be ignored, because they were admitted under an earlier limit.
    stale: u64,
    /// When a call first found no free slot, since an attempt last ended.
    blocked_since: Option<Time>,
    /// The longest of the recent attempts, in seconds.
    slowest: f64,
}

/// The dependency when we do not load it.
#[derive(Default)]
struct Baseline {
    /// The mean of successes, in seconds.
    latency: Option<f64>,
    /// The variance of that latency. A short round may miss the rare slow call, and think itself precise.
    variance: f64,
    failure_ratio: f64,
}

/// A dip of the limit, to measure the baseline.
struct Trial {
    limit: f64,
    /// The round that called for it.
    cause: Round,
    /// The throughput at the step before this one.
    throughput: f64,
    /// The part of that throughput that succeeded.
    goodput: f64,
    /// The latency at this same limit a round ago, or infinity.
    latency: f64,
}

impl Adaptive {
    pub fn new(ceiling: u32) -> Self {
        let ceiling = ceiling.into();
        Self {
            ceiling,
            limit: ceiling,
            peak: ceiling,
            trial: None,
            until_trial: 0.0,
            roomy_rounds: 0,
            baseline: Baseline::default(),
            round: Round::default(),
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
        if self.holds_back() { configured.min(self.limit().div_ceil(3)) } else { configured }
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
        self.slowest = measurement.ended.since(measurement.started).as_secs_f64().max(0.9 * self.slowest);
        if self.stale > 0 {
            self.stale -= 1;
            return;
        }
        let limit = self.limit();
        self.round.add(measurement, in_flight, limit);
        if !self.round_is_over() {
            return;
        }
        let round = std::mem::take(&mut self.round);
        match self.trial.take() {
            Some(trial) => self.judge_trial(trial, round),
            None => self.steer(round),
        }
        if self.limit() != limit {
            self.stale = in_flight;
        }
    }

    fn holds_back(&self) -> bool {
        self.limit < self.ceiling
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
            Some(trial) => {
                trial.throughput == 0.0
                    || (error <= 2.0 * PRECISION * round.latency() && round.throughput() < 0.5 * trial.throughput)
            }
            None => {
                let far_too_slow = round.latency() - 3.0 * error > 1.5 * self.baseline.target(round);
                round.saturated == 0.0 || far_too_slow || self.is_climbing() || self.is_failing(round)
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
        if !failing {
            self.peak = self.peak.max(self.limit);
            self.baseline.learn(&round, self.holds_back());
        }
        // Latency that may be luck is no reason to cut.
        let target = self.baseline.target(&round);
        let surely = round.latency() - 2.0 * self.baseline.error(&round);
        let gradient = target / round.latency().min(surely.max(target));
        self.roomy_rounds = match gradient {
            _ if failing => 0,
            1.25.. => self.roomy_rounds.saturating_add(1),
            // One unlucky round only slows a climb.
            1.0.. if self.is_climbing() && round.latency() > target => self.roomy_rounds - 1,
            _ => 0,
        };

        // A burst that touches the ceiling is what the queue is for.
        let pressed = round.saturated > round.attempts * if self.holds_back() { 0.1 } else { 0.5 };
        let wanted = match (failing, pressed) {
            (true, _) => round.concurrency() * gradient.min(0.9),
            (false, true) => self.limit * gradient.min(HEADROOM),
            (false, false) => self.limit * gradient.clamp(1.05, HEADROOM),
        };
        let rising = self.roomy_rounds > 0 && self.holds_back();
        let routine = self.until_trial <= 0.0 && round.saturated > 0.95 * round.attempts && !rising;
        if routine || (wanted < self.limit && wanted < 0.7 * self.peak) || round.is_down() {
            self.set_limit(wanted);
            self.dip(round, &round);
        } else if failing || self.is_climbing() {
            self.set_limit(wanted);
        } else {
            // Half the step, since a round's latency is partly luck.
            self.set_limit((self.limit * wanted).sqrt());
        }
    }

    /// Starts a trial, or its next step, safely below the capacity that `last` suggests.
    fn dip(&mut self, cause: Round, last: &Round) {
        let capacity = last.throughput() * self.baseline.latency(last);
        let limit = (0.75 * capacity).clamp(last.concurrency() / 8.0, last.concurrency() / 2.0).max(1.0);
        let (throughput, goodput) = (last.throughput(), last.goodput());
        self.trial = Some(Trial { limit, cause, throughput, goodput, latency: f64::INFINITY });
    }

    /// Dips further while that costs no throughput. Then sets the limit from the new baseline.
    fn judge_trial(&mut self, trial: Trial, round: Round) {
        let Trial { limit, cause, throughput, goodput, latency } = trial;
        if round.is_down() {
            return self.dip(cause, &round);
        }
        let as_expected = (0.8..1.2).contains(&(round.latency() / self.baseline.latency(&round)));
        let kept_throughput = throughput > 0.0 && round.throughput() > 0.85 * throughput;
        // Failures that are not our doing would have left fewer successes.
        let still_excess = goodput > 0.0 && round.goodput() > 0.85 * goodput && round.fails_more_than(0.0);
        if ((kept_throughput && !as_expected) || still_excess) && round.saturated > 0.0 && limit >= 1.5 {
            self.set_limit(self.limit.min(HEADROOM * round.concurrency()));
            return self.dip(cause, &round);
        }
        // Other clients may still be backing off. Wait for a high latency to settle before believing it.
        if round.latency() > self.baseline.target(&round) && round.latency() < 0.85 * latency {
            self.trial = Some(Trial { latency: round.latency(), ..trial });
            return;
        }

        let was_failing = self.is_failing(&cause);
        self.baseline.adopt(&round);
        let by_latency = throughput.max(round.throughput()) * self.baseline.target(&round);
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

impl Baseline {
    /// Until one is known, that of the round at hand.
    fn latency(&self, round: &Round) -> f64 {
        self.latency.unwrap_or(round.latency())
    }

    /// The latency to steer to. Where it varies widely anyway, a longer queue barely shows in the tail.
    fn target(&self, round: &Round) -> f64 {
        let latency = self.latency(round);
        HEADROOM * latency + 0.4 * self.variance.sqrt().min(1.5 * latency)
    }

    /// The standard error of a round's latency.
    fn error(&self, round: &Round) -> f64 {
        (round.variance().max(self.variance) / round.successes.max(1.0)).sqrt()
    }

    /// Follows the rounds between trials. Their latency and failures count only if the limit played no part in them:
    /// failures that we cause would raise the baseline, that the limit, and that the failures again.
    fn learn(&mut self, round: &Round, held_back: bool) {
        if !held_back {
            blend(&mut self.failure_ratio, round.failure_ratio(), round.attempts);
        }
        let latency = self.latency.get_or_insert(round.latency());
        if round.saturated == 0.0 && !held_back {
            blend(latency, round.latency(), round.attempts);
        }
        if round.saturated == 0.0 || round.latency() < 1.5 * self.target(round) {
            blend(&mut self.variance, round.variance(), round.attempts);
        }
    }

    /// Takes a trial's result. A latency that is a little higher may be the queue of other clients, and if each of
    /// them adopted it they would push one another up; so the baseline rises only if the target is out of reach.
    fn adopt(&mut self, round: &Round) {
        self.failure_ratio = round.failure_ratio();
        blend(&mut self.variance, round.variance(), round.attempts);
        let lowest = self.latency(round).min(round.latency() + self.error(round));
        self.latency = Some(match round.latency() / self.target(round) {
            ..1.0 => lowest,
            excess @ ..1.4 => 1.05 * excess * lowest,
            _ => round.latency(),
        });
    }
}

/// Moves an average over the last few hundred attempts.
fn blend(average: &mut f64, value: f64, attempts: f64) {
    *average += (value - *average) * attempts / (attempts + MOST_SAMPLES / 2.0);
}

/// Sums over consecutive attempts.
#[derive(Clone, Copy, Default)]
struct Round {
    attempts: f64,
    /// When the first ended, and the seconds from then until the last did.
    began: Option<Time>,
    span: f64,
    /// The attempts that ended while every slot was taken.
    saturated: f64,
    in_flight: f64,
    /// Only successes are timed: a quick refusal would pass for a quick answer.
    successes: f64,
    seconds: f64,
    last_seconds: Option<f64>,
    squared_steps: f64,
}

impl Round {
    fn add(&mut self, measurement: Measurement, in_flight: u64, limit: u32) {
        self.attempts += 1.0;
        self.span = measurement.ended.since(*self.began.get_or_insert(measurement.ended)).as_secs_f64();
        self.saturated += f64::from(in_flight >= limit.into());
        self.in_flight += in_flight as f64;
        if !measurement.overloaded {
            let seconds = measurement.ended.since(measurement.started).as_secs_f64();
            self.successes += 1.0;
            self.seconds += seconds;
            self.squared_steps += self.last_seconds.replace(seconds).map_or(0.0, |last| (seconds - last).powi(2));
        }
    }

    /// Never zero, as it would be on a paused clock.
    fn latency(&self) -> f64 {
        (self.seconds / self.successes.max(1.0)).max(1e-6)
    }

    /// From the steps between neighbours, so that a trend does not pass for noise.
    fn variance(&self) -> f64 {
        self.squared_steps / (2.0 * self.successes.max(1.0))
    }

    fn concurrency(&self) -> f64 {
        self.in_flight / self.attempts
    }

    /// Answers per second, by Little's law, or zero if the dependency is down.
    fn throughput(&self) -> f64 {
        if self.is_down() { 0.0 } else { self.concurrency() / self.latency() }
    }

    fn goodput(&self) -> f64 {
        self.throughput() * (1.0 - self.failure_ratio())
    }

    fn failure_ratio(&self) -> f64 {
        1.0 - self.successes / self.attempts
    }

    fn is_down(&self) -> bool {
        self.failure_ratio() >= DOWN
    }

    /// By a tenth of the attempts, beyond what chance explains.
    fn fails_more_than(&self, usual: f64) -> bool {
        self.failure_ratio() > usual + 0.1 + 4.0 * (usual * (1.0 - usual) / self.attempts).sqrt()
    }
}
