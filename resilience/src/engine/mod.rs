//! The one engine behind the attribute, the builder and every adapter, and the only place that knows the order:
//!
//! ```text
//! fallback → deadline → retry or hedge → circuit → rate limit → bulkhead → timeout → body
//! ```
//!
//! A [`Call`] starts from its policy's [`Plan`]. Whoever drives it loops over two steps: poll an attempt, which is
//! admitted (`admit.rs`) and then runs (`call.rs`), and settle its outcome (`settle.rs`), which frees its permits
//! (`release.rs`) and ends the call or sets up a retry. The attribute expands to that loop; everything else uses the one
//! in `attempts.rs`.

mod admit;
mod attempts;
mod call;
mod chaos;
mod context;
mod hedge;
mod held;
mod lanes;
mod latency;
#[cfg(test)]
mod models;
mod plan;
mod release;
mod settle;
mod tally;

pub(crate) use attempts::Attempts;
pub use call::Call;
pub(crate) use call::Repeat;
#[cfg(feature = "tonic")]
pub(crate) use context::within;
pub use context::{attempt, remaining, settle_cost};
pub(crate) use held::Held;
pub(crate) use lanes::Lanes;
pub use latency::Latency;
pub(crate) use plan::{Account, Binding, Bindings, Plan};
#[cfg(feature = "axum")]
pub(crate) use settle::Outcome;
pub use tally::StopReason;
pub(crate) use tally::{Counter, Totals};
