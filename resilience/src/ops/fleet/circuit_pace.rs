//! When a circuit is worth an exchange.

use std::time::Duration;

use super::exchange::{KEY_PERIOD, LAPSE, LINGER, REST_AFTER};
use crate::mechanism::circuit::Report;
use crate::runtime::clock::Time;

// A round can come a little early, so those of these that are meant to be whole rounds fall short of one.

/// How often a circuit with nothing to tell looks for news.
const LISTEN: Duration = Duration::from_millis(900);
/// How often an idle name with a vote reports, so that the vote stays counted.
const HEARTBEAT: Duration = Duration::from_millis(1900);
/// How often one without reports, which keeps its hash and clears out the members that have gone.
const REFRESH: Duration = Duration::from_secs(15);
/// An open name is busy for this long after its last call or its last news.
const LINGER_OPEN: Duration = Duration::from_secs(10);

pub(super) enum Due {
    Report,
    /// A read that only says whether anything has changed.
    Peek,
}

pub(super) struct Pace {
    is_key: bool,
    is_at_rest: bool,
    seen: Counts,
    last_call: Time,
    /// The last failure, slow call, refusal or change of state.
    last_trouble: Time,
    last_report: Time,
    last_answer: Time,
    has_untold_calls: bool,
    /// The last answer asks for a report in the next round.
    is_wanted: bool,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    successes: u64,
    epoch: u32,
    /// These fall with time, and only a call raises one.
    troubles: [u64; 4],
}

impl Counts {
    fn of(report: &Report) -> Self {
        let troubles = [report.window.failures, report.window.slow, report.streak.into(), report.refused];
        Self { successes: report.successes, epoch: report.epoch, troubles }
    }
}

impl Pace {
    pub fn new(is_key: bool, now: Time) -> Self {
        Self {
            is_key,
            is_at_rest: false,
            seen: Counts::default(),
            // A call is why a key is linked.
            last_call: if is_key { now } else { Time::MIN },
            last_trouble: Time::MIN,
            last_report: Time::MIN,
            last_answer: Time::MIN,
            has_untold_calls: false,
            is_wanted: false,
        }
    }

    pub fn is_at_rest(&self) -> bool {
        self.is_at_rest
    }

    fn shows_trouble(&self, report: &Report) -> bool {
        let has_more = Counts::of(report).troubles.iter().zip(&self.seen.troubles).any(|(now, before)| now > before);
        has_more || report.wants_probe || report.epoch != self.seen.epoch
    }

    /// Since the last round. A call that waits counts for as long as it does, so that it hears of a recovery.
    pub fn shows_calls(&self, report: &Report) -> bool {
        report.has_waiters || report.successes != self.seen.successes || self.shows_trouble(report)
    }

    fn observe(&mut self, report: &Report, now: Time) {
        if self.shows_trouble(report) {
            self.last_trouble = now;
        }
        if self.shows_calls(report) {
            (self.last_call, self.has_untold_calls) = (now, true);
        }
        self.seen = Counts::of(report);
    }

    /// Call it in every round.
    pub fn due(&mut self, report: &Report, now: Time, is_pressing: bool) -> Option<Due> {
        self.observe(report, now);
        let (idle, unreported) = (now.since(self.last_call), now.since(self.last_report));
        // The holder of a lease must be heard from for as long as its probe is out.
        self.is_at_rest = self.is_key && idle >= REST_AFTER && !(self.is_wanted && report.probing);
        let is_time = if self.is_key {
            let calm = now.since(self.last_trouble);
            calm < LISTEN
                || ((calm < REST_AFTER || report.is_open) && unreported >= LISTEN)
                || (self.has_untold_calls && unreported >= KEY_PERIOD)
        } else {
            let has_vote = report.window.calls > 0 || report.streak > 0 || report.is_open;
            idle < if report.is_open { LINGER_OPEN } else { LINGER }
                || unreported >= if has_vote { HEARTBEAT } else { REFRESH }
        };
        if !self.is_at_rest && (is_pressing || self.is_wanted || is_time) {
            self.has_untold_calls = false;
            return Some(Due::Report);
        }
        (!self.is_key && now.since(self.last_answer) >= LISTEN).then_some(Due::Peek)
    }

    /// Notes the answer to a report, and says when the circuit is on its own without another.
    pub fn reported(&mut self, now: Time, has_news: bool, holds_lease: bool) -> Time {
        if has_news && !self.is_key {
            self.last_call = now;
        }
        self.last_report = now;
        self.peeked(now, has_news || holds_lease)
    }

    /// As [`reported`](Self::reported), for a peek.
    pub fn peeked(&mut self, now: Time, has_news: bool) -> Time {
        (self.last_answer, self.is_wanted) = (now, has_news);
        now + LAPSE + if self.is_key { KEY_PERIOD + REST_AFTER } else { LISTEN }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::mechanism::circuit::Totals;
    use crate::mechanism::fixtures::{at, defaults};
    use crate::options::{CircuitSettings, Group};

    fn quiet() -> Report {
        Report {
            settings: Arc::new(CircuitSettings::read(&defaults(Group::Circuit))),
            min_calls: 10,
            window: Totals::default(),
            successes: 0,
            streak: 0,
            repeats: 0,
            base_break: Duration::ZERO,
            outage_age: None,
            refused: 0,
            failed_probes: 0,
            own_open: false,
            wants_probe: false,
            probing: false,
            has_waiters: false,
            probes_passed: None,
            is_open: false,
            epoch: 0,
        }
    }

    fn window(calls: u64, failures: u64, slow: u64) -> Report {
        Report { window: Totals { calls, failures, slow }, ..quiet() }
    }

    /// The times of the reports and of the peeks, where no answer has news.
    fn rounds(pace: &mut Pace, until: u64, report: impl Fn(u64) -> Report) -> (Vec<u64>, Vec<u64>) {
        let (mut reports, mut peeks) = (Vec::new(), Vec::new());
        for millis in (0..=until).step_by(200) {
            match pace.due(&report(millis), at(millis), false) {
                Some(Due::Report) => reports.push((millis, pace.reported(at(millis), false, false)).0),
                Some(Due::Peek) => peeks.push((millis, pace.peeked(at(millis), false)).0),
                None => {}
            }
        }
        (reports, peeks)
    }

    fn name() -> Pace {
        Pace::new(false, at(0))
    }

    fn key() -> Pace {
        Pace::new(true, at(0))
    }

    fn every(step: usize, times: std::ops::RangeInclusive<u64>) -> Vec<u64> {
        times.step_by(step).collect()
    }

    #[test]
    fn an_idle_name_peeks_each_second_and_reports_more_often_while_it_has_a_vote() {
        assert_eq!(rounds(&mut name(), 15_000, |_| quiet()), (vec![0, 15_000], every(1_000, 1_000..=14_000)));
        assert_eq!(rounds(&mut name(), 4_000, |_| window(1, 0, 0)), (vec![0, 2_000, 4_000], vec![1_000, 3_000]));
    }

    #[test]
    fn a_name_reports_in_every_round_for_a_while_after_a_call_and_for_longer_if_it_is_open() {
        let busy_until = |last| [every(200, 0..=last), vec![last + 2_000]].concat();
        assert_eq!(rounds(&mut name(), 6_000, |_| Report { streak: 1, ..quiet() }).0, busy_until(3_400));
        assert_eq!(rounds(&mut name(), 12_000, |_| Report { is_open: true, epoch: 1, ..quiet() }).0, busy_until(9_800));
    }

    #[test]
    fn a_key_that_is_well_reports_only_its_calls_and_rests_after_six_seconds_without_any() {
        for (until, is_at_rest) in [(8_800, false), (9_000, true)] {
            let mut key = key();
            let exchanges = rounds(&mut key, until, |millis| Report { successes: 1 + millis.min(3_000), ..quiet() });
            assert_eq!((exchanges, key.is_at_rest()), ((vec![0, 2_000, 4_000], vec![]), is_at_rest));
        }
    }

    #[test]
    fn a_key_in_trouble_reports_in_every_round_and_then_each_second_while_it_is_open_or_for_six() {
        let until = |last| [every(200, 0..=800), every(1_000, 1_800..=last)].concat();
        assert_eq!(rounds(&mut key(), 9_000, |_| window(1, 1, 0)).0, until(5_800));
        let waited_for = |_| Report { is_open: true, epoch: 1, has_waiters: true, ..quiet() };
        assert_eq!(rounds(&mut key(), 9_000, waited_for).0, until(8_800));
    }

    #[test]
    fn only_a_count_that_rises_shows_a_call() {
        for report in [window(1, 1, 0), window(1, 0, 1), Report { refused: 1, ..quiet() }] {
            let mut key = key();
            assert!(key.shows_calls(&report));
            key.observe(&report, at(0));
            assert!(!key.shows_calls(&report) && !key.shows_calls(&quiet()));
        }
        assert!(key().shows_calls(&Report { wants_probe: true, ..quiet() }));
    }

    #[test]
    fn news_asks_for_a_report_and_keeps_only_a_name_busy() {
        for (mut pace, lapse, reports) in [(name(), 2_900, every(200, 0..=3_400)), (key(), 10_000, vec![0])] {
            assert_eq!(pace.reported(at(0), true, false), at(lapse));
            assert_eq!(rounds(&mut pace, 5_000, |_| quiet()).0, reports);
        }
    }

    #[test]
    fn a_key_that_holds_the_lease_does_not_rest_while_its_probe_is_out() {
        let reports = |holds_lease, probing| {
            let mut key = key();
            key.reported(at(7_000), false, holds_lease);
            key.due(&Report { probing, ..quiet() }, at(7_200), true).is_some()
        };
        assert_eq!([reports(true, true), reports(true, false), reports(false, true)], [true, false, false]);
    }
}
