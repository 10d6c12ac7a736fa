//! Gets a retry past the budget and the circuit. While either holds it back, the call keeps to its backoff, and asks again
//! after each wait.

use std::task::Waker;
use std::time::Duration;

use super::admit::Blocked;
use super::attempt::{State, Wait, WaitOn};
use super::call::Call;
use super::decide::{Facts, Next, Trigger, decide};
use crate::base::event::CircuitState;
use crate::base::rejection::RejectionKind;
use crate::mechanism::circuit::{Ticket, TurnEnd};
use crate::mechanism::counters::{Counter, StopReason};
use crate::mechanism::retry::{Allowance, Budget, Permission};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::timer::GRACE;

/// Which budgets count a retry as outstanding.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    to_answering_key: bool,
    /// None does while it waits with patience, which may be for long.
    is_suspended: bool,
}

/// A call whose backoff is over waits for the outcomes of others, which may yet show that its retry can go.
#[derive(Clone, Copy)]
pub(super) struct Overtime {
    began: Time,
    /// It is over once this many of the policy's retries are.
    awaited: u64,
}

impl Call {
    /// The budget spares a dependency that is in trouble, so it has no say in a retry that a healthy replica takes.
    fn allowance(&self) -> Option<Allowance> {
        self.plan().allowance.filter(|_| !self.picks.is_covered())
    }

    /// Tells the budget of an attempt that did not help.
    pub(super) fn charge_budget(&self, number: u32) {
        let (policy, Some(allowance)) = (&self.plan().policy_state, self.allowance()) else { return };
        let was_answering = self.params.key_tag().is_some_and(|key| policy.answering_keys.note_failure(key));
        let traffic = policy.traffic();
        self.budgets(was_answering).for_each(|budget| budget.fail(allowance, number > 1, traffic));
    }

    /// A key that is answering has a second budget, which only the failures of such keys can spend.
    fn budgets(&self, key_is_answering: bool) -> impl Iterator<Item = &Budget> {
        let policy = &self.plan().policy_state;
        [Some(&policy.budget), key_is_answering.then_some(&policy.answering_budget)].into_iter().flatten()
    }

    fn key_is_answering(&self) -> bool {
        self.params.key_tag().is_some_and(|key| self.plan().policy_state.answering_keys.contains(key))
    }

    pub(super) fn ask_budget(&self, waited: Duration) -> Permission {
        let Some(allowance) = self.allowance() else { return Permission::Granted };
        let traffic = self.plan().policy_state.traffic();
        let permissions = self.budgets(self.key_is_answering()).map(|budget| budget.ask(allowance, traffic, waited));
        permissions.max().unwrap_or(Permission::Denied)
    }

    /// The call's attempt is a retry that is to go, after this backoff.
    pub(super) fn grant_retry(&mut self, wait: Duration) {
        let grant = Grant { to_answering_key: self.key_is_answering(), is_suspended: false };
        self.budgets(grant.to_answering_key).for_each(|budget| budget.grant(clock::now()));
        self.attempt.grant = Some(grant);
        self.count(Counter::Retry);
        self.emit_retry(wait);
    }

    /// The retry has an outcome, or never will.
    pub(super) fn end_grant(&mut self, was_answered: bool) {
        if let Some(grant) = self.attempt.grant.take().filter(|grant| !grant.is_suspended) {
            self.budgets(grant.to_answering_key).for_each(|budget| budget.take_back(was_answered));
        }
    }

    pub(super) fn suspend_grant(&mut self) {
        let suspended = self.attempt.grant.map(|grant| Grant { is_suspended: true, ..grant });
        self.end_grant(false);
        self.attempt.grant = suspended;
    }

    pub(super) fn has_retries_left(&self) -> bool {
        self.plan().retry.as_ref().is_some_and(|retry| retry.left_after(self.history.extra_attempts) > 0)
    }

    /// A retry's backoff is over. `Ok` if it has the circuit's ticket and the budget's leave.
    pub(super) fn clear_retry(&mut self, now: Time, waker: &Waker) -> Result<(), Blocked> {
        let is_held_back = self.attempt.grant.is_none();
        let last_wait = self.history.last_backoff.get().unwrap_or_default();
        let overtime = match self.attempt.state {
            State::Waiting(Wait { on: WaitOn::Backoff(overtime), .. }) => overtime,
            _ => None,
        };
        // It has had its turns, so the next probe is for a call that has not.
        self.history.has_probed |= overtime.is_some();
        if let Err(blocked) = self.take_ticket(Some(waker)) {
            if matches!(blocked, Blocked::Waiting) {
                return Err(blocked);
            }
            // Once the break is over, a probe is out or about to be.
            let awaits_probe = self.params.circuit().is_some_and(|circuit| match overtime {
                None => circuit.break_left(now).is_none(),
                Some(_) => circuit.state() == CircuitState::HalfOpen,
            });
            let overtime = awaits_probe.then(|| overtime.unwrap_or(Overtime { began: now, awaited: 0 }));
            return Err(self.hold_back(StopReason::CircuitOpen, overtime, now));
        }
        if !is_held_back {
            return Ok(());
        }
        // The circuit paces its probes and its waiters, and needs them.
        let is_paced = self.attempt.permits.ticket.is_some_and(Ticket::is_probe) || self.attempt.has_turn;
        let permission = if is_paced { Permission::Granted } else { self.ask_budget(last_wait) };
        if permission < Permission::Granted {
            let overtime = self.await_retries(overtime, permission, last_wait, now);
            return Err(self.hold_back(StopReason::Budget, overtime, now));
        }
        if permission == Permission::Welcome {
            // The retries that it went without would have helped.
            self.history.extra_attempts = self.attempt.number - 1;
        }
        self.grant_retry(last_wait);
        Ok(())
    }

    /// The overtime goes on until the retries that were out at its start are over, and the trickle's next if that is
    /// near. Another follows if they were answered.
    fn await_retries(&self, so_far: Option<Overtime>, said: Permission, near: Duration, now: Time) -> Option<Overtime> {
        let (grants, until_trickle) = self.plan().policy_state.budget.grants(now);
        let fresh = Overtime { began: now, awaited: grants.made + u64::from(until_trickle <= near) };
        let is_pending = |overtime: &Overtime| grants.ended < overtime.awaited;
        so_far.filter(is_pending).or((so_far.is_none() || said == Permission::Soon).then_some(fresh)).filter(is_pending)
    }

    /// When a call in overtime asks again, if there is time for that.
    fn next_look(&self, overtime: Overtime, now: Time) -> Option<Time> {
        let next = now + (self.history.last_backoff.get()? / 4).max(GRACE);
        let is_in_time = next.since(overtime.began) <= self.plan().retry.as_ref()?.max_delay;
        (is_in_time && self.params.last_moment().is_none_or(|last| next < last)).then_some(next)
    }

    /// Goes on to the next wait of the backoff without an attempt, or into `overtime` after the last, or gives up.
    fn hold_back(&mut self, reason: StopReason, overtime: Option<Overtime>, now: Time) -> Blocked {
        self.attempt.permits.ticket.take_if(|ticket| !ticket.is_per_call());
        self.attempt.end_turn(&self.params, TurnEnd::Refused);
        // A call that has kept no outcome has nothing to end with, until its deadline has come.
        let has_no_outcome = reason == StopReason::Budget && !self.history.can_hold_back;
        let facts =
            self.facts(None).map(|facts| Facts { deadline: facts.deadline.filter(|_| !has_no_outcome), ..facts });
        match decide(Trigger::HeldBack(reason), false, || facts) {
            Next::StartAfter(wait) | Next::HoldBack(wait) => {
                self.history.extra_attempts = self.history.extra_attempts.saturating_add(1);
                self.history.last_backoff = OptionalDuration::new(Some(wait));
                self.back_off(now + wait, None, now)
            }
            next => {
                if let Some(look) = overtime.and_then(|overtime| self.next_look(overtime, now)) {
                    return self.back_off(look, overtime, now);
                }
                if let (Next::Finish(Some(reason)), None) = (next, self.attempt.grant) {
                    self.count_stop(reason);
                }
                // Only a call that has dropped its last outcome returns this, and the budget does not stop such a call.
                self.refuse(RejectionKind::CircuitOpen, self.attempt.retry_after.get())
            }
        }
    }
}
