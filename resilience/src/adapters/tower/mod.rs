//! A [`Policy`](crate::Policy) around any tower service.
//!
//! ```
//! use resilience::tower::PolicyLayer;
//! use resilience::{Bulkhead, Policy, Retry};
//! use tower_layer::Layer;
//!
//! # fn protect<S>(service: S) -> Result<(), resilience::Error> {
//! let policy = Policy::builder("search").circuit("search").retry(Retry::new()).bulkhead(Bulkhead::new()).build()?;
//! let service = PolicyLayer::<String>::idempotent(policy).layer(service);
//! # Ok(()) }
//! # protect(()).unwrap();
//! ```
//!
//! The state is the policy's, so however often a layer is applied or a service cloned, a limit of 5 is 5.

mod attempt;
mod fallback;
mod layer;
mod service;

#[cfg(feature = "tonic")]
pub(crate) use attempt::Attempt;
pub use fallback::LayerFallback;
pub use layer::PolicyLayer;
pub use service::{PolicyService, ResponseFuture};
