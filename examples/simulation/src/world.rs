//! What the traffic and the server do in a run. Times are in seconds, counted from its start.

use std::f64::consts::TAU;

use fastrand::Rng;

/// Everything about a run but its client.
#[derive(Clone, Debug, Default)]
pub struct World {
    /// Decides the arrivals, the server's luck and the client's jitter.
    pub seed: u64,
    /// What happens, in order. There is at least one.
    pub stages: Vec<Stage>,
    /// The share of calls whose right answer is "not found".
    pub misses: f64,
    /// The share of calls whose priority is `High`.
    pub high: f64,
    /// Every client's limit on one attempt.
    pub timeout: Option<f64>,
    /// The caller drops its call after this long, as a web server does when its client leaves.
    pub patience: Option<f64>,
    /// How long the run waits for unfinished calls after the last has arrived.
    pub grace: f64,
}

/// A stretch of time with one kind of traffic and server.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    /// When it ends.
    pub until: f64,
    /// The calls that arrive per second, on average.
    pub rate: f64,
    /// What makes requests wait.
    pub capacity: Capacity,
    /// A request that would wait longer for its turn is refused at once.
    pub longest_wait: f64,
    /// The mean time from a request's turn to its answer.
    pub latency: f64,
    /// The distribution of that time.
    pub shape: Shape,
    /// What is wrong with the server.
    pub trouble: Option<Trouble>,
}

/// What makes requests wait.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    /// The server works on this many at once.
    Workers(usize),
    /// The server starts `rate` a second, however long they take, and `growth` more with each second of the stage.
    Paced { rate: f64, growth: f64 },
}

/// What is wrong with the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Refuses every request at once.
    Down,
    /// Never answers a request that it takes in now.
    Hung,
    /// Refuses this share of requests at once.
    Refusals(f64),
    /// Works on every request, and then fails this share.
    Errors(f64),
    /// Answers correctly, this many seconds later.
    Slow(f64),
    /// Takes 50 times as long over this share of requests.
    Stragglers(f64),
}

/// How the time that a request needs is distributed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Always the same.
    Constant,
    /// Log-normal, with this sigma.
    LogNormal(f64),
    /// Exponential.
    Exponential,
    /// Half constant, half exponential.
    Shifted,
    /// A cache: four calls in five are hits, and a miss takes 20 times as long.
    Bimodal,
}

impl World {
    /// The time during which calls arrive.
    pub fn length(&self) -> f64 {
        self.stages.last().map_or(0.0, |stage| stage.until)
    }

    /// The stage that `time` falls in, or the last, with the capacity that it has grown to by then.
    pub fn at(&self, time: f64) -> Stage {
        let index = self.stages.partition_point(|stage| stage.until <= time).min(self.stages.len() - 1);
        let mut stage = self.stages[index];
        if let Capacity::Paced { rate, growth } = &mut stage.capacity {
            *rate += *growth * (time - self.stages[..index].last().map_or(0.0, |before| before.until));
        }
        stage
    }

    /// The chance that anybody could serve a call made at `time`, within the 0.7 s that three retries span.
    pub fn servable(&self, time: f64) -> f64 {
        let stage = self.at(time);
        if stage.trouble == Some(Trouble::Hung) {
            return 0.0;
        }
        (stage.throughput().max(self.at(time + 0.7).throughput()) / stage.rate).min(1.0)
    }
}

impl Stage {
    /// The most requests that the server can answer per second.
    pub fn throughput(&self) -> f64 {
        match (self.trouble, self.capacity) {
            (Some(Trouble::Down | Trouble::Hung), _) => 0.0,
            (_, Capacity::Workers(workers)) => workers as f64 / self.latency,
            (_, Capacity::Paced { rate, .. }) => rate,
        }
    }
}

impl Capacity {
    /// No request ever waits.
    pub const UNLIMITED: Self = Self::Paced { rate: f64::INFINITY, growth: 0.0 };

    /// How many requests can have their turn at once.
    pub fn workers(self) -> usize {
        match self {
            Self::Workers(workers) => workers,
            Self::Paced { .. } => 1,
        }
    }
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
            Self::Shifted => 0.5 + 0.5 * exponential,
            Self::Bimodal => (if rng.f64() < 0.8 { 1.0 } else { 20.0 }) / 4.8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_has_a_mean_of_one() {
        for shape in [Shape::LogNormal(1.0), Shape::Exponential, Shape::Shifted, Shape::Bimodal] {
            let mut rng = Rng::with_seed(1);
            let mean = (0..100_000).map(|_| shape.draw(&mut rng)).sum::<f64>() / 1e5;
            assert!((mean - 1.0).abs() < 0.02, "{shape:?}: {mean}");
        }
    }
}
