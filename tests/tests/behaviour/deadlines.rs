//! A deadline that is the caller's: `.deadline(left)` on a call, and `with_deadline`.

use std::future::{pending, ready};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use resilience::RejectionKind::{DeadlineExceeded, TimedOut};
use resilience::{Bulkhead, Circuit, CircuitState, Classify, Hedge, PolicyBuilder, Retry, remaining, with_deadline};
use tests::{Fault, HOUR, Outcome, Subject, TRANSIENT, attempt, both, kind, ms, panics, rejection, secs, timed};
use tokio::time::sleep;

fn guarded(more: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::build(|policy| more(policy.circuit(Circuit::new()).bulkhead(Bulkhead::new().concurrency(1))))
}

async fn hang(subject: &Subject, left: Duration) -> Outcome {
    subject.policy().run(pending).deadline(left).await
}

#[tokio::test(start_paused = true)]
async fn a_calls_own_deadline_ends_it_on_time_and_is_not_counted() {
    let policies: [fn(PolicyBuilder) -> _; 4] = [
        |policy| policy,
        |policy| policy.retry(Retry::new()),
        |policy| policy.deadline(ms(101)),
        |policy| policy.hedge(Hedge::new().after(ms(10))).bulkhead(Bulkhead::new().concurrency(5)),
    ];
    for subject in policies.map(guarded) {
        for _ in 0..30 {
            let (cut, took) = timed(hang(&subject, ms(100))).await;
            let cut = rejection(cut);
            assert_eq!((cut.kind(), cut.may_have_run(), took), (DeadlineExceeded, true, ms(100)));
            assert!(!cut.classify().is_failure(), "nor does a call around it count it");
        }
        assert_eq!((subject.state(), subject.window(), subject.load()), (CircuitState::Closed, (0, 0), (0, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_nearer_limit_of_the_policy_holds_and_counts() {
    for (subject, limit) in
        [(guarded(|p| p.deadline(secs(1))), DeadlineExceeded), (guarded(|p| p.timeout(secs(1))), TimedOut)]
    {
        let (cut, took) = timed(hang(&subject, Duration::MAX)).await;
        assert_eq!((kind(cut), took, subject.window()), (limit, secs(1), (1, 1)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_nearest_of_a_calls_deadlines_holds_and_runs_from_when_it_is_given() {
    let subject = guarded(|policy| policy);
    let call = subject.policy().run(|| async { Ok::<_, Fault>(remaining()) }).deadline(secs(3)).deadline(secs(9));
    sleep(secs(1)).await;
    assert_eq!(call.await, Ok(Some(secs(2))));
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_time_left_runs_nothing_but_its_fallback() {
    let subject = guarded(|policy| policy.retry(Retry::new()));
    let call = subject.policy().run(panics).deadline(Duration::ZERO).fallback(|error| {
        let refused = rejection(Outcome::Err(error));
        assert_eq!((refused.kind(), refused.attempts(), refused.may_have_run()), (DeadlineExceeded, 0, false));
        ready(Ok(()))
    });
    assert_eq!((call.await, subject.window()), (Ok(()), (0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_calls_own_deadline_bounds_its_queue_and_its_backoff() {
    let subject = guarded(|policy| policy.retry(Retry::new().max(9).jitter(0.0)));
    let failing = subject.policy().run(|| ready(Outcome::Err(TRANSIENT))).deadline(ms(700));
    assert_eq!(timed(failing).await, (Err(TRANSIENT), ms(300)));

    let _holder = subject.park().await;
    let (cut, took) = timed(subject.policy().run(panics).deadline(secs(2))).await;
    assert_eq!((kind(cut), took, subject.load()), (DeadlineExceeded, secs(2), (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_hang_opens_the_circuit_though_every_caller_leaves_at_its_deadline() {
    let subject = guarded(|policy| policy);
    subject.slow(ms(10), Ok(())).await.unwrap();
    while subject.state() == CircuitState::Closed {
        assert_eq!(kind(hang(&subject, ms(200)).await), DeadlineExceeded);
        assert!(subject.counts().calls < 40, "it is noticed after 5 s");
    }
    assert!(subject.counts().calls > 20);
}

#[tokio::test(start_paused = true)]
async fn a_streams_own_deadline_ends_it_before_or_after_its_first_item_and_is_not_counted() {
    for count in [0, 2] {
        let subject = guarded(|policy| policy.deadline(HOUR));
        let open = || ready(Ok(stream::repeat(Outcome::Ok(())).take(count).chain(stream::pending())));
        let (mut items, took) = timed(subject.policy().stream(open).deadline(secs(2)).collect::<Vec<_>>()).await;
        let cut = rejection(items.pop().unwrap());
        assert_eq!((items.len(), cut.kind(), took), (count, DeadlineExceeded, secs(2)));
        assert_eq!((cut.classify().is_failure(), subject.window(), subject.load()), (false, (0, 0), (0, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_nearest_of_nested_deadlines_is_what_remains() {
    let left = || async { (remaining(), resilience::attempt()) };
    for (outer, inner) in [(secs(1), Duration::MAX), (secs(5), secs(1))] {
        assert_eq!(with_deadline(outer, with_deadline(inner, left())).await, Ok(Ok((Some(secs(1)), None))));
    }
    let spawned = with_deadline(secs(1), async { resilience::spawn(left()).await.unwrap() });
    assert_eq!((spawned.await, remaining()), (Ok((Some(secs(1)), None)), None));
}

#[tokio::test(start_paused = true)]
async fn a_future_with_no_time_left_is_never_polled() {
    let refused = with_deadline(Duration::ZERO, panics()).await.unwrap_err();
    assert_eq!((refused.kind(), refused.may_have_run()), (DeadlineExceeded, false));
}

both!(
    #[policy(circuit, retry, bulkhead(concurrency = 1))]
    async fn with_deadline_cancels_the_calls_inside_it(subject: Subject) {
        for _ in 0..30 {
            let mut limited = Box::pin(with_deadline(ms(100), subject.hang()));
            let (cut, took) = timed(&mut limited).await;
            let cut = cut.unwrap_err();
            assert_eq!((cut.kind(), cut.may_have_run(), took), (DeadlineExceeded, true, ms(100)));
            assert_eq!((cut.classify().is_failure(), subject.window(), subject.load()), (false, (0, 0), (0, 0)));
        }
    }

    #[policy(retry(max = 9, jitter = 0.0))]
    async fn no_backoff_begins_that_would_outlast_with_deadline(subject: Subject) {
        assert_eq!(timed(with_deadline(ms(700), subject.call(Err(TRANSIENT)))).await, (Ok(Err(TRANSIENT)), ms(300)));
    }

    #[policy(retry)]
    async fn a_task_that_is_awaited_inside_with_deadline_does_not_stop_the_retries_around_it(subject: Subject) {
        let call = subject.run(|| async {
            with_deadline(secs(1), async { resilience::spawn(sleep(ms(1))).await.unwrap() }).await?;
            if attempt() == 1 { Err(TRANSIENT) } else { Ok(()) }
        });
        assert_eq!(call.await, Ok(()));
    }

    #[policy(retry(idempotent = false))]
    async fn with_deadline_is_no_call_around_the_unsafe_steps_inside_it(subject: Subject) {
        let steps = async {
            subject.call(Ok(())).await.unwrap();
            with_deadline(Duration::ZERO, panics()).await.unwrap_err().may_have_run()
        };
        assert_eq!(with_deadline(secs(1), steps).await, Ok(false));
    }
);
