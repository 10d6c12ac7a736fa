//! One call: what it holds, and how an attempt runs.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::context::{self, Frame, Notes};
use super::plan::{Binding, Plan};
use super::plan_cell::{PlanCell, PlanRef};
use crate::base::key::HashedKey;
use crate::base::rejection::RejectionKind;
use crate::mechanism::bulkhead::{ConcurrencyLimiter, Slot};
use crate::mechanism::circuit::{CircuitBreaker, Ticket};
use crate::mechanism::counters::Counter;
use crate::mechanism::keyed::{Choice, State};
use crate::mechanism::rate_limit::RateLimiter;
use crate::runtime::clock::{OptionalDuration, Time};
use crate::runtime::sync::WaiterId;
use crate::runtime::timer::Timer;

/// The steps of an attempt, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    New,
    /// A retry is planned, and the task has yet to yield.
    Failed,
    Backoff,
    Tokens,
    Slot,
    /// Admitted, but held up by chaos.
    Delayed,
    Running,
    /// Inside the body. A call that is dropped in this phase is unwinding from its panic.
    Polling,
    /// Between attempts of a hedged call, whose others go on.
    Idle,
    Finished,
}

/// Whether the operation may be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Repeat {
    Always,
    /// Only after a failure that is known not to have reached the dependency.
    IfNotSent,
    Never,
}

/// The states of the call's key, where the key splits them.
#[derive(Clone)]
pub(super) struct Members {
    circuit: Choice<CircuitBreaker>,
    rate_limit: Choice<RateLimiter>,
    bulkhead: Choice<ConcurrencyLimiter>,
}

impl Members {
    #[inline(always)]
    fn of(key: &str, plan: &Plan) -> Self {
        #[inline(always)]
        fn choose<S: State>(binding: &Option<Binding<S>>, key: HashedKey<'_>, max_keys: u32) -> Choice<S> {
            binding.as_ref().map_or(Choice::Unkeyed, |binding| binding.keyed.choose(key, binding.named, max_keys))
        }
        let mut buffer = None;
        let key = HashedKey::new(key, &mut buffer);
        Self {
            circuit: choose(&plan.states.circuit, key, plan.policy.max_keys),
            rate_limit: choose(&plan.states.rate_limit, key, plan.policy.max_keys),
            bulkhead: choose(&plan.states.bulkhead, key, plan.policy.max_keys),
        }
    }
}

/// What the current attempt holds. Each part is released once, by taking it.
pub(super) struct Permits {
    pub ticket: Option<Ticket>,
    pub has_tokens: bool,
    pub slot: Option<Slot>,
    /// Its place in the queue that [`Phase`] names.
    pub waiter: Option<WaiterId>,
    pub notes: Notes,
}

impl Permits {
    #[inline(always)]
    pub fn none() -> Self {
        Self {
            ticket: None,
            has_tokens: false,
            slot: None,
            waiter: None,
            notes: Notes { lent_as: None, tokens_used: 0 },
        }
    }
}

/// One call under a policy. It owns the permits, so it must be declared before the body's future, to outlive it.
// In this order the fields that start as all ones, and those that start as zeros, are each one run of bytes, which the
// compiler writes in place. Mixed, they are written aside and copied, and that stall is a fifth of a builder's call.
#[repr(C)]
pub struct Call {
    pub(super) phase: Phase,
    pub(super) repeat: Repeat,
    pub(super) has_fallback: bool,
    /// A success does not end the call: its result is still arriving.
    pub(super) holds: bool,
    /// It holds, and `first_item` or a deadline that is not the plan's limits its attempts.
    pub(super) has_limit: bool,
    /// An extra attempt of another call, which does the counting.
    pub(super) is_hedge: bool,
    /// It is counted as [`Counter::Eventful`].
    pub(super) eventful: bool,
    /// The last attempt that ran was a failure.
    pub(super) last_failed: bool,
    /// The caller is what holds the attempt up, so running out of time is not the dependency's fault.
    pub(super) excused: bool,
    /// `None` without a key.
    pub(super) members: Option<Members>,
    pub(super) cost: u32,
    /// The number of the current attempt, from 1.
    pub(super) attempt: u32,
    /// When it was first polled, if its latency is measured.
    pub(super) began: Time,
    pub(super) deadline: Time,
    /// When the current wait or attempt is cut short.
    pub(super) cutoff: Time,
    /// When the backoff or the injected delay ends.
    pub(super) wake_at: Time,
    /// When the next hedge is due.
    pub(super) hedge_at: Time,
    /// When the body started, if anything cares.
    pub(super) started: Time,
    /// When a held result began to arrive.
    pub(super) responded: Time,
    /// The last backoff.
    pub(super) last_wait: OptionalDuration,
    /// That of the refusal which ends the call. It is not in the outcome, where it would have every success copied in
    /// odd pieces, which stalls the processor for a third of the call.
    pub(super) retry_after: OptionalDuration,
    pub(super) lease: PlanRef,
    pub(super) permits: Permits,
}

impl PlanCell {
    /// A call under the current plan. Nothing is taken or counted until it is polled.
    #[inline(always)]
    pub fn call(&self) -> Call {
        Call::on(self.lease())
    }
}

impl Call {
    #[inline(always)]
    pub(super) fn on(lease: PlanRef) -> Self {
        Self {
            lease,
            members: None,
            permits: Permits::none(),
            phase: Phase::New,
            repeat: Repeat::Always,
            cost: 1,
            attempt: 1,
            began: Time::NEVER,
            deadline: Time::NEVER,
            cutoff: Time::NEVER,
            wake_at: Time::NEVER,
            hedge_at: Time::NEVER,
            started: Time::NEVER,
            responded: Time::NEVER,
            last_wait: OptionalDuration::NONE,
            retry_after: OptionalDuration::NONE,
            has_fallback: false,
            holds: false,
            has_limit: false,
            is_hedge: false,
            eventful: false,
            last_failed: false,
            excused: false,
        }
    }

    /// Uses the states of this key. Like the other setters, it is for a call that has not been polled.
    #[inline(always)]
    pub fn set_key(&mut self, key: &str) {
        if self.phase == Phase::New {
            self.members = Some(Members::of(key, &self.lease));
        }
    }

    /// Sets the tokens that each attempt takes.
    #[inline]
    pub fn set_cost(&mut self, cost: u32) {
        if self.phase == Phase::New {
            self.cost = cost;
        }
    }

    /// Says that the caller has a fallback.
    #[inline]
    pub fn set_fallback(&mut self) {
        self.has_fallback = true;
    }

    #[inline]
    pub(crate) fn set_repeat(&mut self, repeat: Repeat) {
        self.repeat = repeat;
    }

    /// While set, a timeout is neither counted nor retried. Unlike the other setters, it is for any time.
    #[cfg(feature = "http")]
    pub(crate) fn set_excused(&mut self, excused: bool) {
        self.excused = excused;
    }

    #[inline]
    pub(crate) fn plan(&self) -> &Plan {
        &self.lease
    }

    #[inline]
    pub(super) fn circuit(&self) -> Option<&CircuitBreaker> {
        pick(&self.plan().states.circuit, self.members.as_ref().map(|members| &members.circuit))
    }

    #[inline]
    pub(super) fn rate_limit(&self) -> Option<&RateLimiter> {
        pick(&self.plan().states.rate_limit, self.members.as_ref().map(|members| &members.rate_limit))
    }

    #[inline]
    pub(super) fn bulkhead(&self) -> Option<&ConcurrencyLimiter> {
        pick(&self.plan().states.bulkhead, self.members.as_ref().map(|members| &members.bulkhead))
    }

    #[inline]
    pub(super) fn count(&self, counter: Counter) {
        self.plan().account.counters.add(counter);
    }

    /// Waits out any backoff, gets admitted, and runs `body` until it ends or is cut short.
    #[inline]
    pub fn attempt<'a, F: Future>(&'a mut self, body: Pin<&'a mut F>) -> Attempt<'a, F> {
        Attempt { call: self, body, timer: Timer::default() }
    }

    #[inline(always)]
    pub(super) fn poll_attempt<T>(
        &mut self,
        timer: &mut Timer,
        cx: &mut Context<'_>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, RejectionKind>> {
        if self.phase != Phase::Running {
            ready!(self.poll_admission(timer, cx))?;
        }
        match self.poll_body(cx, body) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.poll_cutoff(timer, cx).map(Err),
        }
    }

    #[inline(always)]
    pub(super) fn poll_body<T>(&mut self, cx: &mut Context<'_>, body: impl FnOnce(&mut Context<'_>) -> T) -> T {
        let frame = Frame {
            attempt: self.attempt,
            metered: self.permits.has_tokens,
            cutoff: self.cutoff,
            circuit: self.circuit().map_or(0, address),
            bulkhead: self.bulkhead().map_or(0, address),
            notes: self.permits.notes,
        };
        let _entered = context::enter(frame, &mut self.permits.notes);
        self.phase = Phase::Polling;
        let poll = body(cx);
        self.phase = Phase::Running;
        poll
    }

    /// Ready once the running attempt's time is up. It also wakes the task at `wake_at` and `hedge_at`.
    #[inline]
    pub(super) fn poll_cutoff(&self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<RejectionKind> {
        let earliest = self.cutoff.min(self.wake_at).min(self.hedge_at);
        ready!(timer.poll_until(earliest, cx));
        if earliest < self.cutoff {
            return Poll::Pending;
        }
        Poll::Ready(if self.cutoff == self.deadline {
            RejectionKind::DeadlineExceeded
        } else {
            RejectionKind::TimedOut
        })
    }
}

#[inline]
fn pick<'a, S: State>(binding: &'a Option<Binding<S>>, choice: Option<&'a Choice<S>>) -> Option<&'a S> {
    let keyed = &binding.as_ref()?.keyed;
    Some(choice.map_or(&keyed.unkeyed, |choice| keyed.state(choice)))
}

/// Identifies a state for as long as a call keeps it alive.
#[inline]
pub(super) fn address<S>(state: &S) -> usize {
    std::ptr::from_ref(state).addr()
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if self.phase != Phase::Finished {
            self.cancel();
        }
    }
}

/// The future of [`Call::attempt`].
pub struct Attempt<'a, F> {
    call: &'a mut Call,
    body: Pin<&'a mut F>,
    timer: Timer,
}

impl<F: Future> Future for Attempt<'_, F> {
    type Output = Result<F::Output, RejectionKind>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { call, body, timer } = self.get_mut();
        call.poll_attempt(timer, cx, |cx| body.as_mut().poll(cx))
    }
}
