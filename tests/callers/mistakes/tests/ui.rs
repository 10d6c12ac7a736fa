//! After changing a message, run with `TRYBUILD=overwrite` and read the difference as a newcomer would.

use std::fs;

#[test]
fn each_mistake_gives_the_expected_message() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

#[test]
fn each_mistake_gives_one_error_that_is_the_same_on_every_machine() {
    let paths = fs::read_dir("tests/ui").unwrap().map(|entry| entry.unwrap().path());
    let messages: Vec<_> = paths.filter(|path| path.extension().is_some_and(|end| end == "stderr")).collect();
    assert!(messages.len() >= 30);
    for path in messages {
        let text = fs::read_to_string(&path).unwrap();
        // `self` cannot be rebound, so it is guarded twice, and the borrow checker reports both.
        let expected = if path.ends_with("argument_self_consumed.stderr") { 2 } else { 1 };
        assert_eq!(text.lines().filter(|line| line.starts_with("error")).count(), expected, "{}", path.display());
        // The compiler quotes the standard library only where its source is installed.
        assert!(!text.contains("$RUST") && !text.contains("$CARGO"), "{}", path.display());
    }
}
