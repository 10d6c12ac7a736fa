//! The works, who contends in each, and the settings that all contenders share.

use std::time::Duration;

use crate::contender::Contender;
use crate::dependency::{Unavailable, serve};
use crate::memory::{self, Growth};
use crate::peers::{backon, failsafe, governor, reqwest_retry, resilient, seatbelt, tokio, tower, tower_resilience};
use crate::{channel, client, ours, server};

pub const RETRIES: u32 = 3;
pub const CONCURRENCY: u32 = 100;
pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const DEADLINE: Duration = Duration::from_secs(10);
/// Longer than any run, so that an open circuit admits no probe.
pub const OPEN_FOR: Duration = Duration::from_secs(3600);
/// Calls per second; more than any contender can make, so that none is refused.
pub const RATE: u32 = 1_000_000_000;
/// Too low for our ration. Its burst is [`RATE`], so that no call is refused.
pub const LOW_RATE: u32 = 1_000;

pub struct Work {
    pub name: &'static str,
    pub ours: fn() -> Vec<Contender>,
    /// Each of ours is given as a ratio to the fastest of these.
    pub baselines: fn() -> Vec<Contender>,
    /// What the report calls that fastest baseline.
    pub against: &'static str,
    /// The same stack with no policy, where that costs much and allocates. Ratios are then of the time above it.
    pub floor: Option<fn() -> Contender>,
    pub growth: Option<fn() -> Growth>,
}

impl Work {
    const fn new(name: &'static str, ours: fn() -> Vec<Contender>, baselines: fn() -> Vec<Contender>) -> Self {
        Self { name, ours, baselines, against: "fastest peer", floor: None, growth: None }
    }

    const fn against(self, against: &'static str) -> Self {
        Self { against, ..self }
    }

    const fn above(self, floor: fn() -> Contender) -> Self {
        Self { floor: Some(floor), ..self }
    }

    const fn growth(self, measure: fn() -> Growth) -> Self {
        Self { growth: Some(measure), ..self }
    }
}

pub const WORKS: &[Work] = &[
    Work::new("none", Vec::new, || vec![Contender::new("unprotected", serve::<Unavailable>)]),
    // Retry, circuit and bulkhead.
    Work::new("standard stack", ours::standard, || {
        vec![seatbelt::standard(), resilient::standard(), tower_resilience::standard()]
    }),
    // The standard stack, a timeout and a deadline.
    Work::new("full", ours::full, || vec![seatbelt::full(), resilient::full(), tower_resilience::full()]),
    Work::new("closed circuit", ours::closed_circuit, || vec![failsafe::closed_circuit(), seatbelt::closed_circuit()])
        .growth(memory::circuit_growth),
    Work::new("open circuit", ours::open_circuit, || vec![failsafe::open_circuit()]),
    Work::new("retry", ours::retry, || vec![tower::retry(), backon::retry()]),
    Work::new("inline retry", ours::inline_retry, || vec![backon::retry()]),
    Work::new("blocking", ours::blocking, ours::async_twins).against("async twin"),
    Work::new("bulkhead", ours::bulkhead, || vec![tokio::bulkhead()]),
    Work::new("timeout", ours::timeout, || vec![tokio::timeout()]),
    Work::new("rate limit", ours::rate_limit, || vec![governor::rate_limit(RATE)]),
    Work::new("low rate limit", ours::low_rate_limit, || vec![governor::rate_limit(LOW_RATE)]),
    // The standard stack, with a key that it has seen before.
    Work::new("keyed attribute", ours::keyed_attribute, ours::unkeyed_attribute).against("no key"),
    Work::new("keyed builder", ours::keyed_builder, ours::unkeyed_builder).against("no key").growth(memory::key_growth),
    // The standard stack, whose body picks one.
    Work::new("replicas", ours::replicas, ours::no_pick).against("no pick"),
    // As tower services, each of which is cloned once for each thread.
    Work::new("tower standard stack", ours::tower_standard, || {
        vec![seatbelt::tower_standard(), tower_resilience::standard()]
    }),
    Work::new("tower full", ours::tower_full, || vec![seatbelt::tower_full(), tower_resilience::full()]),
    Work::new("tower circuit", ours::tower_circuit, || {
        vec![seatbelt::tower_circuit(), tower_resilience::closed_circuit()]
    }),
    Work::new("reqwest", ours::reqwest, || vec![reqwest_retry::retry()])
        .above(client::unprotected)
        .against("reqwest-retry, above no policy"),
    // The peer only limits concurrency.
    Work::new("axum", ours::axum, || vec![tower::axum_limit()])
        .above(server::unprotected)
        .against("tower, above no policy"),
    Work::new("grpc", ours::grpc, || vec![tower::grpc_limit()])
        .above(channel::unprotected)
        .against("tower, above no policy"),
];
