//! Three times the capacity, with a fifth of the calls `High`, before each kind of limit.

use resilience::{Bulkhead, Policy, PolicyBuilder, RateLimit};

use crate::record::Second;
use crate::scenario::{self, Scenario, Setup, Target, figure};
use crate::seconds;
use crate::world::{Capacity, Stage, World};

/// They are part of the sweep.
pub const CASES: [fn(Setup) -> Scenario; 3] = [fixed, adaptive, rate_limit];

/// A bulkhead with two slots for each of the server's workers. With one, a worker would idle while the timer rounds each
/// answer up to a millisecond.
pub fn fixed(setup: Setup) -> Scenario {
    let policy = Policy::builder("call").bulkhead(Bulkhead::new().concurrency(2 * setup.workers as u32));
    overloaded("Priorities, fixed bulkhead", setup, setup.stage(80, 3.0), policy)
}

/// An adaptive bulkhead, with nothing else set.
pub fn adaptive(setup: Setup) -> Scenario {
    overloaded("Priorities, adaptive bulkhead", setup, setup.stage(80, 3.0), scenario::adaptive())
}

/// Here the capacity is a quota, before a server that could take more.
pub fn rate_limit(setup: Setup) -> Scenario {
    let stage = setup.stage(80, 3.0);
    let limit = RateLimit::new().rate(stage.throughput().round() as u32).max_wait(seconds(0.25));
    let policy = Policy::builder("call").rate_limit(limit);
    overloaded("Priorities, rate limit", setup, Stage { capacity: Capacity::UNLIMITED, ..stage }, policy)
}

fn overloaded(name: &str, setup: Setup, stage: Stage, policy: PolicyBuilder) -> Scenario {
    let world = World { high: 0.2, ..setup.world(&[stage]) };
    let possible = 60.0 * setup.stage(80, 3.0).throughput().min(stage.rate);
    Scenario::new(name, world, policy, move |record| {
        let high = 100.0 * record.sum(20..80, |second| second.high_served) / record.sum(20..80, |second| second.high);
        let goodput = 100.0 * record.sum(20..80, Second::served) / possible;
        vec![
            figure("`High` calls served, %", high, Target::AtLeast(99.0)),
            figure("goodput, % of the possible", goodput, Target::AtLeast(95.0)),
        ]
    })
}
