//! Patient calls in the queues for slots and tokens.

use resilience::{Bulkhead, Policy, RateLimit, Registry, RejectionKind};
use std::time::Duration;
use tests::{Load, Subject, both, hinted, kind, let_tasks_run, ms, secs, timed};
use tokio::time::sleep;

both! {
    #[policy(circuit, retry, bulkhead, patience = "forever")]
    async fn ten_thousand_joined_calls_all_succeed_and_keep_every_slot_busy(subject: Subject) {
        let (results, took) = timed(futures_util::future::join_all((0..10_000).map(|_| subject.slow(ms(200), Ok(()))))).await;
        assert!(results.iter().all(Result::is_ok));
        assert_eq!(took, secs(20));
    }

    #[policy(rate_limit(rate = 100), patience = "forever")]
    async fn a_batch_goes_at_the_rate(subject: Subject) {
        let (losses, took) = timed(Load::batch(2_100).losses(|_| subject.call(Ok(())))).await;
        assert_eq!((losses, took), (vec![], secs(20)));
    }

    #[policy(rate_limit(rate = 1), patience = "2s")]
    async fn tokens_that_cannot_come_within_patience_are_refused_at_once(subject: Subject) {
        let results = Load::batch(4).offer(|_| subject.call(Ok(()))).await;
        assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, true, true, false]);
    }

    #[policy(rate_limit(rate = 100), patience = "forever")]
    async fn a_pause_that_the_server_asked_for_is_waited_out(subject: Subject) {
        subject.calls(1, Err(hinted(secs(30)))).await;
        assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), secs(30)));
    }

    #[policy(bulkhead(concurrency = 1, max_wait = "2s"), patience = "3s")]
    async fn patience_begins_where_max_wait_ends(subject: Subject) {
        let _holder = subject.park().await;
        let (result, waited) = timed(subject.call(Ok(()))).await;
        assert_eq!((kind(result), waited), (RejectionKind::BulkheadFull, secs(5)));
    }
}

/// A handler, and a worker with endless patience, that share their states.
fn pair(shared: impl Fn(resilience::PolicyBuilder) -> resilience::PolicyBuilder) -> [Subject; 2] {
    let registry = Registry::seeded(1);
    [Policy::builder("handler"), Policy::builder("worker").patience(Duration::MAX)]
        .map(|builder| Subject::built(shared(builder), &registry))
}

#[tokio::test(start_paused = true)]
async fn a_backlog_takes_no_place_in_the_queue_and_stands_behind_a_handler() {
    let [handler, worker] = pair(|policy| policy.bulkhead(Bulkhead::named("db").concurrency(1).queue(1)));
    (0..100).for_each(|_| drop(tokio::spawn(worker.slow(secs(1), Ok(())))));
    let_tasks_run().await;
    assert_eq!((handler.registry.snapshot().bulkhead("db").unwrap().queued, worker.counts().patient_waiters), (0, 99));
    assert_eq!(timed(handler.call(Ok(()))).await, (Ok(()), secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_for_tokens_stands_behind_a_handler() {
    let [handler, worker] =
        pair(|policy| policy.rate_limit(RateLimit::named("api").rate(10).burst(1).max_wait(ms(200))));
    (0..100).for_each(|_| drop(tokio::spawn(worker.call(Ok(())))));
    let_tasks_run().await;
    assert_eq!(timed(handler.call(Ok(()))).await, (Ok(()), ms(100)));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_leaves_tokens_for_a_handler_that_cannot_wait_and_uses_the_rest() {
    let [handler, worker] = pair(|policy| policy.rate_limit(RateLimit::named("api").rate(20)));
    handler.call(Ok(())).await.unwrap();
    (0..1_000).for_each(|_| drop(tokio::spawn(worker.call(Ok(())))));
    assert_eq!(Load::steady(100, 10).losses(|_| handler.call(Ok(()))).await, []);
    sleep(ms(101)).await;
    // The burst and ten seconds' worth, less the handler's calls and the half of the burst that is spared.
    assert_eq!(worker.counts().succeeded, 20 + 200 - 101 - 10);
}
