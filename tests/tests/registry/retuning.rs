//! Each group of options, set and changed by a file while the policy is in use.

use futures_util::{StreamExt, stream};
use resilience::RejectionKind::{Injected, TimedOut};
use resilience::testing::isolate;
use resilience::{Circuit, CircuitState, Hedge, resilient};
use tests::{FATAL, Fault, Outcome, Parked, Script, Subject, apply, kind, ms, rejection, secs, timed};
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn a_file_defines_a_rate_limit_and_changes_it_under_a_waiter() {
    let subject = Subject::build(|p| p);
    let limit =
        |rate| format!("policies.subject.rate_limit = {{ rate = {rate}, per = '1m', burst = 2, max_wait = '1h' }}");
    apply(&subject.registry, &limit(1));
    assert_eq!(timed(subject.admitted(2)).await, (2, ms(0)));
    let waiter = Parked::new(subject.policy()).await;
    sleep(secs(30)).await;
    apply(&subject.registry, &limit(60));
    assert_eq!(timed(waiter.finish(Ok(()))).await, (Ok(()), ms(500)));
    apply(&subject.registry, "");
    assert_eq!(timed(subject.admitted(100)).await, (100, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_file_retunes_hedging_and_its_removal_restores_the_code() {
    let subject = Subject::build(|p| p.hedge(Hedge::new().after(ms(100))));
    for (toml, starts) in [("policies.subject.hedge = { after = '20ms', max = 2 }", &[0, 20, 40][..]), ("", &[0, 100])]
    {
        apply(&subject.registry, toml);
        let script = Script::new([(500, Ok(()))]);
        assert_eq!((subject.play(&script).await, &script.starts()[..]), (Ok(0), starts));
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_changes_the_rules_and_the_mode_of_a_circuit_that_keeps_its_window() {
    let subject = Subject::build(|p| p.circuit(Circuit::new()));
    subject.calls(2, Err(FATAL)).await;
    apply(&subject.registry, "circuits.subject = { window_calls = 3, mode = 'observe' }");
    assert_eq!((subject.admitted(5).await, subject.state()), (5, CircuitState::Open));
    apply(&subject.registry, "circuits.subject = { open_for = '1s', max_open_for = '1s', ramp_up = '10s' }");
    assert_eq!(rejection(subject.call(Ok(())).await).retry_after(), Some(secs(1)));
    sleep(secs(1)).await;
    assert!((2..10).contains(&subject.admitted(100).await));
    apply(&subject.registry, "circuits.subject.mode = 'open'");
    assert_eq!(subject.state(), CircuitState::ForcedOpen);
}

#[tokio::test(start_paused = true)]
async fn a_file_sets_the_timeouts_of_a_stream() {
    let (subject, script) = (Subject::build(|p| p), Script::new([(100, Ok(()))]));
    for (option, took) in [("first_item", 30), ("idle", 130)] {
        apply(&subject.registry, &format!("policies.subject.stream.{option} = '30ms'"));
        let items = subject.policy().stream(|| async { Ok::<_, Fault>(stream::iter(0..9).then(|_| script.attempt())) });
        let (mut items, elapsed) = timed(items.collect::<Vec<_>>()).await;
        assert_eq!((kind(items.pop().unwrap()), elapsed), (TimedOut, ms(took)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_switches_chaos_on_and_off_for_a_function() {
    #[resilient(policy = "annotated.chaotic", timeout = "5s")]
    async fn fetch() -> Outcome {
        Ok(())
    }
    let isolation = isolate();
    apply(isolation.registry(), "policies.'annotated.chaotic'.chaos = { error_ratio = 1, latency = '1s', seed = 7 }");
    let (result, took) = timed(fetch()).await;
    assert_eq!((kind(result), took), (Injected, secs(1)));
    apply(isolation.registry(), "");
    assert_eq!(timed(fetch()).await, (Ok(()), ms(0)));
}
