//! The service and its future, which box nothing and clone the inner service once for each call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::attempt::{self, Attempt};
use super::fallback::FallbackSource;
use super::layer::{Copier, Rules};
use crate::api::policy::{ByClassify, ByFrom, Classifier, Fallback, NoFallback, Rejecter};
use crate::engine::{Attempts, KeepResult, LightCall, NoHook, OnRetry, Repeat, Reporter};

/// The service of a [`PolicyLayer`](super::PolicyLayer).
pub struct PolicyService<S, Req, C = ByClassify, R = ByFrom, H = NoHook, F = NoFallback> {
    pub(super) inner: S,
    pub(super) rules: Arc<Rules<Req>>,
    pub(super) classify: C,
    pub(super) reject: R,
    pub(super) on_retry: H,
    pub(super) fallback: F,
}

impl<S, Req, C, R, H, F> Service<Req> for PolicyService<S, Req, C, R, H, F>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error> + Clone,
    R: Rejecter<S::Error> + Clone,
    H: OnRetry<S::Error> + Clone,
    F: FallbackSource<ForCall: Fallback<S::Response, S::Error>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S, Req, C, R, H, F::ForCall>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.rules.backpressure { self.inner.poll_ready(cx) } else { Poll::Ready(Ok(())) }
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let mut call = self.rules.policy.plans.light_call(Repeat::Always);
        let copy = self.rules.prepare(&mut call, &request);
        if F::IS_SET {
            call.set_fallback();
        }
        let reserved = self.rules.backpressure;
        ResponseFuture {
            attempts: Attempts::new(call, None),
            service: if reserved { attempt::take(&mut self.inner) } else { self.inner.clone() },
            reserved,
            request: Some(request),
            copy,
            classify: self.classify.clone(),
            reject: self.reject.clone(),
            on_retry: self.on_retry.clone(),
            fallback: self.fallback.for_call(),
        }
    }
}

pin_project! {
    /// The future of a [`PolicyService`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ResponseFuture<S: Service<Req>, Req, C = ByClassify, R = ByFrom, H = NoHook, F = NoFallback> {
        #[pin]
        attempts: Attempts<Attempt<S, Req>, KeepResult<S::Response, S::Error>, LightCall>,
        service: S,
        // Whether `service` was made ready and has yet to be called.
        reserved: bool,
        // With `copy`, each attempt gets a copy. Without, the only attempt takes it.
        request: Option<Req>,
        copy: Option<Copier<Req>>,
        classify: C,
        reject: R,
        on_retry: H,
        #[pin]
        fallback: F,
    }
}

impl<S, Req, C, R, H, F> Future for ResponseFuture<S, Req, C, R, H, F>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error>,
    R: Rejecter<S::Error>,
    H: OnRetry<S::Error>,
    F: Fallback<S::Response, S::Error>,
{
    type Output = Result<S::Response, S::Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (mut this, waker) = (self.project(), cx.waker());
        if let Some(poll) = this.fallback.as_mut().poll(cx) {
            return poll;
        }
        let start = || {
            let request = match this.copy {
                Some(copy) => this.request.as_ref().map(copy),
                None => this.request.take(),
            };
            *this.reserved = false;
            Attempt::start(this.service, request.expect("the engine never repeats a `Repeat::Never` call"), waker)
        };
        let poll = this.attempts.poll(
            cx,
            start,
            |result| this.classify.classify(result),
            |rejection| this.reject.reject(rejection),
            Reporter { describe: C::describe, on_retry: this.on_retry },
        );
        // A call in a queue must not sit on capacity that the calls ahead of it may be waiting for.
        if std::mem::take(this.reserved) {
            attempt::take(this.service);
        }
        this.fallback.finish(ready!(poll), cx)
    }
}

impl<S: Clone, Req, C: Clone, R: Clone, H: Clone, F: Clone> Clone for PolicyService<S, Req, C, R, H, F> {
    fn clone(&self) -> Self {
        let Self { inner, rules, classify, reject, on_retry, fallback } = self;
        Self {
            inner: inner.clone(),
            rules: rules.clone(),
            classify: classify.clone(),
            reject: reject.clone(),
            on_retry: on_retry.clone(),
            fallback: fallback.clone(),
        }
    }
}

impl<S: fmt::Debug, Req, C, R, H, F> fmt::Debug for PolicyService<S, Req, C, R, H, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.rules.policy.name();
        f.debug_struct("PolicyService").field("policy", &policy).field("inner", &self.inner).finish_non_exhaustive()
    }
}
