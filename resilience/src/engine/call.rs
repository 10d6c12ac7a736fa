//! One call: what is fixed when it begins, what it remembers of its attempts, and the attempt that it is on.

use std::sync::Arc;

use super::attempt::{Attempt, State};
use super::context::{self, Frame, Notes, Owner, StateId};
use super::decide::Repeat;
use super::explain::Waited;
use super::picks::Picks;
use super::plan::{Binding, KeyStates, Plan, States};
use super::plan_cell::PlanRef;
use crate::base::classify::FailureKind;
use crate::base::event::Event;
use crate::base::priority::Priority;
use crate::base::rejection::{LastError, RejectionKind};
use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::counters::Counter;
use crate::mechanism::rate_limit::RateLimiter;
use crate::mechanism::retry::KeyTag;
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::seldom::Seldom;

/// One call under a policy. Dropping it releases its attempt's permits, so it is declared to outlive the body's future.
pub struct Call {
    pub(super) params: Params,
    pub(super) history: History,
    pub(super) attempt: Attempt,
    pub(super) picks: Picks,
}

/// What all the attempts of a call have in common.
#[derive(Clone)]
pub(super) struct Params {
    pub plan: PlanRef,
    /// `None` without a key.
    keyed: Seldom<KeyStates>,
    pub deadline: Option<Time>,
    /// The tokens that each attempt takes.
    pub cost: u32,
    pub terms: Terms,
    /// A success does not end the call, since the rest of its result is still to come.
    pub streaming: Option<Rest>,
}

/// What the caller says of a call.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    repeat: Repeat,
    /// An adapter would not send its request twice, so no call around it may either.
    is_unsafe: bool,
    pub(super) has_fallback: bool,
    /// Its own, or once it has been polled that of a call around it.
    pub(super) priority: Option<Priority>,
}

impl Terms {
    #[inline(always)]
    pub(super) fn new(repeat: Repeat) -> Self {
        Self { repeat, is_unsafe: false, has_fallback: false, priority: None }
    }

    /// Of several limits, the strictest holds.
    #[cfg(any(feature = "axum", feature = "reqwest", feature = "tower"))]
    #[inline]
    pub fn limit_repeats(&mut self, repeat: Repeat) {
        self.repeat = self.repeat.max(repeat);
    }

    /// Says that the request is not safe to send twice: neither by this call, nor by one around it.
    #[cfg(any(feature = "reqwest", feature = "tower"))]
    #[inline]
    pub fn set_unsafe(&mut self) {
        self.is_unsafe = true;
        self.limit_repeats(Repeat::IfNotSent);
    }
}

/// What a call keeps while the rest of its result arrives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    /// Its permits and its deadline.
    Held,
    /// Only its verdict.
    Watched,
}

#[derive(Default)]
pub(super) struct History {
    /// When it was first polled, if its latency is measured.
    pub began: Option<Time>,
    pub last_backoff: OptionalDuration,
    /// `None` until it has used any.
    pub patience_left: OptionalDuration,
    /// It is counted among its policy's patient waiters.
    pub is_waiting_patiently: bool,
    /// When a hedge was last started or skipped.
    pub last_hedge: Option<Time>,
    /// The text of the latest error that another attempt has followed, or that telemetry is to have.
    pub last_error: Seldom<LastError>,
    /// That of the latest outcome.
    pub last_kind: Option<FailureKind>,
    /// Only if the caller has a span.
    pub waited: Waited,
    /// The attempts that have run and ended.
    pub attempts_run: u32,
    /// One of them may have sent something.
    pub may_have_sent: bool,
    /// The retries or hedges so far, with the retries that were held back.
    pub extra_attempts: u32,
    /// It can no longer be a first-try success, and has been counted as such.
    pub left_fast_path: bool,
    /// The last attempt that ran was a failure.
    pub last_failed: bool,
    /// It has failed as a probe, or been cut short to make way for one.
    pub has_probed: bool,
    /// It has waited for tokens or a slot.
    pub has_queued: bool,
    /// Its driver can keep the last outcome, so a retry can be held back.
    pub can_hold_back: bool,
    /// Its attempts that were cut short as stalled.
    pub cuts: u8,
    /// How often the retry of such an attempt has been put off.
    pub rerun_waits: u8,
    /// The hedges in a row that were skipped, if their delay is learned.
    pub skipped_hedges: u8,
    /// Its latency goes to the hedge's tuner.
    pub is_sampled: bool,
    /// A verdict has had a *hint*: a wait that the server asked for.
    pub hinted: bool,
    /// The caller is what holds the attempt up, so running out of time is not the dependency's fault.
    pub caller_is_slow: bool,
    /// The nearest deadline is the caller's own, and not the policy's.
    pub has_callers_deadline: bool,
}

/// When a wait or an attempt is cut short, and by which limit.
#[derive(Clone, Copy)]
pub(super) struct Cutoff {
    pub at: Time,
    pub limit: RejectionKind,
}

#[cfg(any(test, feature = "axum", feature = "reqwest", feature = "tonic"))]
impl super::PlanCell {
    /// A call under the current plan. Nothing is taken or counted until it is polled.
    #[inline(always)]
    pub fn call(&self) -> Call {
        Call::on(self.current(), Terms::new(Repeat::Always))
    }
}

impl Call {
    /// Nothing may come between this and the call's place, or the compiler builds it aside and copies it there.
    #[inline(always)]
    pub(super) fn on(plan: PlanRef, terms: Terms) -> Self {
        Self::new(Params { plan, keyed: Seldom::default(), deadline: None, cost: 1, terms, streaming: None })
    }

    #[inline(always)]
    pub(super) fn new(params: Params) -> Self {
        Self { params, history: History::default(), attempt: Attempt::new(1, State::New), picks: Picks::default() }
    }

    /// Uses the states of this key. It does nothing once the call has been polled.
    #[inline]
    pub fn set_key(&mut self, key: &str) {
        if matches!(self.attempt.state, State::New) {
            *self.params.keyed = Some(self.params.plan.states_of(key));
        }
    }

    /// Sets the tokens that each attempt takes. It does nothing once the call has been polled.
    #[inline]
    pub fn set_cost(&mut self, cost: u32) {
        if matches!(self.attempt.state, State::New) {
            self.params.cost = cost;
        }
    }

    /// Says that the caller has a fallback.
    #[inline]
    pub fn set_fallback(&mut self) {
        self.params.terms.has_fallback = true;
    }

    /// Keeps the call going after a success, for a [`StreamGuard`](super::StreamGuard) to end.
    #[inline]
    pub(crate) fn set_streaming(&mut self) {
        self.params.streaming = Some(Rest::Held);
    }

    /// As [`set_streaming`](Self::set_streaming), but the slot is freed at the success, and the deadline ends there.
    #[cfg(feature = "reqwest")]
    pub(crate) fn watch_rest(&mut self) {
        self.params.streaming.get_or_insert(Rest::Watched);
    }

    /// Says whether the request's body can be sent again, which may change as it arrives.
    #[cfg(feature = "reqwest")]
    #[inline]
    pub(crate) fn set_replayable(&mut self, is_replayable: bool) {
        let at_best = if self.params.terms.is_unsafe { Repeat::IfNotSent } else { Repeat::Always };
        self.params.terms.repeat = if is_replayable { at_best } else { Repeat::Never };
    }

    /// Runs a hook, for which [`attempt`](super::attempt()) is the one that has just ended.
    #[cfg(feature = "reqwest")]
    #[inline]
    pub(crate) fn in_hook<R>(&self, hook: impl FnOnce() -> R) -> R {
        context::with_attempt(self.attempt.number, hook)
    }

    /// The plan, for attempts to read while the call is being driven.
    #[cfg(feature = "reqwest")]
    pub(crate) fn share_plan(&self) -> impl std::ops::Deref<Target = Plan> + Send + Sync + use<> {
        self.params.plan.clone()
    }

    #[cfg(any(feature = "axum", feature = "reqwest", feature = "tonic"))]
    #[inline]
    pub(crate) fn terms(&mut self) -> &mut Terms {
        &mut self.params.terms
    }

    /// While it is set, a timeout is neither counted nor retried.
    #[cfg(any(feature = "axum", feature = "reqwest", feature = "tonic"))]
    pub(crate) fn set_caller_is_slow(&mut self, is_slow: bool) {
        self.history.caller_is_slow = is_slow;
    }

    #[inline]
    pub(crate) fn plan(&self) -> &Plan {
        &self.params.plan
    }

    /// Runs a piece of the attempt's body, which can meanwhile see the attempt, as can the calls nested in it.
    #[inline(always)]
    pub(super) fn enter<R>(&mut self, times_out: Option<Time>, body: impl FnOnce() -> R) -> R {
        if !self.attempt.has_entered && context::is_in_use() {
            self.begin_nested();
        }
        self.attempt.has_entered = true;
        let cutoff = clock::earliest(self.params.deadline, times_out);
        context::run_with(&mut Entered { call: self, cutoff }, body)
    }

    #[inline]
    pub(super) fn count(&self, counter: Counter) {
        self.plan().policy_state.counters.add(counter);
    }

    /// `event` is given the policy's name, and is made only if someone listens.
    #[inline]
    pub(super) fn emit(&self, event: impl FnOnce(Arc<str>) -> Event) {
        let policy = &self.plan().policy_state;
        policy.context.events.emit_with(|| event(policy.name.clone()));
    }
}

/// A call whose body is being polled.
struct Entered<'a> {
    call: &'a mut Call,
    cutoff: Option<Time>,
}

impl Owner for Entered<'_> {
    #[inline(always)]
    fn frame(&self) -> Frame {
        let Call { params, attempt, .. } = &*self.call;
        Frame {
            attempt: Some(attempt.number),
            cutoff: self.cutoff,
            circuit: params.circuit().map(StateId::of),
            bulkhead: params.bulkhead().map(StateId::of),
            priority: params.terms.priority,
            vouches: params.plan.vouches,
            ends_here: true,
        }
    }

    #[inline(always)]
    fn notes(&self) -> Option<Notes> {
        Some(self.call.attempt.permits.notes)
    }

    fn keep(&mut self, notes: Notes) {
        self.call.attempt.permits.notes = notes;
    }

    #[inline(always)]
    fn picks(&mut self) -> &mut Picks {
        &mut self.call.picks
    }

    fn note_panic(&mut self) {
        self.call.attempt.has_panicked = true;
    }
}

impl Drop for Call {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.attempt.is_done() {
            self.cancel();
        }
    }
}

impl States for Params {
    #[inline]
    fn circuit(&self) -> Option<&CircuitBreaker> {
        self.circuit()
    }

    #[inline]
    fn rate_limit(&self) -> Option<&RateLimiter> {
        self.rate_limit()
    }

    #[inline]
    fn bulkhead(&self) -> Option<&ConcurrencyLimiter> {
        self.bulkhead()
    }
}

impl Params {
    #[inline]
    pub fn circuit(&self) -> Option<&CircuitBreaker> {
        Some(self.plan.states.circuit.as_ref()?.state(self.keyed.as_ref().map(|keyed| &keyed.circuit)))
    }

    #[inline]
    pub fn rate_limit(&self) -> Option<&RateLimiter> {
        Some(self.plan.states.rate_limit.as_ref()?.state(self.keyed.as_ref().map(|keyed| &keyed.rate_limit)))
    }

    #[inline]
    pub fn bulkhead(&self) -> Option<&ConcurrencyLimiter> {
        Some(self.plan.states.bulkhead.as_ref()?.state(self.keyed.as_ref().map(|keyed| &keyed.bulkhead)))
    }

    #[inline]
    pub fn key_tag(&self) -> Option<KeyTag> {
        self.keyed.as_ref()?.tag
    }

    /// A call keeps no copy of its key, so it is known only if it has a state of its own.
    pub fn key(&self) -> Option<&str> {
        let (states, keyed) = (&self.plan.states, self.keyed.as_ref()?);
        Binding::key(&states.circuit, &keyed.circuit)
            .or_else(|| Binding::key(&states.rate_limit, &keyed.rate_limit))
            .or_else(|| Binding::key(&states.bulkhead, &keyed.bulkhead))
    }

    /// The stricter of the caller's word and the policy's.
    pub fn repeat(&self) -> Repeat {
        self.terms.repeat.max(if self.plan.is_idempotent { Repeat::Always } else { Repeat::IfNotSent })
    }

    pub fn is_unsafe(&self) -> bool {
        self.terms.is_unsafe || !self.plan.is_idempotent
    }

    /// The deadline, unless `limit` comes sooner.
    #[inline]
    pub fn cutoff(&self, at: Option<Time>, limit: RejectionKind) -> Option<Cutoff> {
        match at.filter(|at| !self.is_past_deadline(*at)) {
            Some(at) => Some(Cutoff { at, limit }),
            None => Some(Cutoff { at: self.deadline?, limit: RejectionKind::DeadlineExceeded }),
        }
    }

    #[inline]
    pub fn is_past_deadline(&self, time: Time) -> bool {
        self.deadline.is_some_and(|deadline| time >= deadline)
    }

    /// No wait is begun that would last until this time: the deadline, or an enclosing attempt's cutoff.
    pub fn last_moment(&self) -> Option<Time> {
        clock::earliest(self.deadline, context::cutoff())
    }
}
