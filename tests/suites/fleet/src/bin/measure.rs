//! The figures in `docs/guides/fleets.md`.
//!
//! `measure` prints the load that fleets of several sizes put on one server. `measure calls local` and `measure calls
//! shared` only make calls, in `hot_calls`, for callgrind to count their instructions.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use fleet_tests::{Instance, Load, Server, admitted_between, busiest_ten_seconds, micros, until};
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
    match std::env::args().nth(2) {
        Some(kind) => make_calls(kind == "shared").await,
        None => {
            for size in [2, 20, 200] {
                load_server(size).await;
            }
        }
    }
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

    let read = || {
        let both = |names: [&str; 2]| names.iter().map(|name| server.figure(name)).sum::<f64>();
        let bytes = both(["total_net_input_bytes", "total_net_output_bytes"]);
        let cpu = both(["used_cpu_user", "used_cpu_sys"]);
        [server.exchanges() as f64, server.figure("total_commands_processed"), bytes, cpu]
    };
    let (start, began, before) = (micros(), Instant::now(), read());
    sleep(secs(10)).await;
    let (after, instance_seconds) = (read(), began.elapsed().as_secs_f64() * f64::from(size));
    let [scripts, commands, bytes, cpu] = std::array::from_fn(|n| (after[n] - before[n]) / instance_seconds);

    let calls = loads.join_all().await.concat();
    let (steady, busiest) = (admitted_between(&calls, start..start + 10_000_000), busiest_ten_seconds(&calls));
    println!(
        "{size} instances, each per second: {scripts:.1} scripts, {commands:.0} commands, {bytes:.0} bytes, {:.2} ms of \
         CPU (a core is full at {:.0}); {:.1}% of the quota used, {busiest} of at most {} in the busiest 10 s",
        cpu * 1000.0,
        cpu.recip(),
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
