//! Our client alone, on many servers and in harder cases, to find where the targets stop holding.

use crate::client::Client;
use crate::scenario::{self, Scenario, Setup, overloaded, unhindered};
use crate::world::{Capacity, Shape, Stage, Trouble};

/// Builds a scenario for a server.
pub type Case = fn(Setup) -> Scenario;

/// Forty servers drawn from the seed: 4 to 100 workers, 150 to 1,500 calls a second, and 0.6 to 1.2 times the load.
pub fn setups(base: Setup) -> Vec<Setup> {
    let mut rng = fastrand::Rng::with_seed(base.seed);
    let shapes = [Shape::Constant, Shape::LogNormal(0.5), Shape::LogNormal(1.0), Shape::Exponential, Shape::Bimodal];
    let draw = |shape| {
        let (workers, capacity) = ((4.0 * 25_f64.powf(rng.f64())).round(), 150.0 * 10_f64.powf(rng.f64()));
        let load = base.load * (0.6 + 0.6 * rng.f64());
        Setup { seed: rng.u64(..), load, workers: workers as usize, latency: workers / capacity, shape }
    };
    shapes.into_iter().cycle().take(40).map(draw).collect()
}

/// The table's scenarios, and variations on them.
pub const VARIATIONS: &[Case] = &[
    scenario::spike,
    scenario::stragglers_anywhere,
    scenario::stragglers_with_fixed_delay,
    |setup| named("1% errors for an hour, about 1 call/s", scenario::healthy(setup, 1.0)),
    |setup| named("1% errors for an hour, about 10 calls/s", scenario::healthy(setup, 10.0)),
    scenario::overload,
    |setup| shared(setup, 4),
    |setup| shared(setup, 16),
];

/// What else an adaptive bulkhead has to cope with. A change is judged from 20 s after it, unless no call need suffer.
pub const ADAPTIVE: &[Case] = &[
    |setup| overloaded("Starts under overload", setup, &[setup.stage(80, 3.0)], 20..80),
    |setup| {
        change("Overloaded, latency triples", setup, Stage { latency: 3.0 * setup.latency, ..setup.stage(100, 3.0) })
    },
    |setup| {
        let slow = Stage { latency: 3.0 * setup.latency, ..setup.stage(20, 2.0) };
        overloaded("Overloaded, latency falls to a third", setup, &[slow, setup.stage(100, 2.0)], 40..100)
    },
    |setup| {
        let small = Stage { capacity: Capacity::Workers(setup.workers.div_ceil(4)), ..setup.stage(20, 2.0) };
        overloaded("Overloaded, capacity quadruples", setup, &[small, setup.stage(100, 2.0)], 40..100)
    },
    |setup| {
        overloaded(
            "Server refuses its excess at once",
            setup,
            &[Stage { longest_wait: 0.0, ..setup.stage(80, 3.0) }],
            20..80,
        )
    },
    |setup| {
        let mut scenario = overloaded("Overloaded, tight timeout", setup, &[setup.stage(80, 3.0)], 20..80);
        scenario.world.timeout = Some(10.0 * setup.latency);
        scenario
    },
    |setup| {
        change(
            "Overloaded, 20% errors begin",
            setup,
            Stage { trouble: Some(Trouble::Refusals(0.2)), ..setup.stage(100, 3.0) },
        )
    },
    |setup| unhindered("Healthy", setup, &[setup.stage(60, 0.7)], 0..60),
    |setup| {
        let capacity = Capacity::Workers(4 * setup.workers);
        let slow = Stage { capacity, latency: 4.0 * setup.latency, ..setup.stage(60, 0.2) };
        unhindered("Healthy, latency quadruples", setup, &[setup.stage(20, 0.2), slow], 0..60)
    },
    |setup| {
        let flaky = Stage { trouble: Some(Trouble::Refusals(0.3)), ..setup.stage(100, 0.6) };
        unhindered("Healthy, 30% errors begin", setup, &[setup.stage(20, 0.6), flaky], 40..100)
    },
    |setup| unhindered("Overload ends", setup, &[setup.stage(20, 3.0), setup.stage(100, 0.6)], 40..100),
    |setup| {
        let hung = Stage { trouble: Some(Trouble::Hung), ..setup.stage(40, 0.6) };
        unhindered("Hung server recovers", setup, &[setup.stage(10, 0.6), hung, setup.stage(120, 0.6)], 60..120)
    },
];

/// The overload scenario, from processes that each have an adaptive bulkhead.
pub fn shared(setup: Setup, processes: usize) -> Scenario {
    let mut scenario = named(&format!("3× overload from {processes} processes"), scenario::overload(setup));
    scenario.ours = Client::Ours(scenario::adaptive().into(), processes);
    scenario
}

fn change(name: &str, setup: Setup, after: Stage) -> Scenario {
    overloaded(name, setup, &[setup.stage(20, 3.0), after], 40..100)
}

fn named(name: &str, mut scenario: Scenario) -> Scenario {
    scenario.name = name.into();
    scenario
}
