//! The series of replicas.

use resilience::telemetry::prometheus::scrape;
use resilience::{Policy, Registry, Replicas, Retry};
use tests::TRANSIENT;

#[tokio::test(start_paused = true)]
async fn each_replica_has_series_under_its_name_and_none_shows_its_value() {
    let registry = Registry::new();
    let replicas = Replicas::new_in(&registry, "stock", [("a\"\n", "secret"), ("b", "")]).in_order();
    let policy = Policy::builder("get").retry(Retry::new()).build_in(&registry).unwrap();
    for _ in 0..5 {
        policy.run(|| async { replicas.pick()?.is_empty().then_some(()).ok_or(TRANSIENT) }).await.unwrap();
    }
    let _held = replicas.pick();
    let text = scrape(&registry);
    for line in [
        r#"resilience_replica_attempts_total{name="stock",replica="b"} 6"#,
        r#"resilience_replica_failures_total{name="stock",replica="a\"\n"} 4"#,
        r#"resilience_replica_ejections_total{name="stock",replica="a\"\n"} 1"#,
        r#"resilience_replica_ejected{name="stock",replica="a\"\n"} 1"#,
        r#"resilience_replica_ejected{name="stock",replica="b"} 0"#,
        r#"resilience_replica_in_flight{name="stock",replica="b"} 1"#,
        r#"resilience_replicas{name="stock",state="ejected"} 1"#,
    ] {
        assert!(text.contains(line), "no {line} in:\n{text}");
    }
    assert!(!text.contains("secret"));
}

#[test]
fn the_series_have_a_cap_for_each_set_and_one_for_all_but_every_replica_is_counted() {
    let registry = Registry::new();
    let set = |name: u32| Replicas::new_in(&registry, name.to_string(), (0..1_000).map(|n| (n.to_string(), ())));
    let series = || scrape(&registry).lines().filter(|line| line.starts_with("resilience_replica_ejected{")).count();
    let _first = set(0);
    assert_eq!(series(), 50);
    let _more: Vec<_> = (1..20).map(set).collect();
    assert_eq!(series(), 500);
    assert!(scrape(&registry).contains(r#"resilience_replicas{name="9",state="serving"} 1000"#));
}
