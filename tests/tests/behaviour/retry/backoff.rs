//! The wait before a retry.

use std::time::Duration;

use resilience::StopReason;
use tests::{Subject, TRANSIENT, both, hinted, ms, secs, timed};

/// The waits of a call that always fails.
async fn waits(subject: &Subject) -> Vec<Duration> {
    let (result, took) = timed(subject.call(Err(TRANSIENT))).await;
    let waits = subject.waits();
    assert_eq!(result, Err(TRANSIENT));
    // The timer rounds each wait up to a millisecond.
    let sum: Duration = waits.iter().sum();
    assert!((sum..=sum + ms(waits.len() as u64)).contains(&took), "{waits:?} took {took:?}");
    waits
}

/// Asserts that the waits lie between the bounds, and come within a twentieth of each.
#[track_caller]
fn assert_spread(waits: &[Duration], low: Duration, high: Duration) {
    let (least, most, margin) = (*waits.iter().min().unwrap(), *waits.iter().max().unwrap(), (high - low) / 20);
    assert!((low..low + margin).contains(&least) && (high - margin..=high).contains(&most), "{least:?} to {most:?}");
}

both!(
    #[policy(retry(max = 9, jitter = 0.0))]
    async fn by_default_waits_double_from_100ms_up_to_10s(subject: Subject) {
        assert_eq!(waits(&subject).await, [100, 200, 400, 800, 1_600, 3_200, 6_400, 10_000, 10_000].map(ms));
    }

    #[policy(retry(max = 4, delay = "2s", multiplier = 3.0, jitter = 0.0))]
    async fn the_default_cap_is_ten_times_a_long_delay(subject: Subject) {
        assert_eq!(waits(&subject).await, [2, 6, 18, 20].map(secs));
    }

    #[policy(retry(max = 4, backoff = "linear", delay = "1s", max_delay = "3500ms", jitter = 0.0))]
    async fn linear_waits_grow_by_the_delay(subject: Subject) {
        assert_eq!(waits(&subject).await, [1_000, 2_000, 3_000, 3_500].map(ms));
    }

    #[policy(retry(max = 500, backoff = "constant", delay = "1s"))]
    async fn by_default_jitter_lengthens_a_wait_by_up_to_a_quarter(subject: Subject) {
        assert_spread(&waits(&subject).await, secs(1), ms(1_250));
    }

    #[policy(retry(max = 500, backoff = "decorrelated", max_delay = "5s", jitter = 0.0))]
    async fn a_decorrelated_wait_lies_between_the_delay_and_three_times_the_last(subject: Subject) {
        let waits = waits(&subject).await;
        assert_spread(&waits, ms(100), secs(5));
        assert!(waits[0] <= ms(300) && waits.windows(2).all(|pair| pair[1] <= 3 * pair[0]));
    }

    #[policy(retry(max = 1_100, backoff = "exp", jitter = 1.0))]
    async fn attempt_1025_of_a_jittered_backoff_is_still_jittered_under_the_cap(subject: Subject) {
        let waits = waits(&subject).await;
        assert_eq!(waits.len(), 1_100);
        assert_spread(&waits[10..], secs(5), secs(10));
        assert!(waits[1_024] != waits[1_025]);
    }

    #[policy(retry(max = 1_100, delay = "0s"))]
    async fn a_delay_of_zero_stays_zero_however_far_it_is_multiplied(subject: Subject) {
        assert_eq!(waits(&subject).await, [Duration::ZERO; 1_100]);
    }

    #[policy(retry(jitter = 0.0))]
    async fn a_wait_is_the_longer_of_the_hint_and_the_backoff(subject: Subject) {
        let call = subject.script([Err(hinted(secs(5))), Err(hinted(ms(1))), Ok(())]);
        assert_eq!(timed(call).await, (Ok(()), ms(5_200)));
    }

    #[policy(retry(max = 200, jitter = 1.0))]
    async fn jitter_takes_a_wait_neither_below_the_hint_nor_above_the_cap(subject: Subject) {
        for hint in [secs(9), secs(10)] {
            subject.calls(1, Err(hinted(hint))).await;
            let waits = subject.waits();
            assert!(waits.len() == 200 && waits.iter().all(|wait| (hint..=secs(10)).contains(wait)), "{waits:?}");
            tokio::time::sleep(secs(60)).await;
        }
    }

    #[policy(retry)]
    async fn a_hint_beyond_the_cap_ends_the_call_with_its_outcome(subject: Subject) {
        for hint in [ms(10_001), secs(9_999_999_999), Duration::MAX] {
            assert_eq!(timed(subject.script([Err(hinted(hint)), Ok(())])).await, (Err(hinted(hint)), ms(0)));
        }
        assert_eq!(subject.counts().retries_stopped_by(StopReason::Hint), 3);
    }

    #[policy(retry, deadline = "2s")]
    async fn a_hint_beyond_the_deadline_ends_the_call_with_its_outcome(subject: Subject) {
        assert_eq!(timed(subject.script([Err(hinted(secs(3))), Ok(())])).await, (Err(hinted(secs(3))), ms(0)));
    }
);
