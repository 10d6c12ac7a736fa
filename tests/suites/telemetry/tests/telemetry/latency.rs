//! The opt-in histogram: each call is timed once, from its first poll to its end.

use std::future::{pending, ready};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use resilience::{Bulkhead, Hedge, Policy, Registry, Retry, resilient};
use tests::{Fault, Outcome, TRANSIENT, calls, ms, secs};
use tokio::time::{sleep, timeout};

use crate::{backends, fragile};

fn measuring(builder: resilience::PolicyBuilder) -> (Registry, Policy) {
    let registry = Registry::new();
    registry.measure_latency();
    let policy = builder.build_in(&registry).unwrap();
    (registry, policy)
}

/// The calls of the policy `p` that were timed, and their sum.
fn timed(registry: &Registry) -> (u64, Duration) {
    let latency = registry.snapshot().policy("p").unwrap().latency.clone().unwrap();
    (latency.count(), latency.sum())
}

async fn takes(time: Duration, outcome: Outcome) -> Outcome {
    sleep(time).await;
    outcome
}

#[tokio::test(start_paused = true)]
async fn it_is_off_until_asked_for_and_then_covers_policies_that_are_in_use() {
    let (registry, other) = (Registry::new(), Registry::new());
    let (policy, _) = (fragile(&registry, "p"), fragile(&other, "p"));
    calls(&policy, 3, Ok(())).await;
    assert!(backends::scrape(&registry)().0.keys().all(|(name, _)| !name.contains("duration")));

    registry.measure_latency();
    policy.run(|| takes(ms(7), Ok(()))).await.unwrap();
    registry.measure_latency();
    assert_eq!(timed(&registry), (1, ms(7)));
    assert_eq!(other.snapshot().policies[0].latency, None);
}

#[tokio::test(start_paused = true)]
async fn an_annotated_function_is_timed() {
    #[resilient(retry)]
    async fn fetch() -> Result<(), Fault> {
        takes(ms(40), Ok(())).await
    }
    fetch().await.unwrap();
    resilience::registry().measure_latency();
    fetch().await.unwrap();
    let policy = resilience::registry().snapshot().policies.into_iter().find(|policy| policy.name.ends_with("fetch"));
    assert_eq!(policy.unwrap().latency.unwrap().sum(), ms(40));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_includes_its_bound() {
    let (registry, policy) = measuring(Policy::builder("p"));
    for time in [ms(0), ms(100), ms(101), secs(61)] {
        policy.run(|| takes(time, Ok(()))).await.unwrap();
    }
    let latency = registry.snapshot().policies[0].latency.clone().unwrap();
    let filled: Vec<_> = latency.buckets().filter(|&(_, calls)| calls > 0).collect();
    assert_eq!(filled, [(Some(ms(1)), 1), (Some(ms(100)), 1), (Some(ms(250)), 1), (None, 1)]);
}

#[tokio::test(start_paused = true)]
async fn attempts_and_backoff_count_but_not_the_time_before_the_first_poll_or_in_the_fallback() {
    let (registry, policy) = measuring(Policy::builder("p").retry(Retry::new().max(1).delay(ms(100)).jitter(0.0)));
    drop(policy.run(pending::<Outcome>));
    let call = policy.run(|| takes(ms(20), Err(TRANSIENT))).fallback(|_| takes(secs(1), Ok(())));
    sleep(secs(5)).await;
    call.await.unwrap();
    assert_eq!(timed(&registry), (1, ms(140)));
}

#[tokio::test(start_paused = true)]
async fn queued_refused_and_cancelled_calls_are_timed() {
    let (registry, policy) = measuring(Policy::builder("p").bulkhead(Bulkhead::new().concurrency(1).queue(1)));
    let call = || policy.run(|| takes(ms(10), Ok(())));
    let (_, _, refused) = tokio::join!(call(), call(), call());
    assert!(refused.is_err());
    assert_eq!(timed(&registry), (3, ms(30)));
    timeout(ms(4), call()).await.unwrap_err();
    assert_eq!(timed(&registry), (4, ms(34)));
}

#[tokio::test(start_paused = true)]
async fn a_hedged_call_is_timed_once_from_its_first_attempt() {
    let (registry, policy) = measuring(Policy::builder("p").hedge(Hedge::new().after(ms(50)).max(2)));
    let mut times = [secs(9), ms(70), secs(9)].into_iter();
    policy.run(|| takes(times.next().unwrap(), Ok(()))).await.unwrap();
    assert_eq!(timed(&registry), (1, ms(120)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_timed_to_its_last_item() {
    let (registry, policy) = measuring(Policy::builder("p"));
    let items = policy.stream(|| ready(Ok::<_, Fault>(stream::iter(0..3).then(|_| takes(ms(10), Ok(()))))));
    assert_eq!(items.count().await, 3);
    assert_eq!(timed(&registry), (1, ms(30)));
}

#[test]
fn a_timed_call_allocates_nothing() {
    let (registry, policy) = measuring(Policy::builder("p").circuit("p"));
    let run = || calls(&policy, 100, Ok(())).now_or_never().unwrap();
    run();
    assert_eq!(allocation_counter::measure(run).count_total, 0);
    assert_eq!(timed(&registry).0, 200);
}

#[tokio::test(start_paused = true)]
async fn every_backend_has_a_histogram_with_the_exact_buckets_and_sum_however_often_it_is_read() {
    let (registry, policy) = measuring(Policy::builder("p"));
    let mut backends = backends::all(&registry);
    for times in [&[3, 4, 5, 70][..], &[], &[0, 6, 100, 61_000]] {
        for time in times {
            policy.run(|| takes(ms(*time), Ok(()))).await.unwrap();
        }
        backends.iter_mut().for_each(|backend| drop(backend()));
    }
    for series in backends.map(|mut backend| backend()) {
        let bucket = |le| series.get("call_duration_seconds_bucket", &[("policy", "p"), ("le", le)]).unwrap();
        assert_eq!(["0.001", "0.005", "0.01", "0.1", "60.0", "+Inf"].map(bucket), [1.0, 4.0, 5.0, 7.0, 7.0, 8.0]);
        assert!((series.get("call_duration_seconds_sum", &[("policy", "p")]).unwrap() - 61.188).abs() < 1e-9);
    }
    let recorder = backends::recorder();
    metrics::with_local_recorder(&recorder, || resilience::telemetry::metrics::Publisher::new(&registry).publish());
    assert!(recorder.handle().render().contains("# TYPE resilience_call_duration_seconds histogram"));
}
