//! A seeded simulation on tokio's paused clock: calls arrive at random, pass through a client, and meet a server with
//! a fixed number of workers and a queue. The policies are the library's own; only the server is a model.

pub mod client;
pub mod plot;
pub mod record;
pub mod scenario;
pub mod server;
pub mod sweep;
