//! Metrics for the `metrics` facade, version 0.25. An exporter built on another version receives nothing.
//!
//! The facade cannot ask for values, so a [`Publisher`] hands them over, just before a scrape or on a timer:
//!
//! ```
//! use std::time::Duration;
//!
//! use resilience::telemetry::metrics::Publisher;
//!
//! # #[tokio::main] async fn main() {
//! tokio::spawn(Publisher::new(&resilience::registry()).publish_every(Duration::from_secs(5)));
//! # }
//! ```
//!
//! It cannot drop a series either. When a policy or a state is removed, its counters stop and its gauges go to 0, but
//! for `in_sync`, which goes to NaN.
//!
//! Latency is the histogram `resilience_call_duration_seconds`. Give the exporter
//! [`LATENCY_BUCKETS`](super::LATENCY_BUCKETS) for it, or `metrics-exporter-prometheus` makes it a summary.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use metrics::{Label, Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

use super::latency_feed::LatencyFeed;
use super::series_history::{SeriesHistory, owned};
use super::table::{COUNTERS, GAUGES, LATENCY, Metric};
use crate::registry::Registry;

/// Copies a registry's metrics to the current recorder. Keep one for each registry: two would count everything twice.
pub struct Publisher {
    registry: Registry,
    /// The address of the recorder that was told what the histories hold.
    recorder: usize,
    counters: HashMap<&'static str, SeriesHistory>,
    /// The series that each gauge had last time.
    gauges: HashMap<&'static str, HashSet<Vec<String>>>,
    latency: LatencyFeed,
}

impl Publisher {
    /// It may be made, and even run, before the recorder is installed.
    pub fn new(registry: &Registry) -> Self {
        Self {
            registry: registry.clone(),
            recorder: 0,
            counters: HashMap::new(),
            gauges: HashMap::new(),
            latency: LatencyFeed::default(),
        }
    }

    /// Brings the recorder up to date.
    pub fn publish(&mut self) {
        let recorder = metrics::with_recorder(|recorder| std::ptr::from_ref(recorder).addr());
        if recorder != self.recorder {
            *self = Self { recorder, ..Self::new(&self.registry) };
        }
        // No handle is kept: one from before the recorder was installed would record nothing for ever.
        let snapshot = self.registry.snapshot();
        for metric in COUNTERS {
            let name = format!("{}_total", metric.name);
            describe_counter!(name.clone(), Unit::Count, metric.help);
            self.counters.entry(metric.name).or_default().read(metric, &snapshot, |values, count| {
                counter!(name.clone(), labels(metric, values)).increment(count.growth);
            });
        }
        for metric in GAUGES {
            describe_gauge!(metric.name, Unit::Count, metric.help);
            let current = self.gauges.entry(metric.name).or_default();
            let earlier = std::mem::take(current);
            (metric.read)(&snapshot, &mut |values, value| {
                current.insert(owned(values));
                gauge!(metric.name, labels(metric, values)).set(value);
            });
            // Nothing that has gone should keep an alert firing, and "not in sync" would.
            let nothing = if metric.name.ends_with("_in_sync") { f64::NAN } else { 0.0 };
            earlier.difference(current).for_each(|values| gauge!(metric.name, labels(metric, values)).set(nothing));
        }
        describe_histogram!(LATENCY.name, Unit::Seconds, LATENCY.help);
        self.latency.feed(&snapshot, |policy, seconds, calls| {
            histogram!(LATENCY.name, labels(&LATENCY, &[policy])).record_many(seconds, calls as usize);
        });
    }

    /// Publishes at once and then after each `period`, of a millisecond at the least, until it is dropped.
    pub async fn publish_every(mut self, period: Duration) {
        loop {
            self.publish();
            tokio::time::sleep(period.max(Duration::from_millis(1))).await;
        }
    }
}

fn labels<T>(metric: &Metric<T>, values: &[impl AsRef<str>]) -> Vec<Label> {
    metric.labels.iter().zip(values).map(|(&label, value)| Label::new(label, value.as_ref().to_owned())).collect()
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}
