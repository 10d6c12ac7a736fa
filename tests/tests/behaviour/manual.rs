//! The reference of the options keeps up with the option table.

const TABLE: &str = include_str!("../../../resilience/src/options/table.rs");
const MANUAL: &str = include_str!("../../../docs/reference/options.md");

/// Each row of the table, with its group: `Retry => RetrySettings {` begins a group, and `max(u32) -> ..` is a row.
fn options() -> Vec<(String, &'static str)> {
    let (mut group, mut options) = (String::new(), Vec::new());
    for line in TABLE.lines().map(str::trim) {
        if let Some((name, _)) = line.split_once(" => ").filter(|_| line.ends_with("Settings {")) {
            group = name.to_lowercase();
        } else if let Some((name, _)) = line.split_once('(').filter(|(name, _)| !name.contains(' ') && *name != "pub")
            && line.contains(" -> ")
        {
            options.push((group.clone(), name));
        }
    }
    options
}

#[test]
fn the_manual_has_a_row_for_every_option_under_its_group() {
    let options = options();
    assert!(options.len() > 50, "the table's layout has changed: {options:?}");
    // The manual of the fleet describes `shared`.
    for (group, option) in options.into_iter().filter(|(_, option)| *option != "shared") {
        let is_about = |section: &&str| section.replace(' ', "").to_lowercase().starts_with(&format!("{group}\n"));
        let section = MANUAL.split("\n## ").find(is_about).unwrap_or_else(|| panic!("no section for {group}"));
        assert!(section.contains(&format!("\n| `{option}` |")), "no row for {group}.{option}");
    }
}
