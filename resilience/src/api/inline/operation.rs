//! The three kinds of operation that are retried in place.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use crate::api::policy::hooks::Operation;

/// Where attempts come from.
pub trait Source {
    type Value;
    type Error;
}

pub trait Polled: Source {
    /// Starts an attempt unless one is running, and drops it once it is ready.
    fn poll_attempt(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Self::Value, Self::Error>>;
}

pub struct Plain<F>(pub(super) F);

impl<T, E, F: FnMut() -> Result<T, E>> Source for Plain<F> {
    type Value = T;
    type Error = E;
}

pin_project! {
    pub struct Async<F: Operation> {
        #[pin]
        attempt: Option<F::Future>,
        operation: F,
    }
}

impl<F: Operation> Async<F> {
    #[inline(always)]
    pub(super) fn new(operation: F) -> Self {
        Self { attempt: None, operation }
    }
}

impl<F: Operation> Source for Async<F> {
    type Value = F::Value;
    type Error = F::Error;
}

impl<F: Operation> Polled for Async<F> {
    #[inline(always)]
    fn poll_attempt(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<F::Value, F::Error>> {
        let this = self.project();
        poll_or_start(this.attempt, || Some(this.operation.start()), |attempt| attempt.poll(cx))
    }
}

type PollFn<Fut, Output> = fn(Pin<&mut Fut>, &mut Context<'_>) -> Poll<Output>;

pin_project! {
    // It has function pointers in place of bounds, as a stored hook does.
    pub struct Lending<S, F, Fut, T, E> {
        #[pin]
        attempt: Option<Fut>,
        // `None` while the attempt has it.
        state: Option<S>,
        operation: F,
        start: fn(&mut F, S) -> Fut,
        poll: PollFn<Fut, (Result<T, E>, S)>,
    }
}

impl<S, F: FnMut(S) -> Fut, Fut: Future<Output = (Result<T, E>, S)>, T, E> Lending<S, F, Fut, T, E> {
    #[inline(always)]
    pub(super) fn new(state: S, operation: F) -> Self {
        Self {
            attempt: None,
            state: Some(state),
            operation,
            start: |operation, state| operation(state),
            poll: Fut::poll,
        }
    }
}

impl<S, F, Fut, T, E> Source for Lending<S, F, Fut, T, E> {
    type Value = T;
    type Error = E;
}

impl<S, F, Fut, T, E> Polled for Lending<S, F, Fut, T, E> {
    #[inline(always)]
    fn poll_attempt(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        let this = self.project();
        let start = || Some((this.start)(this.operation, this.state.take()?));
        let (result, state) = ready!(poll_or_start(this.attempt, start, |attempt| (this.poll)(attempt, cx)));
        *this.state = Some(state);
        Poll::Ready(result)
    }
}

#[inline(always)]
fn poll_or_start<Fut, R>(
    mut attempt: Pin<&mut Option<Fut>>,
    start: impl FnOnce() -> Option<Fut>,
    poll: impl FnOnce(Pin<&mut Fut>) -> Poll<R>,
) -> Poll<R> {
    if attempt.is_none() {
        attempt.set(start());
    }
    let output = ready!(attempt.as_mut().as_pin_mut().map_or(Poll::Pending, poll));
    attempt.set(None);
    Poll::Ready(output)
}
