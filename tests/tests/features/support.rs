//! A policy with a registry of its own, and a dependency that follows a script.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use resilience::report::{BulkheadSnapshot, CircuitSnapshot, PolicySnapshot, RateLimitSnapshot};
use resilience::{CircuitHandle, CircuitState, Policy, PolicyBuilder, Registry};
use tests::{Fault, Outcome, Recorder, call, let_tasks_run, ms};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

/// The name of the policy, and so of its states.
pub const NAME: &str = "subject";

pub struct Subject {
    pub registry: Registry,
    policy: Policy,
}

impl Subject {
    pub fn new(options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Self {
        let registry = Registry::seeded(1);
        Self { policy: options(Policy::builder(NAME)).build_in(&registry).unwrap(), registry }
    }

    pub fn rebuild(&self, options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) {
        options(Policy::builder(NAME)).build_in(&self.registry).unwrap();
    }

    pub fn counts(&self) -> PolicySnapshot {
        self.registry.snapshot().policy(NAME).unwrap().clone()
    }

    pub fn window(&self) -> CircuitSnapshot {
        self.registry.snapshot().circuit(NAME).unwrap().clone()
    }

    pub fn slots(&self) -> BulkheadSnapshot {
        self.registry.snapshot().bulkhead(NAME).unwrap().clone()
    }

    pub fn bucket(&self) -> RateLimitSnapshot {
        self.registry.snapshot().rate_limit(NAME).unwrap().clone()
    }

    pub fn circuit(&self) -> CircuitHandle {
        self.registry.circuit(NAME).unwrap()
    }

    pub fn state(&self) -> CircuitState {
        self.circuit().state()
    }

    /// How many of `offered` instant calls succeed.
    pub async fn admitted(&self, offered: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..offered {
            admitted += usize::from(call(self, Ok(())).await.is_ok());
        }
        admitted
    }

    /// A call in a task of its own, which has run as far as it can without the clock.
    pub async fn spawn(&self, script: &Script) -> JoinHandle<Result<usize, Fault>> {
        let script = script.clone();
        let task = tokio::spawn(self.run(move || script.attempt()));
        let_tasks_run().await;
        task
    }
}

impl Deref for Subject {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

/// Each attempt takes the next step, or the last again: its milliseconds and its outcome. A success is the step's index.
#[derive(Clone)]
pub struct Script {
    steps: Arc<[(u64, Outcome)]>,
    taken: Arc<AtomicUsize>,
    alive: Arc<()>,
    began: Instant,
    starts: Recorder<u64>,
}

impl Script {
    pub fn new(steps: impl IntoIterator<Item = (u64, Outcome)>) -> Self {
        let (taken, alive, starts) = Default::default();
        Self { steps: steps.into_iter().collect(), taken, alive, began: Instant::now(), starts }
    }

    pub fn attempt(&self) -> impl Future<Output = Result<usize, Fault>> + use<> {
        let index = self.taken.fetch_add(1, SeqCst);
        let ((millis, outcome), alive) = (self.steps[index.min(self.steps.len() - 1)].clone(), self.alive.clone());
        self.starts.push(self.began.elapsed().as_millis() as u64);
        async move {
            let _alive = alive;
            if millis > 0 {
                sleep(ms(millis)).await;
            }
            outcome.map(|()| index)
        }
    }

    /// When the attempts since the last time started, in milliseconds.
    pub fn starts(&self) -> Vec<u64> {
        self.starts.take()
    }

    /// The attempts whose futures still exist.
    pub fn running(&self) -> usize {
        Arc::strong_count(&self.alive) - Arc::strong_count(&self.taken)
    }
}

/// A future's output, and the time that it took.
pub async fn timed<T>(future: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (future.await, began.elapsed())
}

pub const HOUR: Duration = Duration::from_secs(3600);
/// A step's milliseconds, for an attempt that outlasts its test.
pub const HANG: u64 = 1_000_000_000;
