//! What a call can be given in place of the defaults. Each hook is a closure, or a marker for its absence.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use crate::base::classify::dispatch::judge_result;
use crate::base::classify::{Classify, Verdict};
use crate::base::rejection::{FromRejection, Rejection};
use crate::engine::Ended;

/// Marks a call of [`Policy::run_once`](crate::Policy::run_once), which has its one future already.
#[derive(Debug)]
pub struct Once<Fut>(pub(super) PhantomData<fn() -> Fut>);

/// Marks a call whose errors are judged by their [`Classify`].
#[derive(Clone, Copy, Debug)]
pub struct ByClassify;

/// Marks a call whose error type is `From<Rejection>`.
#[derive(Clone, Copy, Debug)]
pub struct ByFrom;

/// Marks a call without a fallback.
#[derive(Clone, Copy, Debug)]
pub struct NoFallback;

/// The future is an associated type. As a second parameter of a call's type it would have
/// lifetimes of its own, and a task that joins calls whose closures borrow could not be proved `Send`.
pub trait Operation {
    type Value;
    type Error;
    type Future: Future<Output = Result<Self::Value, Self::Error>>;

    fn start(&mut self) -> Self::Future;
}

impl<T, E, Fut: Future<Output = Result<T, E>>, F: FnMut() -> Fut> Operation for F {
    type Value = T;
    type Error = E;
    type Future = Fut;

    #[inline]
    fn start(&mut self) -> Fut {
        self()
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Operation for Once<Fut> {
    type Value = T;
    type Error = E;
    type Future = Fut;

    fn start(&mut self) -> Fut {
        unreachable!("the engine never repeats a call that is marked `Repeat::Never`")
    }
}

pub trait Classifier<T, E> {
    fn classify(&mut self, result: &Result<T, E>) -> Verdict;

    fn describe(_: &E) -> Option<String> {
        None
    }
}

impl<T, E, F: FnMut(&Result<T, E>) -> Verdict> Classifier<T, E> for F {
    #[inline]
    fn classify(&mut self, result: &Result<T, E>) -> Verdict {
        self(result)
    }
}

impl<T, E: Classify> Classifier<T, E> for ByClassify {
    #[inline]
    fn classify(&mut self, result: &Result<T, E>) -> Verdict {
        judge_result(result, Classify::known_verdict)
    }

    fn describe(error: &E) -> Option<String> {
        error.describe()
    }
}

/// Judges only errors, for a stream, whose items cannot be taken back.
pub trait ErrorClassifier<E> {
    fn classify(&mut self, error: &E) -> Verdict;

    fn describe(_: &E) -> Option<String> {
        None
    }
}

impl<E: Classify> ErrorClassifier<E> for ByClassify {
    fn classify(&mut self, error: &E) -> Verdict {
        error.classify()
    }

    fn describe(error: &E) -> Option<String> {
        error.describe()
    }
}

impl<E, G: FnMut(&E) -> Verdict> ErrorClassifier<E> for G {
    fn classify(&mut self, error: &E) -> Verdict {
        self(error)
    }
}

pub trait Rejecter<E> {
    fn reject(&mut self, rejection: Rejection) -> E;
}

impl<E, F: FnMut(Rejection) -> E> Rejecter<E> for F {
    fn reject(&mut self, rejection: Rejection) -> E {
        self(rejection)
    }
}

impl<E: FromRejection> Rejecter<E> for ByFrom {
    fn reject(&mut self, rejection: Rejection) -> E {
        E::from_rejection(rejection)
    }
}

pub trait Fallback<T, E> {
    /// Starts the fallback, or gives the error back.
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E>;

    /// `None` until it has started.
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Option<Poll<Result<T, E>>>;

    /// The call's result, or the first poll of the fallback that replaces it.
    #[inline(always)]
    fn finish(mut self: Pin<&mut Self>, ended: Ended<T, E>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        match ended.unless_fallback().map_err(|error| self.as_mut().start(error)) {
            Ok(result) => Poll::Ready(result),
            Err(Err(error)) => Poll::Ready(Err(error)),
            Err(Ok(())) => self.poll(cx).unwrap_or(Poll::Pending),
        }
    }
}

impl<T, E> Fallback<T, E> for NoFallback {
    #[inline]
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E> {
        Err(error)
    }

    #[inline]
    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Option<Poll<Result<T, E>>> {
        None
    }
}

type PollFn<Fut, Output> = fn(Pin<&mut Fut>, &mut Context<'_>) -> Poll<Output>;

pin_project! {
    /// Marks a call with a fallback.
    // Function pointers stand in for trait bounds, which the compiler fails to prove of a borrowing closure, or of one
    // that takes a `Box<dyn Error>`, when it checks that a task is `Send`.
    pub struct WithFallback<F, Fut, T, E> {
        fallback: Option<F>,
        #[pin]
        future: Option<Fut>,
        start: fn(F, E) -> Fut,
        poll: PollFn<Fut, Result<T, E>>,
    }
}

impl<F: FnOnce(E) -> Fut, Fut: Future<Output = Result<T, E>>, T, E> WithFallback<F, Fut, T, E> {
    pub(crate) fn new(fallback: F) -> Self {
        Self { fallback: Some(fallback), future: None, start: |fallback, error| fallback(error), poll: Fut::poll }
    }
}

impl<F, Fut, T, E> Fallback<T, E> for WithFallback<F, Fut, T, E> {
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E> {
        let mut this = self.project();
        let Some(fallback) = this.fallback.take() else { return Err(error) };
        this.future.set(Some((this.start)(fallback, error)));
        Ok(())
    }

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Option<Poll<Result<T, E>>> {
        let this = self.project();
        Some((this.poll)(this.future.as_pin_mut()?, cx))
    }
}
