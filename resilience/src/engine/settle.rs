//! The way out: an attempt's outcome is recorded, the next step is decided, and its permits are released.

use std::time::Duration;

use super::attempt::{Attempt, State};
use super::call::Call;
use super::decide::{Facts, Next, Repeat, Trigger, decide};
use crate::base::classify::{Health, Verdict};
use crate::base::event::Event;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::Counter;
use crate::mechanism::retry;
use crate::options::DEFAULT_MAX_DELAY;
use crate::runtime::clock::{self, OptionalDuration};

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

    /// Whether it shows the dependency to be overloaded, if it shows anything.
    fn overloaded(self) -> Option<bool> {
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
    pub fn settle<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Option<Ended<T, E>> {
        let classified = self.classify(&outcome, classify);
        if !self.succeed_at_first_try(classified) {
            let others_running = false;
            let Next::Finish(_) = self.end_attempt(classified, others_running) else { return None };
        }
        Some(self.make_result(outcome, classified, reject))
    }

    /// As [`settle`](Self::settle), for a caller that cannot make another attempt.
    #[inline(always)]
    pub fn settle_last<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Ended<T, E> {
        let classified = self.classify(&outcome, classify);
        if !self.succeed_at_first_try(classified) {
            self.end_last_attempt(classified);
        }
        self.make_result(outcome, classified, reject)
    }

    #[inline(always)]
    pub(super) fn classify<T, E>(
        &self,
        outcome: &Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
    ) -> Classified {
        match outcome {
            Ok(result) => Classified { verdict: classify(result), rejection: None, is_error: result.is_err() },
            Err(kind) => self.classify_rejection(*kind),
        }
    }

    #[inline]
    pub(super) fn classify_rejection(&self, kind: RejectionKind) -> Classified {
        let verdict = match kind {
            _ if !self.attempt.has_started() || self.history.caller_is_slow => Verdict::refused(),
            RejectionKind::DeadlineExceeded => Verdict::fatal(),
            _ => Verdict::transient(),
        };
        Classified { verdict, rejection: Some(kind), is_error: true }
    }

    /// Ends the call if it is the usual one: a single attempt, which succeeded. It is all that such a call does here.
    #[inline(always)]
    pub(super) fn succeed_at_first_try(&mut self, Classified { verdict, .. }: Classified) -> bool {
        if !verdict.is_success() || verdict.hint.is_some() || self.history.left_fast_path || self.params.streaming {
            return false;
        }
        self.attempt.hand_in_ticket(&self.params, Health::Success);
        self.attempt.release(&self.params, Some(false));
        self.count_end(Counter::FirstTrySuccess);
        true
    }

    /// Ends any other attempt, and with it the call unless another is to start or `others_running`.
    #[inline(never)]
    pub(super) fn end_attempt(&mut self, classified: Classified, others_running: bool) -> Next {
        let verdict = classified.verdict;
        if self.begin_streaming(classified) {
            return Next::Finish(None);
        }
        self.record(classified);
        let lost = others_running && verdict.is_refusal() && self.attempt.has_started();
        let failed = verdict.is_retryable() || verdict.health() == Health::Failure;
        let budget_left = (failed || lost) && self.charge_budget(&self.attempt);

        let next = decide(Trigger::Ended(verdict), others_running, || self.facts(verdict.hint, budget_left));
        match next {
            Next::StartAfter(wait) => self.plan_next_attempt(classified, wait),
            Next::AwaitOthers => {
                self.attempt.hand_in_ticket(&self.params, Health::Unknown);
                self.attempt.release(&self.params, classified.overloaded());
            }
            Next::Finish(reason) => {
                reason.into_iter().for_each(|reason| self.count(Counter::Stopped(reason)));
                self.finish(classified);
            }
        }
        next
    }

    #[inline(never)]
    pub(super) fn end_last_attempt(&mut self, classified: Classified) {
        if !self.begin_streaming(classified) {
            self.record(classified);
            self.finish(classified);
        }
    }

    /// Keeps the attempt going, with its permits, if its success is only the first part of a result.
    fn begin_streaming(&mut self, Classified { verdict, is_error, .. }: Classified) -> bool {
        let is_running = matches!(self.attempt.state, State::Running(_));
        let begins = self.params.streaming && is_running && verdict.is_success() && !is_error;
        if begins {
            self.heed_hint(verdict);
            self.attempt.state = State::Streaming(self.attempt.span());
        }
        begins
    }

    /// Tells the counters, the listeners, the circuit and the rate limit how an attempt went.
    fn record(&mut self, Classified { verdict, rejection, .. }: Classified) {
        self.leave_fast_path();
        match rejection {
            Some(kind) if kind.is_timeout() => {
                self.count(Counter::Timeout);
                self.emit(|policy| Event::TimedOut { policy, rejection: self.rejection(kind) });
            }
            Some(kind) => self.emit(|policy| Event::Rejected { policy, rejection: self.rejection(kind) }),
            None => {}
        }
        if self.attempt.has_started() {
            self.count(Counter::Attempt);
            self.history.last_failed = verdict.health() == Health::Failure;
        }
        // Under `counts = "calls"` the ticket goes on to the next attempt, and the last hands it in.
        if !self.attempt.permits.ticket.is_some_and(Ticket::is_per_call) {
            self.attempt.hand_in_ticket(&self.params, verdict.health());
        }
        self.heed_hint(verdict);
    }

    /// Pauses the rate limit for as long as the server asks.
    fn heed_hint(&mut self, verdict: Verdict) {
        let Some(hint) = verdict.hint else { return };
        self.history.hinted = true;
        if let Some(limit) = self.params.rate_limit() {
            limit.pause(hint.min(self.plan().retry.as_ref().map_or(DEFAULT_MAX_DELAY, |retry| retry.max_delay)));
        }
    }

    /// Tells the budget of an attempt that did not help, and says whether it allows another.
    fn charge_budget(&self, attempt: &Attempt) -> bool {
        let (policy, is_extra) = (&self.plan().policy_state, attempt.number > 1);
        let charge = |allowance| policy.budget.fail(allowance, is_extra, policy.counters.calls(), clock::now());
        self.plan().allowance.is_none_or(charge)
    }

    pub(super) fn facts(&self, hint: Option<Duration>, budget_left: bool) -> Option<Facts> {
        let Self { params, history, attempt } = self;
        let (max, repeat, circuit_blocks, wait) = match (&params.plan.retry, &params.plan.hedge) {
            (Some(retry), _) => {
                let last = history.last_backoff.get().unwrap_or_default();
                let wait = retry::wait(retry, attempt.number, last, hint, params.plan.random());
                let repeat = if retry.idempotent { Repeat::Always } else { Repeat::IfNotSent };
                (retry.max, repeat, params.circuit().is_some_and(|circuit| circuit.is_open()), wait)
            }
            // A half-open circuit refuses calls, so a probe is never hedged.
            (_, Some(hedge)) => {
                let circuit_blocks = params.circuit().is_some_and(|circuit| !circuit.refuses_nothing());
                (hedge.max, Repeat::Always, circuit_blocks, (!history.hinted).then_some(Duration::ZERO))
            }
            (None, None) => return None,
        };
        Some(Facts {
            attempts_left: max.saturating_sub(history.extra_attempts),
            repeat: params.repeat.max(repeat),
            circuit_blocks,
            budget_left,
            wait,
            now: clock::now(),
            deadline: params.last_moment(),
        })
    }

    /// Puts the next attempt in the place of the one that has failed.
    fn plan_next_attempt(&mut self, failed: Classified, wait: Duration) {
        let (per_call_ticket, number) = (self.attempt.permits.ticket.take(), self.attempt.number);
        self.attempt.release(&self.params, failed.overloaded());
        self.attempt = self.next_attempt(wait);
        self.attempt.permits.ticket = per_call_ticket;
        self.history.last_backoff = OptionalDuration::new(Some(wait));
        if self.plan().retry.is_some() {
            self.count(Counter::Retry);
            self.emit(|policy| Event::Retry { policy, attempt: number, wait });
        }
    }

    pub(super) fn next_attempt(&mut self, wait: Duration) -> Attempt {
        self.history.extra_attempts += 1;
        Attempt::new(self.history.extra_attempts.saturating_add(1), State::Planned(clock::now() + wait))
    }

    /// Ends the call with an outcome that has been recorded.
    pub(super) fn finish(&mut self, classified: Classified) {
        let Classified { verdict, rejection, .. } = classified;
        // A call that ends in our own refusal of its retry has still seen the dependency fail.
        let refused_retry = verdict.is_refusal() && rejection.is_some() && self.history.last_failed;
        self.attempt.hand_in_ticket(&self.params, if refused_retry { Health::Failure } else { verdict.health() });
        self.attempt.release(&self.params, classified.overloaded());
        self.count_end(match rejection {
            Some(kind) => Counter::Rejected(kind),
            None if verdict.is_success() => Counter::Succeeded,
            None => Counter::Failed,
        });
        if self.falls_back(classified) {
            self.count_fallback();
        }
    }

    #[inline]
    fn falls_back(&self, Classified { verdict, is_error, .. }: Classified) -> bool {
        is_error && self.params.has_fallback && verdict.falls_back()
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

    #[inline(never)]
    pub(super) fn rejection(&self, kind: RejectionKind) -> Rejection {
        Rejection::with_retry_after(kind, self.plan().name_behind(kind).clone(), self.attempt.retry_after.get())
    }

    /// Ends a call that is dropped before its end.
    #[cold]
    pub(super) fn cancel(&mut self) {
        match self.attempt.state {
            State::New => {}
            _ if self.attempt.in_body => self.end_last_attempt(Classified::of(Verdict::fatal())),
            // A reader that stops at the last item it needs must still be able to close a circuit.
            State::Streaming(_) => self.end_last_attempt(Classified::of(Verdict::success())),
            _ => {
                self.leave_fast_path();
                let mut attempt = std::mem::replace(&mut self.attempt, Attempt::new(1, State::Done));
                // It says nothing of the dependency's health, but it may have been slow.
                if let Some(ticket) = attempt.permits.ticket.take() {
                    attempt.report(&self.params, ticket, Health::Unknown, true);
                }
                self.abandon(&mut attempt);
                self.count_end(Counter::Cancelled);
            }
        }
    }

    /// Releases an attempt that will have no outcome.
    pub(super) fn abandon(&self, attempt: &mut Attempt) {
        if attempt.has_started() {
            self.count(Counter::Attempt);
            if self.plan().hedge.is_some() && attempt.number > 1 {
                self.charge_budget(attempt);
            }
        }
        attempt.leave_queue(&self.params);
        attempt.hand_in_ticket(&self.params, Health::Unknown);
        attempt.release(&self.params, None);
    }

    /// Each call comes here once.
    #[inline(always)]
    fn count_end(&self, outcome: Counter) {
        self.count(outcome);
        if let Some(began) = self.history.began
            && let Some(histogram) = self.plan().policy_state.latency.get()
        {
            histogram.add_since(began);
        }
    }

    pub(super) fn leave_fast_path(&mut self) {
        // Only the budget reads this count.
        if !std::mem::replace(&mut self.history.left_fast_path, true) && self.plan().allowance.is_some() {
            self.count(Counter::OtherCall);
        }
    }

    pub(crate) fn count_fallback(&self) {
        self.count(Counter::Fallback);
        self.emit(|policy| Event::Fallback { policy });
    }
}
