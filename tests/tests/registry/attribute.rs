//! What a file may and may not give an annotated function.

use std::sync::atomic::{AtomicU32, Ordering};

use resilience::{Config, RejectionKind, resilient, testing};
use tests::{Outcome, TRANSIENT, kind, record_logs, secs};
use tracing::Level;

use crate::{apply, assert_mentions, refusal};

fn fail(runs: &AtomicU32) -> Outcome {
    runs.fetch_add(1, Ordering::SeqCst);
    Err(TRANSIENT)
}

#[resilient(retry(max = 1))]
async fn only_retries(runs: &AtomicU32) -> Outcome {
    tokio::time::sleep(secs(5)).await;
    fail(runs)
}

#[resilient(circuit)]
async fn runs_once(runs: &AtomicU32) -> Outcome {
    fail(runs)
}

#[resilient(policy = "charge", retry(idempotent = false))]
async fn charge(runs: &AtomicU32) -> Outcome {
    fail(runs)
}

#[resilient(policy = "refund", extends = "charge")]
async fn refund(runs: &AtomicU32) -> Outcome {
    fail(runs)
}

#[resilient(policy = "payments")]
async fn refers(runs: &AtomicU32) -> Outcome {
    fail(runs)
}

async fn runs_of(function: impl AsyncFn(&AtomicU32) -> Outcome) -> u32 {
    let runs = AtomicU32::new(0);
    assert_eq!(function(&runs).await, Err(TRANSIENT));
    runs.into_inner()
}

#[tokio::test(start_paused = true)]
async fn a_file_and_a_variable_tune_a_function_by_its_path() {
    let isolation = testing::isolate();
    assert_eq!(runs_of(only_retries).await, 2);
    apply(isolation.registry(), r#"policies."registry::attribute::only_retries".retry.max = 4"#);
    assert_eq!(runs_of(only_retries).await, 5);
    let variable = ("RESILIENCE__POLICIES__REGISTRY_ATTRIBUTE_ONLY_RETRIES__RETRY__MAX", "0");
    isolation.registry().apply(Config::default().with_vars([variable]).unwrap()).unwrap();
    assert_eq!(runs_of(only_retries).await, 1);
}

#[tokio::test]
async fn a_file_cannot_add_what_a_function_was_compiled_without() {
    let isolation = testing::isolate();
    for (function, entry, fix) in [
        ("runs_once", "retry = true", "Add `retry`"),
        ("runs_once", "hedge.after = \"1s\"", "Add `hedge`"),
        ("runs_once", "extends = \"charge\"", "Add `retry`"),
        ("only_retries", "timeout = \"1s\"", "Add `circuit` or `timeout`"),
        ("only_retries", "bulkhead = \"db\"", "Add `circuit` or `timeout`"),
    ] {
        let path = format!("registry::attribute::{function}");
        let error = refusal(isolation.registry(), &format!("[policies.{path:?}]\n{entry}"));
        assert_mentions(error, &[&format!("`{path}` at"), "attribute.rs:", fix]);
    }
    assert_eq!(runs_of(runs_once).await, 1);
}

#[tokio::test(start_paused = true)]
async fn defaults_give_a_function_nothing_that_it_cannot_do() {
    let isolation = testing::isolate();
    apply(isolation.registry(), "[defaults]\ntimeout = \"1s\"\nretry = { max = 9, idempotent = true }");
    assert_eq!([runs_of(only_retries).await, runs_of(runs_once).await, runs_of(charge).await], [2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn nothing_outside_the_code_undoes_idempotent_false() {
    let isolation = testing::isolate();
    for toml in [
        "policies.charge.retry.idempotent = true",
        "policies.refund.retry.idempotent = true",
        "policies.refund.extends = \"lax\"\npolicies.lax.retry = true",
        "policies.payments = { extends = \"charge\", retry.idempotent = true }",
    ] {
        assert_mentions(refusal(isolation.registry(), toml), &["idempotent", "attribute.rs:", "change the code"]);
    }
    let config = Config::default().with_vars([("RESILIENCE__POLICIES__CHARGE__RETRY__IDEMPOTENT", "true")]);
    assert_mentions(isolation.registry().apply(config.unwrap()).unwrap_err(), &["registry::attribute::charge"]);
    assert_eq!([runs_of(charge).await, runs_of(refund).await], [1, 1]);

    apply(isolation.registry(), "policies.refund.extends = \"also\"\npolicies.also.retry.idempotent = false");
    assert_eq!(runs_of(refund).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_function_that_refers_to_a_policy_follows_the_file() {
    let isolation = testing::isolate();
    assert_eq!(kind(refers(&AtomicU32::new(0)).await), RejectionKind::UnknownPolicy);
    apply(isolation.registry(), "policies.payments.circuit.consecutive_failures = 1");
    assert_eq!(runs_of(refers).await, 1);
    assert_eq!(kind(refers(&AtomicU32::new(0)).await), RejectionKind::CircuitOpen);

    let (logs, _guard) = record_logs(Level::WARN);
    apply(isolation.registry(), "");
    assert_mentions(logs.take().concat(), &["`payments`, which nothing defines"]);
    assert_eq!(kind(refers(&AtomicU32::new(0)).await), RejectionKind::UnknownPolicy);
}
