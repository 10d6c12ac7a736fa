//! Whether the service is well, and whether it should get traffic.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use crate::base::event::{Cause, CircuitState};
use crate::base::failures::RecentFailures;
use crate::registry::{CircuitSnapshot, Registry, Snapshot};

/// How a service is doing, from best to worst. None of these calls for a restart, which mends no dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Status {
    /// Nothing is wrong.
    Healthy,
    /// Something is wrong, but the service should still get traffic.
    Degraded,
    /// A critical circuit refuses every call but its probes.
    NotReady,
}

impl Status {
    /// The status as reports spell it, such as `not_ready`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::NotReady => "not_ready",
        }
    }
}

/// What [`Registry::health`] returns.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Health {
    /// The worst of the circuits' statuses, and at best `Degraded` if another field shows a problem.
    pub status: Status,
    /// Every circuit, in order of name.
    pub circuits: Vec<CircuitHealth>,
    /// The names that were called critical and that no circuit has, in order.
    pub unknown_critical: Vec<String>,
    /// The bulkheads that are [stuck](crate::report::BulkheadSnapshot::stuck), in order of name.
    pub stuck_bulkheads: Vec<String>,
    /// Whether the last exchange with Redis succeeded. `None` if the registry has joined no fleet.
    pub redis_reachable: Option<bool>,
    /// Whether the latest configuration was refused. [`Registry::snapshot`] says why.
    pub reload_failed: bool,
}

/// One circuit's part in a [`Health`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CircuitHealth {
    /// The circuit's name.
    pub name: String,
    /// What it makes of the service.
    pub status: Status,
    /// Its state.
    pub state: CircuitState,
    /// When it came to that state. Open and half-open are one outage, however many probes fail.
    pub since: SystemTime,
    /// How long ago that was.
    pub age: Duration,
    /// Why it came to that state.
    pub cause: Cause,
    /// The failures that keep it or any key's circuit open, or else those in their windows.
    pub recent_failures: RecentFailures,
    /// The reason that was given for a force.
    pub force_reason: Option<String>,
    /// The time until the next probe, while it is open. Zero once the break has ended.
    pub retry_after: Option<Duration>,
    /// Whether readiness depends on it.
    pub critical: bool,
    /// The keys whose own circuit is forced open, in its break, or between the breaks of an outage.
    pub keys_in_break: u64,
}

impl Registry {
    /// Each circuit's state, since when and why, and what that makes of the service.
    ///
    /// ```
    /// use resilience::telemetry::Status;
    /// use resilience::{Policy, Registry};
    ///
    /// let registry = Registry::new();
    /// Policy::builder("orders.fetch").circuit("orders").build_in(&registry)?;
    /// registry.circuit("orders").unwrap().force_open();
    /// assert_eq!(registry.health().status, Status::Degraded);
    /// assert!(registry.health().is_ready());
    ///
    /// registry.set_critical(["orders"]);
    /// assert!(!registry.health().is_ready());
    /// # Ok::<(), resilience::Error>(())
    /// ```
    ///
    #[doc = include_str!("../../../docs/health.md")]
    pub fn health(&self) -> Health {
        self.health_in(&self.snapshot())
    }

    pub(crate) fn health_in(&self, snapshot: &Snapshot) -> Health {
        let (mut critical, now) = (self.context().critical().clone(), SystemTime::now());
        let unknown_critical: Vec<String> =
            critical.iter().filter(|name| snapshot.circuit(name).is_none()).cloned().collect();
        let named = critical.iter().filter_map(|name| self.circuit(name));
        let of_types: Vec<_> = named.flat_map(|circuit| circuit.type_names()).collect();
        critical.extend(of_types.iter().map(ToString::to_string));
        let circuits: Vec<CircuitHealth> =
            snapshot.circuits.iter().map(|circuit| CircuitHealth::of(circuit, &critical, now)).collect();

        let stuck = snapshot.bulkheads.iter().filter(|bulkhead| bulkhead.stuck);
        let stuck_bulkheads: Vec<String> = stuck.map(|bulkhead| bulkhead.name.clone()).collect();
        let reload_failed = snapshot.reloads.last_error.is_some();
        let troubled = reload_failed
            || !unknown_critical.is_empty()
            || !stuck_bulkheads.is_empty()
            || snapshot.redis_reachable == Some(false);
        let best = if troubled { Status::Degraded } else { Status::Healthy };
        Health {
            status: circuits.iter().map(|circuit| circuit.status).fold(best, Status::max),
            circuits,
            unknown_critical,
            stuck_bulkheads,
            redis_reachable: snapshot.redis_reachable,
            reload_failed,
        }
    }

    /// Names the circuits without which the service is of no use, in place of any named before.
    ///
    /// One of them makes the service [`NotReady`](Status::NotReady) while it is forced open or in an outage. Readiness
    /// returns once the circuit is due for a probe and gets none, so that the call that probes can arrive. The name of
    /// a default method or a generic impl covers each of its `Self` types. A name that no circuit has is reported in
    /// [`Health::unknown_critical`].
    pub fn set_critical(&self, circuits: impl IntoIterator<Item = impl Into<String>>) {
        let circuits = circuits.into_iter().map(Into::into).collect();
        *self.context().critical() = circuits;
    }
}

impl Health {
    /// Whether the service should get traffic.
    pub fn is_ready(&self) -> bool {
        self.status != Status::NotReady
    }
}

impl CircuitHealth {
    fn of(circuit: &CircuitSnapshot, critical: &BTreeSet<String>, now: SystemTime) -> Self {
        let critical = critical.contains(&circuit.name);
        let closed = matches!(circuit.state, CircuitState::Closed | CircuitState::ForcedClosed);
        let status = if critical && circuit.is_down && !circuit.only_observes {
            Status::NotReady
        } else if closed && circuit.keys_in_break == 0 {
            Status::Healthy
        } else {
            Status::Degraded
        };
        Self {
            name: circuit.name.clone(),
            status,
            state: circuit.state,
            since: now.checked_sub(circuit.age).unwrap_or(SystemTime::UNIX_EPOCH),
            age: circuit.age,
            cause: circuit.cause,
            recent_failures: circuit.recent_failures.clone(),
            force_reason: circuit.force_reason.clone(),
            retry_after: circuit.retry_after,
            critical,
            keys_in_break: circuit.keys_in_break,
        }
    }
}
