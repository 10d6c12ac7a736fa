//! What the limit does before random dependencies, as it was when the simulation last approved of it.
//!
//! If a change moves these figures, check it with the simulation's `sweep`, and record them with `UPDATE_EXPECT=1`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use fastrand::Rng;

use super::{Adaptive, Measurement};
use crate::mechanism::fixtures::at;
use crate::runtime::clock::Time;

/// The dependency and its traffic, for a while.
#[derive(Clone, Copy)]
struct Phase {
    seconds: f64,
    capacity: f64,
    /// The calls of other processes.
    others: f64,
    /// Beyond this many times its capacity, it fails at once.
    sheds_at: f64,
    failure_ratio: f64,
    spread: f64,
    stragglers: f64,
    calls_per_second: f64,
}

fn pick<const N: usize>(rng: &mut Rng, choices: [f64; N]) -> f64 {
    choices[rng.u32(..N as u32) as usize]
}

impl Phase {
    fn first(rng: &mut Rng) -> Self {
        let (seconds, capacity) = (pick(rng, [0.005, 0.05, 1.0]), pick(rng, [2.0, 6.0, 20.0, 70.0]));
        Self {
            seconds,
            capacity,
            others: 0.0,
            sheds_at: pick(rng, [1.5, 1e9, 1e9]),
            failure_ratio: pick(rng, [0.0, 0.0, 0.0, 0.2]),
            spread: pick(rng, [0.0, 0.5, 1.0]),
            stragglers: pick(rng, [0.0, 0.0, 0.03]),
            calls_per_second: pick(rng, [0.4, 0.4, 0.9, 3.0]) * capacity / seconds,
        }
    }

    fn changed(mut self, rng: &mut Rng) -> Self {
        match rng.u8(..6) {
            0 => self.seconds *= pick(rng, [0.3, 1.6, 5.0]),
            1 => self.capacity *= pick(rng, [0.3, 3.0]),
            2 => self.others = self.capacity * pick(rng, [0.5, 1.5]),
            3 => self.failure_ratio = pick(rng, [0.3, 1.0]),
            _ => self.calls_per_second *= pick(rng, [0.3, 2.0, 6.0]),
        }
        self
    }

    /// How long an attempt takes, and whether it fails.
    fn serve(&self, in_flight: usize, rng: &mut Rng) -> (Duration, bool) {
        let load = (in_flight as f64 + self.others) / self.capacity;
        let fails = load > self.sheds_at || rng.f64() < self.failure_ratio;
        let luck = if rng.f64() < self.stragglers { 12.0 } else { 1.0 + self.spread * (2.0 * rng.f64() - 1.0) };
        (Duration::from_secs_f64(self.seconds * luck * if fails { 0.2 } else { load.max(1.0) }), fails)
    }
}

fn run(seed: u64) -> String {
    const CALLS: u32 = 2_500;
    let rng = &mut Rng::with_seed(seed);
    let (first, mut adaptive) = (Phase::first(rng), Adaptive::new(pick(rng, [30.0, 100.0, 400.0]) as u32));
    let second = first.changed(rng);
    let (mut now, mut running) = (at(0), BinaryHeap::<Reverse<(Time, Time, bool)>>::new());
    let phases = [first, second, second.changed(rng), first].map(|phase| {
        let (mut limits, mut room) = (0, 0);
        for _ in 0..CALLS {
            now = now + Duration::from_secs_f64(2.0 * rng.f64() / phase.calls_per_second);
            while let Some(&Reverse((ended, started, overloaded))) = running.peek().filter(|next| next.0.0 <= now) {
                adaptive.observe(Measurement { started, ended, overloaded }, running.len() as u64);
                running.pop();
            }
            if running.len() < adaptive.limit() as usize {
                let (took, fails) = phase.serve(running.len() + 1, rng);
                running.push(Reverse((now + took, now, fails)));
            } else {
                adaptive.note_blocked(now);
            }
            (limits, room) = (limits + adaptive.limit(), room + adaptive.queue(50));
        }
        let [limit, room] = [limits, room].map(|sum| f64::from(sum) / f64::from(CALLS));
        format!("{limit:8.2} {room:5.2}")
    });
    format!("{seed:4} {}\n", phases.concat())
}

#[test]
fn the_limit_moves_as_recorded() {
    let rows: String = (0..120).map(run).collect();
    let table = format!("seed, and for each phase the mean limit and the mean room in the queue\n{rows}");
    expect_test::expect_file!["recorded.txt"].assert_eq(&table);
}
