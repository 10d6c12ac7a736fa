//! Times contenders in short interleaved rounds, so that a noisy moment falls on all of them alike.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use crate::contender::Contender;
use crate::dependency::Reply;

pub const ROUNDS: usize = 31;

/// A sample lasts a fixed time, not a fixed count, so that two threads contend from its start to its end.
const SAMPLE: Duration = Duration::from_millis(10);

/// Calls between looks at the clock, which then costs 0.1 ns a call.
const BATCH: u32 = 256;

pub struct Mode {
    pub name: &'static str,
    reply: Reply,
    threads: usize,
}

pub const MODES: [Mode; 4] = [
    Mode { name: "ready 1T", reply: Reply::Ready, threads: 1 },
    Mode { name: "ready 2T", reply: Reply::Ready, threads: 2 },
    Mode { name: "pending 1T", reply: Reply::Pending, threads: 1 },
    Mode { name: "pending 2T", reply: Reply::Pending, threads: 2 },
];

/// The lower quartile of nanoseconds per call, as each thread sees it, in each mode.
pub type Times = [f64; MODES.len()];

pub fn measure(contenders: &[Contender]) -> Vec<Times> {
    let mut samples = vec![MODES.map(|_| Vec::new()); contenders.len()];
    for _ in 0..ROUNDS {
        for (column, mode) in MODES.iter().enumerate() {
            // New threads take turns on the cores, so a fixed order would leave each contender with the same one.
            let mut turns = Vec::from_iter(contenders.iter().zip(&mut samples));
            fastrand::shuffle(&mut turns);
            for (contender, row) in turns {
                row[column].extend(sample(contender, mode));
            }
        }
    }
    samples.into_iter().map(|row| row.map(lower_quartile)).collect()
}

fn sample(contender: &Contender, mode: &Mode) -> Vec<f64> {
    let runtime = Handle::current();
    let start_line = Barrier::new(mode.threads);
    let run = || {
        let _context = runtime.enter();
        start_line.wait();
        nanos_per_call(contender, mode.reply)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..mode.threads).map(|_| scope.spawn(run)).collect();
        threads.into_iter().map(|thread| thread.join().expect("every call has the right outcome")).collect()
    })
}

fn nanos_per_call(contender: &Contender, reply: Reply) -> f64 {
    let start = Instant::now();
    let mut calls = 0;
    let mut next_batch = || {
        (calls == 0 || start.elapsed() < SAMPLE).then(|| {
            calls += BATCH;
            calls - BATCH..calls
        })
    };
    contender.run_batches(&mut next_batch, reply);
    start.elapsed().as_nanos() as f64 / f64::from(calls)
}

/// On a shared host, a neighbour doubles the time of many samples. A median falls on either side of that by chance.
pub fn lower_quartile(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 4]
}
