//! One call through a channel, as far as the response's head.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Request, Response};
use pin_project_lite::pin_project;
use tonic::Status;
use tonic::body::Body;
use tower_service::Service;

use super::channel::{FallbackFuture, Hooks};
use super::exchange::{Exchange, Failure, Fate, Head, Terms};
use super::loan::Lender;
use super::response::ResponseBody;
use super::{BoxError, status, timeout};
use crate::adapters::http::Upload;
use crate::base::classify::{Classify, Verdict};
use crate::engine::{Attempts, Call, KeepError, Repeat, Reporter, StreamGuard, attempt, remaining};
use crate::runtime::clock::{self, Time};

pin_project! {
    /// The future of a [`PolicyChannel`](super::PolicyChannel).
    #[must_use = "a call does nothing until it is awaited"]
    pub struct ChannelFuture<S: Service<Request<Body>>, B = Body> {
        #[pin]
        attempts: Attempts<Exchange<S>, KeepError<Failure<B>>>,
        channel: S,
        lender: Lender,
        upload: Upload,
        // The limits on the whole response. In an attempt, `remaining` may be `first_item`, which only limits the head.
        timeout: Option<Duration>,
        deadline: Option<Time>,
        hooks: Hooks,
        fallback: Option<FallbackFuture>,
    }
}

impl<S: Service<Request<Body>>, B> ChannelFuture<S, B> {
    pub(super) fn new(mut call: Call, channel: S, request: Request<Body>, hooks: Hooks) -> Self {
        let (plan, left) = (call.plan(), timeout::read(request.headers()));
        let (timeout, deadline) = (plan.policy.timeout, clock::after(plan.policy.deadline));
        let (lender, upload) = Lender::new(request, plan.http.replay_limit as usize);
        call.set_streaming();
        left.into_iter().for_each(|left| call.set_deadline(left));
        call.end_by(deadline);
        let deadline = clock::earliest(deadline, clock::after(left));
        Self { attempts: Attempts::new(call, None), channel, lender, upload, timeout, deadline, hooks, fallback: None }
    }
}

impl<S, B> Future for ChannelFuture<S, B>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Output = Result<Response<ResponseBody<B>>, Status>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.as_mut().project();
        if let Some(fallback) = this.fallback {
            return fallback.as_mut().poll(cx).map(|message| ResponseBody::of_message(&message?));
        }
        let call = this.attempts.as_mut().call();
        call.set_caller_is_slow(this.upload.is_late());
        if !this.lender.can_lend() {
            call.terms().limit_repeats(Repeat::Never);
        }
        let (hooks, enclosing) = (&*this.hooks, remaining());
        let start = || {
            let terms = Terms {
                previous_attempts: attempt().map_or(0, |number| number - 1),
                times_out: clock::after(*this.timeout),
                deadline: clock::earliest(*this.deadline, clock::after(enclosing)),
            };
            Exchange::new(this.channel.clone(), this.lender.clone(), terms)
        };
        let classify = |head: &Result<Head<B>, Failure<B>>| match head {
            Ok(_) => Verdict::success(),
            Err(failure) => this.upload.judge_response(judge(failure, hooks)),
        };
        let reject = |rejection| Failure::new(Status::from(rejection), Fate::MayHaveRun);
        let on_retry =
            &mut |failure: &Failure<B>, retry| hooks.on_retry.iter().for_each(|hook| hook(&failure.status, retry));
        let reporter = Reporter { describe: |failure: &Failure<B>| failure.status.describe(), on_retry };
        let ended = ready!(this.attempts.as_mut().poll(cx, start, classify, reject, reporter));

        let (response, guard) = match (ended.unless_fallback(), &hooks.fallback) {
            (Ok(Ok(Head { response, times_out })), _) => {
                let call = this.attempts.call();
                call.end_by(times_out);
                // A head with a status is the whole response.
                let guard = StreamGuard::take(call).filter(|_| !response.headers().contains_key(status::HEADER));
                (response, guard)
            }
            (Err(failure), Some(fallback)) => {
                *this.fallback = Some(fallback(this.lender.head(), failure.status));
                return self.poll(cx);
            }
            (Ok(Err(failure)) | Err(failure), _) => (*failure.response.ok_or(failure.status)?, None),
        };
        let (upload, hooks) = (std::mem::take(this.upload), std::mem::take(this.hooks));
        Poll::Ready(Ok(response.map(|body| ResponseBody::new(body, guard, upload, hooks))))
    }
}

fn judge<B>(Failure { status, fate, .. }: &Failure<B>, hooks: &Hooks) -> Verdict {
    match fate {
        Fate::Overtaken => Verdict::refused(),
        Fate::Unseen(_) | Fate::Unconnected => hooks.classify(status).not_sent(),
        Fate::MayHaveRun => hooks.classify(status),
    }
}
