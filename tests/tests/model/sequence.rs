//! One whole call at a time goes to both the engine and the plain model, which must then tell the same story.
//!
//! Every length is even and every caller's patience odd, so that no cancellation ties with anything else.

use std::cell::{Cell, RefCell};
use std::future::ready;

use fastrand::Rng;
use resilience::{Backoff, Bulkhead, Counts, Policy, Registry, Retry, Verdict};
use tests::{CONFLICT, FATAL, Fault, Outcome, PERMANENT, TRANSIENT, hinted, ms};
use tokio::time::{Instant, sleep, timeout};

use crate::plain::circuit;
use crate::plain::retries::{Answer, Key, Model, Options, Story};
use crate::{for_seeds, pick};

const NAME: &str = "model";
const MOST_RETRIES: u32 = 5;
const FAULTS: [Answer; 8] = {
    use Answer::*;
    [Transient, Transient, Hinted(14), Hinted(60), NotSent, Conflict, Fatal, Permanent]
};

fn random_options(rng: &mut Rng, circuit: circuit::Options) -> Options {
    Options {
        circuit,
        counts: pick(rng, [Counts::Attempts, Counts::Calls]),
        max: rng.u32(0..=MOST_RETRIES),
        backoff: pick(rng, [Backoff::Exp, Backoff::Linear, Backoff::Constant]),
        delay: pick(rng, [0, 2, 10]),
        max_delay: pick(rng, [14, 100]),
        idempotent: rng.u32(0..5) > 0,
        budget: pick(rng, [1, 2, 5]),
        timeout: pick(rng, [10, 40]),
        deadline: pick(rng, [40, 100, 10_000]),
    }
}

fn build(options: Options, registry: &Registry) -> Policy {
    let retry = Retry::new().max(options.max).backoff(options.backoff).jitter(0.0).idempotent(options.idempotent);
    Policy::builder(NAME)
        .circuit(options.circuit.real(NAME).counts(options.counts))
        .retry(retry.delay(ms(options.delay)).max_delay(ms(options.max_delay)).budget(options.budget as f64 / 10.0))
        .bulkhead(Bulkhead::named(NAME).concurrency(1).queue(0))
        .timeout(ms(options.timeout))
        .deadline(ms(options.deadline))
        .build_in(registry)
        .unwrap()
}

fn outcome_of(answer: Answer) -> Outcome {
    Err(match answer {
        Answer::Success => return Ok(()),
        Answer::Transient => TRANSIENT,
        Answer::Hinted(hint) => hinted(ms(hint)),
        Answer::NotSent => Fault::Judged(Verdict::transient().not_sent()),
        Answer::Conflict => CONFLICT,
        Answer::Fatal => FATAL,
        Answer::Permanent => PERMANENT,
        Answer::Rejected(_) => unreachable!("no body answers so"),
    })
}

fn answer_of(outcome: Outcome) -> Answer {
    match outcome {
        Err(Fault::Rejected(rejection)) => Answer::Rejected(rejection.kind()),
        _ => FAULTS.into_iter().find(|fault| outcome_of(*fault) == outcome).unwrap_or(Answer::Success),
    }
}

struct Real {
    policy: Policy,
    /// On the same circuit and on the same bulkhead, which has one slot. The model knows nothing of it, since a call
    /// through it must change nothing.
    nested: Policy,
    began: Instant,
}

impl Real {
    fn now(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    async fn call(&self, key: Key, script: &[(u64, Answer)], patience: u64, nests: bool) -> Story {
        let (attempts, fell_back) = (RefCell::new(Vec::new()), Cell::new(false));
        let work = || async {
            let (length, answer) = script[resilience::attempt().unwrap() as usize - 1];
            let work = async {
                attempts.borrow_mut().push((self.now(), resilience::remaining().unwrap().as_millis() as u64));
                sleep(ms(length)).await;
                outcome_of(answer)
            };
            if nests {
                key.into_iter().fold(self.nested.run_once(work), |call, key| call.key(key)).await
            } else {
                work.await
            }
        };
        let call = key.into_iter().fold(self.policy.run(work), |call, key| call.key(key)).fallback(|error| {
            assert!(!fell_back.replace(true));
            ready(Err(error))
        });
        let answer = timeout(ms(patience), call).await.ok().map(answer_of);
        Story { attempts: attempts.take(), answer, fell_back: fell_back.get(), ended: self.now() }
    }
}

fn compare(model: &Model, registry: &Registry, step: usize) {
    let handle = registry.circuit(NAME).unwrap();
    for (key, circuit) in &model.circuits {
        let state = key.map_or(Some(handle.state()), |key| handle.key_state(key));
        assert_eq!(state, Some(circuit.state), "step {step}: {key:?}");
    }
    // A snapshot gathers what the fast paths have put aside, so one after every step would hide their faults.
    if step.is_multiple_of(7) {
        let (snapshot, (calls, failures)) = (registry.snapshot(), model.circuits[&None].counts(model.now));
        let circuit = snapshot.circuit(NAME).unwrap();
        assert_eq!((circuit.calls, circuit.failures), (calls.into(), failures.into()), "step {step}");
        assert_eq!(snapshot.policy(NAME).unwrap().budget, Some(model.balance() as f64 / 10.0), "step {step}");
        assert_eq!(snapshot.bulkhead(NAME).unwrap().in_flight, 0, "step {step}");
    }
}

#[test]
fn whole_calls_go_as_in_the_plain_model() {
    let spent_budgets = Cell::new(0);
    for_seeds(100, async |mut rng| {
        // Only a circuit that stays closed lets a budget run out.
        let lenient = rng.u32(0..3) == 0;
        let tune = |circuit: circuit::Options| if lenient { circuit.lenient() } else { circuit };
        let (registry, circuit) = (Registry::new(), tune(circuit::Options::random(&mut rng)));
        let (mut model, health) = (Model::new(random_options(&mut rng, circuit)), pick(&mut rng, [0.0, 0.4, 0.8]));
        let nested = Policy::builder("nested").circuit(NAME).bulkhead(NAME);
        let (policy, nested) = (build(model.options, &registry), nested.build_in(&registry).unwrap());
        let real = Real { policy, nested, began: Instant::now() };
        for step in 0..600 {
            match rng.u32(0..400) {
                0..80 => {
                    let millis = if rng.u32(0..100) == 0 { 60_000 } else { pick(&mut rng, [2, 10, 50]) };
                    sleep(ms(millis)).await;
                    model.now += millis;
                }
                80..88 => {
                    let circuit = tune(model.options.circuit.changed(&mut rng));
                    model.configure(random_options(&mut rng, circuit));
                    build(model.options, &registry);
                }
                88 => {
                    registry.reset_all();
                    model.circuits.values_mut().for_each(|circuit| circuit.close(model.now));
                }
                _ => {
                    let script = Vec::from_iter((0..=MOST_RETRIES).map(|_| {
                        let answer = if rng.f64() < health { Answer::Success } else { pick(&mut rng, FAULTS) };
                        (pick(&mut rng, [0, 0, 2, 4, 10, 50]), answer)
                    }));
                    let key = pick(&mut rng, [None, None, Some("a"), Some("b")]);
                    let patience = pick(&mut rng, [3, 25, 99_999, 99_999, 99_999, 99_999]);
                    let story = real.call(key, &script, patience, rng.bool()).await;
                    assert_eq!(
                        story,
                        model.call(key, &script, patience),
                        "step {step}: {script:?} {:?}",
                        model.options
                    );
                }
            }
            compare(&model, &registry, step);
        }
        let stopped = registry.snapshot().policy(NAME).unwrap().retries_stopped_by(resilience::StopReason::Budget);
        spent_budgets.update(|count| count + u32::from(stopped > 0));
    });
    assert!(spent_budgets.get() > 0 || std::env::var("MODEL_SEED").is_ok(), "no seed spent its budget");
}
