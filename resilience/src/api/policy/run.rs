//! The future of one call.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;

use super::hooks::{ByClassify, ByFrom, Classifier, Fallback, NoFallback, Operation, Rejecter, WithFallback};
use super::stored::{FallingBack, Hook, WithClassify, WithOnReject, WithOnRetry};
use crate::base::classify::Verdict;
use crate::base::key::AsKey;
use crate::base::priority::Priority;
use crate::base::rejection::Rejection;
use crate::engine::{Attempts, KeepResult, LightCall, NoHook, OnRetry, Reporter, Retrying};

pin_project! {
    /// A call under a [`Policy`](crate::Policy). Chain its options, then await it.
    ///
    /// ```
    /// use resilience::{Policy, Retry, Verdict};
    ///
    /// # async fn load() -> Result<u32, String> { Err("down".into()) }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let policy = Policy::builder("stock").circuit("inventory").retry(Retry::new()).build().unwrap();
    /// let stock = policy
    ///     .run(load)
    ///     .key("warehouse-7")
    ///     .classify(|result| if result.is_ok() { Verdict::success() } else { Verdict::transient() })
    ///     .on_reject(|rejection| rejection.to_string())
    ///     .fallback(|_| async { Ok(0) })
    ///     .await;
    /// assert_eq!(stock, Ok(0));
    /// # }
    /// ```
    ///
    /// If a task that joins calls is refused with "`Classify` is not general enough", the operation is an `async` block
    /// whose error is a `Box<dyn Error>`. Make the block an `async fn`, or write `async { policy.run(..).await }`.
    #[must_use = "a call does nothing until it is awaited"]
    pub struct Run<F, C = ByClassify, R = ByFrom, H = NoFallback, N = NoHook>
    where
        F: Operation,
        C: Hook,
        R: Hook,
        H: Hook,
        N: Hook,
    {
        #[pin]
        attempts: Attempts<F::Future, KeepResult<F::Value, F::Error>, LightCall>,
        operation: F,
        classify: C::Stored<F::Value, F::Error>,
        reject: R::Stored<F::Value, F::Error>,
        on_retry: N::Stored<F::Value, F::Error>,
        #[pin]
        fallback: H::Stored<F::Value, F::Error>,
    }
}

impl<F: Operation> Run<F> {
    #[inline]
    pub(super) fn new(attempts: Attempts<F::Future, KeepResult<F::Value, F::Error>, LightCall>, operation: F) -> Self {
        Self { attempts, operation, classify: ByClassify, reject: ByFrom, on_retry: NoHook, fallback: NoFallback }
    }
}

impl<F, T, E, C: Hook, R: Hook, H: Hook, N: Hook> Run<F, C, R, H, N>
where
    F: Operation<Value = T, Error = E>,
{
    /// Gives this string or integer its own circuit, and its own bulkhead and rate limit where these are unnamed.
    #[inline]
    pub fn key<Kind>(mut self, key: impl AsKey<Kind>) -> Self {
        key.with_text(|key| self.attempts.call_mut().set_key(key));
        self
    }

    /// Sets the tokens that each attempt takes from the rate limit. Default: 1.
    #[inline]
    pub fn cost(mut self, cost: u32) -> Self {
        self.attempts.call_mut().set_cost(cost);
        self
    }

    /// Sets its place in the queues, and that of the calls nested in it. Default: that of the call around it, or `Normal`.
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.attempts.light().set_priority(priority);
        self
    }

    /// Ends the call once the time that its caller has `left`, counted from now, is up. A nearer `deadline` of the
    /// policy still holds.
    ///
    /// The call ends with [`DeadlineExceeded`](crate::RejectionKind::DeadlineExceeded), or its fallback. To the circuit
    /// that is a cancellation, so an impatient caller cannot open one. With no time left, nothing is sent.
    #[inline]
    pub fn deadline(mut self, left: Duration) -> Self {
        self.attempts.call_mut().set_deadline(left);
        self
    }

    /// Judges each result, `Ok` ones included, in place of the error's [`Classify`](crate::Classify).
    #[inline]
    pub fn classify<G: FnMut(&Result<T, E>) -> Verdict>(self, classify: G) -> Run<F, WithClassify<G>, R, H, N> {
        let classify = WithClassify::store(classify);
        let Self { attempts, operation, reject, fallback, on_retry, .. } = self;
        Run { attempts, operation, classify, reject, on_retry, fallback }
    }

    /// Makes the error of a call that is refused or cut short, in place of `From<Rejection>`.
    #[inline]
    pub fn on_reject<G: FnMut(Rejection) -> E>(self, reject: G) -> Run<F, C, WithOnReject<G>, H, N> {
        let reject = WithOnReject::store::<T, E>(reject);
        let Self { attempts, operation, classify, fallback, on_retry, .. } = self;
        Run { attempts, operation, classify, reject, on_retry, fallback }
    }

    /// Is shown each error, timeouts included, that another attempt is to follow.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let policy = resilience::Policy::builder("prices").retry(resilience::Retry::new()).build()?;
    /// # let load = || async { std::io::Result::Ok(1) };
    /// policy.run(load).on_retry(|error, retry| eprintln!("attempt {} failed: {error}", retry.attempt)).await?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn on_retry<G: FnMut(&E, Retrying)>(self, on_retry: G) -> Run<F, C, R, H, WithOnRetry<G>> {
        let on_retry = WithOnRetry::store::<T, E>(on_retry);
        let Self { attempts, operation, classify, reject, fallback, .. } = self;
        Run { attempts, operation, classify, reject, on_retry, fallback }
    }

    /// Runs once, last, on a rejection or on any error that is not permanent. It may return the error that it is given.
    #[inline]
    pub fn fallback<G, GFut>(self, fallback: G) -> Run<F, C, R, FallingBack<G, GFut>, N>
    where
        G: FnOnce(E) -> GFut,
        GFut: Future<Output = Result<T, E>>,
    {
        let Self { mut attempts, operation, classify, reject, on_retry, .. } = self;
        attempts.light().set_fallback();
        Run { attempts, operation, classify, reject, on_retry, fallback: WithFallback::new(fallback) }
    }
}

impl<F, T, E, C, R, H, N> Future for Run<F, C, R, H, N>
where
    F: Operation<Value = T, Error = E>,
    C: Hook<Stored<T, E>: Classifier<T, E>>,
    R: Hook<Stored<T, E>: Rejecter<E>>,
    N: Hook<Stored<T, E>: OnRetry<E>>,
    H: Hook<Stored<T, E>: Fallback<T, E>>,
{
    type Output = Result<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(poll) = this.fallback.as_mut().poll(cx) {
            return poll;
        }
        let ended = ready!(this.attempts.poll(
            cx,
            || this.operation.start(),
            |result| this.classify.classify(result),
            |rejection| this.reject.reject(rejection),
            Reporter { describe: <C::Stored<T, E>>::describe, on_retry: this.on_retry },
        ));
        this.fallback.finish(ended, cx)
    }
}
