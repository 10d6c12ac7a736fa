//! One attempt, as far as the response's head.
//!
//! A request that the server never saw is sent again within the attempt, as by gRFC A6's transparent retries. So it
//! needs no `retry`, and costs no backoff, no budget and no count.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::{HeaderName, Request, Response};
use pin_project_lite::pin_project;
use tonic::Status;
use tonic::body::Body;
use tower_service::Service;

use super::loan::{self, Lender, Receipt, Returned};
use super::transport::{self, Unseen};
use super::{BoxError, status, timeout};
use crate::adapters::tower::Attempt;
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::Timer;

const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

/// How long a timeout waits for the call whose time it was. In a spawned task, no such call comes.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(1);

/// The head of a response that has not failed.
pub(super) struct Head<B> {
    pub response: Response<B>,
    /// When the attempt's `timeout` runs out.
    pub times_out: Option<Time>,
}

pub(super) struct Failure<B> {
    pub status: Status,
    /// The response whose head has that status.
    pub response: Option<Box<Response<B>>>,
    pub fate: Fate,
}

/// What became of the request of an attempt that failed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    MayHaveRun,
    Unconnected,
    Unseen(Unseen),
    /// It went on in another attempt.
    Overtaken,
}

impl<B> Failure<B> {
    pub fn new(status: Status, fate: Fate) -> Self {
        Self { status, response: None, fate }
    }
}

/// What the server is told of an attempt.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub previous_attempts: u32,
    pub times_out: Option<Time>,
    /// The nearest deadline: the policy's, the caller's or an enclosing call's.
    pub deadline: Option<Time>,
}

pin_project! {
    pub(super) struct Exchange<S: Service<Request<Body>>> {
        #[pin]
        attempt: Option<Attempt<S, Request<Body>>>,
        receipt: Option<Receipt>,
        channel: S,
        lender: Lender,
        terms: Terms,
        resends: u8,
        deferred: Option<(Status, Time)>,
        timer: Timer,
    }
}

impl<S: Service<Request<Body>> + Clone> Exchange<S> {
    pub fn new(channel: S, lender: Lender, terms: Terms) -> Self {
        Self {
            attempt: None,
            receipt: None,
            channel,
            lender,
            terms,
            resends: 0,
            deferred: None,
            timer: Timer::default(),
        }
    }

    /// Says whether the request could still be sent from its start.
    fn send(self: Pin<&mut Self>, waker: &Waker) -> bool {
        let mut this = self.project();
        let Some((mut request, receipt)) = this.lender.lend() else { return false };
        let Terms { previous_attempts, times_out, deadline } = *this.terms;
        if let Some(ends) = clock::earliest(times_out, deadline) {
            timeout::write(request.headers_mut(), ends.since(clock::now()));
        }
        if previous_attempts > 0 {
            request.headers_mut().insert(PREVIOUS_ATTEMPTS, previous_attempts.into());
        }
        *this.receipt = Some(receipt);
        this.attempt.set(Some(Attempt::start(this.channel, request, waker)));
        true
    }
}

impl<S, B> Future for Exchange<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Output = Result<Head<B>, Failure<B>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.receipt.is_none() && !self.as_mut().send(cx.waker()) {
            return Poll::Ready(Err(Failure::new(loan::gone(), Fate::Overtaken)));
        }
        loop {
            let mut this = self.as_mut().project();
            if let Some((status, until)) = this.deferred {
                ready!(this.timer.poll_until(*until, cx));
                return Poll::Ready(Err(Failure::new(status.clone(), Fate::MayHaveRun)));
            }
            let (Some(attempt), Some(receipt)) = (this.attempt.as_mut().as_pin_mut(), this.receipt) else {
                return Poll::Pending;
            };
            let head = ready!(attempt.poll(cx));
            this.attempt.set(None);
            let failure = match head {
                Ok(mut response) => {
                    let Some(status) = status::error_in_head(&mut response) else {
                        receipt.waive();
                        return Poll::Ready(Ok(Head { response, times_out: this.terms.times_out }));
                    };
                    let is_overtaken = receipt.take_back() == Returned::Overtaken;
                    let fate = if is_overtaken { Fate::Overtaken } else { Fate::MayHaveRun };
                    Failure { status, response: Some(Box::new(response)), fate }
                }
                Err(error) => {
                    let status = Status::from_error(error.into());
                    let fate = fate(&status, receipt.take_back());
                    Failure::new(status, fate)
                }
            };
            match failure.fate {
                Fate::Unseen(unseen) if *this.resends < unseen.most_resends() => {
                    *this.resends += 1;
                    if !self.as_mut().send(cx.waker()) {
                        return Poll::Ready(Err(failure));
                    }
                    tracing::debug!(why = ?unseen, "a gRPC call that the server never saw is sent again");
                }
                // `grpc-timeout` sets timers in the channel and the server that race with ours. Let the call whose time
                // it was end the attempt, so that the caller's error does not depend on who won.
                _ if status::is_timeout(&failure.status) && timeout::is_up() => {
                    *this.deferred = Some((failure.status, clock::now() + LONGEST_DEFERRAL));
                }
                _ => return Poll::Ready(Err(failure)),
            }
        }
    }
}

fn fate(status: &Status, request: Returned) -> Fate {
    match (transport::unseen(status), request) {
        (_, Returned::Overtaken) => Fate::Overtaken,
        (Some(turned_back @ (Unseen::GoAway | Unseen::Refused)), _) => Fate::Unseen(turned_back),
        // A service in between may have run the request, and then failed to reach another.
        (_, Returned::Read) => Fate::MayHaveRun,
        _ if transport::is_failure_to_connect(status) => Fate::Unconnected,
        _ if transport::is_broken_connection(status) => Fate::Unseen(Unseen::Closed),
        _ => Fate::MayHaveRun,
    }
}
