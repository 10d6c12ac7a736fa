//! What a file's mistakes are called.

use resilience::{Config, Policy, Registry, Retry};
use tests::record_logs;
use tracing::Level;

use crate::{apply, assert_mentions, refusal};

#[track_caller]
fn mistake(toml: &str) -> String {
    Config::from_toml(toml).unwrap_err().to_string()
}

#[test]
fn a_bad_value_has_its_key_path_and_the_words_of_the_builder() {
    let built = Policy::builder("a").retry(Retry::new().jitter(1.5)).build_in(Registry::new()).unwrap_err();
    let words = "`retry.jitter` must be a number from 0 to 1, but is 1.5";
    assert_mentions(built, &[words]);
    assert_eq!(
        mistake("[policies.\"a.b\"]\nretry.jitter = 1.5"),
        format!("the TOML text: policies.\"a.b\".retry.jitter: {words}")
    );
}

#[test]
fn a_value_of_the_wrong_type_is_shown() {
    for (toml, parts) in [
        ("policies.a.timeout = 30", ["with its unit", "is 30"]),
        ("policies.a.timeout = { secs = 3 }", ["with its unit", "is a table"]),
        ("policies.a.retry = 3", ["takes options", "is 3"]),
        ("policies.a.retry = false", ["takes options", "is false"]),
        ("policies.a.retry.max = -1", ["whole number", "is -1"]),
        ("policies.a.retry.max = 2.5", ["whole number", "is 2.5"]),
        ("policies.a.retry.jitter = nan", ["0 to 1", "is NaN"]),
        ("policies.a.http.retry_statuses = [503, 70000]", ["100 to 599", "is [503, 70000]"]),
        ("policies.a.http.replay_limit = \"9TiB\"", ["whole number", "9895604649984"]),
        ("policies.a = 3", ["policies.a", "found 3"]),
        ("[[policies]]", ["expected a table", "found [a table]"]),
        ("policies.\"\" = {}", ["policies.\"\"", "must not be empty"]),
    ] {
        assert_mentions(mistake(toml), &parts);
    }
    assert_mentions(Config::from_yaml("policies: { a: { timeout: } }").unwrap_err(), &["is empty"]);
}

#[test]
fn an_unknown_key_suggests_the_near_one() {
    assert_mentions(mistake("[polices.a]"), &["did you mean `policies`?"]);
    assert_mentions(mistake("[policies.a.retyr]\nmax = 1"), &["policies.a.retyr", "did you mean `retry`?"]);
    assert_mentions(mistake("circuits.a.failure_rate = 0.5"), &["circuits.a", "did you mean `failure_ratio`?"]);
}

#[test]
fn a_dotted_name_without_quotes_is_told_to_get_them() {
    for (toml, quoted) in [
        ("[policies.orders.fetch]\ntimeout = \"1s\"", r#"[policies."orders.fetch"]"#),
        ("[policies.orders.fetch]", r#"[policies."orders.fetch"]"#),
        ("[policies.orders.v2.fetch.retry]\nmax = 1", r#"[policies."orders.v2.fetch"]"#),
        ("[circuits.orders.eu]\nprobes = 2", r#"[circuits."orders.eu"]"#),
    ] {
        assert_mentions(mistake(toml), &["quote it", quoted]);
    }
}

#[test]
fn a_key_given_twice_is_an_error_with_its_line() {
    for config in [
        Config::from_toml("[policies.a]\ntimeout = \"1s\"\ntimeout = \"2s\""),
        Config::from_yaml("policies:\n  a: {}\n  a: {}"),
        Config::from_json("{\"policies\": {\n\"a\": {},\n\"a\": {}}}"),
    ] {
        assert_mentions(config.unwrap_err(), &["duplicate", "line 3"]);
    }
}

#[test]
fn bad_syntax_gives_the_line_but_not_its_text() {
    for config in [
        Config::from_toml("\npassword = \"hunter2"),
        Config::from_yaml("a: 1\npassword: hunter2: x"),
        Config::from_json("{\n\"password\" \"hunter2\"}"),
    ] {
        let error = config.unwrap_err().to_string();
        assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_second_yaml_document_is_not_ignored() {
    assert_mentions(Config::from_yaml("policies: {}\n---\ncircuits: {}").unwrap_err(), &["document"]);
}

#[test]
fn mistakes_come_all_at_once_up_to_a_limit() {
    let problems = |count| {
        let toml: String = (0..count).map(|index| format!("policies.p{index}.timeout = 0\n")).collect();
        Config::from_toml(&toml).unwrap_err().problems().len()
    };
    assert_eq!([problems(7), problems(500)], [7, 51]);
}

#[test]
fn no_step_lists_more_than_50_problems() {
    let each = |count, line: fn(usize) -> String| (0..count).map(line).collect::<Vec<_>>();
    let applied = |count| {
        let toml = each(count, |index| format!("policies.p{index}.extends = 'q{index}'")).join("\n");
        Registry::new().apply(Config::from_toml(&toml).unwrap()).unwrap_err()
    };
    let read = |count| Config::from_yaml(&each(count, |index| format!("s{index}: 1")).join("\n")).unwrap_err();
    let from_variables = |count| {
        let variables = each(count, |index| format!("RESILIENCE__POLICIES__P{index}__TIMEOUT"));
        Config::default().with_vars(variables.into_iter().map(|variable| (variable, "0"))).unwrap_err()
    };
    let built = |count| {
        let builder = (0..count).fold(Policy::builder("a"), |builder, _| builder.max_keys(0));
        builder.build_in(Registry::new()).unwrap_err()
    };
    for step in [&applied as &dyn Fn(usize) -> resilience::Error, &read, &from_variables, &built] {
        for (count, heading) in
            [(50, "50 problems:"), (51, "more than 50 problems:"), (1_000, "more than 50 problems:")]
        {
            let text = step(count).to_string();
            assert_eq!((text.lines().next(), text.lines().count()), (Some(heading), 51));
        }
    }
}

#[test]
fn the_check_lists_every_problem() {
    let registry = Registry::new();
    apply(&registry, &(0..60).map(|index| format!("[circuits.c{index}]\n")).collect::<String>());
    assert_eq!(registry.check().unwrap_err().problems().len(), 60);
}

#[test]
fn a_pasted_space_or_quote_is_pointed_out() {
    for (config, cause) in [
        (Config::from_toml("[defaults]\ntimeout\u{a0}= '1s'"), "no-break"),
        (Config::from_toml("[defaults]\ntimeout = “1s”"), "curly quote"),
        (Config::from_json("{\n\"defaults\":\u{a0}{}}"), "no-break"),
        (Config::from_json("{\n“defaults”: {}}"), "curly quote"),
    ] {
        assert_mentions(config.unwrap_err(), &["line 2", cause]);
    }
}

#[test]
fn a_files_problem_is_not_excused_by_a_like_one_in_the_code() {
    let registry = Registry::new();
    Policy::builder("a").rate_limit("search").build_in(&registry).unwrap();
    apply(&registry, "rate_limits.search.rate = 5");
    assert_mentions(refusal(&registry, "policies.a.rate_limit = 'search'"), &["policies.a", "nothing defines"]);
    apply(&registry, "policies.a.max_keys = 5");
}

#[test]
fn names_belong_in_policies() {
    assert_mentions(mistake("defaults.circuit = \"a\""), &["`circuit.name` cannot have a default"]);
    assert_mentions(mistake("defaults.extends = \"a\""), &["`extends` cannot have a default"]);
    assert_mentions(mistake("circuits.a.name = \"b\""), &["circuits.a", "remove `name`"]);
}

#[test]
fn options_that_contradict_each_other_are_refused_with_their_places() {
    let registry = Registry::new();
    let capped = "defaults.retry.max_delay = \"1s\"\npolicies.a.retry.delay = \"2s\"";
    assert_mentions(refusal(&registry, capped), &["must not exceed", "defaults", "policies.a"]);
    let twice = "circuits.c.probes = 2\npolicies.a.circuit = { name = \"c\", probes = 3 }";
    assert_mentions(refusal(&registry, twice), &["`circuit.probes`", "circuits.c", "policies.a"]);
    assert_mentions(refusal(&registry, "[rate_limits.r]"), &["`rate_limit.rate` is required"]);
}

#[test]
fn an_entry_that_nothing_uses_is_logged_and_fails_the_check() {
    let registry = Registry::new();
    Policy::builder("a").circuit("orders").build_in(&registry).unwrap();
    let (logs, _guard) = record_logs(Level::WARN);
    apply(&registry, "circuits.ordres.probes = 2\n[policies.later]");
    assert_mentions(logs.take().concat(), &["circuits.ordres", "policies.later"]);

    registry.policy("later").unwrap();
    let error = registry.check().unwrap_err();
    assert_eq!(error.problems(), ["the file has the entry `circuits.ordres`, which nothing uses"]);
}

#[test]
fn a_name_that_swaps_a_tuned_bulkhead_for_an_undefined_one_is_logged() {
    let registry = Registry::new();
    Policy::builder("a").bulkhead(resilience::Bulkhead::named("db").concurrency(2)).build_in(&registry).unwrap();
    let (logs, _guard) = record_logs(Level::WARN);
    apply(&registry, "policies.a.bulkhead = 'replica'\nbulkheads.replica.concurrency = 4");
    assert_eq!(logs.take(), [""; 0]);
    apply(&registry, "policies.a.bulkhead = 'bd'");
    assert_mentions(logs.take().concat(), &["bulkhead `db`", "bulkhead `bd`, which nothing defines"]);
}
