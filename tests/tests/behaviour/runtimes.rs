//! Other runtimes than one on paused time: several, real ones, and none.

use std::future::pending;
use std::sync::Barrier;
use std::time::Instant;

use futures_util::FutureExt;
use resilience::CircuitState::{Closed, HalfOpen, Open};
use resilience::RejectionKind::{CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Bulkhead, Circuit, Policy, PolicyBuilder, Registry, Retry, resilient};
use tests::{Outcome, Subject, TRANSIENT, kind, ms, rejection, secs};
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn build(define: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::built(define(Policy::builder("orders")), &Registry::new())
}

#[test]
fn one_circuit_serves_two_runtimes_in_turn() {
    #[resilient(circuit(min_calls = 1, open_for = "10s", open_jitter = 0.0), bulkhead(concurrency = 1), timeout = "1s")]
    async fn annotated(outcome: Outcome) -> Outcome {
        sleep(ms(10)).await;
        outcome
    }
    paused().block_on(async { assert_eq!(annotated(Err(TRANSIENT)).await, Err(TRANSIENT)) });
    paused().block_on(async {
        assert_eq!(kind(annotated(Ok(())).await), CircuitOpen);
        sleep(secs(10)).await;
        assert_eq!(annotated(Ok(())).await, Ok(()));
    });
}

#[test]
fn when_the_clock_goes_back_a_break_has_no_more_than_its_length_left() {
    let subject = build(|b| b.circuit(Circuit::new().min_calls(1).open_for(secs(10)).open_jitter(0.0)));
    paused().block_on(async {
        sleep(secs(86_400)).await;
        subject.calls(1, Err(TRANSIENT)).await;
    });
    paused().block_on(async {
        assert!(rejection(subject.call(Ok(())).await).retry_after().unwrap() <= secs(10));
        sleep(secs(10)).await;
        assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
    });
}

#[test]
fn when_the_clock_goes_back_a_hung_probe_still_gives_way() {
    let subject = build(|b| b.circuit(Circuit::new().min_calls(1)));
    let first = paused();
    let _probe = first.block_on(async {
        subject.calls(1, Err(TRANSIENT)).await;
        sleep(secs(86_400)).await;
        subject.park().await
    });
    paused().block_on(async {
        assert_eq!((kind(subject.call(Ok(())).await), subject.state()), (CircuitOpen, HalfOpen));
        sleep(secs(30)).await;
        assert_eq!(subject.call(Ok(())).await, Ok(()));
    });
}

#[test]
fn when_the_clock_goes_back_windows_still_slide_and_budgets_refill() {
    let subject = build(|b| b.circuit(Circuit::new().min_calls(5)).retry(Retry::new()));
    paused().block_on(async {
        sleep(secs(86_400)).await;
        subject.calls(20, Ok(())).await;
        subject.calls(1, Err(TRANSIENT)).await;
    });
    paused().block_on(async {
        assert_eq!((subject.window(), subject.counts().budget), ((24, 4), Some(97.0)));
        // Reading moves nothing, so it takes a call to see the new clock.
        subject.calls(1, Err(tests::FATAL)).await;
        sleep(secs(60)).await;
        assert_eq!((subject.window(), subject.counts().budget), ((0, 0), Some(100.0)));
    });
}

#[test]
fn a_runtime_that_shuts_down_gives_back_its_calls_slots() {
    let subject = build(|b| b.bulkhead(Bulkhead::new().concurrency(1)));
    let runtime = paused();
    let _calls = runtime.block_on(async { [subject.park().await, subject.park().await] });
    assert_eq!(subject.load(), (1, 1));
    drop(runtime);
    assert_eq!(subject.load(), (0, 0));
}

/// The only test that waits outside a runtime, since the warning comes once in a process.
#[test]
fn a_runtime_without_timers_gives_tokios_panic_only_when_a_call_must_wait_and_loses_no_permit() {
    let subject = build(|b| b.circuit("orders").retry(Retry::new()).bulkhead(Bulkhead::new().concurrency(1)));
    let timed = Subject::built(Policy::builder("timed").bulkhead("orders").timeout(secs(1)), &subject.registry);
    let assert_panics = async |call| {
        let panic = tokio::spawn(call).await.map(drop::<Outcome>).unwrap_err();
        assert!(panic.to_string().contains("timers are disabled"), "{panic}");
    };
    Builder::new_current_thread().build().unwrap().block_on(async {
        assert_eq!(timed.call(Ok(())).await, Ok(()));
        assert_panics(timed.hang()).await;
        assert_panics(subject.call(Err(TRANSIENT))).await;
        let holder = subject.park().await;
        assert_panics(subject.call(Ok(()))).await;
        assert_eq!((holder.finish(Ok(())).await, subject.load()), (Ok(()), (0, 0)));
        assert_eq!(subject.window(), (2, 1));
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_the_real_clock_no_timeout_deadline_or_backoff_is_early() {
    #[resilient(timeout = "3ms")]
    async fn hang() -> Outcome {
        pending().await
    }
    let with_deadline = build(|b| b.deadline(ms(3)));
    let with_retry = build(|b| b.retry(Retry::new().max(1).delay(ms(3)).jitter(0.0)));
    for _ in 0..20 {
        let calls = [hang().boxed(), with_deadline.hang(), with_retry.call(Err(TRANSIENT))];
        let [cut, late, failed] = calls.map(|call| tokio::spawn(tests::timed(call)));
        let [cut, late, failed] = [cut.await, late.await, failed.await].map(Result::unwrap);
        assert!([cut.1, late.1, failed.1].iter().all(|took| *took >= ms(3)), "{cut:?} {late:?} {failed:?}");
        assert_eq!((kind(cut.0), kind(late.0), failed.0), (TimedOut, DeadlineExceeded, Err(TRANSIENT)));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_the_real_clock_a_break_lasts_its_length_and_a_window_empties() {
    let subject = build(|b| b.circuit(Circuit::new().min_calls(1).open_for(ms(30)).window(ms(300))));
    let start = Instant::now();
    subject.calls(1, Err(TRANSIENT)).await;
    assert_eq!(subject.state(), Open);
    while let Err(refused) = subject.call(Ok(())).await {
        sleep(rejection::<()>(Err(refused)).retry_after().unwrap()).await;
    }
    assert!(start.elapsed() >= ms(30));

    subject.calls(100, Ok(())).await;
    sleep(ms(300)).await;
    assert_eq!((subject.state(), subject.window()), (Closed, (0, 0)));
}

#[test]
fn more_threads_than_cores_lose_no_count() {
    const THREADS: u64 = 150;
    let subject = build(|b| b.circuit(Circuit::new().window(secs(3_600))).bulkhead(Bulkhead::new().concurrency(150)));
    for wave in 1..=2 {
        let all_alive = Barrier::new(THREADS as usize);
        std::thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    let first = subject.call(Ok(())).now_or_never();
                    all_alive.wait();
                    assert_eq!((first, subject.calls(99, Ok(())).now_or_never()), (Some(Ok(())), Some(())));
                });
            }
        });
        let calls = wave * THREADS * 100;
        assert_eq!((subject.counts().succeeded, subject.window(), subject.load()), (calls, (calls, 0), (0, 0)));
    }
}
