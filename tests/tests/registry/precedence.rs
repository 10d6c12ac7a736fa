//! Each option comes from the last source that sets it.

use resilience::{Bulkhead, Circuit, Config, Origin, Policy, RateLimit, Registry, Retry};
use tests::secs;

use crate::{apply, assert_mentions, value};

#[test]
fn every_combination_of_sources_gives_the_last_one() {
    // The group, its option, the file's entry for it, and the built-in value.
    for (group, option, entry, built_in) in [
        ("retry", "max", "policies.a.retry", 3),
        ("circuit", "min_calls", "circuits.a", 10),
        ("circuit", "min_calls", "policies.a.circuit", 10),
        ("bulkhead", "queue", "bulkheads.a", 50),
        ("rate_limit", "burst", "rate_limits.a", 77),
    ] {
        for sources in 0..16_u32 {
            let [defaults, code, file, environment] = [1, 2, 4, 8].map(|bit| sources & bit != 0);
            let registry = Registry::new();
            let (retry, circuit, bulkhead) = (Retry::new(), Circuit::new(), Bulkhead::new());
            let (builder, limit) = (Policy::builder("a"), RateLimit::new().rate(77));
            let builder = if code {
                builder
                    .retry(retry.max(102))
                    .circuit(circuit.min_calls(102))
                    .bulkhead(bulkhead.queue(102))
                    .rate_limit(limit.burst(102))
            } else {
                builder.retry(retry).circuit(circuit).bulkhead(bulkhead).rate_limit(limit)
            };
            builder.build_in(&registry).unwrap();

            let lines = [
                defaults.then(|| format!("defaults.{group}.{option} = 101\n")),
                file.then(|| format!("{entry}.{option} = 103\n")),
            ];
            let variable = format!("RESILIENCE.{entry}.{option}").replace('.', "__").to_uppercase();
            let config = Config::from_toml(&lines.into_iter().flatten().collect::<String>()).unwrap();
            registry.apply(config.with_vars(environment.then_some((variable, "104"))).unwrap()).unwrap();

            let explanation = registry.explain("a").unwrap();
            let explained = explanation.get(&format!("{group}.{option}")).unwrap();
            let expected = sources.checked_ilog2().map_or(built_in, |last| 101 + last);
            assert_eq!(explained.value, expected.to_string(), "{entry} with sources {sources:04b}");
            let by_origin = match explained.origin {
                Origin::Defaults(_) => 101,
                Origin::Code { .. } => 102,
                Origin::File(_) => 103,
                Origin::Environment(_) => 104,
                _ => built_in,
            };
            assert_eq!(by_origin, expected);
        }
    }
}

#[test]
fn the_options_of_one_group_are_decided_one_by_one() {
    let registry = Registry::new();
    apply(&registry, "defaults.retry = { max = 1, jitter = 0.5 }\npolicies.a.retry.delay = \"2s\"");
    Policy::builder("a").retry(Retry::new().max(2).delay(secs(1))).build_in(&registry).unwrap();
    let options = ["retry.multiplier", "retry.jitter", "retry.max", "retry.delay", "retry.max_delay"];
    assert_eq!(options.map(|option| value(&registry, "a", option)), ["2.0", "0.5", "2", r#""2s""#, r#""20s""#]);
    assert_mentions(registry.explain("a").unwrap(), &["retry.delay = \"2s\"  # the TOML text: policies.a\n"]);
}

#[test]
fn defaults_add_no_group() {
    let registry = Registry::new();
    Policy::builder("a").build_in(&registry).unwrap();
    apply(&registry, "[defaults]\nretry.max = 1\ncircuit.probes = 2\nchaos.error_ratio = 1");
    let explanation = registry.explain("a").unwrap();
    assert_eq!(["retry.max", "circuit.probes", "chaos.error_ratio"].map(|option| explanation.get(option)), [None; 3]);
}

#[test]
fn each_file_replaces_the_last_whole() {
    let registry = Registry::new();
    Policy::builder("a").timeout(secs(1)).build_in(&registry).unwrap();
    apply(&registry, "policies.a.timeout = false\n[policies.b]");
    assert_eq!(value(&registry, "a", "timeout"), "false");
    apply(&registry, "[policies.c]");
    assert_eq!(value(&registry, "a", "timeout"), r#""1s""#);
    assert_eq!(registry.policy_names(), ["a", "c"]);
}

#[test]
fn the_file_settles_a_conflict_in_the_code() {
    let registry = Registry::new();
    let build = |name, probes| Policy::builder(name).circuit(Circuit::named("c").probes(probes)).build_in(&registry);
    build("a", 2).unwrap();
    assert_mentions(build("b", 3).unwrap_err(), &["`circuit.probes` is 2", "but 3"]);
    apply(&registry, "circuits.c.probes = 4");
    build("b", 3).unwrap();
    assert_eq!(value(&registry, "b", "circuit.probes"), "4");

    // The conflict is the code's, so it must not lock the operator out.
    apply(&registry, "");
    assert_mentions(registry.check().unwrap_err(), &["`circuit.probes`"]);
}
