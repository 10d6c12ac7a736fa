//! A set of replicas, as the dashboard shows it.

use serde_json::{Value, json};

use super::circuits::seconds;
use crate::registry::{ReplicaSetSnapshot, ReplicaSnapshot};

/// As many as a card has room for.
const MOST_LISTED: usize = 8;

/// The totals are those of the whole set, and the list begins with those that are ejected.
pub(super) fn describe(set: &ReplicaSetSnapshot) -> Value {
    let total = |read: fn(&ReplicaSnapshot) -> u64| set.replicas.iter().map(read).sum::<u64>();
    let those = |is_ejected: bool| set.replicas.iter().filter(move |replica| replica.is_ejected() == is_ejected);
    json!({
        "name": set.name,
        "in_order": set.in_order,
        "size": set.replicas.len(),
        "ejected": set.ejected(),
        "attempts": total(|replica| replica.attempts),
        "failures": total(|replica| replica.failures),
        "replicas": those(true).chain(those(false)).take(MOST_LISTED).map(replica).collect::<Value>(),
    })
}

fn replica(replica: &ReplicaSnapshot) -> Value {
    json!({
        "name": replica.name,
        "cause": replica.cause.map(|cause| cause.as_str()),
        "ejected_seconds": replica.ejected_for.map(seconds),
        "in_flight": replica.in_flight,
        "attempts": replica.attempts,
        "failures": replica.failures,
        "latency_seconds": replica.latency.map(seconds),
    })
}
