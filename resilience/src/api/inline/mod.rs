//! Retries in place, with no policy, no name and no bound on the error.

mod operation;

use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use operation::{Async, Lending, Plain, Polled, Source};
use pin_project_lite::pin_project;

use super::policy::hooks::Classifier;
use super::policy::stored::{Closure, Hook, WithClassify, WithOnRetry, WithWhen};
use crate::base::classify::Verdict;
use crate::engine::{InlineCall, NoHook, OnRetry, Retrying};
use crate::options::Retry;

impl Retry {
    /// Runs the futures that `operation` makes until one succeeds, or the retries are used up. Every error is retried,
    /// unless [`when`](Inline::when) or [`classify`](Inline::classify) says otherwise.
    ///
    /// ```
    /// use resilience::Retry;
    /// use std::io::ErrorKind;
    ///
    /// # async fn connect(_: &str) -> std::io::Result<()> { Ok(()) }
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// let socket = Retry::new()
    ///     .max(10)
    ///     .run(|| connect("db:5432"))
    ///     .when(|error| error.kind() == ErrorKind::ConnectionRefused)
    ///     .on_retry(|error, retry| eprintln!("{error}; again in {:?}", retry.wait))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// The closure may change what it captures, but its future may not: change it before the `async` block, or use
    /// [`run_with`](Self::run_with).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let mut tries = 0;
    /// let result = resilience::Retry::new().run(|| {
    ///     tries += 1;
    ///     async move { if tries < 3 { Err("not yet") } else { Ok(tries) } }
    /// });
    /// assert_eq!(result.await, Ok(3));
    /// # }
    /// ```
    ///
    /// It is nested like any call: it begins no wait that would outlast an enclosing deadline, repeats no unsafe step, and
    /// adds its retries to an enclosing call's without multiplying them. It has no `budget`, no metrics and no entry in a
    /// file; a [`Policy`](crate::Policy) has those. An option that is out of range is logged as an error when an attempt
    /// first fails, and has its default.
    #[track_caller]
    #[inline(always)]
    pub fn run<F, Fut, T, E>(self, operation: F) -> Inline<Async<F>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
    {
        Inline::new(&self, Async::new(operation))
    }

    /// As [`run`](Self::run), and lends `state` to each attempt, which gives it back beside its result. It is for a `&mut`,
    /// which a closure cannot pass on to a future that is `Send`.
    ///
    /// ```
    /// # struct Connection;
    /// # impl Connection { async fn query(&mut self, _: &str) -> std::io::Result<u64> { Ok(1) } }
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let mut connection = Connection;
    /// let rows = resilience::Retry::new()
    ///     .run_with(&mut connection, |connection| async move { (connection.query("SELECT 1").await, connection) })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    #[inline(always)]
    pub fn run_with<S, F, Fut, T, E>(self, state: S, operation: F) -> Inline<Lending<S, F, Fut, T, E>>
    where
        F: FnMut(S) -> Fut,
        Fut: Future<Output = (Result<T, E>, S)>,
    {
        Inline::new(&self, Lending::new(state, operation))
    }

    /// As [`run`](Self::run), for code that blocks. It needs no runtime, and parks the thread between attempts.
    ///
    /// ```
    /// let text = resilience::Retry::new().blocking(|| std::fs::read_to_string("Cargo.toml")).call()?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[track_caller]
    #[inline(always)]
    pub fn blocking<F: FnMut() -> Result<T, E>, T, E>(self, operation: F) -> Inline<Plain<F>> {
        Inline::new(&self, Plain(operation))
    }
}

pin_project! {
    /// A call of [`Retry::run`] or [`Retry::run_with`], to await, or of [`Retry::blocking`], to [`call`](Self::call).
    #[must_use = "it does nothing until it is awaited or called"]
    pub struct Inline<S, W = EveryError, C = EveryError, N = NoHook>
    where
        S: Source,
        W: Hook,
        C: Hook,
        N: Hook,
    {
        #[pin]
        source: S,
        call: InlineCall,
        when: W::Stored<S::Value, S::Error>,
        classify: C::Stored<S::Value, S::Error>,
        on_retry: N::Stored<S::Value, S::Error>,
    }
}

/// Marks a call that retries them all.
pub struct EveryError;

impl Hook for EveryError {
    type Stored<T, E> = Self;
}

impl<T, E> Classifier<T, E> for EveryError {
    #[inline]
    fn classify(&mut self, result: &Result<T, E>) -> Verdict {
        if result.is_ok() { Verdict::success() } else { Verdict::transient() }
    }
}

pub trait Filter<E> {
    fn passes(&mut self, error: &E) -> bool;
}

impl<E> Filter<E> for EveryError {
    #[inline]
    fn passes(&mut self, _: &E) -> bool {
        true
    }
}

impl<G, E> Filter<E> for Closure<G, fn(&mut G, &E) -> bool> {
    fn passes(&mut self, error: &E) -> bool {
        (self.call)(&mut self.closure, error)
    }
}

#[inline(always)]
fn judge<T, E>(result: &Result<T, E>, when: &mut impl Filter<E>, classify: &mut impl Classifier<T, E>) -> Verdict {
    if result.as_ref().is_err_and(|error| !when.passes(error)) {
        Verdict::permanent()
    } else {
        classify.classify(result)
    }
}

impl<S: Source> Inline<S> {
    #[track_caller]
    #[inline(always)]
    fn new(retry: &Retry, source: S) -> Self {
        let call = InlineCall::new(retry, Location::caller());
        Self { source, call, when: EveryError, classify: EveryError, on_retry: NoHook }
    }
}

impl<S: Source<Value = T, Error = E>, T, E, W: Hook, C: Hook, N: Hook> Inline<S, W, C, N> {
    /// Retries only the errors that pass this test.
    #[inline(always)]
    pub fn when<G: FnMut(&E) -> bool>(self, when: G) -> Inline<S, WithWhen<G>, C, N> {
        let Self { source, call, classify, on_retry, .. } = self;
        Inline { source, call, when: WithWhen::store::<T, E>(when), classify, on_retry }
    }

    /// Judges each result that [`when`](Self::when) passes, and each `Ok`. A verdict can carry the server's hint.
    #[inline(always)]
    pub fn classify<G: FnMut(&Result<T, E>) -> Verdict>(self, classify: G) -> Inline<S, W, WithClassify<G>, N> {
        let Self { source, call, when, on_retry, .. } = self;
        Inline { source, call, when, classify: WithClassify::store(classify), on_retry }
    }

    /// Is shown each error that another attempt is to follow.
    #[inline(always)]
    pub fn on_retry<G: FnMut(&E, Retrying)>(self, on_retry: G) -> Inline<S, W, C, WithOnRetry<G>> {
        let Self { source, call, when, classify, .. } = self;
        Inline { source, call, when, classify, on_retry: WithOnRetry::store::<T, E>(on_retry) }
    }
}

impl<F, T, E, W, C, N> Inline<Plain<F>, W, C, N>
where
    F: FnMut() -> Result<T, E>,
    W: Hook<Stored<T, E>: Filter<E>>,
    C: Hook<Stored<T, E>: Classifier<T, E>>,
    N: Hook<Stored<T, E>: OnRetry<E>>,
{
    /// Runs the attempts on this thread.
    ///
    /// # Errors
    ///
    /// With the last attempt's error.
    #[inline(always)]
    pub fn call(mut self) -> Result<T, E> {
        loop {
            let result = self.call.enter(&mut self.source.0);
            let judge = |result: &_| judge(result, &mut self.when, &mut self.classify);
            if !self.call.settle(&result, judge, &mut self.on_retry) {
                return result;
            }
            drop(result);
            self.call.sleep();
        }
    }
}

impl<S, T, E, W, C, N> Future for Inline<S, W, C, N>
where
    S: Polled<Value = T, Error = E>,
    W: Hook<Stored<T, E>: Filter<E>>,
    C: Hook<Stored<T, E>: Classifier<T, E>>,
    N: Hook<Stored<T, E>: OnRetry<E>>,
{
    type Output = Result<T, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            ready!(this.call.poll_ready(cx));
            let result = ready!(this.call.enter(|| this.source.as_mut().poll_attempt(cx)));
            if !this.call.settle(&result, |result| judge(result, this.when, this.classify), this.on_retry) {
                return Poll::Ready(result);
            }
        }
    }
}
