//! Circuits that only observe, or that their mode forces.

use resilience::CircuitState::{Closed, ForcedClosed, ForcedOpen, HalfOpen, Open};
use resilience::RejectionKind::CircuitOpen;
use resilience::testing::isolate;
use resilience::{Circuit, Mode, resilient};
use tests::{FATAL, HOUR, Outcome, Subject, TRANSIENT, both, kind, ms, rejection, secs};
use tokio::time::sleep;

use super::{guarded, ramping, touchy};

both!(
    #[policy(
        circuit(consecutive_failures = 1, open_for = "1s", open_jitter = 0.0, mode = "observe"),
        retry(delay = "0s")
    )]
    async fn observing_goes_through_every_state_and_stops_neither_calls_nor_retries(subject: Subject) {
        assert_eq!((subject.call(Err(TRANSIENT)).await, subject.counts().attempts), (Err(TRANSIENT), 4));
        assert_eq!((subject.admitted(10).await, subject.state()), (10, Open));
        sleep(secs(1)).await;
        let probe = subject.park().await;
        assert_eq!((subject.admitted(10).await, subject.state()), (10, HalfOpen));
        probe.finish(Ok(())).await.unwrap();
        assert_eq!(subject.state(), Closed);
    }
);

#[tokio::test(start_paused = true)]
async fn an_observed_ramp_counts_failures_as_it_does_successes() {
    let circuit = Circuit::new().min_calls(1).open_for(ms(10)).ramp_up(HOUR).mode(Mode::Observe);
    let subject = ramping(circuit).await;
    assert_eq!(subject.admitted(100).await, 100);
    subject.calls(50, Err(FATAL)).await;
    assert_eq!((subject.circuit_snapshot().calls, subject.circuit_snapshot().failures), (150, 50));
}

#[tokio::test(start_paused = true)]
async fn an_observed_break_is_enforced_once_the_mode_is_auto() {
    let subject = guarded(touchy().mode(Mode::Observe));
    subject.calls(1, Err(FATAL)).await;
    sleep(ms(400)).await;
    subject.rebuild(|p| p.circuit(touchy()));
    assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(ms(600)));
}

#[tokio::test(start_paused = true)]
async fn a_forcing_mode_covers_every_key_and_holds_until_it_is_changed() {
    let subject = guarded(touchy().mode(Mode::Open));
    let keyed = async |outcome: Outcome| subject.key("a").call(outcome).await;
    subject.circuit().reset();
    sleep(HOUR).await;
    assert_eq!((rejection(keyed(Ok(())).await).retry_after(), subject.state()), (Some(secs(30)), ForcedOpen));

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

#[tokio::test(start_paused = true)]
async fn an_observed_function_is_never_refused() {
    #[resilient(circuit(name = "annotated.observed", consecutive_failures = 1, mode = "observe"))]
    async fn fetch() -> Outcome {
        Err(FATAL)
    }
    let isolation = isolate();
    assert_eq!((fetch().await, fetch().await), (Err(FATAL), Err(FATAL)));
    assert_eq!(isolation.registry().circuit("annotated.observed").unwrap().state(), Open);
}
