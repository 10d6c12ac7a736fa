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
