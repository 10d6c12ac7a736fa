use std::future::ready;
use std::time::Duration;

use resilience::CircuitState::{Closed, ForcedClosed, ForcedOpen, HalfOpen, Open};
use resilience::RejectionKind::{CircuitOpen, RateLimited};
use resilience::{Bulkhead, Cause, Circuit, Counts, Mode, RateLimit, Retry};
use tests::{CONFLICT, FATAL, Outcome, PERMANENT, Parked, TRANSIENT, call, calls, kind, ms, rejection, secs};
use tokio::time::{sleep, timeout};

use crate::support::{HANG, HOUR, Script, Subject};

fn guarded(circuit: Circuit) -> Subject {
    Subject::new(|p| p.circuit(circuit))
}

/// Opens at one failure, for exactly a second.
fn touchy() -> Circuit {
    Circuit::new().consecutive_failures(1).open_for(secs(1)).open_jitter(0.0)
}

async fn lasting(subject: &Subject, millis: u64) {
    subject.run_once(Script::new([(millis, Ok(()))]).attempt()).await.unwrap();
}

/// Fails a call, and waits out the break that follows.
async fn next_break(subject: &Subject) -> Duration {
    assert_eq!(call(subject, Err(FATAL)).await, Err(FATAL));
    let length = rejection(call(subject, Ok(())).await).retry_after().unwrap();
    sleep(length).await;
    length
}

#[tokio::test(start_paused = true)]
async fn failures_in_a_row_open_it_whatever_the_ratio_and_only_a_success_ends_the_row() {
    let subject = guarded(Circuit::new().consecutive_failures(3));
    calls(&subject, 100, Ok(())).await;
    for outcome in [Err(FATAL), Err(FATAL), Ok(()), Err(FATAL), Err(PERMANENT), Err(FATAL)] {
        assert_eq!((call(&subject, outcome.clone()).await, subject.state()), (outcome, Closed));
    }
    calls(&subject, 1, Err(FATAL)).await;
    assert_eq!((subject.state(), subject.window().cause), (Open, Cause::ConsecutiveFailures));
}

#[tokio::test(start_paused = true)]
async fn a_row_is_of_calls_where_calls_are_counted_and_starts_afresh_on_closing() {
    let circuit = Circuit::new().consecutive_failures(2).counts(Counts::Calls);
    let subject = Subject::new(|p| p.circuit(circuit).retry(Retry::new()));
    for _ in 0..2 {
        calls(&subject, 1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Closed);
        calls(&subject, 1, Err(TRANSIENT)).await;
        assert_eq!(subject.state(), Open);
        sleep(HOUR).await;
        calls(&subject, 1, Ok(())).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_window_of_calls_holds_the_last_outcomes_however_old() {
    let subject = guarded(Circuit::new().window_calls(4).failure_ratio(0.75));
    calls(&subject, 1000, Ok(())).await;
    calls(&subject, 2, Err(FATAL)).await;
    calls(&subject, 3, Ok(())).await;
    assert_eq!((subject.window().calls, subject.window().failures), (4, 1));
    calls(&subject, 2, Err(FATAL)).await;
    sleep(HOUR).await;
    assert_eq!(subject.state(), Closed);
    calls(&subject, 1, Err(FATAL)).await;
    assert_eq!(subject.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn outcomes_survive_a_change_in_the_kind_or_size_of_the_window() {
    let subject = guarded(Circuit::new());
    calls(&subject, 8, Ok(())).await;
    calls(&subject, 2, Err(FATAL)).await;
    for circuit in [Circuit::new().window_calls(1_000_000), Circuit::new().window(Duration::MAX), Circuit::new()] {
        subject.rebuild(|p| p.circuit(circuit));
        assert_eq!((subject.window().calls, subject.window().failures), (10, 2));
    }
    subject.rebuild(|p| p.circuit(Circuit::new().window_calls(5)));
    assert_eq!((subject.window().calls, subject.window().failures), (5, 1));
}

#[tokio::test(start_paused = true)]
async fn slow_successes_open_it_at_their_ratio() {
    let subject = guarded(Circuit::new().slow_after(ms(100)).slow_ratio(0.25).min_calls(4));
    for millis in [99, 99, 99, 99, 100] {
        lasting(&subject, millis).await;
    }
    assert_eq!((subject.state(), subject.window().slow), (Closed, 1));
    lasting(&subject, 100).await;
    assert_eq!((subject.state(), subject.window().cause), (Open, Cause::SlowCalls));
}

#[tokio::test(start_paused = true)]
async fn a_slow_call_that_has_left_a_window_of_calls_no_longer_counts() {
    let subject = guarded(Circuit::new().window_calls(4).slow_after(ms(100)));
    for millis in [100, 0, 0, 0].repeat(5) {
        lasting(&subject, millis).await;
        assert_eq!((subject.state(), subject.window().slow), (Closed, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_counts_only_once_it_is_slow() {
    let subject = guarded(Circuit::new().slow_after(ms(100)));
    for (patience, counted) in [(99, 0), (100, 1)] {
        timeout(ms(patience), lasting(&subject, HANG)).await.unwrap_err();
        let window = subject.window();
        assert_eq!((window.calls, window.slow, window.failures), (counted, counted, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn time_in_a_queue_or_in_backoff_is_not_slowness() {
    let circuit = Circuit::new().slow_after(ms(50)).counts(Counts::Calls);
    let subject = Subject::new(|p| p.circuit(circuit).bulkhead(Bulkhead::new().concurrency(1)).retry(Retry::new()));
    tokio::join!(lasting(&subject, 40), lasting(&subject, 40), calls(&subject, 1, Err(TRANSIENT)));
    assert_eq!((subject.window().calls, subject.window().slow), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_dropped_in_a_long_backoff_is_not_slow() {
    let circuit = Circuit::new().slow_after(ms(50)).counts(Counts::Calls);
    let subject = Subject::new(|p| p.circuit(circuit).retry(Retry::new().delay(secs(1))));
    timeout(ms(500), call(&subject, Err(TRANSIENT))).await.unwrap_err();
    assert_eq!((subject.window().calls, subject.window().slow), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_counted_call_whose_retry_is_refused_is_a_failure_only_if_its_attempt_was() {
    for (fault, counted) in [(TRANSIENT, 1), (CONFLICT, 0)] {
        let (circuit, limit) = (Circuit::new().counts(Counts::Calls), RateLimit::new().rate(1).per(HOUR));
        let subject = Subject::new(|p| p.circuit(circuit).retry(Retry::new()).rate_limit(limit));
        assert_eq!(kind(call(&subject, Err(fault)).await), RateLimited);
        assert_eq!((subject.window().calls, subject.window().failures), (counted, counted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_probe_reopens_it() {
    let subject = guarded(touchy().slow_after(ms(100)));
    next_break(&subject).await;
    lasting(&subject, 100).await;
    assert_eq!((subject.state(), subject.window().cause), (Open, Cause::ProbeFailed));
}

#[tokio::test(start_paused = true)]
async fn slow_calls_can_be_switched_on_and_off_live() {
    let subject = guarded(Circuit::new().min_calls(1));
    lasting(&subject, 500).await;
    subject.rebuild(|p| p.circuit(Circuit::new().min_calls(1).slow_after(ms(100))));
    let running = Parked::new(&subject).await;
    lasting(&subject, 500).await;
    assert_eq!(subject.state(), Open);
    subject.rebuild(|p| p.circuit(Circuit::new().min_calls(1)));
    running.finish(Ok(())).await.unwrap();
    sleep(HOUR).await;
    lasting(&subject, 500).await;
    assert_eq!(subject.state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn the_break_doubles_with_each_failed_probe_up_to_its_cap_and_closing_resets_it() {
    let subject = guarded(touchy().max_open_for(secs(5)));
    for length in [1, 2, 4, 5, 5] {
        assert_eq!(next_break(&subject).await, secs(length));
    }
    call(&subject, Ok(())).await.unwrap();
    assert_eq!(next_break(&subject).await, secs(1));
}

#[tokio::test(start_paused = true)]
async fn neither_jitter_nor_a_thousand_failed_probes_pass_the_cap() {
    let subject = guarded(touchy().open_jitter(1.0).max_open_for(secs(5)));
    for _ in 0..1100 {
        assert!((secs(1)..=secs(5)).contains(&next_break(&subject).await));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lower_cap_shortens_the_break_under_way() {
    let subject = guarded(touchy().max_open_for(Duration::MAX));
    for _ in 0..10 {
        next_break(&subject).await;
    }
    calls(&subject, 1, Err(FATAL)).await;
    subject.rebuild(|p| p.circuit(touchy().max_open_for(secs(3))));
    assert_eq!(subject.window().retry_after, Some(secs(3)));
}

/// A circuit that has just closed.
async fn ramping(circuit: Circuit) -> Subject {
    let subject = guarded(circuit);
    calls(&subject, 1, Err(FATAL)).await;
    sleep(secs(1)).await;
    assert_eq!((call(&subject, Ok(())).await, subject.state()), (Ok(()), Closed));
    subject
}

#[tokio::test(start_paused = true)]
async fn after_closing_the_share_of_calls_admitted_grows_to_all() {
    assert_eq!(guarded(touchy().ramp_up(secs(8))).admitted(100).await, 100, "a new circuit does not ramp");
    let subject = ramping(touchy().ramp_up(secs(8))).await;
    for share in [25, 50, 75] {
        sleep(secs(2)).await;
        assert!(subject.admitted(100).await.abs_diff(share) <= 1);
    }
    sleep(secs(2)).await;
    assert_eq!((subject.admitted(100).await, subject.window().failures), (100, 0));
}

#[tokio::test(start_paused = true)]
async fn a_ramp_can_reopen_and_ends_on_a_reset_or_when_it_is_removed() {
    let subject = ramping(touchy().ramp_up(Duration::MAX)).await;
    calls(&subject, 1, Err(FATAL)).await;
    assert_eq!(subject.state(), Open);

    let subject = ramping(touchy().ramp_up(HOUR)).await;
    assert!((1..10).contains(&subject.admitted(100).await));
    subject.circuit().reset();
    assert_eq!(subject.admitted(100).await, 100);

    let subject = ramping(touchy().ramp_up(HOUR)).await;
    subject.rebuild(|p| p.circuit(touchy()));
    assert_eq!(subject.admitted(100).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_not_evicted_while_it_ramps_up() {
    let subject = Subject::new(|p| p.circuit(touchy().ramp_up(HOUR)).max_keys(1));
    let keyed = async |key: &str, outcome: Outcome| subject.run_once(ready(outcome)).key(key).await;
    keyed("a", Err(FATAL)).await.unwrap_err();
    sleep(secs(1)).await;
    keyed("a", Ok(())).await.unwrap();
    sleep(secs(60)).await;
    for key in ["b", "c", "d", "a"] {
        keyed(key, Ok(())).await.unwrap();
    }
    assert_eq!(kind(keyed("a", Ok(())).await), CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn observing_goes_through_every_state_and_stops_neither_calls_nor_retries() {
    let subject = Subject::new(|p| p.circuit(touchy().mode(Mode::Observe)).retry(Retry::new().delay(ms(0))));
    assert_eq!((call(&subject, Err(TRANSIENT)).await, subject.counts().attempts), (Err(TRANSIENT), 4));
    assert_eq!((subject.admitted(10).await, subject.state()), (10, Open));
    sleep(secs(1)).await;
    let probe = Parked::new(&subject).await;
    assert_eq!((subject.admitted(10).await, subject.state()), (10, HalfOpen));
    probe.finish(Ok(())).await.unwrap();
    assert_eq!(subject.state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn an_observed_ramp_counts_failures_as_it_does_successes() {
    let circuit = Circuit::new().min_calls(1).open_for(ms(10)).ramp_up(HOUR).mode(Mode::Observe);
    let subject = ramping(circuit).await;
    assert_eq!(subject.admitted(100).await, 100);
    calls(&subject, 50, Err(FATAL)).await;
    assert_eq!((subject.window().calls, subject.window().failures), (150, 50));
}

#[tokio::test(start_paused = true)]
async fn an_observed_break_is_enforced_once_the_mode_is_auto() {
    let subject = guarded(touchy().mode(Mode::Observe));
    calls(&subject, 1, Err(FATAL)).await;
    sleep(ms(400)).await;
    subject.rebuild(|p| p.circuit(touchy()));
    assert_eq!(rejection(call(&subject, Ok(())).await).retry_after(), Some(ms(600)));
}

#[tokio::test(start_paused = true)]
async fn a_forcing_mode_covers_every_key_and_holds_until_it_is_changed() {
    let subject = guarded(touchy().mode(Mode::Open));
    let keyed = async |outcome: Outcome| subject.run_once(ready(outcome)).key("a").await;
    subject.circuit().reset();
    sleep(HOUR).await;
    assert_eq!((rejection(keyed(Ok(())).await).retry_after(), subject.state()), (None, ForcedOpen));

    subject.rebuild(|p| p.circuit(touchy().mode(Mode::Closed)));
    assert_eq!((keyed(Err(FATAL)).await, keyed(Err(FATAL)).await), (Err(FATAL), Err(FATAL)));
    assert_eq!(subject.state(), ForcedClosed);

    subject.rebuild(|p| p.circuit(touchy()));
    assert_eq!((keyed(Err(FATAL)).await, kind(keyed(Ok(())).await)), (Err(FATAL), CircuitOpen));
}

#[tokio::test(start_paused = true)]
async fn an_operator_outranks_the_mode() {
    for mode in [Mode::Observe, Mode::Closed] {
        let subject = guarded(Circuit::new().mode(mode));
        subject.circuit().force_open();
        assert_eq!(subject.admitted(1).await, 0);
        subject.circuit().reset();
        assert_eq!(subject.admitted(1).await, 1);
    }
}
