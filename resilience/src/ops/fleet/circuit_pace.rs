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
