//! What is retried, and what the caller gets.

mod backoff;
mod blips;
mod budget;
mod held_back;
mod outages;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use resilience::RejectionKind::{BulkheadFull, TimedOut};
use resilience::{Bulkhead, Policy, Registry, Retry, StopReason, Verdict, resilient};
use tests::{
    CONFLICT, FATAL, Fault, PERMANENT, Parked, Recorder, Subject, TRANSIENT, attempt, both, kind, let_tasks_run, ms,
    panics, secs, timed,
};
use tokio::time::sleep;

const NOT_SENT: Fault = Fault::Judged(Verdict::transient().not_sent());

both!(
    #[policy(retry)]
    async fn by_default_a_call_runs_four_times_and_gives_the_last_error(subject: Subject) {
        assert_eq!(
            subject.script([Err(TRANSIENT), Err(TRANSIENT), Err(TRANSIENT), Err(CONFLICT)]).await,
            Err(CONFLICT)
        );
        let counts = subject.counts();
        assert_eq!((counts.attempts, counts.retries, counts.retries_stopped_by(StopReason::Exhausted)), (4, 3, 1));
    }

    #[policy(retry(max = 0))]
    async fn a_max_of_zero_runs_once(subject: Subject) {
        assert_eq!(timed(subject.script([Err(TRANSIENT), Ok(())])).await, (Err(TRANSIENT), ms(0)));
    }

    #[policy(retry)]
    async fn only_transient_errors_and_conflicts_are_retried(subject: Subject) {
        assert_eq!(subject.script([Err(TRANSIENT), Err(CONFLICT), Ok(())]).await, Ok(()));
        assert_eq!(subject.script([Err(PERMANENT), Ok(())]).await, Err(PERMANENT));
        assert_eq!(subject.script([Err(FATAL), Ok(())]).await, Err(FATAL));
    }

    #[policy(retry(idempotent = false), timeout = "1s")]
    async fn what_is_not_idempotent_is_retried_only_if_it_was_not_sent(subject: Subject) {
        assert_eq!(subject.script([Err(TRANSIENT), Ok(())]).await, Err(TRANSIENT));
        assert_eq!(kind(subject.hang().await), TimedOut);
        assert_eq!(subject.counts().retries_stopped_by(StopReason::NotRepeatable), 2);
        assert_eq!(subject.script([Err(NOT_SENT), Ok(())]).await, Ok(()));
        assert_eq!(subject.script([Err(NOT_SENT), Err(TRANSIENT), Ok(())]).await, Err(TRANSIENT));
    }

    #[policy(retry(backoff = "constant", jitter = 0.0))]
    async fn two_concurrent_calls_each_have_their_own_attempt_count(subject: Subject) {
        let seen = Recorder::default();
        let call = |name: char, latency: u64| {
            let seen = seen.clone();
            subject.run(move || {
                let seen = seen.clone();
                async move {
                    sleep(ms(latency)).await;
                    seen.push(format!("{name}{}", attempt()));
                    Err(TRANSIENT)
                }
            })
        };
        assert_eq!(tokio::join!(call('a', 10), call('b', 130)), (Err(TRANSIENT), Err(TRANSIENT)));
        assert_eq!(seen.take().join(" "), "a1 a2 b1 a3 a4 b2 b3 b4");
        assert_eq!(resilience::attempt(), None);
    }

    #[policy(retry(max = 50, delay = "0s"))]
    async fn retries_without_delay_let_other_tasks_run(subject: Subject) {
        let done = Arc::new(AtomicBool::new(false));
        let flag = done.clone();
        let call =
            tokio::spawn(subject.run(move || std::future::ready(flag.load(SeqCst).then_some(()).ok_or(TRANSIENT))));
        tokio::spawn(async move { done.store(true, SeqCst) });
        assert_eq!(call.await.unwrap(), Ok(()));
        assert_eq!(subject.counts().attempts, 2);
    }

    #[policy(retry, bulkhead(concurrency = 1, queue = 0))]
    async fn a_backoff_holds_no_slot_and_a_refusal_is_not_retried(subject: Subject) {
        let call = tokio::spawn(subject.call(Err(TRANSIENT)));
        let_tasks_run().await;
        let holder = subject.park().await;
        assert!(holder.has_started());

        let (refused, took) = timed(subject.run(panics)).await;
        assert_eq!((kind(refused), took), (BulkheadFull, ms(0)));
        assert_eq!(kind(call.await.unwrap()), BulkheadFull);
        assert_eq!(subject.counts().retries, 1);
    }

    #[policy(retry)]
    async fn a_call_that_is_dropped_in_its_backoff_makes_no_more_attempts(subject: Subject) {
        assert!(tokio::time::timeout(ms(50), subject.call(Err(TRANSIENT))).await.is_err());
        sleep(secs(60)).await;
        let counts = subject.counts();
        assert_eq!((counts.calls, counts.cancelled, counts.attempts), (1, 1, 1));
    }
);

#[tokio::test(start_paused = true)]
async fn a_backoff_holds_no_failed_result() {
    #[resilient(retry)]
    async fn fail(connection: &Arc<()>) -> Result<(), Arc<()>> {
        Err(connection.clone())
    }
    let isolation = resilience::testing::isolate();
    let connection = Arc::new(());
    let policy = Policy::builder("built").retry(Retry::new()).build().unwrap();
    let built = policy.run(|| async { Err::<(), _>(connection.clone()) }).classify(|_| Verdict::transient());
    let mut calls = std::pin::pin!(async { tokio::join!(fail(&connection), built.on_reject(|_| Arc::default())) });

    assert!(futures_util::poll!(&mut calls).is_pending());
    assert_eq!((isolation.events().len(), Arc::strong_count(&connection)), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn run_once_never_repeats_its_future() {
    let policy = Policy::builder("upload").retry(Retry::new()).timeout(secs(1)).build_in(Registry::new()).unwrap();
    assert_eq!(timed(policy.run_once(async { Err::<(), _>(NOT_SENT) })).await, (Err(NOT_SENT), ms(0)));
    let (cut, took) = timed(policy.run_once(std::future::pending::<tests::Outcome>())).await;
    assert_eq!((kind(cut), took), (TimedOut, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn nothing_of_a_refused_call_runs() {
    let full = Bulkhead::new().concurrency(1).queue(0);
    let policy = Policy::builder("upload").bulkhead(full).build_in(Registry::new()).unwrap();
    let _holder = Parked::new(&policy).await;
    assert_eq!(kind(policy.run_once(panics()).await), BulkheadFull);
    assert_eq!(kind(policy.run(|| -> std::future::Ready<tests::Outcome> { panic!("called") }).await), BulkheadFull);
}
