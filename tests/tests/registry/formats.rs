//! The three formats, as people save them, and their limits.

use std::fs;

use resilience::{Config, Error, Registry};

use crate::{assert_mentions, registry_with, value};

const TOML: &str = r#"
# Zahlungsverkehr für Bestellungen
[defaults.retry]
max_delay = "5s"

[circuits."注文"]
failure_ratio = 1

[policies."orders.fetch"]
circuit = "注文"
retry = { max = 5.0, budget = false }
timeout = "1.5s"
http = { retry_statuses = [503, 429.0], retry_methods = ["get", "PUT"], replay_limit = "128KiB" }
"#;

const YAML: &str = "
# Zahlungsverkehr für Bestellungen
defaults:
  retry:
    max_delay: 5s
circuits:
  注文: { failure_ratio: 1.0 }
policies:
  orders.fetch:
    circuit: 注文
    retry: { max: 5, budget: false }
    timeout: 1500ms
    http: { retry_statuses: [429, 503], retry_methods: [GET, PUT], replay_limit: 131072 }
";

const JSON: &str = r#"{
  "$schema": "resilience.schema.json",
  // Zahlungsverkehr für Bestellungen
  "defaults": { "retry": { "max_delay": "5s" } },
  "circuits": { "注文": { "failure_ratio": 1 } },
  "policies": {
    "orders.fetch": {
      "circuit": { "name": "注文" },
      "retry": { "max": 5, "budget": false, },
      "timeout": "1s 500ms",
      "http": { "retry_statuses": [429, 503], "retry_methods": ["GET", "PUT"], "replay_limit": "128 KiB" }
    }
  }
}"#;

const FILES: [(&str, &str); 3] = [("a.toml", TOML), ("a.YML", YAML), ("a.json", JSON)];

fn load(name: &str, content: impl AsRef<[u8]>) -> Result<Config, Error> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    fs::write(&path, content).unwrap();
    Config::from_path(path)
}

#[track_caller]
fn assert_is_the_sample(registry: &Registry) {
    for (option, expected) in [
        ("timeout", r#""1s 500ms""#),
        ("retry.max", "5"),
        ("retry.budget", "false"),
        ("retry.max_delay", r#""5s""#),
        ("circuit.name", r#""注文""#),
        ("circuit.failure_ratio", "1.0"),
        ("http.retry_statuses", "[429, 503]"),
        ("http.retry_methods", r#"["GET", "PUT"]"#),
        ("http.replay_limit", "131072"),
    ] {
        assert_eq!(value(registry, "orders.fetch", option), expected, "{option}");
    }
}

#[test]
fn the_three_formats_say_the_same() {
    for config in [Config::from_toml(TOML), Config::from_yaml(YAML), Config::from_json(JSON)] {
        assert_is_the_sample(&registry_with(config));
    }
}

#[test]
fn files_load_as_windows_saves_them() {
    for (name, text) in FILES {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_is_the_sample(&registry_with(load(name, &text)));
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_is_the_sample(&registry_with(load(name, utf16)));
    }
}

#[test]
fn a_text_may_begin_with_a_byte_order_mark() {
    assert_is_the_sample(&registry_with(Config::from_json(&format!("\u{feff}{JSON}"))));
}

#[test]
fn a_file_with_nothing_in_it_sets_nothing() {
    let blank = FILES.into_iter().flat_map(|(name, _)| ["", " \r\n", "\u{feff}"].map(|text| (name, text)));
    let others = [("a.toml", "# later"), ("a.yaml", "---\n# later"), ("a.json", "// later"), ("a.yaml", "policies:")];
    for (name, text) in blank.chain(others) {
        assert_eq!(registry_with(load(name, text)).policy_names(), [""; 0], "{name}: {text:?}");
    }
}

#[test]
fn a_bare_group_has_the_defaults() {
    for config in [
        Config::from_toml("policies.a.retry = true"),
        Config::from_toml("[policies.a.retry]"),
        Config::from_yaml("policies:\n  a:\n    retry:\n"),
    ] {
        assert_eq!(value(&registry_with(config), "a", "retry.max"), "3");
    }
}

#[test]
fn yaml_names_stay_names() {
    let registry = registry_with(Config::from_yaml("policies: { 404: { circuit: no }, on: {} }"));
    assert_eq!(registry.policy_names(), ["404", "on"]);
    assert!(registry.circuit("no").is_some());
}

#[test]
fn many_policies_may_share_one_yaml_anchor() {
    let heirs: String = (0..500).map(|index| format!("  p{index}: {{ <<: *base, timeout: 1s }}\n")).collect();
    let yaml = format!("policies:\n  base: &base {{ retry: {{ max: 7 }}, timeout: 9s }}\n{heirs}");
    let registry = registry_with(Config::from_yaml(&yaml));
    assert_eq!([value(&registry, "p499", "retry.max"), value(&registry, "p499", "timeout")], ["7", r#""1s""#]);
}

#[test]
fn yaml_merges_may_be_listed_and_nested() {
    let yaml = "
policies:
  a: &a { timeout: 1s }
  b: &b { <<: *a, max_keys: 5 }
  c: { <<: [*b, { <<: { deadline: 2s } }] }";
    let registry = registry_with(Config::from_yaml(yaml));
    assert_eq!(["timeout", "max_keys", "deadline"].map(|key| value(&registry, "c", key)), [r#""1s""#, "5", r#""2s""#]);
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.toml");
    assert_mentions(Config::from_path(&path).unwrap_err(), &["a.toml", "cannot be read"]);
    fs::create_dir(&path).unwrap();
    assert_mentions(Config::from_path(&path).unwrap_err(), &["a.toml", "not a regular file"]);
    assert_mentions(load("a.ini", "").unwrap_err(), &["a.ini", ".toml, .yaml"]);
    assert_mentions(load("a.toml", b"\n[policies.f\xfcr]").unwrap_err(), &["a.toml", "line 2", "UTF-8"]);
}

#[test]
fn a_file_over_16_mb_is_refused() {
    let text = " ".repeat(16_000_001);
    assert_mentions(load("a.toml", &text).unwrap_err(), &["a.toml", "16 MB"]);
    assert_mentions(Config::from_yaml(&text).unwrap_err(), &["16 MB"]);
    assert!(Config::from_json(&text[1..]).is_ok());
}

#[test]
fn runaway_nesting_is_refused() {
    let (lists, keys) = ("[".repeat(100_000), "a.".repeat(100_000));
    for config in [
        Config::from_json(&lists),
        Config::from_yaml(&lists),
        Config::from_yaml(&"- ".repeat(100_000)),
        Config::from_toml(&format!("a = {lists}")),
        Config::from_toml(&format!("{keys}a = 1")),
        Config::from_toml(&format!("[{keys}a]")),
        Config::from_toml(&format!("a = {}1{}", format!("{{ {}a = ", "a.".repeat(70)).repeat(70), "}".repeat(70))),
        Config::from_toml(&format!("a = {}1{}", format!("{{ {}a = ", "a.".repeat(78)).repeat(8), "}".repeat(8))),
    ] {
        let error = config.unwrap_err().to_string().to_lowercase();
        assert!(["recurs", "depth", "nest"].iter().any(|word| error.contains(word)), "{error}");
    }
}

#[test]
fn runaway_yaml_aliases_are_refused() {
    let level = |level: usize| format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9));
    let many = format!("a0: &a0 x\n{}", (1..12).map(level).collect::<String>());
    let large = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(100_000));
    for yaml in [many, large] {
        let error = Config::from_yaml(&yaml).unwrap_err().to_string();
        assert!(["too large or too complex", "alias"].iter().any(|words| error.contains(words)), "{error:.500}");
    }
}
