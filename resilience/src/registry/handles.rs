//! Handles through which a program reads and steers single states.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{CircuitSnapshot, Registry};
use crate::base::event::CircuitState;
use crate::base::key::AsKey;
use crate::mechanism::circuit::{CircuitBreaker, Force};
use crate::mechanism::keyed::Keyed;
use crate::mechanism::rate_limit::RateLimiter;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Deferred;

impl Registry {
    /// The circuit of this name, if a policy uses it or the file defines it.
    pub fn circuit(&self, name: &str) -> Option<CircuitHandle> {
        self.state().live.find(name).map(CircuitHandle)
    }

    /// Every circuit, in order of name.
    pub fn circuits(&self) -> Vec<CircuitHandle> {
        self.state().live.all().into_iter().map(CircuitHandle).collect()
    }

    /// [Resets](CircuitHandle::reset) every circuit.
    pub fn reset_all(&self) {
        self.circuits().iter().for_each(CircuitHandle::reset);
    }

    /// The rate limit of this name, if a policy uses it or the file defines it.
    pub fn rate_limit(&self, name: &str) -> Option<RateLimitHandle> {
        self.state().live.find(name).map(RateLimitHandle)
    }
}

/// A circuit in a registry. Forcing or resetting it covers all its keys, future ones included, and likewise the `Self`
/// types of a default method or a generic impl that it is named after.
///
/// ```
/// use resilience::{CircuitState, Policy};
///
/// Policy::builder("orders.fetch").circuit("orders").build()?;
/// let circuit = resilience::registry().circuit("orders").unwrap();
/// circuit.force_open();
/// assert_eq!(circuit.state(), CircuitState::ForcedOpen);
/// circuit.reset();
/// # Ok::<(), resilience::Error>(())
/// ```
#[derive(Clone)]
pub struct CircuitHandle(Arc<Keyed<CircuitBreaker>>);

impl CircuitHandle {
    /// The circuit's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// If it is a function's, the names of the circuits of the function's `Self` types.
    pub(crate) fn type_names(&self) -> Vec<Arc<str>> {
        self.0.type_names()
    }

    /// The state that calls without a key meet.
    pub fn state(&self) -> CircuitState {
        self.0.unkeyed.state()
    }

    /// Waits while the circuit refuses calls, for a consumer that should stop taking jobs. It returns once the circuit has
    /// closed or a probe is due, since only a call can show that the dependency is back.
    ///
    /// ```
    /// # async fn next_job() -> Option<u32> { None }
    /// # async fn deliver(_: u32) {}
    /// # #[tokio::main] async fn main() {
    /// # resilience::Policy::builder("mail").circuit("mail").build().unwrap();
    /// let mail = resilience::registry().circuit("mail").unwrap();
    /// loop {
    ///     mail.ready().await;
    ///     let Some(job) = next_job().await else { break };
    ///     deliver(job).await;
    /// }
    /// # }
    /// ```
    ///
    /// It reserves nothing, so the call that follows may still be refused unless it has `patience`. It looks at the
    /// circuit that calls without a key meet.
    pub async fn ready(&self) {
        self.0.unkeyed.ready().await;
    }

    /// Whether it is in step with the fleet, so that a force or a reset reaches every instance now. One that is given
    /// while it is not holds here at once, and everywhere when Redis is back. `None` unless the circuit is `shared`.
    pub fn in_sync(&self) -> Option<bool> {
        self.0.unkeyed.status(clock::now()).in_sync
    }

    /// Its state with its counts, as in [`Registry::snapshot`].
    pub fn snapshot(&self) -> CircuitSnapshot {
        CircuitSnapshot::of(&self.0)
    }

    /// The state of a key's circuit, if the key has one.
    pub fn key_state<Kind>(&self, key: impl AsKey<Kind>) -> Option<CircuitState> {
        key.with_text(|key| self.0.find(key)).map(|circuit| circuit.state())
    }

    /// The keys whose circuits have opened by themselves and not closed again, in order. A key of more than 64 bytes
    /// appears as its start and a hash.
    pub fn open_keys(&self) -> Vec<String> {
        let mut keys = Vec::new();
        self.0.for_each(|key, circuit| {
            let open = matches!(circuit.state(), CircuitState::Open | CircuitState::HalfOpen);
            keys.extend(key.filter(|_| open).map(str::to_owned));
        });
        keys.sort();
        keys
    }

    /// Refuses every call until the circuit is reset or forced closed.
    pub fn force_open(&self) {
        self.force(CircuitState::ForcedOpen, None, "");
    }

    /// Admits every call until the circuit is reset or forced open.
    pub fn force_closed(&self) {
        self.force(CircuitState::ForcedClosed, None, "");
    }

    /// Refuses every call for `ttl`, and then [resets](Self::reset) the circuit, unless a later force or reset has come
    /// first. The snapshot shows the time left, and the reason unless it is empty.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// resilience::Policy::builder("orders.fetch").circuit("orders").build()?;
    /// let circuit = resilience::registry().circuit("orders").unwrap();
    /// circuit.force_open_for(Duration::from_secs(900), "database failover");
    /// assert_eq!(circuit.snapshot().force_reason.as_deref(), Some("database failover"));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn force_open_for(&self, ttl: Duration, reason: &str) {
        self.force(CircuitState::ForcedOpen, Some(ttl), reason);
    }

    /// As [`force_open_for`](Self::force_open_for), but admits every call.
    pub fn force_closed_for(&self, ttl: Duration, reason: &str) {
        self.force(CircuitState::ForcedClosed, Some(ttl), reason);
    }

    fn force(&self, state: CircuitState, ttl: Option<Duration>, reason: &str) {
        let reason: Option<Arc<str>> = (!reason.is_empty()).then(|| reason.into());
        self.steer(|circuit, now, later| {
            circuit.steer(Some(Force { state, ends: ttl.map(|ttl| now + ttl), reason: reason.clone() }), now, later);
        });
    }

    /// Ends any force, closes the circuit and empties its window. A `mode` of `"open"` or `"closed"` still holds.
    pub fn reset(&self) {
        self.steer(|circuit, now, later| circuit.steer(None, now, later));
    }

    #[cfg(feature = "testing")]
    pub(crate) fn trip(&self) {
        self.steer(CircuitBreaker::trip);
    }

    fn steer(&self, steer: impl Fn(&CircuitBreaker, Time, &mut Deferred)) {
        let (mut later, now) = (Deferred::default(), clock::now());
        self.0.change_each(|circuit| steer(circuit, now, &mut later));
    }
}

impl fmt::Debug for CircuitHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CircuitHandle").field("name", &self.name()).field("state", &self.state()).finish()
    }
}

/// A rate limit in a registry.
#[derive(Clone)]
pub struct RateLimitHandle(Arc<Keyed<RateLimiter>>);

impl RateLimitHandle {
    /// Corrects the balance for a finished call that had a `cost` of `reserved` and used `used`. Inside the call's
    /// body, [`settle_cost`](crate::settle_cost) does the same.
    pub fn settle(&self, reserved: u32, used: u32) {
        self.0.unkeyed.settle(reserved, used);
    }

    /// As [`settle`](Self::settle), for a key that has a limit of its own.
    pub fn settle_key<Kind>(&self, key: impl AsKey<Kind>, reserved: u32, used: u32) {
        if let Some(limit) = key.with_text(|key| self.0.find_to_change(key)) {
            limit.settle(reserved, used);
        }
    }
}

impl fmt::Debug for RateLimitHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitHandle").field(&self.0.name).finish()
    }
}
