//! Slots are conserved, and the queue is fair.

use futures_util::future::join_all;
use futures_util::poll;
use resilience::RejectionKind::{BulkheadFull, TimedOut};
use tests::{
    OnDrop, PERMANENT, Parked, Recorder, Subject, TRANSIENT, both, kind, let_tasks_run, ms, panics, rejection, secs,
    timed,
};
use tokio::time::sleep;

both!(
    #[policy(bulkhead)]
    async fn by_default_100_run_and_50_wait_for_ten_seconds(subject: Subject) {
        let calls: Vec<_> = (0..150).map(|_| tokio::spawn(timed(subject.slow(secs(60), Ok(()))))).collect();
        let_tasks_run().await;
        assert_eq!(subject.load(), (100, 50));
        let refused = rejection(subject.run(panics).await);
        assert_eq!((refused.kind(), refused.name()), (BulkheadFull, &*subject.name));

        let ends: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
        assert!(ends[..100].iter().all(|end| *end == (Ok(()), secs(60))));
        assert!(ends[100..].iter().all(|(result, took)| (kind(result.clone()), *took) == (BulkheadFull, secs(10))));
        assert_eq!(subject.load(), (0, 0));
    }

    #[policy(bulkhead(concurrency = 1, max_wait = "0s"))]
    async fn a_max_wait_of_zero_fails_fast(subject: Subject) {
        let _holder = subject.park().await;
        let (refused, took) = timed(subject.run(panics)).await;
        assert_eq!((kind(refused), took), (BulkheadFull, ms(0)));
    }

    #[policy(bulkhead(concurrency = 1, queue = 0), timeout = "1s")]
    async fn a_slot_comes_back_once_however_its_attempt_ends(subject: Subject) {
        assert_eq!(subject.call(Ok(())).await, Ok(()));
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(subject.call(Err(PERMANENT)).await, Err(PERMANENT));
        assert_eq!(kind(subject.hang().await), TimedOut);
        assert!(tokio::spawn(subject.run(panics)).await.unwrap_err().is_panic());
        subject.park().await.cancel().await;
        drop(subject.hang());

        let holder = subject.park().await;
        assert!(holder.has_started());
        assert_eq!(kind(subject.call(Ok(())).await), BulkheadFull);
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn freed_slots_go_to_the_oldest_live_waiter(subject: Subject) {
        let holder = subject.park().await;
        let [first, gone, second] = [subject.park().await, subject.park().await, subject.park().await];
        gone.cancel().await;
        assert_eq!(holder.finish(Ok(())).await, Ok(()));
        assert_eq!([&first, &second].map(Parked::has_started), [true, false]);
        first.cancel().await;
        assert!(second.has_started());
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn a_newcomer_does_not_overtake_a_waiter_that_has_yet_to_wake(subject: Subject) {
        subject.calls(3, Ok(())).await;
        let (mut holder, mut waiter, mut newcomer) = (subject.hang(), subject.call(Ok(())), subject.call(Ok(())));
        assert!(poll!(&mut holder).is_pending() && poll!(&mut waiter).is_pending());
        drop(holder);
        assert!(poll!(&mut newcomer).is_pending());
        assert_eq!((waiter.await, newcomer.await), (Ok(()), Ok(())));
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn a_waiter_that_is_dropped_before_it_wakes_passes_its_slot_on(subject: Subject) {
        let (mut holder, mut waiter) = (subject.hang(), subject.hang());
        assert!(poll!(&mut holder).is_pending() && poll!(&mut waiter).is_pending());
        let next = subject.park().await;
        drop((holder, waiter));
        let_tasks_run().await;
        assert_eq!((next.has_started(), subject.load()), (true, (1, 0)));
    }

    #[policy(bulkhead(concurrency = 1, queue = 2, max_wait = "2s"))]
    async fn a_waiter_that_times_out_takes_no_slot_that_is_freed_later(subject: Subject) {
        let (holder, impatient) = (subject.park().await, subject.park().await);
        sleep(secs(1)).await;
        let next = subject.park().await;
        sleep(ms(1_001)).await;
        assert_eq!((kind(impatient.finish(Ok(())).await), subject.load()), (BulkheadFull, (1, 1)));

        assert_eq!(holder.finish(Ok(())).await, Ok(()));
        assert!(next.has_started());
        assert_eq!((next.finish(Ok(())).await, subject.load()), (Ok(()), (0, 0)));
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn a_waiter_that_moves_to_another_task_is_woken_there(subject: Subject) {
        let (holder, mut waiter) = (subject.park().await, subject.call(Ok(())));
        assert!(poll!(&mut waiter).is_pending());
        let waiter = tokio::spawn(timed(waiter));
        let_tasks_run().await;
        holder.cancel().await;
        assert_eq!(waiter.await.unwrap(), (Ok(()), ms(0)));
    }

    #[policy(circuit, bulkhead(concurrency = 1), timeout = "1s")]
    async fn a_body_is_dropped_before_its_outcome_is_recorded_and_its_slot_freed(subject: Subject) {
        let seen = Recorder::default();
        let watched = || {
            let (inner, seen) = (subject.clone(), seen.clone());
            subject.run(move || {
                let (inner, seen) = (inner.clone(), seen.clone());
                async move {
                    let _watch = OnDrop(|| seen.push((inner.window(), inner.load())));
                    std::future::pending().await
                }
            })
        };
        assert!(tokio::time::timeout(ms(1), watched()).await.is_err());
        assert_eq!(kind(watched().await), TimedOut);
        assert_eq!(seen.take(), [((0, 0), (1, 0)); 2]);
        assert_eq!((subject.window(), subject.load()), ((1, 1), (0, 0)));
    }

    #[policy(circuit(min_calls = 1), bulkhead(concurrency = 1))]
    async fn an_outcome_is_recorded_before_its_slot_is_freed(subject: Subject) {
        let loads = Recorder::default();
        let (inner, seen) = (subject.clone(), loads.clone());
        let listener = subject.registry.on_event(move |_| seen.push(inner.load()));
        subject.calls(1, Err(TRANSIENT)).await;
        assert_eq!(loads.take(), [(1, 0)]);
        subject.registry.remove_listener(listener);
    }
);
