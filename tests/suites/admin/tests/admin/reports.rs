use resilience::{Policy, Replicas, Retry};
use serde_json::json;
use tests::{Fault, Parked, TRANSIENT, calls, let_tasks_run, ms, secs};
use tokio::time::sleep;

use crate::Service;

const FILE: &str = "policies.orders = { circuit.open_jitter = 0, bulkhead = 'db' }";

#[tokio::test(start_paused = true)]
async fn health_fails_only_for_a_critical_circuit_and_only_until_it_is_due_for_a_probe_and_gets_none() {
    let service = Service::new(FILE);
    let bare = async || {
        let answer = service.send("GET", "/health", &[], "").await;
        (answer.status, answer.json())
    };
    calls(&service.policy("orders"), 10, Err(TRANSIENT)).await;
    assert_eq!(bare().await, (200, json!({ "status": "degraded" })));
    let circuit = &service.get("/health").await["circuits"][0];
    assert_eq!([&circuit["name"], &circuit["state"], &circuit["cause"]], ["orders", "open", "failure_ratio"]);

    service.registry.set_critical(["orders"]);
    assert_eq!(bare().await, (503, json!({ "status": "not_ready" })));
    sleep(ms(5_499)).await;
    assert_eq!(bare().await, (503, json!({ "status": "not_ready" })));
    sleep(ms(1)).await;
    assert_eq!(bare().await, (200, json!({ "status": "degraded" })));
}

#[tokio::test]
async fn the_metrics_and_the_snapshot_count_the_calls() {
    let service = Service::new(FILE);
    calls(&service.policy("orders"), 13, Err(TRANSIENT)).await;
    let metrics = service.ask("GET", "/metrics", "").await;
    assert_eq!(metrics.headers["content-type"], resilience::telemetry::prometheus::CONTENT_TYPE);
    assert!(metrics.text.contains(r#"resilience_circuit_state{name="orders",state="open"} 1"#), "{}", metrics.text);

    let snapshot = service.get("/snapshot").await;
    assert_eq!(snapshot["policies"][0]["failed"], 10);
    assert_eq!(snapshot["policies"][0]["rejections"], json!({ "circuit_open": 3 }));
    let bulkhead = json!({ "name": "db", "limit": 100, "in_flight": 0, "queued": 0, "keys": 0, "stuck": false });
    assert_eq!(snapshot["bulkheads"], json!([bulkhead]));
}

#[tokio::test]
async fn each_setting_comes_with_its_origin() {
    let service = Service::new(FILE);
    Policy::builder("orders").retry(Retry::new().max(5)).build_in(&service.registry).unwrap();
    let all = service.get("/settings").await;
    assert_eq!(all["orders"], service.get("/settings/orders").await);
    assert_eq!(
        all["db"]["bulkhead.queue"],
        json!({ "value": 50, "layer": "built_in", "origin": "the built-in default" })
    );
    assert_eq!(all["orders"]["circuit.open_jitter"]["layer"], "file");
    assert_eq!(all["orders"]["retry.delay"]["value"], "100ms");
    assert_eq!(all["orders"]["retry.max"]["value"], 5);
    assert!(all["orders"]["retry.max"]["origin"].as_str().unwrap().contains("reports.rs:"));
    service.ask("GET", "/settings/order", "").await.assert_refused(404, "`order`");
}

#[tokio::test]
async fn recent_events_are_bounded_and_a_flood_from_keys_hides_no_other() {
    let service = Service::new("policies.orders.circuit.consecutive_failures = 1");
    let (policy, circuit) = (service.policy("orders"), service.registry.circuit("orders").unwrap());
    for _ in 0..1500 {
        circuit.force_open();
        circuit.reset();
    }
    for key in 0..3000 {
        let _ = policy.run(|| async { Err::<(), Fault>(TRANSIENT) }).key(format!("tenant-{key}")).await;
    }
    let events = service.get("/events").await;
    let (keyed, whole): (Vec<_>, Vec<_>) = events.as_array().unwrap().iter().partition(|event| event["keyed"] == true);
    assert_eq!((keyed.len(), whole.len()), (10, 100));
    assert_eq!([&whole[0]["to"], &whole[1]["to"]], ["closed", "forced_open"]);
    assert!(!events.to_string().contains("tenant"));
    assert_eq!(service.get("/events").await, events);
}

#[tokio::test(start_paused = true)]
async fn probes_are_not_among_the_events_and_push_none_out() {
    let service = Service::new("policies.orders.circuit = { consecutive_failures = 1, open_for = '1s' }");
    let policy = service.policy("orders");
    for _ in 0..2000 {
        calls(&policy, 1, Err(TRANSIENT)).await;
        let _ = policy.run(|| async { Err::<(), Fault>(TRANSIENT) }).key("tenant").await;
        sleep(secs(2)).await;
    }
    calls(&policy, 1, Ok(())).await;
    let events = service.get("/events").await;
    let events: Vec<_> = events.as_array().unwrap().iter().map(|event| json!([event["to"], event["keyed"]])).collect();
    assert_eq!(json!(events), json!([["closed", false], ["open", true], ["open", false]]));
}

#[tokio::test(start_paused = true)]
async fn a_bulkhead_that_is_stuck_shows_in_the_health_report_and_the_snapshot() {
    let service = Service::new("policies.orders = { circuit = {}, bulkhead = { concurrency = 1, queue = 0 } }");
    let policy = service.policy("orders");
    let hung = Parked::new(&policy).await;
    for _ in 0..35 {
        sleep(secs(1)).await;
        calls(&policy, 1, Ok(())).await;
        let_tasks_run().await;
    }
    let health = service.get("/health").await;
    assert_eq!([&health["status"], &health["stuck_bulkheads"]], [&json!("degraded"), &json!(["orders"])]);
    assert_eq!(service.get("/snapshot").await["bulkheads"][0]["stuck"], true);

    hung.finish(Ok(())).await.unwrap();
    assert_eq!(service.get("/health").await["status"], "healthy");
}

#[tokio::test(start_paused = true)]
async fn circuits_health_and_events_say_what_failed_and_give_text_and_keys_only_while_their_switches_are_on() {
    let service = Service::new(
        "policies.orders.circuit.consecutive_failures = 1\ntelemetry = { error_text = true, keys = true }",
    );
    let expired = || async { Err::<(), _>(std::io::Error::other("certificate expired")) };
    service.policy("orders").run(expired).key("eu-1").await.unwrap_err();
    let kinds = json!([{ "kind": "Other", "share": 1.0 }]);
    for (error, key) in [(Some("certificate expired"), Some("eu-1")), (None, None)] {
        let events = service.get("/events").await;
        let event = events.as_array().unwrap().last().unwrap();
        assert_eq!(event["key"], json!(key));
        for told in [&service.get("/circuits").await[0], &service.get("/health").await["circuits"][0], event] {
            assert_eq!(told["recent_failures"], json!({ "kinds": kinds, "last_error": error, "last_key": key }));
        }
        tests::apply(&service.registry, "policies.orders.circuit.consecutive_failures = 1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_set_of_replicas_lists_those_that_are_ejected_first() {
    let service = Service::new("policies.orders = {}");
    let replicas = Replicas::new_in(&service.registry, "stock", [("a", Ok(())), ("b", Err(TRANSIENT))]);
    while service.registry.snapshot().replica_sets[0].ejected() == 0 {
        let _ = service.policy("orders").run(|| async { replicas.pick()?.clone() }).await;
    }
    let set = &service.get("/snapshot").await["replica_sets"][0];
    let listed = |field: &str| json!([set["replicas"][0][field], set["replicas"][1][field]]);
    assert_eq!(json!([set["size"], set["ejected"], set["failures"]]), json!([2, 1, 4]));
    assert_eq!([listed("name"), listed("cause")], [json!(["b", "a"]), json!(["failure_ratio", null])]);
}

#[tokio::test]
async fn a_circuit_shows_its_mode() {
    let service = Service::new("policies.orders.circuit.mode = 'observe'");
    assert_eq!(service.get("/snapshot").await["circuits"][0]["mode"], "observe");
}
