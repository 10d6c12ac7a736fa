//! Listeners, logs and counts, and that none can do harm.

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use resilience::CircuitState::{Closed, Open};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, TimedOut};
use resilience::{Circuit, Event, Policy, Registry, Retry};
use tests::{
    OnDrop, Outcome, PERMANENT, Recorder, Subject, TRANSIENT, both, kind, panics, record_events, record_logs, secs,
};
use tokio::time::sleep;
use tracing::Level;

fn describe(event: &Event, name: &str) -> String {
    let (about, text) = match event {
        Event::Retry { policy, attempt, wait, .. } => (policy, format!("retry after {attempt} in {wait:?}")),
        Event::StateChanged { circuit, from, to, cause, .. } => (circuit, format!("{from:?} to {to:?}: {cause:?}")),
        Event::Rejected { policy, rejection, .. } => (policy, format!("rejected: {:?}", rejection.kind())),
        Event::TimedOut { policy, rejection, .. } => (policy, format!("cut: {:?}", rejection.kind())),
        Event::Fallback { policy, .. } => (policy, "fallback".to_owned()),
        other => panic!("unexpected {other:?}"),
    };
    assert_eq!(&**about, name);
    text
}

fn story(events: &Recorder<Event>, name: &str) -> Vec<String> {
    events.take().iter().map(|event| describe(event, name)).collect()
}

both!(
    #[policy(circuit(min_calls = 2), retry(jitter = 0.0), timeout = "1s")]
    async fn listeners_hear_each_retry_timeout_change_and_rejection_in_order(subject: Subject) {
        assert!(subject.hang().await.is_err() && subject.hang().await.is_err());
        sleep(secs(33)).await;
        subject.calls(5, Ok(())).await;
        subject.circuit().force_open();
        subject.circuit().force_open();
        subject.circuit().reset();
        let expected = [
            "cut: TimedOut",
            "retry after 1 in 100ms",
            "cut: TimedOut",
            "Closed to Open: FailureRatio",
            "rejected: CircuitOpen",
            "Open to HalfOpen: BreakEnded",
            "HalfOpen to Closed: ProbesSucceeded",
            "Closed to ForcedOpen: Forced",
            "ForcedOpen to Closed: Reset",
        ];
        assert_eq!(story(&subject.events, &subject.name), expected);
    }

    #[policy(circuit(open_for = "30s", min_calls = 2), retry, bulkhead(concurrency = 1))]
    async fn a_listener_that_panics_harms_neither_the_call_nor_other_listeners(subject: Subject) {
        subject.registry.on_event(|_| panic!("the listener panics"));
        let later = record_events(&subject.registry);
        assert_eq!(subject.call(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!((later.take().len(), subject.state(), subject.load()), (2, Open, (0, 0)));

        // Not even while the body's own panic unwinds.
        sleep(secs(33)).await;
        assert!(tokio::spawn(subject.run(panics)).await.unwrap_err().is_panic());
        assert_eq!((later.take().len(), subject.state(), subject.load()), (2, Open, (0, 0)));
    }

    #[policy(circuit(min_calls = 2), retry, bulkhead)]
    async fn a_listener_may_use_everything(subject: Subject) {
        let (inner, done) = (subject.clone(), Recorder::default());
        let record = done.clone();
        let listener = subject.registry.on_event(move |event| {
            let registry = &inner.registry;
            Policy::builder("made by a listener").circuit("too").build_in(registry).unwrap();
            assert!(registry.remove("made by a listener") && registry.snapshot().policy(&inner.name).is_some());
            registry.remove_listener(registry.on_event(|_| {}));
            if matches!(event, Event::StateChanged { to: Open, .. }) {
                registry.reset_all();
                assert_eq!(inner.call(Ok(())).now_or_never(), Some(Ok(())));
            }
            record.push(());
        });
        assert_eq!(subject.script([Err(TRANSIENT), Err(TRANSIENT), Ok(())]).await, Ok(()));
        assert_eq!((done.take().len(), subject.state()), (4, Closed));
        subject.registry.remove_listener(listener);
    }

    #[policy(circuit)]
    async fn an_open_circuit_logs_one_warning_however_many_calls_it_refuses(subject: Subject) {
        let (lines, _guard) = record_logs(Level::DEBUG);
        subject.calls(10_000, Err(TRANSIENT)).await;
        sleep(secs(33)).await;
        subject.calls(1_000, Ok(())).await;
        let lines = lines.take();
        let levels: Vec<_> = lines.iter().filter_map(|line| line.split_whitespace().next()).collect();
        assert_eq!(levels, ["WARN", "DEBUG", "INFO"]);
        assert!(lines.iter().all(|line| line.contains(&subject.name)) && lines[0].contains("failure_ratio"));
    }

    #[policy(circuit(min_calls = 100), retry(max = 1), timeout = "1s")]
    async fn a_snapshot_counts_each_call_once_by_how_it_ended(subject: Subject) {
        subject.calls(3, Ok(())).await;
        assert_eq!(subject.script([Err(TRANSIENT), Ok(())]).await, Ok(()));
        subject.calls(2, Err(PERMANENT)).await;
        subject.park().await.cancel().await;
        assert_eq!(kind(subject.hang().await), TimedOut);
        drop(subject.hang());
        assert_eq!(subject.window(), (9, 3));
        subject.circuit().force_open();
        assert_eq!(kind(subject.run(panics).await), CircuitOpen);

        let counts = subject.counts();
        assert_eq!([counts.calls, counts.succeeded, counts.failed, counts.rejected, counts.cancelled], [9, 4, 2, 2, 1]);
        assert_eq!([counts.attempts, counts.retries, counts.timeouts], [10, 2, 2]);
        assert_eq!([TimedOut, CircuitOpen, BulkheadFull].map(|kind| counts.rejected_as(kind)), [1, 1, 0]);
        assert_eq!((counts.circuit, counts.bulkhead), (Some(subject.name), None));
    }
);

#[tokio::test(start_paused = true)]
async fn logs_and_events_tell_everything_but_keys_and_error_text() {
    let registry = Registry::new();
    let (events, (lines, _guard)) = (record_events(&registry), record_logs(Level::TRACE));
    let builder = Policy::builder("orders")
        .circuit(Circuit::new().min_calls(2).open_for(secs(30)))
        .retry(Retry::new().jitter(0.0));
    let policy = builder.build_in(&registry).unwrap();
    for _ in 0..2 {
        let call = policy.run(|| async { Err(std::io::Error::other("secret text")) });
        call.key("secret key").fallback(|_| async { Ok(()) }).await.unwrap();
    }
    let expected =
        ["retry after 1 in 100ms", "Closed to Open: FailureRatio", "fallback", "rejected: CircuitOpen", "fallback"];
    let (events, lines) = (events.take(), lines.take());
    assert_eq!(events.iter().map(|event| describe(event, "orders")).collect::<Vec<_>>(), expected);
    assert_eq!(lines.len(), expected.len(), "{lines:?}");
    assert!(!format!("{events:?} {lines:?} {:?}", registry.snapshot()).contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn fallbacks_under_an_open_circuit_flood_no_log() {
    let registry = Registry::new();
    let policy = Policy::builder("orders").circuit("orders").build_in(&registry).unwrap();
    registry.circuit("orders").unwrap().force_open();
    let (lines, _guard) = record_logs(Level::DEBUG);
    let result: Outcome = policy.run(panics).fallback(|_| async { Ok(()) }).await;
    assert_eq!((result, lines.take()), (Ok(()), vec![]));
}

#[test]
fn a_listener_may_remove_itself_and_use_the_registry_as_it_is_dropped() {
    let registry = Registry::new();
    Policy::builder("orders").circuit("orders").build_in(&registry).unwrap();
    let (id, log) = (Arc::new(OnceLock::new()), Recorder::default());
    let farewell = OnDrop({
        let (registry, log) = (registry.clone(), log.clone());
        move || {
            registry.remove_listener(registry.on_event(|_| {}));
            log.push("dropped");
        }
    });
    let (own_id, inner, record) = (id.clone(), registry.clone(), log.clone());
    id.get_or_init(|| {
        registry.on_event(move |_| {
            let _ = &farewell;
            inner.remove_listener(*own_id.get().unwrap());
            record.push("heard");
        })
    });
    registry.circuit("orders").unwrap().force_open();
    registry.reset_all();
    assert_eq!(log.take(), ["heard", "dropped"]);
}
