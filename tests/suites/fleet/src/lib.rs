//! A Redis server of the tests' own, and instances of a service that share state through it.

mod load;
mod server;

use std::time::{Duration, Instant};

pub use load::{Admitted, Load, admitted_between, busiest_ten_seconds, micros};
use resilience::fleet::Store;
use resilience::report::SharedKeys;
use resilience::{CircuitHandle, CircuitState, Config, Policy, Registry};
pub use server::{Server, Work};
use tests::Outcome;

/// One member of a fleet, with the policy `api`.
#[derive(Clone)]
pub struct Instance {
    pub registry: Registry,
    pub policy: Policy,
}

/// A file in which the policy `api` has a shared rate limit with these options.
pub fn quota(options: &str) -> String {
    format!("[policies.api]\nrate_limit = {{ shared = true, {options} }}")
}

/// A file in which the policy `api` has a shared circuit with these options.
pub fn circuit(options: &str) -> String {
    format!("[policies.api]\ncircuit = {{ shared = true, {options} }}")
}

impl Instance {
    pub fn join(url: &str, expected: u32, file: &str) -> Self {
        Self::join_through(Store::url(url).unwrap(), expected, file)
    }

    pub fn join_through(store: Store, expected: u32, file: &str) -> Self {
        let registry = Registry::new();
        registry.apply(Config::from_toml(file).unwrap()).unwrap();
        registry.join_fleet(store, "test", expected).unwrap();
        Self { policy: registry.policy("api").unwrap(), registry }
    }

    /// As many instances as each expects, once all are in sync.
    pub async fn fleet(server: &Server, size: u32, file: &str) -> Vec<Self> {
        let fleet: Vec<Self> = (0..size).map(|_| Self::join(&server.url(), size, file)).collect();
        until("all are in sync", || fleet.iter().all(Self::is_in_sync)).await;
        fleet
    }

    pub fn is_in_sync(&self) -> bool {
        let snapshot = self.registry.snapshot();
        let circuits = snapshot.circuits.iter().map(|circuit| circuit.in_sync);
        let states = circuits.chain(snapshot.rate_limits.iter().map(|limit| limit.in_sync));
        states.chain([snapshot.redis_reachable]).all(|flag| flag == Some(true))
    }

    /// A call for a key, whose body ends like this.
    pub async fn call(&self, key: &str, outcome: Outcome) -> Outcome {
        self.policy.run_once(std::future::ready(outcome)).key(key).await
    }

    /// Those of its one shared state.
    pub fn shared_keys(&self) -> SharedKeys {
        let snapshot = self.registry.snapshot();
        let circuits = snapshot.circuits.iter().map(|circuit| circuit.shared_keys);
        circuits.chain(snapshot.rate_limits.iter().map(|limit| limit.shared_keys)).flatten().next().unwrap()
    }

    pub fn circuit(&self) -> CircuitHandle {
        self.registry.circuit("api").unwrap()
    }

    pub fn state(&self) -> CircuitState {
        self.circuit().state()
    }
}

/// Waits until the condition holds, and says how long that took.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if condition() {
            return start.elapsed();
        }
        assert!(start.elapsed() < Duration::from_secs(20), "gave up waiting until {what}");
        // A costly condition leaves most of the thread to the instances that it waits for.
        tokio::time::sleep((4 * asked.elapsed()).clamp(Duration::from_millis(10), Duration::from_millis(200))).await;
    }
}
