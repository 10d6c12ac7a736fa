//! The clients that spread calls over replicas: ours, and tower's own balancer under its own retry.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use resilience::{Policy, Registry, Replicas};
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover};
use tower::retry::backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff};
use tower::retry::{self, Retry};
use tower::{BoxError, Service, ServiceExt, service_fn};

use crate::server::{Error, Server, within};

/// Linkerd's settings, since tower has no defaults: the latency that a replica starts with, and how fast a peak decays.
const FIRST_LATENCY: Duration = Duration::from_millis(30);
const DECAY: Duration = Duration::from_secs(10);

/// Who chooses the replica. Each has three retries from 100 ms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Balancer {
    /// `Replicas`, under a circuit and the default retry.
    Ours,
    /// The same, in order.
    OursInOrder,
    /// `Balance` over `PeakEwma`. Its retry has no budget, which would only lose more calls.
    Tower,
}

impl Balancer {
    pub(super) fn start(self, servers: Vec<Rc<Server>>, seed: u64) -> Caller {
        match self {
            Self::Ours => ours(servers, seed, |replicas| replicas),
            Self::OursInOrder => ours(servers, seed, Replicas::in_order),
            Self::Tower => tower(servers, seed),
        }
    }
}

/// Makes one call.
pub(crate) type Caller = Box<dyn Fn() -> Pin<Box<dyn Future<Output = Result<(), Error>>>>>;

fn ours(servers: Vec<Rc<Server>>, seed: u64, order: fn(Replicas<usize>) -> Replicas<usize>) -> Caller {
    let registry = Registry::seeded(seed);
    let places = (0..servers.len()).map(|place| (place.to_string(), place));
    let replicas = order(Replicas::new_in(&registry, "orders", places));
    let mut policy = Policy::builder("call").circuit("orders").retry(resilience::Retry::new());
    if let Some(limit) = servers[0].world.timeout {
        policy = policy.timeout(crate::seconds(limit));
    }
    let shared = Rc::new((policy.build_in(&registry).expect("the policy is valid"), replicas, servers, registry));
    Box::new(move || {
        let shared = shared.clone();
        Box::pin(async move {
            let (policy, replicas, servers, _) = &*shared;
            policy.run(|| async { servers[*replicas.pick()?].request(false).await }).await
        })
    })
}

fn tower(servers: Vec<Rc<Server>>, seed: u64) -> Caller {
    let endpoints = servers.into_iter().map(|server| {
        service_fn(move |()| {
            let server = server.clone();
            async move { within(server.world.timeout, server.request(false)).await }
        })
    });
    let weighed =
        PeakEwmaDiscover::new(ServiceList::new(endpoints), FIRST_LATENCY, DECAY, CompleteOnResponse::default());
    let dice = Dice(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))));
    // A `Buffer` would share it as well, but only if it could be sent to another thread.
    let balance = Rc::new(RefCell::new(Balance::from_rng(weighed, dice.clone())));
    let shared = service_fn(move |()| {
        let balance = balance.clone();
        async move {
            std::future::poll_fn(|cx| balance.borrow_mut().poll_ready(cx)).await?;
            let response = balance.borrow_mut().call(());
            response.await
        }
    });
    let backoff = ExponentialBackoffMaker::new(Duration::from_millis(100), Duration::from_secs(30), 0.5, dice);
    let backoff = backoff.expect("the backoff is valid").make_backoff();
    let client = Retry::new(Retries { left: 3, backoff }, shared);
    Box::new(move || {
        let call = client.clone().oneshot(());
        Box::pin(async { call.await.map_err(|_| Error::Failed) })
    })
}

#[derive(Clone)]
struct Retries {
    left: u32,
    backoff: ExponentialBackoff<Dice>,
}

impl retry::Policy<(), (), BoxError> for Retries {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, (): &mut (), result: &mut Result<(), BoxError>) -> Option<Self::Future> {
        self.left = self.left.checked_sub(1).filter(|_| result.is_err())?;
        Some(self.backoff.next_backoff())
    }

    fn clone_request(&mut self, (): &()) -> Option<()> {
        Some(())
    }
}

/// One seeded generator for all its clones, so that each call has its own jitter.
#[derive(Clone)]
struct Dice(Arc<Mutex<fastrand::Rng>>);

impl tower::util::rng::Rng for Dice {
    fn next_u64(&mut self) -> u64 {
        self.0.lock().expect("no draw panics").u64(..)
    }
}
