//! What only `#[resilient]` and `#[derive(Classify)]` add: shapes, drop order and copies of arguments.

mod classification;
mod drop_order;
mod hooks;
mod not_send;
mod replay;
mod shapes;

use tests::{Fault, TRANSIENT};

/// Fails a call's first two attempts. It yields first, so that whatever the caller holds lives across an await.
async fn fail_twice() -> Result<(), Fault> {
    tokio::task::yield_now().await;
    if resilience::attempt() < Some(3) { Err(TRANSIENT) } else { Ok(()) }
}

/// Runs a future in a task of its own, which proves it `Send`.
async fn spawned<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    tokio::spawn(future).await.unwrap()
}
