//! Each feature through each interface, under other loads than one task whose calls succeed: many spawned tasks,
//! failures and full queues.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures_util::{TryStreamExt, stream};
use resilience::tower::PolicyLayer;
use resilience::{Bulkhead, Circuit, Hedge, Policy, PolicyBuilder, RateLimit, Retry, resilient};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};
use tower::{Layer, Service, service_fn};

use crate::contender::leak;
use crate::timing::lower_quartile;
use crate::work::{DEADLINE, RATE, TIMEOUT};

pub const NAME: &str = "load";

const ROUNDS: usize = 7;
const CALLS: u32 = 64_000;
/// Worker threads, where 0 is a current-thread runtime, and tasks.
const LOADS: [(usize, u32); 5] = [(0, 1), (0, 64), (2, 1), (2, 64), (2, 640)];
const FEW_SLOTS: u32 = 8;

static KEYS: LazyLock<Vec<String>> = LazyLock::new(|| (0..10_000).map(|id| format!("tenant-{id}")).collect());

#[derive(Clone, Copy)]
enum Shape {
    Unprotected,
    /// A wait with a time limit for one of tokio's permits.
    Semaphore,
    /// With the share of attempts that fail.
    Call(f64),
    /// With the number of keys.
    Keyed(usize),
    Hedged,
    LearnedHedge,
    /// With the number of items.
    Stream(usize),
}

#[derive(Clone, Copy)]
enum Interface {
    Builder,
    Attribute,
    Layer,
}

type Define = fn(PolicyBuilder) -> PolicyBuilder;

const SCENARIOS: &[(&str, Shape, Define)] = &[
    ("no policy", Shape::Unprotected, |policy| policy),
    ("standard stack", Shape::Call(0.0), standard),
    ("standard stack, 1% failures", Shape::Call(0.01), standard),
    ("standard stack, 50% failures", Shape::Call(0.5), standard),
    ("standard stack, open circuit", Shape::Call(1.0), |policy| {
        standard(policy).circuit(Circuit::new().failure_ratio(0.5))
    }),
    ("standard stack, queueing for 8 slots", Shape::Call(0.0), |policy| {
        standard(policy).bulkhead(slots(FEW_SLOTS).queue(1_000))
    }),
    ("tokio, queueing for 8 permits", Shape::Semaphore, |policy| policy),
    ("standard stack, full queue", Shape::Call(0.0), |policy| standard(policy).bulkhead(slots(FEW_SLOTS).queue(8))),
    ("standard stack, 1,000 keys", Shape::Keyed(1_000), standard),
    ("standard stack, 10,000 keys", Shape::Keyed(10_000), standard),
    ("standard stack, stream of one item", Shape::Stream(1), standard),
    ("standard stack, stream of 100 items", Shape::Stream(100), standard),
    ("standard stack, `slow_after`", Shape::Call(0.0), |policy| {
        standard(policy).circuit(Circuit::new().slow_after(TIMEOUT))
    }),
    ("standard stack, `window_calls`", Shape::Call(0.0), |policy| {
        standard(policy).circuit(Circuit::new().window_calls(100))
    }),
    ("standard stack, `adaptive`", Shape::Call(0.0), |policy| {
        standard(policy).bulkhead(Bulkhead::new().adaptive(true))
    }),
    ("full", Shape::Call(0.0), |policy| standard(policy).timeout(TIMEOUT).deadline(DEADLINE)),
    ("hedge", Shape::Hedged, |policy| policy.hedge(Hedge::new().after(TIMEOUT))),
    ("hedge, learned", Shape::LearnedHedge, |policy| policy.hedge(Hedge::new())),
    ("rate limit", Shape::Call(0.0), |policy| policy.rate_limit(RateLimit::new().rate(RATE))),
    ("rate limit, exceeded", Shape::Call(0.0), |policy| policy.rate_limit(RateLimit::new().rate(100))),
];

/// Retries don't wait, the circuit stays closed and every task gets a slot, so that only our own work is timed.
fn standard(policy: PolicyBuilder) -> PolicyBuilder {
    let circuit = Circuit::new().failure_ratio(1.0).min_calls(100);
    policy.retry(Retry::new().delay(Duration::ZERO)).circuit(circuit).bulkhead(slots(1_000))
}

fn slots(concurrency: u32) -> Bulkhead {
    Bulkhead::new().concurrency(concurrency)
}

impl Shape {
    fn interfaces(self) -> &'static [Interface] {
        match self {
            Self::Unprotected | Self::Semaphore | Self::Stream(_) => &[Interface::Builder],
            _ => &[Interface::Builder, Interface::Attribute, Interface::Layer],
        }
    }

    fn failures(self) -> f64 {
        if let Self::Call(failures) = self { failures } else { 0.0 }
    }
}

pub fn report() {
    println!("\nLower quartile of ns per call, for all tasks together, over {ROUNDS} interleaved rounds.");
    println!("Each attempt yields to the scheduler once. Three figures are the builder, the attribute and tower.\n");
    let heads =
        LOADS.map(|(workers, tasks)| format!("{} × {tasks}", if workers == 0 { "current" } else { "2 workers" }));
    println!("| Work | {} |\n|---|{}", heads.join(" | "), "--:|".repeat(LOADS.len()));
    for &(name, shape, define) in SCENARIOS {
        let cells = LOADS.map(|(workers, tasks)| {
            let policy = leak(define(Policy::builder(NAME)).build().expect("a valid policy"));
            resilience::registry().reset_all();
            cell(&runtime(workers), policy, shape, tasks)
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn runtime(workers: usize) -> Runtime {
    let runtime = match workers {
        0 => Builder::new_current_thread().enable_time().build(),
        _ => Builder::new_multi_thread().worker_threads(workers).enable_time().build(),
    };
    runtime.expect("a tokio runtime")
}

fn cell(runtime: &Runtime, policy: &'static Policy, shape: Shape, tasks: u32) -> String {
    let mut samples = vec![Vec::new(); shape.interfaces().len()];
    for _ in 0..ROUNDS {
        for (&interface, samples) in shape.interfaces().iter().zip(&mut samples) {
            let start = Instant::now();
            runtime.block_on(async {
                JoinSet::from_iter((0..tasks).map(|_| task(policy, shape, interface, CALLS / tasks))).join_all().await
            });
            samples.push(start.elapsed().as_nanos() as f64 / f64::from(CALLS));
        }
    }
    Vec::from_iter(samples.into_iter().map(|samples| format!("{:.0}", lower_quartile(samples)))).join(" / ")
}

async fn task(policy: &'static Policy, shape: Shape, interface: Interface, calls: u32) {
    let layer = PolicyLayer::idempotent(policy.clone());
    let layer = if let Shape::Keyed(keys) = shape { layer.key(move |_| any_key(keys).into()) } else { layer };
    let mut service = layer.layer(service_fn(attempt));
    for _ in 0..calls {
        let result = match (interface, shape) {
            (Interface::Builder, _) => through_builder(policy, shape).await,
            (Interface::Attribute, Shape::Keyed(keys)) => keyed(any_key(keys)).await,
            (Interface::Attribute, Shape::Hedged) => hedged().await,
            (Interface::Attribute, Shape::LearnedHedge) => hedged_as_learned().await,
            (Interface::Attribute, _) => annotated(shape.failures()).await,
            (Interface::Layer, _) => service.call(shape.failures()).await,
        };
        // Refusals are part of these loads, but must not make a task hog its worker.
        if result.is_err() {
            tokio::task::consume_budget().await;
        }
    }
}

async fn through_builder(policy: &Policy, shape: Shape) -> io::Result<()> {
    static PERMITS: Semaphore = Semaphore::const_new(FEW_SLOTS as usize);
    match shape {
        Shape::Unprotected => attempt(0.0).await,
        Shape::Semaphore => {
            let _permit = tokio::time::timeout(DEADLINE, PERMITS.acquire()).await?;
            attempt(0.0).await
        }
        Shape::Call(_) | Shape::Hedged | Shape::LearnedHedge => policy.run(|| attempt(shape.failures())).await,
        Shape::Keyed(keys) => policy.run(|| attempt(0.0)).key(any_key(keys)).await,
        Shape::Stream(items) => {
            let open = || async { attempt(0.0).await.map(|()| stream::iter((0..items).map(Ok))) };
            policy.stream(open).try_fold((), |(), _| async { Ok(()) }).await
        }
    }
}

#[resilient(policy = "load")]
async fn annotated(failures: f64) -> io::Result<()> {
    attempt(failures).await
}

#[resilient(policy = "load", key = tenant)]
async fn keyed(tenant: &str) -> io::Result<()> {
    attempt(0.0).await
}

#[resilient(hedge)]
async fn hedged_as_learned() -> io::Result<()> {
    attempt(0.0).await
}

#[resilient(hedge(after = TIMEOUT))]
async fn hedged() -> io::Result<()> {
    attempt(0.0).await
}

fn any_key(keys: usize) -> &'static str {
    &KEYS[fastrand::usize(..keys)]
}

async fn attempt(failures: f64) -> io::Result<()> {
    yield_now().await;
    if fastrand::f64() < failures { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
}
