//! The `Resilience` section of a larger settings file.

use resilience::{Bulkhead, Circuit, Config, Origin, Policy, Registry, Retry};

use crate::{assert_mentions, registry_with, value};

const SETTINGS: &str = r#"
Logging:
  Level: Warning
  Sinks: [{ Name: Console }]
Ports: { 8080: http, true: ~ }
Limit: .inf
Resilience:
  Bulkhead:
    QueueTimeout: 00:01:30
    MaxQueueSize: 0
    MaxConcurrency: 12
  Retry:
    RetryableStatusCodes: ["429", 503]
    UseJitter: "True"
    MaxJitterPercent: 0.4
    BackoffMultiplier: 3
    MaxDelay: "00:00:04"
    InitialDelay: "00:00:00.2500000"
    MaxRetries: "6"
  CircuitBreaker:
    FailureStatusCodes:
      - 500
      - 504
    FailureRatioThreshold: 0.3
    MinimumThroughput: 20
    BreakDuration: "1.02:00:00"
    SamplingDuration: "00:00:45"
    FailureThreshold: 8
"#;

fn with_policy(config: Result<Config, resilience::Error>) -> Registry {
    let registry = registry_with(config);
    let builder = Policy::builder("a").circuit(Circuit::new()).retry(Retry::new()).bulkhead(Bulkhead::new());
    builder.build_in(&registry).unwrap();
    registry
}

#[test]
fn every_key_becomes_a_default() {
    let explanation = with_policy(Config::from_yaml(SETTINGS)).explain("a").unwrap();
    for (option, expected) in [
        ("circuit.failure_count", "8"),
        ("circuit.window", r#""45s""#),
        ("circuit.open_for", r#""1day 2h""#),
        ("circuit.min_calls", "20"),
        ("circuit.failure_ratio", "0.3"),
        ("http.failure_statuses", "[500, 504]"),
        ("retry.max", "6"),
        ("retry.delay", r#""250ms""#),
        ("retry.max_delay", r#""4s""#),
        ("retry.multiplier", "3.0"),
        ("retry.jitter", "0.4"),
        ("http.retry_statuses", "[429, 503]"),
        ("bulkhead.concurrency", "12"),
        ("bulkhead.queue", "0"),
        ("bulkhead.max_wait", r#""1m 30s""#),
    ] {
        let explained = explanation.get(option).unwrap();
        assert_eq!(explained.value, expected, "{option}");
        assert!(matches!(&explained.origin, Origin::Defaults(place) if place.contains("Resilience.")), "{option}");
    }
}

#[test]
fn jitter_that_is_not_used_is_zero() {
    let json = r#"{ "Resilience": { "Retry": { "UseJitter": false, "MaxJitterPercent": 0.4 } } }"#;
    assert_eq!(value(&with_policy(Config::from_json(json)), "a", "retry.jitter"), "0.0");
}

#[test]
fn our_own_sections_count_beside_it() {
    let registry = with_policy(Config::from_yaml(&format!("{SETTINGS}policies: {{ a: {{ retry: {{ max: 1 }} }} }}")));
    assert_eq!(value(&registry, "a", "retry.max"), "1");
    let twice = Config::from_yaml(&format!("{SETTINGS}defaults: {{ retry: {{ max: 1 }} }}"));
    assert_mentions(twice.unwrap_err(), &["Resilience.Retry.MaxRetries", "defaults"]);
}

#[test]
fn a_mistake_is_given_under_its_own_key() {
    for (retry, parts) in [
        ("MaxRetrys: 1", ["Resilience.Retry.MaxRetrys", "did you mean `MaxRetries`?"]),
        ("MaxJitterPercent: 25", ["Resilience.Retry.MaxJitterPercent", "is 25"]),
        ("MaxDelay: '00:30'", ["Resilience.Retry.MaxDelay", "is \"00:30\""]),
        ("MaxDelay: '00:61:00'", ["Resilience.Retry.MaxDelay", "is \"00:61:00\""]),
        ("UseJitter: 1", ["Resilience.Retry.UseJitter", "true or false"]),
    ] {
        assert_mentions(Config::from_yaml(&format!("Resilience: {{ Retry: {{ {retry} }} }}")).unwrap_err(), &parts);
    }
}

#[test]
fn a_refused_file_of_polly_or_resilience4j_points_to_the_guide_for_migrating() {
    let folder = tempfile::tempdir().unwrap();
    let load = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        let error = Config::from_path(&path).unwrap_err();
        assert_eq!(Registry::new().watch(&path).err().as_ref(), Some(&error));
        error.to_string()
    };
    let many_keys = String::from_iter((0..60).map(|index| format!("key{index}: 1\n")));
    for (name, text) in [
        ("a.json", r#"{ "Resilience": { "Retry": { "MaxRetryAttempts": 3 } } }"#),
        ("b.json", r#"{ "Logging": {}, "Orders": { "TotalRequestTimeout": { "Timeout": "00:00:30" } } }"#),
        ("c.yml", "resilience4j.retry:\n  instances:\n    orders: { maxAttempts: 3 }"),
        ("d.yml", "circuits: { orders: { failure-rate-threshold: 50 } }"),
        ("e.yml", "resilience4j: {}\n---\nspring: {}"),
        ("f.yml", &format!("{many_keys}resilience4j: {{}}")),
        ("g.properties", "resilience4j.retry.instances.orders.max-attempts=3"),
    ] {
        assert_mentions(load(name, text), &[name, "docs/reference/other-libraries.md"]);
    }
    assert!(!load("ours.toml", "[circuits.polly]\nfailure_ratio = 7").contains("migrating"));
}
