//! How calls are made.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use resilience::{Backoff, Bulkhead, CircuitState, Event, Policy, PolicyBuilder, Priority, Registry, Retry};

use crate::model::Model;
use crate::replicas::{Caller, Cluster};
use crate::rules::Rules;
use crate::seconds;
use crate::server::{Error, Server, within};

/// How calls are made.
#[derive(Clone, Debug)]
pub enum Client {
    /// One attempt.
    NoPolicy,
    /// A model of another system's rules.
    Peer(Rules),
    /// The library, in this many processes, which each have their own copy of the policy and take the calls in turn.
    Ours(Box<PolicyBuilder>, usize),
    /// A balancer before several servers.
    Replicated(Cluster),
}

/// The README's attribute: a circuit, three retries from 100 ms, and 100 slots.
pub fn untuned() -> PolicyBuilder {
    Policy::builder("call")
        .circuit("orders")
        .retry(Retry::new().max(3).backoff(Backoff::Exp))
        .bulkhead(Bulkhead::new().concurrency(100))
}

impl Client {
    /// Its name in tables and plots.
    pub fn name(&self) -> &'static str {
        match self {
            Self::NoPolicy => "no policy",
            Self::Peer(rules) => rules.name,
            Self::Ours(..) => "resilience",
            Self::Replicated(_) => "replicas",
        }
    }

    /// Its processes, which have made no call yet.
    pub(crate) fn start(&self, server: &Server) -> Vec<Process> {
        match self {
            Self::NoPolicy => vec![Process::NoPolicy],
            Self::Peer(rules) => vec![Process::Peer(Model::new(*rules, server).into())],
            Self::Replicated(cluster) => vec![Process::Replicated(cluster.start(server))],
            Self::Ours(policy, count) => {
                let mut jitter = Rng::with_seed(server.world.seed).fork();
                (0..*count).map(|_| Process::ours(policy, server, jitter.u64(..))).collect()
            }
        }
    }
}

/// A client during a run.
pub(crate) enum Process {
    NoPolicy,
    Peer(Box<Model>),
    Replicated(Caller),
    Ours { policy: Policy, registry: Registry, openings: Arc<AtomicUsize> },
}

impl Process {
    fn ours(policy: &PolicyBuilder, server: &Server, seed: u64) -> Self {
        let (registry, openings) = (Registry::seeded(seed), Arc::new(AtomicUsize::new(0)));
        let counter = openings.clone();
        registry.on_event(move |event| {
            if matches!(event, Event::StateChanged { to: CircuitState::Open, .. }) {
                counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        let mut policy = policy.clone();
        if let Some(limit) = server.world.timeout {
            policy = policy.timeout(seconds(limit));
        }
        Self::Ours { policy: policy.build_in(&registry).expect("the policy is valid"), registry, openings }
    }

    pub async fn call(&self, server: &Server, missing: bool, priority: Priority) -> Result<(), Error> {
        match self {
            Self::NoPolicy => within(server.world.timeout, server.request(missing)).await,
            Self::Peer(model) => model.call(server, missing).await,
            Self::Replicated(call) => call().await,
            Self::Ours { policy, .. } => policy.run(|| server.request(missing)).priority(priority).await,
        }
    }

    /// The limit of our bulkhead, or 0.
    pub fn limit(&self) -> u32 {
        let Self::Ours { registry, .. } = self else { return 0 };
        registry.snapshot().bulkheads.iter().map(|bulkhead| bulkhead.limit).sum()
    }

    /// How often our circuit has opened.
    pub fn openings(&self) -> usize {
        let Self::Ours { openings, .. } = self else { return 0 };
        openings.load(Ordering::Relaxed)
    }
}
