//! Attempts that a nested policy refuses.

use resilience::RejectionKind::{self, BulkheadFull, CircuitOpen, RateLimited};
use resilience::{Bulkhead, Circuit, CircuitState, Policy, PolicyBuilder, RateLimit, Registry};
use tests::{Fault, HOUR, Script, Subject, TRANSIENT, attempt, both, kind, ms, secs, timed};
use tokio::time::sleep;

fn inner(options: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::built(options(Policy::builder("inner")), &Registry::new())
}

/// Policies that admit one call and refuse those that overlap it, each with its refusal.
async fn narrow_policies() -> [(Subject, RejectionKind); 3] {
    let probing = inner(|p| p.circuit(Circuit::new().consecutive_failures(1).open_for(secs(5)).open_jitter(0.0)));
    probing.calls(1, Err(TRANSIENT)).await;
    sleep(secs(5)).await;
    [
        (probing, CircuitOpen),
        (inner(|p| p.bulkhead(Bulkhead::new().concurrency(1).queue(0))), BulkheadFull),
        (inner(|p| p.rate_limit(RateLimit::new().rate(1).per(HOUR))), RateLimited),
    ]
}

/// A call whose attempts each wait for their milliseconds, and then play the script under `inner`. A success is the
/// attempt's number.
async fn nest(outer: &Subject, waits: [u64; 3], inner: &Subject, script: &Script) -> (Result<u32, Fault>, u128) {
    let (inner, script) = (inner.clone(), script.clone());
    let call = outer.fetch(move || {
        let (number, call) = (attempt(), inner.play(&script));
        async move {
            sleep(ms(waits[number as usize - 1])).await;
            call.await.map(|_| number)
        }
    });
    let (result, took) = timed(call).await;
    (result, took.as_millis())
}

both!(
    #[policy(hedge(after = "40ms", max = 2), circuit, bulkhead)]
    async fn the_attempt_that_gets_through_wins_whichever_are_refused(subject: Subject) {
        for (waits, winner, took) in [([0, 0, 0], 1, 300), ([60, 0, 0], 2, 340), ([100, 70, 0], 3, 380)] {
            for (inner, refusal) in narrow_policies().await {
                let result = nest(&subject, waits, &inner, &Script::new([(300, Ok(()))])).await;
                assert_eq!(result, (Ok(winner), took), "{refusal:?}");
                let counts = inner.counts();
                assert_eq!((counts.succeeded, counts.rejected_as(refusal), counts.cancelled), (1, 2, 0));
            }
        }
        let counts = subject.counts();
        assert_eq!((counts.calls, counts.succeeded, counts.attempts), (9, 9, 27));
        assert_eq!((subject.window(), subject.load()), ((9, 0), (0, 0)));
    }

    #[policy(hedge(after = "40ms", max = 2), circuit(counts = "calls"))]
    async fn counting_calls_records_the_winner_though_the_first_attempt_was_refused(subject: Subject) {
        for (inner, _) in narrow_policies().await {
            assert_eq!(nest(&subject, [60, 0, 0], &inner, &Script::new([(300, Ok(()))])).await, (Ok(2), 340));
        }
        assert_eq!(subject.window(), (3, 0));
    }

    #[policy(hedge(after = "40ms", max = 2))]
    async fn a_nested_probe_runs_to_its_end_and_closes_its_circuit(subject: Subject) {
        let [(probing, _), ..] = narrow_policies().await;
        assert_eq!(nest(&subject, [0; 3], &probing, &Script::new([(300, Ok(()))])).await, (Ok(1), 300));
        assert_eq!(probing.state(), CircuitState::Closed);
    }

    #[policy(hedge(after = "40ms", max = 2))]
    async fn an_earlier_refusal_does_not_hide_the_error_of_the_attempt_that_ran(subject: Subject) {
        for (inner, _) in narrow_policies().await {
            let result = nest(&subject, [0; 3], &inner, &Script::new([(300, Err(TRANSIENT))])).await;
            assert_eq!(result, (Err(TRANSIENT), 300));
        }
    }

    #[policy(hedge(after = "40ms", max = 2), circuit)]
    async fn a_refusal_ends_the_call_once_no_other_attempt_runs(subject: Subject) {
        for (waits, took, attempts) in [([10, 0, 0], 10, 1), ([50, 20, 0], 60, 2), ([200, 0, 0], 200, 3)] {
            for (inner, refusal) in narrow_policies().await {
                let _holder = inner.park().await;
                let result = nest(&subject, waits, &inner, &Script::new([(0, Ok(()))])).await;
                assert_eq!((kind(result.0), result.1, inner.counts().rejected), (refusal, took, attempts));
            }
        }
        assert_eq!(subject.window(), (0, 0));
    }

    #[policy(hedge(after = "40ms", max = 2))]
    async fn a_refused_hedge_has_lost_and_is_charged_to_the_budget(subject: Subject) {
        let [_, (one_slot, _), _] = narrow_policies().await;
        assert_eq!(nest(&subject, [0; 3], &one_slot, &Script::new([(300, Ok(()))])).await.0, Ok(1));
        assert_eq!(subject.counts().budget, Some(98.0));
    }
);
