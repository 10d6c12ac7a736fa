use std::process::Command;

#[test]
fn the_gateway_retries_limits_fails_over_and_recovers() {
    let output = Command::new(env!("CARGO_BIN_EXE_llm-gateway")).args(["--open-for", "3s"]).output().unwrap();
    let tour = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{tour}{}", String::from_utf8_lossy(&output.stderr));

    let mut rest = tour.as_str();
    let mut next = |step| {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no `{step}` in its turn:\n{tour}")).1;
        rest
    };
    next("200 from primary: to be or not [requests: primary 1, secondary 0]");
    let throttled = next("200 from primary: to be or not [requests: primary 2, secondary 0] in ");
    assert!(throttled.split_once(" ms").unwrap().0.parse::<u64>().unwrap() >= 1000, "{tour}");
    next("200 from secondary: to be or not [requests: primary 1, secondary 1]");

    next("200 from primary: to be or not [requests: primary 1, secondary 0]");
    next("200 from secondary: to be or not [requests: primary 0, secondary 1]");
    next("429 retry after ");
    next("[requests: primary 0, secondary 0]");

    next("it is left alone");
    next("200 from secondary: to be or not [requests: primary 0, secondary 1]");

    next("Both are down");
    next("circuit completions is open");
    next("503 retry after ");
    next("[requests: primary 0, secondary 0]");

    next("circuit completions is half_open");
    next("circuit completions is closed");
    assert_eq!(tour.matches("is open (").count(), 1, "{tour}");
    assert!(tour.lines().last().unwrap().contains("200 from primary"), "{tour}");
}
