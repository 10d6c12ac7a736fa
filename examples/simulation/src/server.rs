//! The server: a first-in, first-out queue before its capacity. Like most, it finishes work whose caller has given up.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use resilience::{Classify, Rejection};
use tokio::time::{Instant, sleep, timeout};

use crate::record::Record;
use crate::seconds;
use crate::world::{Capacity, Stage, Trouble, World};

/// How a call can end without a result.
#[derive(Debug, thiserror::Error, Classify)]
pub enum Error {
    #[error("failed")]
    Failed,
    #[error("not found")]
    #[classify(permanent)]
    Missing,
    #[error("refused by a model")]
    Refused,
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// Drops `work` and fails if it outlasts `limit`.
pub async fn within(limit: Option<f64>, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    match limit {
        Some(limit) => timeout(seconds(limit), work).await.unwrap_or(Err(Error::Failed)),
        None => work.await,
    }
}

pub struct Server {
    pub world: World,
    record: Rc<RefCell<Record>>,
    began: Instant,
    queue: RefCell<Queue>,
    rng: RefCell<Rng>,
}

impl Server {
    /// An idle server, which notes its requests in `record`.
    pub fn new(world: World, record: Rc<RefCell<Record>>) -> Self {
        let rng = RefCell::new(Rng::with_seed(!world.seed));
        Self { world, record, began: Instant::now(), queue: RefCell::default(), rng }
    }

    /// Another like it, with its own queue and luck, whose requests go in the same record.
    pub fn twin(&self, seed: u64) -> Self {
        Self::new(World { seed, ..self.world.clone() }, self.record.clone())
    }

    pub fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// A draw from 0 to 1.
    pub fn chance(&self) -> f64 {
        self.rng.borrow_mut().f64()
    }

    pub async fn request(&self, missing: bool) -> Result<(), Error> {
        let now = self.began.elapsed();
        let stage = self.world.at(now.as_secs_f64());
        self.record.borrow_mut().sent(now);
        let mut latency = stage.latency * stage.shape.draw(&mut self.rng.borrow_mut());
        match stage.trouble {
            Some(Trouble::Hung) => return std::future::pending().await,
            Some(Trouble::Down) => return refuse().await,
            Some(Trouble::Refusals(share)) if self.chance() < share => return refuse().await,
            Some(Trouble::Stragglers(share)) if self.chance() < share => latency *= 50.0,
            Some(Trouble::Slow(delay)) => latency += delay,
            _ => {}
        }
        let Some(wait) = self.queue.borrow_mut().join(now, &stage, latency) else { return refuse().await };
        sleep(wait + seconds(latency)).await;
        self.record.borrow_mut().answered();
        match stage.trouble {
            Some(Trouble::Errors(share)) if self.chance() < share => Err(Error::Failed),
            _ if missing => Err(Error::Missing),
            _ => Ok(()),
        }
    }
}

async fn refuse() -> Result<(), Error> {
    sleep(Duration::from_millis(1)).await;
    Err(Error::Failed)
}

/// When each worker is next free. Since the queue keeps its order, a request's wait is known when it arrives.
#[derive(Default)]
struct Queue(BinaryHeap<Reverse<Duration>>);

impl Queue {
    /// How long a request waits for its turn, or `None` if that is too long.
    fn join(&mut self, now: Duration, stage: &Stage, latency: f64) -> Option<Duration> {
        let workers = stage.capacity.workers();
        while self.0.len() > workers {
            self.0.pop();
        }
        let turn = self.0.peek().map_or(now, |free| now.max(free.0));
        self.0.extend((self.0.len()..workers).map(|_| Reverse(turn)));
        if (turn - now).as_secs_f64() > stage.longest_wait {
            return None;
        }
        let busy = match stage.capacity {
            Capacity::Workers(_) => latency,
            Capacity::Paced { rate, .. } => 1.0 / rate,
        };
        self.0.pop();
        self.0.push(Reverse(turn + seconds(busy)));
        Some(turn - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Setup;

    /// The waits in milliseconds of five requests of a second each that arrive together.
    fn waits(capacity: Capacity) -> [Option<u128>; 5] {
        let stage = Stage { capacity, longest_wait: 1.0, ..Setup::default().stage(9, 1.0) };
        let mut queue = Queue::default();
        [(); 5].map(|()| queue.join(Duration::ZERO, &stage, 1.0).map(|wait| wait.as_millis()))
    }

    #[test]
    fn requests_wait_their_turn_until_the_queue_is_too_long() {
        assert_eq!(waits(Capacity::Workers(2)), [Some(0), Some(0), Some(1000), Some(1000), None]);
        assert_eq!(waits(Capacity::Paced { rate: 2.0, growth: 0.0 }), [Some(0), Some(500), Some(1000), None, None]);
        assert_eq!(waits(Capacity::UNLIMITED), [Some(0); 5]);
    }
}
