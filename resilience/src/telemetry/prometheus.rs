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

use super::table::{COUNTERS, GAUGES, Metric};
use crate::registry::{Registry, Snapshot};

/// The `Content-Type` to serve [`scrape`] with.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The body of a `/metrics` response that holds only this registry's metrics.
pub fn scrape(registry: &Registry) -> String {
    let (mut metrics, mut body) = (prometheus_client::registry::Registry::default(), String::new());
    register(registry, &mut metrics);
    text::encode(&mut body, &metrics).expect("writing to a string cannot fail");
    body
}

/// Adds this registry's metrics to those that the service exports already.
pub fn register(registry: &Registry, metrics: &mut prometheus_client::registry::Registry) {
    metrics.register_collector(Box::new(Source(registry.clone())));
}

#[derive(Debug)]
struct Source(Registry);

impl Collector for Source {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let snapshot = self.0.snapshot();
        encode_all(COUNTERS, MetricType::Counter, &snapshot, &mut encoder, |mut series, count| {
            series.encode_counter::<NoLabelSet, _, u64>(&count, None)
        })?;
        encode_all(GAUGES, MetricType::Gauge, &snapshot, &mut encoder, |mut series, value| series.encode_gauge(&value))
    }
}

fn encode_all<T>(
    metrics: &[Metric<T>],
    kind: MetricType,
    snapshot: &Snapshot,
    encoder: &mut DescriptorEncoder<'_>,
    encode: impl Fn(MetricEncoder<'_>, T) -> fmt::Result,
) -> fmt::Result {
    metrics.iter().try_for_each(|metric| {
        let mut family = encoder.encode_descriptor(metric.name, metric.help, None, kind)?;
        let mut result = Ok(());
        (metric.read)(snapshot, &mut |values, value| {
            let labels: Vec<(&str, &str)> = metric.labels.iter().copied().zip(values.iter().copied()).collect();
            result = result.and_then(|()| encode(family.encode_family(&labels)?, value));
        });
        result
    })
}
