//! Streams, which only the builder protects.

mod fallback;
mod stalls;

use std::pin::pin;

use futures_util::stream::{self, FusedStream};
use futures_util::{Stream, StreamExt};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, DeadlineExceeded, RateLimited, TimedOut};
use resilience::{Bulkhead, Circuit, CircuitState, Counts, Hedge, PolicyBuilder, RateLimit, Retry, Streaming, Verdict};
use resilience::{attempt, settle_cost};
use tests::{FATAL, Fault, HANG, HOUR, Outcome, PERMANENT, Script, Subject, TRANSIENT, hinted, kind, ms, secs, timed};
use tokio::time::{sleep, timeout};

type Item = Result<usize, Fault>;

/// With a circuit, one slot and no queue.
fn guarded(more: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::build(|p| more(p.circuit(Circuit::new()).bulkhead(Bulkhead::new().concurrency(1).queue(0))))
}

fn retry() -> Retry {
    Retry::new().delay(ms(0))
}

/// Each item of every attempt is the script's next step, and an attempt's stream has `length` of them.
async fn open(script: &Script, length: usize) -> Result<impl Stream<Item = Item> + use<>, Fault> {
    let script = script.clone();
    Ok(stream::iter(0..length).then(move |_| script.attempt()))
}

/// Every item, and the milliseconds to the last.
async fn read<const N: usize>(subject: &Subject, length: usize, steps: [(u64, Outcome); N]) -> (Vec<Item>, u128) {
    let script = Script::new(steps);
    let (items, took) = timed(subject.policy().stream(|| open(&script, length)).collect()).await;
    (items, took.as_millis())
}

/// The circuit's outcomes and failures, and the slots in use.
fn held(subject: &Subject) -> (u64, u64, u64) {
    (subject.circuit_snapshot().calls, subject.circuit_snapshot().failures, subject.slots().in_flight)
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_retried_until_its_first_item_and_never_after() {
    let subject = guarded(|p| p.retry(retry()));
    let steps = [(0, Err(TRANSIENT)), (0, Ok(())), (0, Ok(())), (0, Err(TRANSIENT)), (0, Ok(()))];
    assert_eq!(read(&subject, 9, steps).await.0, [Ok(1), Ok(2), Err(TRANSIENT)]);
    let counts = subject.counts();
    assert_eq!((counts.calls, counts.failed, counts.attempts, held(&subject)), (1, 1, 2, (2, 2, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_failure_to_open_is_retried_and_the_last_is_the_only_item() {
    let subject = guarded(|p| p.retry(retry()));
    let items: Vec<Item> =
        subject.policy().stream(|| async { Err::<stream::Empty<Item>, _>(TRANSIENT) }).collect().await;
    assert_eq!((items, held(&subject)), (vec![Err(TRANSIENT)], (4, 4, 0)));
}

#[tokio::test(start_paused = true)]
async fn the_slot_and_the_verdict_are_held_until_the_end() {
    let (subject, script) = (guarded(|p| p), Script::new([(0, Ok(()))]));
    let mut items = pin!(subject.policy().stream(|| open(&script, 2)));
    assert_eq!(held(&subject), (0, 0, 0));
    assert_eq!((items.next().await, items.next().await), (Some(Ok(0)), Some(Ok(1))));
    assert_eq!((kind(subject.call(Ok(())).await), held(&subject)), (BulkheadFull, (0, 0, 1)));
    assert_eq!((items.next().await, held(&subject)), (None, (1, 0, 0)));
    assert_eq!((items.is_terminated(), items.next().await, subject.counts().succeeded), (true, None, 1));
}

#[tokio::test(start_paused = true)]
async fn an_empty_stream_and_a_permanent_error_are_answers() {
    let subject = guarded(|p| p.retry(retry()));
    assert_eq!((read(&subject, 0, [(0, Ok(()))]).await.0, held(&subject)), (vec![], (1, 0, 0)));
    assert_eq!(read(&subject, 3, [(0, Ok(())), (0, Err(PERMANENT))]).await.0, [Ok(0), Err(PERMANENT)]);
    assert_eq!(held(&subject), (2, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_is_a_success_after_its_first_item_and_cancelled_before() {
    let (subject, script) = (guarded(|p| p), Script::new([(0, Ok(())), (HANG, Ok(()))]));
    for (succeeded, cancelled) in [(1, 0), (1, 1)] {
        timeout(secs(1), subject.policy().stream(|| open(&script, 9)).count()).await.unwrap_err();
        assert_eq!((subject.counts().succeeded, subject.counts().cancelled), (succeeded, cancelled));
        assert_eq!((held(&subject), script.running()), ((1, 0, 0), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_source_is_dropped_before_its_slot_is_freed() {
    struct Source<'a>(&'a Subject);
    impl Drop for Source<'_> {
        fn drop(&mut self) {
            assert_eq!(self.0.slots().in_flight, 1);
        }
    }
    let subject = guarded(|p| p.stream(Streaming::new().idle(secs(1))));
    for (second, taken) in [((0, Ok(())), 1), ((0, Ok(())), 9), ((0, Err(FATAL)), 9), ((HANG, Ok(())), 9)] {
        let script = Script::new([(0, Ok(())), second]);
        let items = subject.policy().stream(|| async {
            let source = Source(&subject);
            Ok(open(&script, 2).await?.inspect(move |_| _ = &source))
        });
        assert_eq!(items.take(taken).count().await, taken.min(2));
    }
}

#[tokio::test(start_paused = true)]
async fn first_item_and_timeout_limit_each_attempt_only_up_to_the_first_item() {
    let first_item = guarded(|p| p.retry(retry()).stream(Streaming::new().first_item(ms(100))));
    for subject in [first_item, guarded(|p| p.retry(retry()).timeout(ms(100)))] {
        assert_eq!(read(&subject, 2, [(HANG, Ok(())), (99, Ok(())), (5000, Ok(()))]).await, (vec![Ok(1), Ok(2)], 5199));
        assert_eq!((subject.counts().timeouts, held(&subject)), (1, (2, 1, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_stream_options_leave_plain_calls_alone() {
    let subject = guarded(|p| p.stream(Streaming::new().first_item(ms(1)).idle(ms(1))));
    assert_eq!(subject.policy().run_once(Script::new([(500, Ok(()))]).attempt()).await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn idle_limits_each_later_gap_and_counts_as_a_failure() {
    let subject = guarded(|p| p.retry(retry()).stream(Streaming::new().idle(ms(100))));
    let (mut items, took) = read(&subject, 9, [(500, Ok(())), (99, Ok(())), (99, Ok(())), (101, Ok(()))]).await;
    assert_eq!((kind(items.pop().unwrap()), items.len(), took), (TimedOut, 3, 798));
    assert_eq!((subject.counts().rejected_as(TimedOut), held(&subject)), (1, (1, 1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_makes_the_stream_neither_idle_nor_slow() {
    let options = Streaming::new().idle(ms(100));
    let subject = Subject::build(|p| p.stream(options).circuit(Circuit::new().slow_after(ms(100))));
    let script = Script::new([(50, Ok(()))]);
    subject.policy().stream(|| open(&script, 3)).map(Result::unwrap).for_each(|_| sleep(secs(1))).await;
    assert_eq!((subject.circuit_snapshot().calls, subject.circuit_snapshot().slow), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_whole_stream_even_one_that_is_always_ready() {
    let subject = guarded(|p| p.deadline(ms(250)));
    let (mut items, took) = read(&subject, 9, [(100, Ok(()))]).await;
    assert_eq!((kind(items.pop().unwrap()), items.len(), took, held(&subject)), (DeadlineExceeded, 2, 250, (1, 1, 0)));

    let script = Script::new([(0, Ok(()))]);
    let mut items = pin!(subject.policy().stream(|| open(&script, 9)));
    assert_eq!(items.next().await, Some(Ok(0)));
    sleep(ms(250)).await;
    assert_eq!((kind(items.next().await.unwrap()), items.next().await), (DeadlineExceeded, None));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_a_probe_until_its_first_item_and_an_open_circuit_refuses_it_unopened() {
    for counts in [Counts::Attempts, Counts::Calls] {
        let subject = Subject::build(|p| p.circuit(Circuit::new().consecutive_failures(1).counts(counts)));
        read(&subject, 2, [(0, Ok(())), (0, Err(FATAL))]).await;
        let script = Script::new([(0, Ok(()))]);
        assert_eq!(kind(pin!(subject.policy().stream(|| open(&script, 2))).next().await.unwrap()), CircuitOpen);
        sleep(HOUR).await;
        let mut probe = Box::pin(subject.policy().stream(|| open(&script, 2)));
        assert_eq!((probe.next().await, subject.state()), (Some(Ok(0)), CircuitState::Closed));
        assert_eq!(subject.call(Ok(())).await, Ok(()));
        drop(probe);
        assert_eq!(subject.window(), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_source_is_a_failure_and_frees_the_slot() {
    let subject = guarded(|p| p);
    let source = || async { Ok(stream::iter([1, 0]).map(|divisor| Item::Ok(1 / divisor))) };
    assert!(tokio::spawn(subject.policy().stream(source).count()).await.unwrap_err().is_panic());
    assert_eq!((subject.counts().failed, held(&subject)), (1, (1, 1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_has_the_first_item_becomes_the_stream() {
    let hedge = Hedge::new().after(ms(100));
    let subject = Subject::build(|p| p.hedge(hedge).circuit(Circuit::new()).bulkhead(Bulkhead::new()));
    let script = Script::new([(HANG, Ok(())), (10, Ok(()))]);
    let mut items =
        pin!(subject.policy().stream(|| async { Ok(open(&script, 2).await?.map(|item| item.map(|_| attempt()))) }));
    assert_eq!((items.next().await, held(&subject)), (Some(Ok(Some(2))), (0, 0, 1)));
    assert_eq!(items.collect::<Vec<_>>().await, [Ok(Some(2))]);
    assert_eq!((subject.counts().calls, subject.counts().attempts, held(&subject)), (1, 2, (1, 0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_late_item_can_settle_the_cost_or_pause_the_limit() {
    let subject = Subject::build(|p| p.rate_limit(RateLimit::new().rate(100)));
    let source = || async { Ok(stream::iter([10, 30]).inspect(|used| settle_cost(*used)).map(|_| Item::Ok(0))) };
    assert_eq!((subject.policy().stream(source).cost(80).count().await, subject.bucket().tokens), (2, 70.0));
    read(&subject, 2, [(0, Ok(())), (0, Err(hinted(secs(1))))]).await;
    assert_eq!(kind(subject.call(Ok(())).await), RateLimited);
}

#[tokio::test(start_paused = true)]
async fn key_classify_and_on_reject_apply_to_the_whole_stream() {
    let subject = Subject::build(|p| p.circuit(Circuit::new().consecutive_failures(1)));
    let read = async |key: &str| {
        let items = subject.policy().stream(|| async { Ok(stream::iter([Ok(1), Err("broken")])) }).key(key);
        items.classify(|_| Verdict::fatal()).on_reject(|rejection| rejection.kind().as_str()).collect::<Vec<_>>().await
    };
    assert_eq!(read("a").await, [Ok(1), Err("broken")]);
    assert_eq!(read("a").await, [Err("circuit_open")]);
    assert_eq!(read("b").await, [Ok(1), Err("broken")]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_the_source_makes_borrow_its_slot() {
    let subject = guarded(|p| p);
    let pages = subject.policy().stream(|| async { Ok(stream::iter(0..3).then(|_| subject.call(Ok(())))) });
    assert_eq!((pages.collect::<Vec<_>>().await, held(&subject)), (vec![Ok(()); 3], (1, 0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_outlives_the_attempt_that_opened_it_keeps_the_slot() {
    let (subject, script) = (guarded(|p| p), Script::new([(0, Ok(()))]));
    let mut items = Box::pin(subject.policy().stream(|| open(&script, 2)));
    subject.policy().run_once(async { items.next().await.unwrap() }).await.unwrap();
    assert_eq!(kind(subject.call(Ok(())).await), BulkheadFull);
    drop(items);
    assert_eq!(subject.call(Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn new_timeouts_apply_to_the_next_stream() {
    let subject = guarded(|p| p.stream(Streaming::new().idle(ms(10))));
    assert_eq!(kind(read(&subject, 2, [(50, Ok(()))]).await.0.remove(1)), TimedOut);
    subject.rebuild(|p| p.stream(Streaming::new().idle(std::time::Duration::MAX)));
    assert_eq!(read(&subject, 2, [(50, Ok(()))]).await.0, [Ok(0), Ok(1)]);
}
