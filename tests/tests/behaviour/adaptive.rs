//! The adaptive bulkhead, before a server with a fixed number of workers. `examples/simulation` measures how well it does.

use std::sync::Arc;
use std::time::Duration;

use resilience::testing::isolate;
use resilience::{Bulkhead, Config, Policy, Registry, RejectionKind, resilient};
use tests::{Fault, Outcome, PERMANENT, Subject, TRANSIENT, both, hinted, ms, secs};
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

async fn load(subject: &Subject, server: &Server, rate: u32, seconds: u32) -> usize {
    offer(rate, seconds, || subject.once(server.clone().answer())).await
}

fn build(registry: &Registry, bulkhead: Bulkhead) -> Subject {
    Subject::built(Policy::builder("db").bulkhead(bulkhead), registry)
}

fn adaptive() -> Subject {
    build(&Registry::new(), Bulkhead::new().adaptive(true))
}

fn limit(subject: &Subject) -> u32 {
    subject.slots().limit
}

/// From half of the workers, as while it measures the unloaded latency, to twice as many.
#[track_caller]
fn assert_near(limit: u32, workers: u32) {
    assert!((workers / 2..=2 * workers).contains(&limit), "a limit of {limit} for {workers} workers");
}

both!(
    #[policy(bulkhead(adaptive = true))]
    async fn the_limit_follows_the_capacity_down_and_up(subject: Subject) {
        for workers in [20, 5, 30] {
            load(&subject, &Server::new(workers), 500, 20).await;
            assert_near(limit(&subject), workers as u32);
        }
    }

    #[policy(bulkhead(adaptive = true))]
    async fn a_server_that_is_overloaded_from_the_start_is_kept_busy_while_its_capacity_is_found(subject: Subject) {
        let answered = 250 * 12 - load(&subject, &Server::new(10), 250, 12).await;
        assert!(answered >= 100 * 12 * 9 / 10, "{answered}");
    }

    #[policy(bulkhead(adaptive = true))]
    async fn a_server_that_has_become_slower_keeps_its_limit(subject: Subject) {
        load(&subject, &Server::new(20), 500, 10).await;
        load(&subject, &Server { latency: ms(400), ..Server::new(20) }, 100, 60).await;
        assert_near(limit(&subject), 20);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn the_limit_returns_to_the_ceiling_after_an_overload(subject: Subject) {
        let server = Server::new(10);
        assert!(load(&subject, &server, 250, 20).await > 0);
        assert_eq!(load(&subject, &server, 50, 20).await, 0);
        assert_eq!(limit(&subject), 100);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn latency_alone_refuses_nothing_while_the_ceiling_is_not_reached(subject: Subject) {
        let mut rng = fastrand::Rng::with_seed(1);
        for slowest in [1, 20, 1000, 5] {
            let mut latency = || ms(if rng.bool() { 1 } else { rng.u64(..=slowest) });
            let call = || subject.once(Server { latency: latency(), ..Server::new(1) }.answer());
            assert_eq!(offer(200, 10, call).await, 0);
            assert_eq!(limit(&subject), 100);
        }
    }

    #[policy(bulkhead(adaptive = true))]
    async fn bursts_that_fit_the_queue_are_not_refused(subject: Subject) {
        let server = Server::new(1000);
        for _ in 0..20 {
            let burst: JoinSet<Outcome> = (0..150).map(|_| subject.once(server.clone().answer())).collect();
            assert!(burst.join_all().await.iter().all(Result::is_ok));
        }
    }

    #[policy(bulkhead(adaptive = true))]
    async fn calls_that_take_no_time_leave_the_limit_at_the_ceiling_and_able_to_adapt(subject: Subject) {
        subject.calls(2000, Ok(())).await;
        assert_eq!(limit(&subject), 100);
        load(&subject, &Server::new(10), 250, 30).await;
        assert_near(limit(&subject), 10);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn within_seconds_of_an_outages_end_the_earlier_traffic_gets_through(subject: Subject) {
        let server = Server::new(100);
        load(&subject, &server, 500, 3).await;
        offer(500, 3, || subject.once(Server::new(0).answer_or_fail())).await;
        assert_eq!(limit(&subject), 1);
        load(&subject, &server, 500, 5).await;
        assert_eq!(load(&subject, &server, 500, 3).await, 0);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn errors_that_creep_up_under_a_steady_load_refuse_nothing(subject: Subject) {
        let (mut rng, mut made) = (fastrand::Rng::with_seed(1), 0);
        // From none to 40% of the calls.
        let call = || {
            made += 1;
            subject.once(Server::new(usize::from(rng.u32(..20_000) > made)).answer_or_fail())
        };
        assert_eq!(offer(500, 16, call).await, 0);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn a_call_that_hangs_under_a_low_limit_does_not_block_the_rest_for_good(subject: Subject) {
        let server = Server::new(100);
        subject.calls(2000, Err(TRANSIENT)).await;
        let hung = subject.park().await;
        assert!(hung.has_started() && limit(&subject) == 1);
        load(&subject, &server, 100, 30).await;
        assert_eq!(load(&subject, &server, 100, 5).await, 0);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn the_callers_own_mistakes_do_not_cut_the_limit(subject: Subject) {
        subject.calls(2000, Err(PERMANENT)).await;
        assert_eq!(limit(&subject), 100);
    }

    #[policy(bulkhead(adaptive = true))]
    async fn errors_in_light_traffic_do_not_cut_the_limit(subject: Subject) {
        for _ in 0..200 {
            subject.calls(2, Ok(())).await;
            subject.calls(1, Err(TRANSIENT)).await;
            assert_eq!(limit(&subject), 100);
        }
    }

    #[policy(bulkhead(adaptive = true), timeout = "100ms")]
    async fn timeouts_cut_the_limit(subject: Subject) {
        load(&subject, &Server::new(0), 200, 20).await;
        assert_eq!(limit(&subject), 1);
    }
);

#[tokio::test(start_paused = true)]
async fn the_attribute_finds_the_capacity_of_a_server_that_is_overloaded_from_the_start() {
    #[resilient(bulkhead(name = "db", adaptive = true))]
    async fn query(server: Server) -> Outcome {
        server.answer().await
    }
    let (guard, server) = (isolate(), Server::new(10));
    offer(250, 20, || query(server.clone())).await;
    assert_near(guard.registry().snapshot().bulkhead("db").unwrap().limit, 10);
}

#[tokio::test(start_paused = true)]
async fn failures_and_hints_cut_the_limit_until_calls_succeed_again() {
    for fault in [TRANSIENT, hinted(secs(1))] {
        let subject = adaptive();
        let server = Server::new(100);
        subject.calls(2000, Err(fault)).await;
        assert_eq!(limit(&subject), 1);
        load(&subject, &server, 100, 30).await;
        assert_eq!(load(&subject, &server, 100, 5).await, 0);
        assert_eq!(limit(&subject), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_its_excess_calls_is_kept_busy_and_spared_most_of_them() {
    for workers in [5, 10, 20, 25, 35, 40] {
        let subject = adaptive();
        let server = Server::new(workers);
        let call = || subject.once(server.clone().answer_or_fail());
        load(&subject, &Server::new(100), 500, 3).await;
        offer(500, 3, call).await;
        let outcomes = outcomes(500, 10, call).await;
        let [answered, failed] = [Ok(()), Err(TRANSIENT)].map(|kind| outcomes.iter().filter(|it| **it == kind).count());
        let capacity = workers * 10 * 10;
        assert!(answered >= capacity * 8 / 10 && failed < (500 * 10 - capacity) / 2, "{workers}: {answered}, {failed}");
    }
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_the_ceiling_and_can_change_while_calls_run() {
    let (registry, server) = (Registry::new(), Server::new(1000));
    for ceiling in [8, 30, 4] {
        let subject = build(&registry, Bulkhead::new().adaptive(true).concurrency(ceiling));
        let mut busiest = 0;
        offer(500, 10, || {
            busiest = busiest.max(1000 - server.workers.available_permits());
            subject.once(server.clone().answer())
        })
        .await;
        assert_eq!(busiest, ceiling as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_keeps_the_limit_that_was_found_and_can_turn_adapting_on_and_off() {
    let (registry, server) = (Registry::new(), Server::new(10));
    let subject = build(&registry, Bulkhead::new());
    load(&subject, &server, 250, 10).await;
    assert_eq!(limit(&subject), 100);

    build(&registry, Bulkhead::new().adaptive(true));
    load(&subject, &server, 250, 20).await;
    assert_near(limit(&subject), 10);

    let found = limit(&subject);
    build(&registry, Bulkhead::new().adaptive(true).concurrency(500));
    assert_eq!(limit(&subject), found);

    build(&registry, Bulkhead::new());
    assert_eq!(limit(&subject), 100);
}

#[tokio::test(start_paused = true)]
async fn the_file_turns_adapting_on_and_off() {
    let (registry, server) = (Registry::new(), Server::new(10));
    let subject = build(&registry, Bulkhead::named("db"));
    registry.apply(Config::from_toml("[bulkheads.db]\nadaptive = true").unwrap()).unwrap();
    load(&subject, &server, 250, 20).await;
    assert_near(limit(&subject), 10);

    registry.apply(Config::from_toml("").unwrap()).unwrap();
    assert_eq!(limit(&subject), 100);
}
