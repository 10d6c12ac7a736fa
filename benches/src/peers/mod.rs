//! The other libraries, each in the fastest set-up that does the work.

pub mod backon;
pub mod failsafe;
pub mod governor;
pub mod reqwest_retry;
pub mod resilient;
pub mod seatbelt;
pub mod tokio;
pub mod tower;
pub mod tower_resilience;
