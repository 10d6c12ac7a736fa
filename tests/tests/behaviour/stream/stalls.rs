//! Readers that stop reading, and keep their stream.

use std::pin::pin;

use futures_util::{StreamExt, poll};
use resilience::RejectionKind::DeadlineExceeded;
use resilience::{Bulkhead, Circuit, CircuitState, Counts, Event, Hedge, Streaming};
use tests::{FATAL, HANG, HOUR, Script, Subject, kind, ms, secs, timed};
use tokio::time::sleep;

use super::{guarded, held, open};

#[track_caller]
fn assert_cut_once(subject: &Subject) {
    let counts = subject.counts();
    assert_eq!((counts.calls, counts.rejected_as(DeadlineExceeded), counts.attempts, counts.timeouts), (1, 1, 1, 1));
    assert_eq!(held(subject), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_slot_is_freed_at_the_deadline_and_the_reader_gets_the_rejection_and_then_the_end() {
    for read in [1, 5] {
        let (subject, script) = (guarded(|p| p.deadline(ms(700))), Script::new([(0, Ok(()))]));
        let mut items = pin!(subject.policy().stream(|| open(&script, 9)));
        assert_eq!(items.as_mut().take(read).count().await, read);
        sleep(ms(699)).await;
        assert_eq!((held(&subject), subject.counts().calls), ((0, 0, 1), 0));
        sleep(ms(1)).await;
        assert_cut_once(&subject);
        sleep(HOUR).await;
        assert_eq!((kind(items.next().await.unwrap()), items.next().await), (DeadlineExceeded, None));
        assert_cut_once(&subject);
        assert!(matches!(subject.events.take()[..], [Event::TimedOut { .. }]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_was_waiting_and_is_no_longer_polled_has_one_grace() {
    for second_item in [50, HANG] {
        let (subject, script) = (guarded(|p| p.deadline(ms(700))), Script::new([(0, Ok(())), (second_item, Ok(()))]));
        let mut items = pin!(subject.policy().stream(|| open(&script, 9)));
        assert_eq!(items.next().await, Some(Ok(0)));
        assert!(poll!(items.next()).is_pending());
        sleep(ms(699)).await;
        assert_eq!(held(&subject), (0, 0, 1));
        sleep(ms(11)).await;
        assert_cut_once(&subject);
        assert_eq!((kind(items.next().await.unwrap()), items.next().await), (DeadlineExceeded, None));
        assert_eq!(script.running(), 0);
        assert_cut_once(&subject);
    }
}

#[tokio::test(start_paused = true)]
async fn the_slot_goes_to_a_waiter_and_a_late_drop_frees_and_counts_nothing() {
    let subject = Subject::build(|p| p.deadline(secs(2)).bulkhead(Bulkhead::new().concurrency(1)));
    let script = Script::new([(0, Ok(()))]);
    let mut items = Box::pin(subject.policy().stream(|| open(&script, 9)));
    assert_eq!(items.next().await, Some(Ok(0)));
    sleep(ms(1_500)).await;
    assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), ms(500)));

    let _holder = subject.park().await;
    drop(items);
    let counts = subject.counts();
    assert_eq!((subject.load(), counts.calls, counts.succeeded, counts.rejected), ((1, 0), 2, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_ends_or_is_dropped_in_time_is_not_cut_later() {
    let (subject, script) = (guarded(|p| p.deadline(secs(1))), Script::new([(0, Ok(()))]));
    let mut finished = pin!(subject.policy().stream(|| open(&script, 2)));
    assert_eq!(finished.as_mut().count().await, 2);
    assert_eq!(subject.policy().stream(|| open(&script, 9)).take(1).count().await, 1);
    sleep(secs(2)).await;
    assert_eq!((finished.next().await, subject.counts().calls, held(&subject)), (None, 2, (2, 0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_probe_neither_reopens_its_circuit_nor_blocks_the_next() {
    for counts in [Counts::Attempts, Counts::Calls] {
        let circuit = Circuit::new().consecutive_failures(1).open_for(secs(60)).counts(counts);
        let (subject, script) = (Subject::build(|p| p.circuit(circuit).deadline(secs(1))), Script::new([(0, Ok(()))]));
        subject.calls(1, Err(FATAL)).await;
        sleep(HOUR).await;
        let mut probe = pin!(subject.policy().stream(|| open(&script, 9)));
        assert_eq!(probe.next().await, Some(Ok(0)));
        sleep(secs(1)).await;
        assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), CircuitState::Closed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_became_the_stream_is_cut_at_the_deadline_of_its_call() {
    let subject = Subject::build(|p| {
        p.hedge(Hedge::new().after(ms(100))).deadline(ms(700)).circuit(Circuit::new()).bulkhead(Bulkhead::new())
    });
    let script = Script::new([(HANG, Ok(())), (0, Ok(()))]);
    let mut items = pin!(subject.policy().stream(|| open(&script, 9)));
    assert_eq!(timed(items.next()).await, (Some(Ok(1)), ms(100)));
    sleep(ms(600)).await;
    assert_eq!((held(&subject), subject.counts().calls), ((0, 0, 0), 1));
    assert_eq!(kind(items.next().await.unwrap()), DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_counts_against_the_circuit_unless_the_reader_took_most_of_the_time() {
    for (reads_for, idle, failures) in [(350, HOUR, 1), (351, HOUR, 0), (500, ms(100), 1)] {
        let subject = guarded(|p| p.deadline(ms(700)).stream(Streaming::new().idle(idle)));
        let script = Script::new([(0, Ok(())), (HANG, Ok(()))]);
        let mut items = pin!(subject.policy().stream(|| open(&script, 9)));
        assert_eq!(items.next().await, Some(Ok(0)));
        sleep(ms(reads_for)).await;
        assert!(items.next().await.unwrap().is_err());
        assert_eq!(held(&subject), (failures, failures, 0), "{reads_for}");
    }
}
