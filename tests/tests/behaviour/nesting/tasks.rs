//! Tasks from `resilience::spawn`.

use futures_util::FutureExt;
use resilience::{Retry, remaining, spawn, stop_retries};
use tests::{Outcome, Subject, TRANSIENT, attempt, both, ms, panics, secs};
use tokio::time::sleep;

use super::{Service, then_fail};

async fn in_task(service: Service) -> Outcome {
    spawn(service.call()).await.unwrap()
}

both!(
    #[policy(retry(jitter = 0.0), deadline = "2s")]
    async fn a_task_sees_the_deadline_and_the_attempt(subject: Subject) {
        let look = || async { if attempt() == 1 { Err(TRANSIENT) } else { Ok((attempt(), remaining())) } };
        assert_eq!(subject.fetch(move || spawn(look()).map(Result::unwrap)).await, Ok((2, Some(ms(1_900)))));
    }

    #[policy(retry)]
    async fn an_awaited_task_with_no_step_is_retried_and_its_retries_add_up(subject: Subject) {
        let service = Service::new(&subject, "down", Retry::new(), [(1, Err(TRANSIENT))]);
        assert_eq!(service.requests(&subject, in_task).await, 7);
    }

    #[policy(retry)]
    async fn a_step_in_a_task_or_in_a_task_of_that_is_taken_once(subject: Subject) {
        let charge = Service::charge(&subject, [(1, Err(TRANSIENT))]);
        assert_eq!(charge.requests(&subject, in_task).await, 1);
        assert_eq!(charge.requests(&subject, |c| then_fail(spawn(in_task(c)))).await, 1);
    }

    #[policy(retry)]
    async fn a_clean_task_does_not_take_back_a_step(subject: Subject) {
        let body = |c: Service| then_fail(async move { (c.call().await, spawn(async {}).await) });
        assert_eq!(Service::charge(&subject, [(1, Ok(()))]).requests(&subject, body).await, 1);
    }

    #[policy(hedge(after = "10ms", max = 2))]
    async fn a_task_is_not_hedged(subject: Subject) {
        assert_eq!(Service::charge(&subject, [(500, Ok(()))]).requests(&subject, in_task).await, 1);
    }

    #[policy(retry(idempotent = true))]
    async fn a_call_vouches_for_a_step_in_an_awaited_task(subject: Subject) {
        assert_eq!(Service::charge(&subject, [(1, Err(TRANSIENT))]).requests(&subject, in_task).await, 4);
    }

    #[policy(retry(idempotent = true), timeout = "1s")]
    async fn but_not_for_a_task_that_stops_retries_is_still_running_or_has_panicked(subject: Subject) {
        let stop_and_take = |length| async move {
            stop_retries();
            sleep(length).await;
        };
        for length in [ms(1), secs(5)] {
            assert!(subject.run(move || then_fail(spawn(stop_and_take(length)))).await.is_err());
        }
        assert_eq!(subject.run(|| then_fail(spawn(panics()))).await, Err(TRANSIENT));
        assert_eq!(subject.counts().attempts, 3);
    }
);

#[tokio::test]
async fn outside_a_call_it_is_a_plain_task() {
    assert_eq!(spawn(async { (resilience::attempt(), remaining()) }).await.unwrap(), (None, None));
    let task = spawn(std::future::pending::<()>());
    task.abort();
    assert!(task.await.unwrap_err().is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn a_step_in_a_task_reaches_outwards_only_as_far_as_a_call_that_vouches_for_it() {
    for (between, requests) in [(Retry::new(), 1), (Retry::new().idempotent(true), 4)] {
        let subject = Subject::build(|policy| policy.retry(Retry::new()));
        let body = move |charge: Service| then_fail(async move { between.run(|| in_task(charge.clone())).await });
        assert_eq!(Service::charge(&subject, [(1, Ok(()))]).requests(&subject, body).await, requests);
    }
}
