//! The sets of replicas in a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Registry;
use crate::base::event::{Cause, CircuitState};
use crate::mechanism::replicas::{ReplicaSet, Status};

/// A set of [`Replicas`](crate::Replicas). Sets that have the same name are shown as one, with their counts added.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplicaSetSnapshot {
    /// The set's name.
    pub name: String,
    /// Whether it prefers its first healthy replica.
    pub in_order: bool,
    /// Its replicas, in order of name.
    pub replicas: Vec<ReplicaSnapshot>,
}

/// A replica, and what it has done since it joined its set.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplicaSnapshot {
    /// The replica's name. Its value is never shown.
    pub name: String,
    /// Closed while it serves, and open or half-open while it is ejected.
    pub state: CircuitState,
    /// Why it is ejected: [`FailureRatio`](Cause::FailureRatio) or [`SlowCalls`](Cause::SlowCalls).
    pub cause: Option<Cause>,
    /// How long it has been ejected.
    pub ejected_for: Option<Duration>,
    /// The time until its next probe, while it is ejected.
    pub retry_after: Option<Duration>,
    /// The attempts that it has now.
    pub in_flight: u64,
    /// How often it has been picked.
    pub attempts: u64,
    /// The attempts that failed on it. Permanent errors are left out.
    pub failures: u64,
    /// How often it has been ejected.
    pub ejections: u64,
    /// The geometric mean of its latest successes, to a few milliseconds.
    pub latency: Option<Duration>,
}

impl ReplicaSetSnapshot {
    pub(super) fn all(registry: &Registry) -> Vec<Self> {
        let mut by_name: BTreeMap<String, Self> = BTreeMap::new();
        for set in ReplicaSet::all(registry.context()) {
            let empty = |name: &String| Self { name: name.clone(), in_order: set.is_in_order(), replicas: Vec::new() };
            let shown = by_name.entry(set.name().to_string()).or_insert_with_key(empty);
            shown.replicas.extend(set.statuses().into_iter().map(ReplicaSnapshot::of));
        }
        for Self { replicas, .. } in by_name.values_mut() {
            replicas.sort_by(|one, other| one.name.cmp(&other.name).then(other.is_ejected().cmp(&one.is_ejected())));
            replicas.dedup_by(|other, kept| kept.absorb(other));
        }
        by_name.into_values().collect()
    }

    /// The replica of this name.
    pub fn replica(&self, name: &str) -> Option<&ReplicaSnapshot> {
        self.replicas.iter().find(|replica| replica.name == name)
    }

    /// How many of its replicas are ejected.
    pub fn ejected(&self) -> usize {
        self.replicas.iter().filter(|replica| replica.is_ejected()).count()
    }
}

impl ReplicaSnapshot {
    fn of(status: Status) -> Self {
        let Status { name, state, ejected_for, retry_after, in_flight, attempts, failures, ejections, latency } =
            status;
        let (name, (cause, ejected_for)) = (name.to_string(), ejected_for.unzip());
        Self { name, state, cause, ejected_for, retry_after, in_flight, attempts, failures, ejections, latency }
    }

    /// Adds the other's counts if it has the same name, and says whether it has.
    fn absorb(&mut self, other: &Self) -> bool {
        let is_same = self.name == other.name;
        if is_same {
            self.in_flight += other.in_flight;
            self.attempts += other.attempts;
            self.failures += other.failures;
            self.ejections += other.ejections;
        }
        is_same
    }

    /// Whether it gets only probes.
    pub fn is_ejected(&self) -> bool {
        self.cause.is_some()
    }
}
