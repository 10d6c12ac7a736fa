//! A circuit's rules, as a state machine that is given the time and knows nothing of threads.

mod force;
mod opening;

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::force::Force;
use self::opening::Streak;
use super::outage::Outage;
use super::peers::Peers;
use super::silence::{Silence, Unanswered};
use super::waiters::Admits;
use super::window::{Totals, Window, one};
use crate::base::classify::Health;
use crate::base::event::{Cause, CircuitState};
use crate::options::{CircuitSettings, Mode};
use crate::runtime::clock::{Time, nanos};
use crate::runtime::random::Random;

/// The share of calls that a ramp admits at its very start, so that it is not in effect still open.
const RAMP_FLOOR: f64 = 0.05;
/// A circuit that is due for a probe and gets none for this long may be getting no traffic because it is down.
const STAYS_DOWN_FOR: Duration = Duration::from_secs(5);

#[derive(Clone)]
enum Phase {
    /// While ramping up, each call adds the current share to `ramp_credit`, and needs a credit of 1.
    Closed {
        ramp_credit: Option<f64>,
    },
    Open,
    /// The probes that hold a slot, with their start, and the number that have succeeded.
    HalfOpen {
        running: Vec<(ProbeId, Time)>,
        passed: u32,
    },
    ForcedOpen,
    ForcedClosed,
}

pub(super) type ProbeId = NonZeroU32;

/// The greatest that a ticket has room for.
const LAST_PROBE: u32 = (1 << 24) - 1;

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sample {
    pub health: Health,
    /// Makes the call count even if its health is unknown.
    pub slow: bool,
    /// An earlier attempt of its call has been counted.
    pub is_repeat: bool,
    /// When it started, if it ran out of time. It has been failing since then.
    pub timed_out_from: Option<Time>,
}

pub(super) enum Decision {
    Call,
    Probe(ProbeId),
    /// With the time until a call may be admitted, if that is known.
    Refused(Option<Duration>),
}

pub(super) struct Machine {
    pub settings: Arc<CircuitSettings>,
    /// Grows with each change of state, so that the outcomes of calls from before it can be told apart.
    pub epoch: u32,
    pub since: Time,
    pub cause: Cause,
    /// Boxed, since each key has a machine.
    pub forced: Option<Box<Force>>,
    /// Only while the circuit is `shared`.
    pub peers: Option<Box<Peers>>,
    phase: Phase,
    window: Window,
    pub streak: Option<Streak>,
    silence: Silence,
    /// There while it is open or half-open, and afterwards for as long as its recovery is in doubt.
    pub outage: Option<Box<Outage>>,
    last_probe: ProbeId,
}

impl Machine {
    pub fn new(settings: Arc<CircuitSettings>, forced: Option<Box<Force>>, now: Time) -> Self {
        let mut machine = Self {
            window: Window::new(&settings, now),
            peers: settings.shared.then(Box::default),
            settings,
            epoch: 0,
            since: now,
            cause: Cause::Created,
            forced,
            phase: Phase::Closed { ramp_credit: None },
            streak: None,
            silence: Silence::since(now),
            outage: None,
            last_probe: ProbeId::MIN,
        };
        machine.follow_force(now);
        machine
    }

    /// The same circuit, without the probes that are running: they report to this one.
    pub fn copy(&self) -> Self {
        let phase = match self.phase {
            Phase::HalfOpen { .. } => Phase::HalfOpen { running: Vec::new(), passed: 0 },
            _ => self.phase.clone(),
        };
        let (settings, forced) = (self.settings.clone(), self.forced.clone());
        let peers = settings.shared.then(Box::default);
        Self {
            settings,
            forced,
            peers,
            phase,
            window: self.window.clone(),
            outage: self.outage.clone(),
            silence: self.silence.clone(),
            ..*self
        }
    }

    pub fn state(&self) -> CircuitState {
        match self.phase {
            Phase::Closed { .. } => CircuitState::Closed,
            Phase::Open => CircuitState::Open,
            Phase::HalfOpen { .. } => CircuitState::HalfOpen,
            Phase::ForcedOpen => CircuitState::ForcedOpen,
            Phase::ForcedClosed => CircuitState::ForcedClosed,
        }
    }

    pub fn totals_at(&self, now: Time) -> Totals {
        self.window.totals_at(now)
    }

    pub fn totals(&self) -> Totals {
        self.window.totals()
    }

    /// Whether refusals are carried out, and not only observed.
    pub fn enforces(&self) -> bool {
        self.settings.mode != Mode::Observe || self.forced.is_some()
    }

    /// Whether every call is admitted, with nothing to keep track of.
    pub fn admits_all(&self) -> bool {
        matches!(self.phase, Phase::Closed { ramp_credit: None } | Phase::ForcedClosed)
    }

    /// The time during which every call is refused.
    pub fn pause(&self) -> Option<Range<Time>> {
        match self.phase {
            Phase::Open => {
                let fleet_break = self.peers.as_ref().and_then(|peers| peers.fleet_break);
                Some(self.since..fleet_break.map_or_else(|| self.since + self.break_length(), |fleet| fleet.ends))
            }
            Phase::ForcedOpen => Some(Time::MIN..self.force_ends()),
            _ => None,
        }
    }

    /// As far as it can tell without being asked: a ramp or a fleet may still refuse a call.
    pub fn admits(&self) -> Admits {
        match (&self.phase, self.pause()) {
            _ if !self.enforces() => Admits::Calls,
            (_, Some(pause)) if pause.end == Time::MAX => Admits::Nobody,
            (_, Some(pause)) => Admits::ProbeFrom(pause.end),
            (Phase::HalfOpen { running, passed }, None) => {
                let is_full = *passed as usize + running.len() >= self.settings.probes as usize;
                let oldest = running.first().filter(|_| is_full);
                Admits::ProbeFrom(oldest.map_or(self.since, |(_, started)| *started + self.base_break()))
            }
            _ => Admits::Calls,
        }
    }

    /// The time during which any number of successes can be added later, with the same result as one by one. The
    /// newest part of the window must be a whole sample by itself, or a success that is added late might complete one.
    pub fn fast_window(&self) -> Option<Range<Time>> {
        let harmless = self.has_sample(self.window.newest()) && self.excess(self.totals()).is_none();
        match self.phase {
            Phase::Closed { .. } if harmless && self.outage.is_none() => Some(self.window.current()),
            Phase::ForcedClosed => {
                let Range { start, end } = self.window.current();
                Some(start..end.min(self.force_ends()))
            }
            _ => None,
        }
    }

    /// Adds the successes of the last [fast window](Self::fast_window), then brings everything up to `now`.
    pub fn catch_up(&mut self, successes: (u64, Time), now: Time) {
        self.add_successes(successes);
        if self.force_has_ended(now) {
            self.reset(now);
        }
        self.window.advance(now);
        // If the clock has gone back, what began later begins now.
        self.since = self.since.min(now);
        self.streak.iter_mut().for_each(|streak| streak.began = streak.began.min(now));
        self.outage.iter_mut().for_each(|outage| outage.began = outage.began.min(now));
        if matches!(self.phase, Phase::Closed { .. }) && now.since(self.since) >= self.settings.window {
            self.outage = None;
        }
    }

    pub fn add_successes(&mut self, (successes, latest): (u64, Time)) {
        if successes > 0 {
            self.window.add(Totals { calls: successes, ..Totals::default() });
            self.answered(successes, latest);
        }
    }

    fn answered(&mut self, successes: u64, latest: Time) {
        self.streak = None;
        self.silence = Silence::since(latest);
        self.peers.iter_mut().for_each(|peers| peers.successes += successes);
    }

    /// Whether the fleet, if there is one, leaves the next probe to this instance.
    fn may_probe(&mut self, now: Time) -> bool {
        let luck = self.outage.as_ref().filter(|_| matches!(self.phase, Phase::Open)).map_or(0.0, |outage| outage.luck);
        let jitter = Duration::from_nanos((nanos(self.base_break()) as f64 * self.settings.open_jitter * luck) as u64);
        self.peers.as_mut().is_none_or(|peers| peers.may_probe(now, jitter))
    }

    /// A call that `has_probed` in vain may itself be the trouble, so it leaves the next probe to any other that waits.
    pub fn admit(&mut self, has_probed: bool, now: Time) -> Decision {
        let pause = self.pause();
        if let Some(pause) = pause.as_ref().filter(|pause| now < pause.end) {
            return Decision::Refused(time_left(pause, now));
        }
        let stands_back = has_probed && self.current_outage().is_some_and(Outage::has_waiting_calls);
        if stands_back || (self.peers.is_some() && !self.may_probe(now)) {
            return Decision::Refused(None);
        }
        if pause.is_some() {
            self.enter(Phase::HalfOpen { running: Vec::new(), passed: 0 }, Cause::BreakEnded, now);
        }
        // A ramp that refuses nothing would only hide outcomes from the window.
        let ramp_up = self.settings.ramp_up.filter(|_| self.enforces());
        let patience = self.base_break();
        match &mut self.phase {
            Phase::HalfOpen { running, passed } => {
                // A probe that hangs gives up its slot, though not its say.
                running.retain_mut(|(_, started)| {
                    *started = now.min(*started);
                    now.since(*started) < patience
                });
                if *passed as usize + running.len() >= self.settings.probes as usize && !running.is_empty() {
                    return Decision::Refused(None);
                }
                self.last_probe = ProbeId::MIN.saturating_add(self.last_probe.get() % LAST_PROBE);
                running.push((self.last_probe, now));
                // If it hangs, the next is let in after a break that suits the outage as it is now.
                self.outage.iter_mut().for_each(|outage| outage.begin_break(outage.luck, now));
                Decision::Probe(self.last_probe)
            }
            Phase::Closed { ramp_credit } => {
                let progress = ramp_up.map_or(1.0, |ramp| now.since(self.since).div_duration_f64(ramp));
                *ramp_credit = ramp_credit.filter(|_| progress < 1.0).map(|credit| credit + progress.max(RAMP_FLOOR));
                match ramp_credit {
                    Some(credit) if *credit < 1.0 => return Decision::Refused(None),
                    Some(credit) => *credit -= 1.0,
                    None => {}
                }
                Decision::Call
            }
            _ => Decision::Call,
        }
    }

    /// Takes the outcome of a call that was admitted in this epoch.
    pub fn record(&mut self, probe: Option<ProbeId>, sample: Sample, now: Time, random: &Random) {
        let (failed, answered) = (sample.health == Health::Failure, sample.health.is_answer());
        if let Phase::HalfOpen { running, passed } = &mut self.phase {
            running.retain(|(id, _)| Some(*id) != probe);
            *passed += u32::from(answered);
            if failed || sample.slow {
                self.fail_probe(now, random);
            } else if answered && *passed >= self.settings.probes {
                // A permanent error may never have reached the dependency, so the recovery is in doubt.
                let outage = self.outage.take().filter(|_| sample.health == Health::PermanentError);
                self.recover(now);
                self.outage = outage;
            }
            return;
        }
        if answered {
            self.answered(1, now);
        } else if failed {
            let began = sample.timed_out_from.unwrap_or(now);
            let streak = self.streak.get_or_insert(Streak { failures: 0, calls: 0, began });
            streak.failures = streak.failures.saturating_add(1);
            streak.calls = streak.calls.saturating_add((!sample.is_repeat).into());
        } else if !sample.slow {
            return;
        }
        self.window.add(one(failed, sample.slow));
        let Phase::Closed { .. } = self.phase else { return };
        if failed && self.outage.is_some() {
            return self.fail_probe(now, random);
        }
        if sample.health == Health::Success || self.has_sample(self.totals()) {
            self.outage = None;
        }
        if let Some(cause) = self.reason_to_open(now) {
            self.open(cause, now, random);
        }
    }

    /// Takes an answer to a call from an earlier epoch. If the circuit opened for want of one, the dependency was only slow.
    pub fn record_late_answer(&mut self, now: Time) {
        let in_set_break = self.settings.open_for.is_some() && self.pause().is_some_and(|pause| now < pause.end);
        if !in_set_break && self.current_outage().is_some_and(|outage| outage.cause == Cause::Stalled) {
            self.recover(now);
        }
    }

    pub fn note_unanswered(&mut self, report: Unanswered, now: Time, random: &Random) {
        if matches!(self.phase, Phase::Closed { .. }) && self.silence.note(report, self.min_calls(), now) {
            self.open(Cause::Stalled, now, random);
        }
    }

    /// Attempts have not been polled, so their having had no answer shows nothing.
    pub fn excuse_silence(&mut self, now: Time) {
        self.silence = Silence::since(now);
    }

    fn fail_probe(&mut self, now: Time, random: &Random) {
        self.outage.iter_mut().for_each(|outage| outage.failed_probes = outage.failed_probes.saturating_add(1));
        self.open(Cause::ProbeFailed, now, random);
    }

    pub fn recover(&mut self, now: Time) {
        let ramp_credit = self.settings.ramp_up.map(|_| 1.0);
        self.start_afresh(Phase::Closed { ramp_credit }, Cause::ProbesSucceeded, now);
    }

    /// Starts a break, unless the circuit is forced.
    pub fn open(&mut self, cause: Cause, now: Time, random: &Random) {
        if !matches!(self.phase, Phase::ForcedOpen | Phase::ForcedClosed) {
            self.outage.take_if(|_| cause == Cause::Forced);
            let failing_for = self.streak.map_or(Duration::MAX, |streak| now.since(streak.began));
            let new = || Box::new(Outage::new(cause, failing_for, now));
            self.outage.get_or_insert_with(new).begin_break(random.unit(), now);
            self.enter(Phase::Open, cause, now);
        }
    }

    /// `None` unless it is open or half-open.
    pub fn current_outage(&self) -> Option<&Outage> {
        self.outage.as_deref().filter(|_| matches!(self.phase, Phase::Open | Phase::HalfOpen { .. }))
    }

    fn break_length(&self) -> Duration {
        self.outage.as_ref().map_or(Duration::ZERO, |outage| outage.break_length(&self.settings))
    }

    /// As [`Outage::base_break`], or what it would be for an outage that began now.
    pub fn base_break(&self) -> Duration {
        let fresh = Outage::new(Cause::Outage, Duration::MAX, self.since);
        self.outage.as_deref().unwrap_or(&fresh).base_break(&self.settings)
    }

    /// Whether it refuses calls, or would if they came: between short breaks it is no better than during them.
    pub fn is_down(&self, now: Time) -> bool {
        let pause_ends = self.pause().map_or(Time::MIN, |pause| pause.end);
        let Some(outage) = self.current_outage() else { return now < pause_ends };
        let (next_probe, has_hung) = match self.phase {
            Phase::HalfOpen { passed: 0, .. } => {
                (outage.latest_step() + self.base_break(), outage.latest_step() >= self.since + self.base_break())
            }
            _ => (pause_ends, false),
        };
        let follows_outage = self.settings.open_for.is_none() && outage.cause != Cause::Forced;
        if follows_outage || outage.failed_probes > 0 || has_hung {
            let fleet_break = self.peers.as_ref().and_then(|peers| peers.fleet_break);
            now < fleet_break.map_or(next_probe, |fleet| fleet.busy_until.max(next_probe)) + STAYS_DOWN_FOR
        } else {
            now < pause_ends
        }
    }

    pub fn configure(&mut self, settings: Arc<CircuitSettings>, now: Time) {
        if (settings.window, settings.window_calls) != (self.settings.window, self.settings.window_calls) {
            self.window = self.window.reshaped(&settings, now);
        }
        self.peers = settings.shared.then(|| self.peers.take().unwrap_or_default());
        self.settings = settings;
        self.follow_force(now);
    }

    /// Whether a key's circuit is more than a window past any break, and past its ramp.
    pub fn is_idle(&self, now: Time) -> bool {
        let break_end = match (&self.phase, self.cause) {
            (Phase::Open, _) => self.since + self.break_length(),
            (_, Cause::BreakEnded | Cause::ProbesSucceeded) => self.since,
            _ => return true,
        };
        now >= break_end + self.settings.window.max(self.settings.ramp_up.unwrap_or_default())
    }

    /// Whether it has no break and no outcome on record.
    pub fn is_as_new(&self, now: Time) -> bool {
        self.current_outage().is_none() && self.is_idle(now) && self.streak.is_none() && self.totals_at(now).calls == 0
    }

    fn start_afresh(&mut self, phase: Phase, cause: Cause, now: Time) {
        self.window = Window::new(&self.settings, now);
        (self.streak, self.outage, self.silence) = (None, None, Silence::since(now));
        self.enter(phase, cause, now);
    }

    fn enter(&mut self, phase: Phase, cause: Cause, now: Time) {
        if let Some(peers) = &mut self.peers {
            peers.fleet_break.take_if(|_| !matches!(phase, Phase::HalfOpen { .. }));
        }
        (self.phase, self.cause, self.since) = (phase, cause, now);
        self.epoch = self.epoch.wrapping_add(1);
    }
}

/// The time left of a pause, unless it has no end.
pub(super) fn time_left(pause: &Range<Time>, now: Time) -> Option<Duration> {
    (pause.end != Time::MAX).then(|| pause.end.since(now))
}
