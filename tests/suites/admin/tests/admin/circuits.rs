use resilience::{CircuitState, Policy, Registry, RejectionKind};
use serde_json::json;
use tests::{Fault, TRANSIENT, call, calls, kind, ms, record_logs, secs};
use tokio::time::sleep;
use tracing::Level;

use crate::Service;

const FILE: &str = "policies.orders.circuit = { open_jitter = 0 }";
const FORCE: &str = "/circuits/orders/force";

fn state(service: &Service) -> CircuitState {
    service.registry.circuit("orders").unwrap().state()
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_says_why_and_for_how_long_until_it_is_reset() {
    let service = Service::new(FILE);
    calls(&service.policy("orders"), 10, Err(TRANSIENT)).await;
    sleep(ms(250)).await;
    let circuit = &service.get("/circuits").await[0];
    assert_eq!([&circuit["name"], &circuit["state"], &circuit["cause"]], ["orders", "open", "failure_ratio"]);
    assert_eq!([&circuit["age_seconds"], &circuit["retry_after_seconds"]], [0.25, 0.25]);

    let reply = service.ask("POST", "/circuits/orders/reset", "").await.ok();
    assert_eq!([&reply["state"], &reply["scope"]], ["closed", "instance"]);
    assert_eq!(call(&service.policy("orders"), Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_force_ends_after_fifteen_minutes_with_no_traffic_and_no_router() {
    let service = Service::new(FILE);
    let policy = service.policy("orders");
    let reply = service.post(FORCE, json!({ "state": "open", "reason": "failover" })).await.ok();
    assert_eq!(reply["force"], json!({ "seconds_left": 900.0, "reason": "failover" }));
    let Service { registry, .. } = service;

    sleep(secs(900) - ms(1)).await;
    assert_eq!(kind(call(&policy, Ok(())).await), RejectionKind::CircuitOpen);
    sleep(ms(1)).await;
    assert_eq!(registry.circuit("orders").unwrap().state(), CircuitState::Closed);
    assert_eq!(call(&policy, Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_was_forced_closed_can_open_again_when_the_force_ends() {
    let service = Service::new(FILE);
    service.post(FORCE, json!({ "state": "closed", "ttl": "1m" })).await.ok();
    calls(&service.policy("orders"), 50, Err(TRANSIENT)).await;
    assert_eq!(state(&service), CircuitState::ForcedClosed);
    sleep(secs(60)).await;
    calls(&service.policy("orders"), 11, Err(TRANSIENT)).await;
    assert_eq!(state(&service), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_force_undoes_nothing_that_came_after_it() {
    let service = Service::new(FILE);
    let briefly = || service.post(FORCE, json!({ "state": "open", "ttl": "10s" }));

    briefly().await.ok();
    service.post(FORCE, json!({ "state": "open", "ttl": "1h" })).await.ok();
    sleep(secs(20)).await;
    assert_eq!(state(&service), CircuitState::ForcedOpen);

    briefly().await.ok();
    service.registry.circuit("orders").unwrap().force_open();
    sleep(secs(7200)).await;
    assert_eq!(state(&service), CircuitState::ForcedOpen);

    briefly().await.ok();
    service.post("/circuits/orders/reset", json!({})).await.ok();
    calls(&service.policy("orders"), 10, Err(TRANSIENT)).await;
    sleep(secs(20)).await;
    assert_eq!(state(&service), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn open_keys_are_listed_and_a_force_covers_every_key_until_it_ends() {
    let service = Service::new(FILE);
    let policy = service.policy("orders");
    let run = async |key: &str, outcome: Result<(), Fault>| policy.run(|| async { outcome.clone() }).key(key).await;
    for _ in 0..10 {
        let _ = (run("acme", Err(TRANSIENT)).await, run("zenith", Ok(())).await);
    }
    let circuit = service.get("/circuits/orders").await;
    assert_eq!(
        (&circuit["open_keys"], &circuit["keys"], &circuit["keys_open"]),
        (&json!(["acme"]), &json!(2), &json!(1))
    );

    service.post(FORCE, json!({ "state": "open", "ttl": "5s" })).await.ok();
    for key in ["zenith", "new"] {
        assert_eq!(kind(run(key, Ok(())).await), RejectionKind::CircuitOpen);
    }
    sleep(secs(5)).await;
    for key in ["acme", "zenith", "new", "newer"] {
        assert_eq!(run(key, Ok(())).await, Ok(()));
    }
}

#[tokio::test]
async fn any_name_can_be_steered() {
    let names = [
        ("shop::orders::fetch", "shop::orders::fetch"),
        ("GET /orders/{id}", "GET%20/orders/%7Bid%7D"),
        ("a/b", "a/b"),
        ("c/d", "c%2Fd"),
        ("/leading/", "/leading/"),
        ("ends/reset", "ends/reset"),
        ("100%?é", "100%25%3F%C3%A9"),
    ];
    let service = Service::of(Registry::new());
    for (name, path) in names {
        Policy::builder(name).circuit(name).build_in(&service.registry).unwrap();
        service.post(&format!("/circuits/{path}/force"), json!({ "state": "open" })).await.ok();
        assert_eq!(service.registry.circuit(name).unwrap().state(), CircuitState::ForcedOpen);
        assert_eq!(service.get(&format!("/circuits/{path}")).await["name"], name);
        assert_eq!(service.get(&format!("/settings/{path}")).await["circuit.name"]["value"], name);
        assert_eq!(service.post(&format!("/circuits/{path}/reset"), json!({})).await.ok()["state"], "closed");
    }
}

#[tokio::test]
async fn a_bad_force_names_its_mistake_and_changes_nothing() {
    let service = Service::new(FILE);
    let mistakes = [
        (json!({}), "missing field `state`"),
        (json!({ "state": "ajar" }), "expected `open` or `closed`"),
        (json!({ "state": "open", "tll": "1m" }), "unknown field `tll`"),
        (json!({ "state": "open", "ttl": 60 }), "ttl: invalid type"),
        (json!({ "state": "open", "ttl": "soon" }), "`ttl` must be a duration"),
        (json!({ "state": "open", "ttl": "0s" }), "above 0"),
        (json!({ "state": "open", "ttl": "500years" }), "at most 7 days"),
        (json!({ "state": "open", "reason": "x".repeat(201) }), "`reason` must be at most 200"),
    ];
    for (body, cause) in mistakes {
        service.post(FORCE, body).await.assert_refused(422, cause);
    }
    service.ask("POST", FORCE, "{state").await.assert_refused(400, "line 1 column 2");
    service.post("/circuits/order/force", json!({ "state": "open" })).await.assert_refused(404, "no circuit `order`");
    service.post("/circuits/orders/open", json!({})).await.assert_refused(404, "/circuits/NAME/force");
    service.ask("GET", "/circuits/%FF", "").await.assert_refused(400, "UTF-8");
    assert_eq!(state(&service), CircuitState::Closed);
}

#[tokio::test]
async fn a_shared_circuit_that_is_out_of_touch_does_not_claim_the_fleet() {
    let service = Service::new("policies.orders.circuit = { shared = true }");
    let reply = service.post(FORCE, json!({ "state": "open" })).await.ok();
    assert_eq!(reply["scope"], "instance");
    assert!(reply["note"].as_str().unwrap().contains("out of touch"));
}

#[tokio::test]
async fn forces_and_resets_are_logged_with_their_reason_on_one_line() {
    let (logs, _guard) = record_logs(Level::WARN);
    let service = Service::new(FILE);
    logs.take();
    service.post(FORCE, json!({ "state": "closed", "ttl": "2m", "reason": "one\ntwo" })).await.ok();
    service.post("/circuits/orders/reset", json!({ "reason": "mended" })).await.ok();
    let logs = logs.take();
    assert!(logs[0].contains(r#"circuit="orders" state=Closed ttl=120s reason="one\ntwo""#), "{logs:?}");
    assert!(logs[1].contains(r#"resets a circuit circuit="orders" reason="mended""#), "{logs:?}");
}

#[tokio::test]
async fn a_force_on_a_generic_method_reaches_its_types_old_and_new() {
    struct Client<T>(T);

    impl<T> Client<T> {
        #[resilience::resilient(circuit)]
        async fn get(&self) -> tests::Outcome {
            Ok(())
        }
    }

    let service = Service::of(resilience::registry());
    let function = service.get("/circuits").await[0]["name"].as_str().unwrap().replace('<', "%3C").replace('>', "%3E");
    assert_eq!(Client(1).get().await, Ok(()));
    service.post(&format!("/circuits/{function}/force"), json!({ "state": "open" })).await.ok();
    assert_eq!([Client(1).get().await, Client("new").get().await].map(kind), [RejectionKind::CircuitOpen; 2]);
    service.post(&format!("/circuits/{function}/reset"), json!({})).await.ok();
    assert_eq!([Client(1).get().await, Client("new").get().await], [Ok(()), Ok(())]);
}
