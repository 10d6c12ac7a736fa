//! The caller's span shows where a call's time went.

use std::future::{pending, ready};

use resilience::{Backoff, Bulkhead, Policy, Registry, Retry};
use tests::{Outcome, Parked, TRANSIENT, attempt, call, ms, record_logs};
use tokio::time::{sleep, timeout};
use tracing::field::Empty;
use tracing::{Instrument, Level, info, info_span};

/// The fields that a call leaves on a span that declares them.
async fn fields(call: impl Future) -> String {
    let (logs, _guard) = record_logs(Level::INFO);
    let span = info_span!(
        "request",
        resilience.outcome = Empty,
        resilience.kind = Empty,
        resilience.attempts = Empty,
        resilience.waited_ms = Empty,
    );
    call.instrument(span.clone()).await;
    span.in_scope(|| info!("done"));
    let line = logs.take().pop().unwrap();
    line.split(['{', '}']).nth(1).unwrap_or_default().replace("resilience.", "")
}

fn policy(registry: &Registry) -> Policy {
    let retry = Retry::new().max(2).backoff(Backoff::Constant).delay(ms(100)).jitter(0.0);
    Policy::builder("p").retry(retry).circuit("p").bulkhead(Bulkhead::new().concurrency(1)).build_in(registry).unwrap()
}

async fn fails_once() -> Outcome {
    sleep(ms(30)).await;
    if attempt() == 1 { Err(TRANSIENT) } else { Ok(()) }
}

async fn behind_another(policy: &Policy, call: impl Future) {
    let holder = Parked::new(policy).await;
    let release = async {
        sleep(ms(50)).await;
        holder.finish(Ok(())).await.unwrap();
    };
    tokio::join!(call, release);
}

#[tokio::test(start_paused = true)]
async fn a_span_gets_the_outcome_the_attempts_and_the_wait_of_any_call_that_did_not_succeed_at_once() {
    let registry = Registry::new();
    let policy = policy(&registry);
    assert_eq!(fields(call(&policy, Ok(()))).await, "");
    assert_eq!(fields(behind_another(&policy, call(&policy, Ok(())))).await, "waited_ms=50");
    assert_eq!(
        fields(behind_another(&policy, policy.run(fails_once))).await,
        r#"waited_ms=50 outcome="succeeded" attempts=2 waited_ms=150"#
    );
    assert_eq!(
        fields(policy.run(|| ready(Outcome::Err(TRANSIENT)))).await,
        r#"outcome="failed" kind="Fault" attempts=3 waited_ms=200"#
    );
    assert_eq!(
        fields(timeout(ms(10), policy.run(pending::<Outcome>))).await,
        r#"outcome="cancelled" attempts=1 waited_ms=0"#
    );
    registry.circuit("p").unwrap().force_open();
    assert_eq!(fields(call(&policy, Ok(()))).await, r#"outcome="rejected" kind="circuit_open" attempts=0 waited_ms=0"#);
}

#[tokio::test(start_paused = true)]
async fn each_wait_and_attempt_is_an_event_in_the_callers_span() {
    let (logs, _guard) = record_logs(Level::DEBUG);
    let policy = policy(&Registry::new());
    behind_another(&policy, policy.run(fails_once).instrument(info_span!("request"))).await;
    let logs = logs.take();
    assert!(logs.iter().all(|line| line.starts_with("DEBUG request: ")), "{logs:?}");
    let steps: Vec<_> =
        logs.iter().map(|line| line.trim().rsplit(": ").next().unwrap().replace(r#" policy="p""#, "")).collect();
    let expected = [
        r#"waiting attempt=1 on="bulkhead""#,
        "attempt starts attempt=1 waited_ms=50",
        r#"attempt failed attempt=1 kind="Fault""#,
        r#"retrying attempt=1 wait=100ms kind="Fault""#,
        r#"waiting attempt=2 on="backoff""#,
        "attempt starts attempt=2 waited_ms=150",
        r#"call ended outcome="succeeded" attempts=2 waited_ms=150"#,
    ];
    assert_eq!(steps, expected);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_call_is_an_event_unless_it_was_refused_at_once() {
    let (logs, _guard) = record_logs(Level::DEBUG);
    let registry = Registry::new();
    let policy = policy(&registry);
    let is_told = async || {
        call(&policy, Err(tests::PERMANENT)).instrument(info_span!("request")).await.unwrap_err();
        logs.take().iter().any(|line| line.contains("call ended"))
    };
    assert!(is_told().await);
    registry.circuit("p").unwrap().force_open();
    assert!(!is_told().await);
}
