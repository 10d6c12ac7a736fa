//! A call whose retry the budget or the circuit holds back.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;

use futures_util::poll;
use resilience::CircuitState::{HalfOpen, Open};
use resilience::RejectionKind::CircuitOpen;
use resilience::testing::isolate;
use resilience::{Circuit, Policy, Retry, StopReason, Verdict, resilient};
use tests::{CONFLICT, FATAL, HANG, Load, Outcome, Script, Subject, TRANSIENT, both, kind, ms, panics, secs, timed};
use tokio::time::sleep;

/// Leaves the budget with nothing to give for seconds to come, the trickle included.
async fn spend_budget(subject: &Subject) {
    Load::steady(300, 10).offer(|_| subject.call(Err(TRANSIENT))).await;
    while {
        let retries = subject.counts().retries;
        subject.calls(1, Err(TRANSIENT)).await;
        subject.counts().retries == retries
    } {}
}

both!(
    #[policy(retry(jitter = 0.0, budget = 0.001), bulkhead(concurrency = 1), rate_limit(rate = 1_000, per = "1000h"))]
    async fn it_keeps_to_its_backoff_holds_nothing_and_ends_with_its_own_error(subject: Subject) {
        spend_budget(&subject).await;
        let (before, tokens) = (subject.counts(), subject.bucket().tokens);
        let mut call = pin!(timed(subject.script([Err(CONFLICT), Ok(())])));
        assert!(poll!(&mut call).is_pending());
        assert_eq!(subject.load(), (0, 0));
        assert_eq!(call.await, (Err(CONFLICT), ms(700)));

        let after = subject.counts();
        assert_eq!((after.attempts, after.retries), (before.attempts + 1, before.retries));
        assert_eq!(after.retries_stopped_by(StopReason::Budget), before.retries_stopped_by(StopReason::Budget) + 1);
        assert_eq!((after.failed, (tokens - subject.bucket().tokens).round()), (before.failed + 1, 1.0));
    }

    #[policy(retry(jitter = 0.0, budget = 0.001))]
    async fn an_answer_after_a_run_of_failures_lets_its_next_retry_go(subject: Subject) {
        spend_budget(&subject).await;
        let script = Script::new([(0, Err(TRANSIENT)), (0, Ok(()))]);
        let call = subject.spawn(&script).await;
        sleep(ms(150)).await;
        subject.calls(1, Ok(())).await;
        assert_eq!((call.await.unwrap(), script.starts()), (Ok(1), vec![0, 300]));
    }

    #[policy(retry(jitter = 0.0, budget = 0.001), deadline = "500ms")]
    async fn it_begins_no_wait_that_would_pass_its_deadline(subject: Subject) {
        spend_budget(&subject).await;
        assert_eq!(timed(subject.call(Err(CONFLICT))).await, (Err(CONFLICT), ms(300)));
    }

    #[policy(retry(jitter = 0.0, max_delay = "2s"))]
    async fn it_waits_for_the_retries_of_others_no_longer_than_max_delay_or_its_caller(subject: Subject) {
        for _ in 0..30 {
            subject.spawn(&Script::new([(0, Err(TRANSIENT)), (HANG, Ok(()))])).await;
        }
        sleep(secs(30)).await;
        // This takes the trickle's turn.
        subject.spawn(&Script::new([(0, Err(TRANSIENT)), (HANG, Ok(()))])).await;
        let enclosing = Subject::build(|p| p.timeout(ms(950)));
        assert_eq!(timed(enclosing.policy().run(|| subject.call(Err(CONFLICT)))).await, (Err(CONFLICT), ms(900)));
        assert_eq!(timed(subject.call(Err(CONFLICT))).await, (Err(CONFLICT), ms(2_700)));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "650ms", open_jitter = 0.0), retry(jitter = 0.0))]
    #[takes(key)]
    async fn it_sits_out_a_break_that_ends_within_its_backoff_while_new_calls_are_refused(subject: Subject) {
        let (subject, script) = (subject.key("a"), Script::new([(0, Err(TRANSIENT)), (0, Ok(()))]));
        let call = subject.spawn(&script).await;
        let (refused, took) = timed(subject.run(panics)).await;
        assert_eq!((kind(refused), took), (CircuitOpen, ms(0)));
        assert_eq!((call.await.unwrap(), script.starts()), (Ok(1), vec![0, 700]));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "701ms", open_jitter = 0.0), retry(jitter = 0.0))]
    async fn it_ends_at_once_if_the_break_outlasts_its_backoff(subject: Subject) {
        assert_eq!(timed(subject.script([Err(TRANSIENT), Ok(())])).await, (Err(TRANSIENT), ms(0)));
        assert_eq!(subject.counts().retries_stopped_by(StopReason::CircuitOpen), 1);
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "500ms"), retry, deadline = "450ms")]
    async fn it_ends_at_once_if_the_break_outlasts_its_deadline(subject: Subject) {
        assert_eq!(timed(subject.script([Err(TRANSIENT), Ok(())])).await, (Err(TRANSIENT), ms(0)));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "500ms", open_jitter = 0.0), retry(jitter = 0.0))]
    async fn it_ends_with_its_own_error_if_the_circuit_is_forced_open_meanwhile(subject: Subject) {
        let call = subject.spawn(&Script::new([(0, Err(TRANSIENT)), (0, Ok(()))])).await;
        subject.circuit().force_open();
        let (result, took) = timed(call).await;
        assert_eq!((result.unwrap(), took), (Err(TRANSIENT), ms(100)));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "600ms", open_jitter = 0.0), retry(jitter = 0.0))]
    async fn it_waits_for_the_outcome_of_a_probe_that_is_out_when_its_backoff_ends(subject: Subject) {
        for (probe, expected) in [(Ok(()), Ok(1)), (Err(FATAL), Err(TRANSIENT))] {
            let call = subject.spawn(&Script::new([(0, Err(TRANSIENT)), (0, Ok(()))])).await;
            assert_eq!(subject.state(), Open);
            sleep(ms(650)).await;
            let running = subject.park().await;
            sleep(ms(300)).await;
            assert_eq!((subject.state(), call.is_finished()), (HalfOpen, false));
            assert_eq!(running.finish(probe.clone()).await, probe);
            let (result, took) = timed(call).await;
            assert_eq!((result.unwrap(), took), (expected, ms(50)));
        }
    }
);

/// Fails with a share of the connection. Its retry needs the connection to itself.
async fn query(connection: &Arc<()>) -> Result<(), Arc<()>> {
    let is_free = Arc::strong_count(connection) == 1;
    if resilience::attempt() == Some(2) && is_free { Ok(()) } else { Err(connection.clone()) }
}

#[tokio::test(start_paused = true)]
async fn the_error_that_it_kept_is_dropped_before_its_retry_runs() {
    #[resilient(circuit(consecutive_failures = 1, open_for = "200ms"), retry, on_reject = |_| Arc::default())]
    async fn annotated(connection: &Arc<()>) -> Result<(), Arc<()>> {
        query(connection).await
    }
    let (_isolation, connection) = (isolate(), Arc::new(()));
    assert_eq!(annotated(&connection).await, Ok(()));

    let circuit = Circuit::new().consecutive_failures(1).open_for(ms(200));
    let policy = Policy::builder("built").circuit(circuit).retry(Retry::new()).build().unwrap();
    let built = policy.run(|| query(&connection)).on_reject(|_| Arc::default());
    let judge = |result: &Result<(), _>| if result.is_ok() { Verdict::success() } else { Verdict::transient() };
    assert_eq!(built.classify(judge).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn its_fallback_gets_its_own_error_once() {
    let subject = Subject::build(|p| p.retry(Retry::new().budget(0.001)));
    spend_budget(&subject).await;
    let call = subject.policy().run(|| ready(Outcome::Err(CONFLICT)));
    assert_eq!(call.fallback(|error| ready(if error == CONFLICT { Ok(()) } else { Err(error) })).await, Ok(()));
    assert_eq!(subject.counts().fallbacks, 1);
}
