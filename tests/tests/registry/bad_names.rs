//! What may be a name, wherever it is written.

use resilience::{Config, Error, Policy, Registry};

use crate::assert_mentions;

/// Every way to give the name to something, or to refer to something by it.
fn uses_of(name: &str) -> Vec<Result<(), Error>> {
    let quoted = format!("\"{}\"", name.replace('\t', "\\t").replace('\n', "\\n").replace('\u{feff}', "\\ufeff"));
    let mut files = Vec::new();
    for section in ["policies", "circuits", "bulkheads", "rate_limits"] {
        files.push(Config::from_toml(&format!("[{section}.{quoted}]")));
        files.push(Config::from_yaml(&format!("{section}:\n  ? {quoted}\n  : {{}}")));
        files.push(Config::from_json(&format!(r#"{{ "{section}": {{ {quoted}: {{}} }} }}"#)));
    }
    for option in ["extends", "circuit", "bulkhead", "rate_limit"] {
        files.push(Config::from_toml(&format!("policies.a.{option} = {quoted}")));
        files.push(Config::from_yaml(&format!("policies: {{ a: {{ {option}: {quoted} }} }}")));
        files.push(Config::from_json(&format!(r#"{{ "policies": {{ "a": {{ "{option}": {quoted} }} }} }}"#)));
        files.push(Config::default().with_vars([(format!("RESILIENCE__POLICIES__A__{option}"), &quoted)]));
    }
    let other = || Policy::builder("a");
    let builders = [
        Policy::builder(name),
        other().extends(name),
        other().circuit(name),
        other().bulkhead(name),
        other().rate_limit(name),
    ];
    let built = builders.map(|builder| builder.build_in(Registry::new()).map(drop));
    files.into_iter().map(|file| file.map(drop)).chain(built).collect()
}

#[test]
fn a_name_may_have_250_bytes_and_inner_spaces() {
    for name in ["n".repeat(250), "é".repeat(125), "GET /orders".to_owned(), "à".to_owned(), "注文🦀".to_owned()]
    {
        uses_of(&name).into_iter().for_each(|outcome| assert_eq!(outcome, Ok(()), "{name}"));
    }
}

#[test]
fn a_longer_name_is_refused_in_a_short_message() {
    for name in ["n".repeat(251), "é".repeat(126), "n".repeat(100_000)] {
        let variable = Config::default().with_vars([(format!("RESILIENCE__CIRCUITS__{name}__PROBES"), "2")]);
        for outcome in uses_of(&name).into_iter().chain([variable.map(drop)]) {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains("250 bytes") && message.len() < 1_000, "{message:.1000}");
        }
    }
}

#[test]
fn a_name_with_a_space_at_either_end_is_refused() {
    for space in [' ', '\t', '\n', '\u{a0}', '\u{2009}', '\u{3000}', '\u{200b}', '\u{feff}'] {
        for name in [format!("{space}orders"), format!("orders{space}"), space.to_string()] {
            uses_of(&name).into_iter().for_each(|outcome| assert_mentions(outcome.expect_err(&name), &["space"]));
        }
    }
}

#[test]
fn a_space_that_cannot_be_seen_is_spelt_out() {
    let error = Config::from_yaml("circuits:\n  orders\u{a0}: {}").unwrap_err();
    assert_mentions(error, &[r#"circuits."orders\u{a0}": a name must not begin or end with a space"#]);
}
