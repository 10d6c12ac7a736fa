//! Overrides from variables.

use resilience::{Config, Error, Origin, Policy, Retry};

use crate::{assert_mentions, registry_with, value};

fn variables(variables: &[(&str, &str)]) -> Result<Config, Error> {
    Config::default().with_vars(variables.iter().copied())
}

#[test]
fn variables_reach_policies_and_states_that_are_built_later() {
    let registry = registry_with(variables(&[
        ("PATH", "/bin"),
        ("RESILIENCE_FILE", "not one of ours"),
        ("RESILIENCE__POLICIES__SHOP_ORDERS_FETCH__RETRY__MAX", "9"),
        ("RESILIENCE__POLICIES__SHOP_ORDERS_FETCH__HTTP__RETRY_METHODS", "[GET, PUT]"),
        ("Resilience__Policies__shop::orders.fetch__Timeout", "2s"),
        ("RESILIENCE__BULKHEADS__MAIN_DB__ADAPTIVE", "true"),
        ("RESILIENCE__RATE_LIMITS__SEARCH__RATE", "40"),
    ]));
    let name = "shop::orders.fetch";
    Policy::builder(name)
        .retry(Retry::new().max(1))
        .bulkhead("main-db")
        .rate_limit("search")
        .build_in(&registry)
        .unwrap();

    let options = ["retry.max", "http.retry_methods", "timeout", "bulkhead.adaptive", "rate_limit.rate"];
    assert_eq!(
        options.map(|option| value(&registry, name, option)),
        ["9", r#"["GET", "PUT"]"#, r#""2s""#, "true", "40"]
    );
    assert_eq!(
        registry.explain(name).unwrap().get("rate_limit.rate").unwrap().origin,
        Origin::Environment("RESILIENCE__RATE_LIMITS__SEARCH__RATE".into())
    );
    registry.check().unwrap();
}

#[test]
fn a_variable_for_a_default_beats_the_files_default_but_not_the_code() {
    let config = Config::from_toml("defaults.retry.max = 1").unwrap();
    let registry = registry_with(config.with_vars([("RESILIENCE__DEFAULTS__RETRY__MAX", "2")]));
    Policy::builder("bare").retry(Retry::new()).build_in(&registry).unwrap();
    Policy::builder("set").retry(Retry::new().max(7)).build_in(&registry).unwrap();
    assert_eq!(["bare", "set"].map(|name| value(&registry, name, "retry.max")), ["2", "7"]);
}

#[test]
fn a_variable_whose_name_matches_nothing_fails_the_check() {
    let names = ["RESILIENCE__POLICIES__ORDRES__MAX_KEYS", "RESILIENCE__CIRCUITS__ORDRES__PROBES"];
    let registry = registry_with(variables(&names.map(|name| (name, "2"))));
    Policy::builder("orders").circuit("orders").build_in(&registry).unwrap();
    assert_eq!(registry.policy_names(), ["orders"]);
    assert_mentions(registry.check().unwrap_err(), &names);
}

#[test]
fn a_bad_variable_is_named() {
    for (name, text, problem) in [
        ("RESILIENCE__DEFAULTS__TIMEOUT", "30", "with its unit"),
        ("RESILIENCE__DEFAULTS__RETRY", "", "empty"),
        ("RESILIENCE__DEFAULTS__RETRY__MAXX", "1", "did you mean `max`?"),
        ("RESILIENCE__DEFAULTS__RETRY__MAX__A__B", "1", "`retry.max` must be"),
        ("RESILIENCE__POLICY__A__TIMEOUT", "1s", "did you mean `policies`?"),
        ("RESILIENCE__POLICIES__A", "1s", "expected a table"),
        ("RESILIENCE__", "1", "unknown section"),
    ] {
        assert_mentions(variables(&[(name, text)]).unwrap_err(), &[name, problem]);
    }
}

#[test]
fn two_spellings_of_one_variable_are_an_error() {
    let names = ["RESILIENCE__CIRCUITS__A_B__PROBES", "resilience__circuits__a.b__probes"];
    assert_mentions(variables(&names.map(|name| (name, "2"))).unwrap_err(), &names);
}
