//! Why a call starts no more hedges.

use resilience::RejectionKind::{DeadlineExceeded, TimedOut};
use resilience::StopReason::{self, Budget, CircuitOpen, Deadline, Exhausted, Hint, NotRepeatable};
use tests::{FATAL, HANG, Script, Subject, TRANSIENT, both, hinted, kind, ms, secs};

use super::{hedged, race};

/// Each call's reason.
fn stops(subject: &Subject) -> Vec<StopReason> {
    let (counts, reasons) = (subject.counts(), [Exhausted, Budget, CircuitOpen, Deadline, Hint, NotRepeatable]);
    reasons.into_iter().flat_map(|reason| vec![reason; counts.retries_stopped_by(reason) as usize]).collect()
}

both!(
    #[policy(hedge(after = "30ms", max = 2))]
    async fn a_call_whose_attempts_all_fail_is_counted_once_as_exhausted(subject: Subject) {
        assert_eq!(race(&subject, [(10, Err(TRANSIENT))]).await, (Err(TRANSIENT), 30, vec![0, 10, 20]));
        assert_eq!(race(&subject, [(200, Err(TRANSIENT))]).await, (Err(TRANSIENT), 260, vec![0, 30, 60]));
        assert_eq!(stops(&subject), [Exhausted; 2]);
    }

    #[policy(hedge(after = "30ms", max = 1))]
    async fn a_call_that_an_attempt_wins_has_no_reason(subject: Subject) {
        assert_eq!(race(&subject, [(200, Ok(())), (10, Err(TRANSIENT))]).await.0, Ok(0));
        assert_eq!(race(&subject, [(200, Err(FATAL)), (10, Err(TRANSIENT))]).await.0, Err(FATAL));
        assert_eq!(stops(&subject), []);
    }

    #[policy(hedge(after = "30ms", max = 5))]
    async fn a_hint_is_the_reason_whichever_attempt_had_it(subject: Subject) {
        assert_eq!(race(&subject, [(10, Err(hinted(ms(1))))]).await.2, [0]);
        assert_eq!(race(&subject, [(200, Err(TRANSIENT)), (10, Err(hinted(ms(1))))]).await.2, [0, 30]);
        assert_eq!(stops(&subject), [Hint; 2]);
    }

    #[policy(hedge(after = "30ms", max = 5), circuit(consecutive_failures = 3, open_for = "1m"))]
    async fn an_open_circuit_is_the_reason(subject: Subject) {
        assert_eq!(
            (race(&subject, [(10, Err(TRANSIENT))]).await.2, stops(&subject)),
            (vec![0, 10, 20], vec![CircuitOpen])
        );
    }

    #[policy(hedge(after = "30ms", max = 60))]
    async fn a_spent_budget_is_the_reason(subject: Subject) {
        subject.calls(2, Err(TRANSIENT)).await;
        assert_eq!((subject.counts().hedges, stops(&subject)), (100, vec![Exhausted, Budget]));
    }

    #[policy(hedge(after = "30ms", max = 9))]
    async fn no_hedge_starts_once_an_enclosing_call_is_out_of_time(subject: Subject) {
        let (timeout, deadline) = (Subject::build(|p| p.timeout(ms(90))), Subject::build(|p| p.deadline(ms(90))));
        let between = Subject::build(|p| p.timeout(secs(9)));
        for (outer, limit) in [(timeout, TimedOut), (deadline, DeadlineExceeded)] {
            let script = Script::new([(HANG, Ok(()))]);
            let result = outer.policy().run(|| between.policy().run(|| subject.play(&script))).await;
            assert_eq!((kind(result), script.starts()), (limit, vec![0, 30, 60]));

            let script = Script::new([(15, Err(TRANSIENT))]);
            let result = outer.policy().run(|| between.policy().run(|| subject.play(&script))).await;
            assert_eq!((result, script.starts()), (Err(TRANSIENT), vec![0, 15, 30, 45, 60, 75]));
        }
        assert_eq!((subject.counts().hedges, stops(&subject)), (14, vec![Deadline; 2]));
    }
);

#[tokio::test(start_paused = true)]
async fn a_single_future_is_not_repeatable() {
    let subject = hedged(1);
    assert_eq!(subject.policy().run_once(Script::new([(500, Err(TRANSIENT))]).attempt()).await, Err(TRANSIENT));
    assert_eq!(stops(&subject), [NotRepeatable]);
}
