//! Work that is slow and does not hang. Under `stall_after = false` none of these jobs would be lost or run twice.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use resilience::Cause;
use resilience::telemetry::Status;
use tests::{HOUR, Subject, both, ms, secs};
use tokio::join;
use tokio::time::sleep;

use super::world::{Dependency, Harm, Jobs, NO_HARM, QUICK, health, keep_busy, offer, openings};

const EXPORT: Duration = secs(120);

/// A subject whose answers have been quick, in a service that has other calls to make.
async fn after_quick_calls(subject: &Subject) -> Jobs {
    Dependency::known_to(subject, QUICK).await;
    keep_busy(subject);
    Jobs::default()
}

async fn one_by_one(subject: &Subject, count: usize, every: Duration, mut length: impl FnMut() -> Duration) -> Harm {
    let jobs = Jobs::default();
    for _ in 0..count {
        jobs.start(subject, 1, length());
        sleep(every).await;
    }
    jobs.harm().await
}

/// The quick calls that are not served, of five a second for five minutes.
async fn quick_calls(subject: &Subject) -> usize {
    offer(5, secs(300), || subject.slow(QUICK, Ok(()))).await.unserved().await
}

/// Sixteen workers take 80 exports from one list.
async fn pool(subject: &Subject, jobs: Jobs) -> Harm {
    let (left, lost) = (Cell::new(80), Cell::new(0));
    let work = async |worker: u64| {
        while left.get() > 0 {
            left.set(left.get() - 1);
            let outcome = jobs.call(subject, EXPORT + ms(700 * worker)).await;
            lost.set(lost.get() + usize::from(outcome.is_err()));
        }
    };
    join_all((0..16).map(work)).await;
    Harm { lost: lost.get(), ..jobs.harm().await }
}

fn one_second_to_a_minute() -> impl FnMut() -> Duration {
    let mut random = fastrand::Rng::with_seed(3);
    move || ms(random.u64(1_000..60_000))
}

both! {
    #[policy(circuit, retry, bulkhead)]
    async fn long_jobs_from_a_cold_start(subject: Subject) {
        assert_eq!(one_by_one(&subject, 300, secs(2), || EXPORT).await, NO_HARM);
        assert_eq!((openings(&subject), health(&subject)), (vec![], Status::Healthy));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20, queue = 1000, max_wait = "1h"))]
    async fn a_queue_of_long_jobs_from_a_cold_start(subject: Subject) {
        assert_eq!(one_by_one(&subject, 100, secs(1), || EXPORT).await, NO_HARM);
        assert_eq!((openings(&subject), health(&subject)), (vec![], Status::Healthy));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 2))]
    async fn one_long_call_among_quick_ones(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 1, secs(280));
        assert_eq!((quick_calls(&subject).await, jobs.harm().await, openings(&subject)), (0, NO_HARM, vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_batch_all_at_once(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 100, EXPORT);
        assert_eq!((jobs.harm().await, health(&subject)), (NO_HARM, Status::Healthy));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20, queue = 1000, max_wait = "1h"))]
    async fn a_batch_that_queues(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 150, EXPORT);
        assert_eq!((jobs.harm().await, health(&subject)), (NO_HARM, Status::Healthy));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20, queue = 1000, max_wait = "1h"))]
    async fn a_batch_that_queues_keeps_its_places_when_a_probe_comes(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 150, EXPORT);
        sleep(secs(60)).await;
        assert_eq!(subject.slow(QUICK, Ok(())).await, Ok(()));
        // One makes way for the probe, its answer pays for a second, and the job in that slot is old before any ends.
        assert_eq!(jobs.harm().await, Harm { lost: 0, rerun: 3 });
    }

    #[policy(circuit, retry, bulkhead(concurrency = 16))]
    async fn a_batch_through_a_pool_of_workers(subject: Subject) {
        assert_eq!(pool(&subject, after_quick_calls(&subject).await).await, NO_HARM);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_pool_of_workers_beside_quick_calls(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        assert_eq!((join!(pool(&subject, jobs), quick_calls(&subject)), openings(&subject)), ((NO_HARM, 0), vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_batch_beside_quick_calls(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 99, EXPORT);
        assert_eq!((quick_calls(&subject).await, jobs.harm().await, openings(&subject)), (0, NO_HARM, vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_batch_beside_a_rare_quick_call(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let jobs = Jobs::default();
        jobs.start(&subject, 50, EXPORT);
        sleep(secs(20)).await;
        let quick = one_by_one(&subject, 10, secs(20), || QUICK).await;
        assert_eq!((quick, jobs.harm().await, openings(&subject)), (NO_HARM, NO_HARM, vec![]));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn a_batch_that_takes_every_slot_gives_one_up_to_quick_calls(subject: Subject) {
        let jobs = after_quick_calls(&subject).await;
        jobs.start(&subject, 20, EXPORT);
        // They are kept out for 30 s. Otherwise it would be until the exports end, which is 550 calls.
        let unserved = quick_calls(&subject).await;
        assert!(unserved <= 5 * 31, "{unserved}");
        assert_eq!(jobs.harm().await, Harm { lost: 0, rerun: 3 });
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_batch_after_an_idle_night(subject: Subject) {
        let jobs = Jobs::default();
        for _ in 0..3 {
            assert_eq!(one_by_one(&subject, 50, secs(1), || EXPORT).await, NO_HARM);
            sleep(10 * HOUR).await;
            // A health check does not make it forget how long they take.
            assert_eq!(jobs.call(&subject, QUICK).await, Ok(()));
        }
        assert_eq!(openings(&subject), []);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_first_batch_after_quick_calls_and_an_idle_night(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        sleep(10 * HOUR).await;
        assert_eq!((one_by_one(&subject, 100, ms(40), || EXPORT).await, openings(&subject)), (NO_HARM, vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn latencies_from_a_second_to_a_minute(subject: Subject) {
        let harm = one_by_one(&subject, 2_000, ms(500), one_second_to_a_minute()).await;
        assert_eq!((harm, openings(&subject)), (NO_HARM, vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn such_latencies_after_quick_calls_cost_a_call_at_most(subject: Subject) {
        after_quick_calls(&subject).await;
        let Harm { lost, rerun } = one_by_one(&subject, 1_000, ms(500), one_second_to_a_minute()).await;
        assert!(lost <= 1 && rerun == 0, "{lost} lost, {rerun} run again");
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_dependency_that_slows_by_steps(subject: Subject) {
        after_quick_calls(&subject).await;
        for latency in [4, 30, 45] {
            assert_eq!(one_by_one(&subject, 200, ms(500), || secs(latency)).await, NO_HARM, "{latency} s");
        }
        assert_eq!(openings(&subject), []);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn one_that_slows_at_a_stroke_is_refused_only_from_the_stall_to_its_first_answer(subject: Subject) {
        after_quick_calls(&subject).await;
        let Harm { lost, rerun } = one_by_one(&subject, 600, ms(500), || secs(40)).await;
        assert!(lost <= 2 * (40 - 5) && rerun == 0, "{lost} lost, {rerun} run again");
        assert_eq!(openings(&subject), [Cause::Stalled]);
    }

    #[policy(circuit(stall_after = "5m"), retry, bulkhead(concurrency = 20, queue = 1000, max_wait = "1h"))]
    async fn a_set_limit_above_the_jobs_spares_them_all(subject: Subject) {
        after_quick_calls(&subject).await;
        assert_eq!((one_by_one(&subject, 100, secs(2), || EXPORT).await, openings(&subject)), (NO_HARM, vec![]));
    }
}
