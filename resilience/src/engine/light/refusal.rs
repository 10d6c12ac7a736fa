//! A light call that cannot have its permits at once. An outage refuses calls by the million, so those stay light.

use super::{LightCall, Stage};
use crate::base::rejection::{Circumstances, Rejection, RejectionKind};
use crate::engine::explain::has_span;
use crate::engine::plan::States;
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::Counter;
use crate::runtime::clock::OptionalDuration;
use crate::runtime::sync::Stripe;

impl LightCall {
    /// It has got no more than these.
    #[cold]
    #[inline(never)]
    pub(super) fn stop_short(&mut self, ticket: Option<Ticket>, tokens: Option<u32>) {
        let circuit = self.plan.states.circuit().filter(|_| ticket.is_none());
        if let Some(retry_after) = circuit.and_then(|circuit| circuit.refuse_in_break(false, circuit.now())) {
            (self.stage, self.retry_after) = (Stage::Refused, OptionalDuration::new(Some(retry_after)));
        } else {
            let permits = &mut self.full().attempt.permits;
            (permits.ticket, permits.notes.tokens_used) = (ticket, tokens);
        }
    }

    /// Ends a refused call, unless there is more to do than to count it.
    #[inline(never)]
    pub(super) fn end_unobserved(&mut self) -> bool {
        let (plan, stripe) = (&**self.plan, Stripe::current());
        let policy = &plan.policy_state;
        if self.terms.has_fallback || policy.context.events.is_heard() || policy.latency.get().is_some() || has_span() {
            return false;
        }
        policy.counters.add_on(stripe, Counter::Rejected(RejectionKind::CircuitOpen));
        policy.counters.add_on(stripe, Counter::NotShed(self.terms.priority.unwrap_or_default()));
        plan.allowance.iter().for_each(|_| policy.counters.add_on(stripe, Counter::OtherCall));
        self.stage = Stage::Done;
        true
    }

    #[inline]
    pub(super) fn rejection(&self) -> Rejection {
        let kind = RejectionKind::CircuitOpen;
        let circumstances = Circumstances { attempts: 0, may_have_run: false, is_excused: false, last_error: None };
        Rejection::of_call(kind, self.plan.name_behind(kind).clone(), self.retry_after.get(), circumstances)
    }
}
