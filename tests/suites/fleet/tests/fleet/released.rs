//! A rolling upgrade. The old instances are `instance.rs` as `build-released` builds it against version 0.1.0.

use std::process::Command;

use fleet_tests::{Instance, Server, admitted_between, circuit, micros, quota, until};
use resilience::CircuitState::{Closed, ForcedOpen, Open};
use tests::{PERMANENT, TRANSIENT, call, calls, ms, secs};
use tokio::time::{Instant, sleep};

use crate::SECOND;
use crate::circuit::{break_ends, let_news_spread, until_all};
use crate::process::{Process, all_in, calls_of};
use crate::quota::{RUN, assert_quota_is_kept_and_used};

pub async fn old(server: &Server, expected: usize, file: &str, loads: &[f64]) -> Vec<Process> {
    let program = std::env::var("RESILIENCE_TEST_RELEASED").expect("`.ci/with-redis` builds the released version");
    let start = |load: &f64| Process::start_as(Command::new(&program), &server.url(), expected, file, *load);
    let fleet: Vec<Process> = loads.iter().map(start).collect();
    until("the old instances are in sync", || fleet.iter().all(|process| process.seen().in_sync)).await;
    fleet
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn old_and_new_instances_keep_to_one_quota_and_use_it() {
    let (server, file) = (Server::start(), quota("rate = 200"));
    let mut fleet = old(&server, 5, &file, &[150.0, 50.0]).await;
    fleet.extend([150.0, 50.0, 0.0].map(|load| Process::start(&server, 5, &file, load)));
    until("all are in sync", || fleet.iter().all(|process| process.seen().in_sync)).await;
    let start = micros();
    sleep(RUN).await;
    let mut calls = calls_of(&fleet);
    calls.retain(|call| call.during.start >= start);
    assert_quota_is_kept_and_used(&calls, start, 200, 200);
    let of_each = |process: &Process| admitted_between(&process.seen().calls, start + 2 * SECOND..start + 12 * SECOND);
    assert!(fleet[..4].iter().all(|process| of_each(process) >= 150));
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn a_daily_quota_is_spent_once_across_an_upgrade_and_a_rollback() {
    let (server, file) = (Server::start(), quota("rate = 100, per = \"24h\""));
    let before = old(&server, 2, &file, &[0.0]).await;
    let spender = old(&server, 2, &file, &[50.0]).await;
    until("the old version has spent it", || calls_of(&spender).len() == 100).await;
    sleep(ms(600)).await;
    drop((before, spender));

    let new = Instance::join(&server.url(), 2, &file);
    until("it is in sync", || new.is_in_sync()).await;
    assert!(call(&new.policy, Ok(())).await.is_err());
    new.registry.rate_limit("api").unwrap().settle(30, 0);
    let rolled_back = old(&server, 2, &file, &[0.0]).await;
    let mut admitted = 0;
    for _ in 0..80 {
        admitted += u32::from(call(&new.policy, Ok(())).await.is_ok());
        sleep(ms(50)).await;
    }
    assert!(admitted == 30 && rolled_back[0].seen().in_sync, "{admitted}");
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn a_break_and_a_force_that_the_released_version_stored_are_adopted_whole() {
    let server = Server::start();
    let before = old(&server, 2, &circuit(""), &[50.0; 2]).await;
    before.iter().for_each(|process| process.end_calls_with("fail"));
    let is_open = || server.query::<String>(&["HGET", "test:v1:circuit:api", "state"]).contains("\"break_ends\":1");
    until("their fleet is open", || all_in(&before, "open") && is_open()).await;
    let ends = Instant::now() + secs(30);
    sleep(secs(1)).await;
    drop(before);

    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    until_all(&fleet, Open).await;
    calls(&fleet[0].policy, 1000, Ok(())).await;
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| break_ends(instance).max(ends) - break_ends(instance).min(ends) < ms(500)));

    let operator = old(&server, 2, &circuit(""), &[0.0]).await;
    operator[0].tell("force");
    until_all(&fleet, ForcedOpen).await;
    drop((operator, fleet));
    let later = Instance::fleet(&server, 1, &circuit("")).await;
    until_all(&later, ForcedOpen).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn old_and_new_instances_pool_their_failures_and_an_old_ones_probe_closes_all() {
    let (server, file) = (Server::start(), circuit("min_calls = 1000, open_for = \"2s\""));
    let before = old(&server, 3, &file, &[20.0]).await;
    let fleet = [Instance::join(&server.url(), 3, &file), Instance::join(&server.url(), 3, &file)];
    before[0].end_calls_with("fail");
    sleep(secs(1)).await;
    // It takes the old instance's failures to reach `min_calls`, and its vote.
    calls(&fleet[0].policy, 995, Err(TRANSIENT)).await;
    until_all(&fleet, Open).await;
    until("the old instance is open", || all_in(&before, "open")).await;

    before[0].end_calls_with("ok");
    until_all(&fleet, Closed).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released version"]
async fn a_new_instances_orders_and_its_probe_reach_an_old_one_even_if_the_recovery_is_in_doubt() {
    let server = Server::start();
    let before = old(&server, 3, &circuit(""), &[0.0]).await;
    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    fleet[0].circuit().force_open();
    until("the old instance is forced", || all_in(&before, "forced_open")).await;
    until_all(&fleet, ForcedOpen).await;
    before[0].tell("reset");
    until_all(&fleet, Closed).await;

    crate::circuit::open(&fleet).await;
    until("the old instance is open", || all_in(&before, "open")).await;
    for _ in 0..100 {
        let _ = call(&fleet[0].policy, Err(PERMANENT)).await;
        sleep(ms(20)).await;
    }
    until("the old instance is closed", || all_in(&before, "closed")).await;
    until_all(&fleet, Closed).await;
}
