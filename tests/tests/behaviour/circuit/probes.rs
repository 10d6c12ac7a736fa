//! A circuit always recovers.

use resilience::CircuitState::{Closed, HalfOpen, Open};
use resilience::Policy;
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, TimedOut};
use tests::{CONFLICT, PERMANENT, Subject, TRANSIENT, both, kind, ms, panics, rejection, secs};
use tokio::time::sleep;

/// Opens the circuit, and waits out a break of up to 30 s.
async fn await_probe(subject: &Subject) {
    subject.calls(10, Err(TRANSIENT)).await;
    assert_eq!(subject.state(), Open);
    sleep(secs(33)).await;
}

both!(
    #[policy(circuit(open_for = "5s", open_jitter = 0.0))]
    async fn the_first_call_after_the_break_is_a_probe_and_closing_empties_the_window(subject: Subject) {
        subject.calls(10, Err(TRANSIENT)).await;
        sleep(ms(4_999)).await;
        assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
        sleep(ms(1)).await;
        assert_eq!(subject.state(), Open);

        let probe = subject.park().await;
        assert_eq!(subject.state(), HalfOpen);
        assert_eq!(probe.finish(Ok(())).await, Ok(()));
        assert_eq!((subject.state(), subject.window()), (Closed, (0, 0)));
        subject.calls(9, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
    }

    #[policy(circuit(open_for = "30s", open_jitter = 0.0))]
    async fn a_failed_probe_starts_a_whole_new_break(subject: Subject) {
        await_probe(&subject).await;
        assert_eq!(subject.slow(secs(7), Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(30)));
    }

    #[policy(circuit)]
    async fn fifty_callers_race_for_one_probe_and_one_gets_it(subject: Subject) {
        await_probe(&subject).await;
        let calls = (0..50).map(|_| tokio::spawn(subject.slow(secs(1), Ok(()))));
        let results = futures_util::future::join_all(calls).await.into_iter().map(Result::unwrap);
        let refusals: Vec<_> = results.filter(Result::is_err).map(kind).collect();
        assert_eq!((refusals, subject.state()), (vec![CircuitOpen; 49], Closed));
    }

    #[policy(circuit)]
    async fn a_probe_that_ends_in_a_conflict_frees_its_slot_and_a_permanent_error_passes(subject: Subject) {
        await_probe(&subject).await;
        assert_eq!((subject.call(Err(CONFLICT)).await, subject.state()), (Err(CONFLICT), HalfOpen));
        assert_eq!((subject.call(Err(PERMANENT)).await, subject.state()), (Err(PERMANENT), Closed));
    }

    #[policy(circuit)]
    async fn a_dropped_probe_frees_its_slot(subject: Subject) {
        await_probe(&subject).await;
        subject.park().await.cancel().await;
        assert_eq!(subject.state(), HalfOpen);
        assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
    }

    #[policy(circuit, bulkhead(concurrency = 1, max_wait = "1s"))]
    async fn a_probe_that_is_refused_or_dropped_in_a_queue_frees_its_slot(subject: Subject) {
        let holder = subject.park().await;
        let sibling = Policy::builder("sibling").circuit(subject.name.as_str());
        Subject::built(sibling, &subject.registry).calls(10, Err(TRANSIENT)).await;
        sleep(secs(33)).await;
        assert_eq!(kind(subject.call(Ok(())).await), BulkheadFull);
        subject.park().await.cancel().await;
        holder.cancel().await;
        assert_eq!(subject.state(), HalfOpen);
        assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
    }

    #[policy(circuit, timeout = "1s")]
    async fn a_probe_that_panics_or_times_out_reopens(subject: Subject) {
        await_probe(&subject).await;
        assert!(tokio::spawn(subject.run(panics)).await.unwrap_err().is_panic());
        assert_eq!(subject.state(), Open);
        sleep(secs(33)).await;
        assert_eq!((kind(subject.hang().await), subject.state()), (TimedOut, Open));
    }

    #[policy(circuit(open_for = "30s"))]
    async fn a_probe_that_has_run_for_the_break_lets_another_in_and_still_counts(subject: Subject) {
        for (outcome, state) in [(Ok(()), Closed), (Err(TRANSIENT), Open)] {
            await_probe(&subject).await;
            let first = subject.park().await;
            sleep(ms(29_999)).await;
            assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
            sleep(ms(1)).await;
            let second = subject.park().await;
            assert!(second.has_started());
            assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);

            assert_eq!(first.finish(outcome.clone()).await, outcome);
            assert_eq!(subject.state(), state);
            assert_eq!((second.finish(Ok(())).await, subject.state()), (Ok(()), state));
        }
    }

    #[policy(circuit(probes = 3))]
    async fn all_probes_must_succeed_to_close(subject: Subject) {
        await_probe(&subject).await;
        for probe in [subject.park().await, subject.park().await, subject.park().await] {
            assert_eq!((kind(subject.call(Ok(())).await), subject.state()), (CircuitOpen, HalfOpen));
            assert_eq!(probe.finish(Ok(())).await, Ok(()));
        }
        assert_eq!(subject.state(), Closed);
    }

    #[policy(circuit(probes = 3))]
    async fn one_failed_probe_reopens_and_the_others_no_longer_decide(subject: Subject) {
        await_probe(&subject).await;
        subject.calls(1, Ok(())).await;
        let late = subject.park().await;
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);

        sleep(secs(33)).await;
        subject.calls(2, Ok(())).await;
        assert_eq!((late.finish(Ok(())).await, subject.state()), (Ok(()), HalfOpen));
    }

    #[policy(circuit)]
    async fn slow_calls_from_before_the_trip_do_not_decide_while_half_open(subject: Subject) {
        let (good, bad) = (subject.park().await, subject.park().await);
        await_probe(&subject).await;
        let probe = subject.park().await;
        assert_eq!((good.finish(Ok(())).await, subject.state()), (Ok(()), HalfOpen));
        assert_eq!((bad.finish(Err(TRANSIENT)).await, subject.state()), (Err(TRANSIENT), HalfOpen));
        assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
        assert_eq!((probe.finish(Ok(())).await, subject.state()), (Ok(()), Closed));
    }

    #[policy(circuit(open_for = "30s", open_jitter = 0.0))]
    async fn a_late_failure_does_not_lengthen_the_break(subject: Subject) {
        let late = subject.park().await;
        subject.calls(10, Err(TRANSIENT)).await;
        sleep(secs(20)).await;
        assert_eq!(late.finish(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(10)));
    }

    #[policy(circuit, retry)]
    async fn a_failed_probe_is_not_retried(subject: Subject) {
        await_probe(&subject).await;
        assert_eq!((subject.script([Err(TRANSIENT), Ok(())]).await, subject.state()), (Err(TRANSIENT), Open));
    }

    #[policy(circuit(counts = "calls"), retry)]
    async fn counting_calls_makes_a_probe_of_a_call_with_its_retries(subject: Subject) {
        await_probe(&subject).await;
        let dropped_in_backoff = tokio::time::timeout(ms(50), subject.call(Err(TRANSIENT))).await;
        assert!(dropped_in_backoff.is_err());
        assert_eq!((subject.script([Err(TRANSIENT), Ok(())]).await, subject.state()), (Ok(()), Closed));
    }
);
