//! Steady demand on a rate limit, and the sums of what it admits.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use resilience::Policy;
use tests::Outcome;
use tokio::time::{Instant, sleep};

/// A call that took its tokens at some time in `during`.
#[derive(Clone, Debug)]
pub struct Admitted {
    pub during: Range<u64>,
    pub cost: u32,
}

/// Microseconds on a clock that all processes share.
pub fn micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

/// Calls at a fixed rate, whatever becomes of them.
#[derive(Clone, Copy)]
pub struct Load {
    pub per_second: f64,
    pub cost: u32,
}

impl Load {
    pub async fn offer(self, policy: Policy, length: Duration, admit: impl FnMut(Admitted)) {
        self.offer_for(None, policy, length, admit).await;
    }

    pub async fn offer_for(self, key: Option<&str>, policy: Policy, length: Duration, mut admit: impl FnMut(Admitted)) {
        let (start, mut made) = (Instant::now(), 0.0);
        while start.elapsed() < length {
            while made < start.elapsed().as_secs_f64() * self.per_second {
                made += 1.0;
                let before = micros();
                let call = policy.run(|| async { Outcome::Ok(()) }).cost(self.cost);
                let outcome = match key {
                    Some(key) => call.key(key).await,
                    None => call.await,
                };
                if outcome.is_ok() {
                    admit(Admitted { during: before..micros(), cost: self.cost });
                }
            }
            sleep(Duration::from_millis(2)).await;
        }
    }
}

/// The tokens that were certainly admitted in this time.
pub fn admitted_between(calls: &[Admitted], time: Range<u64>) -> u64 {
    let inside = calls.iter().filter(|call| call.during.start >= time.start && call.during.end <= time.end);
    inside.map(|call| u64::from(call.cost)).sum()
}

pub fn busiest_ten_seconds(calls: &[Admitted]) -> u64 {
    let starts = calls.iter().map(|call| call.during.start);
    starts.map(|start| admitted_between(calls, start..start + 10_000_000)).max().unwrap_or(0)
}
