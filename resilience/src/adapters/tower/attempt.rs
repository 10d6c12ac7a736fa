//! One request to a service, under the `poll_ready` contract.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

pin_project! {
    #[project = View]
    pub(crate) enum Attempt<S: Service<Req>, Req> {
        Called { #[pin] response: S::Future },
        /// It owns the instance that it waits for, so that dropping it gives up its place.
        Waiting { service: S, request: Option<Req> },
        Dead { error: Option<S::Error> },
    }
}

impl<S: Service<Req> + Clone, Req> Attempt<S, Req> {
    /// Calls `service` if it is ready. Otherwise that instance is taken, and a clone is left for the next attempt.
    #[inline]
    pub fn start(service: &mut S, request: Req, waker: &Waker) -> Self {
        match service.poll_ready(&mut Context::from_waker(waker)) {
            Poll::Ready(Ok(())) => Self::Called { response: service.call(request) },
            Poll::Pending => Self::Waiting { service: take(service), request: Some(request) },
            Poll::Ready(Err(error)) => {
                take(service);
                Self::Dead { error: Some(error) }
            }
        }
    }
}

/// Takes the instance, with whatever it has reserved, and leaves a clone.
pub(super) fn take<S: Clone>(service: &mut S) -> S {
    std::mem::replace(service, service.clone())
}

impl<S: Service<Req>, Req> Future for Attempt<S, Req> {
    type Output = Result<S::Response, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let response = match self.as_mut().project() {
                View::Called { response } => return response.poll(cx),
                View::Dead { error } => return error.take().map_or(Poll::Pending, |error| Poll::Ready(Err(error))),
                View::Waiting { service, request } => {
                    ready!(service.poll_ready(cx))?;
                    let Some(request) = request.take() else { return Poll::Pending };
                    service.call(request)
                }
            };
            self.set(Self::Called { response });
        }
    }
}
