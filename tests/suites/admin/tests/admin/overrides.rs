use std::time::Instant;

use resilience::{Circuit, CircuitState, Policy, Registry, RejectionKind, Retry, resilient};
use serde_json::{Value, json};
use tests::{Fault, Parked, TRANSIENT, call, calls, kind, ms, record_logs, secs};
use tokio::time::sleep;
use tracing::Level;

use crate::Service;

const FILE: &str = r#"
    bulkheads.db = { concurrency = 5, queue = 0 }
    policies.orders = { retry = { max = 2, max_delay = "5s" }, bulkhead = "db" }
"#;

pub fn of_orders(option: &str, value: impl Into<Value>, ttl: &str) -> Value {
    json!({ "policy": "orders", "option": option, "value": value.into(), "ttl": ttl })
}

async fn attempts_of_a_failing_call(service: &Service) -> u64 {
    let attempts = || service.registry.snapshot().policy("orders").unwrap().attempts;
    let before = attempts();
    assert_eq!(call(&service.policy("orders"), Err(TRANSIENT)).await, Err(TRANSIENT));
    attempts() - before
}

#[tokio::test(start_paused = true)]
async fn an_override_turns_retries_off_for_fifteen_minutes() {
    let service = Service::new(FILE);
    let order = json!({ "policy": "orders", "option": "retry.max", "value": 0, "reason": "storm" });
    let reply = service.post("/overrides", order).await.ok();
    let expected = json!({
        "id": 1, "policy": "orders", "option": "retry.max", "value": 0,
        "seconds_left": 900.0, "reason": "storm", "scope": "instance",
    });
    assert_eq!(reply, expected);
    assert_eq!(service.get("/overrides").await, json!([expected]));
    assert_eq!(service.get("/settings/orders").await["retry.max"]["layer"], "override");

    sleep(secs(900) - ms(2)).await;
    assert_eq!(attempts_of_a_failing_call(&service).await, 1);
    sleep(ms(4)).await;
    assert_eq!(attempts_of_a_failing_call(&service).await, 3);
    assert_eq!(service.get("/overrides").await, json!([]));
    assert_eq!(service.get("/events").await[0]["how"], "expired");
}

#[tokio::test]
async fn an_override_resizes_a_bulkhead_in_use_until_it_is_withdrawn() {
    let service = Service::new(FILE);
    let policy = service.policy("orders");
    let _running = Parked::new(&policy).await;
    let reply = service.post("/overrides", json!({ "bulkhead": "db", "option": "concurrency", "value": 1 })).await.ok();
    assert_eq!(kind(call(&policy, Ok(())).await), RejectionKind::BulkheadFull);

    let path = format!("/overrides/{}", reply["id"]);
    assert_eq!(service.ask("DELETE", &path, "").await.ok()["scope"], "instance");
    assert_eq!(call(&policy, Ok(())).await, Ok(()));
    service.ask("DELETE", &path, "").await.assert_refused(404, "no override `1`");
}

#[test]
fn an_override_ends_after_its_runtime_and_its_router_are_gone() {
    let service = Service::new(FILE);
    let registry = service.registry.clone();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    runtime.block_on(async move {
        service.post("/overrides", of_orders("timeout", "1s", "1h")).await.ok();
        service.post("/overrides", of_orders("bulkhead.concurrency", 1, "300ms")).await.ok();
    });
    drop(runtime);

    let patience = Instant::now() + secs(60);
    while registry.snapshot().bulkhead("db").unwrap().limit != 5 {
        assert!(Instant::now() < patience, "the override is still in force");
        std::thread::sleep(ms(10));
    }
    assert_eq!(registry.explain("orders").unwrap().get("timeout").unwrap().value, "\"1s\"");
}

#[tokio::test(start_paused = true)]
async fn a_newer_override_replaces_an_older_one_and_outlasts_it() {
    let service = Service::new(FILE);
    service
        .post("/overrides", json!({ "bulkhead": "db", "option": "concurrency", "value": 1, "ttl": "1m" }))
        .await
        .ok();
    let newer = service.post("/overrides", of_orders("bulkhead.concurrency", 2, "1h")).await.ok();
    assert_eq!(newer["bulkhead"], "db");
    service.ask("DELETE", "/overrides/1", "").await.assert_refused(404, "no override");
    sleep(secs(120)).await;
    assert_eq!(service.overridden().await, ["bulkhead.concurrency"]);
    assert_eq!(service.setting("db", "bulkhead.concurrency"), "2");
}

#[tokio::test(start_paused = true)]
async fn an_override_of_an_inherited_circuit_leaves_it_open() {
    let service = Service::new("policies = { base.circuit = {}, orders.extends = 'base' }");
    calls(&service.policy("orders"), 10, Err(TRANSIENT)).await;
    let reply = service.post("/overrides", of_orders("circuit.open_for", "5m", "1h")).await.ok();
    assert_eq!(reply["circuit"], "base");
    assert_eq!(service.registry.circuit("base").unwrap().state(), CircuitState::Open);
    assert_eq!(kind(call(&service.policy("orders"), Ok(())).await), RejectionKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn an_override_can_add_a_rate_limit_and_be_replaced() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("rate_limit.rate", 50, "1m")).await.ok();
    service.post("/overrides", of_orders("rate_limit.rate", 1, "1m")).await.ok();
    assert_eq!(call(&service.policy("orders"), Ok(())).await, Ok(()));
    assert_eq!(kind(call(&service.policy("orders"), Ok(())).await), RejectionKind::RateLimited);
    sleep(secs(61)).await;
    assert_eq!(service.registry.snapshot().rate_limits, []);
}

#[tokio::test(start_paused = true)]
async fn an_override_that_rests_on_another_ends_with_it() {
    let service = Service::new(FILE);
    service.post("/overrides", of_orders("retry.max_delay", "1m", "1m")).await.ok();
    service.post("/overrides", of_orders("retry.delay", "30s", "1h")).await.ok();
    service.post("/overrides", of_orders("retry.max", 1, "1h")).await.ok();
    sleep(secs(61)).await;
    assert_eq!(service.overridden().await, ["retry.max"]);
    assert_eq!(
        [service.setting("orders", "retry.delay"), service.setting("orders", "retry.max_delay")],
        ["\"100ms\"", "\"5s\""]
    );
    let dropped = &service.get("/events").await[0];
    assert_eq!([&dropped["how"], &dropped["override"]["option"]], ["dropped", "retry.delay"]);
    assert!(dropped["error"].as_str().unwrap().contains("max_delay"));
}

#[tokio::test(start_paused = true)]
async fn an_override_ends_though_it_hid_a_problem_of_code_that_came_later() {
    let service = Service::new("policies.orders.retry.max_delay = '5s'");
    service.post("/overrides", of_orders("retry.max_delay", "1m", "1m")).await.ok();
    Policy::builder("orders").retry(Retry::new().delay(secs(8))).build_in(&service.registry).unwrap();
    let (logs, _guard) = record_logs(Level::WARN);
    sleep(secs(61)).await;
    assert_eq!(service.setting("orders", "retry.max_delay"), "\"5s\"");
    assert!(logs.take().concat().contains("max_delay"));
    // Nor does that problem keep the operator from anything else.
    service.post("/overrides", of_orders("retry.max", 0, "1m")).await.ok();
    assert_eq!(attempts_of_a_failing_call(&service).await, 1);
}

#[tokio::test]
async fn a_bad_override_names_its_mistake_and_changes_nothing() {
    let service = Service::new(FILE);
    let before = service.get("/settings").await;
    let mistakes = [
        (of_orders("retry.mx", 1, "1m"), "did you mean `max`"),
        (of_orders("retry.max", -1, "1m"), "but is -1"),
        (of_orders("retry.max", Value::Null, "1m"), "one value"),
        (of_orders("retry", json!({ "max": 0 }), "1m"), "one option"),
        (of_orders("circuit", true, "1m"), "one option"),
        (of_orders("timeout", 5, "1m"), "`timeout`"),
        (of_orders("retry.delay", "1m", "1m"), "max_delay"),
        (of_orders("hedge.after", "1s", "1m"), "`hedge`"),
        (of_orders("extends", "missing", "1m"), "nothing defines"),
        (of_orders("rate_limit", "missing", "1m"), "nothing defines"),
        (of_orders("retry.max", 0, "forever"), "`ttl`"),
        (json!({ "bulkhead": "db", "option": "name", "value": "x" }), "name"),
        (json!({ "bulkhead": "db", "option": "retry.max", "value": 0 }), "retry"),
        (json!({ "option": "timeout", "value": "1s" }), "exactly one"),
        (json!({ "policy": "orders", "bulkhead": "db", "option": "queue", "value": 1 }), "exactly one"),
        (json!({ "policy": "orders", "option": "timeout" }), "missing field `value`"),
    ];
    for (order, cause) in mistakes {
        service.post("/overrides", order).await.assert_refused(422, cause);
    }
    for (kind, option) in [("policy", "max_keys"), ("circuit", "probes"), ("bulkhead", "queue"), ("rate_limit", "rate")]
    {
        let answer = service.post("/overrides", json!({ kind: "missing", "option": option, "value": 1 })).await;
        answer.assert_refused(404, &format!("no {} `missing`", kind.replace('_', " ")));
    }
    assert_eq!(service.get("/settings").await, before);
    assert_eq!(service.get("/overrides").await, json!([]));
}

#[resilient(policy = "charge", circuit)]
async fn charge() -> Result<(), Fault> {
    Ok(())
}

#[resilient(policy = "refund", retry(idempotent = false))]
async fn refund() -> Result<(), Fault> {
    Ok(())
}

#[tokio::test]
async fn an_override_gives_a_function_no_more_than_its_code_allows() {
    let service = Service::of(resilience::registry());
    let retry = json!({ "policy": "charge", "option": "retry.max", "value": 3 });
    service.post("/overrides", retry).await.assert_refused(422, "admin::overrides::charge");
    let repeat = json!({ "policy": "refund", "option": "retry.idempotent", "value": true });
    service.post("/overrides", repeat).await.assert_refused(422, "idempotent = false");

    service.post("/overrides", json!({ "policy": "charge", "option": "circuit.mode", "value": "open" })).await.ok();
    assert_eq!((kind(charge().await), refund().await), (RejectionKind::CircuitOpen, Ok(())));
}

#[tokio::test(start_paused = true)]
async fn an_override_does_not_have_a_builder_s_body_run_twice() {
    let registry = resilience::Registry::new();
    let policy = resilience::Policy::builder("transfer").build_in(&registry).unwrap();
    let service = Service::of(registry);
    service.post("/overrides", json!({ "policy": "transfer", "option": "retry.max", "value": 3 })).await.ok();
    let fails_once = || std::future::ready(if tests::attempt() == 1 { Err(TRANSIENT) } else { Ok(()) });
    assert_eq!(policy.run(fails_once).await, Err(TRANSIENT));
}

#[tokio::test]
async fn at_most_a_hundred_overrides_are_in_force() {
    let service = Service::of(Registry::new());
    let set = |index: u32| {
        service.post("/overrides", json!({ "circuit": format!("c{index}"), "option": "probes", "value": 2 }))
    };
    for index in 0..=100 {
        Policy::builder(format!("c{index}")).circuit(Circuit::new()).build_in(&service.registry).unwrap();
        if index < 100 {
            set(index).await.ok();
        }
    }
    set(100).await.assert_refused(409, "withdraw one");
    set(99).await.ok();
    service.ask("DELETE", "/overrides/1", "").await.ok();
    set(100).await.ok();
}

#[tokio::test(start_paused = true)]
async fn an_override_is_logged_when_it_starts_and_ends() {
    let service = Service::new(FILE);
    let (logs, _guard) = record_logs(Level::INFO);
    let order = json!({ "bulkhead": "db", "option": "queue", "value": 9, "ttl": "1m", "reason": "sale" });
    service.post("/overrides", order).await.ok();
    let started = logs.take().concat();
    assert!(started.contains(r#"override set id=1 setting=bulkheads.db.queue = 9 ttl=60s reason="sale""#), "{started}");
    sleep(secs(61)).await;
    assert!(logs.take().concat().contains("override expired id=1"));
}

#[tokio::test]
async fn an_override_cannot_have_or_give_a_name_that_a_file_cannot() {
    let service = Service::new(FILE);
    for (name, cause) in [("db ".to_owned(), "space"), ("n".repeat(251), "250 bytes")] {
        let of_bulkhead = json!({ "bulkhead": name, "option": "concurrency", "value": 1 });
        for order in [of_bulkhead, of_orders("bulkhead", name, "1m")] {
            service.post("/overrides", order).await.assert_refused(422, cause);
        }
    }
    assert_eq!(service.get("/overrides").await, json!([]));
}

#[tokio::test]
async fn an_id_from_before_a_restart_withdraws_nothing_if_it_comes_with_its_start() {
    let (old, new) = (Service::new(FILE), Service::new(FILE));
    new.post("/overrides", of_orders("retry.max", 0, "1h")).await.ok();
    let path =
        async |of: &Service| format!("/overrides/1?started={}", of.get("/snapshot").await["started"].as_str().unwrap());
    new.ask("DELETE", &path(&old).await, "").await.assert_refused(409, "has restarted");
    new.ask("DELETE", &path(&new).await, "").await.ok();
}

#[tokio::test]
async fn an_option_of_a_state_may_come_with_its_own_group_and_no_other() {
    let service = Service::new(FILE);
    for (option, is_taken) in [("queue", true), ("bulkhead.queue", true), ("circuit.queue", false), ("bulkhead", false)]
    {
        let answer = service.post("/overrides", json!({ "bulkhead": "db", "option": option, "value": 1 })).await;
        assert_eq!(answer.status == 200, is_taken, "{option}: {}", answer.text);
    }
}
