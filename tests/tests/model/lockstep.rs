//! One event at a time goes to both the engine and the plain model, which must then agree on everything.

use std::collections::BTreeMap;

use fastrand::Rng;
use resilience::Priority::{self, High, Low, Normal};
use resilience::RejectionKind::{BulkheadFull, RateLimited};
use resilience::{Bulkhead, Counts, Policy, RateLimit, Registry};
use tests::{CONFLICT, FATAL, Outcome, PERMANENT, TRANSIENT, kind, let_tasks_run, ms};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::plain::circuit::{self, Counted};
use crate::plain::queues::{Model, Options, Stage};
use crate::{for_seeds, pick};

const NAME: &str = "model";

fn random_options(rng: &mut Rng, circuit: circuit::Options) -> Options {
    Options {
        circuit,
        rate: pick(rng, [30, 1000, 5000]),
        burst: rng.u32(2..10),
        concurrency: rng.u32(1..5),
        queue: rng.u32(0..5),
        max_wait: pick(rng, [10, 60, 10_000]),
    }
}

fn build(options: Options, counts: Counts, registry: &Registry) -> Policy {
    Policy::builder(NAME)
        .circuit(options.circuit.real(NAME).counts(counts))
        .rate_limit(RateLimit::new().rate(options.rate).burst(options.burst))
        .bulkhead(Bulkhead::new().concurrency(options.concurrency).queue(options.queue).max_wait(ms(options.max_wait)))
        .build_in(registry)
        .unwrap()
}

/// A call whose body ends when told to.
struct Live {
    started: oneshot::Receiver<()>,
    outcome: oneshot::Sender<Outcome>,
    task: JoinHandle<Outcome>,
}

impl Live {
    fn new(policy: &Policy, cost: u32, priority: Priority) -> Self {
        let ((start, started), (outcome, told)) = (oneshot::channel(), oneshot::channel());
        let body = async {
            start.send(()).unwrap();
            told.await.unwrap()
        };
        Self { started, outcome, task: tokio::spawn(policy.run_once(body).cost(cost).priority(priority)) }
    }
}

/// Checks every call and state, and forgets the calls that were refused.
async fn compare(model: &Model, live: &mut BTreeMap<usize, Live>, registry: &Registry, step: usize) {
    for id in Vec::from_iter(live.keys().copied()) {
        let (stage, call) = (model.calls[id].stage, &live[&id]);
        let expected = (stage == Stage::Running, matches!(stage, Stage::Refused(_)));
        assert_eq!(
            (!call.started.is_empty(), call.task.is_finished()),
            expected,
            "step {step}: call {id} is {stage:?}"
        );
        if let Stage::Refused(why) = stage {
            assert_eq!(kind(live.remove(&id).unwrap().task.await.unwrap()), why, "step {step}: call {id}");
        }
    }
    // A snapshot gathers what the fast paths have put aside, so one after every step would hide their faults.
    if !step.is_multiple_of(7) {
        return assert_eq!(registry.circuit(NAME).unwrap().state(), model.circuit.state, "step {step}");
    }
    let snapshot = registry.snapshot();
    let (circuit, bulkhead) = (snapshot.circuit(NAME).unwrap(), snapshot.bulkhead(NAME).unwrap());
    let (calls, failures) = model.circuit.counts(model.now);
    assert_eq!(
        (circuit.state, circuit.retry_after),
        (model.circuit.state, model.circuit.break_left(model.now).map(ms)),
        "step {step}"
    );
    assert_eq!((circuit.calls, circuit.failures), (calls.into(), failures.into()), "step {step}");
    assert_eq!((bulkhead.in_flight, bulkhead.queued), (model.running(), model.queued().len() as u64), "step {step}");
    assert_eq!(snapshot.rate_limit(NAME).unwrap().tokens, model.tokens as f64 / 1000.0, "step {step}");
    assert_eq!(snapshot.policy(NAME).unwrap().calls as usize, model.calls.len() - live.len(), "step {step}");
    for counts in &snapshot.policy(NAME).unwrap().priorities {
        let stages = model.calls.iter().filter(|call| call.priority == counts.priority).map(|call| call.stage);
        let ended = Vec::from_iter(stages.filter(|stage| matches!(stage, Stage::Over | Stage::Refused(_))));
        let shed = ended.iter().filter(|stage| matches!(stage, Stage::Refused(BulkheadFull | RateLimited))).count();
        assert_eq!((counts.calls, counts.shed), (ended.len() as u64, shed as u64), "step {step}");
    }
}

#[test]
fn the_engine_does_what_the_plain_model_does() {
    for_seeds(150, async |mut rng| {
        let (registry, counts) = (Registry::new(), pick(&mut rng, [Counts::Attempts, Counts::Calls]));
        let circuit = circuit::Options::random(&mut rng);
        let (mut model, mut live) = (Model::new(random_options(&mut rng, circuit)), BTreeMap::<usize, Live>::new());
        let (policy, health) = (build(model.options, counts, &registry), pick(&mut rng, [0.3, 0.6, 0.9]));
        let priorities = pick(&mut rng, [[Normal; 3], [Low, Normal, High], [Low, Low, High]]);
        for step in 0..300 {
            let running = live.keys().copied().filter(|id| model.calls[*id].stage == Stage::Running);
            match (rng.u32(0..100), rng.choice(Vec::from_iter(running)), rng.choice(live.keys().copied())) {
                (0..30, Some(id), _) => {
                    let failure = Some(Counted::Failure { is_repeat: false, since: model.now });
                    let answer = Some(Counted::PermanentError);
                    let (fault, counted) =
                        pick(&mut rng, [(TRANSIENT, failure), (FATAL, failure), (PERMANENT, answer), (CONFLICT, None)]);
                    let (outcome, counted) =
                        if rng.f64() < health { (Ok(()), Some(Counted::Success)) } else { (Err(fault), counted) };
                    let call = live.remove(&id).unwrap();
                    call.outcome.send(outcome.clone()).unwrap();
                    assert_eq!(call.task.await.unwrap(), outcome);
                    model.end(id, counted);
                }
                (30..36, _, Some(id)) => {
                    live.remove(&id).unwrap().task.abort();
                    model.end(id, None);
                }
                (36..55, ..) => {
                    let millis = pick(&mut rng, [1, 9, 10, 10, 50]);
                    tokio::time::sleep(ms(millis)).await;
                    model.advance(millis);
                }
                (55..58, ..) => {
                    let circuit = model.options.circuit.changed(&mut rng);
                    model.configure(random_options(&mut rng, circuit));
                    build(model.options, counts, &registry);
                }
                (58, ..) => {
                    registry.reset_all();
                    model.circuit.close(model.now);
                }
                _ => {
                    let (cost, priority) = (pick(&mut rng, [0, 1, 1, 1, 3]), pick(&mut rng, priorities));
                    live.insert(model.calls.len(), Live::new(&policy, cost, priority));
                    model.begin(cost, priority);
                }
            }
            let_tasks_run().await;
            compare(&model, &mut live, &registry, step).await;
        }
    });
}
