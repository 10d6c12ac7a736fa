//! What the public types look like in a log or a failed assertion.

use resilience::{Policy, RateLimit, Registry, Rejection, RejectionKind, Replicas};
use tests::secs;

#[test]
fn a_handle_shows_its_name() {
    let registry = Registry::new();
    let policy =
        Policy::builder("orders").circuit("db").rate_limit(RateLimit::new().rate(1)).build_in(&registry).unwrap();
    assert_eq!(format!("{policy:?} {registry:?}"), r#"Policy("orders") Registry { .. }"#);
    assert_eq!(format!("{:?}", registry.circuit("db").unwrap()), r#"CircuitHandle { name: "db", state: Closed }"#);
    assert_eq!(format!("{:?}", registry.rate_limit("orders").unwrap()), r#"RateLimitHandle("orders")"#);
}

#[test]
fn a_set_of_replicas_shows_none_of_its_values_and_a_pick_shows_as_its_value() {
    let replicas = Replicas::new_in(Registry::new(), "stock", [("a", "secret")]);
    let picked = replicas.pick().unwrap();
    assert_eq!(format!("{replicas:?} {picked:?} {picked}"), r#"Replicas { name: "stock", .. } "secret" secret"#);
}

#[tokio::test]
async fn a_task_shows_what_kind_it_is() {
    assert!(format!("{:?}", resilience::spawn(async {})).starts_with("Task(Id("));
    assert!(format!("{:?}", resilience::spawn_blocking(|| ())).starts_with("BlockingTask(Id("));
}

#[test]
fn unwrapping_a_mistake_prints_its_message() {
    let error = Policy::builder("orders").rate_limit(RateLimit::new().rate(0)).build_in(Registry::new()).unwrap_err();
    assert_eq!(format!("{error:?}"), error.to_string());
}

#[test]
fn a_rejection_by_a_rate_limit_says_whether_waiting_would_help() {
    let never = Rejection::new(RejectionKind::RateLimited, "api");
    let later = never.clone().retry_in(secs(2));
    assert_ne!(never, later);
    assert_eq!(never.to_string(), "rate limit `api` can never admit the call: its cost is above `burst`");
    assert_eq!(later.to_string(), "rate limit `api` is exceeded; retry after 2.0s");
    assert_eq!(resilience::Classify::describe(&later).unwrap(), format!("{later}: rate_limited"));
}
