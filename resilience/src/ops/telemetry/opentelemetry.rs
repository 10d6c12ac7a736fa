//! Metrics for OpenTelemetry, as observable instruments. Each collection reads the registry afresh.
//!
//! ```
//! // After the SDK's provider is installed: a meter from before that records nothing.
//! let meter = opentelemetry::global::meter("resilience");
//! resilience::telemetry::opentelemetry::register(&resilience::registry(), &meter);
//! ```
//!
//! OpenTelemetry has no observable histogram, so latency comes as the gauges `resilience_call_duration_seconds_bucket`,
//! `_sum` and `_count`. The SDK keeps 2,000 series of an instrument unless a view raises its limit, and a policy has up
//! to 7 of one, or 15 with latency.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::series_history::{SeriesHistory, gauges};
use super::table::{COUNTERS, Metric};
use crate::registry::{Registry, Snapshot};
use crate::runtime::sync::Mutex;

/// Adds this registry's metrics to a meter, for as long as its provider lives. Call it once for each registry, each
/// with a meter of its own.
pub fn register(registry: &Registry, meter: &Meter) {
    let source = Arc::new(Source { registry: registry.clone(), latest: Mutex::new(None) });
    for metric in COUNTERS {
        let (source, history) = (source.clone(), Mutex::new(SeriesHistory::default()));
        let counter = meter.u64_observable_counter(metric.name).with_description(metric.help);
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
    for metric in gauges() {
        let source = source.clone();
        let gauge = meter.f64_observable_gauge(metric.name).with_description(metric.help);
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
        let mut latest = self.latest.lock();
        // Of two that overlap, neither need be the newer in every count, so the first to end stays.
        if latest.as_ref().is_none_or(|latest| latest.ended <= began) {
            *latest = Some(Reading { snapshot, ended: Instant::now(), read_by: [metric].into() });
        }
    }

    fn latest(&self) -> Option<Arc<Snapshot>> {
        self.latest.lock().as_ref().map(|latest| latest.snapshot.clone())
    }
}
