//! Another stream in place of one that has no first item.

use std::pin::pin;

use futures_util::stream::{self, FusedStream};
use futures_util::{Stream, StreamExt};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Streaming, attempt, remaining};
use tests::{CONFLICT, FATAL, Fault, HANG, Outcome, PERMANENT, Recorder, Script, Subject, TRANSIENT, kind, ms, secs};
use tokio::time::sleep;

use super::{Item, guarded, held, open, retry};

const SPARE: [Item; 2] = [Ok(70), Ok(71)];

/// Every item of a stream that falls back on [`SPARE`], and the error that its fallback was given.
async fn read<const N: usize>(subject: &Subject, length: usize, steps: [(u64, Outcome); N]) -> (Vec<Item>, Outcome) {
    let (script, mut given) = (Script::new(steps), Ok(()));
    let items = subject.policy().stream(|| open(&script, length)).fallback(|error| {
        given = Err(error);
        async { Ok(stream::iter(SPARE)) }
    });
    (items.collect().await, given)
}

async fn unopened() -> Result<stream::Empty<Item>, Fault> {
    Err(TRANSIENT)
}

#[tokio::test(start_paused = true)]
async fn it_runs_once_after_the_retries_on_an_error_that_is_not_permanent() {
    for (fault, attempts) in [(TRANSIENT, 4), (CONFLICT, 4), (FATAL, 1)] {
        let subject = guarded(|p| p.retry(retry()));
        assert_eq!(read(&subject, 3, [(0, Err(fault.clone()))]).await, (SPARE.into(), Err(fault)));
        let counts = subject.counts();
        assert_eq!((counts.calls, counts.failed, counts.attempts, counts.fallbacks), (1, 1, attempts, 1));
        assert_eq!(subject.events.take().iter().filter(|e| matches!(e, resilience::Event::Fallback { .. })).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn it_runs_on_every_rejection() {
    let (broken, full) = (guarded(|p| p), guarded(|p| p));
    broken.circuit().force_open();
    let _holder = full.park().await;
    for (subject, rejection) in [
        (broken, CircuitOpen),
        (full, BulkheadFull),
        (guarded(|p| p.stream(Streaming::new().first_item(ms(80)))), TimedOut),
        (guarded(|p| p.deadline(ms(80))), DeadlineExceeded),
    ] {
        let (items, given) = read(&subject, 3, [(HANG, Ok(()))]).await;
        assert_eq!((items, kind(given)), (SPARE.into(), rejection));
        assert_eq!((subject.counts().rejected_as(rejection), subject.counts().fallbacks), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_not_run_on_a_permanent_error_an_empty_stream_or_a_retry_that_helps() {
    let subject = guarded(|p| p.retry(retry()));
    assert_eq!(read(&subject, 3, [(0, Err(PERMANENT))]).await, (vec![Err(PERMANENT)], Ok(())));
    assert_eq!(read(&subject, 0, [(0, Ok(()))]).await, (vec![], Ok(())));
    assert_eq!(read(&subject, 1, [(0, Err(TRANSIENT)), (0, Ok(()))]).await, (vec![Ok(1)], Ok(())));
    assert_eq!(subject.counts().fallbacks, 0);
}

#[tokio::test(start_paused = true)]
async fn it_neither_runs_nor_is_counted_after_the_first_item() {
    let subject = guarded(|p| p);
    assert_eq!(read(&subject, 3, [(0, Ok(())), (0, Err(TRANSIENT))]).await, (vec![Ok(0), Err(TRANSIENT)], Ok(())));
    assert_eq!(subject.counts().fallbacks, 0);

    let idle = guarded(|p| p.stream(Streaming::new().idle(ms(80))));
    for (subject, limit) in [(idle, TimedOut), (guarded(|p| p.deadline(ms(80))), DeadlineExceeded)] {
        let (mut items, given) = read(&subject, 3, [(0, Ok(())), (HANG, Ok(()))]).await;
        assert_eq!((kind(items.remove(1)), items, given), (limit, vec![Ok(0)], Ok(())));
        assert_eq!(subject.counts().fallbacks, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn it_may_fail_to_open_or_later_and_the_stream_ends_there() {
    let subject = guarded(|p| p);
    for (opened, expected) in [
        (Err(FATAL), vec![Err(FATAL)]),
        (Ok(vec![Ok(70), Err(CONFLICT), Ok(71)]), vec![Ok(70), Err(CONFLICT)]),
        (Ok(vec![]), vec![]),
    ] {
        let mut items = pin!(subject.policy().stream(unopened).fallback(|_| async { opened.map(stream::iter) }));
        assert_eq!(items.as_mut().collect::<Vec<_>>().await, expected);
        assert_eq!((items.is_terminated(), items.next().await), (true, None));
    }
    assert_eq!((subject.counts().calls, subject.counts().fallbacks, held(&subject)), (3, 3, (3, 3, 0)));
}

#[tokio::test(start_paused = true)]
async fn it_holds_no_slot_and_has_no_time_limit() {
    let subject = guarded(|p| p.deadline(ms(80)).stream(Streaming::new().idle(ms(10))));
    let (script, seen) = (Script::new([(500, Ok(()))]), Recorder::default());
    let items = subject.policy().stream(unopened).fallback(|_| async {
        sleep(secs(1)).await;
        Ok(open(&script, 2).await?.inspect(|_| seen.push((attempt(), remaining(), subject.load()))))
    });
    assert_eq!((items.collect::<Vec<_>>().await, seen.take()), (vec![Ok(0), Ok(1)], vec![(None, None, (0, 0)); 2]));
}

#[tokio::test(start_paused = true)]
async fn a_task_may_read_a_stream_whose_fallback_borrows() {
    async fn lengths(text: &str) -> Result<impl Stream<Item = Item>, Fault> {
        Ok(stream::iter(Vec::from_iter(text.split(' ').map(|word| Ok(word.len())))))
    }
    let (subject, text) = (guarded(|p| p), "a bc".to_owned());
    let task = tokio::spawn(async move {
        subject.policy().stream(unopened).fallback(|_| lengths(&text)).key("a").collect::<Vec<_>>().await
    });
    assert_eq!(task.await.unwrap(), [Ok(1), Ok(2)]);
}
