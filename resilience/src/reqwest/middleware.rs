//! Runs each request of a client under a policy.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use http::Extensions;
use reqwest::{Body, Request, Response, ResponseBuilderExt, Url, redirect};
use reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next, Result};

use super::errors::keep_only_origin;
use super::requests::{Payload, origin};
use crate::classify::{Classify, Verdict};
use crate::engine::{Attempts, Call, Held, Repeat};
use crate::http::{HeldBody, Upload, falls_back, read_extensions};
use crate::options::HttpSettings;
use crate::policy::Policy;
use crate::rejection::Rejection;

/// A [reqwest-middleware](https://docs.rs/reqwest-middleware) middleware that runs each request under a policy.
///
/// - A request is retried or hedged only if the policy's [`Http`](crate::Http) options say that it is safe to send
///   twice, and its body has a known length within `replay_limit`.
/// - The last response is returned as it came, whatever its status. A [`Rejection`] is an
///   [`Error::Middleware`], in which [`Rejection::find`] finds it. An error's URL is cut down to its origin.
/// - Each origin is a key: it has its own circuit, and its own bulkhead and rate limit where these are unnamed. The
///   request extensions [`Key`](crate::http::Key) and [`Cost`](crate::http::Cost) set another key, and the tokens.
///
/// Middleware that is added after this one runs for each attempt.
#[derive(Clone)]
#[must_use = "a middleware does nothing until it is added to a client"]
pub struct PolicyMiddleware {
    policy: Policy,
    per_origin: bool,
    holds_body: bool,
    may_redirect: bool,
    fallback: Option<Arc<dyn Fn() -> http::Response<Body> + Send + Sync>>,
}

impl PolicyMiddleware {
    /// The middleware for this policy. It follows every change to the policy.
    pub fn new(policy: Policy) -> Self {
        Self { policy, per_origin: true, holds_body: false, may_redirect: true, fallback: None }
    }

    /// With `false`, all origins use the policy's own states, and so share them with functions and layers.
    pub fn per_origin(self, per_origin: bool) -> Self {
        Self { per_origin, ..self }
    }

    /// Keeps the slot and the verdict of a good response until its body ends, fails or is dropped. The policy's
    /// `deadline` and `stream.idle` then cover the body. Otherwise a call ends at the response's head.
    pub fn hold_body(self) -> Self {
        Self { holds_body: true, ..self }
    }

    /// Answers in place of an open circuit or a final 5xx. Other rejections, timeouts and transport errors propagate.
    ///
    /// ```
    /// # use resilience::{Policy, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("recommendations").circuit("recommendations").build()?;
    /// let middleware = PolicyMiddleware::new(policy).fallback(|| http::Response::new("[]"));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn fallback<B: Into<Body>>(self, fallback: impl Fn() -> http::Response<B> + Send + Sync + 'static) -> Self {
        Self { fallback: Some(Arc::new(move || fallback().map(Into::into))), ..self }
    }

    /// Builds a client with this middleware that follows no redirects. Only then does a failure to connect prove that
    /// nothing was sent, so this client retries it for every method.
    ///
    /// ```
    /// # use resilience::{Policy, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("payments").retry(Retry::new()).build()?;
    /// let client = PolicyMiddleware::new(policy).client_without_redirects(reqwest::Client::builder())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If reqwest cannot build the client.
    pub fn client_without_redirects(self, client: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        let client = client.redirect(redirect::Policy::none()).build()?;
        Ok(reqwest_middleware::ClientBuilder::new(client).with(Self { may_redirect: false, ..self }).build())
    }

    /// Sets the call up for this request.
    #[inline]
    fn prepare(&self, call: &mut Call, request: &mut Request, extensions: &Extensions) -> (Payload, Upload) {
        if !read_extensions(call, extensions) && self.per_origin {
            call.set_key(&origin(request.url()));
        }
        if self.holds_body {
            call.set_hold(true);
        }
        let plan = call.plan();
        let repeat = match () {
            () if plan.retry.is_none() && plan.hedge.is_none() => Repeat::Never,
            () if plan.http.is_safe_to_repeat(request.method(), request.headers()) => Repeat::Always,
            () if self.may_redirect => Repeat::Never,
            () => Repeat::IfNotSent,
        };
        let (payload, upload) = Payload::take(request, (repeat != Repeat::Never).then_some(plan.http.replay_limit));
        call.set_repeat(if matches!(payload, Payload::Once) { Repeat::Never } else { repeat });
        (payload, upload)
    }

    /// `url` is the request's, if it may be repeated.
    #[inline]
    fn judge(&self, rules: &HttpSettings, upload: &Upload, url: Option<&Url>, result: &Result<Response>) -> Verdict {
        // An inner middleware may send the request, and then fail to make a connection of its own.
        let never_sent = |error: &Error| !self.may_redirect && error.is_connect() && error.url() == url;
        match result {
            Ok(response) => upload.judge_response(rules.judge(response.status(), response.headers())),
            Err(error) if never_sent(error) => Verdict::transient().not_sent(),
            Err(error) if error.is_timeout() && upload.is_late() => Verdict::permanent(),
            Err(error) => upload.judge_break(error.classify()),
        }
    }

    /// What the caller gets. `url` is the request's, if there is a fallback.
    fn finish(
        &self,
        call: &mut Call,
        result: Result<Response>,
        upload: Upload,
        url: Option<Box<Url>>,
    ) -> Result<Response> {
        let covered = || match &result {
            Ok(response) => falls_back(Ok(response.status())),
            Err(error) => Rejection::find(error).is_some_and(|rejection| falls_back(Err(&rejection))),
        };
        if let Some((fallback, url)) = self.fallback.as_ref().zip(url).filter(|_| covered()) {
            call.note_fallback();
            return Ok(response_from(*url, fallback()));
        }
        match (result, Held::take(call)) {
            (Ok(response), None) => Ok(response),
            (Ok(response), Some(held)) => {
                let url = response.url().clone();
                let hold = |body| Body::wrap(HeldBody::new(body, held, upload));
                Ok(response_from(url, http::Response::<Body>::from(response).map(hold)))
            }
            (Err(mut error), _) => {
                keep_only_origin(&mut error);
                Err(error)
            }
        }
    }

    /// Attempts that overlap cannot share the extensions, so each has a copy.
    async fn hedge(&self, mut request: Request, extensions: &Extensions, next: Next<'_>) -> Result<Response> {
        let mut call = self.policy.lanes.call();
        let (payload, upload) = self.prepare(&mut call, &mut request, extensions);
        let (url, rules) = (self.fallback_url(&request), call.plan().http.clone());
        let target = request.url().clone();
        let mut request = Some(request);
        let mut send = || {
            let (next, request, mut extensions) = (next.clone(), payload.request(&mut request), extensions.clone());
            async move { next.run(request, &mut extensions).await }
        };
        let mut attempts = pin!(Attempts::new(call, None));
        let ended = poll_fn(|cx| {
            attempts.as_mut().call().set_excused(upload.is_late());
            let judge = |result: &_| self.judge(&rules, &upload, Some(&target), result);
            attempts.as_mut().poll(cx, &mut send, judge, Error::middleware)
        });
        let result = ended.await.result;
        self.finish(attempts.call(), result, upload, url)
    }

    #[inline]
    fn fallback_url(&self, request: &Request) -> Option<Box<Url>> {
        self.fallback.as_ref().map(|_| Box::new(request.url().clone()))
    }
}

#[async_trait::async_trait]
impl Middleware for PolicyMiddleware {
    async fn handle(&self, mut request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        let mut call = self.policy.lanes.call();
        if call.plan().hedge.is_some() {
            drop(call);
            return Box::pin(self.hedge(request, extensions, next)).await;
        }
        let (payload, upload) = self.prepare(&mut call, &mut request, extensions);
        let url = self.fallback_url(&request);
        let mut request = Some(request);
        loop {
            let send = async { next.clone().run(payload.request(&mut request), extensions).await };
            let outcome = call.attempt(pin!(send)).await;
            let target = request.as_ref().map(Request::url);
            let judged = outcome.as_ref().map(|result| self.judge(&call.plan().http, &upload, target, result));
            let verdict = judged.unwrap_or(Verdict::transient());
            call.set_excused(outcome.is_err() && upload.is_late());
            if let Some(ended) = call.settle(outcome, |_| verdict, Error::middleware) {
                return self.finish(&mut call, ended.result, upload, url);
            }
        }
    }
}

/// reqwest learns a response's URL only from an extension of its own.
fn response_from(url: Url, mut response: http::Response<Body>) -> Response {
    let with_url = http::Response::builder().url(url).body(()).unwrap_or_default();
    response.extensions_mut().extend(with_url.into_parts().0.extensions);
    response.into()
}

impl fmt::Debug for PolicyMiddleware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyMiddleware").field("policy", &self.policy).finish_non_exhaustive()
    }
}
