//! Drives a call in a task: it polls an attempt's body, and does the waiting.
//!
//! The attribute awaits [`Call::attempt`] in a loop of its own, since each attempt borrows the function's arguments.
//! Callers that have a closure use the same loop in [`Attempts`].

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::admit::Blocked;
use super::attempt::State;
use super::call::Call;
use super::either::EitherCall;
use super::hedge::Hedges;
use super::keeper::{KeepNothing, Keeper};
use super::light::LightCall;
use super::on_retry::{OnRetry, Reporter};
use super::settle::{Ended, Outcome};
use crate::base::classify::Verdict;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::runtime::clock::Time;
use crate::runtime::timer::Timer;

impl Call {
    /// Waits out any backoff, gets admitted, and runs `body` until it ends or is cut short.
    #[inline]
    pub fn attempt<'a, F: Future>(&'a mut self, body: Pin<&'a mut F>) -> AttemptFuture<'a, F> {
        AttemptFuture { call: self, body, timer: Timer::default() }
    }

    /// `sleep_until` is ready if its time has come, and otherwise has the task woken then.
    #[inline]
    pub(super) fn poll_attempt<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut sleep_until: impl FnMut(Time, &mut Context<'_>) -> Poll<()>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, RejectionKind>> {
        let times_out = loop {
            if let State::Running(timing) = self.attempt.state {
                break timing.times_out;
            }
            match self.admit(cx.waker()) {
                Ok(()) => break self.attempt.timing().times_out,
                Err(Blocked::Refused(kind)) => return Poll::Ready(Err(kind)),
                Err(Blocked::Waiting) => ready!(self.wake_at().map_or(Poll::Pending, |time| sleep_until(time, cx))),
                Err(Blocked::Yield) => {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        };
        if let Poll::Ready(output) = self.enter(times_out, || body(cx)) {
            return Poll::Ready(Ok(output));
        }
        self.poll_limits(cx, sleep_until).map(Err)
    }

    /// The body has to wait. Ready with what cuts it short.
    #[inline]
    pub(super) fn poll_limits(
        &mut self,
        cx: &mut Context<'_>,
        mut sleep_until: impl FnMut(Time, &mut Context<'_>) -> Poll<()>,
    ) -> Poll<RejectionKind> {
        let times_out = self.attempt.timing().times_out;
        let has_limit = times_out.is_some() || self.params.deadline.is_some();
        if has_limit
            && let Some(cutoff) = self.params.cutoff(times_out, RejectionKind::TimedOut)
            && sleep_until(cutoff.at, cx).is_ready()
        {
            return Poll::Ready(self.time_out(cutoff));
        }
        if self.watch_for_stall(cx.waker()) {
            return Poll::Ready(RejectionKind::TimedOut);
        }
        if !has_limit
            && self.plan().policy.patience.is_some()
            && self.ring_for_waiters().is_some_and(|again| sleep_until(again, cx).is_ready())
        {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl LightCall {
    /// As [`Call::attempt`].
    #[inline]
    pub fn attempt<'a, F: Future>(&'a mut self, body: Pin<&'a mut F>) -> AttemptFuture<'a, F, Self> {
        AttemptFuture { call: self, body, timer: Timer::default() }
    }
}

/// Polls a body that is made only once its attempt is admitted.
#[inline(always)]
pub(super) fn poll_body<Fut: Future>(
    mut body: Pin<&mut Option<Fut>>,
    make: impl FnOnce() -> Fut,
    cx: &mut Context<'_>,
) -> Poll<Fut::Output> {
    if body.is_none() {
        body.set(Some(make()));
    }
    body.as_pin_mut().map_or(Poll::Pending, |body| body.poll(cx))
}

/// The future of [`Call::attempt`].
pub struct AttemptFuture<'a, F, C = Call> {
    call: &'a mut C,
    body: Pin<&'a mut F>,
    timer: Timer,
}

#[cfg(any(feature = "axum", feature = "reqwest"))]
impl<F> AttemptFuture<'_, F> {
    #[inline]
    pub(crate) fn call(&mut self) -> &mut Call {
        self.call
    }
}

impl<F: Future, C: EitherCall> Future for AttemptFuture<'_, F, C> {
    type Output = Result<F::Output, RejectionKind>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { call, body, timer } = self.get_mut();
        call.poll_attempt(cx, |time, cx| timer.poll_until(time, cx), |cx| body.as_mut().poll(cx))
    }
}

pin_project! {
    /// All the attempts of one call. The body comes first, to be dropped before the permits are.
    // In the compiler's own order, it builds a part aside and stalls the processor to copy that.
    #[repr(C)]
    pub(crate) struct Attempts<Fut, K, C: EitherCall = Call> {
        #[pin]
        body: Option<Fut>,
        // Nothing is dropped while it is empty.
        hedges: ManuallyDrop<Hedges<Fut>>,
        kept: K,
        timer: Timer,
        call: C,
    }

    impl<Fut, K, C: EitherCall> PinnedDrop for Attempts<Fut, K, C> {
        #[inline]
        fn drop(this: Pin<&mut Self>) {
            if !this.hedges.is_empty() {
                this.cancel_hedges();
            }
        }
    }
}

impl<Fut, K, C: EitherCall> Attempts<Fut, K, C> {
    #[cold]
    #[inline(never)]
    fn cancel_hedges(self: Pin<&mut Self>) {
        let this = self.project();
        std::mem::take(&mut **this.hedges).cancel(this.call.full(), this.body);
    }
}

impl<Fut, K: Default, C: EitherCall> Attempts<Fut, K, C> {
    /// `body` is the first attempt's future, if that exists already.
    #[inline]
    pub fn new(call: C, body: Option<Fut>) -> Self {
        Self { body, kept: K::default(), hedges: ManuallyDrop::default(), timer: Timer::default(), call }
    }

    #[inline]
    pub fn call_mut(&mut self) -> &mut Call {
        self.call.full()
    }

    #[inline]
    pub fn light(&mut self) -> &mut C {
        &mut self.call
    }

    pub fn call(self: Pin<&mut Self>) -> &mut Call {
        self.project().call.full()
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>, K: Keeper<T, E>, C: EitherCall> Attempts<Fut, K, C> {
    #[inline]
    pub fn poll<H: OnRetry<E>>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut make: impl FnMut() -> Fut,
        mut classify: impl FnMut(&Result<T, E>) -> Verdict,
        mut reject: impl FnMut(Rejection) -> E,
        Reporter { describe, on_retry }: Reporter<'_, E, H>,
    ) -> Poll<Ended<T, E>> {
        let mut this = self.project();
        if this.call.is_hedged() {
            let (call, mut reporter) = (this.call.full(), Reporter { describe, on_retry });
            let settle = |call: &mut Call, outcome: &Outcome<T, E>, others_running| {
                call.settle_hedged(outcome, others_running, &mut classify, &mut reject, &mut reporter)
            };
            let (outcome, classified) = ready!(this.hedges.poll(call, this.body, this.timer, cx, make, settle));
            return Poll::Ready(call.make_result(outcome, classified, reject));
        }
        loop {
            let sleep_until = |time, cx: &mut Context<'_>| this.timer.poll_until(time, cx);
            let make = || {
                this.kept.clear();
                make()
            };
            let outcome = ready!(this.call.poll_attempt(cx, sleep_until, |cx| poll_body(this.body.as_mut(), make, cx)));
            this.body.set(None);
            let reporter = Reporter { describe, on_retry: &mut *on_retry };
            if let Some(ended) = this.call.settle(outcome, &mut classify, &mut reject, this.kept, reporter) {
                return Poll::Ready(ended);
            }
        }
    }
}

impl Call {
    /// Runs every attempt that the policy asks for. The attribute expands to this where attempts may overlap.
    #[inline]
    pub fn run<T, E, Fut: Future<Output = Result<T, E>>, M, C, R, H: OnRetry<E>>(
        self,
        make: M,
        classify: C,
        reject: R,
        describe: fn(&E) -> Option<String>,
        on_retry: H,
    ) -> CallFuture<Fut, M, C, R, E, H>
    where
        M: FnMut() -> Fut,
        C: FnMut(&Result<T, E>) -> Verdict,
        R: FnMut(Rejection) -> E,
    {
        CallFuture { attempts: Attempts::new(self, None), make, classify, reject, describe, on_retry }
    }
}

pin_project! {
    /// The future of [`Call::run`]. An `async fn` would hold the call twice.
    pub struct CallFuture<Fut, M, C, R, E, H> {
        #[pin]
        attempts: Attempts<Fut, KeepNothing>,
        make: M,
        classify: C,
        reject: R,
        describe: fn(&E) -> Option<String>,
        on_retry: H,
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>, M, C, R, H: OnRetry<E>> Future for CallFuture<Fut, M, C, R, E, H>
where
    M: FnMut() -> Fut,
    C: FnMut(&Result<T, E>) -> Verdict,
    R: FnMut(Rejection) -> E,
{
    type Output = Ended<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.attempts.poll(
            cx,
            this.make,
            this.classify,
            this.reject,
            Reporter { describe: *this.describe, on_retry: this.on_retry },
        )
    }
}
