//! Running out of time counts only if the dependency had a fair share of it.

use std::pin::pin;

use futures_util::{StreamExt, stream};
use resilience::CircuitState::Closed;
use resilience::RejectionKind::{self, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Bulkhead, Circuit, PolicyBuilder, RateLimit};
use tests::{Fault, Load, Outcome, Subject, both, kind, ms, secs};
use tokio::time::sleep;

fn count(losses: &[Fault], kind: RejectionKind) -> usize {
    losses.iter().filter(|fault| matches!(fault, Fault::Rejected(rejection) if rejection.kind() == kind)).count()
}

fn slots(count: u32) -> Bulkhead {
    Bulkhead::new().concurrency(count)
}

/// Offers a healthy server more than its policy lets through.
async fn assert_blameless(latency: u64, options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) {
    let subject = Subject::build(options);
    let losses = Load::steady(500, 40).losses(|_| subject.slow(ms(latency), Ok(()))).await;
    assert!(count(&losses, DeadlineExceeded) > 20, "at {latency} ms: {} lost", losses.len());
    assert_eq!((count(&losses, CircuitOpen), subject.window().1), (0, 0), "at {latency} ms");
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_for_a_slot_is_not_held_against_it() {
    for (latency, deadline) in [(120, 400), (450, 2_000), (600, 1_000), (1_700, 2_000)] {
        assert_blameless(latency, |p| p.circuit(Circuit::new()).bulkhead(slots(4)).deadline(ms(deadline))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn nor_is_it_where_the_circuit_does_not_look_for_hangs() {
    for (latency, deadline) in [(120, 400), (600, 1_000), (1_700, 2_000)] {
        let circuit = Circuit::new().stall_after(false);
        assert_blameless(latency, |p| p.circuit(circuit).bulkhead(slots(4)).deadline(ms(deadline))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_for_tokens_is_not_held_against_it() {
    for latency in [150, 700] {
        let limit = RateLimit::new().rate(15).max_wait(secs(5));
        assert_blameless(latency, |p| p.circuit(Circuit::new()).rate_limit(limit).deadline(secs(1))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_calls_time_in_its_queue_is_held_against_neither_circuit() {
    let inner = Subject::build(|p| p.circuit(Circuit::new()).bulkhead(slots(3)).deadline(ms(800)));
    let outer = Subject::build(|p| p.circuit(Circuit::new()));
    let call = |_| {
        let inner = inner.clone();
        outer.run(move || inner.slow(ms(350), Ok(())))
    };
    let losses = Load::steady(400, 40).losses(call).await;
    assert!(count(&losses, DeadlineExceeded) > 20);
    assert_eq!((count(&losses, CircuitOpen), inner.window().1, outer.window().1), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_nested_timeout_counts_for_both_and_an_enclosing_one_only_for_its_own() {
    for (inner_limit, inner_failures) in [(ms(100), 1), (secs(9), 0)] {
        let inner = Subject::build(|p| p.circuit(Circuit::new()).timeout(inner_limit));
        let outer = Subject::build(|p| p.circuit(Circuit::new()).timeout(secs(1)));
        assert_eq!(kind(outer.policy().run(|| inner.hang()).await), TimedOut);
        assert_eq!((inner.window().1, outer.window().1), (inner_failures, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_of_a_stream_is_not_held_against_its_source() {
    let subject = Subject::build(|p| p.circuit(Circuit::new()).deadline(secs(2)));
    for (source, reader, failures) in [(0, 700, 0), (90, 310, 0), (310, 10, 1)] {
        let item = move |()| async move {
            sleep(ms(source)).await;
            Outcome::Ok(())
        };
        let mut items = pin!(subject.policy().stream(|| async move { Ok(stream::repeat(()).then(item)) }));
        while items.next().await.unwrap().is_ok() {
            sleep(ms(reader)).await;
        }
        assert_eq!(subject.window().1, failures, "{source} ms an item, and {reader} ms to read it");
    }
}

async fn round_trips(count: u32) -> Outcome {
    for _ in 0..count {
        sleep(ms(35)).await;
    }
    Ok(())
}

both!(
    #[policy(circuit, timeout = "400ms")]
    async fn a_timeout_while_nobody_polls_the_call_is_not_counted(subject: Subject) {
        let mut calls = stream::iter(0..80).map(|number| subject.run(move || round_trips(1 + number % 4))).buffered(16);
        let mut losses = Vec::new();
        while let Some(outcome) = calls.next().await {
            losses.extend(outcome.err());
            sleep(ms(900)).await;
        }
        assert!(count(&losses, TimedOut) > 20);
        assert_eq!((count(&losses, CircuitOpen), subject.window().1, subject.state()), (0, 0, Closed));
    }

    #[policy(circuit, bulkhead(concurrency = 4), deadline = "1500ms")]
    #[takes(key)]
    async fn a_hang_behind_a_queue_still_opens_it(subject: Subject) {
        for (key, answers, latency) in [("cold", 0, 0), ("quick", 50, 60), ("slow", 50, 700)] {
            let subject = subject.key(key);
            Load::steady(answers, 4).offer(|_| subject.slow(ms(latency), Ok(()))).await;
            let outcomes = Load::steady(400, 40).offer(|_| subject.hang()).await;
            let first = outcomes.into_iter().position(|outcome| kind(outcome) == CircuitOpen);
            assert!(first.is_some_and(|first| first < 200), "{key}: {first:?}");
        }
    }
);
