//! When the circuit opens: `stall_after`, and where it comes from.

use std::time::Duration;

use resilience::telemetry::Status;
use resilience::{Cause, CircuitState};
use tests::{Subject, both, ms, secs};
use tokio::time::sleep;

use super::world::Condition::{Frozen, Up};
use super::world::{Dependency, QUICK, ended, health, keep_busy, offer, openings, start_all};

async fn assert_opens_at(subject: &Subject, due: Duration) {
    offer(20, due - ms(100), || subject.hang()).await;
    assert_eq!(openings(subject), []);
    offer(20, ms(400), || subject.hang()).await;
    assert_eq!(openings(subject), [Cause::Stalled]);
}

both! {
    #[policy(circuit)]
    async fn quick_answers_give_five_seconds(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(5)).await;
    }

    #[policy(circuit)]
    async fn slow_answers_give_ten_times_the_slowest(subject: Subject) {
        Dependency::known_to(&subject, secs(2)).await;
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(20)).await;
    }

    #[policy(circuit)]
    async fn a_slow_answer_is_forgotten_after_minutes_of_quick_ones(subject: Subject) {
        assert_eq!(subject.slow(secs(4), Ok(())).await, Ok(()));
        offer(1, secs(130), || subject.slow(QUICK, Ok(()))).await;
        assert_opens_at(&subject, secs(5)).await;
    }

    #[policy(circuit)]
    async fn an_idle_night_is_no_silence(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        sleep(secs(8 * 3_600)).await;
        assert_opens_at(&subject, secs(5)).await;
    }

    #[policy(circuit(stall_after = "2s"), timeout = "1m")]
    async fn a_set_limit_outranks_the_timeout(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(2)).await;
    }

    #[policy(circuit(stall_after = "40s"))]
    async fn a_set_limit_outranks_the_answers(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(40)).await;
    }

    #[policy(circuit(stall_after = "2s"))]
    async fn a_set_limit_needs_no_first_answer(subject: Subject) {
        // The tenth attempt starts at 450 ms.
        assert_opens_at(&subject, ms(2_450)).await;
    }

    #[policy(circuit, timeout = "12s", deadline = "1m")]
    async fn the_timeout_is_the_limit(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(12)).await;
    }

    #[policy(circuit, deadline = "12s")]
    async fn else_the_deadline_is(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        assert_opens_at(&subject, secs(12)).await;
    }

    #[policy(circuit(stall_after = false), retry, bulkhead(concurrency = 20))]
    async fn false_turns_it_all_off(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        let hung = start_all(20, || subject.hang()).await;
        offer(2, secs(300), || subject.hang()).await;
        assert_eq!((ended(&hung), openings(&subject), health(&subject)), (0, vec![], Status::Healthy));
    }

    #[policy(circuit(min_calls = 15))]
    async fn it_takes_min_calls_attempts(subject: Subject) {
        Dependency::known_to(&subject, QUICK).await;
        keep_busy(&subject);
        let _hung = start_all(14, || subject.hang()).await;
        sleep(secs(120)).await;
        assert_eq!(openings(&subject), []);
        let _last = start_all(1, || subject.hang()).await;
        sleep(secs(1)).await;
        assert_eq!(openings(&subject), [Cause::Stalled]);
    }

    #[policy(circuit(open_for = "30s", open_jitter = 0.0))]
    async fn a_late_answer_does_not_shorten_a_set_break(subject: Subject) {
        let dependency = Dependency::known_to(&subject, QUICK).await;
        dependency.set(Frozen);
        offer(20, secs(6), || dependency.call(&subject)).await;
        dependency.set(Up);
        sleep(secs(28)).await;
        assert_eq!(subject.state(), CircuitState::Open);
        sleep(secs(2)).await;
        assert_eq!(dependency.call(&subject).await, Ok(()));
    }
}
