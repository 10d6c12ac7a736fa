//! Logs, events, health and metrics say what is failing, and hold users' data only when told to.

use std::error::Error;
use std::future::{pending, ready};
use std::io::{self, ErrorKind};
use std::num::ParseIntError;

use futures_util::{FutureExt, StreamExt, stream};
use resilience::{Circuit, CircuitState, Classify, Config, Event, Mark, Policy, Registry, Rejection, Retry, Verdict};
use resilience::{resilient, testing};
use tests::{Fault, Outcome, PERMANENT, TRANSIENT, apply, calls, ms, record_events, record_logs, secs};
use tokio::time::sleep;
use tracing::Level;

use crate::{backends, fragile};

const SECRET: &str = "certificate expired\nfor alice@example.com";

#[derive(Debug, thiserror::Error, Classify)]
enum ShopError {
    #[error("{0}")]
    #[classify(transient)]
    Tls(String),
    #[error("busy")]
    Busy,
    #[error("missing")]
    #[classify(permanent)]
    Missing,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

async fn fail<E: Classify + From<Rejection>>(policy: &Policy, error: impl Into<E>) {
    assert!(policy.run_once(ready(Err::<(), E>(error.into()))).await.is_err());
}

async fn fail_with_secret(policy: &Policy, key: &str) {
    let run = policy.run(|| ready(Err(ShopError::Tls(SECRET.to_owned()))));
    run.key(key).fallback(|_| ready(Ok(()))).await.unwrap();
}

fn kinds(registry: &Registry) -> Vec<(&'static str, u64)> {
    registry.snapshot().policies.into_iter().flat_map(|policy| policy.failures).collect()
}

async fn kind_of<E: Classify + From<Rejection>>(error: impl Into<E>) -> &'static str {
    let registry = Registry::new();
    fail::<E>(&fragile(&registry, "p"), error).await;
    kinds(&registry)[0].0
}

#[tokio::test]
async fn a_kind_is_the_variant_or_the_cause_or_else_the_type_however_the_error_is_wrapped() {
    let refused = || io::Error::new(ErrorKind::ConnectionRefused, SECRET);
    assert_eq!(kind_of::<ShopError>(ShopError::Busy).await, "Busy");
    assert_eq!(kind_of::<ShopError>(ShopError::Tls(SECRET.into())).await, "Tls");
    assert_eq!(kind_of::<ShopError>(refused()).await, "Io(ConnectionRefused)");
    assert_eq!(kind_of::<io::Error>(refused()).await, "ConnectionRefused");
    assert_eq!(kind_of::<anyhow::Error>(anyhow::Error::new(refused()).context(SECRET)).await, "ConnectionRefused");
    assert_eq!(kind_of::<Box<dyn Error>>(ShopError::Busy).await, "Busy");
    assert_eq!(kind_of::<anyhow::Error>(anyhow::anyhow!(SECRET)).await, "anyhow::Error");
    assert_eq!(kind_of::<Box<dyn Error + Send + Sync>>(SECRET).await, "Box<dyn Error + Send + Sync>");
    assert_eq!(kind_of::<Fault>(TRANSIENT).await, "Fault");
    assert_eq!(kind_of::<Fault>(Fault::Judged(Verdict::fatal().with_kind("quota"))).await, "quota");
    assert_eq!(kind_of::<anyhow::Error>("x".parse::<u8>().transient().unwrap_err()).await, "ParseIntError");
    assert_eq!(kind_of::<anyhow::Error>(Err::<(), _>(ShopError::Missing).fatal().unwrap_err()).await, "Missing");
}

#[test]
fn a_long_kind_is_cut_between_letters() {
    assert_eq!(Verdict::fatal().with_kind("€".repeat(30).leak()).kind(), Some(&*"€".repeat(21)));
    assert_eq!(Verdict::fatal().with_kind("€".repeat(30).leak()), Verdict::fatal());
}

#[tokio::test(start_paused = true)]
async fn the_attribute_keeps_an_errors_kind_and_text_under_a_classify_of_its_own() {
    #[resilient(classify = |_| Verdict::fatal(), circuit)]
    async fn once(outcome: Result<(), ShopError>) -> Result<(), ShopError> {
        outcome
    }
    #[resilient(classify = |_| Verdict::transient(), hedge(after = "1s", max = 1))]
    async fn hedged(name: &str) -> Result<&str, Box<dyn Error + Send + Sync>> {
        if name.is_empty() { Err(ShopError::Busy.into()) } else { Ok(name) }
    }
    #[resilient(retry(max = 2))]
    async fn foreign() -> Result<u8, ParseIntError> {
        "x".parse()
    }
    let _guard = testing::isolate();
    let registry = resilience::registry();
    registry.report_error_text(true);
    let _ = (once(Ok(())).await, once(Err(ShopError::Missing)).await, foreign().await);
    tokio::spawn(async { hedged(&String::with_capacity(1)).await.is_err() }).await.unwrap();
    assert_eq!(kinds(&registry), [("ParseIntError", 3), ("Busy", 2), ("Missing", 1), ("bad_value", 1)]);
    assert_eq!(registry.health().circuits[0].recent_failures.last_error.as_deref(), Some("missing"));
}

#[tokio::test(start_paused = true)]
async fn timeouts_panics_and_broken_streams_have_kinds_and_answers_and_refusals_are_no_failures() {
    let registry = Registry::new();
    let policy = Policy::builder("p").circuit("p").timeout(secs(1)).build_in(&registry).unwrap();
    assert!(policy.run_once(pending::<Outcome>()).await.is_err());
    assert!(std::panic::AssertUnwindSafe(policy.run_once(tests::panics())).catch_unwind().await.is_err());
    registry.report_error_text(true);
    let broken = policy.stream(|| ready(Ok(stream::iter([Ok(()), Err(ShopError::Busy)]))));
    assert_eq!(broken.count().await, 2);
    assert_eq!(registry.health().circuits[0].recent_failures.last_error.as_deref(), Some("busy"));
    calls(&policy, 1, Err(PERMANENT)).await;
    registry.circuit("p").unwrap().force_open();
    calls(&policy, 1, Ok(())).await;
    assert_eq!(kinds(&registry), [("Busy", 1), ("panic", 1), ("timeout", 1)]);
}

#[tokio::test(start_paused = true)]
async fn an_opening_gives_the_shares_of_the_failures_in_its_window_until_the_circuit_closes() {
    let (logs, _guard) = record_logs(Level::WARN);
    let registry = Registry::new();
    let policy = Policy::builder("db").circuit(Circuit::new().open_for(secs(600))).build_in(&registry).unwrap();
    let events = record_events(&registry);
    fail::<io::Error>(&policy, ErrorKind::BrokenPipe).await;
    calls(&policy, 1, Ok(())).await;
    sleep(secs(40)).await;
    assert_eq!(registry.health().circuits[0].recent_failures.kinds, []);

    for kind in [&[ErrorKind::TimedOut; 2][..], &[ErrorKind::ConnectionRefused; 8]].concat() {
        fail::<io::Error>(&policy, kind).await;
    }
    let expected = [("ConnectionRefused", 0.8), ("TimedOut", 0.2)];
    let [Event::StateChanged { failures, .. }] = &events.take()[..] else { panic!("one change") };
    assert_eq!(failures.kinds, expected);
    assert!(logs.take()[0].contains(r#"failures="ConnectionRefused 80%, TimedOut 20%""#));

    sleep(secs(700)).await;
    assert_eq!(registry.health().circuits[0].recent_failures.kinds, expected);
    calls(&policy, 3, Ok(())).await;
    let circuit = registry.health().circuits.remove(0);
    assert_eq!((circuit.state, circuit.recent_failures.kinds), (CircuitState::Closed, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_opens_on_a_hang_says_stalled() {
    let (logs, _guard) = record_logs(Level::WARN);
    let policy = Policy::builder("db").circuit("db").build_in(Registry::new()).unwrap();
    calls(&policy, 1, Ok(())).await;
    for _ in 0..80 {
        tokio::spawn(policy.run_once(pending::<Outcome>()));
        sleep(ms(100)).await;
    }
    assert!(logs.take()[0].contains(r#"cause="stalled" failures="stalled 100%""#));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_slow_calls_open_does_not_blame_an_old_failure() {
    let registry = Registry::new();
    let policy = Policy::builder("db").circuit(Circuit::new().slow_after(ms(10))).build_in(&registry).unwrap();
    calls(&policy, 1, Err(TRANSIENT)).await;
    sleep(secs(60)).await;
    for _ in 0..10 {
        policy.run_once(sleep(ms(20)).map(Outcome::Ok)).await.unwrap();
    }
    let circuit = registry.health().circuits.remove(0);
    assert_eq!((circuit.state, circuit.recent_failures.kinds), (CircuitState::Open, vec![]));
}

fn keyed(registry: &Registry) -> Policy {
    let policy = Policy::builder("shop").circuit(Circuit::new().consecutive_failures(2)).retry(Retry::new().max(1));
    policy.build_in(registry).unwrap()
}

#[tokio::test(start_paused = true)]
async fn by_default_nothing_holds_an_errors_text_or_a_key() {
    let (logs, _guard) = record_logs(Level::TRACE);
    let registry = Registry::new();
    let (policy, events) = (keyed(&registry), record_events(&registry));
    fail_with_secret(&policy, "tenant-7").await;
    fail_with_secret(&policy, "tenant-7").await;

    let events = events.take();
    let own_kind = |event: &Event| match event {
        Event::Retry { kind, .. } | Event::Fallback { kind, .. } => Some(*kind),
        _ => None,
    };
    assert_eq!(events.iter().filter_map(own_kind).collect::<Vec<_>>(), ["Tls", "Tls", "circuit_open"]);
    assert_eq!(registry.health().circuits[0].recent_failures.kinds, [("Tls", 1.0)]);
    let told = format!("{events:?} {:?} {:?} {:?}", logs.take(), registry.snapshot(), registry.health());
    assert!(!told.contains("certificate") && !told.contains("tenant"), "{told}");
}

#[tokio::test(start_paused = true)]
async fn the_switches_add_the_text_and_the_key_to_logs_events_and_health_but_not_to_metrics() {
    let (logs, _guard) = record_logs(Level::INFO);
    let registry = Registry::new();
    apply(&registry, "[telemetry]\nerror_text = true\nkeys = true");
    assert!(logs.take()[0].contains("setting=telemetry.error_text from=unset to=true"));
    let (policy, events) = (keyed(&registry), record_events(&registry));
    fail_with_secret(&policy, "tenant\n7").await;

    let told = events.take().into_iter().map(|event| match event {
        Event::Retry { error, key, .. } | Event::Fallback { error, key, .. } => (error, key),
        Event::StateChanged { failures, key, .. } => (failures.last_error, key),
        other => panic!("{other:?}"),
    });
    let expected = (Some(SECRET.into()), Some("tenant\n7".into()));
    assert_eq!(told.collect::<Vec<_>>(), vec![expected.clone(); 3]);
    let failures = registry.health().circuits.remove(0).recent_failures;
    assert_eq!((failures.last_error, failures.last_key), expected);
    assert!(!format!("{:?}", backends::scrape(&registry)()).contains("tenant"));

    sleep(secs(5)).await;
    policy.run(|| ready(Outcome::Ok(()))).key("tenant\n7").await.unwrap();
    let [opened, closed] = &logs.take()[..] else { panic!("two lines") };
    assert!(opened.contains(&format!("error={SECRET:?}")) && opened.lines().count() == 1, "{opened}");
    assert!([opened, closed].iter().all(|line| line.contains(r#"key="tenant\n7""#)), "{opened}{closed}");
}

#[tokio::test(start_paused = true)]
async fn a_file_outranks_the_code_a_variable_outranks_the_file_and_turning_off_hides_what_was_kept() {
    let registry = Registry::new();
    registry.report_error_text(true);
    registry.report_keys(true);
    fail_with_secret(&keyed(&registry), "a").await;
    let shown = || {
        let failures = registry.snapshot().policies.remove(0).recent_failures;
        (failures.last_error.is_some(), failures.last_key.is_some())
    };
    assert_eq!(shown(), (true, true));
    let file = Config::from_toml("telemetry = { error_text = false, keys = false }").unwrap();
    registry.apply(file.with_vars([("RESILIENCE__TELEMETRY__KEYS", "true")]).unwrap()).unwrap();
    assert_eq!(shown(), (false, true));
    apply(&registry, "");
    assert_eq!(shown(), (true, true));
}

#[test]
fn a_mistake_in_the_switches_is_named_but_a_larger_files_own_telemetry_is_left_alone() {
    let error = Config::from_toml("[telemetry]\nerror_txt = true\nkeys = 'yes'").unwrap_err().to_string();
    assert!(error.contains("did you mean `error_text`?") && error.contains("`keys` must be true or false"), "{error}");
    assert!(Config::from_json(r#"{ "Resilience": {}, "telemetry": { "sampling": 0.1 } }"#).is_ok());
}

#[tokio::test]
async fn text_and_keys_are_bounded_and_a_display_that_panics_harms_no_call() {
    #[derive(Debug, thiserror::Error)]
    #[error("{}", "x".parse::<u8>().expect("a faulty Display"))]
    struct Unprintable;

    let registry = Registry::new();
    apply(&registry, "telemetry = { error_text = true, keys = true }");
    let policy = keyed(&registry);
    let long = policy.run_once(ready(Err::<(), _>(ShopError::Tls("€".repeat(9_000))))).key("k".repeat(9_000));
    assert!(long.await.is_err());
    let failures = registry.snapshot().policies.remove(0).recent_failures;
    assert_eq!((failures.last_error.unwrap().len(), failures.last_key.unwrap().len()), (510, 69));
    fail::<Box<dyn Error>>(&policy, Unprintable).await;
}

#[tokio::test]
async fn every_exporter_counts_failures_by_kind_in_at_most_21_series() {
    let registry = Registry::new();
    let policy = Policy::builder("p").build_in(&registry).unwrap();
    for kind in (0..30).chain([0]) {
        calls(&policy, 1, Err(Fault::Judged(Verdict::fatal().with_kind(format!("kind {kind}").leak())))).await;
    }
    for mut backend in backends::all(&registry) {
        let series = backend();
        let count = |kind| series.get("failures_total", &[("policy", "p"), ("kind", kind)]);
        assert_eq!((count("kind 0"), count("other"), series.mentioning("kind ")), (Some(2.0), Some(10.0), 20));
    }
}

#[test]
fn a_forces_reason_is_in_its_event_and_its_log() {
    let (logs, _guard) = record_logs(Level::WARN);
    let registry = Registry::new();
    let (_policy, events) = (fragile(&registry, "db"), record_events(&registry));
    registry.circuit("db").unwrap().force_open_for(secs(60), "failover");
    assert!(
        matches!(&events.take()[..], [Event::StateChanged { reason: Some(reason), .. }] if &**reason == "failover")
    );
    assert!(logs.take()[0].contains(r#"reason="failover""#));
}

#[tokio::test(start_paused = true)]
async fn each_failure_names_its_own_key_among_many_that_are_known() {
    let registry = Registry::new();
    apply(&registry, "telemetry.keys = true");
    let policy = keyed(&registry);
    for outcome in [Ok(()), Err(TRANSIENT)] {
        for tenant in (0..40).map(|tenant| format!("tenant-{tenant}")) {
            let _ = policy.run_once(ready(outcome.clone())).key(&tenant).await;
            let named = registry.snapshot().policies.remove(0).recent_failures.last_key;
            assert_eq!(named.as_deref(), outcome.is_err().then_some(&*tenant));
        }
    }
}
