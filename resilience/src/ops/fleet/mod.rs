//! One quota and one circuit for a whole fleet, through Redis or Valkey.
//!
//! A circuit or a rate limit with `shared = true` is one state for every registry that has joined the same fleet. No
//! call waits for Redis: a background task exchanges counts and tokens five times a second, and while that fails each
//! instance goes on by itself.
//!
//! ```no_run
//! use resilience::fleet::Store;
//! use resilience::resilient;
//!
//! #[resilient(circuit(name = "search", shared = true), rate_limit(name = "search", rate = 500, shared = true))]
//! async fn search(query: &str) -> std::io::Result<String> {
//!     Ok(format!("results for {query}"))
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     resilience::registry().join_fleet(Store::url("redis://127.0.0.1:6379")?, "shop", 20)?;
//!     println!("{}", search("tea").await?);
//!     Ok(())
//! }
//! ```

mod circuit;
mod exchange;
mod quota;
mod task;

use std::fmt;
use std::future::ready;

use redis::aio::ConnectionLike;
use redis::{Client, RedisResult};
use tokio::runtime::Handle;

use crate::base::error::Error;
use crate::registry::Registry;
use task::Instance;

/// The Redis or Valkey through which a fleet shares its state.
pub struct Store(Box<Start>);

type Start = dyn FnOnce(Instance, &Handle) + Send + Sync;

impl Store {
    /// The server at a URL such as `redis://:password@host:6379/0`, used as by [`client`](Self::client).
    ///
    /// # Errors
    ///
    /// If it is not a Redis URL. The error does not repeat it.
    pub fn url(url: &str) -> Result<Self, Error> {
        let invalid = |error| Error::new(format!("the Redis URL cannot be used: {error}"));
        Client::open(url).map(Self::client).map_err(invalid)
    }

    /// The client's server. It is connected to in the background, and again after every failure, so it may be down at
    /// first.
    pub fn client(client: Client) -> Self {
        Self::new(move || {
            let client = client.clone();
            async move { client.get_multiplexed_async_connection().await }
        })
    }

    /// A connection of your own, such as one to a cluster. It must reconnect by itself.
    pub fn connection(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::new(move || ready(Ok(connection.clone())))
    }

    fn new<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: ConnectionLike + Clone + Send + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self(Box::new(|instance, runtime| drop(runtime.spawn(instance.run(connect)))))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}

impl Registry {
    /// Shares every circuit and rate limit that says `shared = true`, now or later, with the registries that join with
    /// the same `store` and `prefix`. Until it has heard from the store, each takes one part in `instances` of a quota.
    ///
    /// It returns at once, and leaves a task on the current runtime that ends when the registry is dropped.
    ///
    /// # Errors
    ///
    /// If `instances` is 0, there is no tokio runtime, or the registry has joined a fleet already.
    pub fn join_fleet(&self, store: Store, prefix: &str, instances: u32) -> Result<(), Error> {
        if instances == 0 {
            return Err(Error::new("`instances` must be at least 1, but is 0"));
        }
        let runtime =
            Handle::try_current().map_err(|_| Error::new("`join_fleet` must be called in a tokio runtime"))?;
        store.0(Instance::new(self.link_to_fleet(instances)?, prefix, instances), &runtime);
        Ok(())
    }
}
