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
    /// It has been dropped, so no answer can come now.
    pub is_last_report: bool,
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
    /// Set if the wait was found only afterwards. Perhaps nobody was polling or calling, and an answer is on its way.
    grace_ends: Option<Time>,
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
        let first = Reports { waited: Duration::ZERO, counted_to: self.last_answer, attempts: 0, grace_ends: None };
        let reports = self.reports.get_or_insert_with(|| Box::new(first));
        let unwatched = report.waited.min(now.since(reports.counted_to));
        if unwatched.saturating_sub(report.overdue_after) > report.stall_after / 2 {
            reports.grace_ends.get_or_insert(now + report.overdue_after);
        }
        reports.waited += unwatched;
        reports.counted_to = now;
        reports.attempts += u64::from(report.is_first_report);
        let is_sure = report.is_last_report || reports.grace_ends.is_none_or(|ends| now >= ends);
        is_sure && reports.waited >= report.stall_after && reports.attempts >= min_calls
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, ms};

    fn report(waited: u64) -> Unanswered {
        let (overdue_after, stall_after) = (ms(100), ms(1_000));
        Unanswered { waited: ms(waited), overdue_after, stall_after, is_first_report: true, is_last_report: false }
    }

    #[test]
    fn an_attempt_that_answers_have_overtaken_shows_nothing() {
        let hangs =
            |waited| Silence::since(at(0)).note(Unanswered { is_last_report: true, ..report(waited) }, 1, at(1_000));
        assert_eq!([1_100, 1_101].map(hangs), [true, false]);
    }

    #[test]
    fn a_wait_that_is_mostly_found_afterwards_leaves_time_for_an_answer() {
        let hangs = |first, later: [u64; 2]| {
            let mut silence = Silence::since(at(0));
            assert!(!silence.note(report(first), 1, at(first)));
            later.map(|millis| silence.note(report(millis), 1, at(millis)))
        };
        assert_eq!(hangs(400, [1_000, 1_100]), [true, true]);
        assert_eq!(hangs(399, [1_000, 1_100]), [false, true]);
    }
}
