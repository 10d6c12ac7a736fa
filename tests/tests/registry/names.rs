//! Names: what they share, and how they are found and checked.

use resilience::CircuitState::{Closed, Open};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, RateLimited, UnknownPolicy};
use resilience::testing::isolate;
use resilience::{Bulkhead, Circuit, Policy, Registry, Retry, resilient};
use tests::{Outcome, Parked, TRANSIENT, attempt, call, calls, kind, rejection, secs};

#[resilient(circuit(name = "inventory", min_calls = 2), bulkhead(name = "inventory", concurrency = 1, queue = 0))]
async fn defines(outcome: Outcome) -> Outcome {
    outcome
}

#[resilient(circuit = "inventory", bulkhead = "inventory")]
async fn refers(outcome: Outcome) -> Outcome {
    outcome
}

// `check` sees every function in this binary, so "payments" is the only name that any of them may leave undefined.
#[resilient(policy = "payments")]
async fn pay_at_attempt(wanted: u32) -> Outcome {
    if attempt() == wanted { Ok(()) } else { Err(TRANSIENT) }
}

struct Client;

impl Client {
    #[resilient(retry, circuit)]
    #[expect(dead_code, reason = "the registry must know it without a call")]
    async fn never_called(&self) -> Outcome {
        Ok(())
    }
}

#[test]
fn the_global_registry_knows_a_function_by_its_path_before_any_call() {
    let (_client, name) = (Client, concat!(module_path!(), "::Client::never_called"));
    let registry = resilience::registry();
    assert!(registry.policy_names().iter().any(|known| known == name));
    assert_eq!(registry.policy(name).unwrap().name(), name);
    assert_eq!(registry.circuit(name).unwrap().state(), Closed);
    assert!(registry.policy("nobody's").is_none() && registry.circuit("nobody's").is_none());
}

#[tokio::test(start_paused = true)]
async fn one_name_is_one_state_for_functions_and_builders() {
    let _isolation = isolate();
    let built = Policy::builder("built").circuit("inventory").bulkhead("inventory").build().unwrap();
    let holder = Parked::new(&built).await;
    let refused = rejection(refers(Ok(())).await);
    assert_eq!((refused.kind(), refused.name()), (BulkheadFull, "inventory"));

    assert_eq!(holder.finish(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(refers(Err(TRANSIENT)).await, Err(TRANSIENT));
    let refused = rejection(defines(Ok(())).await);
    assert_eq!((refused.kind(), refused.name()), (CircuitOpen, "inventory"));
}

#[tokio::test(start_paused = true)]
async fn private_registries_share_nothing_and_a_bare_name_has_the_defaults() {
    let registries = [Registry::new(), Registry::new()];
    let builder = Policy::builder("private").circuit("inventory").bulkhead("inventory");
    let [first, second] = registries.each_ref().map(|registry| builder.clone().build_in(registry).unwrap());
    calls(&first, 10, Err(TRANSIENT)).await;
    calls(&second, 9, Err(TRANSIENT)).await;
    assert_eq!(registries.each_ref().map(|registry| registry.circuit("inventory").unwrap().state()), [Open, Closed]);
    assert_eq!(registries[0].snapshot().bulkhead("inventory").unwrap().limit, 100);
    assert_eq!(registries[0].policy_names(), ["private"]);
    assert!(resilience::registry().policy("private").is_none());
}

#[tokio::test(start_paused = true)]
async fn a_function_follows_the_policy_that_it_refers_to_while_something_defines_it() {
    let isolation = isolate();
    let registry = isolation.registry();
    let refused = rejection(pay_at_attempt(1).await);
    assert_eq!((refused.kind(), refused.name()), (UnknownPolicy, "payments"));
    let problem = registry.check().unwrap_err().to_string();
    assert!(["`payments`", "pay_at_attempt", file!()].iter().all(|part| problem.contains(part)), "{problem}");

    Policy::builder("payments").retry(Retry::new().max(1)).build().unwrap();
    registry.check().unwrap();
    assert_eq!((pay_at_attempt(2).await, pay_at_attempt(3).await), (Ok(()), Err(TRANSIENT)));

    Policy::builder("payments").retry(Retry::new().max(2)).build().unwrap();
    assert_eq!(pay_at_attempt(3).await, Ok(()));

    assert!(registry.remove("payments"));
    assert_eq!(kind(pay_at_attempt(1).await), UnknownPolicy);
    assert!(registry.policy("payments").is_none() && registry.check().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_definition_that_conflicts_is_refused_with_both_places_and_changes_nothing() {
    let registry = Registry::new();
    let orders = |min_calls| Circuit::named("orders").min_calls(min_calls);
    let (first, first_line) = (Policy::builder("first").circuit(orders(1)), line!());
    let (second, second_line) = (Policy::builder("second").circuit(orders(5)), line!());
    let first = first.build_in(&registry).unwrap();
    let problem = second.build_in(&registry).unwrap_err().to_string();
    let places = [first_line, second_line].map(|line| format!("{}:{line}", file!()));
    assert!(problem.contains("min_calls") && places.iter().all(|place| problem.contains(place)), "{problem}");

    registry.check().unwrap();
    assert_eq!(registry.policy_names(), ["first"]);
    calls(&first, 1, Err(TRANSIENT)).await;
    assert_eq!(kind(call(&first, Ok(())).await), CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_builder_conflicts_with_an_attribute_too() {
    let _isolation = isolate();
    let problem = Policy::builder("built").bulkhead(Bulkhead::named("inventory").concurrency(2)).build().unwrap_err();
    assert_eq!(problem.to_string().matches(file!()).count(), 2, "{problem}");
}

#[tokio::test(start_paused = true)]
async fn definitions_that_agree_or_set_different_options_add_up() {
    let registry = Registry::new();
    let orders = Circuit::named("orders").min_calls(1);
    let policy = Policy::builder("first").circuit(orders.open_jitter(0.0)).build_in(&registry).unwrap();
    Policy::builder("second").circuit(orders.open_for(secs(7))).build_in(&registry).unwrap();
    calls(&policy, 1, Err(TRANSIENT)).await;
    assert_eq!(rejection(call(&policy, Ok(())).await).retry_after(), Some(secs(7)));
}

#[test]
fn everything_is_listed_in_order_and_reset_together() {
    let registry = Registry::new();
    for name in ["b", "c", "a"] {
        Policy::builder(name).circuit(Circuit::new()).build_in(&registry).unwrap();
        registry.circuit(name).unwrap().force_open();
    }
    registry.reset_all();
    assert_eq!(registry.policy_names(), ["a", "b", "c"]);
    let circuits = registry.circuits();
    let states: Vec<_> = circuits.iter().map(|circuit| (circuit.name(), circuit.state())).collect();
    assert_eq!(states, [("a", Closed), ("b", Closed), ("c", Closed)]);
}

#[tokio::test(start_paused = true)]
async fn functions_share_a_named_limit() {
    #[resilient(rate_limit(name = "annotated.search", rate = 1))]
    async fn defines() -> Outcome {
        Ok(())
    }
    #[resilient(rate_limit = "annotated.search")]
    async fn refers() -> Outcome {
        Ok(())
    }
    let _isolation = isolate();
    assert_eq!((refers().await, kind(defines().await)), (Ok(()), RateLimited));
}
