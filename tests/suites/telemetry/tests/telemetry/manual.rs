//! The guide and the alert rules say what the code does.

use std::collections::BTreeSet;

use crate::backends::Series;

const GUIDE: &str = include_str!("../../../../../docs/reference/telemetry.md");
const ALERTS: &str = include_str!("../../../../../docs/prometheus-alerts.yml");

/// A scrape in which every metric has a series.
async fn full_scrape() -> String {
    let registry = crate::stranded().await;
    registry.measure_latency();
    let policy = resilience::Policy::builder("p").retry(resilience::Retry::new()).bulkhead("p");
    let policy = policy.build_in(&registry).unwrap();
    policy.run_once(async { Err::<(), _>(tests::FATAL) }).priority(resilience::Priority::High).await.unwrap_err();
    let _replicas = resilience::Replicas::new_in(&registry, "p", [("a", ())]);
    resilience::telemetry::prometheus::scrape(&registry)
}

#[tokio::test]
async fn the_guides_table_of_metrics_is_current() {
    let text = full_scrape().await;
    let series = Series::parse(&text);
    let comments = |kind| text.lines().filter_map(move |line| line.strip_prefix(kind)?.split_once(' '));
    let mut table = "| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n".to_owned();
    for ((name, help), (_, kind)) in comments("# HELP ").zip(comments("# TYPE ")) {
        let (_, labels) =
            series.0.keys().find(|(series, _)| *series == name || *series == format!("{name}_sum")).expect(name);
        let labels: Vec<String> = labels.keys().map(|label| format!("`{label}`")).collect();
        table += &format!("| `{name}` | {kind} | {} | {help} |\n", labels.join(", "));
    }
    assert!(GUIDE.contains(&format!("\n{table}\n")), "docs/reference/telemetry.md should have:\n\n{table}");
}

#[tokio::test]
async fn the_alerts_use_only_metrics_and_label_values_that_exist_and_are_all_in_the_guide() {
    let series = Series::parse(&full_scrape().await);
    let names: BTreeSet<&str> = series.0.keys().map(|(name, _)| name.as_str()).collect();
    let words = ALERTS.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("resilience_")).for_each(|name| assert!(names.contains(name), "{name}"));

    let values: BTreeSet<&str> = series.0.keys().flat_map(|(_, labels)| labels.values()).map(String::as_str).collect();
    let matchers = ["=\"", "=~\""].iter().flat_map(|operator| ALERTS.split(operator).skip(1));
    let matched = matchers.flat_map(|rest| rest.split('"').next().unwrap().split('|'));
    matched.for_each(|value| assert!(values.contains(value), "{value}"));

    let alerts: Vec<&str> = ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    let listed = GUIDE.lines().filter_map(|line| line.strip_prefix("| `Resilience")?.split('`').next());
    assert_eq!(listed.map(|rest| format!("Resilience{rest}")).collect::<Vec<_>>(), alerts);
}

#[test]
fn the_manual_counts_the_series_of_a_policy_and_a_circuit() {
    let registry = resilience::Registry::new();
    resilience::Policy::builder("plain").circuit("c").build_in(&registry).unwrap();
    resilience::Policy::builder("retried").retry(resilience::Retry::new()).build_in(&registry).unwrap();
    let text = resilience::telemetry::prometheus::scrape(&registry);
    let [plain, retried, circuit] = ["plain", "retried", "c"].map(|name| text.matches(&format!("=\"{name}\"")).count());
    let sentence = format!("A policy has {plain} series, or {retried} with a budget, and a circuit {circuit}.");
    assert!(GUIDE.replace('\n', " ").contains(&sentence), "{sentence}");
}
