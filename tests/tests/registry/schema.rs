//! The schema that editors use.

use std::{env, fs};

use resilience::Config;

#[test]
fn the_shipped_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/resilience.schema.json");
    if env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(path, Config::json_schema()).unwrap();
    }
    let shipped = fs::read_to_string(path).unwrap();
    assert!(shipped.lines().eq(Config::json_schema().lines()), "run this test with UPDATE_SCHEMA=1");
}
