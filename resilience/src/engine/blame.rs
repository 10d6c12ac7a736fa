//! Whether an attempt that ran out of time is the dependency's fault. It is only if that had a fair share of the time.

use std::time::Duration;

use super::call::{Call, Cutoff};
use crate::base::classify::Health;
use crate::base::rejection::RejectionKind;
use crate::mechanism::circuit::CircuitBreaker;
use crate::runtime::clock::{self, Time};

/// A task that is being polled hears of its timeout within this, or a tenth of its time if that is more.
const LATE: Duration = Duration::from_millis(50);

impl Call {
    /// Ends the running attempt's time, and notes whether the dependency is to blame.
    #[cold]
    pub(super) fn time_out(&mut self, cutoff: Cutoff) -> RejectionKind {
        let Some(started) = self.attempt.timing().started.or(self.attempt.watch.map(|watch| watch.since)) else {
            return cutoff.limit;
        };
        let was_polled = was_polled(started, cutoff.at);
        if let Some(circuit) = self.params.circuit().filter(|_| !was_polled) {
            circuit.excuse_silence();
        }
        if self.is_callers(cutoff.limit) {
            self.attempt.is_excused = true;
            self.leave_circuit();
            return cutoff.limit;
        }
        let was_fair = cutoff.limit != RejectionKind::DeadlineExceeded || self.is_fair_share(cutoff.at.since(started));
        self.attempt.is_excused = !(was_polled && was_fair);
        cutoff.limit
    }

    /// The caller has left. That says nothing of the dependency's health, but the attempt may have been slow, or hung.
    pub(super) fn leave_circuit(&mut self) {
        if let Some(watch) = self.attempt.watch.take() {
            if self.history.caller_is_slow { self.end_watch(watch) } else { self.end_watch_unanswered(watch) }
        }
        if let Some(ticket) = self.attempt.permits.ticket.take() {
            self.attempt.report(&self.params, ticket, Health::Unknown, true);
        }
    }

    /// Whether what queues and earlier attempts left of the deadline was enough for an answer.
    fn is_fair_share(&self, share: Duration) -> bool {
        let plan = self.plan();
        let enough = plan.policy_state.slowest_answer.get().saturating_mul(2);
        let Some(due) = plan.policy.timeout.or(plan.policy.deadline) else { return share > enough };
        // Only a circuit that looks for hangs has the answers timed.
        let circuit = self.params.circuit();
        let survived_queue = share >= due / 2 && circuit.is_some_and(CircuitBreaker::notices_stalls);
        share >= due - due / 10
            || (share > enough && (survived_queue || !self.history.has_queued))
            // A hang fills the queue, after which no attempt has much time.
            || circuit.is_some_and(|circuit| circuit.failing_for(clock::now()) >= due)
    }
}

/// If not, the body may have had its answer, or been ready for its next step, for most of the time.
fn was_polled(started: Time, cutoff: Time) -> bool {
    clock::now().since(cutoff) <= LATE.max(cutoff.since(started) / 10)
}
