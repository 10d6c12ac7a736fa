//! `spawn_blocking`.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use resilience::{Bulkhead, Hedge, RejectionKind, Retry, spawn_blocking, stop_retries};
use tests::{Fault, Load, Outcome, PERMANENT, Subject, TRANSIENT, attempt, kind, ms, secs};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::Sdk;

async fn until_idle(subject: &Subject) {
    while subject.load().0 > 0 {
        sleep(ms(1)).await;
    }
}

#[tokio::test]
async fn threads_that_outlive_their_timeouts_keep_to_the_bulkhead() {
    let subject = Subject::build(|policy| policy.bulkhead(Bulkhead::new().concurrency(4).queue(80)).timeout(ms(2)));
    let sdk = Arc::new(Sdk::default());
    let quote = |_| {
        let sdk = sdk.clone();
        subject.run(move || {
            let sdk = sdk.clone();
            async move { spawn_blocking(move || sdk.enter(ms(30))).await.map_err(|_| TRANSIENT) }
        })
    };
    Load::batch(40).offer(quote).await;
    until_idle(&subject).await;
    assert!(subject.counts().timeouts > 0);
    assert_eq!(sdk.most.load(SeqCst), 4);
}

#[tokio::test]
async fn a_slot_is_held_until_the_last_thread_of_a_dropped_call_has_returned_or_panicked() {
    let subject = Subject::build(|policy| policy.bulkhead(Bulkhead::new().concurrency(1).queue(0)));
    let ((first, one), (second, other)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
    let (returned, has_returned) = tokio::sync::oneshot::channel();
    let mut call = subject.once(async move {
        let one = spawn_blocking(move || returned.send(one.recv()));
        let _ = tokio::join!(one, spawn_blocking(move || other.recv().unwrap()));
        Ok(())
    });
    assert!(futures_util::poll!(&mut call).is_pending());
    drop((call, first));
    let _ = has_returned.await;
    assert_eq!(kind(subject.call(Ok(())).await), RejectionKind::BulkheadFull);
    drop(second);
    until_idle(&subject).await;
    assert_eq!(subject.call(Ok(())).await, Ok(()));
}

#[tokio::test]
async fn a_thread_sees_its_attempt_and_borrows_its_slot() {
    let subject = Subject::build(|policy| policy.bulkhead(Bulkhead::new().concurrency(1).queue(0)).timeout(secs(60)));
    let policy = subject.policy().clone();
    let seen = subject.fetch(move || {
        let policy = policy.clone();
        let work =
            move || (attempt(), resilience::remaining().is_some(), policy.blocking(|| Ok::<_, Fault>(())).call());
        async { Ok(spawn_blocking(work).await.unwrap()) }
    });
    assert_eq!((seen.await, subject.load()), (Ok((1, true, Ok(()))), (0, 0)));
}

/// A call each of whose attempts does `work` on a thread.
async fn on_threads(subject: &Subject, work: impl Fn() -> Outcome + Clone + Send + Sync + 'static) -> Outcome {
    let result = subject.run(move || {
        let work = work.clone();
        async { spawn_blocking(work).await.unwrap() }
    });
    result.await
}

fn repeating() -> [Subject; 2] {
    [
        Subject::build(|policy| {
            policy.bulkhead(Bulkhead::new()).retry(Retry::new().max(1).delay(ms(1))).timeout(ms(300))
        }),
        Subject::build(|policy| policy.bulkhead(Bulkhead::new()).hedge(Hedge::new().after(ms(300)))),
    ]
}

#[tokio::test]
async fn an_unsafe_step_in_a_thread_stops_the_retry_or_the_hedge() {
    for subject in repeating() {
        let result = on_threads(&subject, || {
            stop_retries();
            std::thread::sleep(ms(400));
            Err(TRANSIENT)
        });
        assert!(result.await.is_err());
        assert_eq!(subject.counts().attempts, 1);
    }
}

#[tokio::test]
async fn a_slow_thread_is_replaced_and_then_cannot_take_an_unsafe_step() {
    let unsafe_call = || drop(Retry::new().idempotent(false).blocking(|| Outcome::Ok(())).call());
    let kinds: [fn(); 3] = [stop_retries, unsafe_call, || drop(resilience::spawn(async {}))];
    for (subject, step) in kinds.into_iter().flat_map(|step| repeating().map(|subject| (subject, step))) {
        let (steps, call_is_over) = (Arc::new(AtomicU32::new(0)), Arc::new(Semaphore::new(0)));
        let (counted, gate) = (steps.clone(), call_is_over.clone());
        let result = on_threads(&subject, move || {
            while attempt() == 1 && !gate.is_closed() {
                std::thread::sleep(ms(1));
            }
            step();
            counted.fetch_add(1, SeqCst);
            Ok(())
        });
        assert_eq!(result.await, Ok(()));
        call_is_over.close();
        until_idle(&subject).await;
        assert_eq!((steps.load(SeqCst), subject.counts().attempts), (1, 2));
    }
}

#[tokio::test]
async fn a_call_vouches_for_a_step_in_a_thread_that_it_has_awaited() {
    let subject = Subject::build(|policy| policy.retry(Retry::new().max(1).delay(ms(1)).idempotent(true)));
    let step = || Retry::new().idempotent(false).blocking(|| Err(TRANSIENT)).call();
    assert_eq!((on_threads(&subject, step).await, subject.counts().attempts), (Err(TRANSIENT), 2));
}

#[tokio::test]
async fn a_thread_whose_attempt_is_not_replaced_may_take_its_step_after_the_call() {
    let subject = Subject::build(|policy| policy.retry(Retry::new()));
    let ((go, gate), (keep, kept)) = (mpsc::channel::<()>(), mpsc::channel());
    let body = async move {
        keep.send(spawn_blocking(move || (gate.recv(), stop_retries()))).unwrap();
        Err(PERMANENT)
    };
    assert_eq!(subject.once(body).await, Err(PERMANENT));
    drop(go);
    assert!(kept.recv().unwrap().await.is_ok());
}

#[tokio::test]
async fn a_step_in_a_thread_that_nobody_awaits_is_not_forgotten_among_many_others() {
    let subject = Subject::build(|policy| policy.retry(Retry::new()));
    let body = async {
        let (returned, has_returned) = tokio::sync::oneshot::channel();
        drop(spawn_blocking(|| (stop_retries(), returned.send(()))));
        has_returned.await.unwrap();
        for _ in 0..20 {
            spawn_blocking(|| ()).await.unwrap();
        }
        Err(TRANSIENT)
    };
    assert_eq!((subject.once(body).await, subject.counts().attempts), (Err(TRANSIENT), 1));
}

#[tokio::test]
async fn a_thread_that_runs_on_keeps_the_slot_however_many_others_have_come_and_gone() {
    let subject = Subject::build(|policy| policy.bulkhead(Bulkhead::new()));
    let (go, gate) = mpsc::channel::<()>();
    let body = async {
        drop(spawn_blocking(move || gate.recv()));
        for _ in 0..20 {
            spawn_blocking(|| ()).await.unwrap();
        }
        Ok(())
    };
    assert_eq!((subject.once(body).await, subject.load().0), (Ok(()), 1));
    drop(go);
    until_idle(&subject).await;
}
