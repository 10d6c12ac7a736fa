//! Scrapes over loopback, by Prometheus and promtool themselves.

use std::future::{pending, ready};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use futures_util::FutureExt;
use resilience::telemetry::prometheus;
use resilience::{Priority, Registry, Replicas};
use serde_json::{Value, json};
use tempfile::TempDir;
use tests::{Outcome, TRANSIENT, calls, ms, secs};

use crate::{AWKWARD_NAMES, backends, fragile, stranded};

/// Has every metric, with an open circuit of each awkward name.
async fn with_open_circuits() -> Registry {
    let registry: Registry = stranded().await;
    registry.measure_latency();
    resilience::Policy::builder("p").retry(resilience::Retry::new()).bulkhead("p").build_in(&registry).unwrap();
    for name in AWKWARD_NAMES {
        calls(&fragile(&registry, name), 3, Err(TRANSIENT)).await;
    }
    registry
}

/// Serves both formats, and returns the address.
async fn serve(registry: Registry) -> String {
    let open_metrics = backends::open_metrics(&registry);
    let router = Router::new()
        .route("/text", get(async move || ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::scrape(&registry))))
        .route(
            "/open",
            get(async move || ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0")], open_metrics())),
        );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs promtool and curl: .ci/with-promtool"]
async fn promtool_finds_no_fault_with_a_scrape() {
    let url = format!("http://{}/text", serve(with_open_circuits().await).await);
    let mut curl = Command::new("curl").args(["-sSf", "--noproxy", "*", &url]).stdout(Stdio::piped()).spawn().unwrap();
    let mut promtool = Command::new("promtool");
    let checked =
        promtool.args(["check", "metrics", "--extended"]).stdin(curl.stdout.take().unwrap()).output().unwrap();
    assert!(curl.wait().unwrap().success() && checked.status.success(), "{checked:?}");
    assert!(String::from_utf8_lossy(&checked.stdout).contains("resilience_call_duration_seconds"), "{checked:?}");
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Prometheus {
    url: String,
    _server: Server,
    _dir: TempDir,
}

impl Prometheus {
    fn scraping(target: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let job = |job| json!({ "job_name": job, "metrics_path": format!("/{job}"), "static_configs": [{ "targets": [target] }] });
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/prometheus-alerts.yml")],
            "scrape_configs": [job("text"), job("open")],
        });
        std::fs::write(dir.path().join("config.yml"), config.to_string()).unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=config.yml",
            "--storage.tsdb.path=data",
            "--log.level=warn",
            "--web.listen-address",
            &address,
        ]);
        let server = Server(command.current_dir(&dir).spawn().unwrap());
        Self { url: format!("http://{address}"), _server: server, _dir: dir }
    }

    /// Asks until the series are `expected`.
    async fn until(&self, query: &str, expected: impl Fn(&[Value]) -> bool) {
        let began = Instant::now();
        loop {
            let answer =
                Command::new("promtool").args(["query", "instant", "-o", "json", &self.url, query]).output().unwrap();
            if expected(&serde_json::from_slice::<Vec<Value>>(&answer.stdout).unwrap_or_default()) {
                return;
            }
            assert!(began.elapsed() < secs(60), "{query}: {answer:?}");
            tokio::time::sleep(ms(250)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Prometheus and promtool: .ci/with-promtool"]
async fn prometheus_scrapes_both_formats_and_raises_an_alert_for_each_open_circuit() {
    let prometheus = Prometheus::scraping(&serve(with_open_circuits().await).await);
    let mut expected = [AWKWARD_NAMES, AWKWARD_NAMES].concat();
    expected.sort_unstable();
    for (query, label) in [
        (r#"ALERTS{alertname="ResilienceCircuitOpen"}"#, "name"),
        (r#"resilience_calls_total{outcome="rejected"} == 2"#, "policy"),
        (r#"histogram_quantile(0.5, resilience_call_duration_seconds_bucket) >= 0"#, "policy"),
    ] {
        let has_every_name = |series: &[Value]| {
            let mut names: Vec<&str> = series.iter().map(|series| series["metric"][label].as_str().unwrap()).collect();
            names.sort_unstable();
            names == expected
        };
        prometheus.until(query, has_every_name).await;
    }
}

/// Keeps up every kind of trouble that a panel shows.
async fn in_trouble() -> Registry {
    const FILE: &str = "
        policies.down.circuit = { consecutive_failures = 1, open_for = '1h' }
        policies.forced.circuit.mode = 'open'
        policies.retried.retry = { max = 1, delay = '1ms', budget = false }
        policies.hedged = { circuit.mode = 'closed', hedge = { after = '1s', budget = false } }
        policies.hung = { circuit.stall_after = '100ms', bulkhead = { concurrency = 1, max_wait = '1h' } }
        policies.limited.rate_limit = { rate = 1, per = '1m', burst = 1, max_wait = '1h' }
        policies.patient = { circuit.mode = 'open', patience = 'forever' }
        policies.spread = {}
    ";
    let registry = with_open_circuits().await;
    tests::apply(&registry, FILE);
    let [down, retried, hedged, hung, limited, patient, spread] =
        ["down", "retried", "hedged", "hung", "limited", "patient", "spread"]
            .map(|name| registry.policy(name).unwrap());
    for policy in [&hung, &hung, &limited, &limited, &patient] {
        tokio::spawn(policy.run_once(pending::<Outcome>()));
    }
    let hosts = Replicas::new_in(&registry, "hosts", [("up", Ok(())), ("down", Err(TRANSIENT))]);
    tokio::spawn(async move {
        loop {
            for policy in [&down, &retried, &hedged] {
                let fails = || tokio::time::sleep(ms(10)).map(|()| Err(TRANSIENT));
                let _: Outcome = policy.run(fails).key("tenant").fallback(|_| ready(Ok(()))).await;
            }
            let _: Outcome = spread.run(|| async { (*hosts.pick()?).clone() }).priority(Priority::High).await;
        }
    });
    registry
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Prometheus and promtool: .ci/with-promtool"]
async fn every_query_of_the_grafana_dashboard_gives_numbers_with_the_labels_of_its_legend() {
    let dashboard: Value = serde_json::from_str(include_str!("../../../../../docs/grafana-dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let mut queries: Vec<_> = targets.map(|target| (text(&target["expr"]), text(&target["legendFormat"]))).collect();
    for variable in &list(&dashboard["templating"]["list"])[1..] {
        let query = text(&variable["query"]);
        let (series, label) = query.strip_prefix("label_values(").unwrap().rsplit_once(", ").unwrap();
        queries.push((series.to_owned(), format!("{{{{{}}}}}", label.trim_end_matches(')'))));
    }
    assert!(queries.len() >= 20);

    let prometheus = Prometheus::scraping(&serve(in_trouble().await).await);
    for (query, legend) in queries {
        let query = query.replace("$job", "text").replace("$policy", ".*").replace("$__rate_interval", "1m");
        let labels = || legend.split("{{").skip(1).map(|rest| rest.split("}}").next().unwrap());
        let is_drawn = |series: &Value| {
            text(&series["value"][1]).parse::<f64>().unwrap().is_finite()
                && labels().all(|label| series["metric"][label].is_string())
        };
        prometheus.until(&query, |series| series.iter().any(is_drawn)).await;
    }
}
