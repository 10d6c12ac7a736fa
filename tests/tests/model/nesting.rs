//! Random trees of nested calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use resilience::{Hedge, Policy, Registry, Retry, Verdict};
use tests::{Call, Fault, HOUR, Outcome, PERMANENT, TRANSIENT, ms};
use tokio::time::sleep;

use crate::plain::nesting::Model;
use crate::{for_seeds, pick};

pub const NOT_SENT: Fault = Fault::Judged(Verdict::transient().not_sent());

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub id: usize,
    /// Zero for a policy with neither retries nor hedges.
    pub max: u32,
    pub idempotent: Option<bool>,
    pub timeout: u64,
}

pub struct Node {
    pub options: Options,
    policy: Policy,
    pub body: Body,
}

pub enum Body {
    Request(Request),
    /// It ends at the first failure, unless it `persists`. Then the first failure is its result.
    InTurn {
        calls: Vec<Arc<Node>>,
        persists: bool,
    },
    Joined(Vec<Arc<Node>>),
    Spawned(Arc<Node>),
}

pub struct Request {
    pub id: usize,
    pub stops_retries: bool,
    /// The milliseconds and the outcome of each run, in a cycle.
    answers: Vec<(u64, Outcome)>,
    runs: AtomicUsize,
}

impl Request {
    pub fn answer(&self, run: usize) -> (u64, Outcome) {
        self.answers[run % self.answers.len()].clone()
    }
}

struct Grower {
    rng: Rng,
    /// Whether anything may run at the same time as anything else.
    overlaps: bool,
    registry: Registry,
    policies: Vec<(Options, Policy)>,
    requests: usize,
}

impl Grower {
    fn tree(rng: Rng, overlaps: bool) -> Arc<Node> {
        let mut grower = Self { rng, overlaps, registry: Registry::seeded(0), policies: Vec::new(), requests: 0 };
        // An attempt tells only three spent policies apart, which the plain model does not know.
        grower.policies = (0..if overlaps { 6 } else { 3 }).map(|id| grower.policy(id)).collect();
        grower.node(4)
    }

    fn policy(&mut self, id: usize) -> (Options, Policy) {
        let rng = &mut self.rng;
        let (max, hedges) = (rng.u32(0..4), self.overlaps && rng.bool());
        let idempotent = pick(rng, [None, None, None, Some(false), Some(false), Some(true)]).filter(|_| max > 0);
        let options = Options { id, max, idempotent, timeout: pick(rng, [25, 95, 1_000_000, 1_000_000]) };
        let builder = Policy::builder(id.to_string()).timeout(ms(options.timeout));
        let retry = Retry::new().max(max).delay(ms(0)).budget(false);
        let hedge = Hedge::new().max(max).after(ms(pick(rng, [5, 10, 20])));
        let builder = match (max, hedges, idempotent) {
            (0, ..) => builder,
            (_, true, None) => builder.hedge(hedge),
            (_, true, Some(idempotent)) => builder.hedge(hedge.idempotent(idempotent)),
            (_, _, None) => builder.retry(retry),
            (_, _, Some(idempotent)) => builder.retry(retry.idempotent(idempotent)),
        };
        (options, builder.build_in(&self.registry).unwrap())
    }

    fn node(&mut self, depth: u32) -> Arc<Node> {
        let (options, policy) = self.rng.choice(&self.policies).unwrap().clone();
        let body = match self.rng.u32(0..if self.overlaps { 8 } else { 5 }) {
            kind if kind == 0 || depth == 0 => Body::Request(self.request()),
            1..5 => Body::InTurn { calls: self.children(depth), persists: self.rng.bool() },
            5..7 => Body::Joined(self.children(depth)),
            _ => Body::Spawned(self.node(depth - 1)),
        };
        Arc::new(Node { options, policy, body })
    }

    fn children(&mut self, depth: u32) -> Vec<Arc<Node>> {
        (0..self.rng.u32(1..4)).map(|_| self.node(depth - 1)).collect()
    }

    fn request(&mut self) -> Request {
        let rng = &mut self.rng;
        let answer = |_| {
            let failure = pick(rng, [TRANSIENT, TRANSIENT, TRANSIENT, TRANSIENT, NOT_SENT, NOT_SENT, PERMANENT]);
            (pick(rng, [0, 0, 10, 10, 40]), if rng.u32(0..3) == 0 { Ok(()) } else { Err(failure) })
        };
        let answers = (0..5).map(answer).collect();
        self.requests += 1;
        Request { id: self.requests, stops_retries: self.rng.u32(0..16) == 0, answers, runs: AtomicUsize::new(0) }
    }
}

fn call(node: Arc<Node>) -> Call {
    async move { node.policy.run(|| run(&node.body)).await }.boxed()
}

async fn run(body: &Body) -> Outcome {
    match body {
        Body::Request(request) => {
            if request.stops_retries {
                resilience::stop_retries();
            }
            let (millis, outcome) = request.answer(request.runs.fetch_add(1, SeqCst));
            if millis > 0 {
                sleep(ms(millis)).await;
            }
            outcome
        }
        Body::InTurn { calls, persists } => {
            let mut outcome = Ok(());
            for node in calls {
                if outcome.is_ok() || *persists {
                    outcome = outcome.and(call(node.clone()).await);
                }
            }
            outcome
        }
        Body::Joined(calls) => join_all(calls.iter().cloned().map(call)).await.into_iter().collect(),
        Body::Spawned(node) => resilience::spawn(call(node.clone())).await.unwrap(),
    }
}

/// Each request, with its call's options and whether a call around that vouches.
fn requests(node: &Node, is_vouched_for: bool) -> Vec<(&Request, Options, bool)> {
    let children = match &node.body {
        Body::Request(request) => return vec![(request, node.options, is_vouched_for)],
        Body::InTurn { calls, .. } | Body::Joined(calls) => calls,
        Body::Spawned(node) => std::slice::from_ref(node),
    };
    children.iter().flat_map(|child| requests(child, is_vouched_for || node.options.idempotent == Some(true))).collect()
}

#[test]
fn an_unsafe_step_runs_at_most_once_unless_it_is_vouched_for() {
    let steps = AtomicUsize::new(0);
    for_seeds(2_000, async |rng| {
        let tree = Grower::tree(rng, true);
        let _ = call(tree.clone()).await;
        // Tasks may outlive the call.
        sleep(HOUR).await;
        for (request, options, is_vouched_for) in requests(&tree, false) {
            let runs = request.runs.load(SeqCst);
            let sent = (0..runs).filter(|run| request.answer(*run).1 != Err(NOT_SENT)).count();
            assert!(!request.stops_retries || runs <= 1, "request {} ran {runs} times", request.id);
            if options.idempotent == Some(false) && !is_vouched_for {
                assert!(sent <= 1, "request {} was sent {sent} times", request.id);
                steps.fetch_add(sent, SeqCst);
            }
        }
    });
    assert!(steps.into_inner() > 500 || std::env::var("MODEL_SEED").is_ok(), "the trees take too few steps");
}

#[test]
fn where_nothing_overlaps_each_request_runs_as_often_as_in_the_plain_model() {
    for_seeds(2_000, async |rng| {
        let (tree, mut model) = (Grower::tree(rng, false), Model::default());
        let (outcome, took) = tests::timed(call(tree.clone())).await;
        let expected = model.call(&tree).expect("nothing encloses the root");
        for (request, ..) in requests(&tree, false) {
            assert_eq!(request.runs.load(SeqCst), model.runs(request), "request {}", request.id);
        }
        let outcome = outcome.map_err(|fault| if matches!(fault, Fault::Rejected(_)) { TRANSIENT } else { fault });
        assert_eq!((outcome, took), (expected, ms(model.now)));
    });
}
