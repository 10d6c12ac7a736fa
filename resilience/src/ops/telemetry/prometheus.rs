//! Metrics for Prometheus, through `prometheus-client`. Each scrape reads the registry afresh.
//!
//! ```
//! use resilience::telemetry::prometheus;
//! use resilience::{Policy, Registry};
//!
//! let registry = Registry::new();
//! Policy::builder("orders.fetch").circuit("orders").build_in(&registry)?;
//! assert!(prometheus::scrape(&registry).contains(r#"resilience_circuit_state{name="orders",state="closed"} 1"#));
//! # Ok::<(), resilience::Error>(())
//! ```

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;

use super::table::{COUNTERS, GAUGES, LATENCY, Metric};
use crate::registry::{Registry, Snapshot};

/// The `Content-Type` to serve [`scrape`] with.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The body of a `/metrics` response that holds only this registry's metrics, in Prometheus's own text format.
pub fn scrape(registry: &Registry) -> String {
    let (mut metrics, mut body) = (prometheus_client::registry::Registry::default(), String::new());
    metrics.register_collector(Box::new(Source { registry: registry.clone(), open_metrics: false }));
    text::encode_registry(&mut body, &metrics).expect("writing to a string cannot fail");
    body
}

/// Adds this registry's metrics to those that the service exports already.
pub fn register(registry: &Registry, metrics: &mut prometheus_client::registry::Registry) {
    metrics.register_collector(Box::new(Source { registry: registry.clone(), open_metrics: true }));
}

#[derive(Debug)]
struct Source {
    registry: Registry,
    /// The formats differ in one thing that we use: OpenMetrics describes a counter without its `_total`.
    open_metrics: bool,
}

impl Collector for Source {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let snapshot = self.registry.snapshot();
        if self.open_metrics {
            encode_all(COUNTERS, "", MetricType::Counter, &snapshot, &mut encoder, |mut series, count| {
                series.encode_counter::<NoLabelSet, _, u64>(&count, None)
            })?;
        } else {
            // A gauge's sample is the one that the encoder adds no suffix to.
            encode_all(COUNTERS, "_total", MetricType::Counter, &snapshot, &mut encoder, |mut series, count| {
                series.encode_gauge(&count)
            })?;
        }
        encode_all(GAUGES, "", MetricType::Gauge, &snapshot, &mut encoder, |mut series, value| {
            series.encode_gauge(&value)
        })?;
        encode_all(&[LATENCY], "", MetricType::Histogram, &snapshot, &mut encoder, |mut series, latency| {
            let buckets: Vec<(f64, u64)> = latency
                .buckets()
                .map(|(bound, calls)| (bound.map_or(f64::INFINITY, |bound| bound.as_secs_f64()), calls))
                .collect();
            series.encode_histogram::<NoLabelSet>(latency.sum().as_secs_f64(), latency.count(), &buckets, None)
        })
    }
}

fn encode_all<T>(
    metrics: &[Metric<T>],
    suffix: &str,
    kind: MetricType,
    snapshot: &Snapshot,
    encoder: &mut DescriptorEncoder<'_>,
    encode: impl Fn(MetricEncoder<'_>, T) -> fmt::Result,
) -> fmt::Result {
    metrics.iter().try_for_each(|metric| {
        let name = format!("{}{suffix}", metric.name);
        let mut family = encoder.encode_descriptor(&name, metric.help, None, kind)?;
        let mut result = Ok(());
        (metric.read)(snapshot, &mut |values, value| {
            let labels: Vec<(&str, &str)> = metric.labels.iter().copied().zip(values.iter().copied()).collect();
            result = result.and_then(|()| encode(family.encode_family(&labels)?, value));
        });
        result
    })
}
