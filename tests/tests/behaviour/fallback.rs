//! When the fallback runs, and what it runs under.

use std::future::ready;

use futures_util::FutureExt;
use resilience::RejectionKind::{CircuitOpen, DeadlineExceeded};
use resilience::testing::isolate;
use resilience::{Bulkhead, Circuit, Policy, Retry, resilient};
use tests::subject::{Body, Erased, erase};
use tests::{CONFLICT, Call, FATAL, Fault, Outcome, PERMANENT, Recorder, Subject, TRANSIENT, kind, ms, secs, timed};
use tokio::time::sleep;

type Fallback = std::sync::Arc<dyn Fn(Fault) -> Call + Send + Sync>;

#[resilient(
    policy = "hooks.annotated",
    circuit(min_calls = 100),
    retry(jitter = 0.0),
    bulkhead(concurrency = 1, queue = 0),
    deadline = "5s",
    fallback = |error| erase(fallback(error))
)]
async fn with_fallback(body: Body, fallback: Fallback) -> Erased {
    body().await
}

/// That function, and the same from the builder. Both fall back on what `fallback` gives.
fn falling_back_on<F>(fallback: impl Fn(Fault) -> F + Send + Sync + 'static) -> [Subject; 2]
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let first: Fallback = std::sync::Arc::new(move |error| fallback(error).boxed());
    let (second, registry) = (first.clone(), resilience::registry());
    let policy = Policy::builder("hooks.built")
        .circuit(Circuit::new().min_calls(100))
        .retry(Retry::new().jitter(0.0))
        .bulkhead(Bulkhead::new().concurrency(1).queue(0))
        .deadline(secs(5))
        .build()
        .unwrap();
    [
        Subject::new(&registry, "hooks.annotated", move |body, _| with_fallback(body, first.clone()).boxed()),
        Subject::new(&registry, "hooks.built", move |body, _| {
            let fallback = second.clone();
            policy.run(move || body()).fallback(move |error| erase(fallback(error))).boxed()
        }),
    ]
}

#[tokio::test(start_paused = true)]
async fn the_fallback_runs_once_after_the_retries_on_all_but_a_permanent_error() {
    let (_isolation, given) = (isolate(), Recorder::default());
    let record = given.clone();
    for subject in falling_back_on(move |error| {
        ready(Ok(())).inspect({
            let record = record.clone();
            move |_| record.push(error)
        })
    }) {
        for (error, took) in [(TRANSIENT, ms(700)), (CONFLICT, ms(700)), (FATAL, ms(0))] {
            assert_eq!(timed(subject.call(Err(error.clone()))).await, (Ok(()), took));
            assert_eq!(given.take(), [error]);
        }
        assert_eq!(subject.call(Err(PERMANENT)).await, Err(PERMANENT));
        assert_eq!(subject.script([Err(TRANSIENT), Ok(())]).await, Ok(()));
        assert_eq!((given.take(), subject.counts().fallbacks), (vec![], 3));

        assert_eq!(subject.hang().await, Ok(()));
        subject.circuit().force_open();
        assert_eq!(subject.hang().await, Ok(()));
        let kinds: Vec<_> = given.take().into_iter().map(|error| kind::<()>(Err(error))).collect();
        assert_eq!(kinds, [DeadlineExceeded, CircuitOpen]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_refusal_reaches_the_fallback() {
    let isolation = isolate();
    let inner = Subject::built(Policy::builder("inner").circuit(Circuit::new()), isolation.registry());
    inner.circuit().force_open();
    for subject in falling_back_on(|_| ready(Ok(()))) {
        let inner = inner.clone();
        assert_eq!(timed(subject.run(move || inner.hang())).await, (Ok(()), ms(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_fallback_may_return_its_error_which_is_not_retried() {
    let _isolation = isolate();
    for subject in falling_back_on(|error| ready(Err(error))) {
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!((subject.counts().fallbacks, subject.window()), (1, (4, 4)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_fallback_runs_outside_the_deadline_and_holds_no_slot() {
    let _isolation = isolate();
    let slow = |_| async {
        assert_eq!((resilience::attempt(), resilience::remaining()), (None, None));
        sleep(secs(60)).await;
        Ok(())
    };
    for subject in falling_back_on(slow) {
        let call = tokio::spawn(timed(subject.call(Err(FATAL))));
        sleep(secs(1)).await;
        assert_eq!(subject.load(), (0, 0));
        assert_eq!(call.await.unwrap(), (Ok(()), secs(60)));
    }
}
