//! The drills: what a dependency does to clients that nobody has tuned.

use fastrand::Rng;

use crate::world::{Capacity, Shape, Stage, Trouble, World};

/// Every drill begins with this many seconds of healthy traffic.
pub const CALM: f64 = 60.0;

/// The drills, in the order of the table.
pub const NAMES: [&str; 14] = [
    "blips",
    "restart",
    "outage",
    "flapping",
    "warming",
    "timeouts",
    "abandoned",
    "hung",
    "spike",
    "errors-10",
    "errors-30",
    "misses",
    "misses-outage",
    "slower",
];

/// What a drill is built from.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Decides everything that is random.
    pub seed: u64,
    /// The usual calls per second.
    pub rate: f64,
    /// The mean time that a request needs, in seconds.
    pub latency: f64,
}

impl Default for Setting {
    fn default() -> Self {
        Self { seed: 1, rate: 200.0, latency: 0.02 }
    }
}

/// Enough runs of a drill to even out the luck of light traffic, or `None` where it makes no sense at this rate.
pub fn runs(name: &str, setting: Setting) -> Option<Vec<World>> {
    let count = (400.0 / setting.rate).clamp(4.0, 60.0) as u64;
    let seeds = (0..count).map(|run| setting.seed.wrapping_mul(1_000).wrapping_add(run));
    seeds.map(|seed| draw(name, Setting { seed, ..setting })).collect()
}

/// One run, in which the seed decides how long the trouble lasts.
pub fn draw(name: &str, Setting { seed, rate, latency }: Setting) -> Option<World> {
    use Trouble::*;
    let mut rng = Rng::with_seed(seed);
    let mut between = |low: f64, high: f64| low + (high - low) * rng.f64();
    let long = between(45.0, 90.0);

    let (capacity, shape) = (Capacity::UNLIMITED, Shape::Shifted);
    let mut calm = Stage { until: CALM, rate, capacity, longest_wait: f64::INFINITY, latency, shape, trouble: None };
    let spell = move |start: f64, length: f64, trouble| {
        vec![Stage { until: start, ..calm }, Stage { until: start + length, trouble: Some(trouble), ..calm }]
    };
    let mut stages = match name {
        "blips" => (0..5).flat_map(|n| spell(CALM + 20.0 * f64::from(n), between(0.2, 1.0), Down)).collect(),
        "restart" => spell(CALM, between(4.0, 10.0), Down),
        "outage" => spell(CALM, long, Down),
        "flapping" => (0..6).flat_map(|n| spell(CALM + 14.0 * f64::from(n), between(4.0, 8.0), Down)).collect(),
        "warming" if rate >= 10.0 => {
            // From a fifth of the traffic to one and a half times it.
            let capacity = Capacity::Paced { rate: 0.2 * rate, growth: 1.3 * rate / 20.0 };
            let warming = Stage { until: CALM + long / 3.0 + 20.0, capacity, longest_wait: 0.25, ..calm };
            [spell(CALM, long / 3.0, Down), vec![warming]].concat()
        }
        "timeouts" | "abandoned" | "hung" => spell(CALM, long, Hung),
        "spike" if rate >= 10.0 => {
            calm.capacity = Capacity::Paced { rate: 1.5 * rate, growth: 0.0 };
            vec![calm, Stage { until: CALM + between(4.0, 8.0), rate: 3.0 * rate, ..calm }]
        }
        "errors-10" => spell(CALM, 120.0, Errors(0.1)),
        "errors-30" => spell(CALM, 120.0, Errors(0.3)),
        "misses" => spell(CALM, 120.0, Errors(0.02)),
        "misses-outage" => spell(CALM, long / 3.0, Down),
        "slower" if rate <= 20.0 => spell(CALM, 120.0, Slow(between(2.0, 4.0))),
        _ => return None,
    };
    stages.push(Stage { until: stages.last()?.until + 70.0, ..calm });

    let world = World { seed, stages, grace: 30.0, ..World::default() };
    Some(match name {
        "timeouts" => World { timeout: Some(2.0), ..world },
        "abandoned" => World { patience: Some(8.0), ..world },
        "spike" => World { timeout: Some(1.0), ..world },
        "misses" | "misses-outage" => World { misses: 0.98, ..world },
        _ => world,
    })
}
