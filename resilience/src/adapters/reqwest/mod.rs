//! Policies for [reqwest](https://docs.rs/reqwest) clients. Needs the `reqwest` feature.
//!
//! ```no_run
//! use resilience::reqwest::PolicyMiddleware;
//! use resilience::{Circuit, Policy, Retry};
//! use std::time::Duration;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy =
//!     Policy::builder("api").circuit(Circuit::new()).retry(Retry::new()).timeout(Duration::from_secs(5)).build()?;
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(PolicyMiddleware::new(policy))
//!     .build();
//!
//! let response = client.get("http://localhost:8080/orders/7").send().await?;
//! # Ok(()) }
//! ```
//!
//! For annotated functions, reqwest's errors are [`Classify`](crate::Classify), and [`error_for_status`] keeps
//! `Retry-After`.

mod connections;
mod errors;
mod exchange;
mod failure;
mod hints;
mod middleware;
mod requests;
mod responses;
mod route;

pub use errors::{StatusError, error_for_status};
pub use middleware::PolicyMiddleware;
pub use requests::forward_body;
