//! Tells why a call is failing, and where its time goes. A call that succeeds without waiting never comes here.

use std::mem::discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Span, debug};

use super::attempt::{State, Wait, WaitOn};
use super::call::Call;
use super::settle::{Classified, Outcome};
use crate::base::classify::FailureKind;
use crate::base::event::{Event, harmlessly, quoted};
use crate::base::failures::{Detail, excerpt};
use crate::base::rejection::LastError;
use crate::mechanism::failures::Failure;
use crate::runtime::clock;

/// The time that a call has waited, in the four bytes that it has to spare: milliseconds, above a bit that is set during
/// a wait. The start of a wait is taken off and its end is added, so the clock may wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Waited(u32);

impl Waited {
    fn now() -> u32 {
        ((clock::now().as_nanos() / 1_000_000) as u32) << 1
    }

    fn start(&mut self) {
        if self.0 & 1 == 0 {
            self.0 = self.0.wrapping_sub(Self::now()) | 1;
        }
    }

    /// Returns the milliseconds so far.
    fn stop(&mut self) -> u32 {
        if self.0 & 1 == 1 {
            self.0 = self.0.wrapping_add(Self::now()) & !1;
        }
        self.0 >> 1
    }
}

/// Runs `record` if the caller has a span, and says whether it has.
#[inline(always)]
fn in_span(record: impl FnOnce(&Span)) -> bool {
    #[inline(never)]
    fn look(record: impl FnOnce(&Span)) -> bool {
        let mut has_span = false;
        harmlessly(|| has_span = Some(&Span::current()).filter(|span| !span.is_disabled()).map(record).is_some());
        has_span
    }
    LevelFilter::current() != LevelFilter::OFF && look(record)
}

#[inline]
pub(super) fn has_span() -> bool {
    in_span(|_| ())
}

impl Call {
    /// Sees to it that a result which has failed has a kind, and keeps its text if telemetry is to have that.
    #[inline(always)]
    pub(super) fn examine<T, E>(
        &mut self,
        outcome: &Outcome<T, E>,
        mut classified: Classified,
        describe: fn(&E) -> Option<String>,
    ) -> Classified {
        if let Ok(result) = outcome
            && classified.verdict.is_trouble()
        {
            let unnamed = || result.as_ref().err().map_or(FailureKind::BAD_VALUE, |_| FailureKind::of_type::<E>());
            classified.verdict = classified.verdict.or_kind(unnamed);
            if let Err(error) = result {
                self.keep_text(&|| describe(error));
            }
        }
        classified
    }

    #[inline(never)]
    pub(super) fn keep_text(&mut self, describe: &dyn Fn() -> Option<String>) {
        if self.shows(Detail::ErrorText) {
            *self.history.last_error = catch_unwind(AssertUnwindSafe(describe)).ok().flatten().map(LastError::new);
        }
    }

    fn shows(&self, detail: Detail) -> bool {
        self.plan().policy_state.context.switches.is_on(detail)
    }

    /// Notes what an attempt came to. Call it before the circuit has the ticket, so that it can say why it opens.
    pub(super) fn note_outcome(&mut self, Classified { verdict, rejection, is_error }: Classified) {
        let kind = match rejection {
            Some(_) if self.attempt.watch.is_some_and(|watch| watch.is_cut) => Some(FailureKind::STALLED),
            Some(kind) => Some(FailureKind::of_rejection(kind)),
            None if verdict.is_trouble() => verdict.failure_kind().or(Some(FailureKind::BROKEN_STREAM)),
            None => verdict.failure_kind(),
        };
        self.history.last_kind = kind;
        let Some(kind) = kind.filter(|_| verdict.is_trouble()) else { return };
        let text = (is_error && rejection.is_none()).then(|| self.shown_error()).flatten();
        let failure = Failure { kind, at: clock::now(), text, key: self.shown_key() };
        if let Some(circuit) =
            self.params.circuit().filter(|_| verdict.is_failure() && self.attempt.permits.ticket.is_some())
        {
            circuit.note_failure(failure.clone());
        }
        let (policy, attempt) = (&self.plan().policy_state, self.attempt.number);
        let (error, key) = (quoted(&failure.text), quoted(&failure.key));
        in_span(|_| debug!(policy = ?policy.name, attempt, kind = kind.as_str(), error, key, "attempt failed"));
        policy.failures.add(failure);
    }

    fn last_kind(&self) -> &'static str {
        self.history.last_kind.unwrap_or(FailureKind::OTHER).as_str()
    }

    fn shown_error(&self) -> Option<Arc<str>> {
        self.history.last_error.as_ref().filter(|_| self.shows(Detail::ErrorText)).map(|error| excerpt(error.text()))
    }

    pub(super) fn shown_key(&self) -> Option<Arc<str>> {
        self.shows(Detail::Keys).then(|| self.params.key())?.map(Arc::from)
    }

    pub(super) fn emit_retry(&self, wait: Duration) {
        self.emit(|policy| {
            let (kind, error, key) = (self.last_kind(), self.shown_error(), self.shown_key());
            Event::Retry { policy, attempt: self.attempt.number - 1, wait, kind, error, key }
        });
    }

    pub(super) fn emit_fallback(&self) {
        self.emit(|policy| Event::Fallback {
            policy,
            kind: self.last_kind(),
            error: self.shown_error(),
            key: self.shown_key(),
        });
    }

    /// The attempt is about to wait `on` this, or to go on doing so.
    pub(super) fn trace_wait(&mut self, on: WaitOn) {
        if matches!(self.attempt.state, State::Waiting(Wait { on: old, .. }) if discriminant(&old) == discriminant(&on))
        {
            return;
        }
        let on = match on {
            WaitOn::Backoff(_) => "backoff",
            WaitOn::Tokens(..) => "rate_limit",
            WaitOn::Slot(_) => "bulkhead",
            WaitOn::Circuit(..) => "circuit",
        };
        in_span(|_| {
            self.history.waited.start();
            debug!(policy = ?self.plan().policy_state.name, attempt = self.attempt.number, on, "waiting");
        });
    }

    /// The attempt starts after a wait.
    pub(super) fn trace_start(&mut self) {
        let (attempt, waited_ms) = (self.attempt.number, self.history.waited.stop());
        in_span(|span| {
            debug!(policy = ?self.plan().policy_state.name, attempt, waited_ms, "attempt starts");
            // If it succeeds, nothing more is heard of it.
            if !self.history.left_fast_path {
                span.record("resilience.waited_ms", waited_ms);
            }
        });
    }

    /// Any call but one that succeeds at its first try ends here.
    pub(super) fn trace_end(&mut self, outcome: &'static str) {
        in_span(|span| {
            let (attempts, waited_ms) = (self.history.attempts_run, self.history.waited.stop());
            let kind = self.history.last_kind.map(FailureKind::as_str);
            // An open circuit floods no log.
            if attempts > 0 || waited_ms > 0 {
                debug!(policy = ?self.plan().policy_state.name, outcome, kind, attempts, waited_ms, "call ended");
            }
            span.record("resilience.outcome", outcome);
            kind.into_iter().for_each(|kind| _ = span.record("resilience.kind", kind));
            span.record("resilience.attempts", attempts).record("resilience.waited_ms", waited_ms);
        });
    }
}
