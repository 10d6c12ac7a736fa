//! A server's side of a deadline.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tonic::Status;
use tower_layer::Layer;
use tower_service::Service;

use super::timeout;
use crate::engine::WithDeadline;
use crate::runtime::clock;

/// Makes a request's `grpc-timeout` the deadline of its handler: `Server::builder().layer(DeadlineLayer::new())`.
///
/// [`remaining`](crate::remaining) gives the time left, protected calls begin no wait that would outlast it, and gRPC
/// calls pass it on. When it runs out the handler is dropped, which counts against no circuit. It does not reach tasks
/// that the handler spawns, or a stream that it returns.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DeadlineLayer;

impl DeadlineLayer {
    /// The layer. It has no options.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> DeadlineService<S> {
        DeadlineService { inner }
    }
}

/// The service of a [`DeadlineLayer`].
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for DeadlineService<S>
where
    S: Service<Request<In>, Response = Response<Out>>,
    Out: Default,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = DeadlineFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let deadline = clock::after(timeout::read(request.headers()));
        DeadlineFuture { handler: WithDeadline::begun(deadline, || self.inner.call(request)) }
    }
}

pin_project! {
    /// The future of a [`DeadlineService`].
    #[must_use = "a call does nothing until it is awaited"]
    pub struct DeadlineFuture<F> {
        #[pin]
        handler: WithDeadline<F>,
    }
}

impl<F: Future<Output = Result<Response<Out>, E>>, Out: Default, E> Future for DeadlineFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let too_late = |_| Ok(Status::deadline_exceeded("the caller's deadline has passed").into_http());
        self.project().handler.poll(cx).map(|response| response.unwrap_or_else(too_late))
    }
}
