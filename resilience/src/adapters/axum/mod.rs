//! Policies for [axum](https://docs.rs/axum) servers. Needs the `axum` feature.
//!
//! ```
//! use axum::{Router, routing::get};
//! use resilience::axum::PolicyLayer;
//! use resilience::{Bulkhead, Policy, RateLimit};
//!
//! let orders = Policy::builder("orders").bulkhead(Bulkhead::new().concurrency(50)).build()?;
//! let export = Policy::builder("orders.export").extends("orders").rate_limit(RateLimit::new().rate(2)).build()?;
//!
//! let app: Router = Router::new()
//!     .route("/orders/{id}", get(async || "an order"))
//!     .route("/orders/export", get(async || "every order"))
//!     .layer(PolicyLayer::by_route().service("orders", orders).endpoint("orders", "/orders/export", export));
//! # Ok::<(), resilience::Error>(())
//! ```
//!
//! A handler that calls other services can return a [`Rejection`](crate::Rejection) or a [`Failure`].

mod failure;
mod layer;
mod routes;

pub use failure::Failure;
pub use layer::{PolicyLayer, PolicyService};
