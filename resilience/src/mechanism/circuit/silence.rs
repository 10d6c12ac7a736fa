//! How long attempts have waited since a circuit's last answer. This is how it notices a hang.

use std::time::Duration;

use crate::runtime::clock::Time;

/// What an attempt that has had no answer tells its circuit.
#[derive(Clone, Copy)]
pub(crate) struct Unanswered {
    pub waited: Duration,
    /// Far longer than answers take. An attempt reports only once it has waited this long.
    pub overdue_after: Duration,
    pub stall_after: Duration,
    pub is_first_report: bool,
}

#[derive(Clone)]
pub(super) struct Silence {
    last_answer: Time,
    /// Boxed, since each key has a circuit.
    reports: Option<Box<Reports>>,
}

#[derive(Clone)]
struct Reports {
    /// The time during which some attempt was waiting, up to `counted_to`. An idle night is no silence.
    waited: Duration,
    counted_to: Time,
    attempts: u64,
}

impl Silence {
    pub fn since(last_answer: Time) -> Self {
        Self { last_answer, reports: None }
    }

    /// Says whether the dependency now seems to hang.
    pub fn note(&mut self, report: Unanswered, min_calls: u64, now: Time) -> bool {
        // One that answers have overtaken is a long job, or is lost. It says nothing of the dependency as it is now.
        if report.waited > now.since(self.last_answer).saturating_add(report.overdue_after) {
            return false;
        }
        let first = || Box::new(Reports { waited: Duration::ZERO, counted_to: self.last_answer, attempts: 0 });
        let reports = self.reports.get_or_insert_with(first);
        reports.waited += report.waited.min(now.since(reports.counted_to));
        reports.counted_to = now;
        reports.attempts += u64::from(report.is_first_report);
        reports.waited >= report.stall_after && reports.attempts >= min_calls
    }
}
