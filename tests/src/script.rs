//! A dependency that follows a script.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::{Instant, sleep};

use crate::{Fault, Outcome, Recorder, ms};

/// A step's milliseconds, for an attempt that outlasts its test.
pub const HANG: u64 = 1_000_000_000;

/// Each attempt takes the next step, or the last again: its milliseconds and its outcome. A success is the step's index.
#[derive(Clone)]
pub struct Script {
    steps: Arc<[(u64, Outcome)]>,
    taken: Arc<AtomicUsize>,
    alive: Arc<()>,
    began: Instant,
    starts: Recorder<u64>,
}

impl Script {
    pub fn new(steps: impl IntoIterator<Item = (u64, Outcome)>) -> Self {
        let (taken, alive, starts) = Default::default();
        Self { steps: steps.into_iter().collect(), taken, alive, began: Instant::now(), starts }
    }

    pub fn attempt(&self) -> impl Future<Output = Result<usize, Fault>> + use<> {
        let index = self.taken.fetch_add(1, SeqCst);
        let ((millis, outcome), alive) = (self.steps[index.min(self.steps.len() - 1)].clone(), self.alive.clone());
        self.starts.push(self.began.elapsed().as_millis() as u64);
        async move {
            let _alive = alive;
            if millis > 0 {
                sleep(ms(millis)).await;
            }
            outcome.map(|()| index)
        }
    }

    /// When the attempts since the last time started, in milliseconds.
    pub fn starts(&self) -> Vec<u64> {
        self.starts.take()
    }

    /// The attempts whose futures still exist.
    pub fn running(&self) -> usize {
        Arc::strong_count(&self.alive) - Arc::strong_count(&self.taken)
    }
}
