//! The figures in `docs/reference/redis.md`.
//!
//! `measure` prints the load that fleets of several sizes put on one server, `measure idle` that of idle names, and
//! `measure tenants` that of a quota for each tenant. `measure calls local` and `measure calls shared` only make calls, in
//! `hot_calls`, for callgrind to count their instructions.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use fleet_tests::{
    Admitted, Instance, Load, Server, Work, admitted_between, busiest_ten_seconds, micros, quota, until,
};
use resilience::Policy;
use tests::{Outcome, ms, secs};
use tokio::task::JoinSet;
use tokio::time::sleep;

const CALLS: u32 = 100_000;

fn file(rate: u32, shared: bool) -> String {
    format!("[policies.api]\ncircuit.shared = {shared}\nrate_limit = {{ rate = {rate}, shared = {shared} }}")
}

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            for size in [2, 20, 200] {
                load_server(size).await;
            }
        }
        ["idle"] => {
            idle("rate_limit = { rate = 100, shared = true }").await;
            idle("circuit.shared = true").await;
        }
        ["tenants"] => {
            for spread in [1, 20] {
                tenants(spread).await;
            }
        }
        ["calls", kind] => make_calls(kind == "shared").await,
        _ => eprintln!("usage: measure [idle | tenants | calls local | calls shared]"),
    }
}

fn per(count: f64, Work { scripts, commands, bytes, cpu }: Work) -> String {
    let [scripts, commands, bytes, cpu] = [scripts, commands, bytes, cpu * 1000.0].map(|figure| figure / count);
    format!("{scripts:.1} scripts, {commands:.1} commands, {bytes:.0} bytes, {cpu:.3} ms of CPU")
}

async fn idle(state: &str) {
    let server = Server::start();
    let names: String = (0..199).map(|n| format!("[policies.n{n}]\n{state}\n")).collect();
    let _fleet = Instance::fleet(&server, 2, &format!("{names}[policies.api]\n{state}")).await;
    sleep(secs(5)).await;
    println!(
        "200 idle names on 2 instances, each pair per second: {} ({state})",
        per(400.0, server.work_over(secs(30)).await)
    );
}

/// 20 instances. 100,000 tenants make a call each, and then 1,000 of them go on, each over `spread` instances: 990 with
/// 2 calls a second, and 10 with twice their quota.
async fn tenants(spread: usize) {
    const RATE: u64 = 100;
    let server = Server::start();
    let empty = server.figure("used_memory");
    let fleet = Instance::fleet(&server, 20, &quota(&format!("rate = {RATE}"))).await;
    let call = async |tenant: usize, nth: usize| {
        let (instance, before) = (&fleet[(tenant + nth % spread) % fleet.len()], micros());
        let outcome = instance.call(&format!("tenant-{tenant}"), Ok(())).await;
        outcome.is_ok().then(|| Admitted { during: before..micros(), cost: 1 })
    };
    for tenant in 0..100_000 {
        assert!(call(tenant, 0).await.is_some());
        if tenant % 250 == 0 {
            sleep(ms(100)).await;
        }
    }
    until("all are at rest", || server.query::<u64>(&["DBSIZE"]) == 1).await;
    println!("100,000 idle tenants, per second: {}", per(1.0, server.work_over(secs(5)).await));

    let (mut loud, mut quiet_refused) = (vec![Vec::new(); 10], 0);
    let traffic = async {
        let (start, mut made) = (Instant::now(), [0; 2]);
        while start.elapsed() < secs(31) {
            let due = |per_second: u64| (start.elapsed().as_secs_f64() * per_second as f64) as usize;
            for nth in made[0]..due(10 * 2 * RATE) {
                loud[nth % 10].extend(call(nth % 10, nth / 10).await);
                made[0] += 1;
            }
            for nth in made[1]..due(990 * 2) {
                quiet_refused += u32::from(call(10 + nth % 990, nth / 990 * 7).await.is_none());
                made[1] += 1;
            }
            sleep(ms(5)).await;
        }
    };
    let watch = async {
        sleep(secs(10)).await;
        (micros(), server.work_over(secs(20)).await, server.figure("used_memory") - empty)
    };
    let ((), (start, work, memory)) = tokio::join!(traffic, watch);
    let least = loud.iter().map(|calls| admitted_between(calls, start..start + 20_000_000)).min().unwrap();
    println!(
        "1,000 active tenants, each on {spread}, per second: {}; {:.1} MB; {quiet_refused} quiet calls refused; loud \
         tenants use at least {:.1}%, and {} of at most {} in the busiest 10 s",
        per(1.0, work),
        memory / 1e6,
        least as f64 / RATE as f64 * 5.0,
        loud.iter().map(|calls| busiest_ten_seconds(calls)).max().unwrap(),
        11 * RATE,
    );
}

/// One circuit and one quota of 20 tokens a second for each instance, under twice that demand.
async fn load_server(size: u32) {
    let (server, rate) = (Server::start(), 20 * size);
    let fleet = Instance::fleet(&server, size, &file(rate, true)).await;
    let offer = |policy: Policy| async move {
        let mut calls = Vec::new();
        Load { per_second: 40.0, cost: 1 }.offer(policy, ms(12_500), |call| calls.push(call)).await;
        calls
    };
    let loads: JoinSet<_> = fleet.iter().map(|instance| offer(instance.policy.clone())).collect();
    sleep(secs(2)).await;

    let (start, work) = (micros(), server.work_over(secs(10)).await);
    let calls = loads.join_all().await.concat();
    let (steady, busiest) = (admitted_between(&calls, start..start + 10_000_000), busiest_ten_seconds(&calls));
    println!(
        "{size} instances, each per second: {}; {:.1}% of the quota used, {busiest} of at most {} in the busiest 10 s",
        per(size.into(), work),
        steady as f64 / f64::from(rate) * 10.0,
        11 * rate,
    );
}

async fn make_calls(shared: bool) {
    let server = Server::start();
    let instance = Instance::join(&server.url(), 2, &file(100 * CALLS, shared));
    until("it is in sync", || !shared || instance.is_in_sync()).await;
    hot_calls(&instance.policy);
    assert_eq!(instance.registry.snapshot().policies[0].succeeded, u64::from(CALLS));
    assert_eq!(instance.is_in_sync(), shared);
}

#[inline(never)]
fn hot_calls(policy: &Policy) {
    for _ in 0..CALLS {
        let call = pin!(policy.run(|| async { Outcome::Ok(()) }));
        assert!(call.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}
