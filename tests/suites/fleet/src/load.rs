//! Steady demand on a rate limit, and the sums of what it admits.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use resilience::Policy;
use tests::Outcome;
use tokio::time::{Instant, sleep_until};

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
        let start = Instant::now();
        let times = (0..).map(|nth: u32| Duration::from_secs_f64(f64::from(nth) / self.per_second));
        for time in times.take_while(|time| *time < length) {
            // It yields now and then even when it is late, so the fleet's task still gets its turn.
            sleep_until(start + time).await;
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
        sleep_until(start + length).await;
    }
}

/// The tokens that were certainly admitted in this time.
pub fn admitted_between(calls: &[Admitted], time: Range<u64>) -> u64 {
    let inside = calls.iter().filter(|call| call.during.start >= time.start && call.during.end <= time.end);
    inside.map(|call| u64::from(call.cost)).sum()
}

pub fn busiest_ten_seconds(calls: &[Admitted]) -> u64 {
    // A call counts in the windows that start from 10 s before its end until its own start.
    let edges = |Admitted { during, cost }: &Admitted| {
        let (first, cost) = (during.end - 10_000_000, i64::from(*cost));
        [(first, cost), (first.max(during.start + 1), -cost)]
    };
    let mut edges: Vec<_> = calls.iter().flat_map(edges).collect();
    edges.sort_unstable();
    let (mut tokens, mut most) = (0, 0);
    for (_, change) in edges {
        tokens += change;
        most = most.max(tokens);
    }
    most as u64
}
