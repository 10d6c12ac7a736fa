//! A fleet whose Redis is killed, frozen, flushed or restarted.

use fleet_tests::{Instance, Load, Server, admitted_between, busiest_ten_seconds, circuit, micros, quota, until};
use resilience::CircuitState::{Closed, ForcedClosed, ForcedOpen, Open};
use resilience::Config;
use tests::{TRANSIENT, call, calls, ms, secs};
use tokio::time::sleep;

use crate::SECOND;
use crate::circuit::{break_ends, let_news_spread, open, until_all};
use crate::process::{Process, calls_of};

/// One instance has most of a demand of twice the quota, before, during and after an outage of 4 s.
async fn ride_out(begin: impl Fn(&mut Server), end: impl Fn(&mut Server)) {
    let mut server = Server::start();
    let fleet = Process::fleet(&server, &quota("rate = 200"), &[340.0, 30.0, 30.0]).await;
    sleep(secs(3)).await;
    begin(&mut server);
    until("all are on their own", || fleet.iter().all(|process| !process.seen().in_sync)).await;
    let alone = micros();
    sleep(secs(4)).await;
    end(&mut server);
    until("all are in sync", || fleet.iter().all(|process| process.seen().in_sync)).await;
    let back = micros();
    sleep(ms(5200)).await;

    let (calls, during) = (calls_of(&fleet), alone..alone + 4 * SECOND);
    let busiest = admitted_between(&fleet[0].seen().calls, during.clone());
    let (all, after) = (admitted_between(&calls, during), admitted_between(&calls, back..back + 5 * SECOND));
    let most = busiest_ten_seconds(&calls);
    println!(
        "{all} in the outage, {busiest} of them on one instance; {after} in 5 s after; {most} in the busiest 10 s"
    );
    assert!((400..800).contains(&busiest), "its last share is more than half, and less than the whole: {busiest}");
    assert!(all >= 720 && after >= 900, "{all}, {after}");
    assert!(most <= 2200, "{most}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn processes_keep_their_shares_while_redis_is_killed_and_share_again_when_it_restarts() {
    ride_out(Server::kill, Server::restart).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn processes_keep_their_shares_while_redis_is_frozen_and_share_again_when_it_thaws() {
    ride_out(|server| server.freeze(), |server| server.thaw()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flush_gives_no_new_burst_and_stalls_nothing() {
    let server = Server::start();
    let fleet = Process::fleet(&server, &quota("rate = 100, burst = 1000"), &[300.0; 3]).await;
    sleep(secs(4)).await;
    let start = micros();
    for _ in 0..3 {
        server.query::<()>(&["FLUSHALL"]);
        server.query::<()>(&["SCRIPT", "FLUSH"]);
        sleep(secs(2)).await;
    }
    let admitted = admitted_between(&calls_of(&fleet), start..start + 6 * SECOND);
    println!("{admitted} in 6 s");
    assert!((510..=700).contains(&admitted), "{admitted}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_that_starts_while_redis_is_down_uses_its_part_and_joins_later() {
    let mut server = Server::start();
    server.freeze();
    let instance = Instance::join(&server.url(), 4, &quota("rate = 100, per = \"24h\""));
    calls(&instance.policy, 100, Ok(())).await;
    let snapshot = instance.registry.snapshot();
    assert_eq!(snapshot.policies[0].succeeded, 25);
    assert_eq!((snapshot.redis_reachable, snapshot.rate_limits[0].in_sync), (Some(false), Some(false)));

    server.restart();
    until("it is in sync", || instance.is_in_sync()).await;
    for _ in 0..30 {
        calls(&instance.policy, 10, Ok(())).await;
        sleep(ms(100)).await;
    }
    assert_eq!(instance.registry.snapshot().policies[0].succeeded, 100, "what it spent alone is charged");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_redis_a_circuit_recovers_from_the_fleets_break_and_opens_on_its_own_counts() {
    let mut server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("open_for = \"2s\"")).await;
    open(&fleet).await;
    server.kill();
    until("it is on its own", || fleet[0].circuit().in_sync() == Some(false)).await;
    sleep(ms(2300)).await;
    for instance in &fleet {
        assert_eq!(call(&instance.policy, Ok(())).await, Ok(()));
    }
    calls(&fleet[0].policy, 10, Err(TRANSIENT)).await;
    assert_eq!((fleet[0].state(), fleet[1].state()), (Open, Closed));

    server.restart();
    until("all are in sync", || fleet.iter().all(Instance::is_in_sync)).await;
    let_news_spread(&server, &fleet).await;
    assert_eq!(fleet[1].state(), Closed);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_break_and_a_force_survive_the_loss_of_the_data() {
    let mut server = Server::start();
    let file = circuit("open_for = \"60s\"");
    let mut fleet = Instance::fleet(&server, 2, &file).await;
    open(&fleet).await;
    let ends = break_ends(&fleet[0]);
    sleep(secs(1)).await;
    server.query::<()>(&["FLUSHALL"]);
    fleet.push(Instance::join(&server.url(), 2, &file));
    let_news_spread(&server, &fleet).await;
    until_all(&fleet, Open).await;
    assert!(fleet.iter().all(|instance| break_ends(instance).max(ends) - break_ends(instance).min(ends) < ms(500)));

    fleet[0].circuit().force_closed();
    until_all(&fleet, ForcedClosed).await;
    server.restart();
    fleet[0] = Instance::join(&server.url(), 2, &file);
    until_all(&fleet, ForcedClosed).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn of_the_orders_given_while_redis_is_frozen_the_last_holds_everywhere() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("min_calls = 10")).await;
    server.freeze();
    fleet[0].circuit().force_closed();
    until("it is on its own", || fleet[0].circuit().in_sync() == Some(false)).await;
    sleep(secs(1)).await;
    fleet[1].circuit().force_open();
    assert_eq!(fleet.iter().map(Instance::state).collect::<Vec<_>>(), [ForcedClosed, ForcedOpen, Closed]);
    server.thaw();
    until_all(&fleet, ForcedOpen).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_was_spent_alone_before_the_rate_was_lowered_does_not_stall_the_return() {
    let mut server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 4000")).await;
    let offer = async |per_second, length| {
        let mut admitted = 0;
        Load { per_second, cost: 1 }.offer(fleet[0].policy.clone(), length, |_| admitted += 1).await;
        admitted
    };
    server.kill();
    assert!(offer(2000.0, secs(2)).await > 2000);
    fleet.iter().for_each(|instance| instance.registry.apply(Config::from_toml(&quota("rate = 20")).unwrap()).unwrap());
    server.restart();
    until("all are in sync", || fleet.iter().all(Instance::is_in_sync)).await;
    let admitted = offer(50.0, secs(4)).await;
    assert!((60..=100).contains(&admitted), "{admitted}");
}
