//! Setting, listing and withdrawing overrides.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::State;
use super::circuits::seconds;
use super::reports::typed;
use super::request::{self, JsonBody, Parameters, Problem, Reply, Tail};
use crate::ops::config::reader;
use crate::ops::config::tree::Tree;
use crate::options::{Group, Key, Options, Origin};
use crate::registry::{Layer, MAX_OVERRIDES, Override, Refusal, section};
use crate::runtime::clock;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a name, an `option` and a `value`")]
struct Order {
    policy: Option<String>,
    circuit: Option<String>,
    bulkhead: Option<String>,
    rate_limit: Option<String>,
    option: String,
    value: Tree,
    ttl: Option<String>,
    reason: Option<String>,
}

pub(super) async fn list(admin: State) -> Json<Value> {
    Json(admin.registry.overrides().iter().map(describe).collect())
}

pub(super) async fn set(admin: State, body: JsonBody) -> Reply {
    let Order { policy, circuit, bulkhead, rate_limit, option, value, ttl, reason } = body.parse()?;
    let names = [policy, circuit, bulkhead, rate_limit];
    let mut named = reader::NAMED.into_iter().zip(names).filter_map(|(kind, name)| Some((kind, name?)));
    let (Some((kind, name)), None) = (named.next(), named.next()) else {
        return Err(Problem::invalid("name exactly one `policy`, `circuit`, `bulkhead` or `rate_limit`"));
    };
    let (ttl, reason) = (request::ttl(ttl)?, request::reason(reason)?);
    let (key, options) = read(kind, &name, &option, value)?;

    let entry = Override { id: 0, kind, name: name.as_str().into(), key, options, reason, ends: clock::now() + ttl };
    let entry = admin.registry.set_override(entry).map_err(|refusal| match refusal {
        Refusal::NoSuchName if admin.registry.snapshot().policy(&name).is_some_and(|policy| policy.removed) => {
            Problem::new(StatusCode::CONFLICT, format!("the file no longer has the policy `{name}`: put it back first"))
        }
        Refusal::NoSuchName => Problem::no_such(kind, &name),
        Refusal::Unfit(error) => Problem::invalid(error),
        Refusal::TooMany => {
            Problem::new(StatusCode::CONFLICT, format!("{MAX_OVERRIDES} overrides are in force: withdraw one first"))
        }
        Refusal::NoThread(error) => {
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, format!("no thread can be started to end it: {error}"))
        }
    })?;
    Ok(Json(describe(&entry)))
}

pub(super) async fn withdraw(admin: State, Tail(id): Tail, parameters: Parameters) -> Reply {
    if parameters.started.is_some_and(|started| started != admin.started) {
        return Err(Problem::new(StatusCode::CONFLICT, "the service has restarted, which ended that override"));
    }
    let entry = id.parse().ok().and_then(|id| admin.registry.withdraw_override(id));
    let entry =
        entry.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("no override `{id:.32}` is in force")))?;
    Ok(Json(describe(&Override { ends: clock::now(), ..entry })))
}

/// Checks one option as if a file had it under this name. A state's option may come with its group, or without.
fn read(kind: Group, name: &str, option: &str, value: Tree) -> Result<(Key, Options), Problem> {
    let one_option = || Problem::invalid("an override gives one option one value, such as `retry.max` and 0");
    if value.table().is_some() {
        return Err(one_option());
    }
    let mut words: Vec<&str> = option.splitn(2, '.').collect();
    if words.len() == 2 && kind.is_state() && words[0] == kind.name() {
        words.remove(0);
    }
    let mut layer = Layer::default();
    let tree = value.under([section(kind), name].into_iter().chain(words));
    reader::read(&mut layer, &tree, &Origin::Override).map_err(Problem::invalid)?;

    let options = layer.policies.into_values().chain(layer.states.into_values()).next().unwrap_or_default();
    let (key, _) = options.iter().next().ok_or_else(one_option)?;
    Ok((key, options))
}

pub(super) fn describe(entry: &Override) -> Value {
    json!({
        "id": entry.id,
        entry.kind.name(): *entry.name,
        "option": entry.key.to_string(),
        "value": typed(entry.value()),
        "seconds_left": seconds(entry.ends.since(clock::now())),
        "reason": Some(&entry.reason).filter(|reason| !reason.is_empty()),
        "scope": "instance",
    })
}
