//! Sets of replicas. How well they do under traffic is the simulation's to show.

mod choice;
mod ejection;
mod outcomes;
mod policy;

use std::sync::Mutex;
use std::time::Duration;

use resilience::report::ReplicaSnapshot;
use resilience::{Policy, PolicyBuilder, Registry, Replicas, Retry};
use tests::{Outcome, Recorder, TRANSIENT, ms};
use tokio::time::sleep;

/// Replicas `a`, `b` and so on, each of which answers as it was last told to.
struct Service {
    registry: Registry,
    replicas: Replicas<char>,
    behaviour: Mutex<[(Duration, Outcome); 26]>,
    requests: Recorder<char>,
}

impl Service {
    fn of(names: &str) -> Self {
        let registry = Registry::seeded(1);
        let replicas = Replicas::new_in(&registry, "stock", members(names));
        let behaviour = Mutex::new(std::array::from_fn(|_| (ms(10), Ok(()))));
        Self { registry, replicas, behaviour, requests: Recorder::default() }
    }

    fn in_order(names: &str) -> Self {
        let service = Self::of(names);
        Self { replicas: service.replicas.in_order(), ..service }
    }

    fn tell(&self, names: &str, latency: Duration, outcome: Outcome) {
        for name in names.bytes() {
            self.behaviour.lock().unwrap()[usize::from(name - b'a')] = (latency, outcome.clone());
        }
    }

    fn kill(&self, names: &str) {
        self.tell(names, ms(1), Err(TRANSIENT));
    }

    fn mend(&self, names: &str) {
        self.tell(names, ms(10), Ok(()));
    }

    fn policy(&self, options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Policy {
        options(Policy::builder("get")).build_in(&self.registry).unwrap()
    }

    /// A circuit and the default retries.
    fn protected(&self) -> Policy {
        self.policy(|policy| policy.circuit("stock").retry(Retry::new()))
    }

    async fn request(&self) -> Outcome {
        let name = *self.replicas.pick()?;
        self.requests.push(name);
        let (latency, outcome) = self.behaviour.lock().unwrap()[name as usize - 'a' as usize].clone();
        sleep(latency).await;
        outcome
    }

    async fn call(&self, policy: &Policy) -> Outcome {
        policy.run(|| self.request()).await
    }

    /// Starts a call at each `gap`, and returns how many failed.
    async fn traffic(&self, policy: &Policy, calls: u32, gap: Duration) -> usize {
        let call = async |number| {
            sleep(gap * number).await;
            self.call(policy).await
        };
        futures_util::future::join_all((0..calls).map(call)).await.iter().filter(|outcome| outcome.is_err()).count()
    }

    /// Where the requests since the last time went.
    fn sent(&self) -> String {
        self.requests.take().into_iter().collect()
    }

    fn replica(&self, name: &str) -> ReplicaSnapshot {
        self.registry.snapshot().replica_set("stock").unwrap().replica(name).unwrap().clone()
    }

    fn ejected(&self) -> String {
        let replicas = self.registry.snapshot().replica_sets.remove(0).replicas;
        replicas.into_iter().filter(ReplicaSnapshot::is_ejected).map(|replica| replica.name).collect()
    }

    fn outages(&self) -> u64 {
        self.registry.snapshot().circuit("stock").unwrap().outages
    }
}

fn members(names: &str) -> impl Iterator<Item = (String, char)> {
    names.chars().map(|name| (name.to_string(), name))
}

fn share(sent: &str, name: char) -> f64 {
    sent.matches(name).count() as f64 / sent.len() as f64
}

fn sorted(sent: &str) -> String {
    let mut names: Vec<char> = sent.chars().collect();
    names.sort_unstable();
    names.into_iter().collect()
}
