//! Injected errors and latency.

use std::time::Duration;

use resilience::RejectionKind::{CircuitOpen, DeadlineExceeded, Injected, TimedOut};
use resilience::testing::isolate;
use resilience::{Chaos, Policy, Registry, Retry, resilient};
use tests::{HANG, Outcome, Script, Subject, both, call, kind, ms, secs, timed};

/// Which of 1,000 calls fail, and which are delayed.
async fn pattern(chaos: Chaos) -> (Vec<bool>, Vec<bool>) {
    let policy = Policy::builder("unseeded").chaos(chaos).build_in(Registry::new()).unwrap();
    let mut calls = Vec::new();
    for _ in 0..1000 {
        calls.push(timed(call(&policy, Ok(()))).await);
    }
    calls.into_iter().map(|(result, took)| (result.is_err(), !took.is_zero())).unzip()
}

fn count(struck: &[bool]) -> usize {
    struck.iter().filter(|struck| **struck).count()
}

both!(
    #[policy(chaos(error_ratio = 1.0), retry, circuit(consecutive_failures = 4))]
    async fn an_injected_error_skips_the_body_and_is_retried_and_counted(subject: Subject) {
        let script = Script::new([(0, Ok(()))]);
        assert_eq!(kind(subject.play(&script).await), Injected);
        assert_eq!((script.starts(), subject.counts().attempts, subject.circuit_snapshot().failures), (vec![], 4, 4));
        assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
    }

    #[policy(chaos(latency = "1s"), bulkhead, circuit(slow_after = "1s"))]
    async fn injected_latency_holds_a_slot_and_is_slow(subject: Subject) {
        let delayed = subject.park().await;
        assert_eq!((delayed.has_started(), subject.slots().in_flight), (false, 1));
        delayed.cancel().await;
        assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), secs(1)));
        assert_eq!(
            (subject.circuit_snapshot().calls, subject.circuit_snapshot().slow, subject.slots().in_flight),
            (1, 1, 0)
        );
    }

    #[policy(chaos(latency = "250ms"), hedge(after = "100ms", max = 4))]
    async fn an_attempt_that_chaos_delays_is_hedged_like_any_slow_one(subject: Subject) {
        let script = Script::new([(HANG, Ok(())), (HANG, Ok(())), (HANG, Ok(())), (HANG, Ok(())), (0, Ok(()))]);
        assert_eq!((subject.play(&script).await, script.starts()), (Ok(4), vec![250, 350, 450, 550, 650]));
    }
);

#[tokio::test(start_paused = true)]
async fn chaos_without_a_fault_is_inert() {
    let (failed, delayed) = pattern(Chaos::new().seed(1).latency_ratio(1.0)).await;
    assert_eq!((count(&failed), count(&delayed)), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn each_fault_strikes_its_share_and_a_seed_repeats_the_choice() {
    let chaos = |seed| Chaos::new().error_ratio(0.2).latency(ms(5)).latency_ratio(0.5).seed(seed);
    let (failed, delayed) = pattern(chaos(0)).await;
    assert!((160..240).contains(&count(&failed)) && (450..550).contains(&count(&delayed)));
    assert_ne!(pattern(chaos(1)).await.0, failed);
    assert_eq!(pattern(chaos(0)).await, (failed, delayed));
}

#[tokio::test(start_paused = true)]
async fn an_injected_error_is_transient_to_an_enclosing_call_and_reaches_the_fallback() {
    let inner = Subject::build(|p| p.chaos(Chaos::new().error_ratio(1.0)));
    let outer = Subject::build(|p| p.retry(Retry::new()));
    assert_eq!(outer.policy().run(|| inner.call(Ok(()))).fallback(|_| async { Ok(()) }).await, Ok(()));
    assert_eq!(inner.counts().rejected_as(Injected), 4);
}

#[tokio::test(start_paused = true)]
async fn injected_latency_runs_into_the_timeout_and_the_deadline() {
    let endless = || Chaos::new().latency(Duration::MAX);
    let cases = [
        (Subject::build(|p| p.chaos(endless()).timeout(secs(1))), TimedOut),
        (Subject::build(|p| p.chaos(endless()).deadline(secs(1))), DeadlineExceeded),
        (Subject::build(|p| p.chaos(Chaos::new().latency(ms(600))).timeout(secs(1))), TimedOut),
    ];
    for (subject, expected) in cases {
        let script = Script::new([(600, Ok(()))]);
        let (result, took) = timed(subject.play(&script)).await;
        assert_eq!((kind(result), took), (expected, secs(1)));
    }
}

#[tokio::test(start_paused = true)]
async fn chaos_is_switched_on_and_off_live() {
    let subject = Subject::build(|p| p.timeout(secs(1)));
    subject.rebuild(|p| p.timeout(secs(1)).chaos(Chaos::new().error_ratio(1.0)));
    assert_eq!(subject.admitted(10).await, 0);
    subject.rebuild(|p| p.timeout(secs(1)));
    assert_eq!(subject.admitted(10).await, 10);
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_ends() {
    let subject = Subject::build(|p| p.chaos(Chaos::new().latency(Duration::MAX)));
    tokio::time::sleep(secs(1)).await;
    assert_eq!(subject.admitted(2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn chaos_delays_and_fails_a_function_without_running_it() {
    #[resilient(chaos(error_ratio = 1.0, latency = "1s"), retry(max = 1, delay = "0s"))]
    async fn fetch(runs: &mut u32) -> Outcome {
        *runs += 1;
        Ok(())
    }
    let (_isolation, mut runs) = (isolate(), 0);
    let (result, took) = timed(fetch(&mut runs)).await;
    assert_eq!((kind(result), took, runs), (Injected, secs(2), 0));
}
