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
mod context;
mod hedge;
mod held;
#[cfg(test)]
mod models;
mod plan;
mod plan_cell;
mod release;
mod settle;

pub(crate) use attempts::Attempts;
pub use call::Call;
pub(crate) use call::Repeat;
#[cfg(feature = "tonic")]
pub(crate) use context::within;
pub use context::{attempt, remaining, settle_cost};
pub(crate) use held::Held;
pub(crate) use plan::{Binding, Bindings, Plan, PolicyState};
pub(crate) use plan_cell::PlanCell;
#[cfg(feature = "axum")]
pub(crate) use settle::Outcome;
