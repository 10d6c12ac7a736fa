//! A call that carries no more than the usual one needs, until it turns out to be another.
//!
//! The usual call has no key, is nested in no other, gets its permits at once, and succeeds at its first try. All of it
//! is in this file. At the first sign of anything else it becomes a full [`Call`] (`grow.rs`), unless that is only a
//! refusal by an open circuit (`refusal.rs`).

mod grow;
mod refusal;

use std::mem::ManuallyDrop;
use std::task::{Context, Poll, Waker};

use super::attempt::Permits;
use super::call::{Call, Terms};
use super::context::{self, Frame, Notes, Owner};
use super::decide::Repeat;
use super::keeper::{Keeper, Kept};
use super::on_retry::{OnRetry, Reporter};
use super::picks::Picks;
use super::plan::{Plan, States};
use super::plan_cell::{PlanCell, PlanRef};
use super::pooled::PooledCall;
use super::settle::{Classified, Ended, Outcome};
use super::stall::Watch;
use crate::base::classify::Verdict;
use crate::base::priority::Priority;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::mechanism::bulkhead::{ConcurrencyLimiter, Slot};
use crate::mechanism::circuit::Ticket;
use crate::mechanism::counters::Counter;
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::sync::Stripe;

/// Dropping it releases its permits, so it is declared to outlive the body's future.
pub struct LightCall {
    stage: Stage,
    terms: Terms,
    /// Empty once the full call has it.
    plan: ManuallyDrop<PlanRef>,
    ticket: Option<Ticket>,
    /// Only if the plan needs the clock.
    started: Option<Time>,
    cutoff: Option<Time>,
    retry_after: OptionalDuration,
    watch: Option<Watch>,
    picks: ManuallyDrop<Picks>,
    full: ManuallyDrop<Option<PooledCall>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// It holds a permit of each state that its plan has.
    Running,
    /// By its circuit, during a break.
    Refused,
    Done,
    Full,
}

impl PlanCell {
    /// A call of a function or a closure, which is repeated only if the code has agreed to that. Nothing is taken or
    /// counted until it is polled.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn call_of_body(&self) -> LightCall {
        let plan = self.current();
        let repeat = plan.body_repeat;
        LightCall::on(plan, repeat)
    }

    /// A call whose caller knows by itself how it may be repeated.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn light_call(&self, repeat: Repeat) -> LightCall {
        LightCall::on(self.current(), repeat)
    }
}

impl LightCall {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on(plan: PlanRef, repeat: Repeat) -> Self {
        Self {
            stage: Stage::New,
            terms: Terms::new(repeat),
            plan: ManuallyDrop::new(plan),
            ticket: None,
            started: None,
            cutoff: None,
            retry_after: OptionalDuration::NONE,
            watch: None,
            picks: ManuallyDrop::default(),
            full: ManuallyDrop::new(None),
        }
    }

    /// Says that the caller has a fallback.
    #[inline]
    pub fn set_fallback(&mut self) {
        self.terms().has_fallback = true;
    }

    /// It does nothing once the call has been polled.
    #[inline]
    pub fn set_priority(&mut self, priority: Priority) {
        if self.stage == Stage::New {
            self.terms.priority = Some(priority);
        } else {
            self.full().set_priority(priority);
        }
    }

    #[inline]
    pub(crate) fn terms(&mut self) -> &mut Terms {
        self.full.as_mut().map_or(&mut self.terms, |call| &mut call.params.terms)
    }

    #[inline(always)]
    pub(crate) fn plan(&self) -> &Plan {
        self.full.as_ref().map_or_else(|| &**self.plan, |call| call.plan())
    }

    /// As [`Call::poll_attempt`].
    #[inline(always)]
    pub(super) fn poll_attempt<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut sleep_until: impl FnMut(Time, &mut Context<'_>) -> Poll<()>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, RejectionKind>> {
        if !self.admit() {
            if self.stage == Stage::Refused {
                return Poll::Ready(Err(RejectionKind::CircuitOpen));
            }
            return self.in_full(move |call| call.poll_attempt(cx, sleep_until, body));
        }
        if let Poll::Ready(output) = context::run_with(self, || body(cx)) {
            return Poll::Ready(Ok(output));
        }
        let cutoff = self.cutoff;
        let is_due = cutoff.is_some_and(|cutoff| sleep_until(cutoff, cx).is_ready());
        if !is_due && self.stage == Stage::Running && self.keep_watch(cx.waker()) {
            return Poll::Pending;
        }
        let sleep_until =
            move |time, cx: &mut Context<'_>| if is_due { Poll::Ready(()) } else { sleep_until(time, cx) };
        self.in_full(move |call| call.poll_limits(cx, sleep_until)).map(Err)
    }

    /// As [`Call::attempt_blocking`].
    #[inline(always)]
    pub fn attempt_blocking<R>(&mut self, body: impl FnOnce() -> R) -> Result<R, RejectionKind> {
        if self.admit() {
            Ok(context::run_with(self, body))
        } else if self.stage == Stage::Refused {
            Err(RejectionKind::CircuitOpen)
        } else {
            self.in_full(|call| call.attempt_blocking(body))
        }
    }

    /// Whether the body may run, with the call still light.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn admit(&mut self) -> bool {
        if self.stage != Stage::New {
            return self.stage == Stage::Running;
        }
        let plan = &**self.plan;
        // A nested call may be able to share the ticket or borrow the slot of the attempt around it.
        if !plan.is_light || context::is_in_use() {
            return false;
        }
        if plan.needs_clock {
            let now = clock::now();
            (self.started, self.cutoff) = (Some(now), now.after(plan.first_limit));
        }
        let mut permits = Permits::default();
        let is_admitted = permits.take_free(&plan.states, 1, ConcurrencyLimiter::take_spare);
        if is_admitted {
            (self.stage, self.ticket) = (Stage::Running, permits.ticket);
        } else {
            self.stop_short(permits.ticket, permits.notes.tokens_used);
        }
        is_admitted
    }

    /// The body has to wait. Says whether that is still nothing out of the ordinary.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep_watch(&mut self, waker: &Waker) -> bool {
        let plan = &**self.plan;
        match &self.watch {
            Some(watch) => !watch.has_rung(plan, waker),
            None => {
                self.watch = Watch::begin(plan, plan.states.circuit(), waker);
                true
            }
        }
    }

    /// As [`Call::settle`].
    #[inline(always)]
    pub fn settle<T, E, H: OnRetry<E>>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        keeper: &mut impl Keeper<T, E>,
        reporter: Reporter<'_, E, H>,
    ) -> Option<Ended<T, E>> {
        if self.stage == Stage::Refused && self.end_unobserved() {
            return Some(Ended::with(Err(reject(self.rejection()))));
        }
        match self.settle_first_try(outcome, classify) {
            Ok(result) => Some(Ended::with(result)),
            Err(other) => self.full().settle_any(other, reject, keeper, reporter),
        }
    }

    /// As [`Call::settle_last`].
    #[inline(always)]
    pub fn settle_last<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        describe: fn(&E) -> Option<String>,
    ) -> Ended<T, E> {
        if self.stage == Stage::Refused && self.end_unobserved() {
            return Ended::with(Err(reject(self.rejection())));
        }
        match self.settle_first_try(outcome, classify) {
            Ok(result) => Ended::with(result),
            Err(other) => self.full().settle_any_last(other, reject, describe),
        }
    }

    #[inline(always)]
    fn settle_first_try<T, E>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
    ) -> Result<Result<T, E>, Kept<T, E>> {
        let result = match outcome {
            Ok(Ok(value)) if self.stage == Stage::Running => Ok(value),
            outcome => return self.in_full(move |call| call.settle_first_try(outcome, classify)),
        };
        let verdict = context::with_attempt(1, || classify(&result));
        if !verdict.is_plain_success() {
            let classified = Classified::of_result(&result, verdict);
            return Err(Kept(Ok(result), classified));
        }
        self.succeed();
        Ok(result)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn succeed(&mut self) {
        let (plan, stripe) = (&**self.plan, Stripe::current());
        let mut soon = self.watch.as_ref().map(
            #[inline(always)]
            |watch| watch.answer(plan),
        );
        self.picks.succeed(&mut soon);
        plan.policy_state.count_end(
            stripe,
            Counter::FirstTrySuccess(self.terms.priority.unwrap_or_default()),
            self.started,
        );
        let mut permits = self.permits(plan);
        if permits.return_free(&plan.states, 1, stripe, soon) {
            self.stage = Stage::Done;
        } else {
            (self.ticket, self.watch) = (permits.ticket, None);
            self.in_full(Call::return_permits);
        }
    }

    /// What it holds while it runs.
    #[inline(always)]
    fn permits(&self, plan: &Plan) -> Permits {
        let notes = Notes { tokens_used: plan.states.rate_limit.as_ref().map(|_| 1), ..Notes::default() };
        Permits { ticket: self.ticket, slot: plan.states.bulkhead.as_ref().map(|_| Slot::PLAIN), notes }
    }
}

impl Owner for LightCall {
    #[inline(always)]
    fn frame(&self) -> Frame {
        Frame { cutoff: self.cutoff, priority: self.terms.priority, ..self.plan.frame }
    }

    #[inline(always)]
    fn notes(&self) -> Option<Notes> {
        self.plan.states.rate_limit.as_ref().map(|_| self.permits(&self.plan).notes)
    }

    fn keep(&mut self, notes: Notes) {
        if notes != self.permits(&self.plan).notes {
            self.full().attempt.permits.notes = notes;
        }
    }

    #[inline(always)]
    fn picks(&mut self) -> &mut Picks {
        &mut self.picks
    }

    fn note_panic(&mut self) {
        self.full().attempt.has_panicked = true;
    }
}
