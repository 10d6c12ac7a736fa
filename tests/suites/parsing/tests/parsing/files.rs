//! Whatever a file or a variable holds, it is applied and works, or is refused and changes nothing.

use std::time::Duration;

use fastrand::Rng;
use resilience::{Bulkhead, Circuit, Config, Error, Policy, RateLimit, Registry, Retry};
use serde_json::Value;
use tests::{TRANSIENT, call, hinted, ms};

use crate::{document, for_inputs, garble_text};

struct Format {
    write: fn(&Value) -> String,
    read: fn(&str) -> Result<Config, Error>,
}

const TOML: Format = Format { write: document::toml, read: Config::from_toml };
const YAML: Format = Format { write: document::yaml, read: Config::from_yaml };
const JSON: Format = Format { write: Value::to_string, read: Config::from_json };

/// Gives two configurations in turn to a program that is making calls, and says whether it took the second.
async fn is_taken(configs: [Result<Config, Error>; 2]) -> bool {
    let registry = Registry::seeded(0);
    let builder = Policy::builder("a").circuit(Circuit::new()).retry(Retry::new()).bulkhead(Bulkhead::new());
    builder.rate_limit(RateLimit::new().rate(5)).build_in(&registry).unwrap();
    let in_force = || Vec::from_iter(registry.policy_names().iter().map(|name| registry.explain(name)));

    let mut taken = false;
    for config in configs {
        let outcome = config.and_then(|config| {
            let before = in_force();
            registry.apply(config).inspect_err(|_| assert_eq!(in_force(), before))
        });
        taken = outcome.inspect_err(|error| assert!(!error.problems().is_empty())).is_ok();
        if taken {
            make_calls(&registry).await;
        }
    }
    taken
}

async fn make_calls(registry: &Registry) {
    for policy in registry.policy_names().iter().filter_map(|name| registry.policy(name)) {
        for outcome in [Ok(()), Err(TRANSIENT), Err(hinted(Duration::MAX))] {
            // A file may ask for endless retries without a wait, during which a paused clock would not move by itself.
            let give_up = async {
                for _ in 0..4 {
                    tokio::time::advance(ms(200)).await;
                }
            };
            tokio::select! { biased; _ = call(&policy, outcome) => {}, () = give_up => {} }
        }
    }
    assert!(registry.snapshot().bulkheads.iter().all(|bulkhead| bulkhead.in_flight == 0 && bulkhead.queued == 0));
}

fn check(format: Format, settings: fn(&mut Rng) -> Value) {
    let texts = |rng: &mut Rng| {
        let [first, second] = [(); 2].map(|()| (format.write)(&settings(rng)));
        if rng.bool() { [garble_text(rng, &first), first] } else { [first, second] }
    };
    for_inputs(250, texts, async |texts| is_taken(texts.each_ref().map(|text| (format.read)(text))).await);
}

#[test]
fn any_toml_is_applied_or_refused() {
    check(TOML, document::settings);
}

#[test]
fn any_yaml_is_applied_or_refused() {
    check(YAML, document::settings);
}

#[test]
fn any_json_is_applied_or_refused() {
    check(JSON, document::settings);
}

#[test]
fn any_pascal_case_section_is_applied_or_refused() {
    check(YAML, document::pascal_case);
    check(JSON, document::pascal_case);
}

#[test]
fn any_variables_are_applied_or_refused() {
    let variables = |rng: &mut Rng| {
        let mut variables = document::variables(&document::settings(rng));
        for text in variables.iter_mut().flat_map(|(name, value)| [name, value]) {
            if rng.u8(..16) == 0 {
                *text = garble_text(rng, text);
            }
        }
        variables
    };
    let read = |variables: &Vec<_>| Config::default().with_vars(variables.iter().cloned());
    for_inputs(250, |rng| [variables(rng), variables(rng)], async |both| is_taken(both.each_ref().map(read)).await);
}
