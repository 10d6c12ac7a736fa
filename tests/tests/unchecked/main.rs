//! Attributes that conflict, in a program that never checks. It is a binary of its own, since they spoil the global
//! registry, and one test, since only the registry's first use logs them.

use resilience::{Config, Policy, RejectionKind, resilient};
use tests::{Outcome, TRANSIENT, kind, record_logs};
use tracing::Level;

mod a_file_that_sorts_first;

const FIRST_LINE: u32 = line!() + 1;
#[resilient(circuit(name = "orders", min_calls = 2), bulkhead(name = "db", concurrency = 1))]
async fn written_first(outcome: Outcome) -> Outcome {
    outcome
}

const SECOND_LINE: u32 = line!() + 1;
#[resilient(circuit(name = "orders", min_calls = 1))]
async fn called_first(outcome: Outcome) -> Outcome {
    outcome
}

#[resilient(policy = "payments")]
async fn undefined() -> Outcome {
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_logged_once_and_the_definition_first_by_file_and_line_holds() {
    let (lines, _guard) = record_logs(Level::ERROR);
    assert_eq!(called_first(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(written_first(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(called_first(Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(a_file_that_sorts_first::query().await, Ok(()));
    assert_eq!(kind(undefined().await), RejectionKind::UnknownPolicy);
    let registry = resilience::registry();
    assert_eq!(registry.snapshot().bulkhead("db").unwrap().limit, 7);

    let places = [FIRST_LINE, SECOND_LINE].map(|line| format!("{}:{line}", file!()));
    let names_both = |text: &String| text.contains("min_calls") && places.iter().all(|place| text.contains(place));
    let lines = lines.take();
    assert!(lines.len() == 2 && lines.iter().any(names_both), "{lines:?}");

    let error = registry.check().unwrap_err();
    assert!(error.problems().len() == 3 && error.problems().iter().any(names_both), "{error}");
    assert!(["concurrency", "`payments`"].iter().all(|part| error.to_string().contains(part)), "{error}");

    Policy::builder("unrelated").circuit("other").build().expect("others' conflicts do not stop a build");

    let apply = |toml| registry.apply(Config::from_toml(toml).unwrap());
    apply("circuits.orders.probes = 2").expect("nor do they stop a file");
    let its_own = "circuits.orders.min_calls = 3\npolicies.a.circuit = { name = 'orders', min_calls = 4 }";
    let error = apply(its_own).unwrap_err();
    assert!(error.problems().len() == 1 && error.to_string().contains("policies.a"), "{error}");
}
