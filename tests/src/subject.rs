//! A policy under test, whichever way its calls come in.

use std::any::Any;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use resilience::report::{BulkheadSnapshot, CircuitSnapshot, PolicySnapshot, RateLimitSnapshot};
use resilience::{CircuitHandle, CircuitState, Event, Policy, PolicyBuilder, Priority, Registry};
use tokio::task::JoinHandle;

use crate::{Fault, Outcome, Parked, Recorder, Script, attempt, let_tasks_run, record_events};

pub type Call<T = ()> = BoxFuture<'static, Result<T, Fault>>;

type Value = Box<dyn Any + Send>;
/// A result of any type, so that a way in is one function for every body.
pub type Erased = Result<Value, Fault>;
pub type Body = Arc<dyn Fn() -> Call<Value> + Send + Sync>;

pub fn erase<T: Send + 'static>(future: impl Future<Output = Result<T, Fault>> + Send + 'static) -> Call<Value> {
    convert(future.boxed(), |value| Box::new(value))
}

/// Unlike `map`, keeps the future once it is ready, so that a case sees what it still holds.
fn convert<T: 'static, U: 'static>(mut call: Call<T>, convert: fn(T) -> U) -> Call<U> {
    poll_fn(move |cx| call.as_mut().poll(cx).map_ok(convert)).boxed()
}

/// The options that belong to a call, not to its policy.
#[derive(Clone, Default)]
pub struct Terms {
    key: Option<String>,
    cost: Option<u32>,
    priority: Option<Priority>,
}

impl Terms {
    pub fn key(&self) -> &str {
        self.key.as_deref().expect("a case that takes a key gives one to every call")
    }

    pub fn cost(&self) -> u32 {
        self.cost.unwrap_or(1)
    }

    pub fn priority(&self) -> Priority {
        self.priority.unwrap_or_default()
    }

    /// Fails a case that gives a term which its annotated function would ignore.
    pub fn assert_among(&self, taken: &[&str]) {
        for (term, given) in
            [("key", self.key.is_some()), ("cost", self.cost.is_some()), ("priority", self.priority.is_some())]
        {
            assert!(!given || taken.contains(&term), "the case needs #[takes({term})]");
        }
    }
}

/// A policy under test, in a registry of its own.
#[derive(Clone)]
pub struct Subject {
    pub registry: Registry,
    pub name: String,
    pub events: Recorder<Event>,
    protect: Arc<dyn Fn(Body, Terms) -> Call<Value> + Send + Sync>,
    terms: Terms,
    built: Option<Policy>,
}

impl Subject {
    /// The policy `name`, whose calls come in through `protect`.
    pub fn new(
        registry: &Registry,
        name: &str,
        protect: impl Fn(Body, Terms) -> Call<Value> + Send + Sync + 'static,
    ) -> Self {
        let (events, protect, terms) = (record_events(registry), Arc::new(protect), Terms::default());
        Self { registry: registry.clone(), name: name.to_owned(), events, protect, terms, built: None }
    }

    pub fn built(builder: PolicyBuilder, registry: &Registry) -> Self {
        Self::of(builder.build_in(registry).unwrap(), registry)
    }

    /// The policy `subject` in a new registry, for a case that only the builder can run.
    pub fn build(options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Self {
        Self::built(options(Policy::builder("subject")), &Registry::seeded(1))
    }

    /// A policy that `registry` already has, as from a file.
    pub fn of(policy: Policy, registry: &Registry) -> Self {
        let (name, built) = (policy.name().to_owned(), Some(policy.clone()));
        let protect = move |body: Body, terms: Terms| {
            let mut call = policy.run(move || body());
            if let Some(key) = &terms.key {
                call = call.key(key);
            }
            if let Some(cost) = terms.cost {
                call = call.cost(cost);
            }
            if let Some(priority) = terms.priority {
                call = call.priority(priority);
            }
            call.boxed()
        };
        Self { built, ..Self::new(registry, &name, protect) }
    }

    /// For what only the builder has, such as streams and `run_once`.
    #[track_caller]
    pub fn policy(&self) -> &Policy {
        self.built.as_ref().expect("this case can run only through the builder")
    }

    #[track_caller]
    pub fn rebuild(&self, options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) {
        options(Policy::builder(self.policy().name())).build_in(&self.registry).unwrap();
    }

    /// The same subject, whose calls have this key.
    pub fn key(&self, key: &str) -> Self {
        Self { terms: Terms { key: Some(key.to_owned()), ..self.terms }, ..self.clone() }
    }

    /// The same subject, whose calls have this cost.
    pub fn cost(&self, cost: u32) -> Self {
        Self { terms: Terms { cost: Some(cost), ..self.terms.clone() }, ..self.clone() }
    }

    /// The same subject, whose calls have this priority.
    pub fn priority(&self, priority: Priority) -> Self {
        Self { terms: Terms { priority: Some(priority), ..self.terms.clone() }, ..self.clone() }
    }

    pub fn run<F>(&self, body: impl Fn() -> F + Send + Sync + 'static) -> Call
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        self.fetch(body)
    }

    /// As [`run`](Self::run), for a body that gives a value.
    pub fn fetch<T: Send + 'static, F>(&self, body: impl Fn() -> F + Send + Sync + 'static) -> Call<T>
    where
        F: Future<Output = Result<T, Fault>> + Send + 'static,
    {
        let call = (self.protect)(Arc::new(move || erase(body())), self.terms.clone());
        convert(call, |value| *value.downcast().expect("a fallback gives what the body does"))
    }

    /// A call that the case expects to make at most one attempt.
    pub fn once(&self, body: impl Future<Output = Outcome> + Send + 'static) -> Call {
        let body = Mutex::new(Some(body));
        self.run(move || body.lock().unwrap().take().expect("a second attempt"))
    }

    /// How many of `offered` instant calls succeed.
    pub async fn admitted(&self, offered: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..offered {
            admitted += usize::from(self.call(Ok(())).await.is_ok());
        }
        admitted
    }

    /// A call whose attempts take the script's next steps.
    pub fn play(&self, script: &Script) -> Call<usize> {
        let script = script.clone();
        self.fetch(move || script.attempt())
    }

    /// Such a call in a task of its own, which has run as far as it can without the clock.
    pub async fn spawn(&self, script: &Script) -> JoinHandle<Result<usize, Fault>> {
        let task = tokio::spawn(self.play(script));
        let_tasks_run().await;
        task
    }

    /// A call each of whose attempts ends at once with `outcome`.
    pub fn call(&self, outcome: Outcome) -> Call {
        self.script([outcome])
    }

    pub async fn calls(&self, count: usize, outcome: Outcome) {
        for _ in 0..count {
            let _ = self.call(outcome.clone()).await;
        }
    }

    /// A call whose attempts end with these outcomes in turn, and then with the last.
    pub fn script<const N: usize>(&self, outcomes: [Outcome; N]) -> Call {
        self.run(move || std::future::ready(outcomes[(attempt() as usize).min(N) - 1].clone()))
    }

    /// A call each of whose attempts ends with `outcome` after this long.
    pub fn slow(&self, latency: Duration, outcome: Outcome) -> Call {
        self.run(move || {
            let outcome = outcome.clone();
            tokio::time::sleep(latency).map(|()| outcome)
        })
    }

    pub fn hang(&self) -> Call {
        self.run(std::future::pending)
    }

    /// A call whose first attempt ends when told to. Any later attempt succeeds.
    pub async fn park(&self) -> Parked {
        Parked::under(|first| {
            let first = Mutex::new(Some(first));
            self.run(move || first.lock().unwrap().take().unwrap_or_else(|| async { Ok(()) }.boxed()))
        })
        .await
    }

    pub fn circuit(&self) -> CircuitHandle {
        self.registry.circuit(&self.name).unwrap()
    }

    pub fn state(&self) -> CircuitState {
        self.circuit().state()
    }

    /// The counted outcomes in the circuit's window, and the failures among them.
    pub fn window(&self) -> (u64, u64) {
        let CircuitSnapshot { calls, failures, .. } = self.circuit_snapshot();
        (calls, failures)
    }

    /// The bulkhead's slots in use, and its waiters.
    pub fn load(&self) -> (u64, u64) {
        self.registry.snapshot().bulkhead(&self.name).map(|bulkhead| (bulkhead.in_flight, bulkhead.queued)).unwrap()
    }

    pub fn circuit_snapshot(&self) -> CircuitSnapshot {
        self.registry.snapshot().circuit(&self.name).unwrap().clone()
    }

    pub fn slots(&self) -> BulkheadSnapshot {
        self.registry.snapshot().bulkhead(&self.name).unwrap().clone()
    }

    pub fn bucket(&self) -> RateLimitSnapshot {
        self.registry.snapshot().rate_limit(&self.name).unwrap().clone()
    }

    pub fn counts(&self) -> PolicySnapshot {
        self.registry.snapshot().policy(&self.name).unwrap().clone()
    }

    /// The backoffs that were decided on since the events were last taken.
    pub fn waits(&self) -> Vec<Duration> {
        let wait = |event| if let Event::Retry { wait, .. } = event { Some(wait) } else { None };
        self.events.take().into_iter().filter_map(wait).collect()
    }
}
