//! State that a fleet shares. What needs a server is ignored here, and run by `.ci/with-redis`.
//!
//! Redis has its own clock, so these tests run in real time.

mod circuit;
mod connections;
mod errors;
mod faults;
mod idle;
mod keyed_circuits;
mod keyed_quotas;
mod outages;
mod patience;
mod process;
mod quota;
mod released;
mod setup;
mod untuned;

const SECOND: u64 = 1_000_000;
