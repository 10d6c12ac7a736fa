//! A file costs memory and work in proportion to its size, and little if it is past a limit.

use allocation_counter::measure;
use resilience::{Config, Error, Registry};

type Read = fn(&str) -> Result<Config, Error>;

const MB: u64 = 1_000_000;

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

#[track_caller]
fn assert_refused_within(megabytes: u64, read: Read, text: &str, cause: &str) {
    let mut message = String::new();
    let peak = measure(|| message = read(text).unwrap_err().to_string()).bytes_max;
    assert!(message.contains(cause) && message.contains("at line"), "{message:.500}");
    assert!(peak < megabytes * MB, "{} MB for {text:.50}", peak / MB);
}

#[test]
fn toml_that_makes_too_many_tables_is_refused_before_they_are_made() {
    let dots = ".a".repeat(60);
    let keys = |count| lines(count, |index| format!("k{index}{dots} = 1"));
    for (megabytes, text) in [
        (300, keys(31_000)),
        (30, keys(2_000)),
        (30, lines(2_000, |index| format!("[k{index}{dots}]"))),
        (30, format!("[[a]]\n[a{dots}]\n").repeat(2_000)),
        (30, format!("a = [{}]", format!("{{ a{dots} = 1 }},").repeat(2_000))),
        (30, format!("a = [{}]", "[[[[[]]]]],".repeat(20_000))),
    ] {
        assert_refused_within(megabytes, Config::from_toml, &text, "tables and lists");
    }
}

#[test]
fn the_densest_toml_settings_are_within_the_limit() {
    let letters = || ('a'..='z').chain('A'..='Z');
    let names = letters().flat_map(|a| letters().flat_map(move |b| letters().map(move |c| format!("{a}{b}{c}"))));
    let entries: String = names.take(60_000).map(|name| format!("{name}.http={{}}\n")).collect();
    assert_eq!(Config::from_toml(&format!("[policies]\n{entries}")).err(), None);
}

#[test]
fn a_toml_table_counts_once_however_many_keys_name_it() {
    let keys = lines(10_000, |index| format!("Other.a.b.c.d.e.f.g.h.i.j.k.l.m.k{index} = 1"));
    assert_eq!(Config::from_toml(&format!("{keys}[Resilience]")).err(), None);
}

#[test]
fn every_format_has_the_same_limit_on_tables() {
    // With the list itself and the table around it. The padding is for TOML's limit by size.
    let list = |tables: usize| format!("[{}{{}}]{}", "{},".repeat(tables - 3), " ".repeat(2_000_000));
    let json = |tables| format!(r#"{{"$schema": {}}}"#, list(tables));
    let toml = |tables| format!(r#""$schema" = {}"#, list(tables));
    assert_eq!(Config::from_json(&json(500_000)).err(), None);
    for (read, text) in [
        (Config::from_json as Read, json(500_002)),
        (Config::from_yaml, json(500_002)),
        (Config::from_toml, toml(500_002)),
    ] {
        assert_refused_within(150, read, &text, "limit of 500000 tables and lists");
    }
}

#[test]
fn too_many_values_are_refused_in_a_file_or_a_variable() {
    let list = format!("[{}1]", "1,".repeat(2_000_000));
    let variable: Read = |value| Config::default().with_vars([("RESILIENCE__DEFAULTS__HTTP__RETRY_STATUSES", value)]);
    for (read, text) in
        [(Config::from_json as Read, &list), (variable, &list), (Config::from_toml, &format!("a = {list}"))]
    {
        assert_refused_within(200, read, text, "limit of 2000000 values");
    }
}

#[test]
fn what_nested_yaml_merges_would_copy_is_refused() {
    let table = format!("{{{}}}", lines(20_000, |index| format!("k{index}: 1,")).replace('\n', " "));
    let nested = |open: &str, inner: &str, close: &str| format!("{}{inner}{}", open.repeat(50), close.repeat(50));
    for text in [
        nested("{<<: ", &table, "}"),
        format!("<<: {}", nested("[", &table, "]")),
        format!("a: &a {table}\nb: {}", nested("{<<: ", "*a", "}")),
        format!("a: &m <<\nb: {}", nested("{*m : ", &table, "}")),
        nested("{? ", &table, " : 1}"),
    ] {
        assert_refused_within(10, Config::from_yaml, &text, "repeat more than the limit");
    }
}

#[test]
fn policies_that_disagree_on_one_state_cost_in_proportion_to_their_number() {
    let files: [fn(usize) -> String; 2] = [
        |index| format!("policies.p{index}.rate_limit = {{ name = 'r', rate = {} }}", index + 1),
        |index| {
            let heir = format!("policies.q{index} = {{ extends = 'p0', circuit.probes = 1 }}");
            format!("policies.p{index}.circuit = {{ name = 'c', probes = {} }}\n{heir}", index + 1)
        },
    ];
    for line in files {
        let [few, many] = [200, 800].map(|count| {
            let config = Config::from_toml(&lines(count, line)).unwrap();
            measure(|| assert!(Registry::new().apply(config).is_err())).bytes_total
        });
        assert!(many < 5 * few, "{few} bytes, then {many}");
    }
}
