//! Files, the environment, reloads, `extends` and keys.

use resilience::{Config, Registry};

#[test]
fn a_file_defines_a_policy() {
    let registry = Registry::new();
    registry.apply(Config::from_toml("[policies.a]\nretry = { max = 5 }").unwrap()).unwrap();
    assert_eq!(registry.explain("a").unwrap().get("retry.max").unwrap().value, "5");
}
