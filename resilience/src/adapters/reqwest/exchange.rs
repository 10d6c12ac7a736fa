//! One request under its policy: its attempts, the verdict on each, and what the caller gets.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Extensions, HeaderName, StatusCode};
use reqwest::{Body, Request, Response, Url};
use reqwest_middleware::{Error, Next};

use super::errors::cut_to_origin;
use super::failure::Failure;
use super::middleware::PolicyMiddleware;
use super::requests::{RequestCopy, origin};
use super::route::Route;
use super::{connections, hints, responses};
use crate::adapters::http::{
    Briefed, GuardedBody, Idempotent, Upload, adopt_deadline, fall_back, http_kind, read_extensions, send_deadline,
};
use crate::base::classify::{Classify, Verdict};
use crate::base::rejection::Rejection;
use crate::engine::{Attempts, Call, KeepNothing, KeepResult, Plan, Reporter, StreamGuard};

pub(super) type Sent = Result<Response, Error>;

/// What all the attempts of one request have in common.
pub(super) struct Exchange<'a> {
    middleware: &'a PolicyMiddleware,
    route: Option<&'a Route>,
    spare: Option<RequestCopy>,
    upload: Upload,
    /// The request's URL, for a fallback's response, or to tell its own failure to connect where there is no spare.
    url: Option<Box<Url>>,
    deadline_header: Option<HeaderName>,
    /// Whether the spare has been used. It is atomic only so that the future is `Send`, and is not shared.
    has_repeated: AtomicBool,
}

impl<'a> Exchange<'a> {
    /// Sets the call up for this request, and copies the request if it may be sent again.
    #[inline(always)]
    pub fn new(
        middleware: &'a PolicyMiddleware,
        call: &mut Call,
        request: &mut Request,
        extensions: &Extensions,
    ) -> Self {
        if !call.plan().states.is_empty() && !read_extensions(call, extensions) && middleware.per_origin {
            call.set_key(&origin(request.url()));
        }
        if middleware.holds_body {
            call.set_streaming();
        }
        // A proxy passes on its client's header, and that client's haste must not count against the server.
        adopt_deadline(call, request.headers());
        let is_safe = call.plan().http.is_safe_to_repeat(request.method(), request.headers())
            || extensions.get::<Idempotent>().is_some();
        if !is_safe {
            call.terms().set_unsafe();
        }
        let (plan, mut upload) = (call.plan(), Upload::default());
        let may_repeat = plan.repeats() && (is_safe || !middleware.may_redirect);
        let spare = RequestCopy::of(request, may_repeat.then_some(plan.http.replay_limit), &mut upload);
        let deadline_header = plan.http.deadline_header.as_deref().and_then(|name| name.parse().ok());
        call.set_replayable(spare.is_some());
        let needs_url = middleware.fallback.is_some() || (spare.is_none() && !middleware.may_redirect);
        let url = needs_url.then(|| Box::new(request.url().clone()));
        let route = middleware.routes.iter().find(|route| route.is_for(request.url()));
        Self { middleware, route, spare, upload, url, deadline_header, has_repeated: AtomicBool::new(false) }
    }

    /// Makes one attempt after another. Not an `async fn`, whose future would hold its arguments twice.
    #[inline(always)]
    pub fn retry(
        self,
        mut call: Call,
        first: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> impl Future<Output = Sent> {
        let (mut first, mut kept) = (Some(first), KeepResult::default());
        async move {
            loop {
                let outcome = {
                    let send = pin!(async {
                        kept.clear();
                        self.send(self.next_request(&mut first), extensions, next.clone()).await
                    });
                    Briefed::new(call.attempt(send), |attempt| self.brief(attempt.call())).await
                };
                let judge = |sent| call.in_hook(|| self.judge(call.plan(), sent));
                let verdict = outcome.as_ref().map_or(Verdict::transient(), judge);
                match outcome {
                    Ok(Ok(ref response)) if self.silence_limit(call.plan(), response).is_some() => call.watch_rest(),
                    // The usual response is large and needs nothing more, so it does not pass through the engine.
                    Ok(Ok(response)) if verdict.is_success() && !self.middleware.changes_responses() => {
                        call.settle_last::<(), ()>(Ok(Ok(())), |_| verdict, drop, |_| None);
                        return Ok(response);
                    }
                    _ => {}
                }
                call.set_replayable(self.spare.as_ref().is_some_and(RequestCopy::reserve));
                let outcome = outcome.map(|sent| Failure::split(sent, verdict));
                let on_retry = &mut |failure: &_, retrying| self.middleware.report(failure, retrying);
                let reporter = Reporter { describe: Failure::describe, on_retry };
                if let Some(ended) = call.settle(outcome, |_| verdict, Failure::Rejected, &mut kept, reporter) {
                    return self.finish(&mut call, ended.result);
                }
            }
        }
    }

    /// Attempts that overlap cannot share the extensions, so each has a copy.
    pub async fn hedge(self, mut call: Call, first: Request, extensions: &Extensions, next: Next<'_>) -> Sent {
        let (exchange, mut first, plan) = (&self, Some(first), call.share_plan());
        if longest_silence(&plan).is_some() {
            call.watch_rest();
        }
        let mut send = || {
            let (next, request, plan) = (next.clone(), self.next_request(&mut first), &plan);
            async move {
                let sent = exchange.send(request, &mut extensions.clone(), next).await;
                let verdict = exchange.judge(plan, &sent);
                Failure::split(sent, verdict).map(|response| (response, verdict))
            }
        };
        let attempts = pin!(Attempts::<_, KeepNothing>::new(call, None));
        let mut attempts = Briefed::new(attempts, |attempts| self.brief(attempts.as_mut().call()));
        let ended = poll_fn(|cx| {
            let attempts = attempts.driver();
            attempts.as_mut().call().set_replayable(self.spare.as_ref().is_some_and(|spare| spare.can_overlap(cx)));
            let classify =
                |result: &Result<_, _>| result.as_ref().map_or_else(Failure::classify, |(_, verdict)| *verdict);
            let on_retry = &mut |failure: &_, retrying| self.middleware.report(failure, retrying);
            let reporter = Reporter { describe: Failure::describe, on_retry };
            attempts.as_mut().poll(cx, &mut send, classify, Failure::Rejected, reporter)
        });
        let result = ended.await.result.map(|(response, _)| response);
        self.finish(attempts.driver().as_mut().call(), result)
    }

    /// Tells the call how the request's body is coming along.
    #[inline]
    fn brief(&self, call: &mut Call) {
        call.set_caller_is_slow(self.upload.is_late());
        if self.spare.as_ref().is_some_and(RequestCopy::is_too_long) {
            call.set_replayable(false);
        }
    }

    /// The caller's own request the first time, and then a copy.
    #[inline(always)]
    fn next_request(&self, first: &mut Option<Request>) -> Request {
        first.take().unwrap_or_else(|| {
            self.has_repeated.store(true, Ordering::Relaxed);
            self.spare.as_ref().expect("the engine never repeats a call that is not replayable").request()
        })
    }

    /// The body of one attempt.
    #[inline(always)]
    fn send<'s>(
        &self,
        mut request: Request,
        extensions: &'s mut Extensions,
        next: Next<'s>,
    ) -> impl Future<Output = Sent> {
        if let Some(name) = &self.deadline_header {
            send_deadline(name, request.headers_mut());
        }
        let directed = self.route.map_or(Ok(()), |route| route.direct(request.url_mut()));
        let sent = match directed {
            Ok(()) => next.run(request, extensions),
            Err(rejection) => Box::pin(std::future::ready(Err(Error::middleware(rejection)))),
        };
        let middleware = self.middleware;
        async move {
            let reading = {
                let response = sent.await?;
                connections::note_answer(&response);
                let Some(limit) = middleware.buffer_limit_for(&response) else { return Ok(response) };
                Box::pin(responses::buffer(response, limit))
            };
            Ok(reading.await?)
        }
    }

    #[inline(always)]
    fn judge(&self, plan: &Plan, sent: &Sent) -> Verdict {
        let chosen = self.middleware.classify.as_ref().and_then(|classify| classify(sent));
        match sent {
            Ok(response) => self.upload.judge_response(match chosen {
                Some(verdict) => verdict.or_kind(|| http_kind(response.status())),
                None => self.judge_response(plan, response),
            }),
            Err(error) if error.is_timeout() && self.upload.is_late() => Verdict::uncounted(),
            Err(error) => self.upload.judge_break(chosen.unwrap_or_else(|| self.judge_error(error))),
        }
    }

    #[inline(always)]
    fn judge_response(&self, plan: &Plan, response: &Response) -> Verdict {
        let verdict = hints::judge(&plan.http, response.status(), response.headers());
        if verdict.is_success() {
            // Only a rate limit has a use for a success's hint.
            let wait = plan.states.rate_limit.as_ref().and_then(|_| hints::spent_quota(response.headers()));
            return wait.map_or(verdict, |wait| verdict.retry_after(wait));
        }
        // The server is still at work on another attempt with the same key.
        let is_duplicate = response.status() == StatusCode::CONFLICT
            && self.has_repeated.load(Ordering::Relaxed)
            && self.spare.as_ref().and_then(RequestCopy::headers).is_some_and(|headers| plan.http.has_key(headers));
        if is_duplicate { hints::judge_conflict(response.headers()) } else { verdict }
    }

    fn judge_error(&self, error: &Error) -> Verdict {
        // An inner middleware may send the request, and then fail to make a connection of its own.
        let url = self.spare.as_ref().map(|spare| &spare.url).or(self.url.as_deref());
        let is_ours = url
            .zip(error.url())
            .is_some_and(|(url, sent)| self.route.map_or(url == sent, |route| route.leads(url, sent)));
        let verdict = error.classify();
        if error.is_connect() && is_ours && !self.middleware.may_redirect { verdict.not_sent() } else { verdict }
    }

    /// How long the rest of this response may be silent. By default one of unknown length may be a quiet event stream.
    #[inline(always)]
    fn silence_limit(&self, plan: &Plan, response: &Response) -> Option<Duration> {
        longest_silence(plan).filter(|_| match response.content_length() {
            Some(length) => length > 0 && self.middleware.buffer_limit_for(response).is_none(),
            None => self.middleware.holds_body || plan.stream.idle.is_some(),
        })
    }

    /// What the caller gets.
    fn finish(&self, call: &mut Call, result: Result<Response, Failure>) -> Sent {
        let result = result.or_else(Failure::into_result);
        if let Some((fallback, url)) = self.middleware.fallback.as_ref().zip(self.url.as_deref()) {
            let kind = |error| Rejection::find(error).map(|rejection| rejection.kind());
            let outcome = result.as_ref().map(Response::status).map_err(|error| kind(error));
            if let Some(response) = fall_back(call, outcome, || fallback()) {
                return Ok(self.rebuild(url.clone(), response));
            }
        }
        let response = result?;
        let guard = match self.silence_limit(call.plan(), &response) {
            Some(limit) => Some(StreamGuard::with_idle(call, limit)),
            None if self.middleware.holds_body => StreamGuard::take(call),
            None => None,
        };
        if guard.is_none() && !self.middleware.hides_url {
            return Ok(response);
        }
        let url = response.url().clone();
        let guarded = |body| match guard {
            Some(guard) => Body::wrap(GuardedBody::new(body, guard, self.upload.clone())),
            None => body,
        };
        Ok(self.rebuild(url, http::Response::<Body>::from(response).map(guarded)))
    }

    fn rebuild(&self, mut url: Url, response: http::Response<Body>) -> Response {
        if self.middleware.hides_url {
            cut_to_origin(&mut url);
        }
        responses::with_url(url, response)
    }
}

#[inline(always)]
fn longest_silence(plan: &Plan) -> Option<Duration> {
    plan.stream.idle.or(plan.policy.timeout).or(plan.policy.deadline)
}
