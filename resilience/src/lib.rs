//! Keeps a service up when its dependencies fail. One attribute protects an async function:
//!
//! ```
//! use resilience::{Classify, Rejection, resilient};
//!
//! #[derive(Debug, thiserror::Error, Classify)]
//! enum OrderError {
//!     #[error("no such order")]
//!     #[classify(permanent)]
//!     Missing,
//!     #[error(transparent)]
//!     Io(#[from] std::io::Error),
//!     #[error(transparent)]
//!     Rejected(#[from] Rejection),
//! }
//!
//! #[resilient(circuit = "orders", retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
//! async fn fetch_order(id: u64) -> Result<String, OrderError> {
//!     Ok(format!("order {id}"))
//! }
//! # #[tokio::main] async fn main() { assert_eq!(fetch_order(7).await.unwrap(), "order 7"); }
//! ```
//!
//! There is no set-up call. [`Policy::builder`] gives the same policies at run time, and [`registry()`] finds, checks
//! and steers them all. However the options are written, they apply in this order, outermost first:
//!
//! ```text
//! fallback → deadline → retry or hedge → circuit → rate limit → bulkhead → timeout → body
//! ```
//!
//! The options are the methods of [`Circuit`], [`Retry`], [`Bulkhead`], [`RateLimit`], [`Hedge`] and
//! [`PolicyBuilder`]. What an error means is a [`Verdict`], and a refused call gets a [`Rejection`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each paragraph imports only from itself and from those above it.

mod clock;
mod error;
mod key;
mod options;
mod random;
mod rejection;
mod sync;
mod timer;

mod classify;
mod event;
mod family;
mod hub;

mod bulkhead;
mod circuit;
mod rate_limit;
mod retry;

mod engine;

mod registry;

#[doc(hidden)]
#[path = "expansion.rs"]
pub mod __private;
#[cfg(feature = "config")]
mod config;
mod policy;
#[cfg(feature = "testing")]
pub mod testing;

#[cfg(feature = "admin")]
pub mod admin;
#[cfg(feature = "axum")]
pub mod axum;
#[cfg(feature = "redis")]
pub mod fleet;
#[cfg(feature = "tonic")]
pub mod grpc;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "sqlx")]
mod sqlx;
pub mod telemetry;
#[cfg(feature = "tower")]
pub mod tower;

pub use classify::{Classify, Verdict};
#[cfg(feature = "config")]
pub use config::{Config, Watcher};
pub use engine::{StopReason, attempt, remaining, settle_cost};
pub use error::Error;
pub use event::{Cause, CircuitState, Event, ListenerId};
#[cfg(feature = "chaos")]
pub use options::Chaos;
pub use options::{Backoff, Bulkhead, Circuit, Counts, Hedge, Http, Mode, Origin, RateLimit, Retry, Streaming};
pub use policy::{Policy, PolicyBuilder};
pub use registry::{CircuitHandle, RateLimitHandle, Registry, registry};
pub use rejection::{Rejection, RejectionKind};
pub use resilience_macros::{Classify, resilient};

/// The future and the stream that a [`Policy`] returns, and the markers in their types.
pub mod call {
    pub use crate::policy::{ByClassify, ByFrom, NoFallback, Once, Run, RunStream, WithFallback};
}

/// What [`Registry::snapshot`] and [`Registry::explain`] return.
pub mod report {
    pub use crate::engine::Latency;
    pub use crate::registry::{
        BulkheadSnapshot, CircuitSnapshot, Explained, Explanation, PolicySnapshot, RateLimitSnapshot, ReloadSnapshot,
        Snapshot,
    };
}
