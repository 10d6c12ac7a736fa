//! Gets a retry past the budget and the circuit. While either holds it back, the call keeps to its backoff, and asks again
//! after each wait.

use std::time::Duration;

use super::admit::Blocked;
use super::call::Call;
use super::decide::{Next, Trigger, decide};
use crate::base::event::Event;
use crate::base::rejection::RejectionKind;
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::{Counter, StopReason};
use crate::mechanism::retry::{Budget, Permission};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::timer::GRACE;

/// Which budgets count a retry as outstanding.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    to_answering_key: bool,
}

impl Call {
    /// Tells the budget of an attempt that did not help.
    pub(super) fn charge_budget(&self, number: u32) {
        let (policy, Some(allowance)) = (&self.plan().policy_state, self.plan().allowance) else { return };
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

    pub(super) fn ask_budget(&self) -> Permission {
        let Some(allowance) = self.plan().allowance else { return Permission::Granted };
        let traffic = self.plan().policy_state.traffic();
        let permissions = self.budgets(self.key_is_answering()).map(|budget| budget.ask(allowance, traffic));
        permissions.max().unwrap_or(Permission::Denied)
    }

    /// The call's attempt is a retry that is to go, after this backoff.
    pub(super) fn grant_retry(&mut self, wait: Duration) {
        let grant = Grant { to_answering_key: self.key_is_answering() };
        self.budgets(grant.to_answering_key).for_each(|budget| budget.grant(clock::now()));
        self.attempt.grant = Some(grant);
        self.count(Counter::Retry);
        self.emit(|policy| Event::Retry { policy, attempt: self.attempt.number - 1, wait });
    }

    /// The retry has an outcome, or never will.
    pub(super) fn end_grant(&mut self) {
        if let Some(grant) = self.attempt.grant.take() {
            self.budgets(grant.to_answering_key).for_each(Budget::take_back);
        }
    }

    pub(super) fn has_retries_left(&self) -> bool {
        self.plan().retry.as_ref().is_some_and(|retry| self.history.extra_attempts < retry.max)
    }

    /// A retry's backoff is over. `Ok` if it has the circuit's ticket and the budget's leave.
    pub(super) fn clear_retry(&mut self, now: Time) -> Result<(), Blocked> {
        let is_held_back = self.attempt.grant.is_none();
        let last_wait = self.history.last_backoff.get().unwrap_or_default();
        if self.take_ticket().is_err() {
            return Err(self.hold_back(StopReason::CircuitOpen, now));
        }
        if !is_held_back {
            return Ok(());
        }
        // The circuit allows few probes, and needs them.
        let is_probe = self.attempt.permits.ticket.is_some_and(Ticket::is_probe);
        match if is_probe { Permission::Granted } else { self.ask_budget() } {
            Permission::Granted => {
                self.grant_retry(last_wait);
                Ok(())
            }
            Permission::Undecided if !self.has_retries_left() => {
                Err(self.back_off(now + (last_wait / 4).max(GRACE), now))
            }
            _ => Err(self.hold_back(StopReason::Budget, now)),
        }
    }

    /// Goes on to the next wait of the backoff without an attempt, or gives up.
    fn hold_back(&mut self, reason: StopReason, now: Time) -> Blocked {
        self.attempt.permits.ticket.take_if(|ticket| !ticket.is_per_call());
        match decide(Trigger::HeldBack(reason), false, || self.facts(None)) {
            Next::StartAfter(wait) | Next::HoldBack(wait) => {
                self.history.extra_attempts += 1;
                self.history.last_backoff = OptionalDuration::new(Some(wait));
                self.back_off(now + wait, now)
            }
            next => {
                if let (Next::Finish(Some(reason)), None) = (next, self.attempt.grant) {
                    self.count_stop(reason);
                }
                // Only a call that has dropped its last outcome returns this, and the budget does not stop such a call.
                self.refuse(RejectionKind::CircuitOpen, self.attempt.retry_after.get())
            }
        }
    }
}
