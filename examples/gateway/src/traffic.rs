//! Traffic that gives the dashboard something to show. It has services of its own, so that the printed commands do what
//! they say.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::any;
use tokio::time::sleep;

/// Each service, and the requests that it gets in an average second.
pub const SERVICES: [(&str, f64); 5] =
    [("catalog", 30.0), ("inventory", 15.0), ("payments", 12.0), ("reports", 5.0), ("search", 20.0)];

pub fn upstreams() -> Router {
    static STOCK_CHECKS: AtomicU64 = AtomicU64::new(0);
    let started = Instant::now();
    let payments_are_up = move || !(5..30).contains(&(started.elapsed().as_secs() % 45));
    Router::new()
        .nest_service("/catalog", any(|| answer(120, true)))
        .nest_service("/inventory", any(|| answer(60, !STOCK_CHECKS.fetch_add(1, Ordering::SeqCst).is_multiple_of(6))))
        .nest_service("/payments", any(move || answer(80, payments_are_up())))
        .nest_service("/reports", any(|| answer(700, true)))
        .nest_service("/search", any(|| answer(30, true)))
}

async fn answer(millis: u64, is_up: bool) -> StatusCode {
    sleep(Duration::from_millis(millis)).await;
    if is_up { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// Each service's load rises and falls by half, out of step with the others.
pub fn send_to(gateway: SocketAddr) -> anyhow::Result<()> {
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(10)).build()?;
    for (name, rate) in SERVICES {
        let (client, started) = (client.clone(), Instant::now());
        tokio::spawn(async move {
            loop {
                tokio::spawn(client.get(format!("http://{gateway}/{name}/")).send());
                let swell = 1.0 + 0.5 * (started.elapsed().as_secs_f64() / 6.0 + rate).sin();
                sleep(Duration::from_secs_f64(1.0 / (rate * swell))).await;
            }
        });
    }
    Ok(())
}
