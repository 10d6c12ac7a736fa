//! Learns when to hedge, and whether to, for a `hedge` that has no `after`.
//!
//! A call is *late* once it has run well beyond the latency of most. That is either its own bad luck, which a hedge
//! cures, or a queue in the dependency, which a hedge joins and lengthens. In a queue every call is late, so hedges are
//! paid for by prompt answers, and few can be saved up. Where hedges lose anyway, those answers pay for only a trickle.
//!
//! Prompt answers are not told to it one by one, which would be a shared write: the policy counts them anyway.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Mutex;

// These values were chosen with examples/simulation. Check a change with its `sweep`.

/// The delay is this multiple of the p90. A higher quantile would often be among the very calls that need a hedge.
const MARGIN: f64 = 1.75;
/// Timers are no finer.
const LEAST_DELAY: Duration = Duration::from_millis(1);
/// The latencies that are kept, and how many new ones it takes to work the delay out.
const WINDOW: usize = 256;
const BATCH: usize = 16;
/// The least time between two calls that are timed, once the window is full. The others write nothing.
const SAMPLE_SPACING: Duration = Duration::from_millis(1);
/// The hedges that a prompt answer pays for while hedges help, and while they do not.
const SHARE: f64 = 0.09;
const TRICKLE: f64 = 0.005;
/// The hedges that can be saved up, and so the most that join a queue as it forms.
const MOST_CREDIT: f64 = 2.0;
/// Hedges help if this many of them win. Half would, even where a late call is as good as a new one.
const LEAST_WIN_RATIO: f64 = 1.0 / 3.0;
/// The weight of one hedge in that ratio.
const WIN_WEIGHT: f64 = 0.1;

/// The atomics are in nanoseconds, and relaxed: each stands alone, and a stale value is nearly as good.
#[derive(Default)]
pub(crate) struct HedgeTuner {
    /// 0 until it is known.
    delay: AtomicU64,
    next_sample: AtomicU64,
    latencies: Mutex<Latencies>,
    credit: Mutex<Credit>,
}

/// The latest, in nanoseconds.
struct Latencies {
    ring: [u64; WINDOW],
    added: usize,
}

struct Credit {
    hedges: f64,
    /// The policy's answers that have been paid in, or were late.
    answers: u64,
    win_ratio: f64,
}

impl Default for Latencies {
    fn default() -> Self {
        Self { ring: [0; WINDOW], added: 0 }
    }
}

impl Default for Credit {
    fn default() -> Self {
        Self { hedges: 0.0, answers: 0, win_ratio: 0.5 }
    }
}

impl HedgeTuner {
    /// `None` until enough calls have been answered.
    #[inline]
    pub fn delay(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.delay.load(Ordering::Relaxed))).filter(|delay| !delay.is_zero())
    }

    /// Whether hedges have won too seldom, so that only the trickle goes.
    pub fn is_paused(&self) -> bool {
        self.credit.lock().is_paused()
    }

    /// Whether to time a call that starts `now`. That is settled beforehand, so that slow calls have the same chance.
    #[inline]
    pub fn wants_sample(&self, now: Time) -> bool {
        let next = self.next_sample.load(Ordering::Relaxed);
        let is_due = now.as_nanos() >= next;
        if is_due && next > 0 {
            self.next_sample.store((now + SAMPLE_SPACING).as_nanos(), Ordering::Relaxed);
        }
        is_due
    }

    pub fn add_sample(&self, latency: Duration) {
        let Latencies { ring, added } = &mut *self.latencies.lock();
        ring[*added % WINDOW] = clock::nanos(latency);
        *added += 1;
        if *added == WINDOW {
            self.next_sample.store(1, Ordering::Relaxed);
        }
        if added.is_multiple_of(BATCH) {
            let (mut copy, count) = (*ring, WINDOW.min(*added));
            let p90 = *copy[..count].select_nth_unstable(count * 9 / 10).1;
            self.delay.store(((p90 as f64 * MARGIN) as u64).max(clock::nanos(LEAST_DELAY)), Ordering::Relaxed);
        }
    }

    /// Pays for a hedge, if there is credit. `answers` are all that the policy has had.
    pub fn take_credit(&self, answers: u64) -> bool {
        let credit = &mut *self.credit.lock();
        let share = if credit.is_paused() { TRICKLE } else { SHARE };
        credit.hedges = MOST_CREDIT.min(credit.hedges + share * answers.saturating_sub(credit.answers) as f64);
        credit.answers = credit.answers.max(answers);
        let is_paid = credit.hedges >= 1.0;
        credit.hedges -= f64::from(is_paid);
        is_paid
    }

    /// Notes the answer to a late call, which earns nothing. If attempts were racing, it says whether a hedge won.
    pub fn note_late_answer(&self, hedge_won: Option<bool>) {
        let credit = &mut *self.credit.lock();
        credit.answers += 1;
        if let Some(won) = hedge_won {
            credit.win_ratio += WIN_WEIGHT * (f64::from(won) - credit.win_ratio);
        }
    }
}

impl Credit {
    fn is_paused(&self) -> bool {
        self.win_ratio < LEAST_WIN_RATIO
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{alone, at, ms};

    #[test]
    fn the_delay_follows_the_p90_of_the_latest_latencies() {
        alone(|| {
            let tuner = HedgeTuner::default();
            (1..16).for_each(|millis| tuner.add_sample(ms(millis)));
            assert_eq!(tuner.delay(), None);
            tuner.add_sample(ms(16));
            assert_eq!(tuner.delay(), Some(ms(15).mul_f64(1.75)));
            (17..=256).for_each(|millis| tuner.add_sample(ms(millis)));
            assert_eq!(tuner.delay(), Some(ms(231).mul_f64(1.75)));
            (0..256).for_each(|_| tuner.add_sample(Duration::ZERO));
            assert_eq!(tuner.delay(), Some(ms(1)));
        });
    }

    #[test]
    fn every_call_is_timed_until_the_window_is_full_and_then_one_in_a_millisecond() {
        alone(|| {
            let tuner = HedgeTuner::default();
            for _ in 0..256 {
                assert!(tuner.wants_sample(at(0)));
                tuner.add_sample(ms(1));
            }
            let half = at(0) + ms(1) / 2;
            assert_eq!([at(0), half, at(1), at(1)].map(|now| tuner.wants_sample(now)), [true, false, true, false]);
        });
    }

    #[test]
    fn twelve_prompt_answers_pay_for_a_hedge_and_two_can_be_saved() {
        alone(|| {
            let tuner = HedgeTuner::default();
            tuner.note_late_answer(None);
            assert_eq!([12, 13, 13].map(|answers| tuner.take_credit(answers)), [false, true, false]);
            assert_eq!([1_000; 3].map(|answers| tuner.take_credit(answers)), [true, true, false]);
        });
    }

    #[test]
    fn hedges_that_keep_losing_go_as_a_trickle_until_one_wins() {
        alone(|| {
            let tuner = HedgeTuner::default();
            let is_paused_after = |won| {
                tuner.note_late_answer(Some(won));
                tuner.is_paused()
            };
            assert_eq!([false; 4].map(is_paused_after), [false, false, false, true]);
            assert_eq!([4 + 199, 4 + 201].map(|answers| tuner.take_credit(answers)), [false, true]);
            assert_eq!([true, false, false].map(is_paused_after), [false, false, true]);
        });
    }
}
