//! Rebuilding a policy changes parameters, never state.

use resilience::CircuitState::{Closed, HalfOpen, Open};
use resilience::RejectionKind::{CircuitOpen, TimedOut};
use resilience::{Bulkhead, Circuit, Policy, PolicyBuilder, Registry, Retry};
use tests::{Parked, Subject, TRANSIENT, kind, let_tasks_run, ms, secs, timed};
use tokio::time::sleep;

fn orders() -> PolicyBuilder {
    Policy::builder("orders")
}

fn build(builder: PolicyBuilder) -> Subject {
    Subject::built(builder, &Registry::new())
}

async fn rebuild(subject: &Subject, builder: PolicyBuilder) {
    builder.build_in(&subject.registry).unwrap();
    let_tasks_run().await;
}

#[tokio::test(start_paused = true)]
async fn old_handles_follow_the_new_options_and_counts_carry_on() {
    let subject = build(orders().timeout(secs(1)));
    subject.calls(3, Ok(())).await;
    rebuild(&subject, orders().timeout(secs(2)).retry(Retry::new().max(1).jitter(0.0))).await;
    let (cut, took) = timed(subject.hang()).await;
    assert_eq!((kind(cut), took, subject.counts().calls), (TimedOut, ms(4_100), 4));
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_that_fails_leaves_everything_as_it_was() {
    let subject = build(orders().timeout(secs(1)).bulkhead(Bulkhead::new().concurrency(1)));
    let contradictory = Retry::new().delay(secs(2)).max_delay(secs(1));
    let builder = orders().timeout(secs(5)).bulkhead(Bulkhead::new().concurrency(9)).retry(contradictory);
    assert!(builder.build_in(&subject.registry).is_err());
    assert_eq!(subject.registry.snapshot().bulkhead("orders").unwrap().limit, 1);
    assert_eq!(timed(subject.hang()).await.1, secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_keeps_its_window_its_state_and_its_probe() {
    let subject = build(orders().circuit(Circuit::new().min_calls(10)));
    let handle = subject.circuit();
    subject.calls(30, Ok(())).await;
    subject.calls(9, Err(TRANSIENT)).await;
    let late = subject.park().await;
    sleep(secs(2)).await;
    rebuild(&subject, orders().circuit(Circuit::new().failure_ratio(0.25).window(secs(60)))).await;
    assert_eq!((handle.state(), subject.window()), (Closed, (39, 9)));
    assert_eq!((late.finish(Err(TRANSIENT)).await, handle.state()), (Err(TRANSIENT), Open));

    rebuild(&subject, orders().circuit(Circuit::new().min_calls(1_000))).await;
    assert_eq!(kind(subject.call(Ok(())).await), CircuitOpen);
    sleep(secs(33)).await;
    let probe = subject.park().await;
    rebuild(&subject, orders().circuit(Circuit::new())).await;
    assert_eq!((kind(subject.call(Ok(())).await), handle.state()), (CircuitOpen, HalfOpen));
    assert_eq!((probe.finish(Ok(())).await, handle.state()), (Ok(()), Closed));
}

#[tokio::test(start_paused = true)]
async fn a_stricter_threshold_applies_at_the_next_success() {
    let subject = build(orders().circuit(Circuit::new()));
    subject.calls(50, Ok(())).await;
    subject.calls(20, Err(TRANSIENT)).await;
    subject.calls(5, Ok(())).await;
    rebuild(&subject, orders().circuit(Circuit::new().failure_ratio(0.1))).await;
    assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Open));
}

#[tokio::test(start_paused = true)]
async fn lowering_the_probes_below_those_that_have_passed_still_recovers() {
    let subject = build(orders().circuit(Circuit::new().probes(5)));
    subject.calls(10, Err(TRANSIENT)).await;
    sleep(secs(33)).await;
    subject.calls(3, Ok(())).await;
    rebuild(&subject, orders().circuit(Circuit::new().probes(2))).await;
    assert_eq!((subject.call(Ok(())).await, subject.state()), (Ok(()), Closed));
}

#[tokio::test(start_paused = true)]
async fn a_larger_bulkhead_admits_its_oldest_waiters_at_once() {
    let subject = build(orders().bulkhead(Bulkhead::new().concurrency(1)));
    let calls = [subject.park().await, subject.park().await, subject.park().await, subject.park().await];
    rebuild(&subject, orders().bulkhead(Bulkhead::new().concurrency(3))).await;
    assert_eq!(calls.each_ref().map(Parked::has_started), [true, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_smaller_bulkhead_keeps_holders_and_waiters_and_admits_none_until_it_has_drained() {
    let subject = build(orders().bulkhead(Bulkhead::new().concurrency(3)));
    subject.calls(5, Ok(())).await;
    let (holders, waiter) = ([subject.park().await, subject.park().await, subject.park().await], subject.park().await);
    rebuild(&subject, orders().bulkhead(Bulkhead::new().concurrency(1).queue(0))).await;
    for holder in holders {
        assert!(!waiter.has_started());
        assert_eq!(holder.finish(Ok(())).await, Ok(()));
    }
    assert_eq!((waiter.has_started(), subject.load()), (true, (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_stays_spent() {
    let subject = build(orders().retry(Retry::new()));
    subject.calls(36, Err(TRANSIENT)).await;
    let balance = subject.counts().budget.unwrap();
    rebuild(&subject, orders().retry(Retry::new().max(5))).await;
    assert!(balance < 1.0 && subject.counts().budget == Some(balance));
}

#[tokio::test(start_paused = true)]
async fn calls_finish_under_a_removed_policy_whose_slots_still_count_if_it_comes_back() {
    let builder = orders().bulkhead(Bulkhead::new().concurrency(1));
    let subject = build(builder.clone());
    let (holder, waiter) = (subject.park().await, subject.park().await);
    assert!(subject.registry.remove("orders") && !subject.registry.remove("orders"));
    let snapshot = subject.registry.snapshot();
    assert!(
        subject.registry.policy("orders").is_none() && snapshot.policies.is_empty() && snapshot.bulkheads.is_empty()
    );
    assert_eq!(holder.finish(Ok(())).await, Ok(()));

    let newcomer = Subject::built(builder, &subject.registry).park().await;
    assert_eq!([&waiter, &newcomer].map(Parked::has_started), [true, false]);
    assert_eq!((waiter.finish(Ok(())).await, newcomer.finish(Ok(())).await), (Ok(()), Ok(())));
}
