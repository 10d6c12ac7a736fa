//! A light call that cannot have its permits at once. An outage refuses calls by the million, so those stay light.

use super::{LightCall, Stage};
use crate::base::name::Name;
use crate::base::rejection::{Circumstances, Rejection, RejectionKind};
use crate::engine::explain::has_span;
use crate::engine::plan::States;
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::Counter;
use crate::runtime::sync::Stripe;

impl LightCall {
    /// It has got no more than these.
    #[inline(never)]
    pub(super) fn stop_short(&mut self, ticket: Option<Ticket>, tokens: Option<u32>) {
        let circuit = self.plan.states.circuit().filter(|_| ticket.is_none());
        if let Some(left) = circuit.and_then(|circuit| circuit.refuse_deep_in_break()) {
            (self.stage, self.retry_after) = (Stage::Refused, left);
        } else {
            let permits = &mut self.full().attempt.permits;
            (permits.ticket, permits.notes.tokens_used) = (ticket, tokens);
        }
    }

    /// Ends a refused call, unless there is more to do than to count it.
    #[inline]
    pub(super) fn end_unobserved(&mut self) -> bool {
        let (plan, stripe) = (&**self.plan, Stripe::current());
        let policy = &plan.policy_state;
        if self.terms.has_fallback || policy.context.events.is_heard() || policy.latency.get().is_some() || has_span() {
            return false;
        }
        let (add, ended) = (policy.counters.on(stripe), Counter::Rejected(RejectionKind::CircuitOpen));
        add(ended);
        ended.by_priority(self.terms.priority.unwrap_or_default()).into_iter().for_each(&add);
        plan.allowance.iter().for_each(|_| add(Counter::OtherCall));
        self.stage = Stage::Done;
        true
    }

    /// Inlined, since copying it from a callee's frame would stall the processor.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn rejection(&self) -> Rejection {
        let (kind, name) = (RejectionKind::CircuitOpen, self.circuit_name());
        let circumstances = Circumstances { attempts: 0, may_have_run: false, is_excused: false, last_error: None };
        Rejection::of_call(kind, name, self.retry_after.get(), circumstances)
    }

    #[inline(never)]
    fn circuit_name(&self) -> Name {
        Name::new(self.plan.name_behind(RejectionKind::CircuitOpen))
    }
}
