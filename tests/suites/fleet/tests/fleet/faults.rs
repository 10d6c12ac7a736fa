//! A quota whose Redis answers, but is full or keeps forgetting.

use fleet_tests::{Instance, Server, admitted_between, busiest_ten_seconds, micros, quota, until};
use tests::{ms, secs};
use tokio::time::{Instant, sleep};

use crate::SECOND;
use crate::keyed_quotas::offer;
use crate::process::{Process, calls_of};
use crate::quota::load;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_redis_is_out_of_memory_all_stay_on_their_own_and_within_the_quota() {
    let server = Server::start();
    let fleet = Process::fleet(&server, &quota("rate = 200"), &[400.0, 100.0, 100.0]).await;
    sleep(secs(2)).await;
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    until("all are on their own", || fleet.iter().all(|process| !process.seen().in_sync)).await;
    let (start, connections) = (micros(), server.figure("total_connections_received"));
    while micros() < start + 10 * SECOND {
        assert!(fleet.iter().all(|process| !process.seen().in_sync));
        sleep(ms(20)).await;
    }
    assert_eq!(server.figure("total_connections_received"), connections + 1.0, "nobody reconnects");
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    until("all are in sync", || fleet.iter().all(|process| process.seen().in_sync)).await;
    sleep(secs(2)).await;

    let calls = calls_of(&fleet);
    let (during, most) = (admitted_between(&calls, start..start + 10 * SECOND), busiest_ten_seconds(&calls));
    println!("{during} while it was full, {most} in the busiest 10 s");
    assert!(during >= 1800 && most <= 2200, "{during}, {most}");
}

/// Restarts the server once a second for 15 s.
async fn keep_restarting(server: &mut Server) {
    sleep(secs(2)).await;
    let ends = Instant::now() + secs(15);
    while Instant::now() < ends {
        tokio::task::block_in_place(|| server.restart());
        sleep(secs(1)).await;
    }
}

#[track_caller]
fn assert_restarts_change_nothing(calls: &[fleet_tests::Admitted], start: u64) {
    let (all, most) = (admitted_between(calls, start..start + 17 * SECOND), busiest_ten_seconds(calls));
    println!("{all} in 17 s, {most} in the busiest 10 s");
    assert!((17 * 270..=18 * 300).contains(&all) && most <= 3300, "{all}, {most}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs redis-server"]
async fn a_redis_that_restarts_every_second_lets_no_more_through() {
    let (mut server, start) = (Server::start(), micros());
    let fleet = Process::fleet(&server, &quota("rate = 300"), &[250.0, 500.0, 750.0]).await;
    keep_restarting(&mut server).await;
    assert_restarts_change_nothing(&calls_of(&fleet), start);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs redis-server"]
async fn a_redis_that_restarts_every_second_lets_no_more_of_a_key_through() {
    let mut server = Server::start();
    let (fleet, start) = (Instance::fleet(&server, 3, &quota("rate = 300")).await, micros());
    let (calls, ()) = tokio::join!(offer(&fleet, "loud", load(300.0, 1), secs(17)), keep_restarting(&mut server));
    assert_restarts_change_nothing(&calls, start);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_restarts_from_an_old_copy_does_not_charge_again_for_the_time_since() {
    let mut server = Server::start();
    let fleet = Process::fleet(&server, &quota("rate = 200"), &[300.0; 2]).await;
    server.query::<()>(&["SAVE"]);
    sleep(secs(6)).await;
    server.restart();
    let back = micros();
    sleep(ms(4200)).await;
    let calls = calls_of(&fleet);
    let (after, most) = (admitted_between(&calls, back..back + 4 * SECOND), busiest_ten_seconds(&calls));
    assert!(after >= 720 && most <= 2200, "{after}, {most}");
}
