//! The adaptive bulkhead, before a server with a fixed number of workers. `examples/simulation` measures how well it does.

use std::sync::Arc;
use std::time::Duration;

use resilience::testing::isolate;
use resilience::{Bulkhead, Config, Policy, Registry, RejectionKind, resilient};
use tests::{Fault, Outcome, PERMANENT, Parked, TRANSIENT, calls, hinted, ms, secs};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;

#[derive(Clone)]
struct Server {
    workers: Arc<Semaphore>,
    latency: Duration,
}

impl Server {
    /// Each worker answers 10 calls a second.
    fn new(workers: usize) -> Self {
        Self { workers: Arc::new(Semaphore::new(workers)), latency: ms(100) }
    }

    async fn answer(self) -> Outcome {
        let _worker = self.workers.acquire().await.unwrap();
        sleep(self.latency).await;
        Ok(())
    }

    /// Has no queue: a call that finds no worker fails, in the time that an answer takes.
    async fn answer_or_fail(self) -> Outcome {
        let worker = self.workers.try_acquire();
        sleep(self.latency).await;
        worker.map(drop).map_err(|_| TRANSIENT)
    }
}

/// Starts `rate` calls a second.
async fn outcomes<F>(rate: u32, seconds: u32, mut call: impl FnMut() -> F) -> Vec<Outcome>
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    for _ in 0..rate * seconds {
        tasks.spawn(call());
        sleep(secs(1) / rate).await;
    }
    tasks.join_all().await
}

/// As [`outcomes`], but returns how many the bulkhead refused.
async fn offer<F>(rate: u32, seconds: u32, call: impl FnMut() -> F) -> usize
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let refused =
        |outcome: &&Outcome| matches!(outcome, Err(Fault::Rejected(it)) if it.kind() == RejectionKind::BulkheadFull);
    outcomes(rate, seconds, call).await.iter().filter(refused).count()
}

async fn load(policy: &Policy, server: &Server, rate: u32, seconds: u32) -> usize {
    offer(rate, seconds, || policy.run_once(server.clone().answer())).await
}

fn build(registry: &Registry, bulkhead: Bulkhead) -> Policy {
    Policy::builder("db").bulkhead(bulkhead).build_in(registry).unwrap()
}

fn adaptive() -> (Registry, Policy) {
    let registry = Registry::new();
    let policy = build(&registry, Bulkhead::new().adaptive(true));
    (registry, policy)
}

fn limit(registry: &Registry) -> u32 {
    registry.snapshot().bulkheads.iter().find(|bulkhead| bulkhead.name == "db").unwrap().limit
}

/// From half of the workers, as while it measures the unloaded latency, to twice as many.
#[track_caller]
fn assert_near(registry: &Registry, workers: u32) {
    let limit = limit(registry);
    assert!((workers / 2..=2 * workers).contains(&limit), "a limit of {limit} for {workers} workers");
}

#[tokio::test(start_paused = true)]
async fn the_attribute_finds_the_capacity_of_a_server_that_is_overloaded_from_the_start() {
    #[resilient(bulkhead(name = "db", adaptive = true))]
    async fn query(server: Server) -> Outcome {
        server.answer().await
    }
    let (guard, server) = (isolate(), Server::new(10));
    offer(250, 20, || query(server.clone())).await;
    assert_near(guard.registry(), 10);
}

#[tokio::test(start_paused = true)]
async fn the_limit_follows_the_capacity_down_and_up() {
    let (registry, policy) = adaptive();
    for workers in [20, 5, 30] {
        load(&policy, &Server::new(workers), 500, 20).await;
        assert_near(&registry, workers as u32);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_overloaded_from_the_start_is_kept_busy_while_its_capacity_is_found() {
    let (_registry, policy) = adaptive();
    let answered = 250 * 12 - load(&policy, &Server::new(10), 250, 12).await;
    assert!(answered >= 100 * 12 * 9 / 10, "{answered}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_become_slower_keeps_its_limit() {
    let (registry, policy) = adaptive();
    load(&policy, &Server::new(20), 500, 10).await;
    load(&policy, &Server { latency: ms(400), ..Server::new(20) }, 100, 60).await;
    assert_near(&registry, 20);
}

#[tokio::test(start_paused = true)]
async fn the_limit_returns_to_the_ceiling_after_an_overload() {
    let ((registry, policy), server) = (adaptive(), Server::new(10));
    assert!(load(&policy, &server, 250, 20).await > 0);
    assert_eq!(load(&policy, &server, 50, 20).await, 0);
    assert_eq!(limit(&registry), 100);
}

#[tokio::test(start_paused = true)]
async fn latency_alone_refuses_nothing_while_the_ceiling_is_not_reached() {
    let (registry, policy) = adaptive();
    let mut rng = fastrand::Rng::with_seed(1);
    for slowest in [1, 20, 1000, 5] {
        let mut latency = || ms(if rng.bool() { 1 } else { rng.u64(..=slowest) });
        let call = || policy.run_once(Server { latency: latency(), ..Server::new(1) }.answer());
        assert_eq!(offer(200, 10, call).await, 0);
        assert_eq!(limit(&registry), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn bursts_that_fit_the_queue_are_not_refused() {
    let ((_registry, policy), server) = (adaptive(), Server::new(1000));
    for _ in 0..20 {
        let burst: JoinSet<Outcome> = (0..150).map(|_| policy.run_once(server.clone().answer())).collect();
        assert!(burst.join_all().await.iter().all(Result::is_ok));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_take_no_time_leave_the_limit_at_the_ceiling_and_able_to_adapt() {
    let (registry, policy) = adaptive();
    calls(&policy, 2000, Ok(())).await;
    assert_eq!(limit(&registry), 100);
    load(&policy, &Server::new(10), 250, 30).await;
    assert_near(&registry, 10);
}

#[tokio::test(start_paused = true)]
async fn failures_and_hints_cut_the_limit_until_calls_succeed_again() {
    for fault in [TRANSIENT, hinted(secs(1))] {
        let ((registry, policy), server) = (adaptive(), Server::new(100));
        calls(&policy, 2000, Err(fault)).await;
        assert_eq!(limit(&registry), 1);
        load(&policy, &server, 100, 30).await;
        assert_eq!(load(&policy, &server, 100, 5).await, 0);
        assert_eq!(limit(&registry), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_its_excess_calls_is_kept_busy_and_spared_most_of_them() {
    for workers in [5, 10, 20, 25, 35, 40] {
        let ((_registry, policy), server) = (adaptive(), Server::new(workers));
        let call = || policy.run_once(server.clone().answer_or_fail());
        load(&policy, &Server::new(100), 500, 3).await;
        offer(500, 3, call).await;
        let outcomes = outcomes(500, 10, call).await;
        let [answered, failed] = [Ok(()), Err(TRANSIENT)].map(|kind| outcomes.iter().filter(|it| **it == kind).count());
        let capacity = workers * 10 * 10;
        assert!(answered >= capacity * 8 / 10 && failed < (500 * 10 - capacity) / 2, "{workers}: {answered}, {failed}");
    }
}

#[tokio::test(start_paused = true)]
async fn within_seconds_of_an_outages_end_the_earlier_traffic_gets_through() {
    let ((registry, policy), server) = (adaptive(), Server::new(100));
    load(&policy, &server, 500, 3).await;
    offer(500, 3, || policy.run_once(Server::new(0).answer_or_fail())).await;
    assert_eq!(limit(&registry), 1);
    load(&policy, &server, 500, 5).await;
    assert_eq!(load(&policy, &server, 500, 3).await, 0);
}

#[tokio::test(start_paused = true)]
async fn errors_that_creep_up_under_a_steady_load_refuse_nothing() {
    let ((_registry, policy), mut rng, mut made) = (adaptive(), fastrand::Rng::with_seed(1), 0);
    // From none to 40% of the calls.
    let call = || {
        made += 1;
        policy.run_once(Server::new(usize::from(rng.u32(..20_000) > made)).answer_or_fail())
    };
    assert_eq!(offer(500, 16, call).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_under_a_low_limit_does_not_block_the_rest_for_good() {
    let ((registry, policy), server) = (adaptive(), Server::new(100));
    calls(&policy, 2000, Err(TRANSIENT)).await;
    let hung = Parked::new(&policy).await;
    assert!(hung.has_started() && limit(&registry) == 1);
    load(&policy, &server, 100, 30).await;
    assert_eq!(load(&policy, &server, 100, 5).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_mistakes_do_not_cut_the_limit() {
    let (registry, policy) = adaptive();
    calls(&policy, 2000, Err(PERMANENT)).await;
    assert_eq!(limit(&registry), 100);
}

#[tokio::test(start_paused = true)]
async fn errors_in_light_traffic_do_not_cut_the_limit() {
    let (registry, policy) = adaptive();
    for _ in 0..200 {
        calls(&policy, 2, Ok(())).await;
        calls(&policy, 1, Err(TRANSIENT)).await;
        assert_eq!(limit(&registry), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn timeouts_cut_the_limit() {
    let registry = Registry::new();
    let policy = Policy::builder("db").bulkhead(Bulkhead::new().adaptive(true)).timeout(ms(100));
    load(&policy.build_in(&registry).unwrap(), &Server::new(0), 200, 20).await;
    assert_eq!(limit(&registry), 1);
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_the_ceiling_and_can_change_while_calls_run() {
    let (registry, server) = (Registry::new(), Server::new(1000));
    for ceiling in [8, 30, 4] {
        let policy = build(&registry, Bulkhead::new().adaptive(true).concurrency(ceiling));
        let mut busiest = 0;
        offer(500, 10, || {
            busiest = busiest.max(1000 - server.workers.available_permits());
            policy.run_once(server.clone().answer())
        })
        .await;
        assert_eq!(busiest, ceiling as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_keeps_the_limit_that_was_found_and_can_turn_adapting_on_and_off() {
    let (registry, server) = (Registry::new(), Server::new(10));
    let policy = build(&registry, Bulkhead::new());
    load(&policy, &server, 250, 10).await;
    assert_eq!(limit(&registry), 100);

    build(&registry, Bulkhead::new().adaptive(true));
    load(&policy, &server, 250, 20).await;
    assert_near(&registry, 10);

    let found = limit(&registry);
    build(&registry, Bulkhead::new().adaptive(true).concurrency(500));
    assert_eq!(limit(&registry), found);

    build(&registry, Bulkhead::new());
    assert_eq!(limit(&registry), 100);
}

#[tokio::test(start_paused = true)]
async fn the_file_turns_adapting_on_and_off() {
    let (registry, server) = (Registry::new(), Server::new(10));
    let policy = build(&registry, Bulkhead::named("db"));
    registry.apply(Config::from_toml("[bulkheads.db]\nadaptive = true").unwrap()).unwrap();
    load(&policy, &server, 250, 20).await;
    assert_near(&registry, 10);

    registry.apply(Config::from_toml("").unwrap()).unwrap();
    assert_eq!(limit(&registry), 100);
}
