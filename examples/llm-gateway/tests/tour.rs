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

    next("circuit primary is open");
    next("200 from secondary: to be or not [requests: primary 0, secondary 1]");
    next(r#"503 from secondary: {"error":"Provider unavailable."} [requests: primary 0, secondary 1]"#);

    next("circuit primary is half_open");
    next("circuit primary is closed");
    assert!(tour.lines().last().unwrap().contains("200 from primary"), "{tour}");
}
