//! However an attempt ends, its replica hears of it once and is no longer loaded.

use std::panic::AssertUnwindSafe;
use std::pin::pin;

use futures_util::{FutureExt, StreamExt, stream};
use resilience::report::ReplicaSnapshot;
use resilience::{Hedge, Policy, Registry, Replicas, Retry, resilient};
use tests::{Fault, HOUR, Outcome, PERMANENT, TRANSIENT, ms, secs};
use tokio::time::{sleep, timeout};

use super::{Service, members};

impl Service {
    /// The replica's attempts, failures and load.
    fn counts(&self, name: &str) -> [u64; 3] {
        let replica = self.replica(name);
        [replica.attempts, replica.failures, replica.in_flight]
    }
}

#[tokio::test(start_paused = true)]
async fn the_attribute_credits_each_attempt_with_its_outcome_and_latency() {
    #[resilient(retry, timeout = "1s")]
    async fn get(service: &Service) -> Outcome {
        service.request().await
    }

    let _guard = resilience::testing::isolate();
    let service = Service::in_order("abc");
    service.kill("a");
    service.tell("b", HOUR, Ok(()));
    service.tell("c", ms(40), Ok(()));
    get(&service).await.unwrap();
    assert_eq!(["a", "b", "c"].map(|name| service.counts(name)), [[1, 1, 0], [1, 1, 0], [1, 0, 0]]);
    assert_eq!(service.replica("c").latency, Some(ms(40)));

    service.tell("a", ms(20), Ok(()));
    get(&service).await.unwrap();
    assert_eq!((service.counts("a"), service.replica("a").latency), ([2, 1, 0], Some(ms(20))));
    service.tell("a", ms(0), Err(PERMANENT));
    get(&service).await.unwrap_err();
    assert_eq!((service.counts("a"), service.replica("a").latency), ([3, 1, 0], Some(ms(20))));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_dropped_or_runs_out_of_its_callers_time_is_no_failure() {
    let service = Service::of("a");
    let policy = service.protected();
    service.tell("a", HOUR, Ok(()));
    let mut call = Box::pin(service.call(&policy));
    timeout(ms(5), &mut call).await.unwrap_err();
    assert_eq!(service.counts("a"), [1, 0, 1]);
    drop(call);
    policy.run(|| service.request()).deadline(ms(5)).await.unwrap_err();
    assert_eq!(service.counts("a"), [2, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_failure_and_leaves_nothing_to_the_next_call() {
    let service = Service::in_order("ab");
    let policy = service.protected();
    let body = || async {
        service.replicas.pick()?;
        tests::panics().await
    };
    AssertUnwindSafe(policy.run(body)).catch_unwind().await.unwrap_err();
    assert_eq!(service.counts("a"), [1, 1, 0]);
    service.call(&policy).await.unwrap();
    assert_eq!(service.counts("a"), [2, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn each_hedge_is_credited_to_its_own_replica() {
    let service = Service::in_order("abc");
    service.tell("a", HOUR, Ok(()));
    service.kill("b");
    let policy = service.policy(|policy| policy.hedge(Hedge::new().after(ms(50)).max(2)));
    let mut call = pin!(policy.run(|| service.request()));
    call.as_mut().await.unwrap();
    assert_eq!(["a", "b", "c"].map(|name| service.counts(name)), [[1, 0, 0], [1, 1, 0], [1, 0, 0]]);
    assert_eq!(service.replica("c").latency, Some(ms(10)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_timed_to_its_first_item_and_loads_its_replica_to_its_last() {
    let service = Service::of("a");
    let policy = service.protected();
    for (last, failures) in [(Ok(()), 0), (Err(TRANSIENT), 1)] {
        let open = || async {
            service.request().await?;
            Ok::<_, Fault>(stream::iter([Ok(()), last.clone()]))
        };
        let mut items = pin!(policy.stream(open));
        items.next().await;
        sleep(secs(1)).await;
        assert_eq!(service.replica("a").in_flight, 1);
        while items.next().await.is_some() {}
        assert_eq!((service.counts("a"), service.replica("a").latency), ([1 + failures, failures, 0], Some(ms(10))));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inline_retry_goes_elsewhere_and_credits_both() {
    let service = Service::in_order("ab");
    service.kill("a");
    Retry::new().run(|| service.request()).await.unwrap();
    assert_eq!(["a", "b"].map(|name| service.counts(name)), [[1, 1, 0], [1, 0, 0]]);
    service.mend("a");
    Retry::new().run(|| service.request()).await.unwrap();
    assert_eq!((service.counts("a"), service.replica("a").latency), ([2, 1, 0], Some(ms(10))));
}

#[test]
fn blocking_calls_go_elsewhere_and_credit_both() {
    let service = Service::in_order("ab");
    let request = || if *service.replicas.pick()? == 'a' { Err(TRANSIENT) } else { Ok(()) };
    let retry = Retry::new().delay(ms(0));
    retry.blocking(request).call().unwrap();
    service.policy(|policy| policy.retry(retry)).blocking(request).call().unwrap();
    assert_eq!(["a", "b"].map(|name| service.counts(name)), [[2, 2, 0], [2, 0, 0]]);
}

#[tokio::test(start_paused = true)]
async fn outside_a_body_the_pick_itself_is_the_load() {
    let service = Service::of("ab");
    let held: Vec<_> = (0..10).map(|_| service.replicas.pick().unwrap()).collect();
    assert_eq!(["a", "b"].map(|name| service.counts(name)), [[5, 0, 5]; 2]);
    drop(held);
    let in_task = || async {
        let replicas = service.replicas.clone();
        resilience::spawn(async move { replicas.pick().map(drop) }).await.unwrap()?;
        Err::<(), _>(TRANSIENT)
    };
    service.policy(|policy| policy).run(in_task).await.unwrap_err();
    assert_eq!(["a", "b"].map(|name| service.counts(name)[1..].to_vec()), [[0, 0]; 2]);
}

#[tokio::test(start_paused = true)]
async fn the_outcome_goes_to_the_last_pick_from_each_set_however_many_there_are() {
    let service = Service::in_order("ab");
    let cache = Replicas::new_in(&service.registry, "cache", members("z"));
    let body = || async {
        cache.pick()?;
        for _ in 0..100 {
            service.replicas.pick()?;
        }
        Err::<(), _>(TRANSIENT)
    };
    service.policy(|policy| policy).run(body).await.unwrap_err();
    assert_eq!(["a", "b"].map(|name| service.counts(name)), [[50, 0, 0], [50, 1, 0]]);
    assert_eq!(service.registry.snapshot().replica_set("cache").unwrap().replicas[0].failures, 1);
}

#[tokio::test(start_paused = true)]
async fn an_inline_retry_that_is_dropped_no_longer_loads_its_replica() {
    let service = Service::of("a");
    service.tell("a", HOUR, Ok(()));
    let mut call = Box::pin(Retry::new().run(|| service.request()));
    timeout(ms(5), &mut call).await.unwrap_err();
    assert_eq!(service.counts("a"), [1, 0, 1]);
    drop(call);
    assert_eq!(service.counts("a"), [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn two_sets_of_one_name_show_as_one_with_their_counts_added() {
    let registry = Registry::new();
    let policy = Policy::builder("get").build_in(&registry).unwrap();
    let sets = [(); 2].map(|()| Replicas::new_in(&registry, "stock", [("a", Ok(())), ("b", Err(TRANSIENT))]));
    for set in sets.iter().cycle().take(400) {
        let _ = policy.run(|| async { set.pick()?.clone() }).await;
    }
    let counts = |replica: &ReplicaSnapshot| (replica.attempts, replica.failures, replica.ejections);
    assert_eq!(
        Vec::from_iter(registry.snapshot().replica_sets[0].replicas.iter().map(counts)),
        [(392, 0, 0), (8, 8, 2)]
    );
}
