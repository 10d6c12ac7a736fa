//! `patience` and `max = "forever"`: waiting where a call would have been refused.

mod limits;
mod outages;

use resilience::{CircuitState, Config, Registry, RejectionKind, Retry, resilient};
use tests::{HOUR, Script, Subject, TRANSIENT, both, hinted, kind, let_tasks_run, ms, rejection, secs, timed};
use tokio::time::sleep;

both! {
    #[policy(circuit, patience = "forever")]
    async fn a_waiter_goes_the_moment_that_its_circuit_is_reset(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open();
        let waiter = tokio::spawn(timed(subject.call(Ok(()))));
        sleep(HOUR).await;
        assert_eq!(subject.counts().patient_waiters, 1);
        subject.circuit().reset();
        assert_eq!(waiter.await.unwrap(), (Ok(()), HOUR));
        assert_eq!((subject.counts().patient_waiters, subject.counts().rejected), (0, 0));
    }

    #[policy(circuit, patience = "forever")]
    async fn a_waiter_goes_when_a_force_runs_out(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open_for(secs(90), "");
        assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), secs(90)));
    }

    #[policy(circuit, patience = "3s")]
    async fn a_call_is_refused_once_its_patience_is_used_up(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open_for(secs(10), "");
        let (result, waited) = timed(subject.call(Ok(()))).await;
        let refusal = rejection(result);
        assert_eq!((refusal.kind(), refusal.retry_after(), waited), (RejectionKind::CircuitOpen, Some(secs(7)), secs(3)));
        assert_eq!(subject.counts().patient_waiters, 0);
    }

    #[policy(circuit, bulkhead(concurrency = 1, queue = 0), patience = "3s")]
    async fn patience_is_for_all_of_a_calls_waits_together(subject: Subject) {
        let holder = subject.park().await;
        subject.circuit().force_open_for(secs(2), "");
        let (result, waited) = timed(subject.call(Ok(()))).await;
        assert_eq!((kind(result), waited), (RejectionKind::BulkheadFull, secs(3)));
        holder.cancel().await;
    }

    #[policy(circuit, deadline = "5s", patience = "forever")]
    async fn the_deadline_ends_a_wait_and_one_that_would_outlast_it_is_not_begun(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open_for(secs(6), "");
        let (result, waited) = timed(subject.call(Ok(()))).await;
        assert_eq!((kind(result), waited), (RejectionKind::CircuitOpen, ms(0)));
        subject.circuit().force_open();
        let (result, waited) = timed(subject.call(Ok(()))).await;
        assert_eq!((kind(result), waited, subject.counts().patient_waiters), (RejectionKind::DeadlineExceeded, secs(5), 0));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "1m", open_jitter = 0.0), retry(max = 1), patience = "forever")]
    async fn a_retry_waits_out_a_break_and_that_uses_no_attempt(subject: Subject) {
        let script = Script::new([(0, Err(TRANSIENT)), (0, Ok(()))]);
        assert_eq!(subject.play(&script).await, Ok(1));
        assert_eq!((script.starts(), subject.counts().retries), (vec![0, 60_000], 1));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "1m"), retry, patience = "5s")]
    async fn a_retry_that_runs_out_of_patience_ends_with_its_own_error(subject: Subject) {
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(subject.counts().attempts, 1);
    }

    #[policy(retry(jitter = 0.0), patience = "10m")]
    async fn a_hint_beyond_max_delay_is_waited_for_while_patience_lasts(subject: Subject) {
        let script = Script::new([(0, Err(hinted(secs(240))))]);
        let call = subject.spawn(&script).await;
        assert_eq!(subject.counts().patient_waiters, 1);
        assert_eq!(call.await.unwrap(), Err(hinted(secs(240))));
        assert_eq!((script.starts(), subject.counts().patient_waiters), (vec![0, 240_000, 480_000], 0));
    }

    #[policy(circuit, bulkhead(concurrency = 1), rate_limit(rate = 1), retry, patience = "forever")]
    async fn a_dropped_waiter_leaves_nothing_behind(subject: Subject) {
        let holder = subject.park().await;
        let for_tokens = subject.park().await;
        sleep(secs(1)).await;
        let others = [for_tokens, subject.park().await];
        subject.circuit().force_open();
        let for_circuit = subject.park().await;
        assert_eq!(subject.counts().patient_waiters, 3);
        for waiter in others.into_iter().chain([for_circuit, holder]) {
            waiter.cancel().await;
        }
        assert_eq!((subject.counts().patient_waiters, subject.load()), (0, (0, 0)));
        subject.circuit().reset();
        assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), ms(0)));
    }

    #[policy(retry(max = "forever", max_delay = "1s"))]
    async fn endless_retries_go_on_until_an_answer(subject: Subject) {
        let script = Script::new(std::iter::repeat_n((0, Err(TRANSIENT)), 500).chain([(0, Ok(()))]));
        assert_eq!(subject.play(&script).await, Ok(500));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "10s", open_jitter = 0.0))]
    async fn an_open_circuit_always_says_when_to_try_again(subject: Subject) {
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(10)));
        sleep(secs(10)).await;
        let _probe = subject.park().await;
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(1)));
        subject.circuit().force_open();
        assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(30)));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "10s", open_jitter = 0.0))]
    async fn ready_lets_one_consumer_probe_and_the_rest_follow_once_it_has_closed(subject: Subject) {
        subject.calls(1, Err(TRANSIENT)).await;
        let consumers = Vec::from_iter((0..8).map(|_| {
            let subject = subject.clone();
            tokio::spawn(timed(async move {
                subject.circuit().ready().await;
                subject.slow(secs(2), Ok(())).await.unwrap();
            }))
        }));
        let mut ends = Vec::new();
        for consumer in consumers {
            ends.push(consumer.await.unwrap().1.as_secs());
        }
        assert_eq!(ends, [12, 14, 14, 14, 14, 14, 14, 14]);
        assert_eq!(timed(subject.circuit().ready()).await.1, ms(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_waits_on_the_circuit_that_refuses_a_handler() {
    let registry = Registry::seeded(1);
    let file = r#"
        policies.handler = { circuit = "mail" }
        policies.worker = { circuit = "mail", patience = "forever", retry = { max = "forever" } }
    "#;
    registry.apply(Config::from_toml(file).unwrap()).unwrap();
    let [handler, worker] = ["handler", "worker"].map(|name| Subject::of(registry.policy(name).unwrap(), &registry));
    let circuit = registry.circuit("mail").unwrap();
    circuit.force_open();
    let job = tokio::spawn(worker.call(Ok(())));
    let_tasks_run().await;
    assert_eq!(kind(handler.call(Ok(())).await), RejectionKind::CircuitOpen);
    circuit.reset();
    assert_eq!((job.await.unwrap(), circuit.state()), (Ok(()), CircuitState::Closed));
    let explained = registry.explain("worker").unwrap().to_string();
    assert_eq!(explained.matches(r#""forever""#).count(), 2, "{explained}");
}

#[test]
fn a_word_other_than_forever_is_refused_with_what_is_accepted() {
    for (file, accepted) in [
        (r#"policies.a.patience = "always""#, r#"such as "10m", or "forever""#),
        (r#"policies.a.retry.max = "always""#, r#"from 0 to 4294967295, or "forever""#),
        (r#"policies.a.retry.max = "10s""#, r#"from 0 to 4294967295, or "forever""#),
        (r#"policies.a.timeout = "forever""#, "a duration above 0"),
    ] {
        let error = Config::from_toml(file).unwrap_err().to_string();
        assert!(error.contains(accepted), "{error}");
    }
    assert!(resilience::Policy::builder("a").retry(Retry::new().forever()).build_in(Registry::new()).is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_budget_ends_no_endless_call_even_if_its_error_cannot_be_kept() {
    #[resilient(retry(max = "forever"))]
    async fn job(back_at: tokio::time::Instant) -> Result<(), Box<dyn std::error::Error>> {
        if tokio::time::Instant::now() < back_at { Err("down".into()) } else { Ok(()) }
    }
    let _isolation = resilience::testing::isolate();
    let back_at = tokio::time::Instant::now() + secs(60);
    let results = futures_util::future::join_all((0..300).map(|_| job(back_at))).await;
    assert!(results.iter().all(Result::is_ok));
}
