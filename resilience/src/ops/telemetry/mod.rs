//! Health, events and metrics, read from a registry when asked for.
//!
//! [`Registry::health`](crate::Registry::health) and [`Registry::events`](crate::Registry::events) need no cargo
//! feature. The same metrics are exported by the `prometheus`, `opentelemetry` and `metrics` features, each through the
//! module of its name.

mod health;
#[cfg(any(feature = "metrics", feature = "opentelemetry"))]
mod latency_feed;
#[cfg(feature = "metrics")]
pub mod metrics;
#[cfg(feature = "opentelemetry")]
pub mod opentelemetry;
#[cfg(feature = "prometheus")]
pub mod prometheus;
#[cfg(any(feature = "metrics", feature = "opentelemetry"))]
mod series_history;
mod stream;
#[cfg(any(feature = "metrics", feature = "opentelemetry", feature = "prometheus"))]
mod table;

pub use health::{CircuitHealth, Health, Status};
pub use stream::{EventStream, Lost, Record};

use crate::mechanism::latency::BOUNDS_IN_MILLIS;

/// The upper bounds of the latency histogram's buckets, in seconds.
pub const LATENCY_BUCKETS: [f64; 14] = {
    let (mut bounds, mut index) = ([0.0; BOUNDS_IN_MILLIS.len()], 0);
    while index < bounds.len() {
        bounds[index] = BOUNDS_IN_MILLIS[index] as f64 / 1e3;
        index += 1;
    }
    bounds
};
