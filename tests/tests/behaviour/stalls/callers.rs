//! Callers that give up, and callers that stop polling.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use resilience::{Cause, CircuitState};
use tests::{Call, Subject, TRANSIENT, both, ms, secs};
use tokio::time::{sleep, timeout};

use super::world::Condition::{Losing, Up};
use super::world::{Dependency, QUICK, keep_busy, offer, openings};

fn within(limit: Duration, call: Call) -> Call {
    timeout(limit, call).map(|outcome| outcome.unwrap_or(Err(TRANSIENT))).boxed()
}

/// As a request is: it connects, and only when polled again does it ask.
fn in_two_steps(subject: &Subject, step: Duration) -> Call {
    subject.run(move || async move {
        sleep(step).await;
        sleep(step).await;
        Ok(())
    })
}

async fn a_reader_that_pauses_loses_nothing(subject: &Subject) {
    Dependency::known_to(subject, ms(50)).await;
    let steps = std::iter::once(ms(1)).chain([ms(20); 59]);
    let mut answers = stream::iter(steps).map(|step| in_two_steps(subject, step)).buffered(20);
    assert_eq!(answers.next().await, Some(Ok(())));
    sleep(secs(60)).await;
    assert_eq!(answers.collect::<Vec<_>>().await, vec![Ok(()); 59]);
    assert_eq!(openings(subject), []);
}

both! {
    #[policy(circuit, retry, bulkhead)]
    async fn a_timeout_around_the_call_opens_the_circuit(subject: Subject) {
        let dependency = Dependency::known_to(&subject, QUICK).await;
        // Only the time during which an attempt waits counts, so five seconds of it take the first pair 25.
        for (limit, rate, opens_within) in
            [(100, 2, 26), (100, 200, 6), (250, 50, 6), (1_000, 2, 7), (1_000, 200, 6), (8_000, 2, 7), (8_000, 200, 6)]
        {
            let traffic = |length| offer(rate, length, || within(ms(limit), dependency.call(&subject)));
            dependency.set(Losing);
            traffic(secs(opens_within)).await;
            assert_eq!(openings(&subject), [Cause::Stalled], "{limit} ms at {rate} a second");
            dependency.set(Up);
            traffic(secs(5)).await;
            assert_eq!(traffic(secs(1)).await.unserved().await, 0, "{limit} ms at {rate} a second");
            sleep(secs(10)).await;
        }
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_lone_worker_with_a_timeout_around_its_calls_opens_the_circuit(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        for _ in 0..10 {
            assert_eq!(subject.state(), CircuitState::Closed);
            assert_eq!(within(secs(8), subject.hang()).await, Err(TRANSIENT));
        }
        assert_eq!(openings(&subject), [Cause::Stalled]);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_batch_that_is_given_up_at_once_opens_the_circuit(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        futures_util::future::join_all((0..10).map(|_| within(secs(8), subject.hang()))).await;
        assert_eq!(openings(&subject), [Cause::Stalled]);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn an_impatient_client_does_not_open_the_circuit(subject: Subject) {
        let dependency = Dependency::new(ms(400));
        for limit in [1, 100, 399] {
            offer(50, secs(20), || within(ms(limit), dependency.call(&subject))).await;
            assert_eq!((dependency.call(&subject).await, openings(&subject)), (Ok(()), vec![]), "{limit} ms");
        }
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_client_that_gives_up_on_its_slow_requests_does_not_shut_out_the_rest(subject: Subject) {
        let dependency = Dependency::known_to(&subject, QUICK).await;
        let impatient = offer(100, secs(30), || within(ms(300), subject.slow(secs(2), Ok(()))));
        let (_, served) = tokio::join!(impatient, offer(1, secs(30), || dependency.call(&subject)));
        assert_eq!((served.unserved().await, openings(&subject)), (0, vec![]));
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_pause_of_the_reader_is_no_hang(subject: Subject) {
        a_reader_that_pauses_loses_nothing(&subject).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_pause_of_the_reader_is_no_hang_in_a_busy_service(subject: Subject) {
        keep_busy(&subject);
        a_reader_that_pauses_loses_nothing(&subject).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn calls_that_are_put_aside_and_then_dropped_are_no_hang(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        keep_busy(&subject);
        let mut calls = Vec::from_iter((0..20).map(|_| subject.slow(QUICK, Ok(()))));
        assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
        sleep(secs(60)).await;
        drop(calls);
        assert_eq!(openings(&subject), []);
    }

    #[policy(circuit, retry, bulkhead)]
    async fn calls_that_are_polled_all_the_time_still_stall(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        keep_busy(&subject);
        let mut calls = futures_util::future::join_all((0..10).map(|_| subject.hang()));
        for _ in 0..300 {
            assert!(timeout(ms(20), &mut calls).await.is_err());
        }
        assert_eq!(openings(&subject), [Cause::Stalled]);
    }
}
