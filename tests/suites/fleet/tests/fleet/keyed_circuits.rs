//! A circuit for each key.

use std::time::Duration;

use fleet_tests::{Instance, Server, circuit, until};
use resilience::CircuitState::{self, Closed, ForcedOpen, Open};
use resilience::RejectionKind;
use tests::{Outcome, TRANSIENT, kind, ms, secs};
use tokio::time::{Instant, sleep};

fn state(instance: &Instance, key: &str) -> Option<CircuitState> {
    instance.circuit().key_state(key)
}

async fn until_all(fleet: &[Instance], key: &str, wanted: CircuitState) -> Duration {
    until(&format!("{key} is {wanted:?}"), || fleet.iter().all(|instance| state(instance, key) == Some(wanted))).await
}

async fn calls(instance: &Instance, key: &str, count: usize, outcome: Outcome) {
    for _ in 0..count {
        let _ = instance.call(key, outcome.clone()).await;
    }
}

/// Fails too few calls on each instance for any to open by itself, and waits for the fleet to.
pub async fn open(fleet: &[Instance], key: &str) -> Duration {
    for instance in fleet {
        calls(instance, key, 10_usize.div_ceil(fleet.len()), Err(TRANSIENT)).await;
    }
    until_all(fleet, key, Open).await
}

async fn until_at_rest(fleet: &[Instance]) {
    until("the keys are at rest", || fleet.iter().all(|instance| instance.shared_keys() == Default::default())).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_keys_failures_are_pooled_and_open_only_that_key_and_a_newcomer_adopts_its_break() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 6, &circuit("open_for = \"60s\"")).await;
    for instance in &fleet {
        calls(instance, "well", 1, Ok(())).await;
    }
    let took = open(&fleet[1..], "down").await;
    assert!(took < secs(1), "{took:?}");
    assert_eq!(fleet[0].call("down", Ok(())).await, Ok(()), "it has not heard of the key");
    until_all(&fleet, "down", Open).await;
    for instance in &fleet {
        assert_eq!(kind(instance.call("down", Ok(())).await), RejectionKind::CircuitOpen);
        assert_eq!((instance.call("well", Ok(())).await, instance.state()), (Ok(()), Closed));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_instance_probes_a_key_for_each_break_and_closes_it_for_all() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 4, &circuit("open_for = \"2s\"")).await;
    open(&fleet, "host").await;
    let (start, mut probes) = (Instant::now(), 0);
    while start.elapsed() < secs(7) {
        for instance in &fleet {
            probes += u32::from(instance.call("host", Err(TRANSIENT)).await == Err(TRANSIENT));
        }
        sleep(ms(50)).await;
    }
    assert!((2..=3).contains(&probes), "{probes}");
    while fleet.iter().any(|instance| state(instance, "host") != Some(Closed)) {
        assert!(start.elapsed() < secs(15), "it never closed");
        calls(&fleet[0], "host", 1, Ok(())).await;
        sleep(ms(50)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_on_which_a_key_rests_and_wakes_still_has_one_vote() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("window = \"60s\", open_for = \"60s\"")).await;
    calls(&fleet[0], "host", 10, Err(TRANSIENT)).await;
    until_at_rest(&fleet).await;
    calls(&fleet[0], "host", 1, Err(TRANSIENT)).await;
    calls(&fleet[1], "host", 1, Ok(())).await;
    until("both are in sync", || fleet.iter().all(|instance| instance.shared_keys().in_sync == 1)).await;
    sleep(secs(1)).await;
    assert_eq!(fleet[1].call("host", Ok(())).await, Ok(()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_rested_in_a_break_wakes_to_the_recovery_that_it_missed() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("open_for = \"9s\", open_jitter = 0.0")).await;
    open(&fleet, "host").await;
    sleep(secs(9)).await;
    until_at_rest(&fleet).await;
    assert_eq!(fleet[0].call("host", Ok(())).await, Ok(()));
    sleep(secs(1)).await;
    assert_eq!([state(&fleet[0], "host"), state(&fleet[1], "host")], [Some(Closed), Some(Open)]);

    // A call that says nothing of the dependency.
    let _ = tokio::time::timeout(ms(1), fleet[1].policy.run_once(std::future::pending::<Outcome>()).key("host")).await;
    until_all(&fleet, "host", Closed).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn failures_that_take_longer_than_a_key_stays_in_use_are_pooled_too() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("min_calls = 2, stall_after = false")).await;
    let slow = |instance: &Instance| {
        let body = async {
            sleep(secs(7)).await;
            Outcome::Err(TRANSIENT)
        };
        instance.policy.run_once(body).key("host")
    };
    let _ = tokio::join!(slow(&fleet[0]), slow(&fleet[1]));
    until_all(&fleet, "host", Open).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_force_and_a_reset_cover_every_key_on_every_instance() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("open_for = \"60s\"")).await;
    open(&fleet, "down").await;
    fleet[0].circuit().force_open();
    until_all(&fleet, "down", ForcedOpen).await;
    assert_eq!(kind(fleet[1].call("new", Ok(())).await), RejectionKind::CircuitOpen);

    fleet[1].circuit().reset();
    until_all(&fleet, "down", Closed).await;
    for instance in fleet.iter().cycle().take(15) {
        assert_eq!(instance.call("down", Ok(())).await, Ok(()), "its old break has come back");
        sleep(ms(200)).await;
    }
    open(&fleet, "new").await;
}
