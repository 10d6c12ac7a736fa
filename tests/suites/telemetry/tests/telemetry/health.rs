//! Degraded is not dead, and readiness comes back by itself.

use resilience::telemetry::Status;
use resilience::{Cause, CircuitState, Mode, Policy, Registry};
use tests::{Parked, TRANSIENT, call, calls, ms, secs};
use tokio::time::advance;

use crate::{BAD_FILE, GOOD_FILE, fragile, fragile_circuit, reload, stranded};

#[tokio::test(start_paused = true)]
async fn an_open_circuit_degrades_the_service_and_says_since_when_and_why() {
    let registry = Registry::new();
    let (orders, _stock) = (fragile(&registry, "orders"), fragile(&registry, "stock"));
    registry.set_critical(["stock"]);
    assert_eq!(registry.health().status, Status::Healthy);

    calls(&orders, 1, Err(TRANSIENT)).await;
    advance(secs(12)).await;
    let before = std::time::SystemTime::now();
    let health = registry.health();
    assert_eq!((health.status, health.is_ready()), (Status::Degraded, true));
    let [orders, stock] = &health.circuits[..] else { panic!("{health:?}") };
    assert_eq!((orders.state, orders.cause), (CircuitState::Open, Cause::ConsecutiveFailures));
    assert_eq!((orders.age, orders.retry_after, orders.critical), (secs(12), Some(secs(18)), false));
    assert!((before..=std::time::SystemTime::now()).contains(&(orders.since + secs(12))));
    assert_eq!((stock.status, stock.critical), (Status::Healthy, true));
}

#[tokio::test(start_paused = true)]
async fn a_critical_circuit_is_ready_again_with_no_traffic_when_its_break_ends_or_5_s_later_if_a_probe_has_failed() {
    let registry = Registry::new();
    let policy = fragile(&registry, "db");
    registry.set_critical(["db"]);
    for down_for in [secs(30), secs(35)] {
        calls(&policy, 1, Err(TRANSIENT)).await;
        advance(down_for - ms(1)).await;
        assert_eq!((registry.health().status, registry.health().is_ready()), (Status::NotReady, false));
        advance(ms(1)).await;
        assert_eq!(registry.health().status, Status::Degraded);
        assert_eq!(registry.health().circuits[0].state, CircuitState::Open, "asking must not take the probe");
    }
    let probe = Parked::new(&policy).await;
    assert_eq!(registry.health().status, Status::NotReady);
    probe.finish(Ok(())).await.unwrap();
    assert_eq!(registry.health().status, Status::Healthy);
}

#[tokio::test(start_paused = true)]
async fn a_forced_critical_circuit_fails_readiness_until_the_force_ends() {
    let registry = Registry::new();
    fragile(&registry, "db");
    registry.set_critical(["db"]);
    registry.circuit("db").unwrap().force_open_for(secs(900), "migration");
    let health = registry.health();
    assert_eq!((health.status, health.circuits[0].force_reason.as_deref()), (Status::NotReady, Some("migration")));
    advance(secs(900)).await;
    assert_eq!(registry.health().status, Status::Healthy);
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_only_observes_never_fails_readiness() {
    let registry = Registry::new();
    let policy = Policy::builder("db").circuit(fragile_circuit("db").mode(Mode::Observe)).build_in(&registry).unwrap();
    registry.set_critical(["db"]);
    calls(&policy, 1, Err(TRANSIENT)).await;
    assert_eq!(registry.health().status, Status::Degraded);
}

#[test]
fn a_critical_name_that_no_circuit_has_is_reported_until_one_does() {
    let registry = Registry::new();
    fragile(&registry, "orders");
    registry.set_critical(["orders", "odrers"]);
    let health = registry.health();
    assert_eq!((health.status, health.unknown_critical), (Status::Degraded, vec!["odrers".to_owned()]));
    fragile(&registry, "odrers");
    assert_eq!(registry.health().status, Status::Healthy);
    registry.remove("orders");
    assert_eq!(registry.health().unknown_critical, ["orders"]);
}

#[tokio::test(start_paused = true)]
async fn one_keys_outage_degrades_for_its_break_and_never_fails_readiness() {
    let registry = Registry::new();
    let policy = fragile(&registry, "hosts");
    registry.set_critical(["hosts"]);
    policy.run(|| async { tests::Outcome::Err(TRANSIENT) }).key("secret.example").await.unwrap_err();
    call(&policy, Ok(())).await.unwrap();
    let health = registry.health();
    assert_eq!((health.status, health.circuits[0].keys_in_break), (Status::Degraded, 1));
    assert!(!format!("{health:?}").contains("secret"));
    advance(secs(30)).await;
    assert_eq!(registry.health().status, Status::Healthy, "a key that never calls again must not degrade for ever");
}

#[test]
fn a_refused_configuration_degrades_the_service_until_a_good_one() {
    let registry = Registry::new();
    fragile(&registry, "p");
    reload(&registry, BAD_FILE);
    assert_eq!((registry.health().status, registry.health().reload_failed), (Status::Degraded, true));
    reload(&registry, GOOD_FILE);
    assert_eq!(registry.health().status, Status::Healthy);
}

#[tokio::test]
async fn losing_redis_degrades_the_service() {
    let health = stranded().await.health();
    assert_eq!((health.status, health.redis_reachable), (Status::Degraded, Some(false)));
}
