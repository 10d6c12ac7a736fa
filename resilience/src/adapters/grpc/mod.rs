//! gRPC through tonic.
//!
//! A `tonic::Status` is [`Classify`](crate::Classify) and can hold a [`Rejection`](crate::Rejection), so it serves as the
//! error of an annotated function:
//!
//! ```
//! use resilience::{grpc, resilient};
//! use tonic::Status;
//!
//! #[resilient(circuit = "orders", retry, timeout = "2s")]
//! async fn order(id: u64) -> Result<String, Status> {
//!     get_order(grpc::request(id)).await
//! }
//! # async fn get_order(request: tonic::Request<u64>) -> Result<String, Status> {
//! #     request.metadata().get("grpc-timeout").map(|_| String::new()).ok_or(Status::invalid_argument(""))
//! # }
//! # #[tokio::main] async fn main() { order(7).await.unwrap(); }
//! ```
//!
//! [`ChannelLayer`] protects every method of a client, and [`DeadlineLayer`] makes a server adopt its callers' deadlines.
//!
#![doc = include_str!("../../../docs/grpc.md")]

mod call;
mod channel;
mod exchange;
mod loan;
mod response;
mod server;
mod status;
mod timeout;
mod transport;

pub use call::ChannelFuture;
pub use channel::{ChannelLayer, PolicyChannel};
pub use response::ResponseBody;
pub use server::{DeadlineFuture, DeadlineLayer, DeadlineService};
#[cfg(feature = "axum")]
pub(crate) use status::is_timeout;
pub use timeout::request;

use crate::adapters::http::BoxError;
