//! Keeps one circuit in step with the fleet's. The decisions are in `circuit.lua`.
//!
//! Every `u64` time here is in milliseconds on Redis's clock.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{RedisResult, Script};

use super::exchange::{LAPSE, Line, Request};
use super::task::{Instance, Link};
use crate::base::event::CircuitState;
use crate::mechanism::circuit::{CircuitBreaker, FleetBreak, Force, News, Report};
use crate::mechanism::keyed::Keyed;
use crate::runtime::clock::{self, Time, millis};
use crate::runtime::sync::Deferred;

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("members.lua"), include_str!("circuit.lua"))));

/// The stored code of a force is its place here, from 1. A reset is 0.
const FORCES: [CircuitState; 2] = [CircuitState::ForcedOpen, CircuitState::ForcedClosed];
/// The most of a reason that goes to the fleet, in bytes. It is part of every exchange.
const LONGEST_REASON: usize = 1024;

pub(super) struct CircuitLink {
    circuit: Arc<Keyed<CircuitBreaker>>,
    line: Line,
    /// The last that the circuit has followed.
    phase: Phase,
    order: Order,
    /// Redis's time in the last answer, and when that arrived. `None` after a failure.
    clock: Option<(u64, Time)>,
    has_joined: bool,
}

#[derive(Default)]
struct Phase {
    epoch: u64,
    open: bool,
    break_ends: u64,
    failed_probes: u32,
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
        let Some((redis_time, arrived)) = self.clock else { return };
        let Some(order) = self.circuit.unkeyed.take_order() else { return };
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
    }

    fn request(&mut self, report: &Report) -> Request {
        let Report { settings, window, .. } = report;
        (self.line.request(&SCRIPT, &self.order.reason))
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
        if order.stamp < self.order.stamp || order == self.order {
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
            self.circuit.change_each(|circuit| circuit.obey(force.clone(), &mut later));
        }
        self.order = order;
    }
}

impl Link for CircuitLink {
    type State = CircuitBreaker;

    fn new(circuit: Arc<Keyed<CircuitBreaker>>, instance: &Instance) -> Self {
        let line = Line::new(&instance.prefix, "circuit", &circuit.name);
        Self { circuit, line, phase: Phase::default(), order: Order::default(), clock: None, has_joined: false }
    }

    async fn exchange(&mut self, connection: &mut (impl ConnectionLike + Send)) -> RedisResult<()> {
        self.take_order();
        let Some(report) = self.circuit.unkeyed.report() else { return Ok(()) };
        let sent = clock::now();
        let (now, (permit, probed_at, refused), (epoch, open, break_ends, failed_probes), (stamp, force, ends, reason)): Answer =
            self.request(&report).send(connection).await?;
        let arrived = clock::now();
        let until = |time: u64| Duration::from_millis(time.saturating_sub(now));

        self.clock = Some((now, arrived));
        self.take_order();
        // Redis read its clock between `sent` and `arrived`. Forces and permits must not end late, nor breaks early.
        self.obey(Order { stamp, force, ends, reason }, |time| sent + until(time));
        self.has_joined = true;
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
        if self.circuit.unkeyed.follow(&report, news, arrived + LAPSE) {
            self.phase = Phase { epoch, open, break_ends, failed_probes };
        }
        Ok(())
    }

    fn go_alone(&mut self) {
        self.clock = None;
        self.circuit.unkeyed.go_alone();
    }
}
