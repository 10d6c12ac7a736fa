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
//!
#![doc = include_str!("../docs/nested.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each folder imports only from those above it, which `.ci/imports` checks.
mod base;
mod options;

mod runtime;

mod mechanism;

mod engine;

mod registry;

mod api;

mod adapters;
mod ops;

#[cfg(feature = "axum")]
pub use adapters::axum;
#[cfg(feature = "tonic")]
pub use adapters::grpc;
#[cfg(feature = "http")]
pub use adapters::http;
#[cfg(feature = "reqwest")]
pub use adapters::reqwest;
#[cfg(feature = "sqlx")]
pub use adapters::sqlx;
#[cfg(feature = "tower")]
pub use adapters::tower;
#[doc(hidden)]
pub use api::expansion as __private;
pub use api::policy::{Policy, PolicyBuilder};
pub use api::replicas::{Picked, Replicas};
#[cfg(feature = "testing")]
pub use api::testing;
pub use base::classify::{Classify, Mark, Marked, Verdict};
pub use base::error::Error;
pub use base::event::{Cause, CircuitState, Event, ListenerId};
pub use base::key::AsKey;
pub use base::priority::Priority;
pub use base::rejection::{Rejection, RejectionKind};
pub use engine::{
    BlockingTask, Retrying, Task, attempt, remaining, settle_cost, spawn, spawn_blocking, stop_retries, with_deadline,
};
pub use mechanism::counters::StopReason;
#[cfg(feature = "admin")]
pub use ops::admin;
#[cfg(feature = "config")]
pub use ops::config::{Config, Watcher};
#[cfg(feature = "redis")]
pub use ops::fleet;
pub use ops::telemetry;
#[cfg(feature = "chaos")]
pub use options::Chaos;
pub use options::{Backoff, Bulkhead, Circuit, Counts, Hedge, Http, Mode, Origin, RateLimit, Retry, Streaming};
pub use registry::{CircuitHandle, RateLimitHandle, Registry, registry};
pub use resilience_macros::{Classify, resilient};

/// The futures and the stream of calls, and the markers in their types.
pub mod call {
    pub use crate::api::inline::Inline;
    pub use crate::api::policy::{
        Blocking, ByClassify, ByFrom, NoFallback, Once, Run, RunStream, WithFallback, WithFallbackStream,
    };
    pub use crate::engine::{NoHook, WithDeadline};
}

/// What [`Registry::snapshot`] and [`Registry::explain`] return.
pub mod report {
    pub use crate::base::failures::RecentFailures;
    pub use crate::mechanism::latency::Latency;
    pub use crate::registry::{
        BulkheadSnapshot, CircuitSnapshot, Explained, Explanation, PolicySnapshot, PrioritySnapshot, RateLimitSnapshot,
        ReloadSnapshot, ReplicaSetSnapshot, ReplicaSnapshot, SharedKeys, Snapshot,
    };
}
