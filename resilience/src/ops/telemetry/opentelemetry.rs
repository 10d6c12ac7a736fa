//! Metrics for OpenTelemetry, as observable instruments. Each collection reads the registry afresh.
//!
//! ```
//! // After the SDK's provider is installed: a meter from before that records nothing.
//! let meter = opentelemetry::global::meter("resilience");
//! resilience::telemetry::opentelemetry::register(&resilience::registry(), &meter);
//! ```
//!
//! Latency is the histogram `resilience_call_duration`, in `s`, to which Prometheus exporters add `_seconds`. The SDK keeps
//! 2,000 series of an instrument unless a view raises its limit, and a policy has up to 7 of one, or 21 of its failures.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Histogram, Meter};

use super::LATENCY_BUCKETS;
use super::latency_feed::LatencyFeed;
use super::series_history::SeriesHistory;
use super::table::{COUNTERS, GAUGES, LATENCY, Metric};
use crate::registry::{Registry, Snapshot};
use crate::runtime::sync::Mutex;

/// Adds this registry's metrics to a meter, for as long as its provider lives. Call it once for each registry, each
/// with a meter of its own.
pub fn register(registry: &Registry, meter: &Meter) {
    let latency = meter.f64_histogram(LATENCY.name.trim_end_matches("_seconds")).with_description(LATENCY.help);
    let latency = latency.with_unit(LATENCY.unit).with_boundaries(LATENCY_BUCKETS.into()).build();
    let source =
        Arc::new(Source { registry: registry.clone(), latest: Mutex::new(None), latency, feed: Mutex::default() });
    for metric in COUNTERS {
        let (source, history) = (source.clone(), Mutex::new(SeriesHistory::default()));
        let counter = meter.u64_observable_counter(metric.name).with_description(metric.help).with_unit(metric.unit);
        let counter = counter.with_callback(move |observer| {
            source.refresh_for(metric.name);
            let mut totals = Vec::new();
            // Chosen under the history's lock, so that two readers never show it an older snapshot after a newer.
            let mut history = history.lock();
            let Some(snapshot) = source.latest() else { return };
            history.read(metric, &snapshot, |values, count| {
                totals.push((count.total, attributes(metric, values)));
            });
            drop(history);
            totals.iter().for_each(|(total, attributes)| observer.observe(*total, attributes));
        });
        counter.build();
    }
    for metric in GAUGES {
        let source = source.clone();
        let gauge = meter.f64_observable_gauge(metric.name).with_description(metric.help).with_unit(metric.unit);
        let gauge = gauge.with_callback(move |observer| {
            source.refresh_for(metric.name);
            let Some(snapshot) = source.latest() else { return };
            (metric.read)(&snapshot, &mut |values, value| observer.observe(value, &attributes(metric, values)));
        });
        gauge.build();
    }
}

fn attributes<T>(metric: &Metric<T>, values: &[&str]) -> Vec<KeyValue> {
    metric.labels.iter().zip(values).map(|(&label, &value)| KeyValue::new(label, value.to_owned())).collect()
}

/// Lets the instruments of one collection share a snapshot, though each has a callback of its own. An instrument that
/// asks a second time shows that a new collection has begun.
struct Source {
    registry: Registry,
    latest: Mutex<Option<Reading>>,
    /// No histogram is observable, but the SDK runs the callbacks before it reads one.
    latency: Histogram<f64>,
    feed: Mutex<LatencyFeed>,
}

struct Reading {
    snapshot: Arc<Snapshot>,
    ended: Instant,
    read_by: HashSet<&'static str>,
}

/// Collections that overlap can leave a snapshot that some instruments have yet to read.
const FRESH_FOR: Duration = Duration::from_secs(1);

impl Source {
    fn refresh_for(&self, metric: &'static str) {
        let serves = |latest: &mut Reading| latest.ended.elapsed() < FRESH_FOR && latest.read_by.insert(metric);
        if self.latest.lock().as_mut().is_some_and(serves) {
            return;
        }
        // Outside the lock: a snapshot that sees a force run out tells the listeners.
        let (began, snapshot) = (Instant::now(), Arc::new(self.registry.snapshot()));
        self.record_latency(&snapshot);
        let mut latest = self.latest.lock();
        // Of two that overlap, neither need be the newer in every count, so the first to end stays.
        if latest.as_ref().is_none_or(|latest| latest.ended <= began) {
            *latest = Some(Reading { snapshot, ended: Instant::now(), read_by: [metric].into() });
        }
    }

    fn record_latency(&self, snapshot: &Snapshot) {
        let mut batches = Vec::new();
        self.feed.lock().feed(snapshot, |policy, seconds, calls| {
            batches.extend((calls > 0).then(|| (attributes(&LATENCY, &[policy]), seconds, calls)));
        });
        for (attributes, seconds, calls) in batches {
            (0..calls).for_each(|_| self.latency.record(seconds, &attributes));
        }
    }

    fn latest(&self) -> Option<Arc<Snapshot>> {
        self.latest.lock().as_ref().map(|latest| latest.snapshot.clone())
    }
}
