//! Policies at run time: build one, and run calls and streams under it.

mod blocking;
mod builder;
pub(super) mod hooks;
mod run;
pub(super) mod stored;
mod stream;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use blocking::Blocking;
pub use builder::PolicyBuilder;
pub use hooks::{ByClassify, ByFrom, NoFallback, Once, WithFallback};
#[cfg(feature = "tower")]
pub(crate) use hooks::{Classifier, Fallback, Rejecter};
pub use run::Run;
pub use stream::{RunStream, WithFallbackStream};

use crate::engine::{Attempts, PlanCell, Repeat};
use crate::registry::Registry;

/// The options for a kind of call, under a name. The handle is cheap to clone, and follows every change to the policy.
///
/// ```
/// use resilience::{Backoff, Bulkhead, Policy, Retry};
/// use std::time::Duration;
///
/// # async fn load(id: u64) -> std::io::Result<u64> { Ok(id) }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let policy = Policy::builder("orders.fetch")
///     .circuit("orders")
///     .retry(Retry::new().max(3).backoff(Backoff::Exp))
///     .bulkhead(Bulkhead::new().concurrency(100))
///     .timeout(Duration::from_secs(2))
///     .build()?;
///
/// let order = policy.run(|| load(7)).await?;
/// # assert_eq!(order, 7); Ok(()) }
/// ```
#[derive(Clone)]
pub struct Policy {
    name: Arc<str>,
    pub(crate) plans: Arc<PlanCell>,
}

impl Policy {
    /// Starts the definition of the policy `name`.
    #[track_caller]
    pub fn builder(name: impl Into<String>) -> PolicyBuilder {
        PolicyBuilder::new(name.into())
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the futures that `operation` makes, one for each attempt, and only once that attempt is admitted.
    ///
    /// Under a builder's policy, `operation` is repeated only if the code has `retry` or `hedge`. Under one that only a
    /// file defines, the file decides, so give a write to [`run_once`](Self::run_once).
    ///
    /// The error type needs [`Classify`](crate::Classify) or [`Run::classify`], and `From<Rejection>` or
    /// [`Run::on_reject`].
    #[inline(always)]
    pub fn run<F, Fut, T, E>(&self, operation: F) -> Run<F>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
    {
        Run::new(Attempts::new(self.plans.call_of_body(), None), operation)
    }

    /// Runs one future, which is never retried or hedged.
    #[inline(always)]
    pub fn run_once<Fut, T, E>(&self, future: Fut) -> Run<Once<Fut>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        Run::new(Attempts::new(self.plans.light_call(Repeat::Never), Some(future)), Once(PhantomData))
    }

    /// As [`run`](Self::run), for code that blocks. It needs no runtime, and shares its circuit and limits with async calls.
    ///
    /// ```
    /// use resilience::{Bulkhead, Policy, Retry};
    ///
    /// # fn quote(id: u64) -> std::io::Result<u64> { Ok(id) }
    /// let policy = Policy::builder("vendor").retry(Retry::new()).bulkhead(Bulkhead::new().concurrency(4)).build()?;
    /// assert_eq!(policy.blocking(|| quote(7)).key("acme").call()?, 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// Waits park the thread, so do not call it from async code. Nothing can cut `operation` short or run beside it: a
    /// `timeout` only shows in [`remaining`](crate::remaining), a `deadline` bounds the waits, a hedge starts only after a
    /// failure, and the circuit does not notice a hang. For those, use [`spawn_blocking`](crate::spawn_blocking).
    #[inline(always)]
    pub fn blocking<F: FnMut() -> Result<T, E>, T, E>(&self, operation: F) -> Blocking<F> {
        Blocking::new(self.plans.call_of_body(), operation)
    }

    /// Runs a stream that `open` opens. Attempts are retried until the first item and never after. The slot and the
    /// verdict are held until the stream ends, fails or is dropped.
    ///
    /// ```
    /// use futures_util::{TryStreamExt, stream};
    /// use resilience::{Policy, Retry, Streaming};
    /// use std::{io, time::Duration};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = Policy::builder("chat")
    ///     .retry(Retry::new())
    ///     .stream(Streaming::new().first_item(Duration::from_secs(10)).idle(Duration::from_secs(2)))
    ///     .build()?;
    ///
    /// let tokens = policy.stream(|| async { io::Result::Ok(stream::iter([Ok("Hello"), Ok(", world")])) });
    /// assert_eq!(tokens.try_collect::<String>().await?, "Hello, world");
    /// # Ok(()) }
    /// ```
    pub fn stream<F, Fut, S, T, E>(&self, open: F) -> RunStream<F>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<S, E>>,
        S: futures_core::Stream<Item = Result<T, E>>,
    {
        RunStream::new(self.plans.call_of_body().into_full(), open)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.name).finish()
    }
}

impl Registry {
    /// The policy of this name, whether an attribute, a builder or a file defines it.
    pub fn policy(&self, name: &str) -> Option<Policy> {
        self.plans(name).map(|plans| Policy { name: name.into(), plans })
    }
}
