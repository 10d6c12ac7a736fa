//! What a circuit's window keeps when reloads change its length or its kind.

use fastrand::Rng;
use resilience::Circuit;
use tests::{Subject, TRANSIENT, apply, ms, secs};
use tokio::time::advance;

fn never_opening() -> Subject {
    Subject::build(|p| p.circuit(Circuit::new().min_calls(1_000_000)))
}

fn set_window(subject: &Subject, seconds: u64) {
    apply(&subject.registry, &format!("circuits.subject.window = '{seconds}s'"));
}

#[tokio::test(start_paused = true)]
async fn with_no_time_passed_no_sequence_of_lengths_and_kinds_loses_an_outcome() {
    let mut random = Rng::with_seed(1);
    for _ in 0..20 {
        let subject = never_opening();
        set_window(&subject, 3_600);
        // Anywhere in a bucket that is wider than the windows to come.
        advance(secs(random.u64(..1_000))).await;
        for reload in 1..=50 {
            subject.calls(2, Ok(())).await;
            subject.calls(1, Err(TRANSIENT)).await;
            match random.u8(..4) {
                0 => apply(&subject.registry, &format!("circuits.subject.window_calls = {}", random.u32(200..900))),
                _ => set_window(&subject, random.u64(1..100).pow(2)),
            }
            assert_eq!(subject.window(), (3 * reload, reload));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn under_constant_reloads_outcomes_expire_neither_early_nor_late() {
    let subject = never_opening();
    for tenth in 1..=1_000 {
        subject.calls(1, Ok(())).await;
        advance(ms(100)).await;
        set_window(&subject, 30 + tenth % 2);
        // From 0.9 times the shorter window to 1.1 times the longer.
        let (calls, _) = subject.window();
        assert!((tenth.min(270)..=341).contains(&calls), "{calls} after {tenth} reloads");
    }
    advance(secs(31)).await;
    assert_eq!(subject.window(), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn outcomes_keep_their_age_in_a_longer_window_and_a_shorter_one_drops_only_the_older() {
    let subject = never_opening();
    subject.calls(4, Err(TRANSIENT)).await;
    advance(secs(20)).await;
    subject.calls(3, Ok(())).await;
    for seconds in [3_600, 30] {
        set_window(&subject, seconds);
        assert_eq!(subject.window(), (7, 4));
    }
    advance(secs(14)).await;
    assert_eq!(subject.window(), (3, 0));
    subject.calls(1, Err(TRANSIENT)).await;
    assert_eq!(subject.window(), (4, 1));
    set_window(&subject, 10);
    assert_eq!(subject.window(), (1, 1));
}
