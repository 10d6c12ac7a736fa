//! `classify` and `on_reject`.

use std::future::{pending, ready};

use resilience::testing::isolate;
use resilience::{Circuit, Policy, Registry, Rejection, RejectionKind, Verdict, resilient};
use tests::{Fault, Outcome, TRANSIENT, attempt, call, rejection, secs};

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

#[test]
fn a_verdict_answers_the_same_with_a_hint() {
    for (verdict, success_retryable_failure) in [
        (Verdict::success(), [true, false, false]),
        (Verdict::transient(), [false, true, true]),
        (Verdict::permanent(), [false, false, false]),
        (Verdict::fatal(), [false, false, true]),
        (Verdict::conflict(), [false, true, false]),
    ] {
        for (verdict, hint) in [(verdict, None), (verdict.retry_after(secs(2)).not_sent(), Some(secs(2)))] {
            assert_eq!([verdict.is_success(), verdict.is_retryable(), verdict.is_failure()], success_retryable_failure);
            assert_eq!(verdict.hint(), hint);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_made_for_a_test_equals_a_real_one() {
    let circuit = Circuit::named("orders").consecutive_failures(1).open_for(secs(30)).open_jitter(0.0);
    let policy = Policy::builder("a").circuit(circuit).timeout(secs(1)).build_in(Registry::new()).unwrap();
    assert_eq!(rejection(policy.run(pending::<Outcome>).await), Rejection::new(RejectionKind::TimedOut, "a"));
    let open = Rejection::new(RejectionKind::CircuitOpen, "orders").retry_in(secs(30));
    assert_eq!(rejection(call(&policy, Ok(())).await), open);
}

#[tokio::test(start_paused = true)]
async fn a_registered_type_keeps_its_own_verdict_inside_any_wrapper() {
    #[derive(Debug, thiserror::Error)]
    #[error("declined")]
    struct Declined<const ID: u8>;

    impl<const ID: u8> resilience::Classify for Declined<ID> {
        fn classify(&self) -> Verdict {
            Verdict::permanent()
        }
    }
    resilience::register_classify!(Declined<1>, Declined<2>);

    #[resilient(retry(max = 2))]
    async fn attempts(error: fn() -> anyhow::Error) -> anyhow::Result<()> {
        Err(error().context(tests::attempt()))
    }
    let attempts = async |error| attempts(error).await.unwrap_err().to_string();
    assert_eq!(attempts(|| Declined::<1>.into()).await, "1");
    assert_eq!(attempts(|| anyhow::Error::from_boxed(Declined::<2>.into())).await, "1");
    assert_eq!(attempts(|| std::io::Error::other(Declined::<2>).into()).await, "1");
    assert_eq!(attempts(|| Declined::<3>.into()).await, "3");
}
