//! The server: workers behind a first-in, first-out queue. Like most, it finishes work whose caller has given up.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

/// How the time that a call needs is distributed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Always the same.
    Constant,
    /// Log-normal, with this sigma.
    LogNormal(f64),
    /// Exponential.
    Exponential,
    /// A cache: four calls in five are hits, and a miss takes 20 times as long.
    Bimodal,
}

impl Shape {
    /// A draw whose mean is 1.
    pub fn draw(self, rng: &mut Rng) -> f64 {
        let exponential = -(1.0 - rng.f64()).ln();
        match self {
            Self::Constant => 1.0,
            Self::LogNormal(sigma) => {
                let normal = (2.0 * exponential).sqrt() * (TAU * rng.f64()).cos();
                (sigma * normal - sigma * sigma / 2.0).exp()
            }
            Self::Exponential => exponential,
            Self::Bimodal => (if rng.f64() < 0.8 { 1.0 } else { 20.0 }) / 4.8,
        }
    }
}

/// A stretch of time in which the traffic and the server stay the same.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    /// The second at which it ends.
    pub until: usize,
    /// The calls that arrive per second, on average.
    pub rate: f64,
    /// The calls that the server works on at once.
    pub workers: usize,
    /// The calls that may wait for a worker. Any more are refused at once.
    pub queue: usize,
    /// The mean time that a call needs, in seconds.
    pub latency: f64,
    /// The distribution of that time.
    pub shape: Shape,
    /// The share of calls that take 50 times as long.
    pub stragglers: f64,
    /// The share of calls that fail at once, whatever the load.
    pub errors: f64,
    /// Whether those calls get no answer instead.
    pub hangs: bool,
}

impl Stage {
    /// The most calls that the server can answer per second.
    pub fn capacity(&self) -> f64 {
        self.workers as f64 / self.latency
    }

    /// The stage that `time` falls in, or the last.
    pub fn at(stages: &[Self], time: Duration) -> Self {
        *stages.iter().find(|stage| time.as_secs() < stage.until as u64).unwrap_or(&stages[stages.len() - 1])
    }
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    /// It is answered at this time.
    At(Duration),
    /// It fails at once.
    Error,
    /// It is never answered.
    Silence,
}

/// Since the queue keeps its order, a request's fate is known when it arrives.
pub struct Server {
    stages: Vec<Stage>,
    rng: Rng,
    /// When each worker is next free.
    workers: BinaryHeap<Reverse<Duration>>,
    /// When each waiting request gets its worker.
    waiting: VecDeque<Duration>,
}

impl Server {
    /// An idle server.
    pub fn new(stages: &[Stage], rng: Rng) -> Self {
        Self { stages: stages.to_vec(), rng, workers: BinaryHeap::new(), waiting: VecDeque::new() }
    }

    /// Takes a request that arrives `now`.
    pub fn request(&mut self, now: Duration) -> Reply {
        let stage = Stage::at(&self.stages, now);
        if self.rng.f64() < stage.errors {
            return if stage.hangs { Reply::Silence } else { Reply::Error };
        }
        while self.waiting.pop_front_if(|start| *start <= now).is_some() {}
        let turn = self.next_turn(now);
        let working = Stage::at(&self.stages, turn);
        while self.workers.len() > working.workers {
            self.workers.pop();
        }
        self.workers.extend((self.workers.len()..working.workers).map(|_| Reverse(turn)));

        let start = self.next_turn(now);
        if start > now && self.waiting.len() >= stage.queue {
            return Reply::Error;
        }
        let slowdown = if self.rng.f64() < working.stragglers { 50.0 } else { 1.0 };
        let end = start + Duration::from_secs_f64(working.latency * working.shape.draw(&mut self.rng) * slowdown);
        self.waiting.push_back(start);
        self.workers.pop();
        self.workers.push(Reverse(end));
        Reply::At(end)
    }

    fn next_turn(&self, now: Duration) -> Duration {
        self.workers.peek().map_or(now, |free| now.max(free.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Setup;

    #[test]
    fn requests_wait_for_a_worker_until_the_queue_is_full() {
        let stage =
            Stage { workers: 2, queue: 2, latency: 1.0, shape: Shape::Constant, ..Setup::default().stage(9, 1.0) };
        let mut server = Server::new(&[stage], Rng::with_seed(1));
        let at = |seconds| Reply::At(Duration::from_secs(seconds));
        assert_eq!([(); 5].map(|()| server.request(Duration::ZERO)), [at(1), at(1), at(2), at(2), Reply::Error]);
        assert_eq!(server.request(Duration::from_secs(1)), at(3));
    }

    #[test]
    fn every_shape_has_a_mean_of_one() {
        for shape in [Shape::Constant, Shape::LogNormal(1.0), Shape::Exponential, Shape::Bimodal] {
            let mut rng = Rng::with_seed(1);
            let mean = (0..100_000).map(|_| shape.draw(&mut rng)).sum::<f64>() / 1e5;
            assert!((mean - 1.0).abs() < 0.02, "{shape:?}: {mean}");
        }
    }
}
