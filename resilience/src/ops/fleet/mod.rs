//! One quota and one circuit for a whole fleet, through Redis or Valkey.
//!
//! A circuit or a rate limit with `shared = true` is one state, or one for each key, for every registry that has joined
//! the same fleet. No call waits for Redis: a background task exchanges counts and tokens up to five times a second, and
//! while that fails each instance goes on by itself.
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
//!
#![doc = include_str!("../../../docs/fleet.md")]

mod circuit;
mod circuit_pace;
mod exchange;
mod links;
mod quota;
mod round;
mod task;

use std::fmt;
use std::future::ready;

use redis::aio::ConnectionLike;
use redis::{AsyncConnectionConfig, Client, RedisResult};
use tokio::runtime::Handle;

use crate::base::error::Error;
use crate::registry::{FleetLink, Registry};
use links::Instance;
use task::Task;

/// The Redis or Valkey through which a fleet shares its state.
pub struct Store(Box<Start>);

type Start = dyn FnOnce(FleetLink, Instance, &Handle) + Send + Sync;

impl Store {
    /// The server at a URL such as `redis://:password@host:6379/0`, used as by [`client`](Self::client).
    ///
    /// A `rediss://` URL needs the `redis-tls` feature. It trusts the system's certificates, or those in `SSL_CERT_FILE`.
    ///
    /// # Errors
    ///
    /// If it is not a Redis URL. The error does not repeat it.
    pub fn url(url: &str) -> Result<Self, Error> {
        let lacks_tls = cfg!(not(feature = "redis-tls")) && url.starts_with("rediss:");
        let fix = if lacks_tls { ". For TLS, turn on the `redis-tls` feature of `resilience`" } else { "" };
        let invalid = |error| Error::new(format!("the Redis URL cannot be used: {error}{fix}"));
        Client::open(url).map(Self::client).map_err(invalid)
    }

    /// The client's server. It is connected to in the background, and again after every failure, so it may be down at
    /// first.
    ///
    /// With the `redis-tls` feature, connecting over TLS makes `ring` the process's crypto provider if it has none.
    pub fn client(client: Client) -> Self {
        Self::connect_with(move || {
            let client = client.clone();
            async move {
                #[cfg(feature = "redis-tls")]
                if matches!(client.get_connection_info().addr(), redis::ConnectionAddr::TcpTls { .. }) {
                    // Left to choose, rustls panics if another crate has turned on a second provider.
                    #[allow(
                        deprecated,
                        reason = "it has no post-quantum algorithms, but the other provider is slow to build"
                    )]
                    let _ = rustls::crypto::ring::default_provider().install_default();
                }
                // The task has time limits of its own.
                let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
                client.get_multiplexed_async_connection_with_config(&config).await
            }
        })
    }

    /// A connection of your own, such as one to a cluster. It is never replaced, so it must reconnect and find a new
    /// primary by itself. Otherwise use [`connect_with`](Self::connect_with).
    pub fn connection(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::connect_with(move || ready(Ok(connection.clone())))
    }

    /// A function that connects, such as one that asks Sentinel for the primary or fetches a fresh password.
    ///
    /// It is called in the background, with 2 s to finish, and again whenever the connection fails or its server has
    /// become a replica. While a server turns it away, the calls come up to 5 s apart. A panic in it is logged, and
    /// counts as a failure.
    ///
    /// ```
    /// let store = resilience::fleet::Store::connect_with(|| async {
    ///     let url = std::env::var("REDIS_URL").unwrap_or_default();
    ///     redis::Client::open(url)?.get_multiplexed_async_connection().await
    /// });
    /// ```
    pub fn connect_with<C, F>(connect: impl FnMut() -> F + Send + Sync + 'static) -> Self
    where
        C: ConnectionLike + Clone + Send + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self(Box::new(|registry, instance, runtime| drop(runtime.spawn(Task::new(registry, instance).run(connect)))))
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
    /// It returns at once, and leaves a task on the current runtime that ends when the registry is dropped. If that
    /// task panics, or its runtime ends first, that is logged and [`check`](Self::check) reports it.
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
        let instance = Instance { prefix: prefix.to_owned(), expected: instances, member: exchange::new_member() };
        store.0(self.link_to_fleet(instances)?, instance, &runtime);
        Ok(())
    }
}
