//! Attempts that overlap.

mod learned;
mod refusals;
mod stops;

use std::future::ready;
use std::time::Duration;

use futures_util::FutureExt;
use resilience::RejectionKind::{CircuitOpen, DeadlineExceeded};
use resilience::{Bulkhead, Circuit, CircuitState, Counts, Event, Hedge, RateLimit, attempt, resilient};
use tests::{
    CONFLICT, FATAL, Fault, HANG, HOUR, Outcome, PERMANENT, Parked, Script, Subject, TRANSIENT, both, hinted, kind, ms,
    secs, timed,
};
use tokio::time::{sleep, timeout};

fn hedge(max: u32) -> Hedge {
    Hedge::new().after(ms(100)).max(max)
}

fn hedged(max: u32) -> Subject {
    Subject::build(|p| p.hedge(hedge(max)).circuit(Circuit::new()).bulkhead(Bulkhead::new()))
}

/// The call's result and milliseconds, and when each attempt started.
async fn race<const N: usize>(subject: &Subject, steps: [(u64, Outcome); N]) -> (Result<usize, Fault>, u128, Vec<u64>) {
    let script = Script::new(steps);
    let mut run = std::pin::pin!(subject.play(&script));
    let (result, took) = timed(&mut run).await;
    assert_eq!(script.running(), 0, "a loser outlived the call");
    (result, took.as_millis(), script.starts())
}

both!(
    #[policy(hedge(after = "100ms", max = 3), circuit, bulkhead)]
    async fn a_quick_call_is_not_hedged(subject: Subject) {
        assert_eq!(race(&subject, [(99, Ok(()))]).await, (Ok(0), 99, vec![0]));
    }

    #[policy(hedge(after = "100ms", max = 3), circuit, bulkhead)]
    async fn up_to_max_hedges_start_one_every_after(subject: Subject) {
        assert_eq!(race(&subject, [(1000, Ok(()))]).await, (Ok(0), 1000, vec![0, 100, 200, 300]));
    }

    #[policy(hedge(after = "100ms", max = 2), circuit, bulkhead)]
    async fn the_first_success_wins_and_its_losers_are_not_counted_by_the_circuit(subject: Subject) {
        assert_eq!(
            race(&subject, [(HANG, Ok(())), (150, Ok(())), (HANG, Ok(()))]).await,
            (Ok(1), 250, vec![0, 100, 200])
        );
        let (counts, window) = (subject.counts(), subject.circuit_snapshot());
        assert_eq!((counts.calls, counts.succeeded, counts.attempts, counts.hedges), (1, 1, 3, 2));
        assert_eq!((window.calls, window.failures, subject.slots().in_flight), (1, 0, 0));
        assert!(matches!(
            subject.events.take()[..],
            [Event::Hedge { attempt: 2, .. }, Event::Hedge { attempt: 3, .. }]
        ));
    }

    #[policy(hedge(after = "100ms", max = 3), circuit, bulkhead)]
    async fn an_outcome_that_is_not_retryable_wins_too(subject: Subject) {
        for fault in [PERMANENT, FATAL] {
            let steps = [(HANG, Ok(())), (10, Err(fault.clone()))];
            assert_eq!(race(&subject, steps).await, (Err(fault), 110, vec![0, 100]));
        }
    }

    #[policy(hedge(after = "100ms", max = 3), circuit, bulkhead)]
    async fn a_transient_failure_starts_the_next_attempt_at_once(subject: Subject) {
        let steps = [(10, Err(TRANSIENT)), (HANG, Ok(())), (10, Err(CONFLICT)), (10, Ok(()))];
        assert_eq!(race(&subject, steps).await, (Ok(3), 130, vec![0, 10, 110, 120]));
    }

    #[policy(hedge(after = "100ms", max = 1), circuit, bulkhead)]
    async fn a_transient_failure_never_beats_an_attempt_that_still_runs(subject: Subject) {
        assert_eq!(race(&subject, [(500, Ok(())), (10, Err(TRANSIENT))]).await, (Ok(0), 500, vec![0, 100]));
        assert_eq!(race(&subject, [(150, Err(TRANSIENT)), (400, Ok(()))]).await, (Ok(1), 500, vec![0, 100]));
    }

    #[policy(hedge(after = "100ms", max = 5), circuit, bulkhead)]
    async fn a_hint_stops_further_hedges(subject: Subject) {
        let steps = [(1000, Ok(())), (10, Err(hinted(ms(1))))];
        assert_eq!(race(&subject, steps).await, (Ok(0), 1000, vec![0, 100]));
        assert_eq!(race(&subject, [(10, Err(hinted(ms(1))))]).await, (Err(hinted(ms(1))), 10, vec![0]));
    }

    #[policy(hedge(after = "100ms", max = 1), timeout = "200ms")]
    async fn each_attempt_has_its_own_number_and_timeout(subject: Subject) {
        let number = subject.fetch(|| async {
            sleep(if attempt() == Some(1) { HOUR } else { ms(190) }).await;
            Ok::<_, Fault>(attempt())
        });
        assert_eq!((timed(number).await, subject.counts().timeouts), ((Ok(Some(2)), ms(290)), 1));
    }

    #[policy(hedge(after = "100ms", max = 9), deadline = "300ms", circuit)]
    async fn the_deadline_ends_all_attempts_as_one_failure(subject: Subject) {
        let (result, took, starts) = race(&subject, [(HANG, Ok(()))]).await;
        assert_eq!((kind(result), took, starts), (DeadlineExceeded, 300, vec![0, 100, 200]));
        assert_eq!(subject.circuit_snapshot().failures, 1);
    }

    #[policy(hedge(after = "100ms", max = 5), rate_limit(rate = 7, per = "1h", max_wait = "1h"))]
    #[takes(key, cost)]
    async fn a_hedge_pays_the_cost_of_its_call_from_its_key_and_never_waits_for_tokens(subject: Subject) {
        let script = Script::new([(1000, Ok(()))]);
        assert_eq!(subject.key("a").cost(3).play(&script).await, Ok(0));
        assert_eq!((script.starts(), subject.bucket().tokens), (vec![0, 100], 7.0));
    }

    #[policy(hedge(after = "100ms", max = 1), rate_limit(rate = 20, max_wait = "1h"))]
    #[takes(cost)]
    async fn the_wait_for_a_hedge_begins_when_the_first_attempt_starts(subject: Subject) {
        subject.cost(20).call(Ok(())).await.unwrap();
        assert_eq!(race(&subject, [(500, Ok(()))]).await.2, [50, 150]);
    }

    #[policy(hedge(after = "100ms", max = 5), circuit(consecutive_failures = 2))]
    async fn a_failure_that_opens_the_circuit_ends_the_call_with_its_own_error(subject: Subject) {
        assert_eq!(race(&subject, [(10, Err(TRANSIENT))]).await, (Err(TRANSIENT), 20, vec![0, 10]));
    }

    #[policy(hedge(after = "100ms", max = 1), rate_limit(rate = 10))]
    async fn a_hedge_that_never_ran_costs_nothing(subject: Subject) {
        assert!(subject.call(Err(TRANSIENT)).now_or_never().is_none());
        let counts = subject.counts();
        assert_eq!((counts.attempts, counts.hedges, counts.budget, subject.bucket().tokens), (1, 0, Some(100.0), 9.0));
    }

    #[policy(hedge(after = "100ms", max = 2), circuit(counts = "calls"))]
    async fn counting_calls_records_one_outcome_for_all_the_attempts(subject: Subject) {
        assert_eq!(race(&subject, [(10, Err(TRANSIENT)), (10, Err(TRANSIENT)), (10, Ok(()))]).await.0, Ok(2));
        assert_eq!((subject.circuit_snapshot().calls, subject.circuit_snapshot().failures), (1, 0));
        assert_eq!(race(&subject, [(10, Err(TRANSIENT))]).await.2, [0, 10, 20]);
        assert_eq!((subject.circuit_snapshot().calls, subject.circuit_snapshot().failures), (2, 1));
    }

    #[policy(hedge(after = "100ms", max = 2), circuit(slow_after = "50ms"))]
    async fn a_slow_loser_is_not_a_slow_call(subject: Subject) {
        assert_eq!(race(&subject, [(HANG, Ok(())), (HANG, Ok(())), (10, Ok(()))]).await.0, Ok(2));
        assert_eq!((subject.circuit_snapshot().calls, subject.circuit_snapshot().slow), (1, 0));
    }

    #[policy(hedge(after = "100ms", max = 3), circuit, bulkhead)]
    async fn cancelling_the_call_drops_every_attempt_and_frees_every_slot(subject: Subject) {
        let script = Script::new([(HANG, Ok(()))]);
        timeout(secs(1), subject.play(&script)).await.unwrap_err();
        let counts = subject.counts();
        assert_eq!((counts.calls, counts.cancelled, counts.attempts), (1, 1, 4));
        assert_eq!((script.running(), subject.slots().in_flight, subject.circuit_snapshot().calls), (0, 0, 0));
    }

    #[policy(hedge(after = "100ms", max = 1), circuit(consecutive_failures = 1, mode = "observe"))]
    async fn a_circuit_that_only_observes_stops_no_hedge(subject: Subject) {
        assert_eq!(race(&subject, [(10, Err(TRANSIENT)), (10, Ok(()))]).await, (Ok(1), 20, vec![0, 10]));
        assert_eq!(subject.state(), CircuitState::Open);
    }
);

#[tokio::test(start_paused = true)]
async fn when_all_fail_the_fallback_gets_the_last_error() {
    let (subject, script) = (hedged(1), Script::new([(500, Err(CONFLICT)), (10, Err(TRANSIENT))]));
    let result =
        subject.policy().run(|| script.attempt()).fallback(|error| ready(Ok(usize::from(error == CONFLICT)))).await;
    assert_eq!((result, subject.counts().failed, subject.circuit_snapshot().failures), (Ok(1), 1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_is_skipped_while_it_cannot_have_a_slot_and_keeps_no_token() {
    let limit = RateLimit::new().rate(1).per(Duration::MAX).burst(10);
    let subject = Subject::build(|p| p.hedge(hedge(1)).bulkhead(Bulkhead::new().concurrency(2)).rate_limit(limit));
    let (other, script) = (Parked::new(subject.policy()).await, Script::new([(HANG, Ok(())), (0, Ok(()))]));
    let task = subject.spawn(&script).await;
    sleep(ms(250)).await;
    assert_eq!((subject.slots().queued, subject.bucket().tokens.round()), (0, 8.0));
    other.cancel().await;
    assert_eq!((task.await.unwrap(), script.starts(), subject.bucket().tokens.round()), (Ok(1), vec![0, 300], 7.0));
}

#[tokio::test(start_paused = true)]
async fn hedges_that_lose_use_up_the_budget_and_those_that_win_do_not() {
    let (losing, winning) = (hedged(1), hedged(1));
    let unlimited = Subject::build(|p| p.hedge(hedge(1).budget(false)));
    for _ in 0..500 {
        assert_eq!(race(&losing, [(150, Ok(()))]).await.0, Ok(0));
        assert_eq!(race(&winning, [(150, Ok(())), (0, Ok(()))]).await.0, Ok(1));
        assert_eq!(race(&unlimited, [(150, Ok(()))]).await.2, [0, 100]);
    }
    // The balance of 100, and 0.2 for each call.
    assert!((199..=200).contains(&losing.counts().hedges), "{:?}", losing.counts());
}

#[tokio::test(start_paused = true)]
async fn a_probe_is_never_hedged() {
    for counts in [Counts::Attempts, Counts::Calls] {
        let circuit = Circuit::new().consecutive_failures(1).probes(3).counts(counts);
        let subject = Subject::build(|p| p.hedge(hedge(3)).circuit(circuit));
        subject.call(Err(FATAL)).await.unwrap_err();
        sleep(HOUR).await;
        assert_eq!(race(&subject, [(1000, Ok(()))]).await, (Ok(0), 1000, vec![0]));
        assert_eq!(race(&subject, [(10, Err(TRANSIENT))]).await, (Err(TRANSIENT), 10, vec![0]));
        assert_eq!(subject.state(), CircuitState::Open);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_does_not_start_if_the_circuit_opens_just_before() {
    for (first, ends) in [((0, Err(TRANSIENT)), Err(CircuitOpen)), ((500, Ok(())), Ok(0))] {
        let (subject, script) = (hedged(1), Script::new([first.clone()]));
        let mut run = std::pin::pin!(subject.play(&script));
        assert!(run.as_mut().now_or_never().is_none());
        if first.0 > 0 {
            sleep(ms(100)).await;
            assert!(run.as_mut().now_or_never().is_none());
        }
        subject.circuit().force_open();
        let started = script.starts().len() as u64;
        assert_eq!((run.await.map_err(|fault| kind::<()>(Err(fault))), script.starts()), (ends, vec![]));
        assert_eq!((subject.counts().attempts, subject.slots().in_flight), (started, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_any_attempt_is_one_failure_and_frees_every_slot() {
    for (counts, culprit) in [Counts::Attempts, Counts::Calls].into_iter().flat_map(|c| [1, 2, 3].map(|n| (c, n))) {
        let circuit = Circuit::new().counts(counts);
        let subject = Subject::build(|p| p.hedge(hedge(2)).circuit(circuit).bulkhead(Bulkhead::new()));
        let task = tokio::spawn(subject.run(move || async move {
            sleep(if attempt() == Some(culprit) { secs(1) } else { HOUR }).await;
            assert_ne!(attempt(), Some(culprit), "on purpose");
            Outcome::Ok(())
        }));
        assert!(task.await.unwrap_err().is_panic());
        let (ended, window) = (subject.counts(), subject.circuit_snapshot());
        assert_eq!((ended.calls, ended.failed, ended.attempts), (1, 1, 3), "{counts:?}, attempt {culprit}");
        assert_eq!((window.calls, window.failures, subject.slots().in_flight), (1, 1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_borrows_one_slot_and_so_is_not_hedged_in_a_full_bulkhead() {
    let subject =
        Subject::build(|p| p.hedge(hedge(1)).bulkhead(Bulkhead::new().concurrency(1)).circuit(Circuit::new()));
    assert_eq!(
        subject.policy().run_once(async { Ok::<_, Fault>(race(&subject, [(500, Ok(()))]).await.2) }).await,
        Ok(vec![0])
    );
    assert_eq!((subject.circuit_snapshot().calls, subject.slots().in_flight), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_single_future_is_never_hedged() {
    let (subject, script) = (hedged(3), Script::new([(500, Err(TRANSIENT))]));
    assert_eq!((subject.policy().run_once(script.attempt()).await, subject.counts().hedges), (Err(TRANSIENT), 0));
}

#[tokio::test(start_paused = true)]
async fn endless_instant_failures_yield_and_extreme_values_hold() {
    let subject = Subject::build(|p| p.hedge(Hedge::new().after(Duration::MAX).max(u32::MAX).budget(false)));
    assert!(subject.calls(1, Err(TRANSIENT)).now_or_never().is_none());
    assert_eq!(race(&subject, [(HANG, Ok(()))]).await.2, [0]);
    subject.rebuild(|p| p.hedge(Hedge::new().after(Duration::from_nanos(1)).max(2)));
    assert_eq!(race(&subject, [(10, Ok(()))]).await.2, [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn new_options_apply_to_the_next_call_and_leave_a_running_one_alone() {
    let (subject, script) = (hedged(1), Script::new([(500, Ok(()))]));
    let running = subject.spawn(&script).await;
    subject.rebuild(|p| p.hedge(Hedge::new().after(ms(20)).max(2)));
    assert_eq!(race(&subject, [(500, Ok(()))]).await.2, [0, 20, 40]);
    assert_eq!((running.await.unwrap(), script.starts()), (Ok(0), vec![0, 100]));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_overtakes_a_slow_attempt() {
    #[resilient(hedge(after = "10ms"))]
    async fn load() -> Result<Option<u32>, Fault> {
        sleep(if attempt() == Some(1) { secs(60) } else { ms(1) }).await;
        Ok(attempt())
    }
    assert_eq!(load().await, Ok(Some(2)));
}
