//! Notices a surge of traffic before it has filled the ceiling. Several processes' ceilings add up to a long queue.

use crate::runtime::clock::Time;

/// So many slow answers in a row are a queue, and not luck.
const LEAST_RUN: f64 = 8.0;
/// Traffic has surged once it is ahead of this multiple of its usual rate, by more calls than chance explains.
const RISE: f64 = 1.5;
const CHANCE: f64 = 16.0;

/// An unbroken run of attempts that took longer than the target.
#[derive(Clone, Copy)]
pub(super) struct Surge {
    /// When the first ended, and the attempts in flight then.
    began: Time,
    in_flight: f64,
    /// Those that have ended since.
    attempts: f64,
}

impl Surge {
    pub fn new(began: Time, in_flight: u64) -> Self {
        Self { began, in_flight: in_flight as f64, attempts: 0.0 }
    }

    pub fn longer(self) -> Self {
        Self { attempts: self.attempts + 1.0, ..self }
    }

    /// The attempts that the dependency can take per second, if more calls come than usual and they pile up. One that
    /// has only become slower gets no more calls than before, and so is not taken for overloaded.
    pub fn throughput(&self, now: Time, in_flight: u64, usual_rate: f64) -> Option<f64> {
        let span = now.since(self.began).as_secs_f64();
        let growth = in_flight as f64 - self.in_flight;
        let has_risen = self.attempts + growth > RISE * usual_rate * span + CHANCE;
        let piles_up = growth > self.attempts / 4.0 + CHANCE / 2.0;
        let is_surge = self.attempts >= LEAST_RUN && has_risen && piles_up && span > 0.0;
        is_surge.then(|| usual_rate.max(self.attempts / span))
    }
}
