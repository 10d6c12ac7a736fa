//! One quota for the fleet, while Redis is well.

use std::time::Duration;

use fleet_tests::{Admitted, Instance, Load, Server, admitted_between, busiest_ten_seconds, micros, quota, until};
use resilience::{Config, RejectionKind};
use tests::{Outcome, call, hinted, kind, ms, rejection, secs};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::SECOND;
use crate::process::{Process, calls_of};

/// Two seconds to settle and ten to measure, with a little over.
pub const RUN: Duration = ms(12_300);

/// Checks both promises for demand that has been steady since `start`.
#[track_caller]
pub fn assert_quota_is_kept_and_used(calls: &[Admitted], start: u64, rate: u64, burst: u64) {
    let (most, steady) = (busiest_ten_seconds(calls), admitted_between(calls, start + 2 * SECOND..start + 12 * SECOND));
    println!("rate {rate}, burst {burst}: {most} in the busiest 10 s, {steady} in the steady 10 s");
    assert!(most <= 10 * rate + burst, "{most} in 10 s");
    assert!(steady >= 9 * rate, "only {steady} in 10 s");
}

async fn run_processes(rate: u64, burst: u64, loads: &[f64]) {
    let server = Server::start();
    let fleet = Process::fleet(&server, &quota(&format!("rate = {rate}, burst = {burst}")), loads).await;
    let start = micros();
    sleep(RUN).await;
    assert_quota_is_kept_and_used(&calls_of(&fleet), start, rate, burst);
}

/// What each instance admits of its load.
async fn offer(fleet: &[Instance], load: impl Fn(usize) -> Load, length: Duration) -> Vec<Vec<Admitted>> {
    let tasks = fleet.iter().enumerate().map(|(index, instance)| {
        let (load, policy) = (load(index), instance.policy.clone());
        tokio::spawn(async move {
            let mut calls = Vec::new();
            load.offer(policy, length, |call| calls.push(call)).await;
            calls
        })
    });
    let mut admitted = Vec::new();
    for task in tasks.collect::<Vec<_>>() {
        admitted.push(task.await.unwrap());
    }
    admitted
}

pub const fn load(per_second: f64, cost: u32) -> Load {
    Load { per_second, cost }
}

fn tokens(instance: &Instance) -> f64 {
    instance.registry.snapshot().rate_limits[0].tokens
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn processes_with_even_load_keep_to_the_quota_and_use_it() {
    run_processes(200, 200, &[100.0; 4]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn processes_with_most_load_on_one_keep_to_the_quota_and_use_it() {
    run_processes(200, 200, &[270.0, 10.0, 10.0, 10.0]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_burst_far_below_one_exchange_of_tokens_still_holds() {
    run_processes(200, 10, &[100.0; 4]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_saturated_processes_use_a_quota_with_a_small_burst() {
    run_processes(50, 10, &[500.0; 2]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_small_burst_is_no_loss_to_instances_so_busy_that_their_exchanges_come_late() {
    let (server, (joined, instances)) = (Server::start(), std::sync::mpsc::channel());
    let (url, ends) = (server.url(), Instant::now() + RUN + secs(1));
    let starved = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let join = |()| Instance::join(&url, 2, &quota("rate = 50, burst = 10"));
        joined.send(runtime.block_on(async { [(); 2].map(join) })).unwrap();
        while Instant::now() < ends {
            runtime.block_on(async { sleep(ms(100)).await });
            std::thread::sleep(ms(520));
        }
    });
    let (fleet, start) = (instances.recv().unwrap(), micros());
    let calls = offer(&fleet, |_| load(500.0, 1), RUN).await;
    assert_quota_is_kept_and_used(&calls.concat(), start, 50, 10);
    starved.join().unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn twenty_instances_with_ten_tokens_a_second_each_use_the_quota_when_demand_only_just_meets_it() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 20, &quota("rate = 200")).await;
    let start = micros();
    let calls = offer(&fleet, |index| load(if index == 0 { 180.0 } else { 20.0 / 19.0 }, 1), RUN).await;
    assert_quota_is_kept_and_used(&calls.concat(), start, 200, 200);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn costs_above_an_instances_part_of_the_burst_are_admitted_in_turn() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 10, &quota("rate = 200")).await;
    let start = micros();
    let calls = offer(&fleet, |_| load(10.0, 50), RUN).await;
    assert_quota_is_kept_and_used(&calls.concat(), start, 200, 200);
    let counts: Vec<usize> = calls.iter().map(Vec::len).collect();
    println!("{counts:?}");
    assert!(counts.iter().all(|count| *count >= 3), "{counts:?}");
}

// A current-thread runtime could be paused, so it would not use the coarse clock.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_quota_high_enough_to_be_spent_without_the_lock_is_kept_and_used() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 8000")).await;
    let start = micros();
    let calls = offer(&fleet, |_| load(8000.0, 1), RUN).await.concat();
    let steady = admitted_between(&calls, start + 2 * SECOND..start + 12 * SECOND);
    assert!((9 * 8000..=11 * 8000).contains(&steady), "{steady} in 10 s");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn light_calls_elsewhere_do_not_starve_heavy_ones() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 200")).await;
    let start = micros();
    let calls = offer(&fleet, |index| [load(400.0, 1), load(10.0, 80)][index], RUN).await;
    assert_quota_is_kept_and_used(&calls.concat(), start, 200, 200);
    assert!(calls[1].len() >= 10, "{} heavy calls", calls[1].len());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn demand_below_the_quota_is_all_admitted() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 10, &quota("rate = 200")).await;
    let start = micros();
    let calls = offer(&fleet, |index| load(if index == 0 { 100.0 } else { 0.5 }, 1), secs(5)).await;
    assert!(admitted_between(&calls[0], start + SECOND..u64::MAX) >= 395);
    assert!(calls[1..].iter().all(|rare| rare.len() == 3), "{:?}", &calls[1..]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn idle_instances_give_up_their_stock_to_a_busy_one() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 30, &quota("rate = 20, per = \"1h\"")).await;
    let calls = offer(&fleet[29..], |_| load(20.0, 1), secs(5)).await;
    assert_eq!(calls[0].len(), 20);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_are_served_from_the_fleets_quota() {
    let server = Server::start();
    // With no burst, a waiter that wakes late loses tokens. At this rate a busy machine wakes them in time.
    let fleet = Instance::fleet(&server, 4, &quota("rate = 50, burst = 1, max_wait = \"5s\"")).await;
    let (start, ends) = (micros(), Instant::now() + RUN);
    let worker = |policy: resilience::Policy| async move {
        let mut calls = Vec::new();
        while Instant::now() < ends {
            let before = micros();
            call(&policy, Ok(())).await.unwrap();
            calls.push(Admitted { during: before..micros(), cost: 1 });
        }
        calls
    };
    let workers: JoinSet<_> = (0..9).map(|index| worker(fleet[index % 3].policy.clone())).collect();
    assert_quota_is_kept_and_used(&workers.join_all().await.concat(), start, 50, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_settled_cost_is_charged_to_the_fleet_and_a_surplus_goes_back_to_it() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 100, per = \"24h\"")).await;
    let limit = fleet[0].registry.rate_limit("api").unwrap();
    limit.settle(0, 150);
    until("the debt has taken the other's stock", || tokens(&fleet[1]) < 1.0).await;
    assert_eq!(kind(call(&fleet[1].policy, Ok(())).await), RejectionKind::RateLimited);

    limit.settle(150, 70);
    let calls = offer(&fleet, |_| load(50.0, 1), secs(4)).await;
    assert_eq!(calls.concat().len(), 30);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_servers_hint_to_one_instance_pauses_them_all_and_then_ends() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 1000")).await;
    let hinted_at = Instant::now();
    call(&fleet[0].policy, Err(hinted(secs(3)))).await.unwrap_err();
    while call(&fleet[1].policy, Ok(())).await.is_ok() {
        assert!(hinted_at.elapsed() < secs(3), "the other instance never paused");
        sleep(ms(20)).await;
    }
    let wait = rejection(call(&fleet[1].policy, Ok(())).await).retry_after().unwrap();
    assert!(wait <= secs(3) && hinted_at.elapsed() + wait >= secs(3), "{wait:?}");
    sleep(wait + ms(500)).await;
    assert_eq!(call(&fleet[1].policy, Ok(())).await, Outcome::Ok(()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lowered_rate_holds_at_once_and_is_not_stalled_by_the_old_ones_spending() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &quota("rate = 1000")).await;
    offer(&fleet, |_| load(500.0, 1), secs(2)).await;
    let lowered = || Config::from_toml(&quota("rate = 50")).unwrap();
    fleet.iter().for_each(|instance| instance.registry.apply(lowered()).unwrap());
    let start = micros();
    let calls = offer(&fleet, |_| load(100.0, 1), RUN).await;
    assert_quota_is_kept_and_used(&calls.concat(), start, 50, 50);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_share_of_a_process_that_dies_goes_to_the_others() {
    let server = Server::start();
    let mut fleet = Process::fleet(&server, &quota("rate = 200"), &[300.0, 150.0, 150.0]).await;
    sleep(secs(1)).await;
    fleet[0].kill();
    let start = micros();
    sleep(RUN).await;
    assert_quota_is_kept_and_used(&calls_of(&fleet), start, 200, 200);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_unused_stock_of_instances_that_leave_is_not_lost() {
    let server = Server::start();
    let mut fleet = Instance::fleet(&server, 4, &quota("rate = 80, per = \"24h\"")).await;
    fleet.truncate(1);
    let members = || server.query::<Vec<String>>(&["HKEYS", "test:v1:quota:api"]).concat().matches("i:").count();
    until("the others are forgotten", || members() == 1).await;
    // For 10 s it counts as possibly spent.
    assert_eq!(offer(&fleet, |_| load(50.0, 1), secs(14)).await[0].len(), 80);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_that_joins_finds_the_quota_spent() {
    let server = Server::start();
    let file = quota("rate = 40, per = \"24h\"");
    let first = Instance::fleet(&server, 2, &file).await;
    assert_eq!(offer(&first, |_| load(50.0, 1), secs(3)).await.concat().len(), 40);
    drop(first);

    let late = Instance::join(&server.url(), 2, &file);
    until("it is in sync", || late.is_in_sync()).await;
    assert_eq!(offer(&[late], |_| load(50.0, 1), secs(1)).await.concat().len(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_traffic_to_redis_does_not_grow_with_calls() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 1000000")).await;
    let (start, before) = (Instant::now(), server.exchanges());
    let calls = offer(&fleet, |_| load(5000.0, 1), secs(2)).await.concat().len();
    let exchanges = (server.exchanges() - before) as f64;
    assert!(calls > 10_000 && exchanges <= 2.0 * (5.0 * start.elapsed().as_secs_f64() + 2.0), "{calls}, {exchanges}");
}
