//! The hook that is shown each error which another attempt is to follow.

use futures_util::{StreamExt, stream};
use resilience::RejectionKind::TimedOut;
use resilience::{Classify, Hedge, Rejection, Retry, Retrying, Verdict, resilient, testing};
use tests::{CONFLICT, Fault, HANG, PERMANENT, Recorder, Script, Subject, TRANSIENT, attempt, ms, secs};

/// The error, the attempt and the wait in milliseconds.
type Seen = Recorder<(Fault, u32, u128)>;

fn note(seen: &Seen, error: &Fault, retry: Retrying) {
    assert_eq!(attempt(), retry.attempt);
    seen.push((error.clone(), retry.attempt, retry.wait.as_millis()));
}

fn timed_out(name: &str) -> Fault {
    Rejection::new(TimedOut, name).into()
}

/// The last error ends the call, so the hook does not see it.
fn four_failures() -> Script {
    Script::new([(1, Err(TRANSIENT)), (HANG, Ok(())), (1, Err(CONFLICT)), (1, Err(TRANSIENT))])
}

fn first_three(name: &str, waits: [u128; 3]) -> [(Fault, u32, u128); 3] {
    [(TRANSIENT, 1, waits[0]), (timed_out(name), 2, waits[1]), (CONFLICT, 3, waits[2])]
}

#[resilient(retry(jitter = 0.0), timeout = "1s", on_retry = |error, retry| note(seen, error, retry))]
async fn retried(script: Script, seen: &Seen) -> Result<usize, Fault> {
    script.attempt().await
}

#[resilient(hedge(after = "2s", max = 3), timeout = "1s", on_retry = |error, retry| note(&seen, error, retry))]
async fn hedged(script: Script, seen: Seen) -> Result<usize, Fault> {
    script.attempt().await
}

#[tokio::test(start_paused = true)]
async fn the_attributes_hook_uses_arguments_and_sees_errors_and_timeouts() {
    let (_isolation, seen) = (testing::isolate(), Seen::default());
    assert_eq!(retried(four_failures(), &seen).await, Err(TRANSIENT));
    assert_eq!(seen.take(), first_three(concat!(module_path!(), "::retried"), [100, 200, 400]));
    assert_eq!(hedged(four_failures(), seen.clone()).await, Err(TRANSIENT));
    assert_eq!(seen.take(), first_three(concat!(module_path!(), "::hedged"), [0; 3]));
}

#[tokio::test(start_paused = true)]
async fn it_is_not_run_for_a_call_that_ends_at_its_first_attempt() {
    let (_isolation, seen) = (testing::isolate(), Seen::default());
    for outcome in [Ok(()), Err(PERMANENT)] {
        let script = Script::new([(1, outcome.clone())]);
        assert_eq!(retried(script.clone(), &seen).await.map(drop), outcome);
        assert_eq!(hedged(script, seen.clone()).await.map(drop), outcome);
    }
    assert_eq!(seen.take(), []);
}

#[tokio::test(start_paused = true)]
async fn the_builders_hook_sees_the_same_for_calls_and_streams() {
    let retrying = Subject::build(|p| p.retry(Retry::new().jitter(0.0)).timeout(secs(1)));
    let hedging = Subject::build(|p| p.hedge(Hedge::new().after(secs(2)).max(3)).timeout(secs(1)));
    for (subject, waits) in [(retrying, [100, 200, 400]), (hedging, [0; 3])] {
        let (script, seen) = (four_failures(), Seen::default());
        let call = subject.policy().run(|| script.attempt()).on_retry(|error, retry| note(&seen, error, retry));
        assert_eq!(call.await, Err(TRANSIENT));
        assert_eq!(seen.take(), first_three("subject", waits));

        let script = four_failures();
        let open = || async { Ok::<_, Fault>(stream::once(script.attempt())) };
        let items = subject.policy().stream(open).on_retry(|error, retry| note(&seen, error, retry));
        assert_eq!(items.collect::<Vec<_>>().await, [Err(TRANSIENT)]);
        assert_eq!(seen.take(), first_three("subject", waits));
    }
}

#[resilient(retry(max = 1), on_retry = |_, _| names.push(name.clone()))]
async fn consumes(name: String, names: &Recorder<String>) -> Result<(), Fault> {
    names.push(name + " in the body");
    Err(TRANSIENT)
}

#[resilient(hedge(after = "1s", max = 1), on_retry = |_, _| names.push(name.clone()))]
async fn consumes_hedged(name: String, names: &Recorder<String>) -> Result<(), Fault> {
    names.push(name + " in the body");
    Err(TRANSIENT)
}

#[tokio::test(start_paused = true)]
async fn the_hook_may_use_an_argument_that_the_body_consumes() {
    let (_isolation, names) = (testing::isolate(), Recorder::default());
    assert_eq!(consumes("a".into(), &names).await, Err(TRANSIENT));
    assert_eq!(consumes_hedged("b".into(), &names).await, Err(TRANSIENT));
    assert_eq!(names.take(), ["a in the body", "a", "a in the body", "b in the body", "b", "b in the body"]);
}

fn judge(numbers: &Recorder<u32>, result: &Result<usize, Fault>) -> Verdict {
    numbers.push(attempt());
    result.as_ref().map_or_else(Fault::classify, |_| Verdict::success())
}

#[resilient(retry, classify = |result| judge(numbers, result))]
async fn judged(script: &Script, numbers: &Recorder<u32>) -> Result<usize, Fault> {
    script.attempt().await
}

#[tokio::test(start_paused = true)]
async fn classify_sees_the_number_of_the_attempt_that_it_judges_and_not_an_enclosing_one() {
    let (_isolation, numbers) = (testing::isolate(), Recorder::default());
    let outer = Subject::build(|p| p.retry(Retry::new()));
    let script = Script::new([(1, Err(TRANSIENT)), (1, Err(TRANSIENT)), (1, Ok(()))]);
    assert_eq!(outer.policy().run(|| judged(&script, &numbers)).await, Ok(2));
    assert_eq!(numbers.take(), [1, 2, 3]);

    let subject = Subject::build(|p| p.hedge(Hedge::new().after(ms(10)).max(1)));
    let script = Script::new([(50, Ok(())), (1, Err(TRANSIENT))]);
    assert_eq!(subject.policy().run(|| script.attempt()).classify(|result| judge(&numbers, result)).await, Ok(0));
    assert_eq!((numbers.take(), resilience::attempt()), (vec![2, 1], None));
}
