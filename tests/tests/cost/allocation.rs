//! A successful call allocates nothing, and a circuit's memory does not grow.

use std::cell::Cell;
use std::future::{poll_fn, ready};
use std::task::Poll;

use allocation_counter::measure;
use futures_util::FutureExt;
use resilience::{Bulkhead, Circuit, Policy, Registry, Replicas, Retry, resilient};
use tests::{Outcome, TRANSIENT, call, secs};

#[resilient(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
async fn standard_stack(id: u64) -> Outcome {
    if id == 0 { Err(TRANSIENT) } else { Ok(()) }
}

#[resilient(circuit, retry, bulkhead, timeout = "1m", deadline = "2m", fallback = |error| ready(Err(error)))]
async fn everything(id: u64) -> Outcome {
    if id == 0 { Err(TRANSIENT) } else { Ok(()) }
}

#[resilient(circuit, key = id)]
async fn numbered(id: u128) -> Outcome {
    Ok(())
}

struct Client<const REGION: u8>;

impl<const REGION: u8> Client<REGION> {
    #[resilient(circuit, retry, bulkhead)]
    async fn fetch() -> Outcome {
        Ok(())
    }
}

/// The allocations of a thousand calls, after one that sets up what this thread needs.
fn allocations<F: Future<Output = Outcome>>(call: impl Fn() -> F) -> u64 {
    let run = |count| (0..count).for_each(|_| assert_eq!(call().now_or_never(), Some(Ok(()))));
    run(1);
    measure(|| run(1_000)).count_total
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_successful_call_allocates_nothing() {
    let builder = Policy::builder("orders").circuit("orders").retry(Retry::new()).bulkhead(Bulkhead::new());
    let policy = builder.timeout(secs(60)).deadline(secs(120)).build_in(Registry::new()).unwrap();
    assert_eq!(allocations(|| Box::pin(ready(Ok(())))), 1_000, "the counter works");
    assert_eq!(allocations(|| standard_stack(1)), 0);
    assert_eq!(allocations(|| everything(1)), 0);
    assert_eq!(allocations(|| async { Client::<1>::fetch().await.and(Client::<2>::fetch().await) }), 0);
    assert_eq!(allocations(|| policy.run(|| ready(Ok(()))).fallback(|error| ready(Err(error)))), 0);
    assert_eq!(allocations(|| policy.run_once(ready(Ok(())))), 0);
    assert_eq!(allocations(|| policy.run(|| standard_stack(1))), 0);
    assert_eq!(allocations(|| numbered(u128::MAX)), 0);
    assert_eq!(allocations(|| policy.run(|| ready(Ok(()))).key(7)), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn neither_outcomes_nor_rebuilds_leave_memory_behind() {
    let registry = Registry::new();
    let build = |min_calls| Policy::builder("orders").circuit(Circuit::new().min_calls(min_calls)).build_in(&registry);
    let churn = |rounds: u32| {
        for round in 0..rounds {
            let policy = build(1_000_000 + round).unwrap();
            for outcome in [Ok(()), Err(TRANSIENT)].into_iter().cycle().take(50) {
                assert_eq!(call(&policy, outcome.clone()).now_or_never(), Some(outcome));
            }
        }
    };
    let (warm_up, long_run) = (measure(|| churn(200)), measure(|| churn(1_000)));
    assert!(long_run.bytes_current < warm_up.bytes_current / 4, "{warm_up:?} then {long_run:?}");
}

#[test]
fn inline_retries_and_blocking_calls_allocate_nothing() {
    #[resilient(circuit, retry, bulkhead, patience = "forever")]
    fn plain() -> Outcome {
        Ok(())
    }
    let policy = Policy::builder("sdk").circuit("sdk").retry(Retry::new()).build_in(Registry::new()).unwrap();
    let counts = [
        allocations(|| Retry::new().max(5).run(|| ready(Ok(()))).when(|_| true)),
        allocations(|| Retry::new().run_with((), |state| ready((Ok(()), state)))),
        allocations(|| ready(Retry::new().blocking(|| Ok(())).call())),
        allocations(|| ready(plain())),
        allocations(|| ready(policy.blocking(|| Ok(())).call())),
    ];
    assert_eq!(counts, [0; 5]);
}

#[test]
fn a_pick_allocates_nothing() {
    #[resilient(circuit, retry, bulkhead)]
    async fn fetch(replicas: &Replicas<u64>) -> Outcome {
        replicas.pick().map(drop).map_err(Into::into)
    }
    for count in [3, 1_000] {
        let replicas = Replicas::new("hosts", (0..count).map(|number| (number.to_string(), number)));
        let counts = [
            allocations(|| fetch(&replicas)),
            allocations(|| Retry::new().run(|| fetch(&replicas))),
            allocations(|| ready(replicas.pick().map(drop).map_err(Into::into))),
        ];
        assert_eq!(counts, [0; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_calls_that_wait_at_once_allocate_nothing() {
    const CALLS: usize = 250;
    let builder = Policy::builder("orders").circuit("orders").bulkhead(Bulkhead::new().concurrency(1_000));
    let policy = builder.build_in(Registry::new()).unwrap();
    let (is_answered, mut calls) = (Cell::new(false), Vec::with_capacity(CALLS));
    let body = || poll_fn(|_| if is_answered.get() { Poll::Ready(Outcome::Ok(())) } else { Poll::Pending });
    let mut round = || {
        is_answered.set(false);
        calls.extend((0..CALLS).map(|_| policy.run(body)));
        assert!((0..2).all(|_| calls.iter_mut().all(|call| call.now_or_never().is_none())));
        is_answered.set(true);
        assert!(calls.iter_mut().all(|call| call.now_or_never() == Some(Ok(()))));
        calls.clear();
    };
    round();
    assert_eq!(measure(round).count_total, 0);
}

#[test]
fn an_inline_retry_that_has_failed_leaves_no_memory_behind() {
    let fail = || assert_eq!(Retry::new().max(0).blocking(|| Outcome::Err(TRANSIENT)).call(), Err(TRANSIENT));
    fail();
    assert_eq!(measure(fail).bytes_current, 0);
}

#[test]
fn a_policy_with_a_circuit_takes_about_4_kb() {
    let registry = Registry::new();
    let held = measure(|| {
        for number in 0..1_000 {
            let policy =
                Policy::builder(format!("policy-{number}")).circuit(Circuit::new()).build_in(&registry).unwrap();
            assert_eq!(call(&policy, Ok(())).now_or_never(), Some(Ok(())));
        }
    });
    // Three of its parts have two pointers for each thread that can own a stripe, and there are at least four such.
    let threads = (std::thread::available_parallelism().unwrap().get() + 2).next_power_of_two().min(64);
    assert!(held.bytes_current / 1_000 <= 4_000 + 48 * (threads as i64 - 4), "{held:?}");
}
