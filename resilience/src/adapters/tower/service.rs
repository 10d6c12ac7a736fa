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
use crate::engine::{Attempts, KeepResult, NoHook, Reporter};

/// The service of a [`PolicyLayer`](super::PolicyLayer).
pub struct PolicyService<S, Req, C = ByClassify, R = ByFrom> {
    pub(super) inner: S,
    pub(super) rules: Arc<Rules<Req>>,
    pub(super) classify: C,
    pub(super) reject: R,
}

impl<S, Req, C, R> Service<Req> for PolicyService<S, Req, C, R>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error> + Clone,
    R: Rejecter<S::Error> + Clone,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S, Req, C, R>;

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
        }
    }
}

pin_project! {
    /// The future of a [`PolicyService`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ResponseFuture<S: Service<Req>, Req, C = ByClassify, R = ByFrom> {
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
    }
}

impl<S, Req, C, R> Future for ResponseFuture<S, Req, C, R>
where
    S: Service<Req> + Clone,
    C: Classifier<S::Response, S::Error>,
    R: Rejecter<S::Error>,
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
            Reporter { describe: C::describe, on_retry: &mut NoHook },
        );
        // A call in a queue must not sit on capacity that the calls ahead of it may be waiting for.
        if std::mem::take(this.reserved) {
            attempt::take(this.service);
        }
        poll.map(|ended| ended.result)
    }
}

impl<S: Clone, Req, C: Clone, R: Clone> Clone for PolicyService<S, Req, C, R> {
    fn clone(&self) -> Self {
        let Self { inner, rules, classify, reject } = self;
        Self { inner: inner.clone(), rules: rules.clone(), classify: classify.clone(), reject: reject.clone() }
    }
}

impl<S: fmt::Debug, Req, C, R> fmt::Debug for PolicyService<S, Req, C, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.rules.policy.name();
        f.debug_struct("PolicyService").field("policy", &policy).field("inner", &self.inner).finish_non_exhaustive()
    }
}
