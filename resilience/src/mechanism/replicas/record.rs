//! How a replica's recent attempts went, as moving averages.
//!
//! Relaxed, and with no locked instruction: a race loses one outcome, when another is as good. Nothing is stored unless it
//! changes, so a healthy replica's rates are only read.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use crate::runtime::clock::{Time, nanos};

/// A replica that fails this share of its recent attempts is not healthy. Four failures in a row reach it.
const TROUBLE: f32 = 0.2;
/// The rate with which one is readmitted: a failure or two eject it again.
const ON_PROBATION: f32 = 0.15;
const RUN: u32 = 4;

#[derive(Default)]
struct Cell(AtomicU32);

impl Cell {
    #[inline]
    fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    fn set(&self, value: u32) {
        if self.get() != value {
            self.0.store(value, Ordering::Relaxed);
        }
    }
}

/// How often something was true of the attempts.
#[derive(Default)]
pub(super) struct Rate {
    /// In 65,535ths: the share of about the last 16 in the low half, and that of about the last 128 in the high half.
    shares: Cell,
    in_a_row: Cell,
}

const WHOLE: u32 = u16::MAX as u32;

#[inline]
fn step(share: u32, span: u32, is_true: bool) -> u32 {
    (share * (span - 1) + if is_true { WHOLE } else { 0 }) / span
}

impl Rate {
    #[inline]
    pub fn add(&self, is_true: bool) {
        let shares = self.shares.get();
        if is_true || shares != 0 {
            self.shares.set(step(shares >> 16, 128, is_true) << 16 | step(shares & WHOLE, 16, is_true));
            self.in_a_row.set(if is_true { self.in_a_row().saturating_add(1) } else { 0 });
        }
    }

    /// Counts an attempt of which it was true, but not as a recent one.
    pub fn add_old(&self) {
        let shares = self.shares.get();
        self.shares.set(step(shares >> 16, 128, true) << 16 | shares & WHOLE);
    }

    #[inline]
    pub fn recent(&self) -> f32 {
        (self.shares.get() & WHOLE) as f32 * (1.0 / WHOLE as f32)
    }

    #[inline]
    pub fn is_zero(&self) -> bool {
        self.shares.get() & WHOLE == 0
    }

    /// What others are measured against. A lucky spell does not lower it.
    pub fn baseline(&self) -> f32 {
        self.recent().max((self.shares.get() >> 16) as f32 / WHOLE as f32)
    }

    pub fn in_a_row(&self) -> u32 {
        self.in_a_row.get()
    }

    /// Whether luck cannot explain its share, or its run, beside a peer of whose last attempt it was not true.
    pub fn is_far_above(&self, peer: &Self) -> bool {
        /// Beyond it, shares are too noisy to compare.
        const NOISY: f32 = 0.4;
        let (usual, run) = (peer.baseline(), self.in_a_row());
        // The gap grows with the noise, and is about five standard deviations.
        let by_share = usual < NOISY && 1.0 - self.recent() < (1.0 - TROUBLE) * (1.0 - usual).powi(2);
        let by_run = run >= RUN && usual.powf(run as f32) < 1e-6;
        peer.in_a_row() == 0 && (by_share || by_run)
    }

    fn put_on_probation(&self) {
        let shares = self.shares.get();
        self.shares.set(shares & !WHOLE | (shares & WHOLE).min((ON_PROBATION * WHOLE as f32) as u32));
    }
}

/// A geometric mean, which a few stragglers hardly move. It is kept as the bits of an `f32` of nanoseconds, since those
/// grow as its logarithm does. Zero until there is a sample.
#[derive(Default)]
pub(super) struct Latency(Cell);

/// It is added to each sample, since the clock reads most short ones as zero. Load tells those apart.
const PADDING: f32 = 1e6;
const LONGEST_TICK: f32 = 1e7;

impl Latency {
    /// The mean is that of about the last `span`.
    #[inline]
    pub fn add(&self, nanos: f32, span: i32) {
        let (mean, sample) = (self.0.get() as i32, (nanos + PADDING).to_bits() as i32);
        self.0.set(if mean == 0 { sample } else { mean + (sample - mean) / span } as u32);
    }

    /// In nanoseconds, with the padding. Zero if it is unknown.
    #[inline]
    pub fn padded(&self) -> f32 {
        f32::from_bits(self.0.get())
    }

    pub fn get(&self) -> Option<Duration> {
        (self.0.get() != 0).then(|| Duration::from_nanos((self.padded() - PADDING) as u64))
    }

    #[inline]
    pub fn is_far_below(&self, nanos: f32) -> bool {
        nanos > LONGEST_TICK && nanos > self.slow_after()
    }

    /// Beside this one, a latency of more nanoseconds is *slow*: five times as long, and by more than the clock's tick.
    pub fn slow_after(&self) -> f32 {
        const WHILE_UNKNOWN: Duration = Duration::from_millis(900);
        let usual = self.padded() - PADDING;
        if usual < 0.0 {
            nanos(WHILE_UNKNOWN) as f32
        } else if 4.0 * usual > LONGEST_TICK {
            5.0 * usual
        } else {
            usual + LONGEST_TICK
        }
    }
}

#[derive(Default)]
pub(super) struct Record {
    pub failures: Rate,
    pub slow: Rate,
    /// The attempts that ended in an error of any kind, which may have added nothing to its load.
    pub errors: Rate,
    pub latency: Latency,
    /// The latest start of an attempt that was answered in good time.
    last_prompt: AtomicU64,
    /// How many more late outcomes it takes to show that they are not just the last stragglers.
    tail: Cell,
}

impl Record {
    #[inline]
    pub fn note_prompt_answer(&self, started: Time) {
        if started.as_nanos() > self.last_prompt.load(Ordering::Relaxed) {
            self.last_prompt.store(started.as_nanos(), Ordering::Relaxed);
        }
    }

    /// Takes an outcome that is late. It is a *straggler* if an attempt that started later has been answered in good time.
    pub fn note_late(&self, started: Time) -> bool {
        let is_straggler = started.as_nanos() < self.last_prompt.load(Ordering::Relaxed);
        self.tail.set(if is_straggler { RUN } else { self.tail.get().saturating_sub(1) });
        is_straggler
    }

    /// Late outcomes come last, so a replica whose traffic has just dropped has no others for a while, and looks bad.
    pub fn may_be_draining(&self) -> bool {
        self.tail.get() > 0
    }

    pub fn is_failing(&self) -> bool {
        self.failures.recent() >= TROUBLE
    }

    /// Slow answers can be usual, as a cache's misses are, so it takes more of those.
    pub fn is_healthy(&self) -> bool {
        !self.is_failing() && self.slow.recent() < 0.5
    }

    pub fn is_untroubled(&self) -> bool {
        !self.is_failing() && self.slow.recent() < TROUBLE
    }

    pub fn is_answering(&self) -> bool {
        self.failures.in_a_row() == 0
    }

    pub fn seems_down(&self) -> bool {
        self.failures.in_a_row() >= RUN
    }

    pub fn put_on_probation(&self) {
        [&self.failures, &self.slow, &self.errors].into_iter().for_each(Rate::put_on_probation);
        self.latency.0.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{assert_near, at, ms};

    /// Each `x` is an attempt of which it was true.
    fn rate(attempts: &str) -> Rate {
        let rate = Rate::default();
        attempts.chars().for_each(|attempt| rate.add(attempt == 'x'));
        rate
    }

    fn with_shares(recent: f32, long: f32, in_a_row: u32) -> Rate {
        let [recent, long] = [recent, long].map(|share| (share * WHOLE as f32) as u32);
        Rate { shares: Cell((long << 16 | recent).into()), in_a_row: Cell(in_a_row.into()) }
    }

    /// The recent share and the baseline, in thousandths.
    fn shares(rate: &Rate) -> [f32; 2] {
        [rate.recent(), rate.baseline()].map(|share| (1e3 * share).round())
    }

    #[test]
    fn the_recent_share_soon_forgets_what_the_baseline_keeps() {
        assert_eq!(shares(&rate("xxxx")), [228.0, 228.0]);
        assert_eq!(shares(&rate(&format!("xxxx{}", ".".repeat(64)))), [4.0, 18.0]);
        assert_eq!([rate("x").is_zero(), with_shares(0.0, 0.5, 0).is_zero()], [false, true]);
    }

    #[test]
    fn an_old_attempt_moves_only_the_baseline_and_probation_only_a_high_recent_share() {
        let rate = with_shares(0.1, 0.5, 0);
        rate.add_old();
        rate.put_on_probation();
        assert_eq!(shares(&rate), [100.0, 504.0]);
        let rate = with_shares(0.9, 0.5, 0);
        rate.put_on_probation();
        assert_eq!(shares(&rate), [150.0, 500.0]);
    }

    #[test]
    fn the_noisier_the_peer_the_higher_the_share_that_stands_out() {
        let stands_out = |own, usual| with_shares(own, 0.0, 1).is_far_above(&with_shares(0.0, usual, 0));
        assert_eq!([stands_out(0.19, 0.0), stands_out(0.21, 0.0)], [false, true]);
        assert_eq!([stands_out(0.48, 0.2), stands_out(0.5, 0.2)], [false, true]);
        assert_eq!([stands_out(1.0, 0.39), stands_out(1.0, 0.41)], [true, false]);
    }

    #[test]
    fn a_run_stands_out_if_the_peer_would_have_one_less_than_once_in_a_million_and_has_just_done_well() {
        let stands_out = |run, usual| with_shares(0.0, 0.0, run).is_far_above(&with_shares(0.0, usual, 0));
        assert_eq!([stands_out(3, 0.0), stands_out(4, 0.0)], [false, true]);
        assert_eq!([stands_out(19, 0.5), stands_out(20, 0.5)], [false, true]);
        assert!(!rate("xxxxxxxx").is_far_above(&rate("x")));
    }

    fn latency(millis: f32) -> Latency {
        let latency = Latency::default();
        latency.add(millis * 1e6, 8);
        latency
    }

    #[test]
    fn the_mean_latency_is_geometric() {
        let latency = latency(1.0);
        assert_eq!((Latency::default().get(), latency.get()), (None, Some(ms(1))));
        latency.add(511e6, 8);
        assert_eq!(latency.get(), Some(ms(3)));
    }

    #[test]
    fn slow_is_five_times_as_long_and_by_more_than_a_tick() {
        for (usual, slow_after) in
            [(Latency::default(), 900.0), (latency(0.0), 10.0), (latency(2.0), 12.0), (latency(3.0), 15.0)]
        {
            assert_near(usual.slow_after().into(), f64::from(slow_after) * 1e6);
            assert_eq!([0.0, 0.1].map(|more| usual.is_far_below((slow_after + more) * 1e6)), [false, true]);
        }
    }

    #[test]
    fn after_a_straggler_it_takes_four_late_outcomes_to_show_that_the_replica_is_not_just_draining() {
        let record = Record::default();
        [10, 5].into_iter().for_each(|started| record.note_prompt_answer(at(started)));
        let late = [10, 9, 10, 11, 12, 13].map(|started| (record.note_late(at(started)), record.may_be_draining()));
        assert_eq!(late, [(false, false), (true, true), (false, true), (false, true), (false, true), (false, false)]);
    }

    #[test]
    fn it_takes_more_slow_answers_than_failures_to_be_unhealthy() {
        let judge = |failures, slow| {
            let record = Record { failures: rate(failures), slow: with_shares(slow, 0.0, 0), ..Record::default() };
            [record.is_untroubled(), record.is_healthy(), record.is_answering(), record.seems_down()]
        };
        assert_eq!(judge("xxx", 0.19), [true, true, false, false]);
        assert_eq!(judge("", 0.49), [false, true, true, false]);
        assert_eq!(judge("", 0.51), [false, false, true, false]);
        assert_eq!(judge("xxxx", 0.0), [false, false, false, true]);
    }
}
