//! Breaks that follow the outage, and what begins and ends an outage.

use std::time::Duration;

use resilience::CircuitState::{Closed, HalfOpen, Open};
use resilience::RejectionKind::{CircuitOpen, TimedOut};
use resilience::{Cause, Verdict};
use tests::{FATAL, Fault, Load, PERMANENT, Script, Server, Subject, TRANSIENT, both, kind, ms, rejection, secs};
use tokio::time::{Instant, sleep};

use super::next_break;

fn break_left(subject: &Subject) -> Duration {
    subject.circuit_snapshot().retry_after.unwrap()
}

/// The breaks of an outage in which every call is a probe.
async fn unwatched_breaks(subject: &Subject, count: usize) -> Vec<Duration> {
    let mut breaks = Vec::new();
    for _ in 0..count {
        assert_eq!(subject.call(Err(FATAL)).await, Err(FATAL));
        breaks.push(break_left(subject));
        sleep(break_left(subject)).await;
    }
    breaks
}

both!(
    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0))]
    async fn the_break_is_short_at_first_and_grows_to_30_seconds_until_it_closes(subject: Subject) {
        let breaks = unwatched_breaks(&subject, 7).await;
        let millis = Vec::from_iter(breaks.iter().map(Duration::as_millis));
        assert_eq!(millis, [500, 1_837, 4_088, 9_096, 20_237, 30_000, 30_000]);
        subject.call(Ok(())).await.unwrap();
        assert_eq!(unwatched_breaks(&subject, 1).await, [ms(500)]);
    }

    #[policy(circuit(consecutive_failures = 2, open_jitter = 0.0))]
    async fn the_first_break_is_as_long_as_the_failures_had_lasted_up_to_a_second(subject: Subject) {
        for (lasted, length) in [(100, 500), (800, 800), (9_000, 1_000)] {
            subject.calls(1, Err(FATAL)).await;
            sleep(ms(lasted)).await;
            assert_eq!(unwatched_breaks(&subject, 1).await, [ms(length)]);
            subject.call(Ok(())).await.unwrap();
        }
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 1.0, max_open_for = "7s"))]
    async fn max_open_for_alone_caps_it_with_its_jitter(subject: Subject) {
        let breaks = unwatched_breaks(&subject, 60).await;
        assert!((ms(6_500)..=secs(7)).contains(breaks.iter().max().unwrap()), "{breaks:?}");
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0, max_open_for = "80ms"))]
    async fn a_cap_below_the_shortest_break_holds(subject: Subject) {
        assert_eq!(unwatched_breaks(&subject, 3).await, [ms(80); 3]);
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0))]
    async fn refusals_shorten_the_break_under_way_down_to_a_quarter_of_a_second(subject: Subject) {
        unwatched_breaks(&subject, 3).await;
        subject.calls(1, Err(FATAL)).await;
        let unshortened = break_left(&subject);
        assert_eq!(subject.admitted(200).await, 0);
        assert!((unshortened / 11..unshortened / 9).contains(&break_left(&subject)), "{:?}", break_left(&subject));
        assert_eq!((subject.admitted(5_000).await, break_left(&subject)), (0, ms(250)));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "13s", open_jitter = 0.0))]
    async fn a_break_that_is_set_is_kept_whatever_the_age_and_the_refusals(subject: Subject) {
        for _ in 0..5 {
            subject.calls(1, Err(FATAL)).await;
            assert_eq!((subject.admitted(1_000).await, break_left(&subject)), (0, secs(13)));
            sleep(ms(12_999)).await;
            assert_eq!(subject.admitted(1).await, 0);
            sleep(ms(1)).await;
        }
        assert_eq!(subject.admitted(3).await, 3);
    }

    #[policy(circuit)]
    #[takes(key)]
    async fn a_key_is_served_soon_after_an_outage_that_got_few_of_its_calls(subject: Subject) {
        for (per_second, outage, most_after) in [(3, 7, 5_000), (70, 7, 700), (70, 40, 1_500)] {
            let (subject, server) = (subject.key(&format!("{per_second} {outage}")), Server::down(0..outage * 1_000));
            let load = Load::steady(per_second * (outage + 6), per_second);
            let outcomes = load.offer(|_| server.call(&subject)).await;
            let last_lost = outcomes.iter().rposition(Result::is_err).unwrap() as u64 * 1_000 / per_second;
            assert!(last_lost <= outage * 1_000 + most_after, "{last_lost} ms for {load:?}");
            let failed = outcomes.iter().filter(|outcome| **outcome == Err(TRANSIENT)).count() as u64;
            assert!(failed <= 10 + 3 * outage, "{failed} were sent in vain for {load:?}");
        }
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0))]
    #[takes(key)]
    async fn each_key_has_an_outage_of_its_own(subject: Subject) {
        let (old, new) = (subject.key("old"), subject.key("new"));
        for _ in 0..9 {
            next_break(&old).await;
        }
        old.calls(1, Err(FATAL)).await;
        assert_eq!(next_break(&new).await, ms(500));
        assert_eq!(rejection(old.call(Ok(())).await).retry_after(), Some(ms(29_500)));
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0))]
    async fn each_probe_that_hangs_lets_another_in_after_a_longer_break(subject: Subject) {
        subject.calls(1, Err(FATAL)).await;
        let (began, mut probes) = (Instant::now(), Vec::new());
        while probes.len() < 6 {
            sleep(ms(500)).await;
            let call = subject.park().await;
            if call.has_started() {
                probes.push((began.elapsed(), call));
            }
        }
        let gaps = Vec::from_iter(probes.windows(2).map(|pair| pair[1].0 - pair[0].0));
        assert!(gaps.is_sorted() && secs(1) <= gaps[0] && gaps[0] < gaps[4] && gaps[4] < secs(10), "{gaps:?}");
        assert_eq!(subject.state(), HalfOpen);
        assert_eq!((probes.pop().unwrap().1.finish(Ok(())).await, subject.state()), (Ok(()), Closed));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "90ms"), retry(max = 5, backoff = "constant", jitter = 0.0))]
    async fn a_call_whose_probe_failed_probes_again_only_if_no_other_waits(subject: Subject) {
        let script = Script::new([(0, Err(TRANSIENT))]);
        let poisoned = subject.spawn(&script).await;
        sleep(ms(250)).await;
        assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
        sleep(ms(100)).await;
        assert_eq!((script.starts(), subject.state()), (vec![0, 100, 200], Open));
        assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
        assert_eq!(poisoned.await.unwrap(), Err(TRANSIENT));
    }

    #[policy(circuit)]
    #[takes(key)]
    async fn a_few_errors_among_404s_leave_it_closed(subject: Subject) {
        for number in 0..900 {
            let fault = if number % 7 == 0 { TRANSIENT } else { PERMANENT };
            assert_eq!(subject.key("a").slow(ms(30), Err(fault.clone())).await, Err(fault));
        }
        assert_eq!(subject.circuit().key_state("a"), Some(Closed));
    }

    #[policy(circuit(consecutive_failures = 2))]
    async fn a_permanent_error_that_was_not_sent_neither_ends_a_run_nor_passes_as_a_probe(subject: Subject) {
        let invalid = Fault::Judged(Verdict::permanent().not_sent());
        for fault in [FATAL, invalid.clone(), FATAL] {
            subject.calls(1, Err(fault)).await;
        }
        assert_eq!((subject.state(), subject.window()), (Open, (2, 2)));
        sleep(secs(1)).await;
        assert_eq!((subject.call(Err(invalid.clone())).await, subject.state()), (Err(invalid), HalfOpen));
    }

    #[policy(circuit(open_jitter = 0.0))]
    async fn a_failure_soon_after_a_permanent_error_closed_it_goes_on_with_the_same_outage(subject: Subject) {
        subject.calls(10, Err(TRANSIENT)).await;
        sleep(secs(8)).await;
        subject.calls(3, Err(PERMANENT)).await;
        assert_eq!(subject.state(), Closed);
        subject.calls(1, Err(TRANSIENT)).await;
        let circuit = subject.circuit_snapshot();
        assert_eq!((circuit.state, circuit.cause, circuit.age), (Open, Cause::FailureRatio, secs(8)));
        assert_eq!(break_left(&subject).as_millis(), 11_022);
    }

    #[policy(circuit(min_calls = 4, window = "20s"))]
    async fn a_success_or_min_calls_answers_or_a_window_end_that_doubt(subject: Subject) {
        for (successes, answers, wait) in [(1, 0, 0), (0, 4, 0), (0, 0, 20)] {
            subject.circuit().reset();
            subject.calls(4, Err(TRANSIENT)).await;
            sleep(secs(1)).await;
            subject.calls(1 + answers, Err(PERMANENT)).await;
            subject.calls(successes, Ok(())).await;
            sleep(secs(wait)).await;
            subject.calls(1, Err(TRANSIENT)).await;
            assert_eq!(subject.state(), Closed, "{successes}, {answers}, {wait}");
        }
    }

    #[policy(circuit, timeout = "45s")]
    #[takes(key)]
    async fn ten_timeouts_of_a_lone_worker_open_it_though_no_window_holds_two(subject: Subject) {
        for _ in 0..10 {
            assert_eq!(kind(subject.key("a").hang().await), TimedOut);
        }
        assert_eq!(kind(subject.key("a").call(Ok(())).await), CircuitOpen);
    }

    #[policy(circuit, retry(max = 14, backoff = "constant", delay = "5s"))]
    async fn the_retries_of_two_calls_are_no_outage_but_a_third_calls_failure_is(subject: Subject) {
        for _ in 0..2 {
            assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        }
        assert_eq!((subject.counts().attempts, subject.circuit_snapshot().cause), (30, Cause::Created));
        subject.calls(1, Err(FATAL)).await;
        assert_eq!((subject.state(), subject.circuit_snapshot().cause), (Open, Cause::Outage));
    }
);
