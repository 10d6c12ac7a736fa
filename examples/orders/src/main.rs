//! An order service calls an inventory server over HTTP, while that server goes healthy, flaky, hung and healthy again.

mod inventory;
mod timeline;

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use inventory::{Health, Inventory};
use reqwest::{Client, StatusCode};
use resilience::{Classify, Rejection, resilient};
use timeline::Timeline;
use tokio::task::JoinSet;

#[derive(Debug)]
struct Order {
    in_stock: bool,
}

#[derive(Debug, thiserror::Error, Classify)]
enum OrderError {
    #[error("no such order")]
    #[classify(permanent)]
    Missing,
    #[error(transparent)]
    Http(#[from] reqwest::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

static INVENTORY_URL: OnceLock<String> = OnceLock::new();
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    Client::builder()
        .timeout(Duration::from_millis(300))
        .no_proxy()
        .build()
        .expect("a client without TLS always builds")
});

#[resilient(circuit = "orders", retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
async fn fetch_order(id: u64) -> Result<Order, OrderError> {
    let response = CLIENT.get(format!("{}/stock/{id}", INVENTORY_URL.wait())).send().await?;
    if response.status() == StatusCode::NOT_FOUND {
        return Err(OrderError::Missing);
    }
    Ok(Order { in_stock: response.error_for_status()?.text().await? == "in stock" })
}

const CALLS_PER_SECOND: u32 = 100;

/// How the server behaves, and for how many seconds.
const SCRIPT: [(Health, u32); 4] = [(Health::Healthy, 2), (Health::Flaky, 3), (Health::Hung, 6), (Health::Healthy, 5)];

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let inventory = Inventory::start().await?;
    INVENTORY_URL.get_or_init(|| inventory.url.clone());
    println!("{CALLS_PER_SECOND} orders a second are fetched from an inventory server at {}\n", inventory.url);

    let mut timeline = Timeline::start("orders::fetch_order", "orders");
    let mut pace = tokio::time::interval(Duration::from_secs(1) / CALLS_PER_SECOND);
    let (mut calls, mut id) = (JoinSet::new(), 0);
    for (health, seconds) in SCRIPT {
        inventory.set_health(health);
        for _ in 0..seconds {
            for _ in 0..CALLS_PER_SECOND {
                pace.tick().await;
                id += 1;
                calls.spawn(fetch_order(id));
            }
            timeline.print_second(health, inventory.take_requests());
        }
    }

    let results = calls.join_all().await;
    let in_stock = results.iter().flatten().filter(|order| order.in_stock).count();
    let refused = results.iter().filter(|result| matches!(result, Err(OrderError::Rejected(_)))).count();
    println!("\nOf {id} orders, {in_stock} were served, and {refused} were refused without troubling the server.");
    Ok(())
}
