//! Randomness for jitter and chaos, which can be seeded.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug, Default)]
pub(crate) struct Random {
    /// The next seed, or `None` for the thread's own generator.
    seeded: Option<AtomicU64>,
}

impl Random {
    pub fn new(seed: Option<u64>) -> Self {
        Self { seeded: seed.map(|seed| AtomicU64::new(fastrand::Rng::with_seed(seed).u64(..))) }
    }

    /// Uniform in `0..1`.
    pub fn unit(&self) -> f64 {
        self.rng().f64()
    }

    /// A generator for several draws.
    #[inline]
    pub fn rng(&self) -> fastrand::Rng {
        /// 2^64 divided by the golden ratio, which spreads consecutive seeds evenly.
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        match &self.seeded {
            // Relaxed: each draw needs only a seed of its own.
            Some(next) => fastrand::Rng::with_seed(next.fetch_add(STEP, Ordering::Relaxed)),
            None => fastrand::Rng::new(),
        }
    }
}
