//! Listing, forcing and resetting circuits.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::State;
use super::request::{self, JsonBody, Parameters, Problem, Reply, Tail};
use crate::base::event::CircuitState;
use crate::base::failures::RecentFailures;
use crate::options::{Group, Mode};
use crate::registry::{CircuitHandle, CircuitSnapshot, SharedKeys};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `state`")]
struct Force {
    state: Forced,
    ttl: Option<String>,
    reason: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Forced {
    Open,
    Closed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Reset {
    reason: Option<String>,
}

pub(super) async fn list(admin: State, parameters: Parameters) -> Reply {
    match parameters.name {
        Some(name) => show(admin, Tail(name)).await,
        None => Ok(Json(admin.registry.circuits().iter().map(|circuit| describe(&circuit.snapshot())).collect())),
    }
}

pub(super) async fn show(admin: State, Tail(name): Tail) -> Reply {
    let circuit = find(&admin, &name)?;
    let mut reply = describe(&circuit.snapshot());
    reply["open_keys"] = circuit.open_keys().into();
    Ok(Json(reply))
}

/// The action is the path's last segment, so that the name before it may hold slashes.
pub(super) async fn steer(admin: State, Tail(path): Tail, parameters: Parameters, body: JsonBody) -> Reply {
    match path.rsplit_once('/').or(parameters.name.as_deref().zip(Some(&path))) {
        Some((name, "force")) => force(&find(&admin, name)?, body.parse()?),
        Some((name, "reset")) => reset(&find(&admin, name)?, body.parse()?),
        _ => Err(Problem::new(StatusCode::NOT_FOUND, "a POST goes to /circuits/NAME/force or /circuits/NAME/reset")),
    }
}

fn find(admin: &State, name: &str) -> Result<CircuitHandle, Problem> {
    admin.registry.circuit(name).ok_or_else(|| Problem::no_such(Group::Circuit, name))
}

fn force(circuit: &CircuitHandle, Force { state, ttl, reason }: Force) -> Reply {
    let (ttl, reason) = (request::ttl(ttl)?, request::reason(reason)?);
    tracing::warn!(circuit = ?circuit.name(), ?state, ?ttl, ?reason, "an operator forces a circuit");
    match state {
        Forced::Open => circuit.force_open_for(ttl, &reason),
        Forced::Closed => circuit.force_closed_for(ttl, &reason),
    }
    Ok(steered(circuit))
}

fn reset(circuit: &CircuitHandle, Reset { reason }: Reset) -> Reply {
    let reason = request::reason(reason)?;
    tracing::warn!(circuit = ?circuit.name(), ?reason, "an operator resets a circuit");
    circuit.reset();
    Ok(steered(circuit))
}

/// The circuit as it is now, and how far the change reaches.
fn steered(circuit: &CircuitHandle) -> Json<Value> {
    let snapshot = circuit.snapshot();
    let mut reply = describe(&snapshot);
    reply["scope"] = if snapshot.in_sync == Some(true) { "fleet" } else { "instance" }.into();
    if snapshot.force_left.is_none() && matches!(snapshot.mode, Mode::Open | Mode::Closed) {
        reply["note"] = format!("its `mode` keeps it {}", mode(snapshot.mode)).into();
    } else if snapshot.in_sync == Some(false) {
        reply["note"] = "the circuit is shared, but out of touch with the fleet, which follows once it is back".into();
    }
    Json(reply)
}

pub(super) fn describe(circuit: &CircuitSnapshot) -> Value {
    let force = circuit.force_left.map(|left| json!({ "seconds_left": seconds(left), "reason": circuit.force_reason }));
    json!({
        "name": circuit.name,
        "state": circuit.state.as_str(),
        "cause": circuit.cause.as_str(),
        "recent_failures": failures(&circuit.recent_failures),
        "mode": mode(circuit.mode),
        "age_seconds": seconds(circuit.age),
        "retry_after_seconds": circuit.retry_after.map(seconds),
        "refusing": circuit.refusing,
        "force": force,
        "window": { "calls": circuit.calls, "failures": circuit.failures, "slow": circuit.slow },
        "keys": circuit.keys,
        "keys_open": circuit.keys_in(CircuitState::Open) + circuit.keys_in(CircuitState::HalfOpen),
        "in_sync": circuit.in_sync,
        "shared_keys": circuit.shared_keys.map(shared_keys),
    })
}

fn mode(mode: Mode) -> String {
    format!("{mode:?}").to_lowercase()
}

pub(super) fn shared_keys(keys: SharedKeys) -> Value {
    json!({ "in_sync": keys.in_sync, "alone": keys.alone })
}

pub(super) fn failures(RecentFailures { kinds, last_error, last_key }: &RecentFailures) -> Value {
    let kinds: Value = kinds.iter().map(|(kind, share)| json!({ "kind": kind, "share": share })).collect();
    json!({ "kinds": kinds, "last_error": last_error.as_deref(), "last_key": last_key.as_deref() })
}

/// To the millisecond.
pub(super) fn seconds(span: Duration) -> f64 {
    span.as_millis() as f64 / 1000.0
}
