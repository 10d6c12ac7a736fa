//! Plain functions and `policy.blocking`.

mod threads;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use resilience::testing::isolate;
use resilience::{Bulkhead, Circuit, Config, Policy, RateLimit, Registry, RejectionKind, Retry, Verdict, resilient};
use tests::{Fault, Outcome, PERMANENT, TRANSIENT, attempt, call, kind, ms};

/// The most threads that were in [`enter`](Self::enter) at once.
#[derive(Default)]
pub struct Sdk {
    inside: AtomicUsize,
    most: AtomicUsize,
}

impl Sdk {
    fn enter(&self, time: Duration) {
        self.most.fetch_max(self.inside.fetch_add(1, SeqCst) + 1, SeqCst);
        thread::sleep(time);
        self.inside.fetch_sub(1, SeqCst);
    }
}

#[test]
fn a_plain_function_is_retried_from_its_own_arguments_with_no_runtime() {
    #[resilient(circuit, retry(delay = "2ms"), on_retry = |_, retry| log.push(retry.attempt))]
    fn send(mut lines: Vec<u32>, log: &mut Vec<u32>) -> Result<Vec<u32>, Fault> {
        lines.push(attempt());
        if attempt() < 3 {
            Err(TRANSIENT)?;
        }
        Ok(lines)
    }
    let (_isolation, mut log, began) = (isolate(), Vec::new(), Instant::now());
    assert_eq!((send(vec![0], &mut log), log), (Ok(vec![0, 3]), vec![1, 2]));
    assert!(began.elapsed() >= ms(6));
}

#[test]
fn a_plain_method_has_a_key_and_a_fallback_and_may_return_a_borrow() {
    struct Prices(String);
    impl Prices {
        #[resilient(circuit(consecutive_failures = 1, open_for = "1h"), key = shop, fallback = |_| Ok("stale"))]
        fn quote(&self, shop: u32, outcome: Outcome) -> Result<&str, Fault> {
            outcome.map(|()| self.0.as_str())
        }
    }
    let (_isolation, prices) = (isolate(), Prices("fresh".into()));
    assert_eq!(prices.quote(1, Err(PERMANENT)), Err(PERMANENT));
    assert_eq!([prices.quote(1, Err(TRANSIENT)), prices.quote(1, Ok(()))], [Ok("stale"), Ok("stale")]);
    assert_eq!(prices.quote(2, Ok(())), Ok("fresh"));
}

#[test]
fn a_deadline_bounds_the_waits_and_the_body_runs_to_its_end() {
    #[resilient(retry(delay = "1h"), deadline = "20ms")]
    fn slow(outcome: Outcome) -> Outcome {
        assert!(resilience::remaining().is_some_and(|left| left <= ms(20)));
        thread::sleep(ms(30));
        outcome
    }
    let _isolation = isolate();
    assert_eq!([slow(Ok(())), slow(Err(TRANSIENT))], [Ok(()), Err(TRANSIENT)]);
}

#[test]
fn a_file_cannot_give_a_plain_function_a_timeout() {
    #[resilient(policy = "plain", circuit)]
    fn plain() -> Outcome {
        Ok(())
    }
    let isolation = isolate();
    plain().unwrap();
    let error = isolation.registry().apply(Config::from_toml(r#"policies.plain.timeout = "1s""#).unwrap()).unwrap_err();
    assert!(error.to_string().contains("resilience::spawn_blocking"), "{error}");
}

#[test]
fn threads_and_tasks_share_one_bulkhead_and_one_rate_limit() {
    let policy = (Policy::builder("vendor").patience(Duration::MAX))
        .bulkhead(Bulkhead::new().concurrency(2).queue(0))
        .rate_limit(RateLimit::new().rate(500).burst(1));
    let (policy, sdk, began) = (policy.build_in(Registry::new()).unwrap(), Sdk::default(), Instant::now());
    let quote = || -> Outcome {
        sdk.enter(ms(8));
        Ok(())
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..5).for_each(|_| policy.blocking(quote).call().unwrap()));
            scope.spawn(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
                (0..5).for_each(|_| runtime.block_on(policy.run(|| async { quote() })).unwrap());
            });
        }
    });
    assert!(sdk.most.into_inner() == 2 && began.elapsed() >= ms(160));
}

#[tokio::test]
async fn a_circuit_that_async_calls_have_opened_refuses_a_thread_or_wakes_it() {
    let registry = Registry::new();
    let circuit = Circuit::named("vendor").consecutive_failures(1).open_for(tests::HOUR);
    let handler = Policy::builder("handler").circuit(circuit).build_in(&registry).unwrap();
    let worker = Policy::builder("worker").circuit("vendor").patience(Duration::MAX).build_in(&registry).unwrap();
    let _ = call(&handler, Err(TRANSIENT)).await;
    assert_eq!(kind(handler.blocking(|| Ok::<_, Fault>(())).call()), RejectionKind::CircuitOpen);
    let job = thread::spawn(move || worker.blocking(|| Ok::<_, Fault>(7)).call());
    while registry.snapshot().policy("worker").unwrap().patient_waiters == 0 {
        thread::yield_now();
    }
    registry.reset_all();
    assert_eq!(job.join().unwrap(), Ok(7));
}

#[test]
fn the_builder_has_every_hook() {
    let policy = Policy::builder("vendor")
        .retry(Retry::new().max(1).delay(ms(1)))
        .rate_limit(RateLimit::new().rate(2).per(tests::HOUR));
    let (policy, mut seen) = (policy.build_in(Registry::new()).unwrap(), Vec::new());
    let mut quote = |key: &str, cost| {
        (policy.blocking(|| Err::<String, _>("down".to_owned())).key(key).cost(cost))
            .classify(|_| Verdict::transient())
            .on_reject(|rejection| rejection.kind().as_str().to_owned())
            .on_retry(|error, _| seen.push(error.clone()))
            .fallback(Ok)
            .call()
    };
    assert_eq!([quote("a", 1), quote("b", 2)], [Ok("down".into()), Ok("rate_limited".into())]);
    assert_eq!(seen, ["down", "down"]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_on_a_paused_clock_and_on_the_runtimes_only_thread() {
    #[resilient(retry(delay = "2ms"))]
    fn flaky() -> Result<u32, Fault> {
        if attempt() < 3 { Err(TRANSIENT) } else { Ok(attempt()) }
    }
    let _isolation = isolate();
    assert_eq!(flaky(), Ok(3));
    assert_eq!(Retry::new().delay(ms(2)).blocking(|| Err::<(), _>(attempt())).call(), Err(4));
}
