//! Scrapes over loopback, by Prometheus and promtool themselves.

use std::process::{Child, Command, Stdio};
use std::time::Instant;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use resilience::Registry;
use resilience::telemetry::prometheus;
use serde_json::{Value, json};
use tests::{TRANSIENT, calls, ms, secs};

use crate::{AWKWARD_NAMES, backends, fragile, stranded};

/// Serves every metric, with an open circuit of each awkward name, in both formats. Returns the address.
async fn serve() -> String {
    let registry: Registry = stranded().await;
    registry.measure_latency();
    resilience::Policy::builder("p").retry(resilience::Retry::new()).bulkhead("p").build_in(&registry).unwrap();
    for name in AWKWARD_NAMES {
        calls(&fragile(&registry, name), 3, Err(TRANSIENT)).await;
    }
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
    let url = format!("http://{}/text", serve().await);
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

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Prometheus and promtool: .ci/with-promtool"]
async fn prometheus_scrapes_both_formats_and_raises_an_alert_for_each_open_circuit() {
    let (target, dir) = (serve().await, tempfile::tempdir().unwrap());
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
    let _server = Server(command.current_dir(&dir).spawn().unwrap());

    let mut expected = [AWKWARD_NAMES, AWKWARD_NAMES].concat();
    expected.sort_unstable();
    let url = format!("http://{address}");
    for (query, label) in [
        (r#"ALERTS{alertname="ResilienceCircuitOpen"}"#, "name"),
        (r#"resilience_calls_total{outcome="rejected"} == 2"#, "policy"),
        (r#"histogram_quantile(0.5, resilience_call_duration_seconds_bucket) >= 0"#, "policy"),
    ] {
        let began = Instant::now();
        loop {
            let answer =
                Command::new("promtool").args(["query", "instant", "-o", "json", &url, query]).output().unwrap();
            let series: Vec<Value> = serde_json::from_slice(&answer.stdout).unwrap_or_default();
            let mut names: Vec<&str> = series.iter().map(|series| series["metric"][label].as_str().unwrap()).collect();
            names.sort_unstable();
            if names == expected {
                break;
            }
            assert!(began.elapsed() < secs(60), "{query}: {answer:?}");
            tokio::time::sleep(ms(250)).await;
        }
    }
}
