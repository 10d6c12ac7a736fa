//! The way out: record the outcome, and decide on a retry.

use std::sync::Arc;
use std::time::Duration;

use super::call::{Call, Phase, Repeat};
use super::context;
use super::plan::Binding;
use crate::base::classify::{Health, Verdict};
use crate::base::event::Event;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::{Counter, StopReason};
use crate::mechanism::keyed::State;
use crate::mechanism::retry;
use crate::options::{DEFAULT_MAX_DELAY, RetrySettings};
use crate::runtime::clock::{self, OptionalDuration, Time};

/// The body's result, or why there is none.
pub(crate) type Outcome<T, E> = Result<Result<T, E>, RejectionKind>;

/// How a call ended.
pub struct Ended<T, E> {
    /// What the caller gets, unless the fallback runs.
    pub result: Result<T, E>,
    pub(super) falls_back: bool,
}

impl<T, E> Ended<T, E> {
    /// The result, or the error that the fallback is to be given.
    #[inline]
    pub fn unless_fallback(self) -> Result<Result<T, E>, E> {
        match self.result {
            Err(error) if self.falls_back => Err(error),
            result => Ok(result),
        }
    }
}

/// An outcome, without the user's types.
#[derive(Clone, Copy)]
pub(super) struct Judgement {
    pub verdict: Verdict,
    pub refusal: Option<RejectionKind>,
    pub is_error: bool,
}

impl Judgement {
    pub const SUCCESS: Self = Self { verdict: Verdict::success(), refusal: None, is_error: false };
}

impl Call {
    /// Takes an attempt's outcome, once its body is dropped. `None` means that the next attempt should be polled.
    #[inline(always)]
    pub fn settle<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Option<Ended<T, E>> {
        let judgement = self.judge(&outcome, classify);
        let falls_back = if self.succeeds_smoothly(judgement) { false } else { self.retry_or_finish(judgement)? };
        Some(self.ended(outcome, falls_back, reject))
    }

    /// As [`settle`](Self::settle), for a caller that makes only one attempt.
    #[inline(always)]
    pub fn settle_last<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Ended<T, E> {
        let falls_back = self.conclude(self.judge(&outcome, classify));
        self.ended(outcome, falls_back, reject)
    }

    #[inline(always)]
    pub(super) fn judge<T, E>(
        &self,
        outcome: &Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
    ) -> Judgement {
        match outcome {
            Ok(result) => Judgement { verdict: classify(result), refusal: None, is_error: result.is_err() },
            Err(refusal) => self.judge_refusal(*refusal),
        }
    }

    #[inline]
    pub(super) fn judge_refusal(&self, refusal: RejectionKind) -> Judgement {
        let verdict = match refusal {
            _ if !self.has_started() || self.excused => Verdict::refused(),
            RejectionKind::DeadlineExceeded => Verdict::fatal(),
            _ => Verdict::transient(),
        };
        Judgement { verdict, refusal: Some(refusal), is_error: true }
    }

    #[inline(always)]
    pub(super) fn ended<T, E>(
        &self,
        outcome: Outcome<T, E>,
        falls_back: bool,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Ended<T, E> {
        Ended { result: outcome.unwrap_or_else(|refusal| Err(reject(self.rejection(refusal)))), falls_back }
    }

    /// Ends the call if it is the usual one: a single attempt, which succeeded.
    #[inline(always)]
    fn succeeds_smoothly(&mut self, judgement: Judgement) -> bool {
        let smooth =
            judgement.verdict.is_success() && judgement.verdict.hint.is_none() && !self.eventful && !self.holds;
        if smooth {
            self.finish_smoothly();
        }
        smooth
    }

    #[inline]
    fn finish_smoothly(&mut self) {
        self.hand_in_ticket(Health::Success);
        self.free(Some(false));
        self.count_end(Counter::Smooth);
        self.phase = Phase::Finished;
    }

    /// Ends the call with no thought of a retry, and says whether the fallback runs.
    #[inline(always)]
    pub(super) fn conclude(&mut self, judgement: Judgement) -> bool {
        !self.succeeds_smoothly(judgement) && self.record_and_finish(judgement)
    }

    #[inline(never)]
    fn record_and_finish(&mut self, judgement: Judgement) -> bool {
        if self.hold(judgement) {
            return false;
        }
        self.record(judgement);
        self.finish(judgement)
    }

    /// Whether the fallback runs, or `None` for a retry.
    #[inline(never)]
    fn retry_or_finish(&mut self, judgement: Judgement) -> Option<bool> {
        if self.hold(judgement) {
            return Some(false);
        }
        self.record(judgement);
        let wait = self.plan().retry.as_ref().and_then(|retry| self.backoff(retry, judgement.verdict));
        let Some((now, wait)) = wait else { return Some(self.finish(judgement)) };

        self.free_after(judgement);
        self.count(Counter::Retry);
        self.emit(|policy| Event::Retry { policy, attempt: self.attempt, wait });
        (self.phase, self.attempt) = (Phase::Failed, self.attempt.saturating_add(1));
        (self.wake_at, self.last_wait) = (now + wait, OptionalDuration::new(Some(wait)));
        None
    }

    /// Tells the counters, the listeners, the circuit and the rate limit how an attempt went.
    pub(super) fn record(&mut self, judgement: Judgement) {
        self.mark_eventful();
        if let Some(refusal) = judgement.refusal {
            let (rejection, timed_out) = (|| self.rejection(refusal), refusal.is_timeout());
            self.emit(|policy| match timed_out {
                true => Event::TimedOut { policy, rejection: rejection() },
                false => Event::Rejected { policy, rejection: rejection() },
            });
            if timed_out {
                self.count(Counter::Timeout);
            }
        }
        if self.has_started() {
            self.count(Counter::Attempt);
            self.last_failed = judgement.verdict.health() == Health::Failure;
        }
        if !self.permits.ticket.is_some_and(Ticket::is_per_call) {
            self.hand_in_ticket(judgement.verdict.health());
        }
        self.heed_hint(judgement.verdict);
    }

    /// Pauses the rate limit for as long as the server asks.
    #[inline]
    pub(super) fn heed_hint(&self, verdict: Verdict) {
        if let (Some(hint), Some(limit)) = (verdict.hint, self.rate_limit()) {
            limit.pause(hint.min(self.plan().retry.as_ref().map_or(DEFAULT_MAX_DELAY, |retry| retry.max_delay)));
        }
    }

    /// The time and the wait before a retry, if there is to be one.
    fn backoff(&self, retry: &RetrySettings, verdict: Verdict) -> Option<(Time, Duration)> {
        if !verdict.is_retryable() && verdict.health() != Health::Failure {
            return None;
        }
        let now = clock::now();
        let affordable = self.note_failure(self.attempt > 1, now);
        if !verdict.is_retryable() {
            return None;
        }
        let (last, random) = (self.last_wait.get().unwrap_or_default(), &self.plan().account.context.random);
        let reason = match retry::wait(retry, self.attempt, last, verdict.hint, random) {
            _ if self.attempt > retry.max => StopReason::Exhausted,
            _ if !(self.may_repeat(verdict) && (retry.idempotent || verdict.not_sent)) => StopReason::NotRepeatable,
            _ if self.circuit().is_some_and(|circuit| circuit.is_open()) => StopReason::CircuitOpen,
            _ if !affordable => StopReason::Budget,
            None => StopReason::Hint,
            Some(wait) if now + wait >= self.deadline.min(context::cutoff()) => StopReason::Deadline,
            Some(wait) => return Some((now, wait)),
        };
        self.count(Counter::Stopped(reason));
        None
    }

    pub(super) fn may_repeat(&self, after: Verdict) -> bool {
        self.repeat == Repeat::Always || (self.repeat == Repeat::IfNotSent && after.not_sent)
    }

    /// Tells the budget of a failure, and says whether it allows another attempt.
    pub(super) fn note_failure(&self, futile: bool, now: Time) -> bool {
        let account = &self.plan().account;
        self.plan()
            .allowance
            .is_none_or(|allowance| account.budget.fail(allowance, futile, account.counters.calls(), now))
    }

    /// Ends the call, and says whether the fallback runs.
    pub(super) fn finish(&mut self, judgement: Judgement) -> bool {
        // A call that ends in our own refusal of its retry has still seen the dependency fail.
        let refused_retry = judgement.verdict == Verdict::refused() && judgement.refusal.is_some() && self.last_failed;
        self.hand_in_ticket(if refused_retry { Health::Failure } else { judgement.verdict.health() });
        self.free_after(judgement);
        self.phase = Phase::Finished;
        self.count_end(match judgement.refusal {
            Some(refusal) => Counter::Rejected(refusal),
            None if judgement.verdict.is_success() => Counter::Succeeded,
            None => Counter::Failed,
        });
        let falls_back = self.has_fallback && judgement.is_error && judgement.verdict.falls_back();
        if falls_back {
            self.note_fallback();
        }
        falls_back
    }

    /// Counts the call by its outcome. Each call comes here once.
    #[inline(always)]
    fn count_end(&self, outcome: Counter) {
        self.count(outcome);
        if self.began != Time::NEVER {
            self.note_latency();
        }
    }

    #[inline(never)]
    fn note_latency(&self) {
        if let Some(histogram) = self.plan().account.latency.get() {
            histogram.add(clock::now().since(self.began));
        }
    }

    /// Tells the counters and the listeners that the fallback runs.
    pub(crate) fn note_fallback(&self) {
        self.count(Counter::Fallback);
        self.emit(|policy| Event::Fallback { policy });
    }

    /// Ends a call that is dropped before its result. Only a panic in its body is the dependency's fault.
    #[cold]
    pub(super) fn cancel(&mut self) {
        match self.phase {
            Phase::New => {}
            Phase::Polling => {
                self.conclude(Judgement { verdict: Verdict::fatal(), refusal: None, is_error: false });
            }
            _ => {
                self.mark_eventful();
                if let Some(ticket) = self.permits.ticket.take() {
                    // A call that is dropped may have been slow. A hedge's loser says nothing at all.
                    self.report(ticket, Health::Unknown, !self.is_hedge);
                }
                self.abandon_attempt();
                if !self.is_hedge {
                    self.count_end(Counter::Cancelled);
                }
            }
        }
    }

    pub(super) fn mark_eventful(&mut self) {
        // Only the budget reads this count.
        if !std::mem::replace(&mut self.eventful, true) && self.plan().allowance.is_some() {
            self.count(Counter::Eventful);
        }
    }

    #[inline(always)]
    pub(super) fn emit(&self, event: impl FnOnce(Arc<str>) -> Event) {
        let account = &self.plan().account;
        account.context.events.emit_with(|| event(account.name.clone()));
    }

    #[inline(never)]
    pub(super) fn rejection(&self, refusal: RejectionKind) -> Rejection {
        fn name<S: State>(binding: &Option<Binding<S>>) -> Option<&Arc<str>> {
            binding.as_ref().map(|binding| &binding.name)
        }
        let plan = self.plan();
        let culprit = match refusal {
            RejectionKind::CircuitOpen => name(&plan.states.circuit),
            RejectionKind::BulkheadFull => name(&plan.states.bulkhead),
            RejectionKind::RateLimited => name(&plan.states.rate_limit),
            RejectionKind::UnknownPolicy => plan.undefined.as_ref().or(name(&plan.states.rate_limit)),
            _ => None,
        };
        Rejection::new(refusal, culprit.unwrap_or(&plan.account.name).clone(), self.retry_after.get())
    }
}
