//! Higher calls go first, and take the places of lower ones in a full queue.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, poll, stream};
use resilience::Priority::{self, High, Low, Normal};
use resilience::RejectionKind::{BulkheadFull, RateLimited};
use resilience::{Bulkhead, Policy, PolicyBuilder, RateLimit, Registry, Retry};
use tests::{Call, Fault, Load, Outcome, Subject, both, kind, let_tasks_run, ms, rejection, secs, timed};
use tokio::time::sleep;

/// Makes the calls in order, at one moment. Each ends after so many milliseconds: `Ok` if it was served.
async fn ends<const N: usize>(calls: [Call; N]) -> Vec<Result<u128, u128>> {
    let end = |(result, took): (Outcome, Duration)| result.map(|()| took.as_millis()).map_err(|_| took.as_millis());
    join_all(calls.map(|call| tokio::spawn(timed(call)))).await.into_iter().map(|task| end(task.unwrap())).collect()
}

/// Calls that take 100 ms.
async fn offer<const N: usize>(subject: &Subject, priorities: [Priority; N]) -> Vec<Result<u128, u128>> {
    ends(priorities.map(|priority| subject.priority(priority).slow(ms(100), Ok(())))).await
}

/// The calls, and those of them that were shed, from the lowest priority up.
fn counts(subject: &Subject) -> Vec<(u64, u64)> {
    subject.counts().priorities.iter().map(|one| (one.calls, one.shed)).collect()
}

both! {
    #[policy(bulkhead(concurrency = 1))]
    #[takes(priority)]
    async fn slots_go_by_priority_and_then_by_age(subject: Subject) {
        let ends = offer(&subject, [Low, Low, Normal, High, Normal, High]).await;
        assert_eq!(ends, [100, 600, 400, 200, 500, 300].map(Ok));
    }

    #[policy(bulkhead(concurrency = 1, queue = 3))]
    #[takes(priority)]
    async fn a_full_queue_drops_its_lowest_newest_waiter_and_never_an_equal(subject: Subject) {
        let ends = offer(&subject, [Low, Low, Low, Normal, High, Low]).await;
        assert_eq!(ends, [Ok(100), Ok(400), Err(0), Ok(300), Ok(200), Err(0)]);
        let ends = offer(&subject, [Low, Normal, Normal, Low, High, High, High, High]).await;
        assert_eq!(ends, [Ok(100), Err(0), Err(0), Err(0), Ok(200), Ok(300), Ok(400), Err(0)]);

        assert_eq!(counts(&subject), [(6, 3), (3, 2), (5, 1)]);
        assert_eq!((subject.counts().rejected_as(BulkheadFull), subject.load()), (6, (0, 0)));
    }

    #[policy(bulkhead(concurrency = 3, queue = 2), rate_limit(rate = 5, max_wait = "1s"))]
    #[takes(priority)]
    async fn low_may_use_all_of_an_idle_limit(subject: Subject) {
        offer(&subject, [High; 5]).await;
        sleep(secs(1)).await;
        assert_eq!(offer(&subject, [Low; 5]).await, [100, 100, 100, 200, 200].map(Ok));
    }

    #[policy(bulkhead(concurrency = 1, queue = 1), rate_limit(rate = 10, per = "1h"), circuit, retry)]
    #[takes(priority)]
    async fn a_displaced_call_gets_its_tokens_back_and_is_neither_retried_nor_a_failure(subject: Subject) {
        assert_eq!(offer(&subject, [Normal, Low, High]).await, [Ok(100), Err(0), Ok(200)]);
        assert_eq!((subject.bucket().tokens.floor(), subject.window(), subject.counts().retries), (8.0, (2, 0), 0));
    }

    #[policy(bulkhead(concurrency = 1, queue = 1))]
    #[takes(priority)]
    async fn a_waiter_that_is_displaced_while_nobody_polls_it_hears_of_that_later(subject: Subject) {
        let (holder, mut low) = (subject.park().await, subject.priority(Low).call(Ok(())));
        assert!(poll!(&mut low).is_pending());
        let high = tokio::spawn(subject.priority(High).call(Ok(())));
        let_tasks_run().await;
        assert_eq!(subject.load(), (1, 1));
        holder.cancel().await;
        assert_eq!((high.await.unwrap(), kind(low.await), subject.load()), (Ok(()), BulkheadFull, (0, 0)));
    }

    #[policy(rate_limit(rate = 1, max_wait = "3s"))]
    #[takes(priority)]
    async fn the_queue_for_tokens_is_full_at_max_wait_and_drops_its_lowest_newest_waiter(subject: Subject) {
        let ends = offer(&subject, [Low, Low, Low, Normal, High, Low]).await;
        assert_eq!(ends, [Ok(100), Ok(3100), Err(0), Ok(2100), Ok(1100), Err(0)]);
        assert_eq!(counts(&subject), [(4, 2), (1, 0), (1, 0)]);
    }

    #[policy(rate_limit(rate = 1, burst = 3, max_wait = "4s"))]
    #[takes(priority, cost)]
    async fn a_costly_call_displaces_as_many_as_it_must_and_they_learn_when_to_come_back(subject: Subject) {
        subject.cost(3).calls(1, Ok(())).await;
        let lower = [Normal, Normal, Low, Low].map(|priority| tokio::spawn(subject.priority(priority).call(Ok(()))));
        let_tasks_run().await;
        assert_eq!(timed(subject.priority(High).cost(3).call(Ok(()))).await, (Ok(()), secs(3)));
        let mut lower = join_all(lower).await.into_iter().map(Result::unwrap);
        assert_eq!(lower.next(), Some(Ok(())));
        let refusals = Vec::from_iter(lower.map(rejection).map(|refusal| (refusal.kind(), refusal.retry_after())));
        assert_eq!(refusals, [(RateLimited, Some(secs(5))); 3]);
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "1s"), bulkhead(concurrency = 1), patience = "forever")]
    #[takes(priority)]
    async fn a_circuit_lets_its_highest_waiter_go_first(subject: Subject) {
        subject.calls(1, Err(tests::TRANSIENT)).await;
        let ends = offer(&subject, [Low, High]).await;
        assert_eq!(ends[0].unwrap(), ends[1].unwrap() + 100);
    }

    #[policy(bulkhead)]
    #[takes(priority)]
    async fn there_are_no_counts_by_priority_while_all_calls_are_normal(subject: Subject) {
        offer(&subject, [Normal; 2]).await;
        assert_eq!(counts(&subject), []);
        subject.priority(High).calls(1, Err(tests::FATAL)).await;
        assert_eq!(counts(&subject), [(0, 0), (2, 0), (1, 0)]);
    }
}

/// A handler, and a worker with endless patience, that share their states.
fn pair(shared: impl Fn(PolicyBuilder) -> PolicyBuilder) -> [Subject; 2] {
    let registry = Registry::seeded(1);
    [Policy::builder("handler"), Policy::builder("worker").patience(Duration::MAX)]
        .map(|builder| Subject::built(shared(builder), &registry))
}

#[tokio::test(start_paused = true)]
async fn a_patient_waiter_stands_behind_its_equals_and_is_never_displaced() {
    let [handler, worker] = pair(|policy| policy.bulkhead(Bulkhead::new().name("db").concurrency(1).queue(2)));
    let calls =
        [(&handler, Low), (&worker, Low), (&worker, High), (&handler, Normal), (&handler, Low), (&handler, High)];
    let ends = ends(calls.map(|(subject, priority)| subject.priority(priority).slow(ms(100), Ok(())))).await;
    assert_eq!(ends, [Ok(100), Ok(500), Ok(300), Ok(400), Err(0), Ok(200)]);
}

#[tokio::test(start_paused = true)]
async fn a_patient_call_leaves_no_tokens_for_lower_ones() {
    let [handler, worker] = pair(|policy| policy.rate_limit(RateLimit::new().name("api").rate(1).burst(4)));
    handler.priority(Low).calls(1, Ok(())).await;
    assert_eq!(offer(&worker, [High; 3]).await, [Ok(100); 3]);
}

#[tokio::test(start_paused = true)]
async fn high_has_the_whole_queue_of_an_adaptive_bulkhead_that_has_shortened_it() {
    let subject = Subject::build(|policy| policy.bulkhead(Bulkhead::new().adaptive(true).queue(10)));
    Load::steady(3_000, 1_000).offer(|_| subject.slow(ms(20), Err(tests::TRANSIENT))).await;
    assert_eq!(subject.slots().limit, 1);
    let _holder = subject.park().await;
    for (priority, queued) in [(Normal, 1), (High, 10)] {
        let mut calls = join_all((0..20).map(|_| subject.priority(priority).call(Ok(()))));
        assert!(poll!(&mut calls).is_pending());
        assert_eq!(subject.load(), (1, queued));
    }
}

/// The priority that an inner call is counted under, when `nest` makes it within a `High` one.
async fn inherited(nest: impl Fn(Subject) -> Call + Send + Sync + 'static) -> Vec<Priority> {
    let [outer, inner] = [(); 2].map(|()| Subject::build(|policy| policy.timeout(secs(9))));
    let nested = inner.clone();
    outer.priority(High).run(move || nest(nested.clone())).await.unwrap();
    inner.counts().priorities.iter().filter(|one| one.calls > 0).map(|one| one.priority).collect()
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_inherits_a_priority_unless_it_has_its_own() {
    assert_eq!(inherited(|inner| inner.call(Ok(()))).await, [High]);
    assert_eq!(inherited(|inner| inner.priority(Low).call(Ok(()))).await, [Low]);
    let through_others = |inner: Subject| {
        let middle = Subject::build(|policy| policy.retry(Retry::new()));
        middle.run(move || {
            let inner = inner.clone();
            resilience::with_deadline(secs(1), Retry::new().run(move || inner.call(Ok(())))).map(Result::unwrap)
        })
    };
    assert_eq!(inherited(through_others).await, [High]);
}

#[tokio::test]
async fn our_tasks_and_threads_carry_a_priority_and_tokios_do_not() {
    assert_eq!(inherited(|inner| resilience::spawn(inner.call(Ok(()))).map(Result::unwrap).boxed()).await, [High]);
    let in_thread = |inner: Subject| {
        resilience::spawn_blocking(move || inner.policy().blocking(|| Ok(())).call()).map(Result::unwrap).boxed()
    };
    assert_eq!(inherited(in_thread).await, [High]);
    assert_eq!(inherited(|inner| tokio::spawn(inner.call(Ok(()))).map(Result::unwrap).boxed()).await, []);
}

#[tokio::test(start_paused = true)]
async fn an_inherited_priority_decides_who_has_the_place() {
    let (outer, inner) = (Subject::build(|policy| policy.timeout(secs(9))), Subject::build(one_place));
    let nested = inner.clone();
    let high = outer.priority(High).run(move || nested.slow(ms(100), Ok(())));
    let ends = ends([inner.slow(ms(100), Ok(())), inner.slow(ms(100), Ok(())), high]).await;
    assert_eq!(ends, [Ok(100), Err(0), Ok(200)]);
}

fn one_place(policy: PolicyBuilder) -> PolicyBuilder {
    policy.bulkhead(Bulkhead::new().concurrency(1).queue(1))
}

#[tokio::test(start_paused = true)]
async fn streams_and_blocking_calls_take_a_priority() {
    let subject = Subject::build(one_place);
    let items = subject.policy().stream(|| async { Ok(stream::iter([Outcome::Ok(())])) }).priority(Low);
    assert_eq!(items.collect::<Vec<_>>().await, [Ok(())]);
    assert_eq!(subject.policy().blocking(|| Ok::<_, Fault>(())).priority(High).call(), Ok(()));
    assert_eq!(counts(&subject), [(1, 0), (0, 0), (1, 0)]);
}
