//! Random policies under random trouble, as they fared when the simulation last approved of them. The plain models leave
//! out the rules that were tuned there: the budget, the breaks, stalls, the learned hedge and the choice of replicas.
//!
//! If a change moves these figures, check it with the simulation, and record them with `UPDATE_EXPECT=1`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use expect_test::{ExpectFile, expect_file};
use fastrand::Rng;
use futures_util::future::join_all;
use resilience::{
    Bulkhead, Circuit, Counts, Hedge, Policy, PolicyBuilder, Priority, RateLimit, Registry, Replicas, Retry,
};
use tests::{CONFLICT, FATAL, Fault, HOUR, Outcome, PERMANENT, TRANSIENT, hinted, ms, secs};
use tokio::time::{Instant, sleep, timeout};

const CALLS: u32 = 300;

fn pick<T: Clone, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.u32(..N as u32) as usize].clone()
}

/// What a server does with a share of its requests, for a while.
#[derive(Clone)]
struct Trouble {
    share: f64,
    latency: Duration,
    outcome: Outcome,
}

/// Its trouble changes with each period, and it is well in the first.
struct Server {
    latency: Duration,
    period: Duration,
    began: Instant,
    troubles: [Trouble; 5],
    rng: Mutex<Rng>,
}

impl Server {
    fn new(latency: Duration, period: Duration, rng: &mut Rng) -> Self {
        let troubles = std::array::from_fn(|index| {
            let quick = |fault: Fault| (ms(1), Err(fault));
            let (latency, outcome) = match rng.u8(..12) {
                0..3 => quick(TRANSIENT),
                3 => (4 * latency, Err(TRANSIENT)),
                4..6 => (HOUR, Ok(())),
                6..9 => (pick(rng, [3, 8, 30]) * latency, Ok(())),
                _ => quick(pick(rng, [PERMANENT, PERMANENT, CONFLICT, FATAL, hinted(ms(300)), hinted(secs(40))])),
            };
            let share = if index == 0 { 0.0 } else { pick(rng, [0.0, 0.0, 0.05, 0.3, 0.6, 1.0, 1.0]) };
            Trouble { share, latency, outcome }
        });
        Self { latency, period, began: Instant::now(), troubles, rng: Mutex::new(rng.fork()) }
    }

    async fn serve(&self) -> Outcome {
        let period = self.began.elapsed().div_duration_f64(self.period) as usize;
        let [luck, spread] = [(); 2].map(|()| self.rng.lock().unwrap().f64());
        let trouble = self.troubles.get(period).filter(|trouble| luck < trouble.share);
        let (latency, outcome) =
            trouble.map_or((self.latency, Ok(())), |trouble| (trouble.latency, trouble.outcome.clone()));
        sleep(latency.mul_f64(0.5 + spread)).await;
        outcome
    }
}

/// Adds each option by chance, but for `retry` and `hedge`.
fn with_limits(mut policy: PolicyBuilder, latency: Duration, rng: &mut Rng) -> PolicyBuilder {
    let circuit = Circuit::new();
    let circuits = [
        circuit,
        circuit,
        circuit,
        circuit.counts(Counts::Calls),
        circuit.slow_after(5 * latency),
        circuit.open_for(secs(1)),
    ];
    if rng.u8(..5) > 0 {
        policy = policy.circuit(pick(rng, circuits));
    }
    if rng.bool() {
        policy = policy.bulkhead(Bulkhead::new().concurrency(pick(rng, [3, 12, 20])).adaptive(rng.u8(..4) == 0));
    }
    if rng.u8(..4) == 0 {
        policy = policy.rate_limit(RateLimit::new().rate(pick(rng, [5, 60])).max_wait(pick(rng, [ms(0), ms(500)])));
    }
    if rng.u8(..3) == 0 {
        policy = policy.timeout(6 * latency);
    }
    if rng.u8(..3) == 0 {
        policy = policy.deadline(pick(rng, [8, 40]) * latency);
    }
    if rng.u8(..4) == 0 {
        policy = policy.patience(pick(rng, [secs(2), secs(60)]));
    }
    policy
}

type Repeats = fn(PolicyBuilder, Duration, &mut Rng) -> PolicyBuilder;

async fn run(seed: u64, repeats: Repeats, servers: usize) -> String {
    let (registry, rng) = (Registry::seeded(seed), &mut Rng::with_seed(seed));
    let (latency, gap) = (pick(rng, [ms(4), ms(40)]), pick(rng, [ms(3), ms(20), ms(150), ms(900)]));
    let policy = repeats(with_limits(Policy::builder("recorded"), latency, rng), latency, rng);
    let policy = policy.build_in(&registry).unwrap();
    let members =
        Vec::from_iter((0..servers).map(|name| (name.to_string(), Server::new(latency, gap * CALLS / 6, rng))));
    let (server, replicas) =
        (Arc::new(Server::new(latency, gap * CALLS / 6, rng)), Replicas::new_in(&registry, "set", members));
    let replicas = if rng.u8(..4) == 0 { replicas.in_order() } else { replicas };

    let mut calls = Vec::new();
    for _ in 0..CALLS {
        sleep(gap.mul_f64(2.0 * rng.f64())).await;
        let (policy, server, replicas) = (policy.clone(), server.clone(), replicas.clone());
        let priority = pick(rng, [Priority::Low, Priority::Normal, Priority::Normal, Priority::High]);
        let gives_up_after = if rng.u8(..20) == 0 { 12 * latency } else { secs(200) };
        calls.push(tokio::spawn(async move {
            let request = || async { if servers == 0 { server.serve().await } else { replicas.pick()?.serve().await } };
            let began = Instant::now();
            let _ = timeout(gives_up_after, policy.run(request).priority(priority)).await;
            began.elapsed()
        }));
    }
    let took: Duration = join_all(calls).await.into_iter().map(Result::unwrap).sum();

    let snapshot = registry.snapshot();
    let policy = snapshot.policy("recorded").unwrap();
    let circuit = snapshot.circuit("recorded").map_or([0; 2], |circuit| [circuit.state_changes, circuit.outages]);
    let counts = [policy.succeeded, policy.failed, policy.rejected, policy.attempts, policy.retries + policy.hedges];
    let shed = policy.priorities.iter().map(|priority| priority.shed);
    let replicas = snapshot.replica_sets[0].replicas.iter().flat_map(|replica| [replica.attempts, replica.ejections]);
    let figures = counts.into_iter().chain(circuit).chain(shed).chain(replicas).map(|figure| format!("{figure:5}"));
    format!("{seed:4} {:9}{}\n", took.as_millis(), String::from_iter(figures))
}

fn assert_recorded(file: ExpectFile, seeds: std::ops::Range<u64>, repeats: Repeats, servers: usize) {
    const HEAD: &str = "seed, ms of all calls, succeeded, failed, rejected, attempts, repeats, the circuit's changes and \
        outages, shed by priority, and each replica's attempts and ejections\n";
    let rows = seeds.map(|seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run(seed, repeats, servers))
    });
    file.assert_eq(&[HEAD.to_owned()].into_iter().chain(rows).collect::<String>());
}

fn retries(policy: PolicyBuilder, _: Duration, rng: &mut Rng) -> PolicyBuilder {
    policy.retry(Retry::new().max(pick(rng, [1, 3, 3, 10])))
}

fn hedges(policy: PolicyBuilder, latency: Duration, rng: &mut Rng) -> PolicyBuilder {
    policy.hedge(pick(rng, [Hedge::new(), Hedge::new().max(2), Hedge::new().after(2 * latency).max(2)]))
}

#[test]
fn retries_go_as_recorded() {
    assert_recorded(expect_file!["recorded/retries.txt"], 0..100, retries, 0);
}

#[test]
fn hedges_go_as_recorded() {
    assert_recorded(expect_file!["recorded/hedges.txt"], 100..140, hedges, 0);
}

#[test]
fn replicas_are_picked_as_recorded() {
    let either: Repeats = |policy, latency, rng| {
        if rng.u8(..4) == 0 { hedges(policy, latency, rng) } else { retries(policy, latency, rng) }
    };
    assert_recorded(expect_file!["recorded/replicas.txt"], 200..280, either, 3);
}
