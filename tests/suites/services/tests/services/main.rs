//! The tower, gRPC and SQL adapters, against real services, servers and databases.

mod grpc;
mod layer;
mod sql;

use std::error::Error;

use resilience::report::PolicySnapshot;
use resilience::{Circuit, Classify, Policy, PolicyBuilder, Registry, Retry, Verdict};
use tests::ms;
use tower::BoxError;

/// A policy with a circuit, alone in its registry.
struct Subject {
    registry: Registry,
    policy: Policy,
}

impl Subject {
    fn new(configure: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Self {
        let registry = Registry::new();
        let policy = configure(Policy::builder("p").circuit(Circuit::new())).build_in(&registry).unwrap();
        Self { registry, policy }
    }

    /// Up to three retries, with no wait to speak of.
    fn retrying() -> Self {
        Self::new(|policy| policy.retry(Retry::new().delay(ms(1))))
    }

    fn counts(&self) -> PolicySnapshot {
        self.registry.snapshot().policy("p").unwrap().clone()
    }

    /// The outcomes that the circuit has counted, and how many of them were failures.
    fn counted(&self) -> (u64, u64) {
        self.registry.snapshot().circuit("p").map(|circuit| (circuit.calls, circuit.failures)).unwrap()
    }

    fn in_flight(&self) -> u64 {
        self.registry.snapshot().bulkhead("p").unwrap().in_flight
    }

    fn open_circuit(&self) {
        self.registry.circuit("p").unwrap().force_open();
    }
}

/// Checks the verdict on an error, bare and in each wrapper that users put it in.
#[track_caller]
fn assert_verdict_survives_wrapping<E: Classify + Error + Send + Sync + 'static>(
    make: impl Fn() -> E,
    verdict: Verdict,
) {
    #[derive(Debug, thiserror::Error, Classify)]
    enum Derived<E> {
        #[error(transparent)]
        Inner(E),
    }

    #[derive(Debug, thiserror::Error)]
    #[error("a stranger")]
    struct Stranger(#[source] BoxError);

    assert_eq!(make().classify(), verdict, "bare");
    assert_eq!(BoxError::from(make()).classify(), verdict, "boxed");
    assert_eq!(anyhow::Error::from(make()).context("while testing").classify(), verdict, "in anyhow");
    assert_eq!(BoxError::from(Stranger(make().into())).classify(), verdict, "as a source");
    assert_eq!(Classify::classify(&Derived::Inner(make())), verdict, "in a derived enum");
}
