//! What a rejection says of its call.

use std::io;

use futures_util::FutureExt;
use resilience::RejectionKind::{self, BulkheadFull, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Classify, Policy, Rejection, Retry, Verdict, resilient, testing};
use tests::{Fault, HANG, Script, Subject, TRANSIENT, attempt, both, record_logs, rejection};
use tracing::Level;

const NOT_SENT: Fault = Fault::Judged(Verdict::transient().not_sent());

#[track_caller]
fn story<T: std::fmt::Debug>(result: Result<T, Fault>) -> (RejectionKind, u32, bool) {
    let rejection = rejection(result);
    (rejection.kind(), rejection.attempts(), rejection.may_have_run())
}

/// A call whose first attempt fails so, and whose circuit opens during the backoff.
async fn refused_retry(subject: &Subject, fault: Fault) -> Result<usize, Fault> {
    let call = subject.spawn(&Script::new([(0, Err(fault))])).await;
    subject.circuit().force_open();
    call.await.unwrap()
}

both!(
    #[policy(circuit, retry)]
    async fn an_open_circuit_may_refuse_the_retry_of_what_was_sent(subject: Subject) {
        assert_eq!(story(refused_retry(&subject, TRANSIENT).await), (CircuitOpen, 1, true));
        assert_eq!(story(subject.call(Ok(())).await), (CircuitOpen, 0, false));
    }

    #[policy(circuit, retry)]
    async fn an_attempt_that_sent_nothing_has_had_no_effect(subject: Subject) {
        assert_eq!(story(refused_retry(&subject, NOT_SENT).await), (CircuitOpen, 1, false));
    }

    #[policy(retry, deadline = "5s")]
    async fn a_deadline_counts_the_attempt_that_it_cuts_short(subject: Subject) {
        let script = Script::new([(0, Err(NOT_SENT)), (0, Err(NOT_SENT)), (HANG, Ok(()))]);
        assert_eq!(story(subject.play(&script).await), (DeadlineExceeded, 3, true));
    }

    #[policy(retry(max = 2), timeout = "1s")]
    async fn so_does_a_timeout(subject: Subject) {
        assert_eq!(story(subject.hang().await), (TimedOut, 3, true));
    }

    #[policy(hedge(after = "10ms", max = 2), deadline = "1s")]
    async fn every_hedged_attempt_that_was_running_is_counted(subject: Subject) {
        assert_eq!(story(subject.hang().await), (DeadlineExceeded, 3, true));
    }

    #[policy(bulkhead(concurrency = 1, queue = 1, max_wait = "1s"))]
    async fn a_call_that_only_queued_has_not_run(subject: Subject) {
        let _holder = subject.park().await;
        let (queued, turned_away) = tokio::join!(subject.call(Ok(())), subject.call(Ok(())));
        assert_eq!([story(queued), story(turned_away)], [(BulkheadFull, 0, false); 2]);
    }

    #[policy(retry, bulkhead(concurrency = 1, max_wait = "1s"))]
    async fn one_whose_retry_queued_has(subject: Subject) {
        let call = subject.spawn(&Script::new([(0, Err(TRANSIENT))])).await;
        let _holder = subject.park().await;
        assert_eq!(story(call.await.unwrap()), (BulkheadFull, 1, true));
    }

    #[policy(circuit)]
    async fn a_refusal_after_an_enclosing_calls_unsafe_step_may_have_run(subject: Subject) {
        subject.circuit().force_open();
        let outer = Subject::build(|p| p.retry(Retry::new()));
        for is_idempotent in [true, false] {
            let step = Subject::build(|p| p.retry(Retry::new().idempotent(is_idempotent)));
            let result = outer.policy().run(|| step.call(Ok(())).then(|_| subject.call(Ok(())))).await;
            assert_eq!(story(result), (CircuitOpen, 0, !is_idempotent));
        }
    }
);

const SECRET: &str = "card 4242 was declined";

#[derive(Debug, thiserror::Error, Classify)]
enum Derived {
    #[classify(transient)]
    #[error("{SECRET}")]
    Declined,
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

async fn fail_then_hang<E>(error: E) -> Result<(), E> {
    if attempt() == 1 { Err(error) } else { std::future::pending().await }
}

#[resilient(retry(max = 2), timeout = "1s")]
async fn with_anyhow() -> anyhow::Result<()> {
    fail_then_hang(anyhow::anyhow!(SECRET).context("charging")).await
}

#[resilient(hedge(after = "10ms"), deadline = "1s")]
async fn with_hedge() -> io::Result<()> {
    fail_then_hang(io::Error::new(io::ErrorKind::ConnectionReset, SECRET)).await
}

#[resilient(retry, deadline = "1s")]
async fn with_derived() -> Result<(), Derived> {
    fail_then_hang(Derived::Declined).await
}

#[tokio::test(start_paused = true)]
async fn the_last_errors_text_goes_to_the_caller_and_nowhere_else() {
    let (isolation, (logs, _guard)) = (testing::isolate(), record_logs(Level::TRACE));
    let builder = Policy::builder("built").retry(Retry::new()).deadline(tests::secs(1));
    let policy = builder.build_in(isolation.registry()).unwrap();
    let reset = || io::Error::new(io::ErrorKind::ConnectionReset, SECRET);
    let errors: [anyhow::Error; 6] = [
        with_anyhow().await.unwrap_err(),
        with_hedge().await.unwrap_err().into(),
        with_derived().await.unwrap_err().into(),
        policy.run(|| fail_then_hang(reset())).await.unwrap_err().into(),
        policy.run(|| fail_then_hang(anyhow::anyhow!(SECRET))).await.unwrap_err(),
        policy.run(|| fail_then_hang(Derived::Declined)).await.unwrap_err().into(),
    ];
    for error in errors {
        assert!(format!("{error:#}").contains(SECRET), "{error:#}");
        let rejection = Rejection::find(&*error).unwrap();
        assert!(!format!("{rejection} {rejection:?} {rejection:#?}").contains(SECRET));
        assert_eq!(rejection, Rejection::new(rejection.kind(), rejection.name()));
    }
    let (events, logs) = (isolation.events(), logs.take());
    assert!(!logs.is_empty() && !format!("{events:?} {logs:?}").contains(SECRET), "{events:?} {logs:?}");
    let chains = Vec::from_iter(events.into_iter().filter_map(|event| match event {
        resilience::Event::TimedOut { rejection, .. } => Some(format!("{:#}", anyhow::Error::from(rejection))),
        _ => None,
    }));
    assert!(chains.len() >= 6 && !chains.concat().contains(SECRET), "{chains:?}");
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_that_is_refused_may_have_run_once_the_call_around_it_has_stopped_its_retries() {
    let (outer, inner) =
        (Subject::build(|policy| policy), Subject::build(|policy| policy.circuit(resilience::Circuit::new())));
    inner.circuit().force_open();
    let stories = outer.policy().run_once(async {
        let before = story(inner.call(Ok(())).await);
        resilience::stop_retries();
        Ok::<_, Fault>([before, story(inner.call(Ok(())).await)])
    });
    assert_eq!(stories.await, Ok([(CircuitOpen, 0, false), (CircuitOpen, 0, true)]));
}

#[test]
fn an_error_has_no_text_unless_its_type_gives_one() {
    struct Mute;
    impl Classify for Mute {
        fn classify(&self) -> Verdict {
            Verdict::transient()
        }
    }
    assert_eq!(Mute.describe(), None);
}
