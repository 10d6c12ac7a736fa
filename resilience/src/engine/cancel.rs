//! A call or an attempt that is dropped before its outcome.

use super::attempt::{Attempt, State};
use super::call::Call;
use super::settle::Classified;
use crate::base::classify::{FailureKind, Health, Verdict};
use crate::mechanism::circuit::TurnEnd;
use crate::mechanism::counters::Counter;
use crate::runtime::sync::Stripe;

impl Call {
    /// Ends a call that is dropped before its end.
    #[cold]
    pub(super) fn cancel(&mut self) {
        match self.attempt.state {
            State::New => {}
            _ if self.attempt.has_panicked => {
                self.end_last_attempt(Classified::of(Verdict::fatal().of_kind(FailureKind::PANIC)))
            }
            // A reader that stops at the last item it needs must still be able to close a circuit.
            State::Streaming(_) => self.end_last_attempt(Classified::of(Verdict::success())),
            _ => {
                self.leave_fast_path();
                self.end_grant(false);
                self.give_up_waiting();
                self.leave_circuit();
                let mut attempt = std::mem::replace(&mut self.attempt, Attempt::new(1, State::Done));
                self.history.attempts_run = self.history.attempts_run.saturating_add(attempt.has_started().into());
                self.abandon(&mut attempt);
                self.count_end(Stripe::current(), Counter::Cancelled);
                self.trace_end("cancelled");
            }
        }
    }

    /// Releases an attempt that will have no outcome.
    pub(super) fn abandon(&self, attempt: &mut Attempt) {
        if attempt.has_started() {
            self.count(Counter::Attempt);
            if self.plan().hedge.is_some() && attempt.number > 1 {
                self.charge_budget(attempt.number);
            }
        }
        attempt.watch.take().into_iter().for_each(|watch| self.end_watch(watch));
        attempt.leave_queue(&self.params);
        attempt.end_turn(&self.params, TurnEnd::Unanswered);
        attempt.hand_in_ticket(&self.params, Health::Unknown);
        attempt.release(&self.params, None);
    }
}
