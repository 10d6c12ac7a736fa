//! Also fills the gaps in other peers. The helpers take closures, since a future passed by value is stored twice.

use std::time::Duration;

use tokio::sync::Semaphore;

use crate::contender::{Contender, leak};
use crate::dependency::{Unavailable, serve};
use crate::work::{CONCURRENCY, TIMEOUT};

pub fn bulkhead() -> Contender {
    let slots = slots();
    Contender::new("tokio", move |request| in_slot(slots, move || serve(request)))
}

pub fn timeout() -> Contender {
    Contender::new("tokio", |request| within(TIMEOUT, move || serve(request)))
}

pub fn slots() -> &'static Semaphore {
    leak(Semaphore::new(CONCURRENCY as usize))
}

pub async fn in_slot<F>(slots: &Semaphore, body: impl FnOnce() -> F) -> Result<u32, Unavailable>
where
    F: Future<Output = Result<u32, Unavailable>>,
{
    let _permit = slots.try_acquire().map_err(|_| Unavailable)?;
    body().await
}

pub async fn within<F>(limit: Duration, body: impl FnOnce() -> F) -> Result<u32, Unavailable>
where
    F: Future<Output = Result<u32, Unavailable>>,
{
    tokio::time::timeout(limit, body()).await.unwrap_or(Err(Unavailable))
}
