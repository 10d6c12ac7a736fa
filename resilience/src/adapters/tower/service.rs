//! The service and its future, which box nothing and clone the inner service once for each call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::attempt::{self, Attempt};
use super::layer::{Copier, Rules};
use crate::api::policy::{ByClassify, ByFrom, Classifier, Rejecter};
use crate::engine::{Attempts, KeepResult, NoHook, OnRetry, Reporter};

/// The service of a [`PolicyLayer`](super::PolicyLayer).
pub struct PolicyService<S, Req, C = ByClassify, R = ByFrom, H = NoHook> {
    pub(super) inner: S,
    pub(super) rules: Arc<Rules<Req>>,
    pub(super) classify: C,
    pub(super) reject: R,
    pub(super) on_retry: H,
}

impl<S, Req, C, R, H> Service<Req> for PolicyService<S, Req, C, R, H>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error> + Clone,
    R: Rejecter<S::Error> + Clone,
    H: OnRetry<S::Error> + Clone,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S, Req, C, R, H>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.rules.backpressure { self.inner.poll_ready(cx) } else { Poll::Ready(Ok(())) }
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let mut call = self.rules.policy.plans.call();
        let copy = self.rules.prepare(&mut call, &request);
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
        }
    }
}

pin_project! {
    /// The future of a [`PolicyService`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ResponseFuture<S: Service<Req>, Req, C = ByClassify, R = ByFrom, H = NoHook> {
        #[pin]
        attempts: Attempts<Attempt<S, Req>, KeepResult<S::Response, S::Error>>,
        service: S,
        // Whether `service` was made ready and has yet to be called.
        reserved: bool,
        // With `copy`, each attempt gets a copy. Without, the only attempt takes it.
        request: Option<Req>,
        copy: Option<Copier<Req>>,
        classify: C,
        reject: R,
        on_retry: H,
    }
}

impl<S, Req, C, R, H> Future for ResponseFuture<S, Req, C, R, H>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error>,
    R: Rejecter<S::Error>,
    H: OnRetry<S::Error>,
{
    type Output = Result<S::Response, S::Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, waker) = (self.project(), cx.waker());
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
        poll.map(|ended| ended.result)
    }
}

impl<S: Clone, Req, C: Clone, R: Clone, H: Clone> Clone for PolicyService<S, Req, C, R, H> {
    fn clone(&self) -> Self {
        let Self { inner, rules, classify, reject, on_retry } = self;
        Self {
            inner: inner.clone(),
            rules: rules.clone(),
            classify: classify.clone(),
            reject: reject.clone(),
            on_retry: on_retry.clone(),
        }
    }
}

impl<S: fmt::Debug, Req, C, R, H> fmt::Debug for PolicyService<S, Req, C, R, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.rules.policy.name();
        f.debug_struct("PolicyService").field("policy", &policy).field("inner", &self.inner).finish_non_exhaustive()
    }
}
