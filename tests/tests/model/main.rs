//! Drives the engine with random options and events. `MODEL_SEED=7` repeats one of the cases on paused time.

mod lockstep;
mod nesting;
mod plain;
mod real;
mod recorded;
mod sequence;
mod storm;
mod threaded_storm;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Runs a case for each seed, on a runtime of its own.
fn for_seeds(count: u64, case: impl AsyncFn(Rng)) {
    let chosen = std::env::var("MODEL_SEED").ok().map(|seed| seed.parse::<u64>().expect("MODEL_SEED is a number"));
    for seed in chosen.map_or(0..count, |seed| seed..seed + 1) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let passed = catch_unwind(AssertUnwindSafe(|| runtime.block_on(case(Rng::with_seed(seed))))).is_ok();
        assert!(passed, "failed with MODEL_SEED={seed}");
    }
}

/// One of the choices.
fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}
