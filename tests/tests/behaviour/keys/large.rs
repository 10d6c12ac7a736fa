//! A large table holds up no call, and shrinks again.

use std::future::ready;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::FutureExt;
use resilience::{CircuitState, Registry, RejectionKind};
use tests::{Outcome, Recorder, TRANSIENT, apply, kind, secs};
use tokio::time::advance;

use super::{churn, from_file, keyed};

/// When woken, says which keys could make two calls at once.
struct Trial(Registry, Recorder<[bool; 2]>);

fn has_two_slots(registry: &Registry, key: &str) -> bool {
    let policy = registry.policy("a").unwrap();
    let mut first = Box::pin(policy.run_once(std::future::pending::<Outcome>()).key(key));
    assert!(first.as_mut().now_or_never().is_none());
    policy.run_once(ready(Outcome::Ok(()))).key(key).now_or_never().is_some()
}

impl Wake for Trial {
    fn wake(self: Arc<Self>) {
        self.1.push(["new", "passing-99"].map(|key| has_two_slots(&self.0, key)));
    }
}

#[tokio::test(start_paused = true)]
async fn in_the_middle_of_a_reload_a_waiter_is_woken_and_a_new_key_has_the_new_settings() {
    let subject = from_file(1_000, "bulkhead = { concurrency = 1, queue = 1 }");
    let _running = subject.key("early").park().await;
    churn(&subject, 0..100).await;
    let trials = Recorder::default();
    let waker = Waker::from(Arc::new(Trial(subject.registry.clone(), trials.clone())));
    let mut waiter = subject.key("early").call(Ok(()));
    assert!(waiter.poll_unpin(&mut Context::from_waker(&waker)).is_pending());

    apply(&subject.registry, "[policies.a]\nmax_keys = 1000\nbulkhead = { concurrency = 2, queue = 1 }");
    // The reload had yet to reach the last key.
    assert_eq!(trials.take(), [[true, false]]);
    assert!(has_two_slots(&subject.registry, "passing-99"));
}

#[tokio::test(start_paused = true)]
async fn forcing_and_resetting_reach_each_of_many_keys() {
    let subject = from_file(10_000, "circuit = true");
    churn(&subject, 0..3_000).await;
    subject.circuit().force_open();
    assert_eq!(subject.circuit_snapshot().keys_in(CircuitState::ForcedOpen), 3_000);
    subject.circuit().reset();
    assert_eq!(subject.circuit_snapshot().keys_in(CircuitState::Closed), 3_000);
}

#[tokio::test(start_paused = true)]
async fn after_a_burst_only_keys_with_nothing_on_record_are_forgotten() {
    let options = "circuit.consecutive_failures = 2\nrate_limit = { rate = 1, burst = 500 }";
    let subject = from_file(100_000, &format!("{options}\nbulkhead = {{ concurrency = 1, queue = 0 }}"));
    // So that none of the keys below is pinned.
    churn(&subject, 0..500).await;
    let _busy = subject.key("busy").park().await;
    subject.key("greedy").cost(500).call(Ok(())).await.unwrap();
    keyed(&subject, "failing", Err(TRANSIENT)).await.unwrap_err();
    subject.key("broken").calls(2, Err(TRANSIENT)).await;

    // The second sweep meets the keys that the first spared for being recent.
    for burst in [500..4_000, 4_000..8_000] {
        churn(&subject, burst).await;
        advance(secs(61)).await;
        subject.key("passing-0").calls(200, Ok(())).await;
        assert_eq!([subject.circuit_snapshot().keys, subject.bucket().keys, subject.slots().keys], [1_024; 3]);
    }

    assert_eq!(kind(keyed(&subject, "busy", Ok(())).await), RejectionKind::BulkheadFull);
    assert_eq!(kind(subject.key("greedy").cost(500).call(Ok(())).await), RejectionKind::RateLimited);
    keyed(&subject, "failing", Err(TRANSIENT)).await.unwrap_err();
    assert_eq!(subject.circuit().open_keys(), ["broken", "failing"]);
}
