//! A seeded simulation on tokio's paused clock: calls arrive at random, pass through a client, and meet a server.
//! Our client is the library itself. The server and the peers, but for tower's balancer, are models.

pub mod client;
pub mod drill;
pub mod harm;
mod model;
mod parallel;
pub mod plot;
pub mod priorities;
pub mod record;
pub mod replicas;
pub mod report;
pub mod rules;
mod run;
pub mod scenario;
mod server;
pub mod sweep;
pub mod world;

use std::time::Duration;

fn seconds(value: f64) -> Duration {
    Duration::from_secs_f64(value)
}
