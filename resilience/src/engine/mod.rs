//! The one engine behind the attribute, the builder and every adapter, and the only place that knows the order:
//!
//! ```text
//! fallback → deadline → retry or hedge → circuit → rate limit → bulkhead → timeout → body
//! ```
//!
//! A [`Call`] starts from its policy's [`Plan`], and has no futures and no timer. A driver takes each of its attempts
//! through three steps, and does the waiting in between:
//!
//! 1. `admit` takes the attempt's permits, or says how long to wait for them (`admit.rs`).
//! 2. `enter` runs the body (`call.rs`).
//! 3. `settle` records the outcome, asks `decide` what comes next, and frees the permits (`settle.rs`).
//!    `next.rs` sets up another attempt, and `cancel.rs` ends a call that is dropped.
//!
//! Most calls never get that far: a [`LightCall`] stands in for them while all goes well (`light/`). `first_try.rs`
//! has the ways that both take and return permits without a lock.
//!
//! `driver.rs` drives one attempt at a time, `hedge.rs` several at once, and `stream.rs` a result that arrives in parts.
//! `blocking.rs` parks a thread where those yield a task, and `inline.rs` retries without a policy.
//! `patience.rs` waits where a call would be refused, and `priority.rs` says who goes first.
//! `retry.rs` and `keeper.rs` hold a retry back, `blame.rs` excuses a timeout, and `stall.rs` notices a hang.
//! `context/` lets nested calls see the attempts around them, and `nested.rs` is what they tell those.
//! `picks/` credits an attempt to the replica that its body picked.
//! `explain.rs` tells telemetry why an attempt failed, and where the time went.

mod admit;
mod attempt;
mod blame;
mod blocking;
mod call;
mod cancel;
mod context;
mod deadline;
mod decide;
mod driver;
mod either;
mod explain;
mod first_try;
mod hedge;
mod inline;
mod keeper;
mod light;
#[cfg(test)]
mod models;
mod nested;
mod next;
mod on_retry;
mod patience;
mod picks;
mod plan;
mod plan_cell;
mod pooled;
mod priority;
mod retry;
mod settle;
mod stall;
mod stream;
mod task;
mod thread;

pub use call::Call;
pub use context::{attempt, remaining, settle_cost};
pub use deadline::{WithDeadline, with_deadline};
pub(crate) use decide::Repeat;
pub(crate) use driver::Attempts;
pub(crate) use inline::InlineCall;
pub use keeper::{KeepError, KeepNothing, KeepResult};
pub use light::LightCall;
pub use nested::stop_retries;
#[cfg(feature = "sqlx")]
pub(crate) use nested::{count_step, count_stop};
pub use on_retry::{NoHook, OnRetry, Reporter, Retrying};
pub(crate) use picks::pick;
pub(crate) use plan::{Binding, Bindings, Consent, Plan, PolicyState};
pub(crate) use plan_cell::PlanCell;
pub(crate) use settle::Ended;
#[cfg(feature = "axum")]
pub(crate) use settle::Outcome;
pub(crate) use stream::{Part, StreamGuard};
pub use task::{Task, spawn};
pub use thread::{BlockingTask, spawn_blocking};
