//! Breaks that grow, and the ramp that follows them.

use std::time::Duration;

use resilience::CircuitState::Open;
use resilience::RejectionKind::CircuitOpen;
use resilience::resilient;
use resilience::testing::isolate;
use tests::{FATAL, HOUR, Outcome, Subject, both, kind, rejection, secs};
use tokio::time::sleep;

use super::{guarded, next_break, ramping, touchy};

both!(
    #[policy(circuit(consecutive_failures = 1, open_for = "1s", open_jitter = 0.0, max_open_for = "5s"))]
    async fn the_break_doubles_with_each_failed_probe_up_to_its_cap_and_closing_resets_it(subject: Subject) {
        for length in [1, 2, 4, 5, 5] {
            assert_eq!(next_break(&subject).await, secs(length));
        }
        subject.call(Ok(())).await.unwrap();
        assert_eq!(next_break(&subject).await, secs(1));
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "1s", open_jitter = 1.0, max_open_for = "5s"))]
    async fn neither_jitter_nor_a_thousand_failed_probes_pass_the_cap(subject: Subject) {
        for _ in 0..1100 {
            assert!((secs(1)..=secs(5)).contains(&next_break(&subject).await));
        }
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "1s", open_jitter = 0.0, ramp_up = "1h"), max_keys = 1)]
    #[takes(key)]
    async fn a_key_is_not_evicted_while_it_ramps_up(subject: Subject) {
        let keyed = async |key: &str, outcome: Outcome| subject.key(key).call(outcome).await;
        keyed("a", Err(FATAL)).await.unwrap_err();
        sleep(secs(1)).await;
        keyed("a", Ok(())).await.unwrap();
        sleep(secs(60)).await;
        for key in ["b", "c", "d", "a"] {
            keyed(key, Ok(())).await.unwrap();
        }
        assert_eq!(kind(keyed("a", Ok(())).await), CircuitOpen);
    }
);

#[tokio::test(start_paused = true)]
async fn a_lower_cap_shortens_the_break_under_way() {
    let subject = guarded(touchy().max_open_for(Duration::MAX));
    for _ in 0..10 {
        next_break(&subject).await;
    }
    subject.calls(1, Err(FATAL)).await;
    subject.rebuild(|p| p.circuit(touchy().max_open_for(secs(3))));
    assert_eq!(subject.circuit_snapshot().retry_after, Some(secs(3)));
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
    assert_eq!((subject.admitted(100).await, subject.circuit_snapshot().failures), (100, 0));
}

#[tokio::test(start_paused = true)]
async fn a_ramp_can_reopen_and_ends_on_a_reset_or_when_it_is_removed() {
    let subject = ramping(touchy().ramp_up(Duration::MAX)).await;
    subject.calls(1, Err(FATAL)).await;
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
async fn a_function_takes_the_further_options_of_a_circuit() {
    #[resilient(circuit(
        name = "annotated.slow",
        window_calls = 2,
        slow_after = "1s",
        slow_ratio = 1.0,
        open_for = "1s",
        open_jitter = 0.0,
        max_open_for = "3s",
        ramp_up = "1m"
    ))]
    async fn fetch(seconds: u64) -> Outcome {
        sleep(secs(seconds)).await;
        Ok(())
    }
    let _isolation = isolate();
    fetch(1).await.unwrap();
    for length in [1, 2, 3] {
        fetch(1).await.unwrap();
        assert_eq!(rejection(fetch(0).await).retry_after(), Some(secs(length)));
        sleep(secs(length)).await;
    }
    assert_eq!((fetch(0).await, fetch(0).await, kind(fetch(0).await)), (Ok(()), Ok(()), CircuitOpen));
}
