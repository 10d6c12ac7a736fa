//! The way out: an attempt's outcome is recorded, the next step is decided, and its permits are released.

use std::time::Duration;

use super::attempt::State;
use super::call::{Call, Rest};
use super::context;
use super::decide::{Next, Trigger, decide};
use super::keeper::{Keeper, Kept};
use super::nested;
use super::on_retry::{OnRetry, Reporter, Retrying};
use crate::base::classify::{FailureKind, Health, Verdict};
use crate::base::event::Event;
use crate::base::name::Name;
use crate::base::rejection::{Circumstances, Rejection, RejectionKind};
use crate::mechanism::circuit::{RETRY_AFTER_A_PROBE, Ticket, TurnEnd};
use crate::mechanism::counters::{Counter, StopReason};
use crate::runtime::clock::{OptionalDuration, Time};
use crate::runtime::sync::Stripe;

/// A longer hint is more likely a mistake than a plan.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The body's result, or why there is none.
pub(crate) type Outcome<T, E> = Result<Result<T, E>, RejectionKind>;

/// An outcome, without the user's types.
#[derive(Clone, Copy)]
pub(super) struct Classified {
    pub verdict: Verdict,
    /// Why the body has no result.
    pub rejection: Option<RejectionKind>,
    pub is_error: bool,
}

impl Classified {
    /// An outcome that no fallback can replace.
    pub fn of(verdict: Verdict) -> Self {
        Self { verdict, rejection: None, is_error: false }
    }

    #[inline(always)]
    pub fn of_result<T, E>(result: &Result<T, E>, verdict: Verdict) -> Self {
        Self { verdict, rejection: None, is_error: result.is_err() }
    }

    /// Whether it shows the dependency to be overloaded, if it shows anything.
    pub fn overloaded(self) -> Option<bool> {
        let Self { verdict, .. } = self;
        (!verdict.is_refusal()).then(|| verdict.health() == Health::Failure || verdict.hint.is_some())
    }
}

/// How a call ended.
pub struct Ended<T, E> {
    /// What the caller gets, unless the fallback runs.
    pub result: Result<T, E>,
    falls_back: bool,
}

impl<T, E> Ended<T, E> {
    #[inline(always)]
    pub(super) fn with(result: Result<T, E>) -> Self {
        Self { result, falls_back: false }
    }

    /// The result, or the error that the fallback is to be given.
    #[inline]
    pub fn unless_fallback(self) -> Result<Result<T, E>, E> {
        match self.result {
            Err(error) if self.falls_back => Err(error),
            result => Ok(result),
        }
    }
}

impl Call {
    /// Takes an attempt's outcome, once its body is dropped. `None` means that there is to be another attempt.
    #[inline(always)]
    pub fn settle<T, E, H: OnRetry<E>>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        keeper: &mut impl Keeper<T, E>,
        reporter: Reporter<'_, E, H>,
    ) -> Option<Ended<T, E>> {
        let other = match self.settle_first_try(outcome, classify) {
            Ok(result) => return Some(Ended::with(result)),
            Err(other) => other,
        };
        self.settle_any(other, reject, keeper, reporter)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn settle_any<T, E, H: OnRetry<E>>(
        &mut self,
        Kept(outcome, classified): Kept<T, E>,
        reject: impl FnOnce(Rejection) -> E,
        keeper: &mut impl Keeper<T, E>,
        mut reporter: Reporter<'_, E, H>,
    ) -> Option<Ended<T, E>> {
        if self.end_refused(classified) {
            return Some(self.make_result(outcome, classified, reject));
        }
        if let Some(Kept(earlier, classified)) = keeper.take().filter(|_| !self.attempt.has_started()) {
            self.finish_with_earlier(classified);
            return Some(self.make_result(earlier, classified, reject));
        }
        let classified = self.examine(&outcome, classified, reporter.describe);
        self.history.can_hold_back = keeper.can_keep(&outcome);
        let (attempt, rejection, others_running) = (self.attempt.number, self.cut_short(classified), false);
        let next = self.end_attempt(classified, others_running);
        let (Next::StartAfter(wait) | Next::HoldBack(wait)) = next else {
            return Some(self.make_result(outcome, classified, reject));
        };
        self.report_retry(&outcome, rejection, Retrying { attempt, wait }, reject, &mut reporter);
        // The call that got the slot of a cut attempt is often a probe, beside which the retry is refused.
        if self.history.can_hold_back && (next == Next::HoldBack(wait) || self.history.cuts > 0) {
            keeper.keep(Kept(outcome, classified));
        }
        None
    }

    /// The rejection of an attempt that had started, and so may be followed by another.
    #[inline]
    pub(super) fn cut_short(&self, classified: Classified) -> Option<Rejection> {
        classified.rejection.filter(|_| classified.verdict.is_retryable()).map(|kind| self.rejection(kind))
    }

    /// As [`settle`](Self::settle), for a caller that cannot make another attempt.
    #[inline(always)]
    pub fn settle_last<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        describe: fn(&E) -> Option<String>,
    ) -> Ended<T, E> {
        match self.settle_first_try(outcome, classify) {
            Ok(result) => Ended::with(result),
            Err(other) => self.settle_any_last(other, reject, describe),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn settle_any_last<T, E>(
        &mut self,
        Kept(outcome, classified): Kept<T, E>,
        reject: impl FnOnce(Rejection) -> E,
        describe: fn(&E) -> Option<String>,
    ) -> Ended<T, E> {
        if !self.end_refused(classified) {
            let classified = self.examine(&outcome, classified, describe);
            self.end_last_attempt(classified);
        }
        self.make_result(outcome, classified, reject)
    }

    /// The result of a call that has succeeded at its first try or begins to stream, or else the outcome with its verdict.
    #[inline(always)]
    pub(super) fn settle_first_try<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
    ) -> Result<Result<T, E>, Kept<T, E>> {
        let result = outcome.map_err(|kind| Kept(Err(kind), self.classify_rejection(kind)))?;
        let verdict = context::with_attempt(self.attempt.number, || classify(&result));
        if self.succeed_at_first_try(verdict) {
            return Ok(result);
        }
        let classified = Classified::of_result(&result, verdict);
        if self.begins_streaming(classified) {
            self.end_last_attempt(classified);
            return Ok(result);
        }
        Err(Kept(Ok(result), classified))
    }

    pub(super) fn classify<T, E>(
        &self,
        outcome: &Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
    ) -> Classified {
        match outcome {
            Ok(result) => {
                Classified::of_result(result, context::with_attempt(self.attempt.number, || classify(result)))
            }
            Err(kind) => self.classify_rejection(*kind),
        }
    }

    #[inline]
    pub(super) fn classify_rejection(&self, kind: RejectionKind) -> Classified {
        let verdict = match kind {
            _ if !self.attempt.has_started() || self.history.caller_is_slow => Verdict::refused(),
            RejectionKind::DeadlineExceeded if self.attempt.is_excused => Verdict::refused(),
            RejectionKind::DeadlineExceeded => Verdict::fatal(),
            _ if self.attempt.is_excused => Verdict::conflict(),
            _ => Verdict::transient(),
        };
        Classified { verdict, rejection: Some(kind), is_error: true }
    }

    /// Ends the call if its only attempt was refused, which leaves nothing to decide and nobody to tell but telemetry.
    #[inline]
    fn end_refused(&mut self, classified: Classified) -> bool {
        let is_refused = matches!(self.attempt.state, State::Refused) && !self.history.left_fast_path;
        let Some(kind) = classified.rejection.filter(|_| is_refused) else { return false };
        self.leave_fast_path();
        self.history.last_kind = Some(FailureKind::of_rejection(kind));
        self.report_rejection(kind);
        self.finish(classified);
        true
    }

    /// Ends any other attempt, and with it the call unless another is to start or `others_running`.
    #[cold]
    #[inline(never)]
    pub(super) fn end_attempt(&mut self, classified: Classified, others_running: bool) -> Next {
        let classified = self.credit_replicas(classified);
        let verdict = classified.verdict;
        if self.begins_streaming(classified) {
            self.begin_streaming(classified);
            return Next::Finish(None);
        }
        self.record(classified);
        let lost = others_running && verdict.is_refusal() && self.attempt.has_started();
        let failed = verdict.is_retryable() || verdict.health() == Health::Failure;
        if failed || lost {
            self.charge_budget(self.attempt.number);
        }

        let next = decide(Trigger::Ended(verdict), others_running, || self.facts(verdict.hint));
        match next {
            Next::StartAfter(wait) | Next::HoldBack(wait) => {
                self.plan_next_attempt(classified, wait);
                if next == Next::StartAfter(wait) && self.plan().retry.is_some() {
                    self.grant_retry(wait);
                }
                self.spend_patience_on(wait);
            }
            Next::AwaitOthers => {
                self.attempt.hand_in_ticket(&self.params, Health::Unknown);
                self.attempt.release(&self.params, classified.overloaded());
            }
            Next::Finish(reason) => {
                reason.into_iter().for_each(|reason| self.count_stop(reason));
                self.finish(classified);
            }
        }
        next
    }

    #[cold]
    #[inline(never)]
    pub(super) fn end_last_attempt(&mut self, classified: Classified) {
        let classified = self.credit_replicas(classified);
        if self.begins_streaming(classified) {
            self.begin_streaming(classified);
        } else {
            self.record(classified);
            self.finish(classified);
        }
    }

    /// Whether the outcome is only the first part of a result.
    #[inline]
    pub(super) fn begins_streaming(&self, Classified { verdict, is_error, .. }: Classified) -> bool {
        let is_running = || matches!(self.attempt.state, State::Running(_));
        self.params.streaming.is_some() && is_running() && verdict.is_success() && !is_error
    }

    /// Keeps the attempt going, with its permits.
    fn begin_streaming(&mut self, classified @ Classified { verdict, .. }: Classified) {
        self.heed_hint(verdict);
        self.count(Counter::OtherAnswer);
        self.note_answer();
        self.end_nested(verdict);
        self.end_grant(true);
        self.attempt.end_turn(&self.params, TurnEnd::Answered);
        // Other calls must not wait for the end of a probe that flows.
        if self.attempt.permits.ticket.is_some_and(Ticket::is_probe) {
            self.attempt.hand_in_ticket(&self.params, Health::Success);
            self.attempt.permits.ticket = self.params.circuit().and_then(|circuit| circuit.admit_if_clear());
        }
        let span = self.attempt.span();
        if self.params.streaming == Some(Rest::Watched) {
            self.attempt.release(&self.params, classified.overloaded());
            self.params.deadline = None;
        }
        self.attempt.state = State::Streaming(span);
    }

    /// Tells the counters, the listeners, the circuit and the rate limit how an attempt went.
    fn record(&mut self, classified @ Classified { verdict, rejection, .. }: Classified) {
        self.leave_fast_path();
        self.note_outcome(classified);
        self.attempt.permits.notes.hear_from_threads(verdict.is_retryable() && self.plan().repeats());
        rejection.into_iter().for_each(|kind| self.report_rejection(kind));
        if self.attempt.has_started() {
            self.count(Counter::Attempt);
            self.history.attempts_run = self.history.attempts_run.saturating_add(1);
            self.history.may_have_sent |=
                self.attempt.has_entered && (!verdict.not_sent || self.attempt.permits.notes.nested.has_unsafe_step());
            self.end_nested(verdict);
            self.history.last_failed = verdict.is_failure();
            self.history.has_probed |=
                verdict.is_failure() && self.attempt.permits.ticket.is_some_and(Ticket::is_probe);
        }
        if verdict.health().is_answer() && !matches!(self.attempt.state, State::Streaming(_)) {
            self.count(Counter::OtherAnswer);
            self.note_answer();
        }
        self.end_grant(verdict.health().is_answer());
        // Under `counts = "calls"` the ticket goes on to the next attempt, and the last hands it in.
        if !self.attempt.permits.ticket.is_some_and(Ticket::is_per_call) {
            self.attempt.hand_in_ticket(&self.params, verdict.health());
        }
        let turn_end = if verdict.health().is_answer() { TurnEnd::Answered } else { TurnEnd::Unanswered };
        self.attempt.end_turn(&self.params, turn_end);
        match self.attempt.watch.take() {
            Some(watch) if rejection.is_some() && verdict.is_failure() => self.end_watch_unanswered(watch),
            Some(watch) => self.end_watch(watch),
            None => {}
        }
        self.heed_hint(verdict);
    }

    #[inline]
    fn report_rejection(&self, kind: RejectionKind) {
        let rejection = || self.rejection(kind).without_text();
        if kind.is_timeout() {
            self.count(Counter::Timeout);
            self.emit(|policy| Event::TimedOut { policy, rejection: rejection() });
        } else {
            self.emit(|policy| Event::Rejected { policy, rejection: rejection() });
        }
    }

    /// Notes how long the answer took, and for which key. Returns [`clock::soon`] if that took reading it.
    #[inline(always)]
    pub(super) fn note_answer(&mut self) -> Option<Time> {
        if let Some(key) = self.params.key_tag() {
            self.plan().policy_state.answering_keys.note_answer(key);
        }
        let watch = self.attempt.watch.take()?;
        let soon = watch.answer(self.plan());
        self.unlist(watch);
        Some(soon)
    }

    /// Pauses the rate limit for as long as the server asks.
    fn heed_hint(&mut self, verdict: Verdict) {
        let Some(hint) = verdict.hint else { return };
        self.history.hinted = true;
        if let Some(limit) = self.params.rate_limit() {
            limit.pause(hint.min(LONGEST_PAUSE));
        }
    }

    /// Ends a call whose retry was held back and never ran, with the outcome that it has kept.
    fn finish_with_earlier(&mut self, classified: Classified) {
        self.end_grant(false);
        self.attempt.end_turn(&self.params, TurnEnd::Unanswered);
        if !self.attempt.permits.ticket.is_some_and(Ticket::is_per_call) {
            self.attempt.hand_in_ticket(&self.params, Health::Unknown);
        }
        (self.attempt.retry_after, self.attempt.is_excused) =
            (OptionalDuration::NONE, !classified.verdict.is_failure());
        self.finish(classified);
    }

    /// Ends the call with an outcome that has been recorded.
    pub(super) fn finish(&mut self, classified: Classified) {
        let Classified { verdict, rejection, .. } = classified;
        // A call that ends in our own refusal of its retry has still seen the dependency fail.
        let refused_retry = verdict.is_refusal() && rejection.is_some() && self.history.last_failed;
        self.attempt.hand_in_ticket(&self.params, if refused_retry { Health::Failure } else { verdict.health() });
        self.attempt.release(&self.params, classified.overloaded());
        let (counter, outcome) = match rejection {
            Some(kind) => (Counter::Rejected(kind), "rejected"),
            None if verdict.is_success() => (Counter::Succeeded, "succeeded"),
            None => (Counter::Failed, "failed"),
        };
        self.count_end(Stripe::current(), counter);
        self.trace_end(outcome);
        if self.falls_back(classified) {
            self.count_fallback();
        }
    }

    #[inline]
    fn falls_back(&self, Classified { verdict, is_error, .. }: Classified) -> bool {
        is_error && self.params.terms.has_fallback && verdict.falls_back()
    }

    /// What the caller gets from a call that is over.
    #[inline(always)]
    pub(super) fn make_result<T, E>(
        &self,
        outcome: Outcome<T, E>,
        classified: Classified,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Ended<T, E> {
        let result = outcome.unwrap_or_else(|kind| Err(reject(self.rejection(kind))));
        Ended { result, falls_back: self.falls_back(classified) }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn rejection(&self, kind: RejectionKind) -> Rejection {
        let Self { history, attempt, .. } = self;
        let is_running = attempt.has_started();
        let circumstances = Circumstances {
            attempts: history.attempts_run.saturating_add(is_running.into()),
            may_have_run: history.may_have_sent || (is_running && attempt.has_entered) || nested::has_unsafe_step(),
            is_excused: attempt.is_excused,
            last_error: (*history.last_error).clone(),
        };
        let retry_after =
            attempt.retry_after.get().or((kind == RejectionKind::CircuitOpen).then_some(RETRY_AFTER_A_PROBE));
        Rejection::of_call(kind, Name::new(self.plan().name_behind(kind)), retry_after, circumstances)
    }

    #[inline(always)]
    pub(super) fn count_end(&self, stripe: Stripe, outcome: Counter) {
        self.plan().policy_state.count_end(stripe, outcome, self.history.began);
        outcome.by_priority(self.priority()).into_iter().for_each(|counter| self.count(counter));
    }

    pub(super) fn leave_fast_path(&mut self) {
        // Only the budget reads this count.
        if !std::mem::replace(&mut self.history.left_fast_path, true) && self.plan().allowance.is_some() {
            self.count(Counter::OtherCall);
        }
    }

    pub(super) fn count_stop(&self, reason: StopReason) {
        self.count(Counter::Stopped(reason));
        self.note_stop(reason);
    }

    pub(crate) fn count_fallback(&self) {
        self.count(Counter::Fallback);
        self.emit_fallback();
    }
}
