//! Keeps one circuit in step with the fleet's. The decisions are in `circuit.lua`.
//!
//! Every `u64` time here is in milliseconds on Redis's clock.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{RedisResult, Script, Value};

use super::circuit_pace::{Due, Pace};
use super::exchange::{Line, Request};
use super::links::{Instance, Link, StateLink, Subject};
use crate::base::event::CircuitState;
use crate::mechanism::circuit::{CircuitBreaker, FleetBreak, FleetPhase, Force, News, Report};
use crate::mechanism::keyed::ListedKey;
use crate::runtime::clock::{self, Time, millis};
use crate::runtime::sync::Deferred;

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("members.lua"), include_str!("circuit.lua"))));
static PEEK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("peek.lua")));

/// The stored code of a force is its place here, from 1. A reset is 0.
const FORCES: [CircuitState; 2] = [CircuitState::ForcedOpen, CircuitState::ForcedClosed];
/// The most of a reason that goes to the fleet, in bytes. It is part of every exchange.
const LONGEST_REASON: usize = 1024;

pub(super) struct CircuitLink {
    circuit: Subject<CircuitBreaker>,
    line: Line,
    pace: Pace,
    /// The report that is out, and when it was made. With `None`, an answer is to a peek.
    sent: Option<(Report, Time)>,
    /// The last that the circuit has followed.
    phase: FleetPhase,
    /// A key's has only a stamp, which resets it: its name's link passes the force on.
    order: Order,
    /// The stamp of the name's order, for its keys.
    name_stamp: Arc<AtomicU64>,
    /// That of the order in Redis.
    stored_stamp: u64,
    /// Redis's time in the last answer, and when that arrived. `None` after a failure.
    clock: Option<(u64, Time)>,
    has_joined: bool,
}

#[derive(Default, PartialEq)]
struct Order {
    stamp: u64,
    force: usize,
    /// 0 for never.
    ends: u64,
    reason: String,
}

type Answer = (u64, (u64, u64, u64), (u64, bool, u64, u32), (u64, usize, u64, String));

impl CircuitLink {
    /// Puts an order that was given here on Redis's clock. That errs early, so no delay can lengthen a force.
    fn take_order(&mut self) {
        if self.line.is_for_key() {
            self.order.stamp = self.name_stamp.load(Ordering::SeqCst);
            return;
        }
        let Some((redis_time, arrived)) = self.clock else { return };
        let Some(order) = self.circuit.take_order() else { return };
        let convert = |time: Time| {
            let later = time.since(arrived).as_millis() as u64;
            redis_time.saturating_add(later).saturating_sub(millis(arrived.since(time))).max(1)
        };
        // It overrules whatever this instance knew when it was given.
        let stamp = convert(order.given).max(self.order.stamp.max(self.phase.epoch).saturating_add(1));
        self.order = order.force.map_or(Order { stamp, ..Order::default() }, |Force { state, ends, reason }| {
            let reason = reason.as_deref().unwrap_or_default();
            Order {
                stamp,
                force: FORCES.iter().position(|force| *force == state).map_or(0, |place| place + 1),
                ends: ends.map_or(0, convert),
                reason: reason[..reason.floor_char_boundary(LONGEST_REASON)].to_owned(),
            }
        });
        self.name_stamp.store(stamp, Ordering::SeqCst);
    }

    fn report(&mut self, report: &Report) -> Request {
        let Report { settings, window, .. } = report;
        (self.line.report(&SCRIPT, &self.order.reason))
            .with("epoch", self.phase.epoch)
            .with("open", self.phase.open)
            .with("break_ends", self.phase.break_ends)
            .with("failed_probes", self.phase.failed_probes)
            .with("stamp", self.order.stamp)
            .with("force", self.order.force)
            .with("force_ends", self.order.ends)
            .with("calls", window.calls)
            .with("failures", window.failures)
            .with("slow", window.slow)
            .with("successes", report.successes)
            .with("streak", report.streak)
            .with("repeats", report.repeats)
            .with("in_outage", report.outage_age.is_some())
            .with("outage_age", report.outage_age.map_or(0, millis))
            .with("refused", report.refused)
            .with("own_failed_probes", report.failed_probes)
            .with("own_open", report.own_open)
            .with("wants_probe", report.wants_probe)
            .with("probing", report.probing)
            .with("probes_passed", report.probes_passed == Some(true))
            .with("probe_failed", report.probes_passed == Some(false))
            .with("min_calls", report.min_calls)
            .with("failure_ratio", settings.failure_ratio)
            .with("slow_ratio", settings.slow_ratio)
            .with("failure_count", settings.failure_count.unwrap_or(0))
            .with("consecutive_failures", settings.consecutive_failures.unwrap_or(0))
            .with("outage_after", settings.outage_after.map_or(0, millis))
            .with("follows", settings.open_for.is_none())
            .with("open_for", millis(report.base_break))
            .with("max_open_for", millis(settings.open_for.and(settings.max_open_for).unwrap_or(report.base_break)))
    }

    /// `local` gives a time of Redis's on our clock.
    fn obey(&mut self, order: Order, local: impl Fn(u64) -> Time) {
        if self.line.is_for_key() || order.stamp < self.order.stamp || order == self.order {
            return;
        }
        let force = order.force.checked_sub(1).and_then(|place| FORCES.get(place)).map(|&state| Force {
            state,
            ends: (order.ends != 0).then(|| local(order.ends)),
            reason: (!order.reason.is_empty()).then(|| order.reason.as_str().into()),
        });
        // A reset from before this instance joined is not meant for it.
        if self.has_joined || force.as_ref().is_some_and(|force| !force.has_ended(clock::now())) {
            let mut later = Deferred::default();
            self.circuit.keyed.change_each(CircuitBreaker::obeying(force, &mut later));
        }
        self.name_stamp.store(order.stamp, Ordering::SeqCst);
        self.order = order;
    }

    fn follow_peek(&mut self, answer: Value) -> RedisResult<()> {
        let stored: (i64, i64) = redis::from_redis_value(answer)?;
        let has_news = stored != (self.phase.epoch as i64, self.stored_stamp as i64);
        self.circuit.expect_news(Some(self.pace.peeked(clock::now(), has_news)));
        Ok(())
    }

    fn follow_report(&mut self, answer: Value, report: &Report, sent: Time) -> RedisResult<()> {
        let (now, (permit, probed_at, refused), (epoch, open, break_ends, failed_probes), (stamp, force, ends, reason)): Answer =
            redis::from_redis_value(answer)?;
        let arrived = clock::now();
        let until = |time: u64| Duration::from_millis(time.saturating_sub(now));

        self.clock = Some((now, arrived));
        self.take_order();
        // Redis read its clock between `sent` and `arrived`. Forces and permits must not end late, nor breaks early.
        self.obey(Order { stamp, force, ends, reason }, |time| sent + until(time));
        (self.has_joined, self.stored_stamp) = (true, stamp);
        let news = match (open, self.phase.open) {
            (true, _) => {
                let past = |time: u64| sent.before(Duration::from_millis(now.saturating_sub(time)));
                let ends = if break_ends > now { arrived + until(break_ends) } else { past(break_ends) };
                let (busy_until, permit) = (ends.max(past(probed_at)), sent + Duration::from_millis(permit));
                News::Open(FleetBreak { ends, busy_until, failed_probes, refused, permit })
            }
            (false, true) => News::Recovered { in_doubt: failed_probes > 0 },
            (false, false) => News::Closed,
        };
        let phase = FleetPhase { epoch, open, break_ends, failed_probes };
        let lapses = self.pace.reported(arrived, phase != self.phase, permit > 0);
        if self.circuit.follow(report, news, lapses) {
            self.phase = phase;
        }
        Ok(())
    }
}

impl StateLink for CircuitLink {
    type State = CircuitBreaker;

    fn new(circuit: Subject<CircuitBreaker>, of_name: Option<&Self>, instance: &Instance) -> Self {
        let key = circuit.key.as_ref().map(ListedKey::digest);
        let name_stamp: Arc<AtomicU64> = of_name.map(|link| link.name_stamp.clone()).unwrap_or_default();
        let since_order = FleetPhase { epoch: name_stamp.load(Ordering::SeqCst), ..FleetPhase::default() };
        Self {
            // The same member each time that a key wakes, or its last report would be a second vote.
            line: Line::new(&instance.prefix, "circuit", &circuit.keyed.name, key, instance.member),
            pace: Pace::new(key.is_some(), clock::now()),
            sent: None,
            phase: circuit.wake().unwrap_or(since_order),
            circuit,
            order: Order::default(),
            name_stamp,
            stored_stamp: 0,
            clock: None,
            has_joined: false,
        }
    }

    fn subject(&self) -> &Subject<CircuitBreaker> {
        &self.circuit
    }

    fn is_at_rest(&self) -> bool {
        // A long call may have ended since the last round.
        self.pace.is_at_rest() && self.circuit.report().is_none_or(|report| !self.pace.shows_calls(&report))
    }
}

impl Link for CircuitLink {
    fn request(&mut self, now: Time, hurry: bool) -> Option<Request> {
        self.take_order();
        let (report, was_at_rest) = (self.circuit.report()?, self.pace.is_at_rest());
        let due = self.pace.due(&report, now, hurry || !self.is_in_sync() || self.order.stamp > self.stored_stamp);
        match (was_at_rest, self.pace.is_at_rest()) {
            (false, true) => self.circuit.rest(self.phase),
            (true, false) => _ = self.circuit.wake(),
            _ => {}
        }
        let (request, sent) = match due? {
            Due::Report => (self.report(&report), Some((report, now))),
            Due::Peek => (self.line.question(&PEEK), None),
        };
        self.sent = sent;
        Some(request)
    }

    fn follow(&mut self, answer: Value) -> RedisResult<()> {
        match self.sent.take() {
            Some((report, sent)) => self.follow_report(answer, &report, sent),
            None => self.follow_peek(answer),
        }
    }

    fn go_alone(&mut self) {
        self.clock = None;
        self.circuit.expect_news(None);
    }

    fn is_in_sync(&self) -> bool {
        self.clock.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{alone, defaults, ms};
    use crate::mechanism::keyed::Keyed;
    use crate::options::{Entry, Group, Input, Origin};

    /// Redis's time in every answer.
    const NOW: i64 = 1_000_000;

    fn link() -> CircuitLink {
        let (mut options, shared) =
            (defaults(Group::Circuit), Entry { word: "circuit", inner: Some("shared"), input: Input::Flag(true) });
        options.add(shared, &Origin::BuiltIn, &[]).unwrap();
        let keyed = Arc::new(Keyed::new("orders".into(), &options, &Arc::default()));
        CircuitLink::new(Subject { keyed, key: None }, None, &Instance { prefix: "app".into(), expected: 2, member: 1 })
    }

    /// `phase` is the epoch, whether it is open, the end of the break and the failed probes; `order` the stamp, the force
    /// and its end.
    fn exchange(link: &mut CircuitLink, permit: i64, phase: [i64; 4], order: [i64; 3], reason: &str) -> Request {
        let numbers = |numbers: &[i64]| Vec::from_iter(numbers.iter().copied().map(Value::Int));
        let order = [numbers(&order), vec![Value::BulkString(reason.into())]].concat();
        let parts = [numbers(&[permit, 0, 0]), numbers(&phase), order].map(Value::Array);
        let request = link.request(clock::now(), true).unwrap();
        link.follow(Value::Array([Value::Int(NOW)].into_iter().chain(parts).collect())).unwrap();
        request
    }

    fn reports(link: &mut CircuitLink, hurry: bool) -> bool {
        link.request(clock::now(), hurry).is_some() && link.sent.is_some()
    }

    #[test]
    fn a_quiet_circuit_reports_only_in_a_hurry_out_of_touch_with_a_lease_or_with_an_order() {
        alone(|| {
            let in_sync = |permit| {
                let mut link = link();
                exchange(&mut link, permit, [0; 4], [0; 3], "");
                link
            };
            assert!(
                !reports(&mut in_sync(0), false) && reports(&mut in_sync(0), true) && reports(&mut in_sync(5), false)
            );

            let mut alone = in_sync(0);
            alone.go_alone();
            assert!(reports(&mut alone, false) && alone.circuit.in_sync(clock::now()) == Some(false));
            let mut ordered = CircuitLink { order: Order { stamp: 1, ..Order::default() }, ..in_sync(0) };
            assert!(reports(&mut ordered, false));
        });
    }

    #[test]
    fn a_force_from_here_is_told_by_its_code() {
        alone(|| {
            for (state, code) in [(CircuitState::ForcedOpen, 1.0), (CircuitState::ForcedClosed, 2.0)] {
                let mut link = link();
                exchange(&mut link, 0, [0; 4], [0; 3], "");
                link.circuit.steer(
                    Some(Force { state, ends: None, reason: None }),
                    clock::now(),
                    &mut Deferred::default(),
                );
                assert_eq!(link.request(clock::now(), false).unwrap().number("force"), code);
            }
        });
    }

    #[test]
    fn a_force_from_elsewhere_has_its_end_and_its_reason_and_an_older_one_is_ignored() {
        alone(|| {
            let mut link = link();
            let mut force_after = |order, reason| {
                exchange(&mut link, 0, [0; 4], order, reason);
                let Force { state, ends, reason } = link.circuit.status(clock::now()).force.unwrap();
                (state, ends.map(|ends| ends <= clock::now() + ms(3_600_000)), reason.map(|reason| reason.to_string()))
            };
            assert_eq!(
                force_after([5, 1, NOW + 3_600_000], "upgrade"),
                (CircuitState::ForcedOpen, Some(true), Some("upgrade".into()))
            );
            assert_eq!(force_after([5, 2, 0], ""), (CircuitState::ForcedClosed, None, None));
            assert_eq!(force_after([4, 1, 0], ""), (CircuitState::ForcedClosed, None, None));
        });
    }

    #[test]
    fn a_recovery_is_in_doubt_if_the_fleet_says_so() {
        alone(|| {
            for failed_probes in [0, 1] {
                let mut link = link();
                exchange(&mut link, 0, [1, 1, NOW + 3_600_000, 0], [0; 3], "");
                assert_eq!(link.circuit.state(), CircuitState::Open);
                exchange(&mut link, 0, [2, 0, 0, failed_probes], [0; 3], "");
                let report = link.request(clock::now(), false).unwrap();
                let numbers = ["in_outage", "probes_passed", "probe_failed"].map(|name| report.number(name));
                assert_eq!((link.circuit.state(), numbers), (CircuitState::Closed, [failed_probes as f64, 1.0, 0.0]));
            }
        });
    }
}
