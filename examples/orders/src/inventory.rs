//! The dependency: an HTTP server on loopback whose health can be set.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug, Default)]
pub enum Health {
    #[default]
    Healthy,
    /// Every fifth request gets a 503.
    Flaky,
    /// No request gets an answer.
    Hung,
}

#[derive(Default)]
struct Shared {
    health: Mutex<Health>,
    requests: AtomicU64,
}

pub struct Inventory {
    pub url: String,
    shared: Arc<Shared>,
}

impl Inventory {
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let inventory = Self { url: format!("http://{}", listener.local_addr()?), shared: Arc::default() };
        let app = Router::new().route("/stock/{id}", get(stock)).with_state(inventory.shared.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(inventory)
    }

    pub fn set_health(&self, health: Health) {
        *self.shared.health.lock().unwrap() = health;
    }

    /// The requests that have arrived since the last time.
    pub fn take_requests(&self) -> u64 {
        self.shared.requests.swap(0, Ordering::SeqCst)
    }
}

async fn stock(State(shared): State<Arc<Shared>>) -> Result<&'static str, StatusCode> {
    let request = shared.requests.fetch_add(1, Ordering::SeqCst);
    let health = *shared.health.lock().unwrap();
    match health {
        Health::Flaky if request % 5 == 0 => Err(StatusCode::SERVICE_UNAVAILABLE),
        Health::Hung => std::future::pending().await,
        _ => Ok("in stock"),
    }
}
