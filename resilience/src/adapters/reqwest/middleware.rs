//! Runs each request of a client under a policy.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;

use http::Extensions;
use reqwest::{Body, Request, Response, ResponseBuilderExt, Url, redirect};
use reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next};

use super::failure::Failure;
use super::requests::{RequestCopy, next_request, origin};
use crate::adapters::http::{GuardedBody, Idempotent, Upload, fall_back, read_extensions};
use crate::api::policy::Policy;
use crate::base::classify::{Classify, Verdict};
use crate::base::rejection::Rejection;
use crate::engine::{Attempts, Call, KeepNothing, KeepResult, Repeat, Reporter, Retrying, StreamGuard};
use crate::options::HttpSettings;

type Hook = dyn Fn(&Error, Retrying) + Send + Sync;

/// A [reqwest-middleware](https://docs.rs/reqwest-middleware) middleware that runs each request under a policy.
///
/// - A request is retried or hedged only if the policy's [`Http`](crate::Http) options say that it is safe to send
///   twice or it is marked [`Idempotent`], and its body has a known length within `replay_limit`.
/// - Once a request that is not safe may have been sent, the calls around it are not retried or hedged either.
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
    on_retry: Option<Arc<Hook>>,
}

impl PolicyMiddleware {
    /// The middleware for this policy. It follows every change to the policy.
    pub fn new(policy: Policy) -> Self {
        Self { policy, per_origin: true, holds_body: false, may_redirect: true, fallback: None, on_retry: None }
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

    /// Is told of each failure that another attempt is to follow: an error, a timeout, or a response, which comes as an
    /// error with its [`status`](Error::status).
    ///
    /// ```
    /// # use resilience::{Policy, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("prices").retry(Retry::new()).build()?;
    /// let middleware = PolicyMiddleware::new(policy).on_retry(|error, retry| eprintln!("{}: {error}", retry.attempt));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn on_retry(self, on_retry: impl Fn(&Error, Retrying) + Send + Sync + 'static) -> Self {
        Self { on_retry: Some(Arc::new(on_retry)), ..self }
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

    /// Sets the call up for this request, and returns the limit on its body if it may be sent again.
    #[inline(always)]
    fn prepare(&self, call: &mut Call, request: &Request, extensions: &Extensions) -> Option<u32> {
        if !call.plan().states.is_empty() && !read_extensions(call, extensions) && self.per_origin {
            call.set_key(&origin(request.url()));
        }
        if self.holds_body {
            call.set_streaming();
        }
        let plan = call.plan();
        let limit = plan.repeats().then_some(plan.http.replay_limit);
        if plan.http.is_safe_to_repeat(request.method(), request.headers()) || extensions.get::<Idempotent>().is_some()
        {
            return limit;
        }
        call.set_unsafe();
        limit.filter(|_| !self.may_redirect)
    }

    fn report(&self, failure: &Failure, retrying: Retrying) {
        if let Some(on_retry) = &self.on_retry {
            failure.show(|error| on_retry(error, retrying));
        }
    }
}

/// What all the attempts of one request have in common.
struct Exchange<'a> {
    middleware: &'a PolicyMiddleware,
    spare: Option<RequestCopy>,
    upload: Upload,
    /// The request's URL, for a fallback's response, or to tell its own failure to connect where there is no spare.
    url: Option<Box<Url>>,
}

impl Exchange<'_> {
    #[inline(always)]
    fn judge(&self, rules: &HttpSettings, result: &Result<Response, Error>) -> Verdict {
        match result {
            Ok(response) => self.judge_response(rules, response),
            Err(error) => self.judge_error(error),
        }
    }

    #[inline(always)]
    fn judge_response(&self, rules: &HttpSettings, response: &Response) -> Verdict {
        self.upload.judge_response(rules.judge(response.status(), response.headers()))
    }

    fn judge_error(&self, error: &Error) -> Verdict {
        // An inner middleware may send the request, and then fail to make a connection of its own.
        let url = self.spare.as_ref().map(|spare| &spare.url).or(self.url.as_deref());
        let is_ours = url.is_some() && error.url() == url;
        if error.is_connect() && is_ours && !self.middleware.may_redirect {
            Verdict::transient().not_sent().of_kind(error.classify().failure_kind())
        } else if error.is_timeout() && self.upload.is_late() {
            Verdict::uncounted()
        } else {
            self.upload.judge_break(error.classify())
        }
    }

    /// What the caller gets.
    fn finish(&self, call: &mut Call, result: Result<Response, Failure>) -> Result<Response, Error> {
        let result = result.or_else(Failure::into_result);
        if let Some((fallback, url)) = self.middleware.fallback.as_ref().zip(self.url.as_deref()) {
            let kind = |error| Rejection::find(error).map(|rejection| rejection.kind());
            let outcome = result.as_ref().map(Response::status).map_err(|error| kind(error));
            if let Some(response) = fall_back(call, outcome, || fallback()) {
                return Ok(response_from(url.clone(), response));
            }
        }
        match (result, StreamGuard::take(call)) {
            (Ok(response), Some(guard)) => {
                let url = response.url().clone();
                let hold = |body| Body::wrap(GuardedBody::new(body, guard, self.upload.clone()));
                Ok(response_from(url, http::Response::<Body>::from(response).map(hold)))
            }
            (result, _) => result,
        }
    }

    /// Attempts that overlap cannot share the extensions, so each has a copy.
    async fn hedge(
        self,
        call: Call,
        first: Request,
        extensions: &Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let (mut first, rules) = (Some(first), call.plan().http.clone());
        let (exchange, rules) = (&self, &rules);
        let mut send = || {
            let (next, request) = (next.clone(), next_request(&mut first, &self.spare));
            async move {
                let result = next.run(request, &mut extensions.clone()).await;
                let verdict = exchange.judge(rules, &result);
                Failure::split(result, verdict)
            }
        };
        let mut attempts = pin!(Attempts::<_, KeepNothing>::new(call, None));
        let ended = poll_fn(|cx| {
            attempts.as_mut().call().set_caller_is_slow(self.upload.is_late());
            let on_retry = &mut |failure: &_, retrying| self.middleware.report(failure, retrying);
            attempts.as_mut().poll(
                cx,
                &mut send,
                |result| {
                    result.as_ref().map_or_else(Failure::classify, |response| self.judge_response(rules, response))
                },
                Failure::Rejected,
                Reporter { describe: Failure::describe, on_retry },
            )
        });
        let result = ended.await.result;
        self.finish(attempts.call(), result)
    }
}

// Without `async_trait`, whose future would hold the request three times over, and be too large to allocate quickly.
impl Middleware for PolicyMiddleware {
    fn handle<'m, 'e, 'n, 'f>(
        &'m self,
        mut request: Request,
        extensions: &'e mut Extensions,
        next: Next<'n>,
    ) -> Pin<Box<dyn Future<Output = Result<Response, Error>> + Send + 'f>>
    where
        'm: 'f,
        'e: 'f,
        'n: 'f,
    {
        let (mut call, mut upload) = (self.policy.plans.call(), Upload::default());
        let limit = self.prepare(&mut call, &request, extensions);
        let spare = RequestCopy::of(&mut request, limit, &mut upload);
        let needs_url = self.fallback.is_some() || (spare.is_none() && !self.may_redirect);
        let url = needs_url.then(|| Box::new(request.url().clone()));
        let exchange = Exchange { middleware: self, spare, upload, url };
        if exchange.spare.is_none() {
            call.limit_repeats(Repeat::Never);
        }
        if call.plan().hedge.is_some() {
            return Box::pin(exchange.hedge(call, request, extensions, next));
        }
        let (mut first, mut kept) = (Some(request), KeepResult::default());
        Box::pin(async move {
            loop {
                let send = async {
                    kept.clear();
                    next.clone().run(next_request(&mut first, &exchange.spare), extensions).await
                };
                let outcome = call.attempt(pin!(send)).await;
                let judged = outcome.as_ref().map(|result| exchange.judge(&call.plan().http, result));
                let verdict = judged.unwrap_or(Verdict::transient());
                // The usual response is large and needs nothing more, so it does not pass through the engine.
                if verdict.is_success()
                    && !self.holds_body
                    && let Ok(result) = outcome
                {
                    call.settle_last::<(), ()>(Ok(Ok(())), |_| verdict, drop, |_| None);
                    return result;
                }
                call.set_caller_is_slow(outcome.is_err() && exchange.upload.is_late());
                let outcome = outcome.map(|result| Failure::split(result, verdict));
                let on_retry = &mut |failure: &_, retrying| self.report(failure, retrying);
                let reporter = Reporter { describe: Failure::describe, on_retry };
                if let Some(ended) = call.settle(outcome, |_| verdict, Failure::Rejected, &mut kept, reporter) {
                    return exchange.finish(&mut call, ended.result);
                }
            }
        })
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
