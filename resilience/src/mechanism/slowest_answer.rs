//! The longest that a policy's recent answers took.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::runtime::clock::Time;

const LEAST_PERIOD: u64 = 60_000_000_000;

/// It is the slowest of this period and the last. Only an answer ends a period, so idle time forgets nothing.
/// In nanoseconds, and relaxed: a race loses one answer, at a moment when another is as good.
#[derive(Default)]
pub(crate) struct SlowestAnswer {
    current: AtomicU64,
    previous: AtomicU64,
    period_began: AtomicU64,
}

impl SlowestAnswer {
    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.current.load(Ordering::Relaxed).max(self.previous.load(Ordering::Relaxed)))
    }

    #[inline]
    pub fn note(&self, started: Time, now: Time) {
        let (latency, slowest) =
            (now.as_nanos().saturating_sub(started.as_nanos()), self.current.load(Ordering::Relaxed));
        let period = now.as_nanos().saturating_sub(self.period_began.load(Ordering::Relaxed));
        // Long jobs are rare, and are remembered for longer.
        if period >= LEAST_PERIOD && period / 10 >= slowest {
            self.period_began.store(now.as_nanos(), Ordering::Relaxed);
            self.previous.store(self.current.swap(latency, Ordering::Relaxed), Ordering::Relaxed);
        } else if latency > slowest {
            self.current.fetch_max(latency, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, ms};

    #[test]
    fn an_answer_is_remembered_for_its_period_and_the_next_and_a_long_job_makes_its_period_longer() {
        for (took, period) in [(100, 60_000), (20_000, 200_000)] {
            let slowest = SlowestAnswer::default();
            slowest.note(at(0).before(ms(took)), at(0));
            let remembered = [period - 1, period, period + 59_999, period + 60_000].map(|ended| {
                slowest.note(at(ended - 1), at(ended));
                slowest.get()
            });
            assert_eq!(remembered, [ms(took), ms(took), ms(took), ms(1)]);
        }
    }
}
