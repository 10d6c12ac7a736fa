//! Code turns off what it inherits, as a file can.

use resilience::{Chaos, Circuit, Hedge, Http, Policy, PolicyBuilder, Registry, Retry, Streaming, resilient, testing};
use tests::{Outcome, secs};

use crate::{apply, assert_mentions, value};

const ALL_ON: &str = r#"
timeout = "1s"
deadline = "1m"
retry = {}
circuit = { failure_count = 5, consecutive_failures = 5, window_calls = 50, slow_after = "1s", max_open_for = "1h", ramp_up = "1s" }
stream = { first_item = "1s", idle = "1s" }
http = { idempotency_header = "Key", deadline_header = "Left" }
chaos = { error_ratio = 0.5, latency = "1s", seed = 1 }
"#;

type TurnOff = fn(PolicyBuilder) -> PolicyBuilder;

const SETTERS: [(&str, TurnOff); 17] = [
    ("timeout", PolicyBuilder::no_timeout),
    ("deadline", PolicyBuilder::no_deadline),
    ("circuit.outage_after", |policy| policy.circuit(const { Circuit::new().no_outage_after() })),
    ("circuit.failure_count", |policy| policy.circuit(const { Circuit::new().no_failure_count() })),
    ("circuit.consecutive_failures", |policy| policy.circuit(const { Circuit::new().no_consecutive_failures() })),
    ("circuit.window_calls", |policy| policy.circuit(const { Circuit::new().no_window_calls() })),
    ("circuit.slow_after", |policy| policy.circuit(const { Circuit::new().no_slow_after() })),
    ("circuit.max_open_for", |policy| policy.circuit(const { Circuit::new().no_max_open_for() })),
    ("circuit.ramp_up", |policy| policy.circuit(const { Circuit::new().no_ramp_up() })),
    ("retry.budget", |policy| policy.retry(const { Retry::new().no_budget() })),
    ("stream.first_item", |policy| policy.stream(const { Streaming::new().no_first_item() })),
    ("stream.idle", |policy| policy.stream(const { Streaming::new().no_idle() })),
    ("http.idempotency_header", |policy| policy.http(const { Http::new().no_idempotency_header() })),
    ("http.deadline_header", |policy| policy.http(const { Http::new().no_deadline_header() })),
    ("chaos.error_ratio", |policy| policy.chaos(const { Chaos::new().no_error_ratio() })),
    ("chaos.latency", |policy| policy.chaos(const { Chaos::new().no_latency() })),
    ("chaos.seed", |policy| policy.chaos(const { Chaos::new().no_seed() })),
];

fn turned_off(registry: &Registry, policy: &str) -> Vec<&'static str> {
    SETTERS.into_iter().map(|(option, _)| option).filter(|option| value(registry, policy, option) == "false").collect()
}

#[test]
fn each_setter_turns_off_its_own_option_of_a_parent() {
    let registry = Registry::new();
    apply(&registry, &format!("[policies.parent]{ALL_ON}"));
    // A builder takes this one only from code.
    Policy::builder("parent").http(Http::new().idempotency_header("Key")).build_in(&registry).unwrap();
    for (option, turn_off) in SETTERS {
        turn_off(Policy::builder("child").extends("parent")).build_in(&registry).unwrap();
        assert_eq!(turned_off(&registry, "child"), [option]);
        assert_eq!(turned_off(&registry, "parent"), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_runs_past_a_default_timeout_that_its_policy_turned_off() {
    let registry = Registry::new();
    apply(&registry, "defaults = { timeout = '1s', deadline = '2s' }");
    let policy = Policy::builder("export").no_timeout().no_deadline().build_in(&registry).unwrap();
    let slow = async || -> Outcome {
        tokio::time::sleep(secs(60)).await;
        Ok(())
    };
    assert_eq!(policy.run(slow).await, Ok(()));
}

#[tokio::test]
async fn a_constant_group_sets_a_budget_and_an_outage() {
    const CIRCUIT: Circuit = Circuit::new().const_outage_after(secs(7));
    const RETRY: Retry = Retry::new().const_budget(0.5);
    #[resilient(policy = "constants", circuit = CIRCUIT, retry = RETRY)]
    async fn fetch() -> Outcome {
        Ok(())
    }
    let isolation = testing::isolate();
    let registry = isolation.registry();
    assert_eq!(fetch().await, Ok(()));
    assert_eq!(value(registry, "constants", "circuit.outage_after"), r#""7s""#);
    assert_eq!(value(registry, "constants", "retry.budget"), "0.5");

    const HEDGE: Hedge = Hedge::new().after(secs(1));
    for (hedge, budget) in [(const { HEDGE.const_budget(0.5) }, "0.5"), (const { HEDGE.no_budget() }, "false")] {
        Policy::builder("hedged").hedge(hedge).build().unwrap();
        assert_eq!(value(registry, "hedged", "hedge.budget"), budget);
    }
    let error = Policy::builder("a").retry(Retry::new().const_budget(1.5)).build().unwrap_err();
    assert_mentions(error, &["`retry.budget`", "is 1.5"]);
}
