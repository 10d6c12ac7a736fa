//! Finds a concurrency limit from latency and overload, after Netflix's gradient algorithms.
//!
//! Attempts are judged in rounds. While a round's mean latency stays near the lowest seen, the limit grows; once work
//! queues inside the dependency, latency rises, and the limit is scaled down by the ratio of the two.

use crate::clock::Time;

/// How one attempt went.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measurement {
    pub started: Time,
    pub ended: Time,
    /// It failed in a way that counts, timed out, or was told to come back later.
    pub overloaded: bool,
}

/// How much slower than the baseline a round may be before the limit shrinks.
const TOLERANCE: f64 = 1.5;
const LEAST_SAMPLES: u32 = 10;

pub(super) struct Adaptive {
    limit: f64,
    ceiling: f64,
    /// The mean latency without load, in seconds.
    baseline: f64,
    round: Round,
}

#[derive(Default)]
struct Round {
    samples: u32,
    overloaded: u32,
    seconds: f64,
    peak_in_flight: u64,
}

impl Adaptive {
    pub fn new(ceiling: u32) -> Self {
        Self { limit: ceiling.into(), ceiling: ceiling.into(), baseline: f64::INFINITY, round: Round::default() }
    }

    pub fn set_ceiling(&mut self, ceiling: u32) {
        self.ceiling = ceiling.into();
        self.limit = self.limit.min(self.ceiling);
    }

    pub fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// The room in the queue. A long queue before a small limit would only move the latency to our side.
    pub fn queue(&self, configured: u32) -> u32 {
        if self.limit < self.ceiling { configured.min(self.limit().div_ceil(4)) } else { configured }
    }

    pub fn observe(&mut self, measurement: Measurement, in_flight: u64) {
        let round = &mut self.round;
        round.samples += 1;
        round.overloaded += u32::from(measurement.overloaded);
        round.seconds += measurement.ended.since(measurement.started).as_secs_f64();
        round.peak_in_flight = round.peak_in_flight.max(in_flight);
        if round.samples < LEAST_SAMPLES.max(self.limit as u32) {
            return;
        }
        let round = std::mem::take(round);
        let latency = round.seconds / f64::from(round.samples);
        self.baseline = self.baseline.min(latency);
        let gradient = if round.overloaded * 10 > round.samples {
            0.5
        } else if latency > TOLERANCE * self.baseline {
            (TOLERANCE * self.baseline / latency).max(0.5)
        } else {
            1.0
        };
        let growth = if round.peak_in_flight as f64 * 2.0 >= self.limit { 1.0 } else { 0.0 };
        self.limit = (self.limit * gradient + growth).clamp(1.0, self.ceiling);
    }
}
