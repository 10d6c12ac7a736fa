//! Many calls to a model of a server, and what became of them.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Call, Fault, Outcome, Subject, TRANSIENT, ms};

/// Fails a share of the requests that it gets within a span of its life. Times are in milliseconds.
#[derive(Clone)]
pub struct Server {
    began: Instant,
    trouble: Range<u64>,
    share: f64,
    answers_in: u64,
    fails_in: u64,
    rng: Arc<Mutex<Rng>>,
    requests: Arc<AtomicUsize>,
}

impl Server {
    pub fn failing(share: f64) -> Self {
        let (rng, requests) = (Arc::new(Mutex::new(Rng::with_seed(7))), Arc::default());
        Self { began: Instant::now(), trouble: 0..u64::MAX, share, answers_in: 4, fails_in: 4, rng, requests }
    }

    pub fn down(trouble: Range<u64>) -> Self {
        Self { trouble, ..Self::failing(1.0) }
    }

    /// With the times that an answer and a failure take.
    pub fn taking(self, (answers_in, fails_in): (u64, u64)) -> Self {
        Self { answers_in, fails_in, ..self }
    }

    pub fn call(&self, subject: &Subject) -> Call {
        let server = self.clone();
        subject.run(move || {
            server.requests.fetch_add(1, SeqCst);
            let in_trouble = server.trouble.contains(&(server.began.elapsed().as_millis() as u64));
            let fails = in_trouble && server.rng.lock().unwrap().f64() < server.share;
            let (millis, outcome) = if fails { (server.fails_in, Err(TRANSIENT)) } else { (server.answers_in, Ok(())) };
            async move {
                sleep(ms(millis)).await;
                outcome
            }
        })
    }

    pub fn requests_per_call(&self, load: Load) -> f64 {
        self.requests.load(SeqCst) as f64 / load.calls as f64
    }
}

/// Calls that arrive evenly.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub calls: u64,
    per_second: u64,
}

impl Load {
    pub const fn steady(calls: u64, per_second: u64) -> Self {
        Self { calls, per_second }
    }

    pub const fn batch(calls: u64) -> Self {
        Self::steady(calls, u64::MAX)
    }

    /// Runs each call in a task of its own. `call` is given its number.
    pub async fn offer(self, call: impl Fn(u64) -> Call) -> Vec<Outcome> {
        let (began, mut tasks) = (Instant::now(), Vec::new());
        for number in 0..self.calls {
            let due = began + ms(number * 1_000 / self.per_second);
            if due > Instant::now() {
                sleep_until(due).await;
            }
            tasks.push(tokio::spawn(call(number)));
        }
        join_all(tasks).await.into_iter().map(Result::unwrap).collect()
    }

    /// The errors of the calls that did not succeed.
    pub async fn losses(self, call: impl Fn(u64) -> Call) -> Vec<Fault> {
        self.offer(call).await.into_iter().filter_map(Result::err).collect()
    }
}
