//! A hedge with no `after`. `examples/simulation` measures how well it does.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use resilience::{Config, Hedge, Policy, Registry};
use tests::{HANG, Outcome, PERMANENT, Subject, TRANSIENT, both, ms};
use tokio::time::sleep;

use super::race;

const OK: Outcome = Ok(());

/// Calls whose every attempt takes `millis`, one after another.
async fn answer(subject: &Subject, calls: usize, millis: u64) {
    for _ in 0..calls {
        assert_eq!(race(subject, [(millis, OK)]).await.0, Ok(0));
    }
}

/// Calls of 20 ms, of which one in 25 follows `steps` instead. Returns how many of those were hedged.
async fn mix(subject: &Subject, calls: usize, steps: &[(u64, Outcome); 2]) -> usize {
    let mut hedged = 0;
    for _ in 0..calls / 25 {
        answer(subject, 24, 20).await;
        hedged += race(subject, steps.clone()).await.2.len() - 1;
    }
    hedged
}

fn delay(subject: &Subject) -> Option<Duration> {
    subject.counts().hedge_after
}

both!(
    #[policy(hedge)]
    async fn a_call_that_is_much_slower_than_the_rest_is_hedged(subject: Subject) {
        answer(&subject, 100, 20).await;
        assert_eq!((delay(&subject), subject.counts().hedges), (Some(ms(35)), 0));
        assert_eq!(race(&subject, [(HANG, OK), (20, OK)]).await, (Ok(1), 55, vec![0, 35]));
    }

    #[policy(hedge)]
    async fn until_the_latency_is_known_only_a_failure_starts_a_hedge(subject: Subject) {
        assert_eq!(race(&subject, [(5000, OK)]).await, (Ok(0), 5000, vec![0]));
        assert_eq!(race(&subject, [(10, Err(TRANSIENT)), (10, OK)]).await, (Ok(1), 20, vec![0, 10]));
        assert_eq!(delay(&subject), None);
    }

    #[policy(hedge)]
    async fn the_delay_follows_the_latency_up_and_down(subject: Subject) {
        for (latency, expected) in [(20, 35), (400, 700), (4, 7), (0, 1)] {
            for _ in 0..600 {
                answer(&subject, 1, latency).await;
                // At most one call in a millisecond is timed.
                sleep(ms(1)).await;
            }
            assert_eq!(delay(&subject), Some(ms(expected)));
        }
        assert!(subject.counts().hedges <= 2);
    }

    #[policy(hedge)]
    async fn permanent_errors_are_timed_and_failures_are_not(subject: Subject) {
        for _ in 0..50 {
            assert!(race(&subject, [(20, Err(PERMANENT))]).await.0.is_err());
        }
        for _ in 0..400 {
            assert!(race(&subject, [(1, Err(TRANSIENT))]).await.0.is_err());
        }
        assert_eq!(delay(&subject), Some(ms(35)));
    }

    #[policy(hedge)]
    async fn hedges_pause_while_they_lose_and_resume_once_they_win(subject: Subject) {
        let (always_slow, unlucky) = (&[(500, OK), (500, OK)], &[(500, OK), (20, OK)]);
        assert_eq!(mix(&subject, 1000, unlucky).await, 40);
        assert!(!subject.counts().hedges_paused);

        mix(&subject, 500, always_slow).await;
        assert!(subject.counts().hedges_paused);
        assert!((9..=10).contains(&mix(&subject, 2000, always_slow).await));

        mix(&subject, 1000, unlucky).await;
        assert!(!subject.counts().hedges_paused);
        assert_eq!(mix(&subject, 500, unlucky).await, 20);
    }

    #[policy(hedge(max = 3))]
    async fn when_every_call_is_late_at_once_only_two_hedges_start(subject: Subject) {
        answer(&subject, 1000, 20).await;
        join_all((0..200).map(|_| race(&subject, [(3000, OK)]))).await;
        assert_eq!(subject.counts().hedges, 2);
    }

    #[policy(hedge(max = 3, budget = false))]
    async fn hedges_stay_under_a_tenth_of_the_calls_even_if_all_win(subject: Subject) {
        answer(&subject, 1000, 20).await;
        let before = subject.counts().hedges;
        for _ in 0..100 {
            answer(&subject, 11, 20).await;
            assert!(race(&subject, [(500, OK), (500, OK), (500, OK), (1, OK)]).await.0.is_ok());
        }
        assert!((1..120).contains(&(subject.counts().hedges - before)));
    }

    #[policy(hedge)]
    async fn a_call_that_found_no_credit_is_hedged_once_others_are_answered(subject: Subject) {
        answer(&subject, 100, 20).await;
        let stuck = join_all((0..4).map(|_| race(&subject, [(HANG, OK), (20, OK)])));
        let (stuck, ()) = tokio::join!(stuck, answer(&subject, 30, 20));
        assert!(stuck.iter().all(|(result, took, _)| *result == Ok(1) && *took < 600), "{stuck:?}");
    }

    #[policy(hedge(idempotent = false))]
    async fn what_is_not_safe_to_repeat_is_neither_timed_nor_hedged(subject: Subject) {
        answer(&subject, 100, 20).await;
        assert_eq!((race(&subject, [(5000, OK)]).await.2, delay(&subject)), (vec![0], None));
    }
);

#[tokio::test(start_paused = true)]
async fn a_file_can_fix_the_delay_and_what_was_learned_outlasts_that() {
    let registry = Registry::new();
    let subject = Subject::built(Policy::builder("db").hedge(Hedge::new()), &registry);
    let apply = |text| registry.apply(Config::from_toml(text).unwrap()).unwrap();
    answer(&subject, 100, 20).await;

    apply("[policies.db.hedge]\nafter = \"5ms\"");
    assert_eq!(delay(&subject), Some(ms(5)));
    answer(&subject, 50, 20).await;
    assert_eq!(subject.counts().hedges, 50);

    apply("[policies.db.hedge]\nmax = 2");
    assert_eq!(race(&subject, [(HANG, OK), (HANG, OK), (20, OK)]).await, (Ok(2), 90, vec![0, 35, 70]));
}

#[tokio::test(start_paused = true)]
async fn a_policy_of_the_file_learns_its_delay() {
    let registry = Registry::new();
    let subject = Subject::built(Policy::builder("db").hedge(Hedge::new()).extends("reads"), &registry);
    registry.apply(Config::from_toml("[policies.reads]\nhedge = true").unwrap()).unwrap();
    answer(&subject, 100, 20).await;
    assert_eq!(delay(&subject), Some(ms(35)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_learns_from_its_first_item() {
    let registry = Registry::new();
    let policy = Policy::builder("feed").hedge(Hedge::new()).build_in(&registry).unwrap();
    let item = |millis| async move {
        sleep(ms(millis)).await;
        OK
    };
    for _ in 0..20 {
        let items = policy.stream(|| async { Ok(stream::iter([20, 500]).then(item)) });
        assert_eq!(items.count().await, 2);
    }
    assert_eq!(registry.snapshot().policy("feed").unwrap().hedge_after, Some(ms(35)));
}
