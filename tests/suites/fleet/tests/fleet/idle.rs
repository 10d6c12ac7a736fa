//! What names and keys cost while they have no calls.

use std::time::Duration;

use fleet_tests::{Instance, Server, circuit, quota, until};
use resilience::CircuitState::ForcedOpen;
use tests::{TRANSIENT, ms, secs};
use tokio::time::sleep;

use crate::circuit::until_all;
use crate::process::Process;
use crate::released;

/// `length` is just long enough for a whole number of its reports.
async fn costs_a_tenth(file: &str, length: Duration) {
    let (server, old_server) = (Server::start(), Server::start());
    let _old = released::old(&old_server, 2, file, &[0.0; 2]).await;
    let fleet = Process::fleet(&server, file, &[0.0; 2]).await;
    sleep(secs(1)).await;
    let (work, old) = tokio::join!(server.work_over(length), old_server.work_over(length));
    println!("{work:?}, against {old:?}");
    // The old pair runs ten scripts a second unless a busy machine holds it up, so one script is a tenth.
    assert!(old.scripts > 7.0, "{old:?}");
    assert!(work.commands <= old.commands / old.scripts && work.bytes <= old.bytes / old.scripts, "{work:?}, {old:?}");
    assert!(fleet.iter().all(|process| process.seen().in_sync));
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn an_idle_quota_costs_a_tenth_of_what_it_did() {
    costs_a_tenth(&quota("rate = 100"), ms(14_300)).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn an_idle_circuit_costs_a_tenth_of_what_it_did() {
    costs_a_tenth(&circuit(""), secs(15)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn idle_instances_hear_of_a_force_and_of_redis_going_away() {
    let mut server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("")).await;
    sleep(secs(4)).await;
    fleet[0].circuit().force_open();
    let took = until_all(&fleet, ForcedOpen).await;
    assert!(took < secs(2), "{took:?}");

    sleep(secs(4)).await;
    server.kill();
    let took = until("all are on their own", || fleet.iter().all(|one| one.circuit().in_sync() == Some(false))).await;
    assert!(took < secs(2), "{took:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keys_that_have_been_idle_for_ten_seconds_cost_no_command_and_soon_no_memory() {
    let server = Server::start();
    let file = format!("{}\nrate_limit = {{ rate = 10, shared = true }}", circuit(""));
    let (fleet, bare) = (Instance::fleet(&server, 2, &file).await, server.exchanges());
    for (tenant, instance) in (0..500).flat_map(|tenant| fleet.iter().map(move |instance| (tenant, instance))) {
        let outcome = if tenant % 50 == 0 { Err(TRANSIENT) } else { Ok(()) };
        assert_eq!(instance.call(&format!("t{tenant}"), outcome.clone()).await, outcome);
    }
    let last_call = tokio::time::Instant::now();
    until("all keys are in sync", || fleet.iter().all(|instance| instance.shared_keys().in_sync == 500)).await;
    let scripts = server.exchanges() - bare;
    assert!(scripts < 400, "2,000 exchanges took {scripts} scripts");

    tokio::time::sleep_until(last_call + secs(10)).await;
    assert!(fleet.iter().all(|instance| instance.shared_keys() == Default::default()));
    let work = server.work_over(secs(3)).await;
    assert!(work.commands < 20.0, "more than two names take: {work:?}");
    until("only the names are left", || server.query::<Vec<String>>(&["KEYS", "*"]).len() == 2).await;
}
