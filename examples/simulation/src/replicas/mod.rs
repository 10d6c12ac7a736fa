//! Three replicas of a service, some of which are in trouble for a minute.

mod balancer;
mod report;

use std::ops::Range;
use std::rc::Rc;

pub use balancer::Balancer;
pub(crate) use balancer::Caller;
pub use report::report;

use crate::client::Client;
use crate::record::{Record, Second};
use crate::scenario::{Figure, Setup, Target};
use crate::server::Server;
use crate::world::{Shape, Stage, Trouble, World};

const REPLICAS: usize = 3;
/// In seconds, as are the spans below.
const TIMEOUT: f64 = 1.0;
const TROUBLE: Range<usize> = 20..80;
const SETTLED: Range<usize> = TROUBLE.start + 2..TROUBLE.end;
const RECOVERED: Range<usize> = TROUBLE.end + 15..TROUBLE.end + 25;

/// A client of several servers. The run's record has the requests of those in trouble alone.
#[derive(Clone, Debug)]
pub struct Cluster {
    balancer: Balancer,
    /// How many replicas, from the first, are as the run's world says.
    troubled: usize,
    /// What the rest are like.
    healthy: World,
}

impl Cluster {
    pub(crate) fn start(&self, server: &Server) -> Caller {
        let mut seeds = fastrand::Rng::with_seed(server.world.seed).fork();
        let servers = (0..REPLICAS).map(|place| match place < self.troubled {
            true => server.twin(seeds.u64(..)),
            false => Server::new(World { seed: seeds.u64(..), ..self.healthy.clone() }, Rc::default()),
        });
        self.balancer.start(servers.map(Rc::new).collect(), seeds.u64(..))
    }
}

/// What happens to some of the replicas.
#[derive(Clone, Copy)]
pub struct Case {
    /// Its name in the table.
    pub name: &'static str,
    troubled: usize,
    trouble: Option<Trouble>,
    slowdown: f64,
}

const fn case(name: &'static str, troubled: usize, trouble: Trouble) -> Case {
    Case { name, troubled, trouble: Some(trouble), slowdown: 1.0 }
}

const HEALTHY: Case = Case { name: "none", troubled: 1, trouble: None, slowdown: 1.0 };

/// Those of the table.
pub const CASES: [Case; 7] = [
    case("One is dead", 1, Trouble::Down),
    case("One hangs", 1, Trouble::Hung),
    Case { name: "One is 20× slower", slowdown: 20.0, ..HEALTHY },
    case("One fails half, at once", 1, Trouble::Refusals(0.5)),
    case("One fails half, after the work", 1, Trouble::Errors(0.5)),
    case("Two are dead", 2, Trouble::Down),
    case("Two hang", 2, Trouble::Hung),
];

/// How a balancer did in a case.
pub struct Outcome {
    /// The calls of the whole run that were not served.
    pub lost: f64,
    /// The table's rows.
    pub figures: Vec<Figure>,
}

/// Twenty services drawn from the seed: 2 to 50 ms, and 20 to 1,000 calls a second, which is at most half of what one
/// replica can take. `load` scales the calls.
pub fn setups(base: Setup) -> Vec<Setup> {
    let mut rng = fastrand::Rng::with_seed(base.seed);
    let shapes = [Shape::Constant, Shape::LogNormal(0.5), Shape::LogNormal(1.0), Shape::Exponential, Shape::Bimodal];
    let draw = |shape| {
        let (latency, rate) = (0.002 * 25_f64.powf(rng.f64()), 20.0 * 50_f64.powf(rng.f64()));
        let workers = (rate * latency * (2.0 + 8.0 * rng.f64())).ceil().max(4.0);
        let load = base.load * rate * latency / workers;
        Setup { seed: rng.u64(..), load, workers: workers as usize, latency, shape }
    };
    shapes.into_iter().cycle().take(20).map(draw).collect()
}

/// The p99 in milliseconds with no trouble, which a case's is measured against.
pub fn healthy_p99(setup: Setup, balancer: Balancer) -> f64 {
    HEALTHY.record(setup, balancer).quantile(SETTLED, 0.99)
}

impl Case {
    /// Here `setup.load` is the traffic as a share of one replica's capacity.
    pub fn run(self, setup: Setup, balancer: Balancer, healthy_p99: f64) -> Outcome {
        let record = self.record(setup, balancer);
        let (served, sent) = (|span| record.percent(span, Second::served), |span| record.percent(span, |s| s.attempts));
        let fair = if balancer == Balancer::OursInOrder { 100.0 } else { 100.0 / REPLICAS as f64 };
        let figures = [
            ("calls served, %", served(TROUBLE), Target::AtLeast(99.9)),
            ("its requests, % of calls", sent(TROUBLE), Target::Under(2.0)),
            ("p99 from 2 s on, × healthy", record.quantile(SETTLED, 0.99) / healthy_p99, Target::AtMost(2.0)),
            ("15 s after, % of a fair share", 100.0 * sent(RECOVERED) / fair, Target::AtLeast(75.0)),
        ];
        let judged = figures.into_iter().take(if self.troubled == 1 { 4 } else { 1 });
        Outcome {
            lost: record.sum(record.whole(), |second| second.offered - second.served()),
            figures: judged.map(|(name, value, target)| Figure { name, value, target }).collect(),
        }
    }

    fn record(self, setup: Setup, balancer: Balancer) -> Record {
        let (calm, latency) = (|until| setup.stage(until, 1.0), self.slowdown * setup.latency);
        let world = |stages: &[Stage]| World { timeout: Some(TIMEOUT), ..setup.world(stages) };
        let cluster = Cluster { balancer, troubled: self.troubled, healthy: world(&[calm(RECOVERED.end)]) };
        let trouble = Stage { trouble: self.trouble, latency, ..calm(TROUBLE.end) };
        world(&[calm(TROUBLE.start), trouble, calm(RECOVERED.end)]).run(&Client::Replicated(cluster))
    }
}
