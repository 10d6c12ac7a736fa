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
