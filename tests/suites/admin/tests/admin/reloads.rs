//! Files that arrive while overrides and forces are in force.

use resilience::{CircuitState, Config, Error};
use serde_json::json;
use tests::secs;
use tokio::time::sleep;

use crate::Service;
use crate::overrides::of_orders;

const FILE: &str = "policies.orders = { circuit = {}, retry = { max = 2, max_delay = '5s' } }";

fn reload(service: &Service, file: &str) -> Result<(), Error> {
    service.registry.apply(Config::from_toml(file).unwrap())
}

#[tokio::test(start_paused = true)]
async fn overrides_and_forces_survive_a_reload_whose_values_show_when_they_end() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max", 0, "1m")).await.ok();
    service.post("/circuits/orders/force", json!({ "state": "open", "ttl": "1m" })).await.ok();
    reload(&service, "policies.orders = { circuit.probes = 3, retry.max = 7 }").unwrap();
    let seen = || (service.setting("orders", "retry.max"), service.registry.circuit("orders").unwrap().state());
    assert_eq!(seen(), ("0".into(), CircuitState::ForcedOpen));
    assert_eq!(service.setting("orders", "circuit.probes"), "3");
    sleep(secs(61)).await;
    assert_eq!(seen(), ("7".into(), CircuitState::Closed));
}

#[tokio::test]
async fn a_good_file_is_applied_and_only_the_override_that_clashes_with_it_is_dropped() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max", 0, "1h")).await.ok();
    service.post("/overrides", of_orders("retry.delay", "4s", "1h")).await.ok();
    service.post("/overrides", of_orders("circuit.probes", 4, "1h")).await.ok();
    reload(&service, &FILE.replace("5s", "1s")).unwrap();
    assert_eq!(service.setting("orders", "retry.max_delay"), "\"1s\"");
    assert_eq!(service.overridden().await, ["retry.max", "circuit.probes"]);
    assert_eq!(service.setting("orders", "retry.max"), "0");
    assert!(service.get("/events").await.to_string().contains("dropped"));
}

#[tokio::test]
async fn an_override_that_rests_on_a_newer_one_survives_a_clash_of_a_third() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max_delay", "1m", "1h")).await.ok();
    service.post("/overrides", of_orders("retry.delay", "30s", "1h")).await.ok();
    service.post("/overrides", of_orders("timeout", "9s", "1h")).await.ok();
    service.post("/overrides", of_orders("retry.max_delay", "2m", "1h")).await.ok();
    reload(&service, &format!("defaults.deadline = '3s'\n{FILE}")).unwrap();
    assert_eq!(service.overridden().await, ["retry.delay", "retry.max_delay"]);
}

#[tokio::test]
async fn a_file_that_is_right_only_under_an_override_is_refused() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max_delay", "1m", "1h")).await.ok();
    let error = reload(&service, "policies.orders.retry = { delay = '30s', max_delay = '5s' }").unwrap_err();
    assert!(error.to_string().contains("max_delay"), "{error}");
    assert_eq!(service.overridden().await, ["retry.max_delay"]);
    assert_eq!(service.get("/snapshot").await["reload_error"], error.to_string());
    assert_eq!(service.get("/events").await[0]["event"], "reload_failed");
    assert_eq!(service.get("/health").await["reload_failed"], true);
}

#[tokio::test(start_paused = true)]
async fn an_override_keeps_no_removed_policy_alive() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max", 0, "1m")).await.ok();
    reload(&service, "").unwrap();
    assert!(service.registry.policy("orders").is_none());
    sleep(secs(61)).await;
    reload(&service, FILE).unwrap();
    assert_eq!(service.setting("orders", "retry.max"), "2");
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_the_file_drops_stays_in_sight_and_in_hand_while_the_program_has_a_handle() {
    let service = Service::new("policies.orders = { circuit.consecutive_failures = 1, bulkhead = {}, timeout = '5s' }");
    let (logs, _guard) = tests::record_logs(tracing::Level::WARN);
    let orders = service.policy("orders");
    tests::calls(&orders, 1, Err(tests::TRANSIENT)).await;
    service.post("/overrides", of_orders("timeout", "1ms", "1m")).await.ok();
    service.post("/overrides", of_orders("bulkhead.concurrency", 1, "1m")).await.ok();
    reload(&service, "policies.ordres.circuit = {}").unwrap();
    assert!(logs.take().iter().any(|line| line.contains("the file has no policy `orders`, which is in use")));

    let snapshot = service.get("/snapshot").await;
    assert_eq!([&snapshot["policies"][0]["removed"], &snapshot["policies"][1]["removed"]], [true, false]);
    assert_eq!([&snapshot["status"], &snapshot["circuits"][0]["state"]], ["degraded", "open"]);
    assert_eq!(snapshot["bulkheads"][0]["limit"], 100);
    assert_eq!(service.get("/settings/orders").await["timeout"]["value"], "5s");
    service.post("/overrides", of_orders("timeout", "1s", "1m")).await.assert_refused(409, "put it back");
    service.post("/circuits/orders/reset", json!({})).await.ok();
    assert_eq!(
        orders
            .run_once(async {
                sleep(secs(1)).await;
                tests::Outcome::Ok(())
            })
            .await,
        Ok(())
    );

    reload(&service, FILE).unwrap();
    assert_eq!(service.get("/snapshot").await["policies"][0]["removed"], false);
    reload(&service, "").unwrap();
    assert_eq!(service.get("/circuits").await[0]["name"], "orders");
    drop(orders);
    assert_eq!(service.get("/circuits").await, json!([]));
}
