//! A fleet's circuit under steady traffic, mostly with nothing tuned.

use std::time::Duration;

use fleet_tests::{Instance, Server, circuit, until};
use resilience::Cause;
use resilience::CircuitState::{Closed, Open};
use tests::{Fault, Outcome, PERMANENT, Recorder, TRANSIENT, call, calls, ms, record_logs, secs};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};
use tracing::Level;

use crate::circuit::{break_ends, let_news_spread, open, until_all};

/// Calls on each instance, until this is dropped.
struct Traffic {
    /// With `None` they hang.
    outcome: watch::Sender<Option<Outcome>>,
    /// When each call reached the dependency.
    arrivals: Recorder<Instant>,
    _callers: JoinSet<()>,
}

impl Traffic {
    /// Returns once calls have succeeded for a while.
    async fn start(fleet: &[Instance], per_second: &[u32]) -> Self {
        let traffic = Self::start_with(fleet, per_second, Some(Ok(())));
        sleep(ms(500)).await;
        traffic
    }

    fn start_with(fleet: &[Instance], per_second: &[u32], outcome: Option<Outcome>) -> Self {
        let (outcome, arrivals, mut callers) = (watch::Sender::new(outcome), Recorder::default(), JoinSet::new());
        for (instance, rate) in fleet.iter().zip(per_second).filter(|(_, rate)| **rate > 0) {
            let (policy, outcome, arrivals) = (instance.policy.clone(), outcome.subscribe(), arrivals.clone());
            let mut pace = interval(secs(1) / *rate);
            callers.spawn(async move {
                loop {
                    pace.tick().await;
                    let (outcome, arrivals) = (outcome.borrow().clone(), arrivals.clone());
                    tokio::spawn(policy.run_once(async move {
                        arrivals.push(Instant::now());
                        let Some(outcome) = outcome else { return std::future::pending().await };
                        outcome
                    }));
                }
            });
        }
        Self { outcome, arrivals, _callers: callers }
    }

    fn gaps(&self) -> Vec<Duration> {
        self.arrivals.take().windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    fn end_calls_with(&self, outcome: Option<Outcome>) {
        self.outcome.send_replace(outcome);
    }
}

async fn until_none_is_closed(fleet: &[Instance]) {
    until("all have opened", || fleet.iter().all(|instance| instance.state() != Closed)).await;
}

/// Checks for `length` that each instance sees one unbroken outage.
async fn stays_down(fleet: &[Instance], length: Duration) {
    let read = |instance: &Instance| {
        instance.registry.set_critical(["api"]);
        let health = instance.registry.health();
        assert!(!health.is_ready(), "{health:?}");
        (health.circuits[0].age, health.circuits[0].cause)
    };
    let (first, start): (Vec<_>, _) = (fleet.iter().map(read).collect(), Instant::now());
    while start.elapsed() < length {
        sleep(ms(50)).await;
        for (instance, (first_age, first_cause)) in fleet.iter().zip(&first) {
            let (passed, (age, cause)) = (start.elapsed(), read(instance));
            assert!(age >= *first_age + passed && cause == *first_cause, "{age:?}, {cause:?}");
        }
    }
}

fn warnings(logs: &Recorder<String>) -> usize {
    logs.take().iter().filter(|line| line.contains("circuit is open")).count()
}

/// Says how long the fleet takes to close after the trouble.
async fn ride_out(trouble: Option<Outcome>, length: Duration, before: [u32; 3], during: [u32; 3]) -> Duration {
    let (server, (logs, _guard)) = (Server::start(), record_logs(Level::WARN));
    let fleet = Instance::fleet(&server, 3, &circuit("")).await;
    let traffic = Traffic::start(&fleet, &before).await;
    traffic.end_calls_with(trouble.clone());
    until_none_is_closed(&fleet).await;
    drop(traffic);
    let traffic = Traffic::start_with(&fleet, &during, trouble);
    stays_down(&fleet, length).await;
    traffic.end_calls_with(Some(Ok(())));
    let took = until_all(&fleet, Closed).await;
    println!("closed after {took:?} at {during:?} calls a second");
    assert_eq!(warnings(&logs), fleet.len());
    took
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_short_outage_is_one_warning_on_each_instance_and_ends_soon_however_the_calls_are_spread() {
    for during in [[50; 3], [50, 0, 0], [50, 1, 1], [5; 3]] {
        let took = ride_out(Some(Err(TRANSIENT)), secs(3), [50; 3], during).await;
        assert!(took < ms(2500), "{took:?} at {during:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_only_instance_with_calls_stands_back_briefly_while_the_outage_is_young() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    open(&fleet).await;
    let traffic = Traffic::start_with(&fleet, &[500, 0], Some(Err(TRANSIENT)));
    sleep(secs(5)).await;
    let gaps = traffic.gaps();
    assert!(gaps.len() >= 2 && gaps.iter().all(|gap| (ms(650)..ms(1500)).contains(gap)), "{gaps:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hang_opens_even_an_idle_instance_and_hung_probes_neither_make_noise_nor_delay_the_recovery() {
    for during in [[50; 3], [50, 0, 0]] {
        let took = ride_out(None, secs(8), [50, 50, 0], during).await;
        assert!(took < ms(2500), "{took:?} at {during:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_break_grows_with_the_outage_and_any_instances_refusals_shorten_it() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    open(&fleet).await;
    assert!(break_ends(&fleet[0]) <= Instant::now() + ms(1100));
    sleep(secs(10)).await;
    while call(&fleet[0].policy, Err(TRANSIENT)).await != Err(TRANSIENT) {
        sleep(ms(250)).await;
    }
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| break_ends(instance) > Instant::now() + secs(5)));

    calls(&fleet[1].policy, 10_000, Ok(())).await;
    let is_due = |instance: &Instance| instance.circuit().snapshot().retry_after == Some(Duration::ZERO);
    assert!(until("the break is over", || fleet.iter().all(is_due)).await < secs(2));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_break_that_is_set_is_kept_however_many_calls_are_refused() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("open_for = '2s'")).await;
    open(&fleet).await;
    let traffic = Traffic::start_with(&fleet, &[200; 3], Some(Err(TRANSIENT)));
    sleep(secs(9)).await;
    let gaps = traffic.gaps();
    assert!(gaps.len() >= 2 && gaps.iter().all(|gap| (secs(2)..secs(3)).contains(gap)), "{gaps:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_idle_fleet_is_ready_again_so_that_a_probe_can_arrive() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    open(&fleet).await;
    stays_down(&fleet, secs(4)).await;
    let took = until("all are ready", || fleet.iter().all(|instance| instance.registry.health().is_ready())).await;
    assert!(took < secs(3), "{took:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_run_of_failures_opens_the_fleet_though_no_window_holds_two_of_them() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("window = '100ms'")).await;
    for instance in fleet.iter().cycle().take(10) {
        sleep(ms(400)).await;
        assert_eq!(call(&instance.policy, Err(TRANSIENT)).await, Err(TRANSIENT));
    }
    until_all(&fleet, Open).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_retries_of_two_calls_are_no_outage_but_a_third_call_makes_them_one() {
    let server = Server::start();
    let file = circuit("") + "\nretry = { max = 7, backoff = 'constant', delay = '200ms' }";
    let fleet = Instance::fleet(&server, 2, &file).await;
    for instance in &fleet {
        calls(&instance.policy, 100, Ok(())).await;
    }
    let_news_spread(&server, &fleet).await;
    let _ = tokio::join!(call(&fleet[0].policy, Err(TRANSIENT)), call(&fleet[1].policy, Err(TRANSIENT)));
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| instance.circuit().snapshot().outages == 0));
    fleet[0].policy.run_once(async { Err::<(), Fault>(TRANSIENT) }).await.unwrap_err();
    until_all(&fleet, Open).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_failure_after_a_permanent_error_has_closed_the_fleet_reopens_it_as_the_same_outage() {
    let (server, (logs, _guard)) = (Server::start(), record_logs(Level::WARN));
    let fleet = Instance::fleet(&server, 3, &circuit("")).await;
    open(&fleet).await;
    let opened = Instant::now();
    while call(&fleet[0].policy, Err(PERMANENT)).await != Err(PERMANENT) {
        sleep(ms(50)).await;
    }
    until_all(&fleet, Closed).await;
    for instance in &fleet[1..] {
        calls(&instance.policy, 1, Err(TRANSIENT)).await;
    }
    until_all(&fleet, Open).await;
    let passed = opened.elapsed();
    assert!(fleet.iter().all(|instance| instance.circuit().snapshot().age >= passed));
    assert_eq!(warnings(&logs), fleet.len());

    let _traffic = Traffic::start_with(&fleet, &[50; 3], Some(Err(PERMANENT)));
    until_all(&fleet, Closed).await;
    sleep(ms(500)).await;
    calls(&fleet[1].policy, 1, Err(TRANSIENT)).await;
    assert_eq!(fleet[1].state(), Closed, "a run of answers ends the doubt");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_late_answer_on_one_instance_closes_a_fleet_that_was_only_slow() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 3, &circuit("stall_after = '1s'")).await;
    let traffic = Traffic::start(&fleet, &[50, 50, 0]).await;
    traffic.end_calls_with(None);
    let slow = tests::Parked::new(&fleet[0].policy).await;
    until_none_is_closed(&fleet).await;
    drop(traffic);
    assert_eq!([0, 2].map(|place| fleet[place].circuit().snapshot().cause), [Cause::Stalled, Cause::Fleet]);
    let_news_spread(&server, &fleet).await;
    slow.finish(Ok(())).await.unwrap();
    assert!(until_all(&fleet, Closed).await < secs(1));
}
