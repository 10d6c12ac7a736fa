//! Holding a circuit open or closed, by an operator's order or by `mode`.

use std::sync::Arc;

use super::{Machine, Phase};
use crate::base::event::{Cause, CircuitState};
use crate::options::Mode;
use crate::runtime::clock::Time;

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

impl Machine {
    /// The state, given that a force may have run out since anything last happened.
    pub fn state_at(&self, now: impl FnOnce() -> Time) -> CircuitState {
        match &self.forced {
            Some(force) if force.has_ended(now()) => self.forced_by_mode().unwrap_or(CircuitState::Closed),
            _ => self.state(),
        }
    }

    pub fn force_has_ended(&self, now: Time) -> bool {
        self.forced.as_ref().is_some_and(|force| force.has_ended(now))
    }

    /// Forces the circuit, or with `None` resets it.
    pub fn steer(&mut self, force: Option<Force>, now: Time) {
        self.forced = force.filter(|force| !force.has_ended(now)).map(Box::new);
        if self.forced.is_some() { self.follow_force(now) } else { self.reset(now) }
    }

    pub(super) fn reset(&mut self, now: Time) {
        self.forced = None;
        self.start_afresh(Phase::Closed { ramp_credit: None }, Cause::Reset, now);
        self.follow_force(now);
    }

    pub(super) fn force_ends(&self) -> Time {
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
    pub(super) fn follow_force(&mut self, now: Time) {
        let wanted = self.forced.as_ref().map(|force| force.state).or(self.forced_by_mode());
        match (wanted, &self.phase) {
            (Some(state), _) if state == self.state() => {}
            (Some(CircuitState::ForcedOpen), _) => self.enter(Phase::ForcedOpen, Cause::Forced, now),
            (Some(_), _) => self.start_afresh(Phase::ForcedClosed, Cause::Forced, now),
            (None, Phase::ForcedOpen | Phase::ForcedClosed) => self.reset(now),
            (None, _) => {}
        }
    }
}
