//! One circuit for the fleet, while Redis is well.

use std::time::Duration;

use fleet_tests::{Instance, Server, circuit, micros, until};
use resilience::Cause;
use resilience::CircuitState::{self, Closed, ForcedClosed, ForcedOpen, Open};
use tests::{Outcome, TRANSIENT, call, calls, ms, secs};
use tokio::time::{Instant, sleep};

use crate::SECOND;
use crate::process::{Process, all_in, calls_of};

pub async fn until_all(fleet: &[Instance], state: CircuitState) -> Duration {
    until(&format!("all are {state:?}"), || fleet.iter().all(|instance| instance.state() == state)).await
}

/// Fails too few calls on each instance for any to open by itself, and waits for the fleet to.
pub async fn open(fleet: &[Instance]) -> Duration {
    for instance in fleet {
        calls(&instance.policy, 10_usize.div_ceil(fleet.len()), Err(TRANSIENT)).await;
    }
    until_all(fleet, Open).await
}

pub fn break_ends(instance: &Instance) -> Instant {
    Instant::now() + instance.registry.snapshot().circuits[0].retry_after.unwrap()
}

/// Waits until every instance can have made five more exchanges.
pub async fn let_news_spread(server: &Server, fleet: &[Instance]) {
    let enough = server.exchanges() + 5 * fleet.len() as u64;
    until("the instances have exchanged", || server.exchanges() >= enough).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn twenty_quiet_instances_notice_an_outage_together_within_a_second() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 20, &circuit("min_calls = 10")).await;
    let took = open(&fleet).await;
    println!("all open after {took:?}");
    assert!(took < secs(1), "{took:?}");
    assert_eq!(fleet[7].registry.snapshot().circuits[0].cause, Cause::Fleet);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_outage_after_many_successes_opens_the_fleet_long_before_the_ratio_would() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 5, &circuit("outage_after = \"1s\"")).await;
    for instance in &fleet {
        calls(&instance.policy, 1000, Ok(())).await;
    }
    let start = Instant::now();
    for instance in fleet.iter().cycle().take(45).take_while(|instance| instance.state() == Closed) {
        call(&instance.policy, Err(TRANSIENT)).await.unwrap_err();
        sleep(ms(80)).await;
    }
    assert!(start.elapsed() >= secs(1));
    until_all(&fleet, Open).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slow_calls_and_a_failure_count_are_pooled_too() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 4, &circuit("slow_after = \"5ms\", failure_count = 4")).await;
    for instance in fleet.iter().cycle().take(12) {
        let slow = async {
            sleep(ms(10)).await;
            Outcome::Ok(())
        };
        let _ = instance.policy.run_once(slow).await;
    }
    until_all(&fleet, Open).await;

    fleet[0].circuit().reset();
    until_all(&fleet, Closed).await;
    for instance in &fleet {
        calls(&instance.policy, 1, Err(TRANSIENT)).await;
        calls(&instance.policy, 20, Ok(())).await;
    }
    until_all(&fleet, Open).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_broken_instance_with_most_of_the_load_opens_only_its_own_circuit() {
    for size in [2, 5] {
        let server = Server::start();
        let fleet = Instance::fleet(&server, size, &circuit("min_calls = 1000")).await;
        let (broken, healthy) = fleet.split_first().unwrap();
        calls(&broken.policy, 1000, Err(TRANSIENT)).await;
        // First while it is the only one with outcomes, then beside others that have the odd failure.
        let_news_spread(&server, &fleet).await;
        for instance in healthy {
            calls(&instance.policy, 9, Ok(())).await;
        }
        let_news_spread(&server, &fleet).await;
        for instance in healthy {
            calls(&instance.policy, 1, Err(TRANSIENT)).await;
        }
        let_news_spread(&server, &fleet).await;
        assert_eq!(broken.state(), Open);
        assert!(healthy.iter().all(|instance| instance.state() == Closed));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn half_of_the_instances_do_not_open_the_fleet_but_most_do() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 6, &circuit("min_calls = 10")).await;
    for instance in &fleet {
        calls(&instance.policy, 1, Ok(())).await;
    }
    let_news_spread(&server, &fleet).await;
    for instance in &fleet[..3] {
        calls(&instance.policy, 9, Err(TRANSIENT)).await;
    }
    let_news_spread(&server, &fleet).await;
    assert!(fleet[3..].iter().all(|instance| instance.state() == Closed));
    calls(&fleet[3].policy, 2, Err(TRANSIENT)).await;
    until_all(&fleet, Open).await;
}

/// The processes that have admitted a call since `start`, once for each call, in order.
fn probers(fleet: &[Process], start: u64) -> Vec<usize> {
    let mut probes = Vec::new();
    for (index, process) in fleet.iter().enumerate() {
        probes.extend(process.seen().calls.iter().map(|call| (call.during.start, index)));
    }
    probes.sort_unstable();
    probes.into_iter().filter(|(time, _)| *time >= start).map(|(_, index)| index).collect()
}

async fn open_processes(server: &Server, options: &str) -> Vec<Process> {
    let fleet = Process::fleet(server, &circuit(options), &[50.0; 4]).await;
    fleet.iter().for_each(|process| process.end_calls_with("fail"));
    until("all are open", || all_in(&fleet, "open")).await;
    fleet
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_process_probes_for_each_break_and_another_after_a_failure() {
    let server = Server::start();
    let fleet = open_processes(&server, "open_for = \"2s\"").await;
    let start = micros();
    until("three probes have failed", || probers(&fleet, start).len() >= 3).await;
    assert!(micros() - start >= 5 * SECOND, "more than one probe for a break");
    assert!(probers(&fleet, start).windows(2).all(|pair| pair[0] != pair[1]));

    fleet.iter().for_each(|process| process.end_calls_with("ok"));
    until("all are closed", || all_in(&fleet, "closed")).await;
    let closed = calls_of(&fleet).len();
    until("calls flow", || calls_of(&fleet).len() > closed + 200).await;
    assert!(all_in(&fleet, "closed"), "the old failures opened it again");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_lease_moves_on_when_its_holder_dies_in_the_probe() {
    let server = Server::start();
    let mut fleet = open_processes(&server, "open_for = \"3s\"").await;
    fleet.iter().for_each(|process| process.end_calls_with("hang"));
    let start = micros();
    until("a probe is out", || !probers(&fleet, start).is_empty()).await;
    sleep(secs(2)).await;
    let [holder] = probers(&fleet, start)[..] else { panic!("a second probe beside a live one") };
    drop(fleet.remove(holder));
    fleet.iter().for_each(|process| process.end_calls_with("ok"));
    until("the rest are closed", || all_in(&fleet, "closed")).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_fleet_whose_calls_are_further_apart_than_a_lease_still_recovers() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("open_for = \"1s\"")).await;
    open(&fleet).await;
    let mut turns = fleet.iter().cycle().take(15);
    while call(&turns.next().expect("a probe within five calls each").policy, Ok(())).await.is_err() {
        sleep(ms(800)).await;
    }
    until_all(&fleet, Closed).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_that_joins_adopts_the_break_without_ending_or_extending_it() {
    let server = Server::start();
    let file = circuit("open_for = \"60s\"");
    let mut fleet = Instance::fleet(&server, 2, &file).await;
    fleet[0].circuit().reset();
    let_news_spread(&server, &fleet).await;
    open(&fleet).await;
    let ends = break_ends(&fleet[0]);
    sleep(secs(1)).await;

    fleet.push(Instance::join(&server.url(), 2, &file));
    until_all(&fleet, Open).await;
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| break_ends(instance).max(ends) - break_ends(instance).min(ends) < ms(500)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_operators_force_and_reset_reach_every_instance_and_one_that_joins_later() {
    let server = Server::start();
    let file = circuit("min_calls = 10");
    let mut fleet = Instance::fleet(&server, 3, &file).await;
    assert_eq!(fleet[0].circuit().in_sync(), Some(true));
    fleet[0].circuit().force_open();
    until_all(&fleet, ForcedOpen).await;
    fleet[0] = Instance::join(&server.url(), 3, &file);
    until_all(&fleet, ForcedOpen).await;

    fleet[1].circuit().force_closed();
    until_all(&fleet, ForcedClosed).await;
    for instance in &fleet {
        calls(&instance.policy, 20, Err(TRANSIENT)).await;
    }
    fleet[2].circuit().reset();
    until_all(&fleet, Closed).await;
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| instance.state() == Closed));

    open(&fleet).await;
    fleet[0].registry.reset_all();
    until_all(&fleet, Closed).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_force_for_a_time_ends_everywhere_though_its_instance_and_redis_are_gone() {
    let mut server = Server::start();
    let mut fleet = Instance::fleet(&server, 3, &circuit("min_calls = 10")).await;
    fleet[2].circuit().force_open_for(secs(4), "failover ✓");
    let ends = Instant::now() + secs(4);
    until_all(&fleet, ForcedOpen).await;
    fleet[2] = Instance::join(&server.url(), 3, &circuit("min_calls = 10"));
    until_all(&fleet, ForcedOpen).await;
    assert!(fleet.iter().all(|instance| instance.circuit().snapshot().force_reason.as_deref() == Some("failover ✓")));
    server.kill();

    tokio::time::sleep_until(ends).await;
    for instance in &fleet {
        assert_eq!(call(&instance.policy, Ok(())).await, Ok(()));
    }
    server.restart();
    until("all are in sync", || fleet.iter().all(Instance::is_in_sync)).await;
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| instance.state() == Closed));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_force_on_a_generic_method_reaches_a_type_that_only_another_instance_has_called() {
    struct Client<T>(T);

    impl<T> Client<T> {
        #[resilience::resilient(circuit)]
        async fn get(&self) -> Outcome {
            Ok(())
        }
    }

    let (server, isolation) = (Server::start(), resilience::testing::isolate());
    let here = isolation.registry();
    let function = here.policy_names().into_iter().find(|name| name.ends_with("Client<_>::get")).unwrap();
    let shared = format!("circuits.'{function}'.shared = true\n");
    tests::apply(here, &shared);
    here.join_fleet(resilience::fleet::Store::url(&server.url()).unwrap(), "test", 2).unwrap();
    assert_eq!(Client(1).get().await, Ok(()));

    let other = Instance::join(&server.url(), 2, &(shared + &circuit("")));
    other.registry.circuit(&function).unwrap().force_open();
    let forced = || here.circuits().iter().filter(|circuit| circuit.state() == ForcedOpen).count();
    until("the function and its type are forced", || forced() == 2).await;
    assert_eq!(tests::kind(Client(1).get().await), resilience::RejectionKind::CircuitOpen);
}
