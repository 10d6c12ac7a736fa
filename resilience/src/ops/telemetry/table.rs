//! Every metric, and how it is read from a snapshot. The exporters know nothing else.

use crate::base::event::CircuitState;
use crate::base::rejection::RejectionKind;
use crate::mechanism::counters::StopReason;
use crate::mechanism::latency::Latency;
use crate::registry::{ReplicaSnapshot, Snapshot};

/// Takes one series: the values of its labels, in the metric's order, and its own value.
pub(super) type Sink<'a, T> = &'a mut dyn FnMut(&[&str], T);

pub(super) struct Metric<T> {
    /// Without the `_total` that Prometheus puts after a counter's.
    pub name: &'static str,
    /// As OpenTelemetry spells it. What is in braces adds no suffix to a name in Prometheus.
    #[cfg_attr(not(feature = "opentelemetry"), expect(dead_code, reason = "the others have no use for it"))]
    pub unit: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
    pub read: fn(&Snapshot, Sink<'_, T>),
}

pub(super) static COUNTERS: &[Metric<u64>] = &[
    Metric {
        name: "resilience_calls",
        unit: "{call}",
        labels: &["policy", "outcome"],
        help: "Calls that have ended, as succeeded, failed, rejected or cancelled.",
        read: |all, put| {
            for policy in &all.policies {
                put(&[&policy.name, "succeeded"], policy.succeeded);
                put(&[&policy.name, "failed"], policy.failed);
                put(&[&policy.name, "rejected"], policy.rejected);
                put(&[&policy.name, "cancelled"], policy.cancelled);
            }
        },
    },
    Metric {
        name: "resilience_attempts",
        unit: "{attempt}",
        labels: &["policy"],
        help: "Attempts that ran.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.attempts)),
    },
    Metric {
        name: "resilience_failures",
        unit: "{attempt}",
        labels: &["policy", "kind"],
        help: "Attempts that failed, by their kind. Permanent errors are left out.",
        read: |all, put| {
            for policy in &all.policies {
                policy.failures.iter().for_each(|(kind, count)| put(&[&policy.name, kind], *count));
            }
        },
    },
    Metric {
        name: "resilience_timeouts",
        unit: "{attempt}",
        labels: &["policy"],
        help: "Attempts that a timeout or the deadline cut short.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.timeouts)),
    },
    Metric {
        name: "resilience_retries",
        unit: "{retry}",
        labels: &["policy"],
        help: "Retries that were decided on.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.retries)),
    },
    Metric {
        name: "resilience_retries_stopped",
        unit: "{call}",
        labels: &["policy", "reason"],
        help: "Calls that ended on a failure that could have been retried, by why it was not.",
        read: |all, put| {
            for policy in &all.policies {
                for reason in StopReason::ALL {
                    put(&[&policy.name, reason.as_str()], policy.retries_stopped_by(reason));
                }
            }
        },
    },
    Metric {
        name: "resilience_rejections",
        unit: "{call}",
        labels: &["policy", "reason"],
        help: "Calls that ended in a rejection, by its kind.",
        read: |all, put| {
            for policy in &all.policies {
                for kind in RejectionKind::ALL {
                    put(&[&policy.name, kind.as_str()], policy.rejected_as(kind));
                }
            }
        },
    },
    Metric {
        name: "resilience_priority_calls",
        unit: "{call}",
        labels: &["policy", "priority"],
        help: "Calls that have ended, by priority. Absent while all are normal.",
        read: |all, put| {
            for policy in &all.policies {
                policy.priorities.iter().for_each(|one| put(&[&policy.name, one.priority.as_str()], one.calls));
            }
        },
    },
    Metric {
        name: "resilience_priority_shed",
        unit: "{call}",
        labels: &["policy", "priority"],
        help: "Calls that a bulkhead or a rate limit refused, by priority. Absent while all are normal.",
        read: |all, put| {
            for policy in &all.policies {
                policy.priorities.iter().for_each(|one| put(&[&policy.name, one.priority.as_str()], one.shed));
            }
        },
    },
    Metric {
        name: "resilience_hedges",
        unit: "{hedge}",
        labels: &["policy"],
        help: "Hedges that started.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.hedges)),
    },
    Metric {
        name: "resilience_fallbacks",
        unit: "{call}",
        labels: &["policy"],
        help: "Calls that turned to their fallback.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.fallbacks)),
    },
    Metric {
        name: "resilience_circuit_state_changes",
        unit: "{change}",
        labels: &["name"],
        help: "Changes of a circuit's state, not counting those of its keys.",
        read: |all, put| all.circuits.iter().for_each(|circuit| put(&[&circuit.name], circuit.state_changes)),
    },
    Metric {
        name: "resilience_circuit_outages",
        unit: "{outage}",
        labels: &["name"],
        help: "Times that a circuit has opened, not counting its keys. The breaks of one outage count once.",
        read: |all, put| all.circuits.iter().for_each(|circuit| put(&[&circuit.name], circuit.outages)),
    },
    Metric {
        name: "resilience_replica_attempts",
        unit: "{attempt}",
        labels: &["name", "replica"],
        help: "Times that a replica was picked.",
        read: |all, put| each_replica(all, put, |replica| replica.attempts),
    },
    Metric {
        name: "resilience_replica_failures",
        unit: "{attempt}",
        labels: &["name", "replica"],
        help: "Attempts that failed on a replica. Permanent errors are left out.",
        read: |all, put| each_replica(all, put, |replica| replica.failures),
    },
    Metric {
        name: "resilience_replica_ejections",
        unit: "{ejection}",
        labels: &["name", "replica"],
        help: "Times that a replica was ejected.",
        read: |all, put| each_replica(all, put, |replica| replica.ejections),
    },
    Metric {
        name: "resilience_reloads",
        unit: "{reload}",
        labels: &["outcome"],
        help: "Configurations that were applied with a change, or that failed.",
        read: |all, put| {
            put(&["applied"], all.reloads.applied);
            put(&["failed"], all.reloads.failed);
        },
    },
];

pub(super) static GAUGES: &[Metric<f64>] = &[
    Metric {
        name: "resilience_retry_budget",
        unit: "{retry}",
        labels: &["policy"],
        help: "What is left of the budget for retries or hedges. Below 1, they are held back.",
        read: |all, put| {
            for policy in &all.policies {
                policy.budget.into_iter().for_each(|budget| put(&[&policy.name], budget));
            }
        },
    },
    Metric {
        name: "resilience_stalled",
        unit: "{attempt}",
        labels: &["policy"],
        help: "Attempts that are still running after `stall_after`.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.stalled as f64)),
    },
    Metric {
        name: "resilience_patient_waiters",
        unit: "{call}",
        labels: &["policy"],
        help: "Calls that are waiting with patience, where others would have been refused.",
        read: |all, put| all.policies.iter().for_each(|policy| put(&[&policy.name], policy.patient_waiters as f64)),
    },
    Metric {
        name: "resilience_circuit_state",
        unit: "{circuit}",
        labels: &["name", "state"],
        help: "1 for a circuit's current state, and 0 for each other.",
        read: |all, put| {
            for circuit in &all.circuits {
                for state in CircuitState::ALL {
                    put(&[&circuit.name, state.as_str()], (circuit.state_by_clock == state).into());
                }
            }
        },
    },
    Metric {
        name: "resilience_circuit_keys",
        unit: "{key}",
        labels: &["name", "state"],
        help: "Keys whose own circuit is in each state.",
        read: |all, put| {
            for circuit in &all.circuits {
                for state in CircuitState::ALL {
                    put(&[&circuit.name, state.as_str()], circuit.keys_by_clock[state as usize] as f64);
                }
            }
        },
    },
    Metric {
        name: "resilience_circuit_down",
        unit: "{circuit}",
        labels: &["name"],
        help: "1 while a circuit is forced open or in an outage, until it is due for a probe and gets none.",
        read: |all, put| all.circuits.iter().for_each(|circuit| put(&[&circuit.name], circuit.is_down.into())),
    },
    Metric {
        name: "resilience_circuit_keys_down",
        unit: "{key}",
        labels: &["name"],
        help: "Keys whose own circuit is down in that sense.",
        read: |all, put| all.circuits.iter().for_each(|circuit| put(&[&circuit.name], circuit.keys_in_break as f64)),
    },
    Metric {
        name: "resilience_circuit_in_sync",
        unit: "{circuit}",
        labels: &["name"],
        help: "1 if a shared circuit is in step with the fleet, and 0 if it is on its own counts.",
        read: |all, put| all.circuits.iter().for_each(|circuit| flag(&[&circuit.name], circuit.in_sync, put)),
    },
    Metric {
        name: "resilience_bulkhead_in_flight",
        unit: "{slot}",
        labels: &["name"],
        help: "Slots in use, under any key.",
        read: |all, put| all.bulkheads.iter().for_each(|bulkhead| put(&[&bulkhead.name], bulkhead.in_flight as f64)),
    },
    Metric {
        name: "resilience_bulkhead_queued",
        unit: "{attempt}",
        labels: &["name"],
        help: "Attempts that wait for a slot, under any key.",
        read: |all, put| all.bulkheads.iter().for_each(|bulkhead| put(&[&bulkhead.name], bulkhead.queued as f64)),
    },
    Metric {
        name: "resilience_bulkhead_limit",
        unit: "{slot}",
        labels: &["name"],
        help: "The current limit, which an adaptive bulkhead moves.",
        read: |all, put| all.bulkheads.iter().for_each(|bulkhead| put(&[&bulkhead.name], bulkhead.limit.into())),
    },
    Metric {
        name: "resilience_bulkhead_keys",
        unit: "{key}",
        labels: &["name"],
        help: "Keys that have a bulkhead of their own.",
        read: |all, put| all.bulkheads.iter().for_each(|bulkhead| put(&[&bulkhead.name], bulkhead.keys as f64)),
    },
    Metric {
        name: "resilience_rate_limit_tokens",
        unit: "{token}",
        labels: &["name"],
        help: "Tokens there are for calls without a key.",
        read: |all, put| all.rate_limits.iter().for_each(|limit| put(&[&limit.name], limit.tokens)),
    },
    Metric {
        name: "resilience_rate_limit_queued",
        unit: "{attempt}",
        labels: &["name"],
        help: "Attempts that wait for tokens, under any key.",
        read: |all, put| all.rate_limits.iter().for_each(|limit| put(&[&limit.name], limit.queued as f64)),
    },
    Metric {
        name: "resilience_rate_limit_keys",
        unit: "{key}",
        labels: &["name"],
        help: "Keys that have a rate limit of their own.",
        read: |all, put| all.rate_limits.iter().for_each(|limit| put(&[&limit.name], limit.keys as f64)),
    },
    Metric {
        name: "resilience_rate_limit_in_sync",
        unit: "{limit}",
        labels: &["name"],
        help: "1 if a shared rate limit gets its tokens from the fleet, and 0 if it is on its own.",
        read: |all, put| all.rate_limits.iter().for_each(|limit| flag(&[&limit.name], limit.in_sync, put)),
    },
    Metric {
        name: "resilience_replicas",
        unit: "{replica}",
        labels: &["name", "state"],
        help: "The replicas of a set that are serving, and those that are ejected.",
        read: |all, put| {
            for set in all.replica_sets.iter().take(MOST_REPLICAS) {
                put(&[&set.name, "serving"], (set.replicas.len() - set.ejected()) as f64);
                put(&[&set.name, "ejected"], set.ejected() as f64);
            }
        },
    },
    Metric {
        name: "resilience_replica_ejected",
        unit: "{replica}",
        labels: &["name", "replica"],
        help: "1 while a replica is ejected.",
        read: |all, put| each_replica(all, put, |replica| replica.is_ejected().into()),
    },
    Metric {
        name: "resilience_replica_in_flight",
        unit: "{attempt}",
        labels: &["name", "replica"],
        help: "Attempts that a replica has now.",
        read: |all, put| each_replica(all, put, |replica| replica.in_flight as f64),
    },
    Metric {
        name: "resilience_last_reload_successful",
        unit: "{reload}",
        labels: &[],
        help: "0 if the latest configuration was refused, so that an older one is in force, and otherwise 1.",
        read: |all, put| put(&[], all.reloads.last_error.is_none().into()),
    },
    Metric {
        name: "resilience_redis_reachable",
        unit: "{server}",
        labels: &[],
        help: "1 if the last exchange with Redis succeeded. Absent outside a fleet.",
        read: |all, put| flag(&[], all.redis_reachable, put),
    },
];

pub(super) const LATENCY: Metric<Latency> = Metric {
    name: "resilience_call_duration_seconds",
    unit: "s",
    labels: &["policy"],
    help: "The time from a call's first poll to its end, whatever the outcome. Absent unless latency is measured.",
    read: |all, put| {
        for policy in &all.policies {
            policy.latency.iter().for_each(|latency| put(&[&policy.name], latency.clone()));
        }
    },
};

/// The replicas that have series of their own, in one set and in all.
const MOST_REPLICAS_OF_A_SET: usize = 50;
const MOST_REPLICAS: usize = 500;

fn each_replica<T>(all: &Snapshot, put: Sink<'_, T>, read: fn(&ReplicaSnapshot) -> T) {
    let sets = all.replica_sets.iter();
    let shown =
        sets.flat_map(|set| set.replicas.iter().take(MOST_REPLICAS_OF_A_SET).map(move |replica| (set, replica)));
    shown.take(MOST_REPLICAS).for_each(|(set, replica)| put(&[&set.name, &replica.name], read(replica)));
}

/// A series of 1 or 0, or none where the question does not arise.
fn flag(labels: &[&str], value: Option<bool>, put: Sink<'_, f64>) {
    if let Some(value) = value {
        put(labels, value.into());
    }
}
