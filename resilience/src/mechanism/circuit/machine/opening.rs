//! Which outcomes open a closed circuit.

use super::Machine;
use crate::base::event::Cause;
use crate::mechanism::circuit::window::Totals;
use crate::runtime::clock::Time;

/// The retries of fewer calls are no outage.
const LEAST_CALLS_IN_OUTAGE: u64 = 3;

/// The failures since the last answer.
#[derive(Clone, Copy)]
pub(crate) struct Streak {
    pub failures: u32,
    /// Those that were the first of their call.
    pub calls: u32,
    pub began: Time,
}

impl Machine {
    pub(super) fn reason_to_open(&self, now: Time) -> Option<Cause> {
        let totals = self.totals();
        let is_outage = |streak: Streak| {
            u64::from(streak.failures) >= self.min_calls()
                && u64::from(streak.calls) >= self.min_calls().min(LEAST_CALLS_IN_OUTAGE)
                && self.settings.outage_after.is_some_and(|after| now.since(streak.began) >= after)
        };
        let in_a_row =
            |streak: Streak| self.settings.consecutive_failures.is_some_and(|limit| streak.failures >= limit);
        (self.excess(totals).filter(|_| self.has_sample(totals)))
            .or(self.streak.is_some_and(in_a_row).then_some(Cause::ConsecutiveFailures))
            .or(self.streak.is_some_and(is_outage).then_some(Cause::Outage))
    }

    pub(super) fn excess(&self, totals: Totals) -> Option<Cause> {
        let share = |part: u64| part as f64 / totals.calls as f64;
        if share(totals.failures) >= self.settings.failure_ratio {
            Some(Cause::FailureRatio)
        } else if self.settings.failure_count.is_some_and(|limit| totals.failures >= limit.into()) {
            Some(Cause::FailureCount)
        } else if self.settings.slow_after.is_some() && share(totals.slow) >= self.settings.slow_ratio {
            Some(Cause::SlowCalls)
        } else {
            None
        }
    }

    pub fn min_calls(&self) -> u64 {
        self.settings.min_calls.min(self.settings.window_calls.unwrap_or(u32::MAX)).into()
    }

    pub(super) fn has_sample(&self, totals: Totals) -> bool {
        totals.calls >= self.min_calls()
    }
}
