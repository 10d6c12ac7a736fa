use std::process::Command;

#[test]
fn the_circuit_stays_closed_while_the_server_is_flaky_opens_when_it_hangs_and_closes_when_it_is_back() {
    let output = Command::new(env!("CARGO_BIN_EXE_orders")).output().unwrap();
    let timeline = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{timeline}");

    // A second's row comes at its end, so the opening may be before or after the first that says `hung`.
    let mut rest = timeline.as_str();
    for step in [
        "healthy",
        "flaky",
        "flaky",
        "flaky",
        "closed",
        "closed -> open",
        "hung",
        "hung",
        "hung",
        "hung",
        "hung",
        "half-open -> closed",
    ] {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no `{step}` in its turn:\n{timeline}")).1;
    }
    assert_eq!(timeline.matches("->").count(), 2, "one outage:\n{timeline}");
    assert!(rest.matches("healthy").count() >= 4, "it closes within 2 s:\n{timeline}");
}
