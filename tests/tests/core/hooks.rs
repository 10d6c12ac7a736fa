//! `fallback`, `classify` and `on_reject`.

use std::future::{pending, ready};

use futures_util::FutureExt;
use resilience::RejectionKind::{CircuitOpen, DeadlineExceeded};
use resilience::testing::isolate;
use resilience::{Bulkhead, Circuit, Policy, Rejection, Retry, Verdict, resilient};
use tests::{CONFLICT, FATAL, Fault, Outcome, PERMANENT, Recorder, TRANSIENT, kind, ms, secs};
use tokio::time::sleep;

use crate::subject::{Body, Subject, attempt, timed};

type Fallback = std::sync::Arc<dyn Fn(Fault) -> crate::subject::Call + Send + Sync>;

#[resilient(
    policy = "hooks.annotated",
    circuit(min_calls = 100),
    retry(jitter = 0.0),
    bulkhead(concurrency = 1, queue = 0),
    deadline = "5s",
    fallback = |error| fallback(error)
)]
async fn with_fallback(body: Body, fallback: Fallback) -> Outcome {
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
        Subject::new(&registry, "hooks.annotated", move |body| with_fallback(body, first.clone()).boxed()),
        Subject::new(&registry, "hooks.built", move |body| {
            let fallback = second.clone();
            policy.run(move || body()).fallback(move |error| fallback(error)).boxed()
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

fn by_status(result: &Result<u16, Fault>) -> Verdict {
    match result {
        Ok(503) => Verdict::transient(),
        Ok(_) | Err(Fault::Judged(_)) => Verdict::success(),
        Err(Fault::Rejected(_)) => panic!("`classify` is for the body's results"),
    }
}

#[tokio::test(start_paused = true)]
async fn classify_replaces_the_default_for_ok_and_err_and_an_ok_never_falls_back() {
    #[resilient(policy = "hooks.status", circuit(min_calls = 100), retry, classify = by_status, fallback = |_| ready(Ok(0)))]
    async fn status(result: Result<u16, Fault>) -> Result<u16, Fault> {
        result
    }
    let isolation = isolate();
    let policy = isolation.registry().policy("hooks.status").unwrap();
    for result in [Ok(503), Ok(200), Err(TRANSIENT)] {
        assert_eq!(status(result.clone()).await, result);
        assert_eq!(policy.run(|| ready(result.clone())).classify(by_status).fallback(|_| ready(Ok(0))).await, result);
    }
    let snapshot = isolation.registry().snapshot();
    let circuit = snapshot.circuit("hooks.status").unwrap();
    assert_eq!((circuit.calls, circuit.failures), (12, 8));
}

#[tokio::test(start_paused = true)]
async fn on_reject_makes_the_error_and_does_not_change_what_a_timeout_means() {
    fn describe(rejection: Rejection) -> String {
        format!("{:?} by {}", rejection.kind(), rejection.name())
    }
    fn permanent(_: &Result<u32, String>) -> Verdict {
        Verdict::permanent()
    }
    async fn answer_at(wanted: u32) -> Result<u32, String> {
        if attempt() == wanted { Ok(wanted) } else { pending().await }
    }
    #[resilient(policy = "hooks.text", retry(max = 1), timeout = "1s", classify = permanent, on_reject = describe)]
    async fn annotated(wanted: u32) -> Result<u32, String> {
        answer_at(wanted).await
    }
    let isolation = isolate();
    let policy = isolation.registry().policy("hooks.text").unwrap();
    for (wanted, expected) in [(2, Ok(2)), (3, Err("TimedOut by hooks.text".to_owned()))] {
        assert_eq!(annotated(wanted).await, expected);
        assert_eq!(policy.run(|| answer_at(wanted)).classify(permanent).on_reject(describe).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_classify_frees_the_slot_and_is_not_the_dependencys_fault() {
    fn broken(_: &Outcome) -> Verdict {
        panic!("classify panics")
    }
    #[resilient(policy = "hooks.broken", circuit, bulkhead, classify = broken)]
    async fn annotated() -> Outcome {
        Ok(())
    }
    let isolation = isolate();
    let policy = isolation.registry().policy("hooks.broken").unwrap();
    assert!(tokio::spawn(annotated()).await.unwrap_err().is_panic());
    assert!(tokio::spawn(policy.run(|| ready(Ok(()))).classify(broken)).await.unwrap_err().is_panic());
    let snapshot = isolation.registry().snapshot();
    assert_eq!(snapshot.bulkhead("hooks.broken").unwrap().in_flight, 0);
    assert_eq!(snapshot.circuit("hooks.broken").unwrap().failures, 0);
}

#[tokio::test(start_paused = true)]
async fn a_rejection_enters_the_common_error_types_and_can_be_found_in_them() {
    let policy = Policy::builder("slow").timeout(secs(1)).build_in(resilience::Registry::new()).unwrap();
    let io = policy.run(pending::<std::io::Result<()>>).await.unwrap_err();
    let any = policy.run(pending::<anyhow::Result<()>>).await.unwrap_err();
    let boxed = policy.run(pending::<Result<(), Box<dyn std::error::Error>>>).await.unwrap_err();
    let transparent = policy.run(pending::<Outcome>).await.unwrap_err();
    assert_eq!(io.kind(), std::io::ErrorKind::TimedOut);
    for error in [&io as &dyn std::error::Error, any.as_ref(), boxed.as_ref(), &transparent] {
        assert_eq!(Rejection::find(error).unwrap().to_string(), "an attempt of `slow` timed out");
    }
}
