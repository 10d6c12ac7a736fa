//! Threads that fail, hang, panic, nest and cancel at random, while the policy is rebuilt and its circuit steered.
//!
//! `STORM_SECONDS` sets how long it runs, and `STORM_SEED` what the callers choose.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::Either::{Left, Right};
use futures_util::future::{join, join_all, select};
use resilience::{Bulkhead, Circuit, CircuitState, Counts, Policy, RateLimit, Registry, Retry, resilient};
use tests::{CONFLICT, FATAL, Fault, Outcome, PERMANENT, TRANSIENT, call, ms, secs};
use tokio::task::yield_now;
use tokio::time::sleep;

struct Leaving<'a>(&'a AtomicU64);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

const MOST_SLOTS: u32 = 6;

#[derive(Default)]
struct Seen {
    at_work: AtomicU64,
    most_at_work: AtomicU64,
    attempts: AtomicU64,
    succeeded: AtomicU64,
    failed: AtomicU64,
    rejected: AtomicU64,
    cancelled: AtomicU64,
}

struct Storm {
    policy: Policy,
    /// On the same circuit and bulkhead.
    nested: Policy,
    seen: Seen,
}

fn define(random: &mut Rng) -> Policy {
    let circuit = Circuit::new().min_calls(random.u32(1..30)).probes(random.u32(1..4)).open_for(ms(1));
    let counts = random.choice([Counts::Attempts, Counts::Calls]).unwrap();
    let builder = Policy::builder("storm")
        .circuit(circuit.window(ms(random.u64(5..500))).counts(counts))
        .retry(Retry::new().max(2).delay(Duration::from_micros(random.u64(0..2) * 100)))
        .bulkhead(Bulkhead::new().concurrency(random.u32(1..=MOST_SLOTS)).queue(random.u32(0..16)).max_wait(ms(3)));
    let limit = RateLimit::new().rate(random.choice([5_000, 500_000]).unwrap()).burst(200);
    let builder = builder.rate_limit(limit.max_wait(ms(random.u64(0..2) * 3)));
    builder.timeout(ms(2)).deadline(ms(6)).build().unwrap()
}

async fn yields(count: u32) {
    for _ in 0..count {
        yield_now().await;
    }
}

impl Storm {
    /// What the bulkhead limits.
    async fn work(&self, length: u32) -> Outcome {
        self.seen.most_at_work.fetch_max(self.seen.at_work.fetch_add(1, SeqCst) + 1, SeqCst);
        let _leaving = Leaving(&self.seen.at_work);
        if length == 0 {
            std::future::pending().await
        } else {
            yields(length % 4).await
        }
        Ok(())
    }

    async fn body(&self, seed: u64) -> Outcome {
        self.seen.attempts.fetch_add(1, SeqCst);
        let mut random = Rng::with_seed(seed + u64::from(resilience::attempt().unwrap()));
        let [first, second] = [(); 2].map(|()| random.u32(0..200));
        if random.u32(0..5) == 0 {
            let _ = join(self.nested.run_once(self.work(first)), self.nested.run_once(self.work(second))).await;
        } else {
            self.work(first).await?;
        }
        match random.usize(0..20) {
            index @ 0..4 => Err([TRANSIENT, PERMANENT, FATAL, CONFLICT][index].clone()),
            // Unlike `panic!`, this prints nothing.
            4 => resume_unwind(Box::new(())),
            _ => Ok(()),
        }
    }

    #[resilient(policy = "storm")]
    async fn annotated(&self, seed: u64) -> Outcome {
        self.body(seed).await
    }

    async fn call_until(self: Arc<Self>, end: Instant, mut random: Rng) {
        while Instant::now() < end {
            let seed = random.u64(..1 << 60);
            let call =
                if random.bool() { self.annotated(seed).boxed() } else { self.policy.run(|| self.body(seed)).boxed() };
            let patience =
                if random.u32(0..4) == 0 { yields(random.u32(0..6)).boxed() } else { std::future::pending().boxed() };
            let count = match select(AssertUnwindSafe(call).catch_unwind(), patience).await {
                Right(_) => &self.seen.cancelled,
                Left((Ok(Ok(())), _)) => &self.seen.succeeded,
                Left((Ok(Err(Fault::Rejected(_))), _)) => &self.seen.rejected,
                Left((Ok(Err(_)), _)) => &self.seen.failed,
                Left((Err(panic), _)) if panic.is::<()>() => &self.seen.failed,
                Left((Err(panic), _)) => resume_unwind(panic),
            };
            count.fetch_add(1, SeqCst);
            yield_now().await;
        }
    }
}

async fn meddle_until(end: Instant, registry: &Registry, mut random: Rng) {
    let circuit = registry.circuit("storm").unwrap();
    while Instant::now() < end {
        match random.u32(0..12) {
            0 => circuit.force_open(),
            1 => circuit.force_closed(),
            2..6 => circuit.reset(),
            6..9 => drop(define(&mut random)),
            _ => drop(registry.snapshot()),
        }
        sleep(ms(2)).await;
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn after_a_storm_every_permit_is_back_and_every_count_adds_up() {
    let (registry, mut random) = (resilience::registry(), Rng::with_seed(setting("STORM_SEED", 1)));
    let nested = Policy::builder("storm.nested").circuit("storm").bulkhead("storm").build().unwrap();
    let storm = Arc::new(Storm { policy: define(&mut random), nested, seen: Seen::default() });
    let end = Instant::now() + secs(setting("STORM_SECONDS", 1));
    let callers: Vec<_> = (0..12).map(|_| tokio::spawn(storm.clone().call_until(end, random.fork()))).collect();
    meddle_until(end, &registry, random).await;
    join_all(callers).await.into_iter().for_each(Result::unwrap);

    let (snapshot, seen) = (registry.snapshot(), &storm.seen);
    let (counts, bulkhead) = (snapshot.policy("storm").unwrap(), snapshot.bulkhead("storm").unwrap());
    let counted = [counts.attempts, counts.succeeded, counts.failed, counts.rejected, counts.cancelled];
    println!("{counts:?}");
    assert_eq!(
        counted,
        [&seen.attempts, &seen.succeeded, &seen.failed, &seen.rejected, &seen.cancelled].map(|n| n.load(SeqCst))
    );
    assert!(!counted.contains(&0), "the storm missed a kind of ending: {counted:?}");
    assert_eq!((bulkhead.in_flight, bulkhead.queued, snapshot.rate_limit("storm").unwrap().queued), (0, 0, 0));
    assert!(seen.most_at_work.load(SeqCst) <= MOST_SLOTS.into());

    // With so long a break, a probe's slot that was lost would not be given to another.
    let patient = Circuit::new().open_for(secs(3_600)).min_calls(u32::MAX).probes(1);
    Policy::builder("storm").circuit(patient).bulkhead(Bulkhead::new().concurrency(1).queue(0)).build().unwrap();
    if registry.circuit("storm").unwrap().state() != CircuitState::HalfOpen {
        registry.reset_all();
    }
    assert_eq!(call(&storm.policy, Ok(())).await, Ok(()));
}
