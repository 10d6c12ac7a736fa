//! Names, files, the environment, precedence and reloads.

mod attribute;
mod bad_names;
mod environment;
mod extends;
mod formats;
mod implementors;
mod isolation;
mod mistakes;
mod names;
mod pascal_case;
mod precedence;
mod rebuild;
mod rejecting;
mod reload;
mod repeats;
mod retuning;
mod schema;
mod turning_off;
mod watch;
mod window;

use resilience::{Config, Registry};
use tests::apply;

/// Why a text that is right in itself cannot be applied.
#[track_caller]
fn refusal(registry: &Registry, toml: &str) -> String {
    registry.apply(Config::from_toml(toml).unwrap()).unwrap_err().to_string()
}

#[track_caller]
fn registry_with(config: Result<Config, resilience::Error>) -> Registry {
    let registry = Registry::new();
    registry.apply(config.unwrap()).unwrap();
    registry
}

#[track_caller]
fn value(registry: &Registry, name: &str, option: &str) -> String {
    registry.explain(name).unwrap().get(option).unwrap().value.clone()
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in: {text}"));
}
