//! `timeout`, `deadline` and `remaining`.

use resilience::RejectionKind::{DeadlineExceeded, TimedOut};
use resilience::{Policy, StopReason, remaining};
use tests::{Parked, Recorder, Subject, TRANSIENT, attempt, both, kind, ms, panics, rejection, secs, timed};
use tokio::time::sleep;

/// Takes the only slot of the subject's bulkhead, under no time limit.
async fn occupy(subject: &Subject) -> Parked {
    Parked::new(&Policy::builder("holder").bulkhead(subject.name.as_str()).build_in(&subject.registry).unwrap()).await
}

both!(
    #[policy(circuit, timeout = "1.5s")]
    async fn a_timeout_cuts_an_attempt_on_time_and_counts_as_a_failure(subject: Subject) {
        assert_eq!(subject.slow(ms(1_499), Ok(())).await, Ok(()));
        let (cut, took) = timed(subject.hang()).await;
        let cut = rejection(cut);
        assert_eq!((cut.kind(), cut.name(), took), (TimedOut, &*subject.name, ms(1_500)));
        assert_eq!((subject.window(), subject.counts().timeouts), ((2, 1), 1));
    }

    #[policy(timeout = "1s", retry(max = 2, jitter = 0.0))]
    async fn each_attempt_gets_a_whole_timeout(subject: Subject) {
        let (cut, took) = timed(subject.hang()).await;
        assert_eq!((kind(cut), took), (TimedOut, ms(3_300)));
    }

    #[policy(timeout = "1s", bulkhead(concurrency = 1))]
    async fn time_in_a_queue_is_no_part_of_a_timeout(subject: Subject) {
        let holder = occupy(&subject).await;
        let call = tokio::spawn(timed(subject.hang()));
        sleep(secs(5)).await;
        holder.cancel().await;
        let (cut, took) = call.await.unwrap();
        assert_eq!((kind(cut), took), (TimedOut, secs(6)));
    }

    #[policy(bulkhead(concurrency = 1, max_wait = "2s"))]
    async fn max_wait_does_not_limit_an_attempt_that_has_left_the_queue(subject: Subject) {
        let (first, second) = (subject.slow(secs(1), Ok(())), timed(subject.slow(secs(60), Ok(()))));
        assert_eq!(tokio::join!(biased; first, second), (Ok(()), (Ok(()), secs(61))));
    }

    #[policy(timeout = "1s", deadline = "2s")]
    async fn no_clock_runs_before_a_call_is_awaited(subject: Subject) {
        let call = subject.slow(ms(999), Ok(()));
        sleep(secs(60)).await;
        assert_eq!(call.await, Ok(()));
    }

    #[policy(timeout = "1s")]
    async fn a_body_that_uses_up_its_tasks_budget_still_times_out(subject: Subject) {
        let call = tokio::spawn(subject.run(|| async {
            for _ in 0..1_000_000 {
                tokio::task::coop::consume_budget().await;
            }
            Ok(())
        }));
        tests::let_tasks_run().await;
        tokio::time::advance(secs(1)).await;
        assert_eq!(kind(call.await.unwrap()), TimedOut);
    }

    #[policy(circuit, retry(jitter = 0.0), timeout = "1s", deadline = "1500ms")]
    async fn the_deadline_cuts_an_attempt_for_good_and_counts_as_a_failure(subject: Subject) {
        let (cut, took) = timed(subject.hang()).await;
        assert_eq!((kind(cut), took, subject.window()), (DeadlineExceeded, ms(1_500), (2, 2)));
    }

    #[policy(circuit, bulkhead(concurrency = 1), deadline = "2s")]
    async fn the_deadline_ends_a_wait_in_a_queue_without_blaming_the_dependency(subject: Subject) {
        let _holder = occupy(&subject).await;
        let (cut, took) = timed(subject.run(panics)).await;
        assert_eq!((kind(cut), took), (DeadlineExceeded, secs(2)));
        assert_eq!((subject.window(), subject.load()), ((0, 0), (1, 0)));
    }

    #[policy(retry(max = 9, jitter = 0.0), deadline = "700ms")]
    async fn no_backoff_begins_that_cannot_end_before_the_deadline(subject: Subject) {
        assert_eq!(timed(subject.call(Err(TRANSIENT))).await, (Err(TRANSIENT), ms(300)));
        assert_eq!(subject.counts().retries_stopped_by(StopReason::Deadline), 1);
    }

    #[policy(retry, deadline = "1s")]
    async fn no_attempt_starts_after_the_deadline_though_its_task_wakes_late(subject: Subject) {
        let mut call = subject.script([Err(TRANSIENT), Ok(())]);
        assert!(futures_util::poll!(&mut call).is_pending());
        sleep(secs(1)).await;
        assert_eq!((kind(call.await), subject.counts().attempts), (DeadlineExceeded, 1));
    }

    #[policy(retry(max = 1, delay = "1s", jitter = 0.0), timeout = "2s", deadline = "3s")]
    async fn remaining_is_the_time_to_the_nearer_of_timeout_and_deadline(subject: Subject) {
        let seen = Recorder::default();
        let record = seen.clone();
        let call = subject.run(move || {
            let record = record.clone();
            async move {
                record.push(remaining());
                sleep(ms(500)).await;
                record.push(remaining());
                Err(TRANSIENT)
            }
        });
        assert_eq!(call.await, Err(TRANSIENT));
        assert_eq!(seen.take(), [2_000, 1_500, 1_500, 1_000].map(|left| Some(ms(left))));
        assert_eq!(remaining(), None);
    }

    #[policy(retry, bulkhead(concurrency = 1))]
    async fn without_a_time_limit_nothing_remains(subject: Subject) {
        let queued = subject.run(|| async {
            assert_eq!(remaining(), None);
            if attempt() == 1 { Err(TRANSIENT) } else { Ok(()) }
        });
        assert_eq!(tokio::join!(biased; subject.slow(secs(1), Ok(())), queued), (Ok(()), Ok(())));
    }
);
