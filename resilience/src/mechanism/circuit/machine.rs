//! A circuit's rules, as a state machine that is given the time and knows nothing of threads.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::peers::Peers;
use super::window::{Totals, Window, one};
use crate::base::classify::Health;
use crate::base::event::{Cause, CircuitState};
use crate::options::{CircuitSettings, Mode};
use crate::runtime::clock::{Time, nanos};
use crate::runtime::random::Random;

/// The share of calls that a ramp admits at its very start, so that it is not in effect still open.
const RAMP_FLOOR: f64 = 0.05;

#[derive(Clone)]
enum Phase {
    /// While ramping up, each call adds the current share to `ramp_credit`, and needs a credit of 1.
    Closed {
        ramp_credit: Option<f64>,
    },
    /// `luck` is this break's draw for its jitter.
    Open {
        luck: f64,
    },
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

/// An operator's order to a circuit, which outranks `mode`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Force {
    /// [`CircuitState::ForcedOpen`] or [`CircuitState::ForcedClosed`].
    pub state: CircuitState,
    /// When the circuit resets itself.
    pub ends: Option<Time>,
    pub reason: Option<Arc<str>>,
}

impl Force {
    pub fn has_ended(&self, now: Time) -> bool {
        self.ends.is_some_and(|ends| now >= ends)
    }
}

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sample {
    pub health: Health,
    /// Makes the call count even if its health is unknown.
    pub slow: bool,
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
    /// The failures since the last success, and when the first of them came.
    pub streak: (u32, Time),
    pub failed_probes: u32,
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
            streak: (0, now),
            failed_probes: 0,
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
        Self { settings, forced, peers, phase, window: self.window.clone(), ..*self }
    }

    pub fn state(&self) -> CircuitState {
        match self.phase {
            Phase::Closed { .. } => CircuitState::Closed,
            Phase::Open { .. } => CircuitState::Open,
            Phase::HalfOpen { .. } => CircuitState::HalfOpen,
            Phase::ForcedOpen => CircuitState::ForcedOpen,
            Phase::ForcedClosed => CircuitState::ForcedClosed,
        }
    }

    /// The state, given that a force may have run out since anything last happened.
    pub fn state_at(&self, now: impl FnOnce() -> Time) -> CircuitState {
        match &self.forced {
            Some(force) if force.has_ended(now()) => self.forced_by_mode().unwrap_or(CircuitState::Closed),
            _ => self.state(),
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
            Phase::Open { luck } => {
                let fleet_break = self.peers.as_ref().and_then(|peers| peers.fleet_break);
                Some(self.since..fleet_break.map_or_else(|| self.since + self.break_length(luck), |fleet| fleet.ends))
            }
            Phase::ForcedOpen => Some(Time::MIN..self.force_ends()),
            _ => None,
        }
    }

    /// The time during which any number of successes can be added later, with the same result as one by one. The
    /// newest part of the window must be a whole sample by itself, or a success that is added late might complete one.
    pub fn fast_window(&self) -> Option<Range<Time>> {
        let harmless = self.has_sample(self.window.newest()) && self.excess(self.totals()).is_none();
        match self.phase {
            Phase::Closed { .. } if harmless => Some(self.window.current()),
            Phase::ForcedClosed => {
                let Range { start, end } = self.window.current();
                Some(start..end.min(self.force_ends()))
            }
            _ => None,
        }
    }

    /// Adds the successes of the last [fast window](Self::fast_window), then brings everything up to `now`.
    pub fn catch_up(&mut self, successes: u64, now: Time) {
        self.add_successes(successes);
        if self.force_has_ended(now) {
            self.reset(now);
        }
        self.window.advance(now);
        // If the clock has gone back, what began later begins now.
        self.since = self.since.min(now);
        self.streak.1 = self.streak.1.min(now);
    }

    pub fn add_successes(&mut self, successes: u64) {
        if successes > 0 {
            self.window.add(Totals { calls: successes, ..Totals::default() });
            self.succeeded(successes);
        }
    }

    pub fn force_has_ended(&self, now: Time) -> bool {
        self.forced.as_ref().is_some_and(|force| force.has_ended(now))
    }

    fn succeeded(&mut self, successes: u64) {
        self.streak.0 = 0;
        self.peers.iter_mut().for_each(|peers| peers.successes += successes);
    }

    /// Whether the fleet, if there is one, leaves the next probe to this instance.
    fn may_probe(&mut self, now: Time) -> bool {
        let luck = if let Phase::Open { luck } = self.phase { luck } else { 0.0 };
        let jitter =
            Duration::from_nanos((nanos(self.settings.open_for) as f64 * self.settings.open_jitter * luck) as u64);
        self.peers.as_mut().is_none_or(|peers| peers.may_probe(now, jitter))
    }

    pub fn admit(&mut self, now: Time) -> Decision {
        let pause = self.pause();
        if let Some(pause) = pause.as_ref().filter(|pause| now < pause.end) {
            return Decision::Refused(time_left(pause, now));
        }
        if self.peers.is_some() && !self.may_probe(now) {
            return Decision::Refused(None);
        }
        if pause.is_some() {
            self.enter(Phase::HalfOpen { running: Vec::new(), passed: 0 }, Cause::BreakEnded, now);
        }
        // A ramp that refuses nothing would only hide outcomes from the window.
        let ramp_up = self.settings.ramp_up.filter(|_| self.enforces());
        match &mut self.phase {
            Phase::HalfOpen { running, passed } => {
                // A probe that hangs gives up its slot, though not its say.
                running.retain_mut(|(_, started)| {
                    *started = now.min(*started);
                    now.since(*started) < self.settings.open_for
                });
                if *passed as usize + running.len() >= self.settings.probes as usize && !running.is_empty() {
                    return Decision::Refused(None);
                }
                self.last_probe = ProbeId::MIN.saturating_add(self.last_probe.get() % LAST_PROBE);
                running.push((self.last_probe, now));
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
        let failed = sample.health == Health::Failure;
        if let Phase::HalfOpen { running, passed } = &mut self.phase {
            running.retain(|(id, _)| Some(*id) != probe);
            *passed += u32::from(sample.health == Health::Success);
            if failed || sample.slow {
                self.failed_probes = self.failed_probes.saturating_add(1);
                self.open(Cause::ProbeFailed, now, random);
            } else if sample.health == Health::Success && *passed >= self.settings.probes {
                self.recover(now);
            }
            return;
        }
        match sample.health {
            Health::Unknown if !sample.slow => return,
            Health::Unknown => {}
            Health::Success => self.succeeded(1),
            Health::Failure if self.streak.0 == 0 => self.streak = (1, now),
            Health::Failure => self.streak.0 = self.streak.0.saturating_add(1),
        }
        self.window.add(one(failed, sample.slow));
        if let (Phase::Closed { .. }, Some(cause)) = (&self.phase, self.reason_to_open(now)) {
            self.open(cause, now, random);
        }
    }

    pub fn recover(&mut self, now: Time) {
        let ramp_credit = self.settings.ramp_up.map(|_| 1.0);
        self.start_afresh(Phase::Closed { ramp_credit }, Cause::ProbesSucceeded, now);
    }

    /// Starts a break, unless the circuit is forced.
    pub fn open(&mut self, cause: Cause, now: Time, random: &Random) {
        if !matches!(self.phase, Phase::ForcedOpen | Phase::ForcedClosed) {
            self.enter(Phase::Open { luck: random.unit() }, cause, now);
        }
    }

    fn reason_to_open(&self, now: Time) -> Option<Cause> {
        let (totals, (streak, streak_began)) = (self.totals(), self.streak);
        // The streak is the newest of the window's failures.
        let outage = totals.failures.min(streak.into()) >= self.min_calls()
            && self.settings.outage_after.is_some_and(|after| now.since(streak_began) >= after);
        let in_a_row = self.settings.consecutive_failures.is_some_and(|limit| streak >= limit);
        let excess = self.excess(totals).filter(|_| self.has_sample(totals));
        excess.or(in_a_row.then_some(Cause::ConsecutiveFailures)).or(outage.then_some(Cause::Outage))
    }

    fn excess(&self, totals: Totals) -> Option<Cause> {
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

    fn has_sample(&self, totals: Totals) -> bool {
        totals.calls >= self.min_calls()
    }

    fn break_length(&self, luck: f64) -> Duration {
        let (base, jitter) = (nanos(self.settings.open_for) as f64, self.settings.open_jitter);
        let length = match self.settings.max_open_for.map(|cap| nanos(cap) as f64) {
            None => base * (1.0 + jitter * luck),
            // As with a backoff, the jitter stays under the cap.
            Some(cap) => {
                let doubled = base * f64::from(self.failed_probes).exp2();
                (doubled.min(cap / (1.0 + jitter)) * (1.0 + jitter * luck)).max(base)
            }
        };
        Duration::from_nanos(length as u64)
    }

    pub fn configure(&mut self, settings: Arc<CircuitSettings>, now: Time) {
        if (settings.window, settings.window_calls) != (self.settings.window, self.settings.window_calls) {
            self.window = self.window.reshaped(&settings, now);
        }
        self.peers = settings.shared.then(|| self.peers.take().unwrap_or_default());
        self.settings = settings;
        self.follow_force(now);
    }

    /// Forces the circuit, or with `None` resets it.
    pub fn steer(&mut self, force: Option<Force>, now: Time) {
        self.forced = force.filter(|force| !force.has_ended(now)).map(Box::new);
        if self.forced.is_some() { self.follow_force(now) } else { self.reset(now) }
    }

    fn reset(&mut self, now: Time) {
        self.forced = None;
        self.start_afresh(Phase::Closed { ramp_credit: None }, Cause::Reset, now);
        self.follow_force(now);
    }

    fn force_ends(&self) -> Time {
        self.forced.as_ref().and_then(|force| force.ends).unwrap_or(Time::MAX)
    }

    fn forced_by_mode(&self) -> Option<CircuitState> {
        match self.settings.mode {
            Mode::Open => Some(CircuitState::ForcedOpen),
            Mode::Closed => Some(CircuitState::ForcedClosed),
            Mode::Auto | Mode::Observe => None,
        }
    }

    /// Enters or leaves a forced state, as the operator and `mode` say.
    fn follow_force(&mut self, now: Time) {
        let wanted = self.forced.as_ref().map(|force| force.state).or(self.forced_by_mode());
        match (wanted, &self.phase) {
            (Some(state), _) if state == self.state() => {}
            (Some(CircuitState::ForcedOpen), _) => self.enter(Phase::ForcedOpen, Cause::Forced, now),
            (Some(_), _) => self.start_afresh(Phase::ForcedClosed, Cause::Forced, now),
            (None, Phase::ForcedOpen | Phase::ForcedClosed) => self.reset(now),
            (None, _) => {}
        }
    }

    /// Whether a key's circuit is more than a window past any break, and past its ramp.
    pub fn is_idle(&self, now: Time) -> bool {
        let break_end = match (&self.phase, self.cause) {
            (Phase::Open { luck }, _) => self.since + self.break_length(*luck),
            (_, Cause::BreakEnded | Cause::ProbesSucceeded) => self.since,
            _ => return true,
        };
        now >= break_end + self.settings.window.max(self.settings.ramp_up.unwrap_or_default())
    }

    /// Whether it has no break and no outcome on record.
    pub fn is_as_new(&self, now: Time) -> bool {
        let in_outage = matches!(self.phase, Phase::Open { .. } | Phase::HalfOpen { .. });
        !in_outage && self.is_idle(now) && self.streak.0 == 0 && self.totals_at(now).calls == 0
    }

    fn start_afresh(&mut self, phase: Phase, cause: Cause, now: Time) {
        self.window = Window::new(&self.settings, now);
        (self.streak.0, self.failed_probes) = (0, 0);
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
