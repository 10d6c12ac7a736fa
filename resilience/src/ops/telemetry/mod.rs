//! Health, events and metrics, read from a registry when asked for.
//!
//! [`Registry::health`](crate::Registry::health) and [`Registry::events`](crate::Registry::events) need no cargo
//! feature. The same metrics are exported by the `prometheus`, `opentelemetry` and `metrics` features, each through the
//! module of its name.

mod health;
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
