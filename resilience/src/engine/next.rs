//! What a call knows when it decides on another attempt, and how it sets that up.

use std::time::Duration;

use super::attempt::{Attempt, State};
use super::call::Call;
use super::decide::{Facts, Gate};
use super::settle::Classified;
use crate::mechanism::retry::{self, Permission};
use crate::options::RetrySettings;
use crate::runtime::clock::{self, OptionalDuration};

impl Call {
    pub(super) fn facts(&self, hint: Option<Duration>) -> Option<Facts> {
        let (Self { params, history, .. }, now) = (self, clock::now());
        let (step, deadline) = (history.extra_attempts.saturating_add(1), params.last_moment());
        let (left, circuit, budget_left, wait) = match (&params.plan.retry, &params.plan.hedge) {
            (Some(retry), _) => {
                let wait = retry::wait(
                    retry,
                    step,
                    history.last_backoff.get().unwrap_or_default(),
                    hint,
                    params.plan.random(),
                )
                .or_else(|| self.wait_for_hint(hint?, retry.jitter));
                let can_sit_out = |left: Duration| {
                    left <= retry::least_total(retry, step).max(wait.unwrap_or_default())
                        && deadline.is_none_or(|deadline| now + left < deadline)
                };
                let circuit = match params.circuit().and_then(|circuit| circuit.break_left(now)) {
                    None => Gate::Admits,
                    Some(left) if self.waits_for_break(left, now) => Gate::IsWaitedFor,
                    Some(left) if left.is_some_and(can_sit_out) => Gate::AdmitsLater,
                    Some(_) => Gate::Blocks,
                };
                (
                    retry.left_after(history.extra_attempts),
                    circuit,
                    self.ask_budget(Duration::ZERO) >= Permission::Granted,
                    wait,
                )
            }
            // A half-open circuit refuses calls, so a probe is never hedged.
            (_, Some(hedge)) => {
                let admits = params.circuit().is_none_or(|circuit| circuit.refuses_nothing());
                let budget_left = self.picks.is_covered() || params.plan.balance().is_none_or(|balance| balance >= 1.0);
                let wait = (!history.hinted).then_some(Duration::ZERO);
                (
                    hedge.max.saturating_sub(history.extra_attempts),
                    if admits { Gate::Admits } else { Gate::Blocks },
                    budget_left,
                    wait,
                )
            }
            (None, None) => return None,
        };
        let attempts_left = if self.is_denied_retries() { 0 } else { left };
        // The budget never ends a call that retries for ever, so that needs no outcome to end with.
        let is_endless = params.plan.retry.as_deref().is_some_and(RetrySettings::is_endless);
        let can_hold_back = history.can_hold_back || is_endless;
        Some(Facts { attempts_left, repeat: self.repeat(), circuit, budget_left, can_hold_back, wait, now, deadline })
    }

    /// Puts the next attempt in the place of the one that has failed.
    pub(super) fn plan_next_attempt(&mut self, failed: Classified, wait: Duration) {
        let per_call_ticket = self.attempt.permits.ticket.take();
        self.attempt.release(&self.params, failed.overloaded());
        self.attempt = self.next_attempt(wait);
        self.attempt.permits.ticket = per_call_ticket;
        self.history.last_backoff = OptionalDuration::new(Some(wait));
    }

    pub(super) fn next_attempt(&mut self, wait: Duration) -> Attempt {
        self.history.extra_attempts = self.history.extra_attempts.saturating_add(1);
        let earlier = if self.plan().hedge.is_some() { self.history.extra_attempts } else { self.attempt.number };
        let mut next = Attempt::new(earlier.saturating_add(1), State::Planned(clock::now() + wait));
        next.permits.notes.nested = self.attempt.permits.notes.nested.for_next_attempt();
        next
    }
}
