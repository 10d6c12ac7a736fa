//! The loop of attempts, for callers that have a closure where the attribute has an inline body.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::call::{Call, Phase};
use super::hedge::Kept;
use super::settle::Ended;
use crate::base::classify::Verdict;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::Timer;

pin_project! {
    /// A call with the future of its current attempt. The body comes first, to be dropped before the permits are.
    pub(super) struct Runner<Fut> {
        #[pin]
        pub body: Option<Fut>,
        pub timer: Timer,
        pub call: Call,
    }
}

impl<Fut> Runner<Fut> {
    #[inline(always)]
    pub fn new(call: Call, body: Option<Fut>) -> Self {
        Self { body, timer: Timer::default(), call }
    }

    #[inline(always)]
    pub fn call(self: Pin<&mut Self>) -> &mut Call {
        self.project().call
    }

    /// Drops the body, and returns the call.
    pub fn stop(self: Pin<&mut Self>) -> &mut Call {
        let mut this = self.project();
        this.body.set(None);
        this.call
    }

    /// Ready once the next hedge is due.
    pub fn poll_hedge_due(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        match this.call.phase {
            Phase::Idle => this.timer.poll_until(this.call.hedge_at, cx),
            // An attempt that has started has armed the timer for its hedge too.
            _ if this.call.hedge_at != Time::NEVER && clock::now() >= this.call.hedge_at => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }
}

impl<Fut: Future> Runner<Fut> {
    /// Polls one attempt, whose body is made only once it is admitted.
    #[inline(always)]
    pub fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        make: &mut impl FnMut() -> Fut,
    ) -> Poll<Result<Fut::Output, RejectionKind>> {
        let mut this = self.project();
        let outcome = ready!(this.call.poll_attempt(this.timer, cx, |cx| {
            if this.body.is_none() {
                this.body.set(Some(make()));
            }
            this.body.as_mut().as_pin_mut().map_or(Poll::Pending, |body| body.poll(cx))
        }));
        this.body.set(None);
        Poll::Ready(outcome)
    }
}

pin_project! {
    /// All the attempts of one call.
    pub(crate) struct Attempts<Fut> {
        hedges: Kept<Fut>,
        #[pin]
        first: Runner<Fut>,
    }
}

impl<Fut> Attempts<Fut> {
    /// `body` is the first attempt's future, if that exists already.
    #[inline(always)]
    pub fn new(call: Call, body: Option<Fut>) -> Self {
        Self { hedges: Kept::default(), first: Runner::new(call, body) }
    }

    #[inline(always)]
    pub fn call_mut(&mut self) -> &mut Call {
        &mut self.first.call
    }

    pub fn call(self: Pin<&mut Self>) -> &mut Call {
        self.project().first.call()
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Attempts<Fut> {
    #[inline(always)]
    pub fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut make: impl FnMut() -> Fut,
        mut classify: impl FnMut(&Result<T, E>) -> Verdict,
        mut reject: impl FnMut(Rejection) -> E,
    ) -> Poll<Ended<T, E>> {
        let mut this = self.project();
        if this.first.call.plan().hedge.is_some() {
            return this.hedges.poll(this.first, cx, make, classify, reject);
        }
        loop {
            let outcome = ready!(this.first.as_mut().poll(cx, &mut make));
            if let Some(ended) = this.first.as_mut().call().settle(outcome, &mut classify, &mut reject) {
                return Poll::Ready(ended);
            }
        }
    }
}

impl Call {
    /// Runs every attempt that the policy asks for. The attribute expands to this where attempts may overlap.
    #[inline]
    pub fn run<T, E, Fut: Future<Output = Result<T, E>>, M, C, R>(
        self,
        make: M,
        classify: C,
        reject: R,
    ) -> Hedged<Fut, M, C, R>
    where
        M: FnMut() -> Fut,
        C: FnMut(&Result<T, E>) -> Verdict,
        R: FnMut(Rejection) -> E,
    {
        Hedged { attempts: Attempts::new(self, None), make, classify, reject }
    }
}

pin_project! {
    /// The future of [`Call::run`]. An `async fn` would hold the call twice.
    pub struct Hedged<Fut, M, C, R> {
        #[pin]
        attempts: Attempts<Fut>,
        make: M,
        classify: C,
        reject: R,
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>, M, C, R> Future for Hedged<Fut, M, C, R>
where
    M: FnMut() -> Fut,
    C: FnMut(&Result<T, E>) -> Verdict,
    R: FnMut(Rejection) -> E,
{
    type Output = Ended<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.attempts.poll(cx, this.make, this.classify, this.reject)
    }
}
