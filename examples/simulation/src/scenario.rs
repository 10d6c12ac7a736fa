//! What the drills leave out: overload, hedging and rare errors, each with its own figures and targets.

use std::fmt;
use std::ops::Range;

use resilience::{Bulkhead, Circuit, Hedge, Policy, PolicyBuilder, Retry};

use crate::client::{Client, untuned};
use crate::record::{Record, Second};
use crate::seconds;
use crate::world::{Capacity, Shape, Stage, Trouble, World};

/// What every scenario is built from.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Decides everything that is random.
    pub seed: u64,
    /// Multiplies the rate of calls, and leaves the server as it is.
    pub load: f64,
    /// The server's workers. The rate of calls follows its capacity.
    pub workers: usize,
    /// The mean time that a call needs, in seconds. The timeout is 50 times as long.
    pub latency: f64,
    /// The distribution of that time.
    pub shape: Shape,
}

impl Default for Setup {
    /// A server that can answer 1,500 calls a second.
    fn default() -> Self {
        Self { seed: 1, load: 1.0, workers: 30, latency: 0.02, shape: Shape::LogNormal(0.25) }
    }
}

/// The share of the server's capacity that normal traffic takes: 1,000 calls a second by default.
const NORMAL: f64 = 2.0 / 3.0;

impl Setup {
    /// A healthy server, offered this multiple of its capacity.
    pub fn stage(&self, until: usize, utilisation: f64) -> Stage {
        let Self { load, workers, latency, shape, .. } = *self;
        let rate = load * utilisation * workers as f64 / latency;
        let (until, capacity) = (until as f64, Capacity::Workers(workers));
        Stage { until, rate, capacity, longest_wait: 200.0 * latency, latency, shape, trouble: None }
    }

    /// A world of these stages, in which every call has time to end.
    pub fn world(&self, stages: &[Stage]) -> World {
        let timeout = Some(50.0 * self.latency);
        World { seed: self.seed, stages: stages.to_vec(), timeout, grace: 3600.0, ..World::default() }
    }
}

/// What a figure must be for `resilience`.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Less than this.
    Under(f64),
    /// This or less.
    AtMost(f64),
    /// This or more.
    AtLeast(f64),
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    /// What is measured, with its unit.
    pub name: &'static str,
    /// NaN if there was nothing to measure, which misses any target.
    pub value: f64,
    /// What it must be.
    pub target: Target,
}

impl Figure {
    /// Whether the target is met.
    pub fn is_met(&self) -> bool {
        match self.target {
            Target::Under(bound) => self.value < bound,
            Target::AtMost(bound) => self.value <= bound,
            Target::AtLeast(bound) => self.value >= bound,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Under(bound) => write!(f, "< {bound}"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
        }
    }
}

type Measure = Box<dyn Fn(&Record) -> Vec<Figure> + Sync>;

/// A world, our policy for it, and how a run is judged.
pub struct Scenario {
    /// Its name in the table.
    pub name: String,
    /// What happens.
    pub world: World,
    /// Our client.
    pub ours: Client,
    measure: Measure,
}

impl Scenario {
    pub(crate) fn new(
        name: &str,
        world: World,
        policy: PolicyBuilder,
        measure: impl Fn(&Record) -> Vec<Figure> + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), world, ours: Client::Ours(policy.into(), 1), measure: Box::new(measure) }
    }

    /// The figures of a run.
    pub fn measure(&self, record: &Record) -> Vec<Figure> {
        (self.measure)(record)
    }

    /// The figures of our client.
    pub fn figures(&self) -> Vec<Figure> {
        self.measure(&self.world.run(&self.ours))
    }
}

pub(crate) fn figure(name: &'static str, value: f64, target: Target) -> Figure {
    Figure { name, value, target }
}

/// An adaptive bulkhead, with nothing else set.
pub fn adaptive() -> PolicyBuilder {
    Policy::builder("call").bulkhead(Bulkhead::new().adaptive(true))
}

/// Traffic triples for five seconds, with no bulkhead to keep the retries from holding the server down for good.
pub fn spike(setup: Setup) -> Scenario {
    let world = setup.world(&[setup.stage(10, NORMAL), setup.stage(15, 3.0 * NORMAL), setup.stage(90, NORMAL)]);
    let policy = Policy::builder("call").circuit(Circuit::new()).retry(Retry::new());
    Scenario::new("Spike, no bulkhead", world, policy, |record| {
        vec![figure("calls served in the last 30 s, %", record.percent(60..90, Second::served), Target::AtLeast(95.0))]
    })
}

/// Three times the capacity for two minutes, and half of the workers go after the first.
pub fn overload(setup: Setup) -> Scenario {
    let halved = Stage { capacity: Capacity::Workers(setup.workers.div_ceil(2)), ..setup.stage(130, 3.0) };
    overloaded("3× overload, capacity halves", setup, &[setup.stage(10, 0.5), setup.stage(70, 3.0), halved], 10..130)
}

/// The adaptive bulkhead's targets, over the seconds `judged`, in which the server's latency must not change.
pub fn overloaded(name: &str, setup: Setup, stages: &[Stage], judged: Range<usize>) -> Scenario {
    let world = setup.world(stages);
    let stage = |second: usize| world.at(second as f64);
    let possible: f64 = judged.clone().map(stage).map(|stage| stage.throughput().min(stage.rate)).sum();
    let idle = Stage { until: 10.0, rate: 1000.0, capacity: Capacity::UNLIMITED, ..stage(judged.start) };
    let unloaded = setup.world(&[idle]).run(&Client::NoPolicy).quantile(0..10, 0.99);
    Scenario::new(name, world, adaptive(), move |record| {
        let goodput = 100.0 * record.sum(judged.clone(), Second::served) / possible;
        let p99 = record.quantile(judged.clone(), 0.99) / unloaded;
        vec![
            figure("goodput, % of the possible", goodput, Target::AtLeast(90.0)),
            figure("p99 of served calls, × unloaded", p99, Target::AtMost(3.0)),
        ]
    })
}

/// The adaptive bulkhead before a server that can take all the calls, over the seconds `judged`.
pub fn unhindered(name: &str, setup: Setup, stages: &[Stage], judged: Range<usize>) -> Scenario {
    Scenario::new(name, setup.world(stages), adaptive(), move |record| {
        vec![figure("calls refused, %", record.percent(judged.clone(), |second| second.shed), Target::Under(1.0))]
    })
}

/// One call in 50 takes 50 times as long, and the policy is `hedge` with nothing set.
pub fn stragglers(setup: Setup) -> Scenario {
    straggling("2% of calls 50× slower", setup, Hedge::new())
}

/// The same with a delay that is fixed with hindsight: the p95 of the other calls, plus a quarter.
pub fn stragglers_with_fixed_delay(setup: Setup) -> Scenario {
    let p95 = setup.world(&[setup.stage(60, 0.25)]).run(&Client::NoPolicy).quantile(0..60, 0.95);
    straggling("2% of calls 50× slower, fixed `after`", setup, Hedge::new().after(seconds(1.25 * p95 / 1e3)))
}

fn straggling(name: &str, setup: Setup, hedge: Hedge) -> Scenario {
    let mut world = setup.world(&[Stage { trouble: Some(Trouble::Stragglers(0.02)), ..setup.stage(60, 0.25) }]);
    // Long enough to let the stragglers finish.
    world.timeout = world.timeout.map(|limit| limit * 50.0);
    let unhedged = world.run(&Client::NoPolicy).quantile(0..60, 0.99);
    Scenario::new(name, world, Policy::builder("call").hedge(hedge), move |record| {
        let extra = record.percent(0..60, |second| second.attempts) - 100.0;
        vec![
            figure("p99, times better than no policy", unhedged / record.quantile(0..60, 0.99), Target::AtLeast(5.0)),
            figure("extra requests, %", extra, Target::Under(10.0)),
        ]
    })
}

/// [`stragglers`] on a server where no hedge may gain much. It must do no harm, and gain where a fixed delay does.
pub fn stragglers_anywhere(setup: Setup) -> Scenario {
    let fixed_gains = stragglers_with_fixed_delay(setup).figures()[0].is_met();
    let Scenario { name, world, ours, measure } = stragglers(setup);
    let measure = move |record: &Record| {
        let [gain, extra] = measure(record)[..] else { unreachable!("`straggling` has two figures") };
        let mut figures = vec![figure("p99, × that of no policy", 1.0 / gain.value, Target::AtMost(1.1)), extra];
        if fixed_gains {
            figures.push(figure("p99, times better, where a fixed `after` gains 5", gain.value, Target::AtLeast(4.0)));
        }
        figures
    };
    Scenario { name, world, ours, measure: Box::new(measure) }
}

/// One request in 100 fails, for an hour.
pub fn healthy(setup: Setup, rate: f64) -> Scenario {
    let rate = rate * setup.load;
    let world = setup.world(&[Stage { rate, trouble: Some(Trouble::Refusals(0.01)), ..setup.stage(3600, NORMAL) }]);
    Scenario::new(&format!("1% errors for an hour, {rate} calls/s"), world, untuned(), |record| {
        vec![
            figure("times the circuit opened", record.openings as f64, Target::AtMost(0.0)),
            figure("calls served, %", record.percent(0..3600, Second::served), Target::AtLeast(99.9)),
        ]
    })
}
