use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Sleep, sleep};
use tower::limit::{ConcurrencyLimit, GlobalConcurrencyLimitLayer};
use tower::retry::{Policy, Retry};
use tower::{Service, ServiceExt, service_fn};

use crate::contender::{Caller, Contender};
use crate::dependency::{Request, Unavailable, serve};
use crate::work::{CONCURRENCY, RETRIES};
use crate::{channel, server};

pub fn retry() -> Contender {
    Contender::new("tower", PerThread(Retry::new(Backoff { retries: 0 }, service_fn(serve::<Unavailable>))))
}

pub fn axum_limit() -> Contender {
    server::with("tower's limit", |router| router.layer(GlobalConcurrencyLimitLayer::new(CONCURRENCY as usize)))
}

pub fn grpc_limit() -> Contender {
    channel::with("tower's limit", ConcurrencyLimit::new(channel::InMemory, CONCURRENCY as usize))
}

/// A service that is cloned once for each thread, where `oneshot` would clone it for each call.
#[derive(Clone)]
pub struct PerThread<S>(pub S);

impl<S: Service<Request, Response = u32> + Clone + Send + Sync + 'static> Caller for PerThread<S> {
    type Error = S::Error;

    async fn call(&mut self, request: Request) -> Result<u32, S::Error> {
        self.0.ready().await?.call(request).await
    }
}

#[derive(Clone)]
struct Backoff {
    retries: u32,
}

impl Policy<Request, u32, Unavailable> for Backoff {
    // Boxed, so that a call that succeeds does not carry a timer.
    type Future = Pin<Box<Sleep>>;

    fn retry(&mut self, _: &mut Request, outcome: &mut Result<u32, Unavailable>) -> Option<Self::Future> {
        (outcome.is_err() && self.retries < RETRIES).then(|| {
            self.retries += 1;
            Box::pin(sleep(Duration::from_millis(50 << self.retries)))
        })
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(*request)
    }
}
