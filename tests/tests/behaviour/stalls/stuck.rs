//! A bulkhead that stays full of old attempts, none of which may be cut.

use resilience::telemetry::Status;
use tests::{Recorder, Subject, both, record_logs, secs};
use tracing::Level;

use super::world::Condition::{Frozen, Up};
use super::world::{Dependency, QUICK, health, keep_busy, offer, start_all};

fn warnings(lines: &Recorder<String>) -> usize {
    lines.take().iter().filter(|line| line.contains("WARN") && line.contains("full of old attempts")).count()
}

fn is_stuck(subject: &Subject) -> bool {
    subject.registry.health().stuck_bulkheads == [subject.name.clone()]
}

async fn assert_warns_once_and_clears(subject: &Subject, dependency: &Dependency) {
    let (lines, _guard) = record_logs(Level::WARN);
    let traffic = |length| offer(20, secs(length), || dependency.call(subject));
    dependency.set(Frozen);
    traffic(29).await;
    assert_eq!((warnings(&lines), is_stuck(subject)), (0, false));
    traffic(6).await;
    assert_eq!((warnings(&lines), is_stuck(subject), health(subject)), (1, true, Status::Degraded));
    traffic(200).await;
    assert_eq!((warnings(&lines), is_stuck(subject)), (0, true));

    dependency.set(Up);
    traffic(1).await;
    assert_eq!((warnings(&lines), health(subject)), (0, Status::Healthy));
}

both! {
    #[policy(circuit, retry(idempotent = false), bulkhead(concurrency = 20))]
    async fn where_none_is_safe_to_cut(subject: Subject) {
        assert_warns_once_and_clears(&subject, &Dependency::known_to(&subject, QUICK).await).await;
    }

    #[policy(circuit, retry, bulkhead(concurrency = 4))]
    async fn where_there_are_too_few_to_cut(subject: Subject) {
        assert_warns_once_and_clears(&subject, &Dependency::known_to(&subject, QUICK).await).await;
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn before_any_answer(subject: Subject) {
        assert_warns_once_and_clears(&subject, &Dependency::new(QUICK)).await;
        assert_eq!(subject.counts().timeouts, 0);
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn where_one_slow_answer_has_put_off_the_stall(subject: Subject) {
        assert_eq!(subject.slow(secs(60), Ok(())).await, Ok(()));
        offer(1, secs(640), || subject.hang()).await;
        assert_eq!(health(&subject), Status::Degraded);
    }

    #[policy(circuit, bulkhead(concurrency = 4))]
    async fn it_clears_when_the_callers_leave_and_warns_again_next_time(subject: Subject) {
        let (lines, _guard) = record_logs(Level::WARN);
        for _ in 0..2 {
            let hung = start_all(4, || subject.hang()).await;
            offer(1, secs(40), || subject.call(Ok(()))).await;
            assert_eq!((warnings(&lines), health(&subject)), (1, Status::Degraded));
            hung.iter().for_each(|task| task.abort());
            tests::let_tasks_run().await;
            assert_eq!((health(&subject), subject.load()), (Status::Healthy, (0, 0)));
        }
    }

    #[policy(circuit, retry, bulkhead(concurrency = 4))]
    async fn old_attempts_that_keep_nobody_out_are_no_trouble(subject: Subject) {
        let (lines, _guard) = record_logs(Level::WARN);
        keep_busy(&subject);
        let _jobs = start_all(4, || subject.hang()).await;
        tokio::time::sleep(secs(300)).await;
        assert_eq!((warnings(&lines), health(&subject)), (0, Status::Healthy));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn nor_are_jobs_that_are_known_to_be_long(subject: Subject) {
        let (lines, _guard) = record_logs(Level::WARN);
        assert_eq!(subject.slow(secs(120), Ok(())).await, Ok(()));
        offer(1, secs(600), || subject.slow(secs(120), Ok(()))).await;
        assert_eq!((warnings(&lines), health(&subject)), (0, Status::Healthy));
    }
}
