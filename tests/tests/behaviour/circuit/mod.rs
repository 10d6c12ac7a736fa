//! When a circuit opens, and what it stops.

mod blame;
mod breaks;
mod modes;
mod outages;
mod probes;
mod rules;

use std::time::Duration;

use resilience::CircuitState::{Closed, ForcedClosed, ForcedOpen, Open};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen};
use resilience::{Circuit, StopReason};
use tests::{
    CONFLICT, FATAL, PERMANENT, Script, Subject, TRANSIENT, both, kind, let_tasks_run, ms, panics, rejection, secs,
    timed,
};
use tokio::time::sleep;

fn guarded(circuit: Circuit) -> Subject {
    Subject::build(|p| p.circuit(circuit))
}

/// Opens at one failure, for exactly a second.
fn touchy() -> Circuit {
    Circuit::new().consecutive_failures(1).open_for(secs(1)).open_jitter(0.0)
}

async fn lasting(subject: &Subject, millis: u64) {
    subject.play(&Script::new([(millis, Ok(()))])).await.unwrap();
}

/// Fails a call, and waits out the break that follows.
async fn next_break(subject: &Subject) -> Duration {
    assert_eq!(subject.call(Err(FATAL)).await, Err(FATAL));
    let length = rejection(subject.call(Ok(())).await).retry_after().unwrap();
    sleep(length).await;
    length
}

/// A circuit that has just closed.
async fn ramping(circuit: Circuit) -> Subject {
    let subject = guarded(circuit);
    subject.calls(1, Err(FATAL)).await;
    sleep(secs(1)).await;
    assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
    subject
}

both!(
    #[policy(circuit)]
    async fn by_default_the_tenth_failure_opens_it_for_half_a_second(subject: Subject) {
        subject.calls(9, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(subject.state(), Open);

        let refused = rejection(subject.run(panics).await);
        assert_eq!((refused.kind(), refused.name()), (CircuitOpen, &*subject.name));
        assert!((ms(500)..=ms(550)).contains(&refused.retry_after().unwrap()));
    }

    #[policy(circuit)]
    async fn nine_failures_and_a_success_that_completes_the_sample_open_it(subject: Subject) {
        subject.calls(9, Err(TRANSIENT)).await;
        assert_eq!(subject.call(Ok(())).await, Ok(()));
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit(failure_ratio = 0.25))]
    async fn it_opens_when_failures_reach_the_ratio_exactly(subject: Subject) {
        subject.calls(300, Ok(())).await;
        subject.calls(99, Err(TRANSIENT)).await;
        assert_eq!((subject.state(), subject.window()), (Closed, (399, 99)));
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit(failure_ratio = 1.0, min_calls = 2, outage_after = false))]
    async fn a_ratio_of_one_needs_a_window_of_nothing_but_failures(subject: Subject) {
        subject.calls(1, Ok(())).await;
        subject.calls(100, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
        sleep(secs(30)).await;
        subject.calls(2, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit(window = "10s", min_calls = 2))]
    async fn an_outcome_counts_for_at_least_nine_tenths_of_the_window_and_at_most_all(subject: Subject) {
        // Each round starts at another point of a bucket.
        for _ in 0..30 {
            subject.calls(20, Ok(())).await;
            subject.calls(1, Err(TRANSIENT)).await;
            subject.calls(20, Ok(())).await;
            sleep(ms(8_999)).await;
            assert_eq!(subject.window(), (41, 1));
            sleep(ms(1_001)).await;
            assert_eq!(subject.window(), (0, 0));
            sleep(ms(37)).await;
        }
    }

    #[policy(circuit(window = "10s", outage_after = false))]
    async fn a_success_opens_it_once_older_successes_have_expired(subject: Subject) {
        subject.calls(100, Ok(())).await;
        sleep(secs(5)).await;
        subject.calls(20, Err(TRANSIENT)).await;
        subject.calls(15, Ok(())).await;
        sleep(secs(5)).await;
        assert_eq!(subject.state(), Closed);
        subject.calls(1, Ok(())).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit)]
    async fn only_failures_for_750_ms_open_it_whatever_came_before(subject: Subject) {
        subject.calls(1_000, Ok(())).await;
        subject.calls(20, Err(TRANSIENT)).await;
        sleep(ms(749)).await;
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
        sleep(ms(1)).await;
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit(outage_after = "1s"))]
    async fn an_outage_needs_min_calls_failures_and_one_success_ends_it(subject: Subject) {
        subject.calls(1_000, Ok(())).await;
        subject.calls(20, Err(TRANSIENT)).await;
        subject.calls(1, Ok(())).await;
        for _ in 0..9 {
            subject.calls(1, Err(TRANSIENT)).await;
            sleep(secs(1)).await;
        }
        assert_eq!(subject.state(), Closed);
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit(outage_after = false))]
    async fn without_outage_after_only_the_ratio_decides(subject: Subject) {
        subject.calls(1_000, Ok(())).await;
        for _ in 0..20 {
            subject.calls(10, Err(TRANSIENT)).await;
            sleep(secs(1)).await;
        }
        assert_eq!(subject.state(), Closed);
    }

    #[policy(circuit(failure_count = 3))]
    async fn failure_count_opens_it_below_the_ratio_but_not_below_min_calls(subject: Subject) {
        subject.calls(3, Err(TRANSIENT)).await;
        subject.calls(6, Ok(())).await;
        assert_eq!(subject.state(), Closed);
        subject.calls(1, Ok(())).await;
        assert_eq!(subject.state(), Open);

        subject.circuit().reset();
        subject.calls(1_000, Ok(())).await;
        subject.calls(2, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
    }

    #[policy(circuit)]
    async fn only_the_dependencys_faults_and_answers_count(subject: Subject) {
        subject.calls(20, Err(PERMANENT)).await;
        subject.calls(20, Err(CONFLICT)).await;
        subject.park().await.cancel().await;
        assert_eq!(subject.window(), (20, 0));
        subject.calls(1, Err(FATAL)).await;
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.window(), (22, 2));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 1))]
    async fn a_panic_propagates_unretried_and_counts_as_a_failure(subject: Subject) {
        let panic = tokio::spawn(subject.run(panics)).await.unwrap_err().into_panic();
        assert_eq!(panic.downcast_ref(), Some(&"the body panics"));
        assert_eq!((subject.window(), subject.load()), ((1, 1), (0, 0)));
        assert_eq!((subject.counts().attempts, subject.counts().failed), (1, 1));
        assert_eq!(resilience::attempt(), None);
    }

    #[policy(circuit, bulkhead(concurrency = 1, queue = 0))]
    async fn a_full_bulkhead_is_not_the_dependencys_fault(subject: Subject) {
        let _holder = subject.park().await;
        for _ in 0..20 {
            assert_eq!(kind(subject.call(Ok(())).await), BulkheadFull);
        }
        assert_eq!(subject.window(), (0, 0));
    }

    #[policy(circuit(min_calls = 1, open_for = "10s", open_jitter = 0.0))]
    async fn a_rejection_tells_the_real_time_left(subject: Subject) {
        subject.calls(1, Err(TRANSIENT)).await;
        sleep(secs(4)).await;
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(6)));
        sleep(ms(5_999)).await;
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(ms(1)));
    }

    #[policy(circuit(min_calls = 1, open_for = "10s", open_jitter = 0.5))]
    async fn jitter_lengthens_each_break_by_up_to_its_fraction(subject: Subject) {
        let mut breaks = Vec::new();
        for _ in 0..200 {
            subject.calls(1, Err(TRANSIENT)).await;
            breaks.push(rejection(subject.call(Ok(())).await).retry_after().unwrap());
            sleep(secs(15)).await;
        }
        breaks.sort();
        assert!((secs(10)..ms(10_500)).contains(&breaks[0]), "{breaks:?}");
        assert!((ms(14_500)..=secs(15)).contains(&breaks[199]), "{breaks:?}");
    }

    #[policy(circuit(min_calls = 1), bulkhead(concurrency = 1))]
    async fn attempts_that_were_queued_do_not_start_once_it_is_open(subject: Subject) {
        let holder = subject.park().await;
        let waiters = [(); 3].map(|()| tokio::spawn(subject.run(panics)));
        let_tasks_run().await;
        assert_eq!(holder.finish(Err(TRANSIENT)).await, Err(TRANSIENT));
        for waiter in waiters {
            assert_eq!(kind(waiter.await.unwrap()), CircuitOpen);
        }
        assert_eq!(subject.load(), (0, 0));
    }

    #[policy(circuit(min_calls = 2, open_for = "30s"), retry(max = 5, jitter = 0.0))]
    async fn a_call_whose_attempt_opens_it_ends_at_once_with_that_error(subject: Subject) {
        assert_eq!(timed(subject.call(Err(TRANSIENT))).await, (Err(TRANSIENT), ms(100)));
        assert_eq!(subject.counts().retries_stopped_by(StopReason::CircuitOpen), 1);

        let (refused, took) = timed(subject.call(Ok(()))).await;
        assert_eq!((kind(refused), took), (CircuitOpen, ms(0)));
        assert_eq!((subject.counts().attempts, subject.counts().retries), (2, 1));
    }

    #[policy(circuit, retry)]
    async fn a_retry_that_is_refused_after_its_backoff_gives_the_rejection(subject: Subject) {
        let call = tokio::spawn(subject.call(Err(TRANSIENT)));
        let_tasks_run().await;
        subject.circuit().force_open();
        assert_eq!(kind(call.await.unwrap()), CircuitOpen);
        assert_eq!(subject.counts().attempts, 1);
    }

    #[policy(circuit, retry)]
    async fn by_default_each_attempt_is_an_outcome(subject: Subject) {
        assert_eq!(subject.script([Err(TRANSIENT), Err(TRANSIENT), Ok(())]).await, Ok(()));
        assert_eq!(subject.window(), (3, 2));
    }

    #[policy(circuit(counts = "calls"), retry)]
    async fn counting_calls_records_one_outcome_around_the_retries(subject: Subject) {
        assert_eq!(subject.script([Err(TRANSIENT), Err(TRANSIENT), Ok(())]).await, Ok(()));
        assert_eq!(subject.window(), (1, 0));
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!((subject.window(), subject.counts().attempts), ((2, 1), 7));
    }

    #[policy(circuit(counts = "calls"), retry)]
    async fn counting_calls_still_starts_no_retry_while_it_is_open(subject: Subject) {
        let call = tokio::spawn(subject.call(Err(TRANSIENT)));
        let_tasks_run().await;
        subject.circuit().force_open();
        assert_eq!(kind(call.await.unwrap()), CircuitOpen);
        assert_eq!(subject.counts().attempts, 1);
    }

    #[policy(circuit(min_calls = 1))]
    async fn a_forced_state_lasts_until_it_is_reset(subject: Subject) {
        let circuit = subject.circuit();
        circuit.force_open();
        sleep(secs(3_600)).await;
        let refused = rejection(subject.call(Ok(())).await);
        assert_eq!((circuit.state(), refused.kind(), refused.retry_after()), (ForcedOpen, CircuitOpen, Some(secs(30))));

        circuit.force_closed();
        subject.calls(50, Err(TRANSIENT)).await;
        assert_eq!((circuit.state(), subject.counts().attempts), (ForcedClosed, 50));

        circuit.reset();
        assert_eq!((circuit.state(), subject.window()), (Closed, (0, 0)));
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(circuit.state(), Open);
    }

    #[policy(circuit(min_calls = 2))]
    async fn outcomes_of_calls_from_before_a_reset_are_ignored(subject: Subject) {
        subject.calls(20, Ok(())).await;
        let (good, bad) = (subject.park().await, subject.park().await);
        subject.circuit().reset();
        subject.calls(20, Ok(())).await;
        assert_eq!((good.finish(Ok(())).await, bad.finish(Err(TRANSIENT)).await), (Ok(()), Err(TRANSIENT)));
        assert_eq!(subject.window(), (20, 0));
    }
);
