//! Nothing unsafe runs twice.

use futures_util::{FutureExt, StreamExt, stream};
use resilience::StopReason::NotRepeatable;
use resilience::{Policy, Retry, Verdict, stop_retries};
use tests::{Fault, HANG, Outcome, Subject, TRANSIENT, apply, attempt, both, ms, record_logs, secs};
use tokio::time::sleep;
use tracing::Level;

use super::{Service, beside, nest, then_fail, through};

const NOT_SENT: Fault = Fault::Judged(Verdict::transient().not_sent());

fn stops(subject: &Subject) -> u64 {
    subject.counts().retries_stopped_by(NotRepeatable)
}

both!(
    #[policy(retry)]
    async fn a_step_is_taken_once_whether_it_or_what_follows_fails(subject: Subject) {
        for outcome in [Err(TRANSIENT), Ok(())] {
            assert_eq!(Service::charge(&subject, [(5, outcome)]).requests(&subject, |c| then_fail(c.call())).await, 1);
        }
        assert_eq!((subject.counts().attempts, stops(&subject)), (2, 2));
    }

    #[policy(retry)]
    async fn it_holds_at_any_depth_and_through_calls_with_no_retry(subject: Subject) {
        let plain = beside(&subject, |b| b.timeout(secs(9)));
        for between in [plain, subject.clone()] {
            let deep = move |charge| through(vec![between.clone(); 6], charge);
            assert_eq!(Service::charge(&subject, [(5, Err(TRANSIENT))]).requests(&subject, deep).await, 1);
        }
    }

    #[policy(retry)]
    async fn a_step_in_a_join_stops_the_call_around_it_but_not_its_sibling(subject: Subject) {
        let read = Service::new(&subject, "read", Retry::new(), [(5, Err(TRANSIENT))]);
        let (charge, reads) = (Service::charge(&subject, [(1, Ok(()))]), read.script.clone());
        let both = move |charge: Service| {
            let read = read.call();
            async move { tokio::join!(charge.call(), read).1 }
        };
        assert_eq!((charge.requests(&subject, both).await, reads.starts().len()), (1, 4));
    }

    #[policy(retry)]
    async fn a_step_that_a_siblings_failure_drops_may_have_been_sent(subject: Subject) {
        let race = |charge: Service| async move { tokio::try_join!(charge.call(), then_fail(sleep(ms(1)))).map(drop) };
        assert_eq!(Service::charge(&subject, [(HANG, Ok(()))]).requests(&subject, race).await, 1);
    }

    #[policy(retry, timeout = "1s")]
    async fn so_may_one_that_a_timeout_cuts_short(subject: Subject) {
        assert_eq!(Service::charge(&subject, [(HANG, Ok(()))]).requests(&subject, |c| c.call()).await, 1);
        assert_eq!((subject.counts().timeouts, stops(&subject)), (1, 1));
    }

    #[policy(retry)]
    async fn a_failure_before_the_step_is_retried(subject: Subject) {
        let late = |charge: Service| async move { if attempt() < 3 { Err(TRANSIENT) } else { charge.call().await } };
        assert_eq!(Service::charge(&subject, [(0, Err(TRANSIENT))]).requests(&subject, late).await, 1);
        assert_eq!(subject.counts().attempts, 3);
    }

    #[policy(retry)]
    async fn a_refused_call_is_no_step(subject: Subject) {
        let charge = Service::charge(&subject, [(0, Ok(()))]);
        charge.subject.circuit().force_open();
        assert_eq!((charge.requests(&subject, |c| then_fail(c.call())).await, subject.counts().attempts), (0, 4));
    }

    #[policy(retry)]
    async fn nor_is_one_that_was_not_sent(subject: Subject) {
        let charge = Service::charge(&subject, [(1, Err(NOT_SENT)), (1, Err(NOT_SENT)), (1, Err(TRANSIENT))]);
        assert_eq!((charge.requests(&subject, |c| c.call()).await, subject.counts().attempts), (3, 2));
    }

    #[policy(retry)]
    async fn a_call_that_was_not_sent_does_not_take_back_an_earlier_step(subject: Subject) {
        let charge = Service::charge(&subject, [(1, Ok(())), (1, Err(NOT_SENT))]);
        let twice = |charge: Service| async move { charge.call().await.and(charge.call().await) };
        assert_eq!((charge.requests(&subject, twice).await, subject.counts().attempts), (3, 1));
    }

    #[policy(retry)]
    async fn a_step_that_ends_in_a_nested_refusal_has_still_been_taken(subject: Subject) {
        let (charge, closed) = (Service::charge(&subject, [(0, Ok(()))]), beside(&subject, |b| b.circuit("other")));
        closed.circuit().force_open();
        let body = move |charge: Service| then_fail(nest(&charge.subject, &closed, |closed| closed.call(Ok(()))));
        charge.requests(&subject, body).await;
        assert_eq!((charge.subject.counts().attempts, stops(&subject)), (1, 1));
    }

    #[policy(hedge(after = "10ms", max = 2), bulkhead(concurrency = 3))]
    async fn only_the_first_hedged_attempt_to_reach_a_step_takes_it(subject: Subject) {
        for (first, outcome) in [1, 2, 3].into_iter().flat_map(|first| [(first, Ok(())), (first, Err(TRANSIENT))]) {
            let charge = Service::charge(&subject, [(500, outcome.clone())]);
            let inner = charge.clone();
            let call = tokio::spawn(subject.run(move || {
                let charge = inner.clone();
                sleep(ms(if attempt() == first { 50 } else { 100 })).then(move |()| charge.call())
            }));
            sleep(ms(45)).await;
            assert_eq!(subject.load(), (3, 0));
            sleep(ms(30)).await;
            assert_eq!(subject.load(), (1, 0));
            assert_eq!(call.await.unwrap(), outcome);
            assert_eq!((charge.script.starts(), subject.load()), (vec![40 + 10 * u64::from(first)], (0, 0)));
        }
    }

    #[policy(hedge(after = "10ms", max = 2))]
    async fn hedged_attempts_that_reach_a_step_together_take_it_once(subject: Subject) {
        for millis in [0, 50] {
            let together = |c: Service| sleep(ms(60 - 10 * u64::from(attempt()))).then(move |()| c.call());
            assert_eq!(Service::charge(&subject, [(millis, Err(TRANSIENT))]).requests(&subject, together).await, 1);
        }
    }

    #[policy(hedge(after = "10ms", max = 2))]
    async fn no_hedge_starts_after_a_step(subject: Subject) {
        assert_eq!(Service::charge(&subject, [(500, Err(TRANSIENT))]).requests(&subject, |c| c.call()).await, 1);
        assert_eq!((subject.counts().hedges, stops(&subject)), (0, 1));
    }

    #[policy(retry(idempotent = true))]
    async fn a_call_that_vouches_goes_on(subject: Subject) {
        assert_eq!(Service::charge(&subject, [(0, Err(TRANSIENT))]).requests(&subject, |c| c.call()).await, 4);
    }

    #[policy(retry(max = 2))]
    async fn so_do_the_calls_around_it_but_not_those_inside(subject: Subject) {
        let vouching = beside(&subject, |b| b.retry(Retry::new().max(1).idempotent(true)));
        let inside = Subject::built(Policy::builder("inside").retry(Retry::new()), &subject.registry);
        let between = inside.clone();
        let body = move |charge| through(vec![vouching.clone(), between.clone()], charge);
        assert_eq!(Service::charge(&subject, [(0, Err(TRANSIENT))]).requests(&subject, body).await, 4);
        assert_eq!((subject.counts().attempts, inside.counts().retries), (3, 0));
    }

    #[policy(retry(idempotent = true))]
    async fn nobody_vouches_past_stop_retries(subject: Subject) {
        let stop_at_second = || async {
            if attempt() == 2 {
                stop_retries();
            }
            Err(TRANSIENT)
        };
        assert_eq!(nest(&subject, &subject, move |s| s.run(stop_at_second)).await, Err(TRANSIENT));
        assert_eq!((subject.counts().attempts, stops(&subject)), (3, 2));
    }

    #[policy(retry)]
    async fn a_file_cannot_vouch(subject: Subject) {
        apply(&subject.registry, &format!("[policies.{:?}]\nretry.idempotent = true", subject.name));
        assert_eq!(Service::charge(&subject, [(0, Err(TRANSIENT))]).requests(&subject, |c| c.call()).await, 1);
    }

    #[policy(retry)]
    async fn each_stop_is_counted_and_the_first_is_logged_with_the_way_to_vouch(subject: Subject) {
        let (charge, (logs, _guard)) = (Service::charge(&subject, [(0, Ok(()))]), record_logs(Level::WARN));
        for _ in 0..3 {
            charge.requests(&subject, |c| then_fail(c.call())).await;
        }
        let logs = logs.take();
        assert_eq!((stops(&subject), logs.len()), (3, 1), "{logs:?}");
        assert!(logs[0].contains(&subject.name) && logs[0].contains("idempotent = true"), "{logs:?}");
    }

    #[policy(retry)]
    async fn reading_an_unsafe_stream_is_a_step(subject: Subject) {
        let read = |charge: Service| async move {
            let open = || async { Ok::<_, Fault>(stream::once(charge.script.attempt())) };
            then_fail(charge.subject.policy().stream(open).count()).await
        };
        assert_eq!(Service::charge(&subject, [(1, Ok(()))]).requests(&subject, read).await, 1);
    }
);

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_reopened_after_a_step_in_its_opening_or_its_first_item() {
    let subject = Subject::build(|p| p.retry(Retry::new()));
    let charge = Service::charge(&subject, [(1, Ok(()))]);
    let in_opening = || async { charge.call().await.map(|()| stream::iter([Err(TRANSIENT)])) };
    assert_eq!(subject.policy().stream(in_opening).collect::<Vec<Outcome>>().await, [Err(TRANSIENT)]);
    let in_item = || async { Ok(stream::once(then_fail(charge.call()))) };
    assert_eq!(subject.policy().stream(in_item).collect::<Vec<Outcome>>().await, [Err(TRANSIENT)]);
    assert_eq!((charge.script.starts().len(), stops(&subject)), (2, 2));
}
