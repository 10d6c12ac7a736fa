//! Calls that wait for a shared circuit or a shared quota.

use fleet_tests::{Admitted, Instance, Server, admitted_between, micros, until};
use resilience::CircuitState::{Closed, Open};
use resilience::Policy;
use tests::{Outcome, Recorder, call, ms, secs};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::SECOND;
use crate::quota::{RUN, assert_quota_is_kept_and_used, load};
use crate::{circuit, keyed_circuits};

fn file(circuit_options: &str) -> String {
    let policies = "policies.api.circuit = \"api\"\npolicies.worker = { circuit = \"api\", patience = \"forever\" }";
    format!("circuits.api = {{ shared = true, {circuit_options} }}\n{policies}")
}

fn worker(instance: &Instance) -> Policy {
    instance.registry.policy("worker").unwrap()
}

fn start(
    instance: &Instance,
    key: Option<&'static str>,
    body: impl Future<Output = Outcome> + Send + 'static,
) -> JoinHandle<Outcome> {
    let call = worker(instance).run_once(body);
    match key {
        Some(key) => tokio::spawn(call.key(key)),
        None => tokio::spawn(call),
    }
}

fn wait(instance: &Instance, key: Option<&'static str>) -> JoinHandle<Outcome> {
    start(instance, key, async { Ok(()) })
}

async fn assert_wakes(waiter: JoinHandle<Outcome>) {
    assert_eq!(timeout(secs(4), waiter).await.expect("it sleeps on").unwrap(), Ok(()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_reset_on_another_instance_wakes_the_waiters_of_a_name_and_of_its_keys() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &file("open_for = \"60s\"")).await;
    circuit::open(&fleet).await;
    keyed_circuits::open(&fleet, "host").await;
    let waiters = [wait(&fleet[0], None), wait(&fleet[0], Some("host"))];
    sleep(secs(1)).await;
    assert!(!waiters.iter().any(JoinHandle::is_finished));
    fleet[1].circuit().reset();
    for waiter in waiters {
        assert_wakes(waiter).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_keeps_its_key_in_use_through_a_long_break() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &file("open_for = \"9s\"")).await;
    keyed_circuits::open(&fleet, "host").await;
    let waiter = wait(&fleet[0], Some("host"));
    sleep(secs(8)).await;
    assert_eq!(fleet[0].shared_keys().in_sync, 1, "it would not hear of the break's end");
    assert_eq!(fleet[0].circuit().key_state("host"), Some(Open));
    assert_wakes(waiter).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn another_instances_probe_wakes_the_waiters_of_a_name_and_of_a_key() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &file("open_for = \"4s\"")).await;
    tokio::join!(circuit::open(&fleet), keyed_circuits::open(&fleet, "host"));
    let (probes, (answer, answered)) = (Recorder::default(), watch::channel(false));
    let probe = |key: Option<&'static str>| {
        let (probes, mut answered) = (probes.clone(), answered.clone());
        start(&fleet[1], key, async move {
            probes.push(());
            answered.wait_for(|answered| *answered).await.unwrap();
            Ok(())
        })
    };
    let (_probers, mut out) = ([probe(None), probe(Some("host"))], 0);
    until("the other instance is probing both", || {
        out += probes.take().len();
        out == 2
    })
    .await;

    let waiters = [wait(&fleet[0], None), wait(&fleet[0], Some("host"))];
    sleep(secs(1)).await;
    assert!(!waiters.iter().any(JoinHandle::is_finished), "a second probe beside a live one");
    answer.send_replace(true);
    for waiter in waiters {
        assert_wakes(waiter).await;
    }
    assert_eq!((fleet[0].state(), fleet[0].circuit().key_state("host")), (Closed, Some(Closed)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_alone_close_a_shared_circuit_and_then_all_go() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &file("open_for = \"2s\"")).await;
    circuit::open(&fleet).await;
    let waiters: Vec<_> = fleet.iter().cycle().take(30).map(|instance| wait(instance, None)).collect();
    sleep(ms(500)).await;
    assert!(!waiters.iter().any(JoinHandle::is_finished));
    circuit::until_all(&fleet, Closed).await;
    for waiter in waiters {
        assert_wakes(waiter).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn patient_workers_use_a_shared_quota_and_leave_tokens_for_calls_that_cannot_wait() {
    let server = Server::start();
    let file = "rate_limits.api = { rate = 200, shared = true }\npolicies.api.rate_limit = \"api\"\n\
                policies.worker = { rate_limit = \"api\", patience = \"forever\" }";
    let (fleet, start, patient) = (Instance::fleet(&server, 2, file).await, micros(), Recorder::default());
    let work = |instance: &Instance| {
        let (worker, patient) = (worker(instance), patient.clone());
        async move {
            loop {
                call(&worker, Ok(())).await.unwrap();
                patient.push(Admitted { during: micros()..micros(), cost: 1 });
            }
        }
    };
    let _workers: JoinSet<()> = fleet.iter().cycle().take(100).map(work).collect();
    let mut calls = Vec::new();
    load(40.0, 1).offer(fleet[0].policy.clone(), RUN, |call| calls.push(call)).await;
    let hurried = admitted_between(&calls, start + 2 * SECOND..start + 12 * SECOND);
    println!("{hurried} of 400 calls that cannot wait");
    assert!(hurried >= 380, "{hurried} of 400");
    calls.extend(patient.take());
    assert_quota_is_kept_and_used(&calls, start, 200, 200);
}
