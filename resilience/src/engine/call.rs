//! One call: what it holds, and how an attempt runs.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::context::{self, Frame, Notes};
use super::lanes::{Lanes, Lease};
use super::plan::{Binding, Plan};
use super::tally::Counter;
use crate::bulkhead::{Slot, Slots};
use crate::circuit::{Breaker, Ticket};
use crate::clock::Time;
use crate::family::{Choice, State};
use crate::key::HashedKey;
use crate::rate_limit::Limiter;
use crate::rejection::RejectionKind;
use crate::sync::WaiterId;
use crate::timer::Timer;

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

/// Why the engine, and not the body, ended an attempt.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub(super) kind: RejectionKind,
    pub(super) retry_after: Option<Duration>,
}

impl From<RejectionKind> for Refusal {
    fn from(kind: RejectionKind) -> Self {
        Self { kind, retry_after: None }
    }
}

/// The states of the call's key, where the key splits them.
#[derive(Clone)]
pub(super) struct Members {
    circuit: Choice<Breaker>,
    rate_limit: Choice<Limiter>,
    bulkhead: Choice<Slots>,
}

/// What the current attempt holds. Each part is released once, by taking it.
#[derive(Default)]
pub(super) struct Permits {
    pub ticket: Option<Ticket>,
    pub has_tokens: bool,
    pub slot: Option<Slot>,
    /// Its place in the queue that [`Phase`] names.
    pub waiter: Option<WaiterId>,
    pub notes: Notes,
}

/// One call under a policy. It owns the permits, so it must be declared before the body's future, to outlive it.
pub struct Call {
    pub(super) lease: Lease,
    pub(super) members: Members,
    pub(super) permits: Permits,
    pub(super) phase: Phase,
    pub(super) repeat: Repeat,
    pub(super) cost: u32,
    /// The attempts before the current one.
    pub(super) earlier_attempts: u32,
    /// When it was first polled, if its latency is measured.
    pub(super) began: Time,
    pub(super) deadline: Time,
    /// When the current wait or attempt is cut short.
    pub(super) cutoff: Time,
    /// When the backoff or the injected delay ends, or the next hedge is due.
    pub(super) wake_at: Time,
    /// When the body started, if anything cares.
    pub(super) started: Time,
    /// When a held result began to arrive.
    pub(super) responded: Time,
    /// The last backoff, in nanoseconds.
    pub(super) last_wait: u64,
    pub(super) has_fallback: bool,
    /// A success does not end the call: its result is still arriving.
    pub(super) holds: bool,
    /// The `stream` options apply.
    pub(super) streams: bool,
    /// An extra attempt of another call, which does the counting.
    pub(super) is_hedge: bool,
    /// It is counted as [`Counter::Eventful`].
    pub(super) eventful: bool,
    /// The last attempt that ran was a failure.
    pub(super) last_failed: bool,
    /// The caller is what holds the attempt up, so running out of time is not the dependency's fault.
    pub(super) excused: bool,
}

impl Lanes {
    /// A call under the current plan. Nothing is taken or counted until it is polled.
    #[inline]
    pub fn call(&self) -> Call {
        Call::on(self.lease())
    }
}

impl Call {
    #[inline]
    pub(super) fn on(lease: Lease) -> Self {
        Self {
            lease,
            members: Members { circuit: Choice::Whole, rate_limit: Choice::Whole, bulkhead: Choice::Whole },
            permits: Permits::default(),
            phase: Phase::New,
            repeat: Repeat::Always,
            cost: 1,
            earlier_attempts: 0,
            began: Time::NEVER,
            deadline: Time::NEVER,
            cutoff: Time::NEVER,
            wake_at: Time::NEVER,
            started: Time::NEVER,
            responded: Time::NEVER,
            last_wait: 0,
            has_fallback: false,
            holds: false,
            streams: false,
            is_hedge: false,
            eventful: false,
            last_failed: false,
            excused: false,
        }
    }

    /// Uses the states of this key. Like the other setters, it is for a call that has not been polled.
    #[inline(always)]
    pub fn set_key(&mut self, key: &str) {
        #[inline(always)]
        fn choose<S: State>(binding: &Option<Binding<S>>, key: HashedKey<'_>, max_keys: u32) -> Choice<S> {
            binding.as_ref().map_or(Choice::Whole, |binding| binding.family.choose(key, binding.named, max_keys))
        }
        if self.phase == Phase::New {
            let mut buffer = None;
            let (key, plan) = (HashedKey::new(key, &mut buffer), &*self.lease);
            self.members = Members {
                circuit: choose(&plan.states.circuit, key, plan.policy.max_keys),
                rate_limit: choose(&plan.states.rate_limit, key, plan.policy.max_keys),
                bulkhead: choose(&plan.states.bulkhead, key, plan.policy.max_keys),
            };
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
    pub(super) fn circuit(&self) -> Option<&Breaker> {
        pick(&self.plan().states.circuit, &self.members.circuit)
    }

    #[inline]
    pub(super) fn rate_limit(&self) -> Option<&Limiter> {
        pick(&self.plan().states.rate_limit, &self.members.rate_limit)
    }

    #[inline]
    pub(super) fn bulkhead(&self) -> Option<&Slots> {
        pick(&self.plan().states.bulkhead, &self.members.bulkhead)
    }

    #[inline]
    pub(super) fn count(&self, counter: Counter) {
        self.plan().account.tally.add(counter);
    }

    #[inline]
    pub(super) fn attempt_number(&self) -> u32 {
        self.earlier_attempts.saturating_add(1)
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
    ) -> Poll<Result<T, Refusal>> {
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
            attempt: self.attempt_number(),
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

    /// Ready once the running attempt's time is up. It also wakes the task at `wake_at`.
    #[inline]
    pub(super) fn poll_cutoff(&self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Refusal> {
        ready!(timer.poll_until(self.cutoff.min(self.wake_at), cx));
        if self.wake_at < self.cutoff {
            return Poll::Pending;
        }
        let kind = if self.cutoff == self.deadline { RejectionKind::DeadlineExceeded } else { RejectionKind::TimedOut };
        Poll::Ready(kind.into())
    }
}

#[inline]
fn pick<'a, S: State>(binding: &'a Option<Binding<S>>, choice: &'a Choice<S>) -> Option<&'a S> {
    Some(binding.as_ref()?.family.state(choice))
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
    type Output = Result<F::Output, Refusal>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { call, body, timer } = self.get_mut();
        call.poll_attempt(timer, cx, |cx| body.as_mut().poll(cx))
    }
}
