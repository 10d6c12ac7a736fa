//! Which stalled attempts are cut short, and when.

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use resilience::{Bulkhead, RejectionKind};
use tests::{Call, Fault, HANG, OnDrop, Outcome, Recorder, Script, Subject, TRANSIENT, both, kind, ms, secs, timed};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::world::{Dependency, QUICK, ended, guarded, keep_busy, offer, start_all};

/// Fills the slots with calls that hang, and asserts that minutes of need cut none.
async fn assert_never_cut(subject: &Subject, hang: impl FnMut() -> Call) {
    Dependency::known_to(subject, QUICK).await;
    let hung = start_all(subject.slots().limit as usize, hang).await;
    let tally = offer(1, secs(400), || subject.call(Ok(()))).await;
    assert_eq!((ended(&hung), tally.unserved().await, subject.counts().timeouts), (0, 400, 0));
}

fn ends(calls: Vec<JoinHandle<Outcome>>) -> Vec<RejectionKind> {
    calls.into_iter().filter_map(FutureExt::now_or_never).map(|outcome| kind(outcome.unwrap())).collect()
}

fn ten_slots() -> Subject {
    Subject::build(|policy| guarded(policy, Bulkhead::new().concurrency(10)))
}

both! {
    #[policy(circuit, retry, bulkhead(concurrency = 10, queue = 0))]
    async fn none_is_cut_before_thirty_seconds_and_then_only_as_many_as_are_needed(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let _hung = start_all(10, || subject.hang()).await;
        offer(20, ms(29_900), || subject.call(Ok(()))).await;
        assert_eq!(subject.counts().timeouts, 0);
        offer(20, secs(3), || subject.call(Ok(()))).await;
        assert_eq!(offer(20, secs(60), || subject.call(Ok(()))).await.unserved().await, 0);
        // The first that was cut has been retried, and hangs again.
        assert_eq!(subject.counts().timeouts, 2);
    }

    #[policy(circuit, retry, bulkhead(concurrency = 11))]
    async fn none_is_cut_while_a_slot_is_free(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let _hung = start_all(10, || subject.hang()).await;
        let tally = offer(2, secs(400), || subject.slow(QUICK, Ok(()))).await;
        assert_eq!((tally.unserved().await, subject.counts().timeouts), (0, 0));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 10))]
    async fn the_first_call_after_a_quiet_hour_gets_a_slot(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let _hung = start_all(10, || subject.hang()).await;
        sleep(secs(3_600)).await;
        assert_eq!(timed(subject.slow(QUICK, Ok(()))).await, (Ok(()), QUICK));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 10))]
    async fn so_does_the_first_after_an_hour_of_other_traffic(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        keep_busy(&subject);
        let _hung = start_all(10, || subject.hang()).await;
        sleep(secs(3_600)).await;
        assert_eq!(timed(subject.slow(QUICK, Ok(()))).await, (Ok(()), QUICK));
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn until_an_answer_comes_probes_take_one_anothers_slot_and_no_more(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let (first, later) = (Script::new([(HANG, Ok(()))]), Script::new([(HANG, Ok(()))]));
        let _hung = start_all(20, || subject.play(&first).map(|result| result.map(drop)).boxed()).await;
        offer(20, secs(300), || subject.play(&later).map(|result| result.map(drop))).await;
        assert_eq!(first.running(), 19);
        let probes = later.starts();
        assert!(probes.len() > 25, "{probes:?}");
        assert!(probes.windows(2).all(|pair| pair[1] - pair[0] >= 5_000), "each runs until it stalls: {probes:?}");
    }

    #[policy(circuit, retry, bulkhead(concurrency = 10))]
    async fn a_cut_ends_in_timed_out_where_the_circuit_stops_the_retry(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let hung = start_all(10, || subject.hang()).await;
        // It is cut at 30 s, and waits for the probe that took its slot for up to `max_delay`.
        offer(20, secs(45), || subject.hang()).await;
        assert_eq!(ends(hung), [RejectionKind::TimedOut]);
    }

    #[policy(circuit, retry, bulkhead(concurrency = 20))]
    async fn retries_of_cut_attempts_wait_for_a_tenth_of_the_slots_but_not_for_ever(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let hung = start_all(20, || subject.hang()).await;
        offer(5, secs(300), || subject.call(Ok(()))).await;
        // Two retries hang again, and the third leaves its slot to the calls that are answered.
        assert_eq!((subject.counts().timeouts, subject.load(), ended(&hung)), (3, (19, 0), 0));
        offer(5, secs(40), || subject.call(Ok(()))).await;
        assert_eq!(ends(hung), [RejectionKind::TimedOut]);
    }

    #[policy(circuit, retry, bulkhead(concurrency = 9))]
    async fn fewer_than_ten_are_not_cut(subject: Subject) {
        assert_never_cut(&subject, || subject.hang()).await;
    }

    #[policy(circuit, retry(idempotent = false), bulkhead(concurrency = 10))]
    async fn what_is_not_safe_to_repeat_is_not_cut(subject: Subject) {
        assert_never_cut(&subject, || subject.hang()).await;
    }

    #[policy(circuit, bulkhead(concurrency = 10))]
    async fn what_has_no_retries_is_not_cut(subject: Subject) {
        assert_never_cut(&subject, || subject.hang()).await;
    }

    #[policy(circuit(min_calls = 100), retry(max = 1, budget = false), bulkhead(concurrency = 10))]
    async fn a_last_attempt_is_not_cut(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let fails_then_hangs = || async { if tests::attempt() == 1 { Err(TRANSIENT) } else { std::future::pending().await } };
        let hung = start_all(10, || subject.run(fails_then_hangs)).await;
        sleep(secs(1)).await;
        offer(1, secs(400), || subject.call(Ok(()))).await;
        assert_eq!((ended(&hung), subject.load().0, subject.counts().timeouts), (0, 10, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_runs_once_is_not_cut() {
    let subject = ten_slots();
    assert_never_cut(&subject, || subject.policy().run_once(std::future::pending()).boxed()).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_has_had_an_item_is_not_cut() {
    let subject = ten_slots();
    let open = || async { Ok::<_, Fault>(stream::iter([Ok(())]).chain(stream::pending())) };
    assert_never_cut(&subject, || subject.policy().stream(open).try_collect().boxed()).await;
}

#[tokio::test(start_paused = true)]
async fn the_retry_of_a_cut_attempt_gets_ten_times_as_long() {
    let (subject, lives) = (ten_slots(), Recorder::default());
    Dependency::known_to(&subject, QUICK).await;
    let _never_cut = start_all(9, || subject.policy().run_once(std::future::pending()).boxed()).await;
    let recorder = lives.clone();
    tokio::spawn(subject.run(move || {
        let (lives, began) = (recorder.clone(), Instant::now());
        async move {
            let _life = OnDrop(|| lives.push(began.elapsed().as_secs()));
            std::future::pending().await
        }
    }));
    offer(5, secs(1_000), || subject.call(Ok(()))).await;
    // While the circuit is open, it takes the next probe to need the slot.
    let lives = lives.take();
    assert!(matches!(lives[..], [30..35, 300..305]), "{lives:?}");
}
