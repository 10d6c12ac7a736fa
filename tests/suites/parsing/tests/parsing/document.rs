//! Random settings, and their text in each format. The options come from the schema, so a new one is tried too.

use std::sync::LazyLock;

use fastrand::Rng;
use resilience::Config;
use serde_json::{Value, json};

use crate::{garble_text, pick};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(&Config::json_schema()).unwrap());

/// Few, so that entries refer to each other, and a second file changes what the first defined.
const NAMES: [&str; 3] = ["a", "b", "注.c"];
const DURATIONS: [&str; 8] = ["0s", "1ns", "20ms", "1.5s", "1m 30s", "584y", "585y", "18446744073709551615s"];

/// Mostly what the schema allows, at the ends of its ranges.
pub fn settings(rng: &mut Rng) -> Value {
    fitting(rng, &SCHEMA, "")
}

fn fitting(rng: &mut Rng, schema: &Value, key: &str) -> Value {
    let any_of = |rng: &mut Rng, word: &str| Some(pick(rng, schema[word].as_array()?));
    if rng.u8(..100) == 0 {
        return anything(rng);
    } else if let Some(pointer) = schema["$ref"].as_str() {
        return fitting(rng, SCHEMA.pointer(&pointer[1..]).unwrap(), key);
    } else if let Some(schema) = any_of(rng, "anyOf").or_else(|| any_of(rng, "allOf")) {
        return fitting(rng, &schema, key);
    } else if let Some(value) = any_of(rng, "enum").or_else(|| schema.get("const").cloned()) {
        return value;
    } else if let Some(options) = schema["properties"].as_object() {
        let chosen = (0..rng.u8(1..=4)).map(|_| {
            let (key, schema) = rng.choice(options).unwrap();
            (key.clone(), fitting(rng, schema, key))
        });
        return chosen.collect();
    } else if let Some(entry) = schema.get("additionalProperties") {
        return (0..rng.u8(1..=2)).map(|_| (pick(rng, &NAMES), fitting(rng, entry, key))).collect();
    }
    match schema["type"].as_str() {
        Some("boolean") => rng.bool().into(),
        Some("integer") => pick(rng, &[&schema["minimum"], &schema["maximum"]]).as_u64().unwrap_or(3).into(),
        Some("number") => pick(rng, &[1e-300, 0.5, 1.0, 1.0, schema["maximum"].as_f64().unwrap_or(f64::MAX)]).into(),
        Some("array") => (0..rng.u8(..3)).map(|_| fitting(rng, &schema["items"], key)).collect(),
        _ if key == "replay_limit" => pick(rng, &["1 B", "3.9GiB", "16 EiB"]).into(),
        _ if schema.get("pattern").is_some() => pick(rng, &DURATIONS).into(),
        _ => pick(rng, &NAMES).into(),
    }
}

fn anything(rng: &mut Rng) -> Value {
    match rng.u8(..5) {
        0 => (0..rng.u8(..3)).map(|_| anything(rng)).collect(),
        1 => json!({ garble_text(rng, "retry"): anything(rng) }),
        2 => garble_text(rng, "1.5s").into(),
        _ => pick(rng, json!([null, true, -1, 0.5, -1e300, i64::MIN, u64::MAX, "", {}]).as_array().unwrap()),
    }
}

/// A .NET-style settings file, with some of its values changed.
pub fn pascal_case(rng: &mut Rng) -> Value {
    let mut file = json!({
        "Logging": anything(rng),
        "Resilience": {
            "CircuitBreaker": {
                "FailureThreshold": 8, "SamplingDuration": "00:00:45", "BreakDuration": "1.02:00:00",
                "MinimumThroughput": "20", "FailureRatioThreshold": "0.3", "FailureStatusCodes": [500, "504"],
            },
            "Retry": {
                "MaxRetries": "6", "InitialDelay": "00:00:00.2500000", "MaxDelay": "10675199.02:48:05.4775807",
                "BackoffMultiplier": "3", "MaxJitterPercent": 0.4, "UseJitter": "True", "RetryableStatusCodes": [429],
            },
            "Bulkhead": { "MaxConcurrency": 12, "MaxQueueSize": "0", "QueueTimeout": "23:59:59.9999999" },
        },
    });
    for block in file["Resilience"].as_object_mut().unwrap().values_mut() {
        for value in block.as_object_mut().unwrap().values_mut() {
            match value.as_str() {
                _ if rng.u8(..8) > 0 => {}
                Some(text) => *value = garble_text(rng, text).into(),
                None => *value = anything(rng),
            }
        }
    }
    file
}

/// Each value that has no keys under it, with the keys above it.
fn leaves(value: &Value) -> Vec<(Vec<&str>, &Value)> {
    let Some(table) = value.as_object().filter(|table| !table.is_empty()) else { return vec![(Vec::new(), value)] };
    let under = |(key, value)| {
        leaves(value).into_iter().map(move |(path, leaf)| ([vec![String::as_str(key)], path].concat(), leaf))
    };
    table.iter().flat_map(under).collect()
}

pub fn toml(settings: &Value) -> String {
    let line = |(path, value): (Vec<&str>, &Value)| {
        format!("{} = {value}\n", Vec::from_iter(path.iter().map(|key| json!(key).to_string())).join("."))
    };
    leaves(settings).into_iter().map(line).collect()
}

pub fn yaml(settings: &Value) -> String {
    let Some(table) = settings.as_object().filter(|table| !table.is_empty()) else { return format!("{settings}\n") };
    let entry = |(key, value)| format!("{key}:\n  {}\n", yaml(value).trim_end().replace('\n', "\n  "));
    table.iter().map(entry).collect()
}

pub fn variables(settings: &Value) -> Vec<(String, String)> {
    let variable = |(path, value): (Vec<&str>, &Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        (format!("RESILIENCE__{}", path.join("__").to_uppercase()), text)
    };
    leaves(settings).into_iter().map(variable).collect()
}
