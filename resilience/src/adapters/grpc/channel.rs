//! A policy around a client's channel.

use std::cell::RefCell;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Request, Response};
use pin_project_lite::pin_project;
use tonic::Status;
use tonic::body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::loan::Lender;
use super::response::ResponseBody;
use super::{BoxError, status, timeout};
use crate::adapters::http::{Idempotent, Upload};
use crate::adapters::tower::Attempt;
use crate::api::policy::Policy;
use crate::base::classify::{Classify, Verdict};
use crate::engine::{Attempts, KeepError, Repeat, Reporter, Retrying, StreamGuard, remaining};
use crate::runtime::clock::{self, Time};

type Hook = dyn Fn(&Status, Retrying) + Send + Sync;

/// Runs every call of a client under a policy: `OrdersClient::new(ChannelLayer::new(policy).layer(channel))`.
///
/// - A call is judged by its final status, and holds its slot until then.
/// - It is retried only after a failure to connect. One that may have reached the server is never repeated, and
///   neither are the calls around it, unless its request has the extension [`Idempotent`].
/// - `timeout` and `deadline` cover the whole response, and go to the server as `grpc-timeout`. For a stream that may go
///   on for ever, set `stream.first_item`, which limits the wait for the response's head, and `stream.idle`.
#[derive(Clone)]
pub struct ChannelLayer {
    policy: Policy,
    /// It is no type parameter, so that a client's type can still be written down.
    on_retry: Option<Arc<Hook>>,
}

impl ChannelLayer {
    /// A layer whose channels all share the state of `policy`.
    pub fn new(policy: Policy) -> Self {
        Self { policy, on_retry: None }
    }

    /// Is told of each failure that another attempt is to follow.
    #[must_use]
    pub fn on_retry(self, on_retry: impl Fn(&Status, Retrying) + Send + Sync + 'static) -> Self {
        Self { on_retry: Some(Arc::new(on_retry)), ..self }
    }
}

impl fmt::Debug for ChannelLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelLayer").field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for ChannelLayer {
    type Service = PolicyChannel<S>;

    fn layer(&self, inner: S) -> PolicyChannel<S> {
        PolicyChannel { inner, layer: self.clone() }
    }
}

/// The channel of a [`ChannelLayer`].
#[derive(Clone, Debug)]
pub struct PolicyChannel<S> {
    inner: S,
    layer: ChannelLayer,
}

impl<S, B> Service<Request<Body>> for PolicyChannel<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Response = Response<ResponseBody<B>>;
    type Error = Status;
    type Future = ChannelFuture<S>;

    /// Each attempt waits for the inner channel, within its timeout.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> ChannelFuture<S> {
        let mut call = self.layer.policy.plans.call();
        let plan = call.plan();
        let (left, deadline) = (timeout::read(request.headers()), clock::after(plan.policy.deadline));
        let timeout = plan.policy.timeout;
        let is_safe = request.extensions().get::<Idempotent>().is_some();
        let (lender, upload) = Lender::new(request, plan.repeats());
        if !is_safe {
            call.set_unsafe();
        }
        // Even a safe request cannot be sent again from here, since nothing is buffered.
        call.limit_repeats(Repeat::IfNotSent);
        call.set_streaming();
        left.into_iter().for_each(|left| call.set_deadline(left));
        call.end_by(deadline);
        let limits = Limits { callers: clock::after(left), deadline, timeout, attempt_ends: deadline };
        ChannelFuture {
            attempts: Attempts::new(call, None),
            channel: self.inner.clone(),
            lender: RefCell::new(lender),
            upload,
            limits,
            on_retry: self.layer.on_retry.clone(),
        }
    }
}

/// The limits on the whole response. In an attempt, `remaining` may be `first_item`, which only limits the head.
struct Limits {
    callers: Option<Time>,
    deadline: Option<Time>,
    timeout: Option<Duration>,
    attempt_ends: Option<Time>,
}

impl Limits {
    /// Starts an attempt's time, and tells the server of it or of the enclosing call's, whichever is less.
    fn announce(&mut self, request: &mut Request<Body>, enclosing: Option<Duration>) {
        self.attempt_ends = clock::earliest(self.deadline, clock::after(self.timeout));
        let left = clock::earliest(self.attempt_ends, self.callers).map(|ends| ends.since(clock::now()));
        if let Some(left) = left.into_iter().chain(enclosing).min() {
            timeout::write(request.headers_mut(), left);
        }
    }
}

pin_project! {
    /// The future of a [`PolicyChannel`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ChannelFuture<S: Service<Request<Body>>> {
        #[pin]
        attempts: Attempts<Exchange<S>, KeepError<Status>>,
        channel: S,
        lender: RefCell<Lender>,
        upload: Upload,
        limits: Limits,
        on_retry: Option<Arc<Hook>>,
    }
}

impl<S, B> Future for ChannelFuture<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Output = Result<Response<ResponseBody<B>>, Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (mut this, waker, enclosing) = (self.project(), cx.waker(), remaining());
        let start = || {
            let mut request = this.lender.borrow_mut().lend().expect("only a reclaimed request counts as not sent");
            this.limits.announce(&mut request, enclosing);
            Exchange { attempt: Some(Attempt::start(this.channel, request, waker)) }
        };
        let classify =
            |head: &Result<Response<B>, Status>| this.upload.judge_response(judge(head, &mut this.lender.borrow_mut()));
        this.attempts.as_mut().call().set_caller_is_slow(this.upload.is_late());
        let on_retry = &mut |status: &_, retrying| this.on_retry.iter().for_each(|hook| hook(status, retrying));
        let reporter = Reporter { describe: Status::describe, on_retry };
        let response = ready!(this.attempts.as_mut().poll(cx, start, classify, Status::from, reporter)).result?;

        let call = this.attempts.call();
        call.end_by(this.limits.attempt_ends);
        // A head with a status is the whole response.
        let guard = StreamGuard::take(call).filter(|_| !response.headers().contains_key(status::HEADER));
        let upload = std::mem::take(this.upload);
        Poll::Ready(Ok(response.map(|body| ResponseBody::new(body, guard, upload))))
    }
}

/// The verdict on a response's head. A success is held until the trailers.
fn judge<B>(head: &Result<Response<B>, Status>, lender: &mut Lender) -> Verdict {
    let mut verdict = match head {
        Ok(response) => match status::in_headers(response.headers()) {
            Some(outcome) => outcome.map_or_else(|status| status.classify(), |()| Verdict::success()),
            None => status::by_http_status(response.status()),
        },
        Err(status) => status.classify(),
    };
    if verdict.is_retryable() {
        verdict.not_sent = head.as_ref().is_err_and(status::is_failure_to_connect) && lender.reclaim();
    }
    verdict
}

pin_project! {
    /// One attempt, as far as the response's head.
    struct Exchange<S: Service<Request<Body>>> {
        #[pin]
        attempt: Option<Attempt<S, Request<Body>>>,
    }
}

impl<S, B> Future for Exchange<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>>,
{
    type Output = Result<Response<B>, Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut slot = self.project().attempt;
        let Some(attempt) = slot.as_mut().as_pin_mut() else { return Poll::Pending };
        let head = ready!(attempt.poll(cx)).map_err(|error| Status::from_error(error.into()));
        let timed_out = match &head {
            Ok(response) => matches!(status::in_headers(response.headers()), Some(Err(s)) if status::is_timeout(&s)),
            Err(status) => status::is_timeout(status),
        };
        // `grpc-timeout` sets timers in the channel and the server that race with ours. Let the call whose time it was
        // end the attempt, so that the caller's error does not depend on who won.
        if timed_out && timeout::is_up() {
            slot.set(None);
            return Poll::Pending;
        }
        Poll::Ready(head)
    }
}
