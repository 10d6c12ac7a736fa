//! What a call can be given in place of the defaults. Each hook is a closure, or a marker for its absence.

use std::future::Pending;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::classify::probe::judge_result;
use crate::classify::{Classify, Verdict};
use crate::rejection::{FromRejection, Rejection};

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
#[derive(Debug)]
pub struct NoFallback;

/// The future is an associated type, here and in [`Fallback`]. As a second parameter of a call's type it would have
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

    #[inline(always)]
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
}

/// Judges only errors, for a stream, whose items cannot be taken back.
pub trait ErrorClassifier<E> {
    fn classify(&mut self, error: &E) -> Verdict;
}

impl<E: Classify> ErrorClassifier<E> for ByClassify {
    fn classify(&mut self, error: &E) -> Verdict {
        error.classify()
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
    type Future;

    /// Starts the fallback, or gives the error back.
    fn start(&mut self, error: E) -> Result<Self::Future, E>;

    fn poll(future: Pin<&mut Self::Future>, cx: &mut Context<'_>) -> Poll<Result<T, E>>;
}

impl<T, E, Fut: Future<Output = Result<T, E>>, F: FnOnce(E) -> Fut> Fallback<T, E> for Option<F> {
    type Future = Fut;

    fn start(&mut self, error: E) -> Result<Fut, E> {
        match self.take() {
            Some(fallback) => Ok(fallback(error)),
            None => Err(error),
        }
    }

    fn poll(future: Pin<&mut Fut>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        future.poll(cx)
    }
}

/// The future of a fallback that does not exist.
type NoFuture = Pending<()>;

impl<T, E> Fallback<T, E> for NoFallback {
    type Future = NoFuture;

    #[inline]
    fn start(&mut self, error: E) -> Result<NoFuture, E> {
        Err(error)
    }

    fn poll(_: Pin<&mut NoFuture>, _: &mut Context<'_>) -> Poll<Result<T, E>> {
        Poll::Pending
    }
}
