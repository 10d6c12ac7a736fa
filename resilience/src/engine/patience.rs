//! Lets a call wait where it would have been refused, for as long as its `patience` lasts.
//!
//! The queues for tokens and slots take patient waiters as they do others. The wait for the circuit is here.

use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use super::admit::Blocked;
use super::attempt::{State, Wait, WaitOn};
use super::call::Call;
use crate::mechanism::circuit::{Turn, TurnEnd};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::sync::{Standing, WaiterId};

impl Call {
    /// `None` if it never had any, or has used it up.
    #[inline]
    pub(super) fn patience(&self) -> Option<Duration> {
        let patience = self.plan().policy.patience?;
        Some(self.history.patience_left.get().unwrap_or(patience)).filter(|left| !left.is_zero())
    }

    #[inline]
    pub(super) fn standing(&self) -> Standing {
        Standing { priority: self.priority(), patience: self.patience() }
    }

    pub(super) fn is_patient_for_ever(&self) -> bool {
        self.plan().policy.patience == Some(Duration::MAX)
    }

    /// Joins a queue in which any call may wait for `max_wait`, and a patient one for longer.
    pub(super) fn queue_for(&mut self, on: WaitOn, max_wait: Duration, now: Time) -> Blocked {
        let Some(patience) = self.patience() else { return self.set_waiting(on, Some(now + max_wait)) };
        self.begin_patient_wait();
        self.set_waiting(on, (!self.is_patient_for_ever()).then(|| now + max_wait + patience))
    }

    fn begin_patient_wait(&mut self) {
        self.suspend_grant();
        self.history.is_waiting_patiently = true;
        // Relaxed: only a snapshot reads it.
        self.plan().policy_state.patient_waiters.fetch_add(1, Ordering::Relaxed);
    }

    /// Any wait is over, however it has ended.
    pub(super) fn end_wait(&mut self, wait: Wait) {
        if !std::mem::take(&mut self.history.is_waiting_patiently) {
            return;
        }
        self.plan().policy_state.patient_waiters.fetch_sub(1, Ordering::Relaxed);
        if let Some(until) = wait.until.filter(|_| !matches!(wait.on, WaitOn::Backoff(_))) {
            self.history.patience_left = OptionalDuration::new(self.patience().min(Some(until.since(clock::now()))));
        }
    }

    /// The wait for a hint that is beyond `max_delay`, if the call has the patience.
    pub(super) fn wait_for_hint(&self, hint: Duration, jitter: f64) -> Option<Duration> {
        let patience = self.patience().filter(|left| hint <= *left)?;
        // All who got the hint would come back at once.
        let spread = hint.min(self.plan().retry.as_ref()?.max_delay).mul_f64(jitter * self.plan().random().unit());
        Some(hint.saturating_add(spread).min(patience))
    }

    /// A retry is planned after this wait. Only a hint makes one longer than `max_delay`.
    pub(super) fn spend_patience_on(&mut self, wait: Duration) {
        if self.plan().retry.as_ref().is_some_and(|retry| wait > retry.max_delay) {
            self.begin_patient_wait();
            let left = self.patience().filter(|_| !self.is_patient_for_ever());
            self.history.patience_left = OptionalDuration::new(left.map(|left| left.saturating_sub(wait)));
        }
    }

    /// Whether the call would wait for a circuit that has this much left of its break, which may have no end.
    pub(super) fn waits_for_break(&self, left: Option<Duration>, now: Time) -> bool {
        let ends = now + left.unwrap_or_default();
        self.patience().is_some() && self.params.last_moment().is_none_or(|last| ends < last)
    }

    /// Gets a patient call its ticket, or a place among the circuit's waiters. `None` if it would not wait.
    #[inline(never)]
    pub(super) fn take_ticket_patiently(&mut self, waker: &Waker, now: Time) -> Option<Result<(), Blocked>> {
        let circuit = self.params.circuit()?;
        if !self.waits_for_break(circuit.break_left(now).flatten(), now) {
            return None;
        }
        self.attempt.permits.ticket = circuit.admit_patient(self.attempt.has_turn, now);
        if self.attempt.permits.ticket.is_some() {
            return Some(Ok(()));
        }
        self.attempt.end_turn(&self.params, TurnEnd::Refused);
        self.attempt.release(&self.params, None);
        let (id, due) = circuit.waiters().join(self.standing().rank(), waker);
        // The end of its turn has to be told.
        self.leave_fast_path();
        Some(Err(self.queue_for(WaitOn::Circuit(id, due), Duration::ZERO, now)))
    }

    /// `Ok` once it is the call's turn, or its time is up. Either way it asks the circuit again.
    pub(super) fn check_turn(&mut self, id: WaiterId, wait: Wait, now: Time, waker: &Waker) -> Result<(), Blocked> {
        let Some(circuit) = self.params.circuit() else { return Ok(()) };
        match circuit.waiters().collect(id, waker) {
            Turn::Come => self.attempt.has_turn = true,
            Turn::Waiting(_) if wait.until.is_some_and(|until| now >= until) || self.params.is_past_deadline(now) => {
                circuit.waiters().leave(id);
            }
            Turn::Waiting(due) => return Err(self.set_waiting(WaitOn::Circuit(id, due), wait.until)),
        }
        Ok(())
    }

    /// The call is being dropped.
    pub(super) fn give_up_waiting(&mut self) {
        match self.attempt.state {
            State::Waiting(wait) => self.end_wait(wait),
            State::Planned(until) => self.end_wait(Wait { on: WaitOn::Backoff(None), until: Some(until) }),
            _ => {}
        }
    }
}
