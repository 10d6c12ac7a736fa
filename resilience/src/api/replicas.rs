//! Several places that offer one service.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use crate::base::rejection::{Rejection, RejectionKind};
use crate::engine::pick;
use crate::mechanism::replicas::{Pick, ReplicaSet};
use crate::registry::{Registry, registry};

/// Several places that offer one service. Each attempt [picks](Self::pick) one, a retry or a hedge gets another, and one
/// that fails or lags is left out until it is well again.
///
/// ```
/// use resilience::{Replicas, resilient};
///
/// #[resilient(circuit = "inventory", retry, timeout = "1s")]
/// async fn stock(hosts: &Replicas<&'static str>, item: u64) -> std::io::Result<u32> {
///     let host = hosts.pick()?;
///     ask(*host, item).await
/// }
/// # async fn ask(host: &str, _: u64) -> std::io::Result<u32> {
/// #     if host == "10.0.0.1" { Err(std::io::ErrorKind::ConnectionRefused.into()) } else { Ok(7) }
/// # }
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let hosts = Replicas::new("inventory", [("a", "10.0.0.1"), ("b", "10.0.0.2")]);
/// assert_eq!(stock(&hosts, 1).await?, 7);
/// # Ok(()) }
/// ```
///
/// The state belongs to the value and its clones, so make it once. The names are labels for logs, snapshots and metrics,
/// which never show the values. The first 50 of a set by name, and 500 in all, have series of their own.
///
/// # Ejection
///
/// A replica is ejected when it does clearly worse than another that serves. Beside healthy ones, that takes four
/// failures close together, or four attempts that take five times as long as usual or are overtaken by their hedges. A
/// slow answer or a timeout does not eject one that has answered a later attempt in good time, unless the set is
/// [in order](Self::in_order): its load keeps its share down.
///
/// An ejected replica gets only probes, after breaks that follow its outage as a circuit's do, of at most 10 s. Five in a
/// row bring it back, and so do the others doing as badly. If it fails again within 10 s, its outage goes on. So trouble
/// that all share seldom ejects one and never for long, and the last is never ejected.
///
/// # The policy
///
/// While a call has a healthy replica left to try, a failure is that replica's and not the service's: the policy's circuit
/// and retry budget do not count it, and a `Retry-After` holds only if the call has to come back. The backoff still applies.
pub struct Replicas<T> {
    set: Arc<ReplicaSet>,
    values: PhantomData<Arc<T>>,
}

impl<T: Send + Sync + 'static> Replicas<T> {
    /// A set of these replicas, each with a name, which the global registry's snapshot shows.
    pub fn new(name: impl AsRef<str>, replicas: impl IntoIterator<Item = (impl AsRef<str>, T)>) -> Self {
        Self::new_in(registry(), name, replicas)
    }

    /// As [`new`](Self::new), for the snapshot of another registry.
    pub fn new_in(
        registry: impl Borrow<Registry>,
        name: impl AsRef<str>,
        replicas: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    ) -> Self {
        let new = Self { set: ReplicaSet::new(name.as_ref(), registry.borrow().context()), values: PhantomData };
        new.set(replicas);
        new
    }

    /// Fails over: the first replica that is not ejected gets every call, however loaded it is or slowly it answers, and
    /// retries go down the list.
    ///
    /// ```
    /// let regions = resilience::Replicas::new("model", [("primary", "eu-1"), ("standby", "eu-2")]).in_order();
    /// assert_eq!(*regions.pick()?, "eu-1");
    /// # Ok::<(), resilience::Rejection>(())
    /// ```
    #[must_use]
    pub fn in_order(self) -> Self {
        self.set.prefer_first();
        self
    }

    /// Replaces the replicas, while calls run. A name that stays keeps its state, with the new value, and attempts on one
    /// that goes are left to finish. Of a name that is given twice, only the first is used.
    ///
    /// ```
    /// let hosts = resilience::Replicas::new("inventory", [("a", "10.0.0.1")]);
    /// hosts.set([("b", "10.0.0.2")]);
    /// assert_eq!(*hosts.pick()?, "10.0.0.2");
    /// # Ok::<(), resilience::Rejection>(())
    /// ```
    pub fn set(&self, replicas: impl IntoIterator<Item = (impl AsRef<str>, T)>) {
        self.set
            .replace(replicas.into_iter().map(|(name, value)| (name.as_ref().into(), Arc::new(value) as _)).collect());
    }

    /// Chooses a replica by its load, latency and failures, and avoids those that this call, or a call around it, has
    /// tried.
    ///
    /// The outcome and the latency of the innermost attempt go to the replica that it picked last from this set. Outside
    /// a protected body, which includes a task or a thread that one has spawned, there is no outcome: the replica counts as
    /// loaded until the [`Picked`] is dropped, and nothing more is learned. So pick first, and move the `Picked` into
    /// the task.
    ///
    /// # Errors
    ///
    /// [`NoReplicas`](RejectionKind::NoReplicas) if the set is empty. It is not retried, and reaches the fallback.
    #[inline]
    pub fn pick(&self) -> Result<Picked<T>, Rejection> {
        let mut load = None;
        match pick(&self.set, &mut load).and_then(|value| value.downcast().ok()) {
            Some(value) => Ok(Picked { value, _load: load }),
            None => Err(Rejection::new(RejectionKind::NoReplicas, self.set.name())),
        }
    }

    #[cfg(feature = "reqwest")]
    pub(crate) fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.set.values().iter().filter_map(|value| value.downcast_ref()).any(test)
    }
}

impl<T> Clone for Replicas<T> {
    fn clone(&self) -> Self {
        Self { set: self.set.clone(), values: PhantomData }
    }
}

impl<T> fmt::Debug for Replicas<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replicas").field("name", self.set.name()).finish_non_exhaustive()
    }
}

/// The replica that [`Replicas::pick`] chose. It derefs to the replica's value.
pub struct Picked<T> {
    value: Arc<T>,
    /// Only where no attempt holds it.
    _load: Option<Pick>,
}

impl<T> Deref for Picked<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Picked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

impl<T: fmt::Display> fmt::Display for Picked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
