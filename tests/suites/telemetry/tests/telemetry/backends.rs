//! Each exporter with its real SDK or recorder, read back into one form.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};
use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::reader::MetricReader;
use opentelemetry_sdk::metrics::{InstrumentKind, ManualReader, Pipeline, SdkMeterProvider, Temporality};
use resilience::Registry;
use resilience::telemetry::{self, metrics::Publisher};

type Labels = BTreeMap<String, String>;

/// Every series, under its name in Prometheus.
#[derive(Debug, Default, PartialEq)]
pub struct Series(pub BTreeMap<(String, Labels), f64>);

impl Series {
    /// The value of `resilience_{name}` with exactly these labels.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let labels = labels.iter().map(|&(label, value)| (label.to_owned(), value.to_owned())).collect();
        self.0.get(&(format!("resilience_{name}"), labels)).copied()
    }

    pub fn calls(&self, policy: &str, outcome: &str) -> Option<f64> {
        self.get("calls_total", &[("policy", policy), ("outcome", outcome)])
    }

    /// The number of series that have `text` in a label.
    pub fn mentioning(&self, text: &str) -> usize {
        let mentions = |labels: &Labels| labels.values().any(|value| value.contains(text));
        self.0.keys().filter(|(_, labels)| mentions(labels)).count()
    }

    /// Without empty histograms, which OpenTelemetry cannot show.
    pub fn of_timed_policies(mut self) -> Self {
        let all = Self(self.0.clone());
        let is_timed = |policy: &str| all.get("call_duration_seconds_count", &[("policy", policy)]) != Some(0.0);
        self.0.retain(|(name, labels), _| !name.contains("duration") || is_timed(&labels["policy"]));
        self
    }

    /// Reads the text format, whose escapes are all JSON's too.
    pub fn parse(text: &str) -> Self {
        let mut all = Self::default();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
            let mut labels = Labels::new();
            while rest != "}" {
                let (label, quoted) = rest.trim_start_matches(',').split_once('=').unwrap();
                let mut strings = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
                labels.insert(label.to_owned(), strings.next().unwrap().unwrap());
                rest = &quoted[strings.byte_offset()..];
            }
            labels.entry("le".to_owned()).and_modify(|le| *le = bound(le.parse().unwrap()));
            assert_eq!(all.0.insert((name.to_owned(), labels), value.parse().unwrap()), None, "twice: {line}");
        }
        all
    }

    fn add<'a>(&mut self, name: String, attributes: impl Iterator<Item = &'a KeyValue>, value: f64) {
        self.0.insert((name, attributes.map(|pair| (pair.key.to_string(), pair.value.to_string())).collect()), value);
    }
}

/// Exporters differ on `60` and `60.0`.
fn bound(seconds: f64) -> String {
    if seconds.is_finite() { format!("{seconds:?}") } else { "+Inf".to_owned() }
}

pub type Backend = Box<dyn FnMut() -> Series + Send>;

pub fn all(registry: &Registry) -> [Backend; 4] {
    [scrape(registry), client(registry), otel(registry, Temporality::Cumulative), facade(registry)]
}

pub fn scrape(registry: &Registry) -> Backend {
    let registry = registry.clone();
    Box::new(move || Series::parse(&telemetry::prometheus::scrape(&registry)))
}

pub fn client(registry: &Registry) -> Backend {
    let text = open_metrics(registry);
    Box::new(move || Series::parse(&text()))
}

/// What a service exports that has added the registry to its own `prometheus-client` metrics.
pub fn open_metrics(registry: &Registry) -> impl Fn() -> String + Clone + Send + Sync + use<> {
    let mut metrics = prometheus_client::registry::Registry::default();
    telemetry::prometheus::register(registry, &mut metrics);
    let metrics = Arc::new(metrics);
    move || {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &metrics).unwrap();
        text
    }
}

pub fn recorder() -> PrometheusRecorder {
    let latency = Matcher::Full("resilience_call_duration_seconds".to_owned());
    let builder = PrometheusBuilder::new().set_buckets_for_metric(latency, &telemetry::LATENCY_BUCKETS).unwrap();
    // This adds units to names, which must change none.
    builder.with_recommended_naming(true).build_recorder()
}

pub fn facade(registry: &Registry) -> Backend {
    let (recorder, mut publisher) = (recorder(), Publisher::new(registry));
    Box::new(move || {
        metrics::with_local_recorder(&recorder, || publisher.publish());
        Series::parse(&recorder.handle().render())
    })
}

pub fn otel(registry: &Registry, temporality: Temporality) -> Backend {
    let reader = SharedReader(Arc::new(ManualReader::builder().with_temporality(temporality).build()));
    let provider = SdkMeterProvider::builder().with_reader(reader.clone()).build();
    telemetry::opentelemetry::register(registry, &provider.meter("resilience"));
    Box::new(move || {
        let (_alive, mut collected, mut all) = (&provider, ResourceMetrics::default(), Series::default());
        reader.collect(&mut collected).unwrap();
        for metric in collected.scope_metrics().flat_map(|scope| scope.metrics()) {
            // Prometheus exporters add any other unit to the name.
            assert!(metric.unit().starts_with('{') || metric.unit() == "s", "{}", metric.name());
            match metric.data() {
                AggregatedMetrics::F64(MetricData::Histogram(histogram)) if metric.unit() == "s" => {
                    for point in histogram.data_points() {
                        let name = |part| format!("{}_seconds_{part}", metric.name());
                        all.add(name("count"), point.attributes(), point.count() as f64);
                        all.add(name("sum"), point.attributes(), point.sum());
                        let mut so_far = 0;
                        for (le, calls) in point.bounds().chain([f64::INFINITY]).zip(point.bucket_counts()) {
                            so_far += calls;
                            let le = KeyValue::new("le", bound(le));
                            all.add(name("bucket"), point.attributes().chain([&le]), so_far as f64);
                        }
                    }
                }
                AggregatedMetrics::U64(MetricData::Sum(sum)) if sum.is_monotonic() => {
                    sum.data_points().for_each(|point| {
                        all.add(format!("{}_total", metric.name()), point.attributes(), point.value() as f64)
                    })
                }
                AggregatedMetrics::F64(MetricData::Gauge(gauge)) => {
                    gauge
                        .data_points()
                        .for_each(|point| all.add(metric.name().into(), point.attributes(), point.value()));
                }
                other => panic!("{} is {other:?}", metric.name()),
            }
        }
        all
    })
}

/// The provider takes its reader, and the test needs it too.
#[derive(Clone, Debug)]
struct SharedReader(Arc<ManualReader>);

impl MetricReader for SharedReader {
    fn register_pipeline(&self, pipeline: Weak<Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, into: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(into)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, kind: InstrumentKind) -> Temporality {
        self.0.temporality(kind)
    }
}
