//! The `testing` feature.

use std::sync::Barrier;
use std::time::Duration;

use resilience::testing::{isolate, isolate_with_seed};
use resilience::{CircuitState, Event, Policy, RejectionKind, registry, resilient};
use tests::{Outcome, TRANSIENT, call, kind, secs};
use tokio::runtime::Builder;

#[resilient(circuit(name = "isolated", min_calls = 1000))]
async fn fetch(outcome: Outcome) -> Outcome {
    outcome
}

fn state() -> CircuitState {
    registry().circuit("isolated").unwrap().state()
}

#[test]
fn fifty_parallel_tests_on_one_circuit_name_see_only_their_own_calls() {
    const TESTS: usize = 50;
    let barrier = Barrier::new(TESTS);
    let test = |index: usize| {
        let mut builder =
            if index.is_multiple_of(5) { Builder::new_multi_thread() } else { Builder::new_current_thread() };
        let runtime = builder.worker_threads(2).enable_time().build().unwrap();
        let guard = runtime.block_on(async { isolate() });
        let trips = index.is_multiple_of(2);
        if trips {
            guard.trip("isolated");
        }
        // Every test has its registry before any calls, and keeps it until all have called.
        barrier.wait();
        let refused = runtime.block_on(async {
            let mut refused = 0;
            for _ in 0..=index {
                refused += usize::from(tokio::spawn(fetch(Ok(()))).await.unwrap().is_err());
            }
            (refused, state())
        });
        barrier.wait();
        let events = guard.events().iter().filter(|event| matches!(event, Event::Rejected { .. })).count();
        let (count, state) = if trips { (index + 1, CircuitState::Open) } else { (0, CircuitState::Closed) };
        assert_eq!((refused, events), ((count, state), count), "test {index}");
    };
    std::thread::scope(|scope| (0..TESTS).for_each(|index| drop(scope.spawn(move || test(index)))));
    assert_eq!(state(), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_tripped_circuit_recovers_and_each_step_is_an_event() {
    let guard = isolate();
    guard.trip("isolated");
    assert_eq!(kind(fetch(Ok(())).await), RejectionKind::CircuitOpen);
    tokio::time::sleep(secs(34)).await;
    assert_eq!(fetch(Ok(())).await, Ok(()));
    let change = |event| if let Event::StateChanged { to, .. } = event { Some(to) } else { None };
    let changes: Vec<_> = guard.events().into_iter().filter_map(change).collect();
    assert_eq!(changes, [CircuitState::Open, CircuitState::HalfOpen, CircuitState::Closed]);
}

#[tokio::test(start_paused = true)]
async fn a_trip_covers_keys_to_come_until_its_break_ends_or_it_is_reset() {
    let guard = isolate();
    let policy = Policy::builder("isolated.keyed").circuit("isolated").max_keys(3).build().unwrap();
    let keyed = |key: u32| policy.run(|| std::future::ready(Outcome::Ok(()))).key(key);
    assert_eq!(keyed(0).await, Ok(()));
    guard.trip("isolated");
    tokio::time::sleep(secs(20)).await;
    for key in 0..6 {
        assert_eq!(kind(keyed(key).await), RejectionKind::CircuitOpen, "{key}");
    }
    tokio::time::sleep(secs(11)).await;
    for key in 0..9 {
        assert_eq!(keyed(key).await, Ok(()), "{key}");
    }
    guard.trip("isolated");
    guard.registry().reset_all();
    assert_eq!(keyed(9).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn the_builder_shares_the_isolated_registry() {
    let guard = isolate();
    let policy = Policy::builder("isolated.built").circuit("isolated").build().unwrap();
    guard.trip("isolated");
    assert_eq!(kind(call(&policy, Ok(())).await), RejectionKind::CircuitOpen);
    drop(guard);
    assert!(registry().policy("isolated.built").is_none());
}

#[tokio::test(start_paused = true)]
async fn blocking_tasks_are_isolated_too() {
    let guard = isolate();
    guard.trip("isolated");
    assert_eq!(tokio::task::spawn_blocking(state).await.unwrap(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn isolations_nest() {
    let outer = isolate();
    outer.trip("isolated");
    let inner = isolate();
    assert_eq!(state(), CircuitState::Closed);
    drop(inner);
    assert_eq!(state(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn jitter_depends_only_on_the_seed() {
    #[resilient(retry(max = 5))]
    async fn fail() -> Outcome {
        Err(TRANSIENT)
    }
    async fn waits(seed: u64) -> Vec<Duration> {
        let guard = isolate_with_seed(seed);
        assert_eq!(fail().await, Err(TRANSIENT));
        let wait = |event| if let Event::Retry { wait, .. } = event { Some(wait) } else { None };
        guard.events().into_iter().filter_map(wait).collect()
    }
    let first = waits(1).await;
    assert_eq!(first.len(), 5);
    assert_eq!(waits(1).await, first);
    assert_ne!(waits(2).await, first);
}

#[tokio::test]
#[should_panic(expected = "there is no circuit `isolatde`")]
async fn tripping_a_misspelt_circuit_fails_the_test() {
    isolate().trip("isolatde");
}
