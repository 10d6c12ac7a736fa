//! Gives back what an attempt holds: its place in a queue, its ticket, its tokens and its slot.

use super::call::{Call, Phase};
use super::settle::Judgement;
use crate::base::classify::{Health, Verdict};
use crate::mechanism::bulkhead::{Measurement, Slot};
use crate::mechanism::circuit::{Sample, Ticket};
use crate::mechanism::counters::Counter;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Stripe;

impl Call {
    /// Frees what an attempt holds that will have no outcome, but for its ticket.
    pub(super) fn abandon_attempt(&mut self) {
        if self.has_started() {
            self.count(Counter::Attempt);
        }
        if let Some(id) = self.permits.waiter.take() {
            match (self.phase, self.rate_limit(), self.bulkhead()) {
                (Phase::Tokens, Some(limit), _) => self.permits.has_tokens = limit.leave(id, self.cost).is_ok(),
                (_, _, bulkhead) => self.permits.slot = bulkhead.and_then(|bulkhead| bulkhead.leave(id)),
            }
        }
        self.free(None);
        self.phase = Phase::Idle;
    }

    #[inline]
    pub(super) fn has_started(&self) -> bool {
        (Phase::Delayed..=Phase::Polling).contains(&self.phase)
    }

    /// When the running attempt started and when it had its answer, if it is being timed.
    fn span(&self) -> Option<(Time, Time)> {
        (self.has_started() && self.started != Time::NEVER).then(|| (self.started, self.responded.min(clock::now())))
    }

    #[inline(always)]
    pub(super) fn hand_in_ticket(&mut self, health: Health) {
        let Some(ticket) = self.permits.ticket else { return };
        self.permits.ticket = None;
        let Some(circuit) = self.circuit() else { return };
        let plain_success = health == Health::Success && !ticket.is_timed();
        if !(plain_success && circuit.count_success(ticket, Stripe::current(), clock::soon())) {
            self.report(ticket, health, health != Health::Unknown);
        }
    }

    #[inline(never)]
    pub(super) fn report(&self, ticket: Ticket, health: Health, may_be_slow: bool) {
        let Some(circuit) = self.circuit() else { return };
        let timed = may_be_slow && ticket.is_timed();
        let slow = timed && self.span().is_some_and(|(started, ended)| circuit.is_slow(ended.since(started)));
        circuit.record(ticket, Sample { health, slow }, Stripe::current(), clock::now);
    }

    #[inline(always)]
    pub(super) fn free_after(&mut self, judgement: Judgement) {
        let overloaded = judgement.verdict.health() == Health::Failure || judgement.verdict.hint.is_some();
        self.free(Some(overloaded).filter(|_| judgement.verdict != Verdict::refused()));
    }

    /// Frees the slot and settles the tokens. `overloaded` is what the attempt showed, if it showed anything.
    #[inline(always)]
    pub(super) fn free(&mut self, overloaded: Option<bool>) {
        if self.permits.has_tokens {
            self.permits.has_tokens = false;
            self.settle_tokens();
        }
        if let Some(slot) = self.permits.slot {
            self.permits.slot = None;
            let lent_as = self.permits.notes.lent_as.take();
            let measurement = if slot == Slot::MEASURED { self.measure(overloaded) } else { None };
            if let Some(bulkhead) = self.bulkhead() {
                bulkhead.release(slot, lent_as, Stripe::current(), measurement);
            }
        }
    }

    fn measure(&self, overloaded: Option<bool>) -> Option<Measurement> {
        let (started, ended) = self.span()?;
        Some(Measurement { started, ended, overloaded: overloaded? })
    }

    #[inline]
    fn settle_tokens(&self) {
        let used = if self.has_started() { self.permits.notes.tokens_used } else { 0 };
        if used != self.cost
            && let Some(limit) = self.rate_limit()
        {
            limit.settle(self.cost, used);
        }
    }
}
