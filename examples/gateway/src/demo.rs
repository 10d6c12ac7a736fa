//! Services that misbehave, for trying the gateway out.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::any;
use tokio::net::TcpListener;

use crate::proxy::Upstream;
use crate::traffic;

pub const POLICIES: &str = include_str!("../gateway.toml");
pub const SERVICES: [&str; 4] = ["steady", "flaky", "slow", "down"];

pub async fn start_upstreams() -> anyhow::Result<Vec<Upstream>> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app = traffic::upstreams()
        .nest_service("/steady", any(async || "hello from steady\n"))
        .nest_service("/flaky", any(flaky))
        .nest_service("/slow", any(async || tokio::time::sleep(Duration::from_secs(5)).await))
        .nest_service("/down", any(async || (StatusCode::INTERNAL_SERVER_ERROR, "down has failed\n")));
    tokio::spawn(axum::serve(listener, app).into_future());
    let names = SERVICES.into_iter().chain(traffic::SERVICES.map(|(name, _)| name));
    names.map(|name| format!("{name}=http://{address}/{name}").parse()).collect()
}

async fn flaky() -> (StatusCode, &'static str) {
    static REQUESTS: AtomicU64 = AtomicU64::new(0);
    match REQUESTS.fetch_add(1, Ordering::SeqCst) % 2 {
        0 => (StatusCode::SERVICE_UNAVAILABLE, "flaky has failed\n"),
        _ => (StatusCode::OK, "hello from flaky\n"),
    }
}

pub fn print_commands(gateway: SocketAddr) {
    println!(
        "
A healthy service:
  curl http://{gateway}/steady/

One that fails every second request. A GET is retried, and a POST only with a key:
  curl 'http://{gateway}/flaky/[1-4]'
  curl -X POST 'http://{gateway}/flaky/[1-4]'
  curl -X POST -H 'Idempotency-Key: 7' http://{gateway}/flaky/

One that hangs, and is cut off after a second:
  curl -i http://{gateway}/slow/

One that is down. Its circuit opens, and the gateway then answers at once:
  curl -i 'http://{gateway}/down/[1-4]'"
    );
}
