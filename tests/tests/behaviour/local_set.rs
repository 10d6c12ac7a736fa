//! Tasks on a `LocalSet` that a body runs. They are polled from inside the body, but are not nested in its call.

use std::time::Duration;

use resilience::RejectionKind::BulkheadFull;
use resilience::{Bulkhead, Circuit, Policy, attempt, remaining, resilient};
use tests::{Outcome, Subject, TRANSIENT, kind, secs};
use tokio::task::{LocalSet, spawn_local};

fn context() -> (Option<u32>, Option<Duration>) {
    (attempt(), remaining())
}

/// The body of a call that has 7 s, and the only slot and the circuit of `inner`.
async fn body(inner: &Subject) -> Outcome {
    let set = LocalSet::new();
    assert_eq!(set.run_until(set.spawn_local(async { context() })).await.unwrap(), (None, None));
    assert_eq!(kind(set.run_until(set.spawn_local(inner.call(Ok(())))).await.unwrap()), BulkheadFull);

    // With no bulkhead and a longer timeout, so that it runs and would show the outer one.
    let own = Policy::builder("own").circuit(&*inner.name).timeout(secs(20));
    let own = Subject::built(own, &inner.registry).run(|| async {
        assert_eq!(context(), (Some(1), Some(secs(20))));
        Err(TRANSIENT)
    });
    assert_eq!((set.run_until(set.spawn_local(own)).await.unwrap(), inner.window()), (Err(TRANSIENT), (1, 1)));

    // What the set is run until is the body's own code.
    set.run_until(async {
        assert_eq!(context(), (Some(1), Some(secs(7))));
        inner.call(Ok(())).await
    })
    .await
}

/// A runtime's main future has no task id, so each case runs there and in a task.
async fn outside_and_in_a_task<F: Future<Output = ()> + 'static>(case: fn() -> F) {
    case().await;
    LocalSet::new().run_until(async { spawn_local(case()).await.unwrap() }).await;
}

#[tokio::test(start_paused = true)]
async fn a_task_has_nothing_of_the_builders_call() {
    outside_and_in_a_task(|| async {
        let one_slot = Bulkhead::named("subject").concurrency(1).queue(0);
        let subject = Subject::build(|p| p.circuit(Circuit::named("subject")).bulkhead(one_slot).timeout(secs(7)));
        assert_eq!((subject.policy().run(|| body(&subject)).await, subject.window()), (Ok(()), (2, 1)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_task_has_nothing_of_the_attributes_call() {
    #[resilient(circuit = "local", bulkhead(name = "local", concurrency = 1, queue = 0), timeout = "7s")]
    async fn annotated(inner: &Subject) -> Outcome {
        body(inner).await
    }
    outside_and_in_a_task(|| async {
        let isolation = resilience::testing::isolate();
        let inner = Subject::built(Policy::builder("local").circuit("local").bulkhead("local"), isolation.registry());
        assert_eq!((annotated(&inner).await, inner.window()), (Ok(()), (2, 1)));
    })
    .await;
}
