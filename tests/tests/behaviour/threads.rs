//! What each thread keeps for itself, its deadlines, counters and spare plans, never shows.

use std::future::pending;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use resilience::{Circuit, CircuitState, Event, Policy, Registry, RejectionKind};
use tests::{Outcome, TRANSIENT, call, calls, kind, ms, secs};
use tokio::runtime::Builder;

fn with_timeout(millis: u64) -> Policy {
    Policy::builder("timed").timeout(ms(millis)).build_in(Registry::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_no_longer_polled_delays_no_other_timeout() {
    let mut stalled = Box::pin(with_timeout(10).run(pending::<Outcome>));
    assert!(futures_util::poll!(&mut stalled).is_pending());

    let start = tokio::time::Instant::now();
    assert_eq!(kind(with_timeout(50).run(pending::<Outcome>).await), RejectionKind::TimedOut);
    assert_eq!(start.elapsed(), ms(50));
}

#[tokio::test(start_paused = true)]
async fn a_finished_call_leaves_no_timer_for_a_paused_clock_to_jump_to() {
    let start = tokio::time::Instant::now();
    with_timeout(60_000).run(|| tokio::task::yield_now().map(Outcome::Ok)).await.unwrap();
    let (send, receive) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        std::thread::sleep(ms(20));
        send.send(())
    });
    receive.await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn timeouts_in_any_order_fire_on_time_among_many_that_are_cancelled() {
    let mut random = fastrand::Rng::with_seed(1);
    let start = tokio::time::Instant::now();
    let cases = (0..2_000).map(|_| (random.u64(1..500), random.u64(1..500)));
    join_all(cases.map(async |(timeout, latency)| {
        let result = with_timeout(timeout).run(|| tokio::time::sleep(ms(latency)).map(Outcome::Ok)).await;
        assert_eq!(start.elapsed(), ms(timeout.min(latency)));
        assert!(timeout == latency || result.is_ok() == (latency < timeout));
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn timeouts_on_workers_all_fire_and_none_is_early() {
    let tasks = (0..1_000).map(|index| {
        tokio::spawn(async move {
            let (timeout, start) = (1 + index * 7 % 40, Instant::now());
            assert_eq!(kind(with_timeout(timeout).run(pending::<Outcome>).await), RejectionKind::TimedOut);
            assert!(start.elapsed() >= ms(timeout));
        })
    });
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
}

#[test]
fn a_call_that_outlives_its_runtime_times_out_on_the_next() {
    let runtime = || Builder::new_current_thread().enable_time().build().unwrap();
    let (mut call, start) = (Box::pin(with_timeout(50).run(pending::<Outcome>)), Instant::now());
    runtime().block_on(async { assert!(futures_util::poll!(&mut call).is_pending()) });
    assert_eq!(kind(runtime().block_on(call)), RejectionKind::TimedOut);
    assert!(start.elapsed() >= ms(50));
}

#[test]
fn counts_are_exact_with_more_threads_than_stripes() {
    const THREADS: usize = 150;
    let registry = Registry::new();
    let policy = Policy::builder("busy").circuit(Circuit::new().window(secs(3_600))).build_in(&registry).unwrap();
    let all_alive = Barrier::new(THREADS);
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                call(&policy, Ok(())).now_or_never().unwrap().unwrap();
                all_alive.wait();
                calls(&policy, 999, Ok(())).now_or_never().unwrap();
            });
        }
    });
    let snapshot = registry.snapshot();
    assert_eq!((snapshot.policies[0].succeeded, snapshot.circuits[0].calls), (150_000, 150_000));
}

#[tokio::test]
async fn a_registry_that_is_gone_has_dropped_its_listeners() {
    let (registry, witness) = (Registry::new(), Arc::new(()));
    let held = witness.clone();
    registry.on_event(move |_| drop(held.clone()));
    call(&Policy::builder("brief").circuit("brief").build_in(registry).unwrap(), Ok(())).await.unwrap();
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[tokio::test]
async fn a_slow_listener_takes_nothing_from_the_timeout_of_a_probe() {
    let registry = Registry::new();
    let circuit = Circuit::new().min_calls(1).open_for(ms(1));
    let policy = Policy::builder("probed").circuit(circuit).timeout(ms(1_000)).build_in(&registry).unwrap();
    registry.on_event(|event| {
        if matches!(event, Event::StateChanged { to: CircuitState::HalfOpen, .. }) {
            std::thread::sleep(ms(500));
        }
    });
    call(&policy, Err(TRANSIENT)).await.unwrap_err();
    tokio::time::sleep(ms(5)).await;
    let left = policy.run(|| async { Ok::<_, tests::Fault>(resilience::remaining()) }).await.unwrap();
    assert!(left > Some(ms(500)), "{left:?}");
}

#[test]
fn a_snapshot_from_a_runtime_with_another_clock_moves_neither_window_nor_break() {
    let paused = || Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (ours, behind, ahead, registry) = (paused(), paused(), paused(), Registry::new());
    let circuit = Circuit::new().min_calls(2).open_for(secs(30)).open_jitter(0.0);
    let policy = Policy::builder("watched").circuit(circuit).build_in(&registry).unwrap();
    ours.block_on(async {
        tokio::time::sleep(secs(100)).await;
        calls(&policy, 1, Err(TRANSIENT)).await;
    });
    ahead.block_on(async {
        tokio::time::sleep(secs(1_000)).await;
        registry.snapshot()
    });
    ours.block_on(calls(&policy, 1, Err(TRANSIENT)));
    behind.block_on(async { registry.snapshot() });
    assert_eq!(tests::rejection(ours.block_on(call(&policy, Ok(())))).retry_after(), Some(secs(30)));
}
