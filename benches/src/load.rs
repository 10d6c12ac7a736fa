//! Each feature under other loads than one task whose calls succeed: many spawned tasks, failures and full queues.

use std::io;
use std::time::{Duration, Instant};

use futures_util::{TryStreamExt, stream};
use resilience::{Bulkhead, Circuit, Hedge, Policy, PolicyBuilder, RateLimit, Registry, Retry};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, yield_now};

use crate::timing::median;
use crate::work::{DEADLINE, RATE, TIMEOUT};

pub const NAME: &str = "load";

const ROUNDS: usize = 7;
const CALLS: u32 = 64_000;
/// Worker threads, where 0 is a current-thread runtime, and tasks.
const LOADS: [(usize, u32); 5] = [(0, 1), (0, 64), (2, 1), (2, 64), (2, 640)];

#[derive(Clone, Copy)]
enum Shape {
    Unprotected,
    /// With the share of attempts that fail.
    Call(f64),
    Keyed,
    Stream,
}

type Define = fn(PolicyBuilder) -> PolicyBuilder;

const SCENARIOS: &[(&str, Shape, Define)] = &[
    ("no policy", Shape::Unprotected, |policy| policy),
    ("card", Shape::Call(0.0), card),
    ("card, 1% failures", Shape::Call(0.01), card),
    ("card, 50% failures", Shape::Call(0.5), card),
    ("card, open circuit", Shape::Call(1.0), |policy| card(policy).circuit(Circuit::new().failure_ratio(0.5))),
    ("card, queueing for 8 slots", Shape::Call(0.0), |policy| card(policy).bulkhead(slots(8).queue(1_000))),
    ("card, full queue", Shape::Call(0.0), |policy| card(policy).bulkhead(slots(8).queue(8))),
    ("card, 1,000 keys", Shape::Keyed, card),
    ("card, stream of one item", Shape::Stream, card),
    ("card, `slow_after`", Shape::Call(0.0), |policy| card(policy).circuit(Circuit::new().slow_after(TIMEOUT))),
    ("card, `window_calls`", Shape::Call(0.0), |policy| card(policy).circuit(Circuit::new().window_calls(100))),
    ("card, `adaptive`", Shape::Call(0.0), |policy| card(policy).bulkhead(Bulkhead::new().adaptive(true))),
    ("full", Shape::Call(0.0), |policy| card(policy).timeout(TIMEOUT).deadline(DEADLINE)),
    ("hedge", Shape::Call(0.0), |policy| policy.hedge(Hedge::new().after(TIMEOUT))),
    ("rate limit", Shape::Call(0.0), |policy| policy.rate_limit(RateLimit::new().rate(RATE))),
];

/// Retries don't wait, the circuit stays closed and every task gets a slot, so that only our own work is timed.
fn card(policy: PolicyBuilder) -> PolicyBuilder {
    let circuit = Circuit::new().failure_ratio(1.0).min_calls(100);
    policy.retry(Retry::new().delay(Duration::ZERO)).circuit(circuit).bulkhead(slots(1_000))
}

fn slots(concurrency: u32) -> Bulkhead {
    Bulkhead::new().concurrency(concurrency)
}

pub fn report() {
    println!(
        "\nMedian ns per call, for all tasks together, over {ROUNDS} rounds. Each attempt yields to the scheduler once.\n"
    );
    let heads =
        LOADS.map(|(workers, tasks)| format!("{} × {tasks}", if workers == 0 { "current" } else { "2 workers" }));
    println!("| Work | {} |\n|---|{}", heads.join(" | "), "--:|".repeat(LOADS.len()));
    for &(name, shape, define) in SCENARIOS {
        let cells = LOADS.map(|(workers, tasks)| {
            let policy = define(Policy::builder(NAME)).build_in(Registry::new()).expect("a valid policy");
            let runtime = match workers {
                0 => Builder::new_current_thread().enable_time().build(),
                _ => Builder::new_multi_thread().worker_threads(workers).enable_time().build(),
            };
            let runtime = runtime.expect("a tokio runtime");
            format!("{:.0}", median((0..ROUNDS).map(|_| nanos_per_call(&runtime, &policy, shape, tasks)).collect()))
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn nanos_per_call(runtime: &Runtime, policy: &Policy, shape: Shape, tasks: u32) -> f64 {
    let keys: &[String] = Vec::from_iter((0..1_000).map(|id| format!("tenant-{id}"))).leak();
    let start = Instant::now();
    runtime.block_on(async {
        let task = |policy: Policy| async move {
            for _ in 0..CALLS / tasks {
                // Refusals are part of these loads, but must not make a task hog its worker.
                if call(&policy, shape, keys).await.is_err() {
                    tokio::task::consume_budget().await;
                }
            }
        };
        JoinSet::from_iter((0..tasks).map(|_| task(policy.clone()))).join_all().await
    });
    start.elapsed().as_nanos() as f64 / f64::from(CALLS)
}

async fn call(policy: &Policy, shape: Shape, keys: &[String]) -> io::Result<()> {
    match shape {
        Shape::Unprotected => attempt(0.0).await,
        Shape::Call(failures) => policy.run(|| attempt(failures)).await,
        Shape::Keyed => policy.run(|| attempt(0.0)).key(&keys[fastrand::usize(..keys.len())]).await,
        Shape::Stream => {
            policy
                .stream(|| async { attempt(0.0).await.map(|()| stream::iter([Ok(())])) })
                .try_fold((), |(), ()| async { Ok(()) })
                .await
        }
    }
}

async fn attempt(failures: f64) -> io::Result<()> {
    yield_now().await;
    if fastrand::f64() < failures { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
}
