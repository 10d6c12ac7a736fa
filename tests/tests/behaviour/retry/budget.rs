//! Retries help or stop.

use futures_util::future::join_all;
use resilience::StopReason;
use tests::{FATAL, Subject, TRANSIENT, both, ms};
use tokio::time::sleep;

/// The attempts that this many failing calls make, one call after the other.
async fn attempts_of_failures(subject: &Subject, calls: usize) -> u64 {
    let before = subject.counts().attempts;
    subject.calls(calls, Err(TRANSIENT)).await;
    subject.counts().attempts - before
}

both!(
    #[policy(retry)]
    async fn a_blip_that_fails_10_000_calls_at_once_is_absorbed_whole(subject: Subject) {
        let calls = (0..10_000).map(|_| tokio::spawn(subject.script([Err(TRANSIENT), Ok(())])));
        assert!(join_all(calls).await.into_iter().all(|result| result.unwrap().is_ok()));
        assert_eq!(subject.counts().budget, Some(100.0));
    }

    #[policy(retry(max = 250))]
    async fn a_lone_call_gets_all_of_a_large_max(subject: Subject) {
        assert_eq!(subject.counts().budget, Some(250.0));
        assert_eq!(attempts_of_failures(&subject, 1).await, 251);
    }

    #[policy(retry)]
    async fn a_lasting_outage_averages_one_attempt_and_a_fifth_per_call(subject: Subject) {
        subject.calls(3_000, Err(TRANSIENT)).await;
        assert_eq!(attempts_of_failures(&subject, 1_000).await, 1_200);
        assert!(subject.counts().retries_stopped_by(StopReason::Budget) >= 1_000);
    }

    #[policy(retry(budget = 0.5))]
    async fn the_budget_sets_that_average(subject: Subject) {
        subject.calls(1_000, Err(TRANSIENT)).await;
        assert_eq!(attempts_of_failures(&subject, 1_000).await, 1_500);
    }

    #[policy(retry(budget = false))]
    async fn without_a_budget_every_call_gets_all_its_retries(subject: Subject) {
        assert_eq!((attempts_of_failures(&subject, 200).await, subject.counts().budget), (800, None));
    }

    #[policy(retry)]
    async fn each_call_adds_and_each_failed_retry_takes_but_nothing_is_saved_above_the_start(subject: Subject) {
        subject.calls(1_000, Ok(())).await;
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.counts().budget, Some(97.0));
        subject.calls(5, Ok(())).await;
        assert_eq!(subject.counts().budget, Some(98.0));
    }

    #[policy(retry(max = 1, jitter = 0.0))]
    async fn calls_that_fail_together_get_ten_retries_and_the_trickle(subject: Subject) {
        join_all((0..300).map(|_| tokio::spawn(subject.call(Err(TRANSIENT))))).await;
        assert_eq!((subject.counts().retries, subject.counts().budget), (12, Some(88.0)));
    }

    #[policy(retry(budget = 0.001))]
    async fn it_refills_after_a_minute_without_a_failure(subject: Subject) {
        subject.calls(34, Err(TRANSIENT)).await;
        for _ in 0..2 {
            subject.calls(1, Err(FATAL)).await;
            sleep(ms(59_999)).await;
            assert!(subject.counts().budget.unwrap() < 1.0);
        }
        sleep(ms(1)).await;
        assert_eq!(subject.counts().budget, Some(100.0));
        assert_eq!(attempts_of_failures(&subject, 1).await, 4);
    }
);
