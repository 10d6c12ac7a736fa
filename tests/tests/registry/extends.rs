//! Policies that start from others.

use resilience::{Circuit, Config, Policy, Registry, RejectionKind, Retry};
use tests::{Parked, TRANSIENT, call, calls, kind, rejection, secs};

use crate::{apply, assert_mentions, refusal, registry_with, value};

const SERVICE: &str = r#"
[policies.orders]
timeout = "2s"
retry = { max = 0, jitter = 0.5 }
circuit = { consecutive_failures = 2, open_for = "1m" }
bulkhead = { concurrency = 1, queue = 0 }

[policies."orders.search"]
extends = "orders"
retry.jitter = 0.1

[policies."orders.export"]
extends = "orders.search"
circuit = "exports"
bulkhead.concurrency = 2
"#;

fn service() -> (Registry, [Policy; 3]) {
    let registry = registry_with(Config::from_toml(SERVICE));
    let policies = ["orders", "orders.search", "orders.export"].map(|name| registry.policy(name).unwrap());
    (registry, policies)
}

#[test]
fn a_child_inherits_each_option_that_it_does_not_set() {
    let (registry, _) = service();
    let options = ["timeout", "retry.max", "retry.jitter", "bulkhead.queue", "bulkhead.concurrency"];
    assert_eq!(options.map(|option| value(&registry, "orders.export", option)), [r#""2s""#, "0", "0.1", "0", "2"]);
    assert_eq!(options.map(|option| value(&registry, "orders", option)), [r#""2s""#, "0", "0.5", "0", "1"]);
}

#[tokio::test(start_paused = true)]
async fn a_child_shares_the_circuit_unless_it_names_its_own() {
    let (_registry, [orders, search, export]) = service();
    calls(&search, 2, Err(TRANSIENT)).await;
    assert_eq!(kind(call(&orders, Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(call(&export, Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_child_shares_the_bulkhead_unless_it_gives_it_options() {
    let (_registry, [orders, search, export]) = service();
    let _held = Parked::new(&orders).await;
    assert_eq!(kind(call(&search, Ok(())).await), RejectionKind::BulkheadFull);
    assert_eq!(call(&export, Ok(())).await, Ok(()));
}

#[test]
fn a_change_to_a_parent_reaches_its_descendants() {
    let registry = Registry::new();
    let parent =
        |max, probes| Policy::builder("a").retry(Retry::new().max(max)).circuit(Circuit::named("c").probes(probes));
    parent(1, 2).build_in(&registry).unwrap();
    Policy::builder("b").extends("a").circuit(Circuit::new().window(secs(5))).build_in(&registry).unwrap();
    apply(&registry, "policies.c.extends = \"b\"");
    let values = || ["retry.max", "circuit.probes"].map(|option| value(&registry, "c", option));

    parent(4, 5).build_in(&registry).unwrap();
    assert_eq!(values(), ["4", "5"]);
    apply(&registry, "policies.c.extends = \"b\"\npolicies.a.retry.max = 6\ncircuits.c.probes = 7");
    assert_eq!(values(), ["6", "7"]);
}

#[tokio::test]
async fn a_child_may_be_built_before_its_parent() {
    let registry = Registry::new();
    let child = Policy::builder("child").extends("parent").build_in(&registry).unwrap();
    let refused = rejection(call(&child, Ok(())).await);
    assert_eq!((refused.kind(), refused.name()), (RejectionKind::UnknownPolicy, "parent"));
    assert_mentions(registry.check().unwrap_err(), &["`parent`, which nothing defines"]);
    Policy::builder("parent").build_in(&registry).unwrap();
    assert_eq!(call(&child, Ok(())).await, Ok(()));
}

#[test]
fn a_cycle_an_endless_chain_or_a_missing_parent_is_refused() {
    let registry = Registry::new();
    assert_mentions(refusal(&registry, "policies.a.extends = \"a\""), &["cycle: a → a"]);
    assert_mentions(refusal(&registry, "policies.a.extends = \"typo\""), &["policies.a", "`typo`"]);
    let chain: String = (0..40).map(|index| format!("policies.p{}.extends = \"p{index}\"\n", index + 1)).collect();
    assert_mentions(refusal(&registry, &format!("{chain}[policies.p0]")), &["more than 32"]);

    Policy::builder("a").extends("b").build_in(&registry).unwrap();
    assert_mentions(refusal(&registry, "policies.b.extends = \"a\""), &["cycle: a → b → a"]);
    assert_mentions(Policy::builder("b").extends("a").build_in(&registry).unwrap_err(), &["cycle"]);
    assert_eq!(registry.policy_names(), ["a"]);
}

#[test]
fn a_policy_may_have_32_ancestors_and_no_more() {
    let chain = |ancestors: u32| {
        let heirs = (1..=ancestors).map(|heir| format!("policies.p{heir}.extends = 'p{}'\n", heir - 1));
        Config::from_toml(&heirs.chain(["policies.p0.timeout = '1s'".into()]).collect::<String>()).unwrap()
    };
    assert!(Registry::new().apply(chain(32)).is_ok());
    assert!(Registry::new().apply(chain(33)).unwrap_err().to_string().contains("a chain of more than 32 policies"));
}
