//! What works beside the calls and never holds one up: files, telemetry, the admin API and a fleet's shared state.

#[cfg(feature = "admin")]
pub mod admin;
#[cfg(feature = "config")]
pub(crate) mod config;
#[cfg(feature = "redis")]
pub mod fleet;
pub mod telemetry;
