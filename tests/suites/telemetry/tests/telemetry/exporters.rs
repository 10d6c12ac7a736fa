//! The metrics, as each backend shows them.

use std::future::{pending, ready};
use std::time::Duration;

use futures_util::FutureExt;
use opentelemetry_sdk::metrics::Temporality;
use resilience::telemetry::metrics::Publisher;
use resilience::{Bulkhead, Circuit, CircuitState, Hedge, Policy, RateLimit, Registry, Retry};
use tests::{Outcome, PERMANENT, Parked, TRANSIENT, call, calls, let_tasks_run, ms, secs};

use crate::backends::{self, Series};
use crate::{AWKWARD_NAMES, BAD_FILE, GOOD_FILE, fragile, reload, stranded};

#[test]
fn counts_are_exact_after_a_threaded_run_that_is_scraped_meanwhile() {
    // More threads than there are stripes to own, on a small machine.
    const THREADS: u32 = 12;
    const ROUNDS: u32 = 500;
    let registry = Registry::new();
    registry.measure_latency();
    let retry = Retry::new().max(2).delay(Duration::ZERO).budget(false);
    let policy = Policy::builder("p").retry(retry).bulkhead(Bulkhead::new()).build_in(&registry).unwrap();
    let shut = fragile(&registry, "shut");
    registry.circuit("shut").unwrap().force_open();
    let mut backends = backends::all(&registry);

    let work = || {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            for _ in 0..ROUNDS {
                calls(&policy, 3, Ok(())).await;
                calls(&policy, 1, Err(TRANSIENT)).await;
                calls(&policy, 1, Err(PERMANENT)).await;
                assert_eq!(policy.run(pending::<Outcome>).now_or_never(), None);
                shut.run(|| ready(Outcome::Ok(()))).fallback(|_| ready(Ok(()))).await.unwrap();
            }
        });
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
        while !workers.iter().all(|worker| worker.is_finished()) {
            backends.iter_mut().for_each(|backend| drop(backend()));
        }
    });

    let each = |times: u32| Some(f64::from(times * THREADS * ROUNDS));
    let (p, shut) = (("policy", "p"), ("policy", "shut"));
    for series in backends.map(|mut backend| backend()) {
        let outcomes = ["succeeded", "failed", "cancelled", "rejected"].map(|outcome| series.calls("p", outcome));
        assert_eq!(outcomes, [each(3), each(2), each(1), each(0)]);
        assert_eq!(series.get("attempts_total", &[p]), each(8));
        assert_eq!(series.get("retries_total", &[p]), each(2));
        assert_eq!(series.get("retries_stopped_total", &[p, ("reason", "exhausted")]), each(1));
        assert_eq!(series.get("call_duration_seconds_count", &[p]), each(6));
        assert_eq!(series.get("call_duration_seconds_bucket", &[p, ("le", "+Inf")]), each(6));
        assert_eq!(series.get("bulkhead_in_flight", &[("name", "p")]), Some(0.0));
        assert_eq!(series.calls("shut", "rejected"), each(1));
        assert_eq!(series.get("rejections_total", &[shut, ("reason", "circuit_open")]), each(1));
        assert_eq!(series.get("fallbacks_total", &[shut]), each(1));
    }
}

#[tokio::test(start_paused = true)]
async fn every_backend_shows_the_same_series_with_the_values_of_the_moment() {
    let registry = Registry::new();
    registry.measure_latency();
    let build = |builder: resilience::PolicyBuilder| builder.build_in(&registry).unwrap();
    let slow = build(Policy::builder("slow").hedge(Hedge::new().after(ms(10))).timeout(ms(300)));
    slow.run(pending::<Outcome>).await.unwrap_err();
    calls(&fragile(&registry, "down"), 1, Err(TRANSIENT)).await;
    let db = build(Policy::builder("db").bulkhead(Bulkhead::new().concurrency(2)));
    let limit = RateLimit::new().rate(1).burst(5).max_wait(secs(9));
    let (quota, spent) =
        (build(Policy::builder("quota").rate_limit(limit)), build(Policy::builder("spent").rate_limit(limit)));
    calls(&quota, 2, Ok(())).await;
    calls(&spent, 5, Ok(())).await;
    let _held = [Parked::new(&db).await, Parked::new(&db).await, Parked::new(&db).await, Parked::new(&spent).await];

    let [series, others @ ..] = backends::all(&registry).map(|mut backend| backend().of_timed_policies());
    others.iter().for_each(|other| assert_eq!(*other, series));
    for (name, label, value) in [
        ("hedges_total", ("policy", "slow"), 1.0),
        ("timeouts_total", ("policy", "slow"), 2.0),
        ("retry_budget", ("policy", "slow"), 99.0),
        ("call_duration_seconds_sum", ("policy", "slow"), 0.31),
        ("circuit_state_changes_total", ("name", "down"), 1.0),
        ("bulkhead_in_flight", ("name", "db"), 2.0),
        ("bulkhead_queued", ("name", "db"), 1.0),
        ("bulkhead_limit", ("name", "db"), 2.0),
        ("rate_limit_tokens", ("name", "quota"), 3.0),
        ("rate_limit_queued", ("name", "spent"), 1.0),
    ] {
        assert_eq!(series.get(name, &[label]), Some(value), "{name}");
    }
    let bucket = |le| series.get("call_duration_seconds_bucket", &[("policy", "slow"), ("le", le)]).unwrap();
    assert_eq!(["0.25", "0.5", "60.0"].map(bucket), [0.0, 1.0, 1.0]);
    let state =
        |state: CircuitState| series.get("circuit_state", &[("name", "down"), ("state", state.as_str())]).unwrap();
    assert_eq!(CircuitState::ALL.map(state), [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_eq!(series.get("redis_reachable", &[]), None);
    assert_eq!(series.get("circuit_in_sync", &[("name", "down")]), None);
}

#[tokio::test(start_paused = true)]
async fn keys_are_counted_and_never_become_labels() {
    let registry = Registry::new();
    let policy = Policy::builder("p").circuit(Circuit::new().consecutive_failures(1)).bulkhead(Bulkhead::new());
    let policy = policy.rate_limit(RateLimit::new().rate(5)).build_in(&registry).unwrap();
    calls(&policy, 1, Err(tests::CONFLICT)).await;
    let before = backends::scrape(&registry)().0.len();
    for tenant in 0..100 {
        let outcome = if tenant < 30 { Err(TRANSIENT) } else { Ok(()) };
        let _ = policy.run(|| ready(outcome.clone())).key(format!("tenant-{tenant}")).await;
    }
    for series in backends::all(&registry).map(|mut backend| backend()) {
        assert_eq!((series.0.len(), series.mentioning("tenant")), (before, 0));
        let keys = |state| series.get("circuit_keys", &[("name", "p"), ("state", state)]);
        assert_eq!([keys("open"), keys("closed")], [Some(30.0), Some(70.0)]);
        assert_eq!(
            ["bulkhead_keys", "rate_limit_keys"].map(|name| series.get(name, &[("name", "p")])),
            [Some(100.0); 2]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_removed_policys_series_go_away_though_a_handle_is_left() {
    let registry = Registry::new();
    registry.measure_latency();
    let (gone, _kept) = (fragile(&registry, "gone"), fragile(&registry, "kept"));
    calls(&gone, 1, Err(TRANSIENT)).await;
    let [mut scrape, mut client, mut otel, _] = backends::all(&registry);
    let mut backends = [&mut scrape, &mut client, &mut otel];
    backends.iter_mut().for_each(|backend| assert_eq!(backend().calls("gone", "failed"), Some(1.0)));

    assert!(registry.remove("gone"));
    // The OpenTelemetry SDK keeps a histogram's series.
    for (series, left) in backends.map(|backend| backend()).into_iter().zip([0, 0, 17]) {
        assert_eq!(series.mentioning("gone"), left);
        assert_eq!(series.calls("kept", "failed"), Some(0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_facade_which_cannot_drop_a_series_does_not_show_a_removed_circuit_as_open() {
    let registry = Registry::new();
    calls(&fragile(&registry, "gone"), 1, Err(TRANSIENT)).await;
    let mut facade = backends::facade(&registry);
    let open = [("name", "gone"), ("state", "open")];
    assert_eq!(facade().get("circuit_state", &open), Some(1.0));
    registry.remove("gone");
    assert_eq!((facade().get("circuit_state", &open), facade().calls("gone", "failed")), (Some(0.0), Some(1.0)));
}

#[test]
fn a_policy_that_is_defined_anew_between_readings_makes_no_counter_fall_or_stall() {
    let registry = Registry::new();
    // On a thread of its own, since a thread keeps its last few plans, and so their counts, alive.
    let define_and_call = |count| {
        let work = || calls(&fragile(&registry, "p"), count, Ok(())).now_or_never().unwrap();
        std::thread::scope(|scope| scope.spawn(work).join().unwrap());
    };
    let mut backends = [backends::otel(&registry, Temporality::Delta), backends::facade(&registry)];
    let mut read = || backends.each_mut().map(|backend| backend().calls("p", "succeeded").unwrap());
    define_and_call(10);
    assert_eq!(read(), [10.0, 10.0]);
    registry.remove("p");
    define_and_call(3);
    assert_eq!(registry.snapshot().policies[0].calls, 3);
    assert_eq!(read(), [3.0, 13.0]);
    assert_eq!(read(), [0.0, 13.0]);
    registry.remove("p");
    define_and_call(50);
    assert_eq!(read(), [50.0, 63.0]);
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_comes_back_with_its_counts_is_not_counted_twice() {
    let registry = Registry::new();
    let mut backends = [backends::otel(&registry, Temporality::Delta), backends::facade(&registry)];
    let mut read = || backends.each_mut().map(|backend| backend().calls("p", "succeeded"));
    let handle = fragile(&registry, "p");
    calls(&handle, 10, Ok(())).await;
    assert_eq!(read(), [Some(10.0); 2]);
    registry.remove("p");
    assert_eq!(read(), [None, Some(10.0)]);
    calls(&fragile(&registry, "p"), 2, Ok(())).await;
    assert_eq!(registry.snapshot().policies[0].calls, 12);
    assert_eq!(read(), [Some(2.0), Some(12.0)]);
}

#[test]
fn the_limits_that_the_guide_gives_for_other_crates_hold() {
    let registry = Registry::new();
    let odd = r#"a\"b\\c"#;
    fragile(&registry, odd);
    assert_eq!(backends::all(&registry).map(|mut backend| backend().mentioning(odd)), [38, 38, 38, 0]);

    let mut otel = backends::otel(&registry, Temporality::Cumulative);
    let mut overflows = || otel().0.keys().any(|(_, labels)| labels.contains_key("otel.metric.overflow"));
    (1..285).for_each(|number| drop(fragile(&registry, &number.to_string())));
    assert!(!overflows());
    fragile(&registry, "one more");
    assert!(overflows());
}

#[tokio::test(start_paused = true)]
async fn a_publisher_that_ran_before_the_recorder_was_installed_loses_nothing() {
    let registry = Registry::new();
    let policy = fragile(&registry, "p");
    calls(&policy, 4, Ok(())).await;
    tokio::spawn(Publisher::new(&registry).publish_every(secs(5)));
    let_tasks_run().await;

    let recorder = backends::recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    calls(&policy, 1, Ok(())).await;
    tokio::time::sleep(secs(11)).await;
    let text = recorder.handle().render();
    assert_eq!(Series::parse(&text).calls("p", "succeeded"), Some(5.0));
    assert!(text.contains("# HELP resilience_calls_total Calls that have ended"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn awkward_names_stay_text() {
    let registry = Registry::new();
    for name in AWKWARD_NAMES {
        call(&fragile(&registry, name), Ok(())).await.unwrap();
    }
    for series in backends::all(&registry).map(|mut backend| backend()) {
        AWKWARD_NAMES.iter().for_each(|name| assert_eq!(series.calls(name, "succeeded"), Some(1.0), "{name:?}"));
    }
}

#[tokio::test]
async fn a_fleet_without_redis_shows_as_unreachable_and_out_of_sync() {
    let registry = stranded().await;
    let mut backends = backends::all(&registry);
    let search = [("name", "search")];
    for series in backends.each_mut().map(|backend| backend()) {
        assert_eq!(series.get("redis_reachable", &[]), Some(0.0));
        assert_eq!(["circuit_in_sync", "rate_limit_in_sync"].map(|name| series.get(name, &search)), [Some(0.0); 2]);
    }
    registry.remove("search");
    let [.., facade] = &mut backends;
    assert!(facade().get("circuit_in_sync", &search).unwrap().is_nan());
}

#[test]
fn reloads_are_counted_and_a_refused_one_shows_until_a_good_one() {
    let registry = Registry::new();
    fragile(&registry, "p");
    let mut backends = backends::all(&registry);
    for (text, expected) in [(GOOD_FILE, [1.0, 0.0, 1.0]), (BAD_FILE, [1.0, 1.0, 0.0]), (GOOD_FILE, [2.0, 1.0, 1.0])] {
        reload(&registry, text);
        for series in backends.each_mut().map(|backend| backend()) {
            let [applied, failed] =
                ["applied", "failed"].map(|outcome| series.get("reloads_total", &[("outcome", outcome)]));
            assert_eq!([applied, failed, series.get("last_reload_successful", &[])], expected.map(Some));
        }
    }
}

/// Allocations stand in for time, which a busy machine would blur.
#[test]
fn the_work_of_a_scrape_is_in_proportion_to_the_policies() {
    let [small, large] = [1_000, 10_000].map(|policies| {
        let registry = Registry::new();
        (0..policies).for_each(|number| drop(fragile(&registry, &format!("p{number:05}"))));
        let mut text = String::new();
        let work = allocation_counter::measure(|| text = resilience::telemetry::prometheus::scrape(&registry));
        assert_eq!(text.matches("\nresilience_attempts_total{").count(), policies);
        (work.count_total, work.bytes_total)
    });
    assert!(large.0 <= 11 * small.0 && large.1 <= 20 * small.1, "{small:?} {large:?}");
}

#[tokio::test(start_paused = true)]
async fn an_attempt_counts_as_stalled_from_stall_after_until_it_ends_or_is_dropped() {
    let registry = Registry::new();
    let policy = Policy::builder("p").circuit(Circuit::new()).build_in(&registry).unwrap();
    calls(&policy, 1, Ok(())).await;
    let hung = [Parked::new(&policy).await, Parked::new(&policy).await];
    let stalled = || backends::scrape(&registry)().get("stalled", &[("policy", "p")]).unwrap();
    for second in 1..=7 {
        tokio::time::sleep(secs(1)).await;
        Parked::new(&policy).await.finish(Ok(())).await.unwrap();
        assert!(second >= 5 || stalled() == 0.0);
    }
    assert_eq!(stalled(), 2.0);
    let [answered, dropped] = hung;
    answered.finish(Ok(())).await.unwrap();
    assert_eq!(stalled(), 1.0);
    dropped.cancel().await;
    assert_eq!(stalled(), 0.0);
}
