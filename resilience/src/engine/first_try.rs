//! A first attempt that takes its permits without waiting, succeeds, and gives them back without a lock.
//!
//! Each step goes as far as it can, and `admit.rs` or `settle.rs` goes on from there.

use super::attempt::{Permits, State};
use super::call::Call;
use super::context;
use super::plan::States;
use crate::base::classify::{Health, Verdict};
use crate::mechanism::bulkhead::{ConcurrencyLimiter, Slot};
use crate::mechanism::counters::Counter;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Stripe;

impl Call {
    /// Says whether the first attempt has all its permits, and none of them wants it timed.
    #[inline(always)]
    pub(super) fn take_free_permits(&mut self) -> bool {
        // A nested call may be able to share the ticket or borrow the slot of the attempt around it.
        !context::is_in_use()
            && self.plan().policy.patience.is_none()
            && self.attempt.permits.take_free(&self.params, self.params.cost, |_| None)
    }

    /// Ends the call if this verdict makes it a first-try success.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn succeed_at_first_try(&mut self, verdict: Verdict) -> bool {
        if !verdict.is_plain_success() || self.history.left_fast_path || self.params.streaming.is_some() {
            return false;
        }
        let (stripe, mut soon) = (Stripe::current(), self.note_answer());
        self.picks.succeed(&mut soon);
        self.count_end(stripe, Counter::FirstTrySuccess(self.priority()));
        if self.attempt.permits.return_free(&self.params, self.params.cost, stripe, soon) {
            self.attempt.state = State::Done;
        } else {
            self.return_permits();
        }
        true
    }

    /// Gives back the rest of what a successful attempt holds.
    pub(super) fn return_permits(&mut self) {
        self.attempt.hand_in_ticket(&self.params, Health::Success);
        self.attempt.release(&self.params, Some(false));
    }
}

impl Permits {
    /// `or_slot` is asked if no slot is parked.
    #[inline(always)]
    pub(super) fn take_free(
        &mut self,
        states: &impl States,
        cost: u32,
        or_slot: impl FnOnce(&ConcurrencyLimiter) -> Option<Slot>,
    ) -> bool {
        if let Some(circuit) = states.circuit() {
            let Some(ticket) = circuit.admit_if_untimed() else { return false };
            self.ticket = Some(ticket);
        }
        if let Some(limit) = states.rate_limit().filter(|_| self.notes.tokens_used.is_none()) {
            if !limit.take_batched(cost) {
                return false;
            }
            self.notes.tokens_used = Some(cost);
        }
        if let Some(bulkhead) = states.bulkhead() {
            let Some(slot) = bulkhead.take_parked(Stripe::current()).or_else(|| or_slot(bulkhead)) else {
                return false;
            };
            self.slot = Some(slot);
        }
        true
    }

    /// Says whether that was all. `soon` is [`clock::soon`], if the caller has read it already.
    #[inline(always)]
    pub(super) fn return_free(&mut self, states: &impl States, cost: u32, stripe: Stripe, soon: Option<Time>) -> bool {
        if let Some(ticket) = self.ticket
            && let Some(circuit) = states.circuit()
        {
            if ticket.is_timed() || !circuit.count_success(ticket, stripe, soon.unwrap_or_else(clock::soon)) {
                return false;
            }
            self.ticket = None;
        }
        if self.notes.lent_as.is_some() || self.notes.tokens_used.is_some_and(|used| used != cost) {
            return false;
        }
        let (Some(slot), Some(bulkhead)) = (self.slot, states.bulkhead()) else { return true };
        bulkhead.park(slot, stripe)
    }
}
