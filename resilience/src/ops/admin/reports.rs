//! The endpoints that only read.

use std::collections::BTreeSet;

use axum::Json;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::circuits::{self, seconds};
use super::events::{self, timestamp};
use super::request::{Parameters, Problem, Reply, Tail};
use super::{State, overrides, replicas};
use crate::base::rejection::RejectionKind;
use crate::ops::telemetry::{CircuitHealth, prometheus};
use crate::options::Origin;
use crate::registry::{BulkheadSnapshot, Explained, Explanation, PolicySnapshot, RateLimitSnapshot};

/// A wrong token gets the bare status too, so that a probe does not fail when the token is changed.
pub(super) async fn health(admin: State, headers: HeaderMap) -> (StatusCode, Json<Value>) {
    let health = admin.registry.health();
    let mut report = json!({ "status": health.status.as_str() });
    if admin.authorize(&headers).is_ok() {
        report["circuits"] = health.circuits.iter().map(circuit_health).collect();
        report["unknown_critical"] = json!(health.unknown_critical);
        report["stuck_bulkheads"] = json!(health.stuck_bulkheads);
        report["redis_reachable"] = health.redis_reachable.into();
        report["reload_failed"] = health.reload_failed.into();
    }
    (if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(report))
}

fn circuit_health(circuit: &CircuitHealth) -> Value {
    json!({
        "name": circuit.name,
        "status": circuit.status.as_str(),
        "state": circuit.state.as_str(),
        "since": timestamp(circuit.since),
        "cause": circuit.cause.as_str(),
        "recent_failures": circuits::failures(&circuit.recent_failures),
        "force_reason": circuit.force_reason,
        "retry_after_seconds": circuit.retry_after.map(seconds),
        "critical": circuit.critical,
        "keys_in_break": circuit.keys_in_break,
    })
}

pub(super) async fn metrics(admin: State) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::scrape(&admin.registry))
}

pub(super) async fn snapshot(admin: State) -> Json<Value> {
    let snapshot = admin.registry.snapshot();
    let health = admin.registry.health_in(&snapshot);
    let mut reply = json!({
        "status": health.status.as_str(),
        "started": admin.started,
        "critical": health.circuits.iter().filter(|circuit| circuit.critical).map(|circuit| &*circuit.name).collect::<Value>(),
        "unknown_critical": health.unknown_critical,
        "redis_reachable": snapshot.redis_reachable,
        "reload_error": snapshot.reloads.last_error,
    });
    // Not in `json!`, which would copy each list.
    reply["policies"] = snapshot.policies.iter().map(policy).collect();
    reply["circuits"] = snapshot.circuits.iter().map(circuits::describe).collect();
    reply["bulkheads"] = snapshot.bulkheads.iter().map(bulkhead).collect();
    reply["rate_limits"] = snapshot.rate_limits.iter().map(rate_limit).collect();
    reply["replica_sets"] = snapshot.replica_sets.iter().map(replicas::describe).collect();
    reply["overrides"] = admin.registry.overrides().iter().map(overrides::describe).collect();
    reply["events"] = events::recent(&admin);
    Json(reply)
}

fn policy(policy: &PolicySnapshot) -> Value {
    let rejections = RejectionKind::ALL.into_iter().map(|kind| (kind.as_str(), policy.rejected_as(kind)));
    let priorities = policy.priorities.iter();
    let priorities = priorities.map(|one| (one.priority.as_str(), json!({ "calls": one.calls, "shed": one.shed })));
    json!({
        "name": policy.name,
        "removed": policy.removed,
        "circuit": policy.circuit,
        "bulkhead": policy.bulkhead,
        "rate_limit": policy.rate_limit,
        "succeeded": policy.succeeded,
        "failed": policy.failed,
        "rejected": policy.rejected,
        "rejections": rejections.filter(|(_, count)| *count > 0).collect::<Value>(),
        "cancelled": policy.cancelled,
        "recent_failures": circuits::failures(&policy.recent_failures),
        "stalled": policy.stalled,
        "patient_waiters": policy.patient_waiters,
        "priorities": priorities.collect::<Value>(),
        "retries": policy.retries,
        "hedges": policy.hedges,
        "hedge_after": policy.hedge_after.map(seconds),
        "hedges_paused": policy.hedges_paused,
        "fallbacks": policy.fallbacks,
        "budget": policy.budget,
    })
}

fn bulkhead(BulkheadSnapshot { name, limit, in_flight, queued, keys, stuck }: &BulkheadSnapshot) -> Value {
    json!({ "name": name, "limit": limit, "in_flight": in_flight, "queued": queued, "keys": keys, "stuck": stuck })
}

fn rate_limit(limit: &RateLimitSnapshot) -> Value {
    json!({
        "name": limit.name,
        "tokens": limit.tokens,
        "queued": limit.queued,
        "keys": limit.keys,
        "keys_exhausted": limit.keys_exhausted,
        "in_sync": limit.in_sync,
        "shared_keys": limit.shared_keys.map(circuits::shared_keys),
    })
}

pub(super) async fn settings(admin: State, Tail(name): Tail) -> Reply {
    let unknown = || Problem::new(StatusCode::NOT_FOUND, format!("there is no policy or state `{name:.250}`"));
    admin.registry.explain(&name).map(explanation).map(Json).ok_or_else(unknown)
}

pub(super) async fn all_settings(admin: State, parameters: Parameters) -> Reply {
    if let Some(name) = parameters.name {
        return settings(admin, Tail(name)).await;
    }
    let snapshot = admin.registry.snapshot();
    let names: BTreeSet<&str> = (snapshot.policies.iter().map(|policy| &*policy.name))
        .chain(snapshot.circuits.iter().map(|circuit| &*circuit.name))
        .chain(snapshot.bulkheads.iter().map(|bulkhead| &*bulkhead.name))
        .chain(snapshot.rate_limits.iter().map(|limit| &*limit.name))
        .collect();
    Ok(Json(names.into_iter().filter_map(|name| Some((name, explanation(admin.registry.explain(name)?)))).collect()))
}

fn explanation(explanation: Explanation) -> Value {
    let describe = |Explained { option, value, origin }| {
        let layer = match origin {
            Origin::BuiltIn => "built_in",
            Origin::Defaults(_) => "defaults",
            Origin::Code { .. } => "code",
            Origin::File(_) => "file",
            Origin::Environment(_) => "environment",
            Origin::Override => "override",
        };
        (option, json!({ "value": typed(value), "layer": layer, "origin": origin.to_string() }))
    };
    explanation.options.into_iter().map(describe).collect()
}

/// A value as a file spells it, which is JSON too, unless it is a name with a control character in it.
pub(super) fn typed(spelt: String) -> Value {
    serde_json::from_str(&spelt).unwrap_or(Value::String(spelt))
}
