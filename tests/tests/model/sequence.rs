//! One whole call at a time goes to both the engine and the plain model, which must then tell the same story.
//!
//! Every length is even and every caller's patience odd, so that no cancellation ties with anything else. A case
//! with any other tie whose order the manual leaves open is left out.

use std::cell::Cell;

use fastrand::Rng;
use resilience::{Backoff, Bulkhead, Counts, Hedge, Policy, Registry, Retry, StopReason, Streaming};
use tests::ms;
use tokio::time::sleep;

use crate::plain::retries::{Answer, Case, Model, Options};
use crate::plain::streams::Step;
use crate::plain::{circuit, hedges};
use crate::real::{FAULTS, Real};
use crate::{for_seeds, pick};

const NAME: &str = "model";
const MOST_RETRIES: u32 = 5;

fn random_options(rng: &mut Rng, circuit: circuit::Options, hedges: bool) -> Options {
    let (after, max) = (pick(rng, [2, 6, 16]), rng.usize(1..=MOST_RETRIES as usize));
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
        hedge: hedges.then_some(hedges::Options { after, max, slots: pick(rng, [1, 2, 3, 9]) }),
        first_item: pick(rng, [8, 30, 10_000]),
        idle: pick(rng, [8, 30, 10_000]),
    }
}

fn build(options: Options, registry: &Registry) -> Policy {
    let retry = Retry::new().max(options.max).backoff(options.backoff).jitter(0.0).idempotent(options.idempotent);
    let (builder, budget) = (Policy::builder(NAME), options.budget as f64 / 10.0);
    let builder = match options.hedge {
        Some(hedge) => builder.hedge(Hedge::new().after(ms(hedge.after)).max(hedge.max as u32).budget(budget)),
        None => builder.retry(retry.delay(ms(options.delay)).max_delay(ms(options.max_delay)).budget(budget)),
    };
    builder
        .circuit(options.circuit.real(NAME).counts(options.counts))
        .bulkhead(Bulkhead::named(NAME).concurrency(options.hedge.map_or(1, |hedge| hedge.slots as u32)).queue(0))
        .stream(Streaming::new().first_item(ms(options.first_item)).idle(ms(options.idle)))
        .timeout(ms(options.timeout))
        .deadline(ms(options.deadline))
        .build_in(registry)
        .unwrap()
}

fn random_case(rng: &mut Rng, health: f64) -> Case {
    let answer = |rng: &mut Rng, health| if rng.f64() < health { Answer::Success } else { pick(rng, FAULTS) };
    let script = Vec::from_iter((0..=MOST_RETRIES).map(|_| (pick(rng, [0, 0, 2, 4, 10, 22, 50]), answer(rng, health))));
    let stream = (rng.u32(0..3) == 0).then(|| {
        let steps = (0..rng.u32(1..5)).rev().map(|left| {
            let (pause, length) = (pick(rng, [0, 0, 6, 24, 130]), pick(rng, [0, 2, 8, 14, 60]));
            let answer = (left > 0).then(|| answer(rng, 0.8));
            Step { pause, asks_first: length > 0 && rng.bool(), length, answer }
        });
        steps.collect()
    });
    let key = pick(rng, [None, None, Some("a"), Some("b")]);
    Case { key, script, stream, patience: pick(rng, [3, 25, 121, 99_999, 99_999, 99_999, 99_999]) }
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

/// The calls, attempts and fallbacks that a policy has counted.
fn tally(registry: &Registry) -> [u64; 3] {
    registry.snapshot().policy(NAME).map(|counts| [counts.calls, counts.attempts, counts.fallbacks]).unwrap()
}

#[test]
fn retried_calls_and_streams_go_as_in_the_plain_model() {
    run_sequences(false);
}

#[test]
fn hedged_calls_and_streams_go_as_in_the_plain_model() {
    run_sequences(true);
}

fn run_sequences(hedges: bool) {
    let spent_budgets = Cell::new(0);
    for_seeds(100, async |mut rng| {
        // Only a circuit that stays closed lets a budget run out.
        let lenient = rng.u32(0..3) == 0;
        let tune = |circuit: circuit::Options| if lenient { circuit.lenient() } else { circuit };
        let (registry, circuit) = (Registry::new(), tune(circuit::Options::random(&mut rng)));
        let (mut model, health) =
            (Model::new(random_options(&mut rng, circuit, hedges)), pick(&mut rng, [0.0, 0.4, 0.8]));
        let (real, mut told, mut ties) = (Real::new(build(model.options, &registry), &registry), [0; 3], 0);
        for step in 0..600 {
            match rng.u32(0..400) {
                0..80 => {
                    let millis = if rng.u32(0..100) == 0 { 60_000 } else { pick(&mut rng, [2, 10, 50]) };
                    sleep(ms(millis)).await;
                    model.now += millis;
                }
                80..88 => {
                    let circuit = tune(model.options.circuit.changed(&mut rng));
                    model.configure(random_options(&mut rng, circuit, hedges));
                    build(model.options, &registry);
                }
                88 => {
                    registry.reset_all();
                    model.circuits.values_mut().for_each(|circuit| circuit.close(model.now));
                }
                _ => {
                    let (case, mut after) = (random_case(&mut rng, health), model.clone());
                    let expected = after.call(&case);
                    if after.met_a_tie {
                        ties += 1;
                        continue;
                    }
                    let story = real.call(&case, rng.bool()).await;
                    assert_eq!(story, expected, "step {step}: {case:?} {:?}", model.options);
                    told = [told[0] + 1, told[1] + story.attempts.len() as u64, told[2] + u64::from(story.fell_back)];
                    model = after;
                }
            }
            compare(&model, &registry, step);
        }
        assert_eq!(tally(&registry), told);
        assert!(ties < told[0], "{ties} cases were left out");
        let stopped = registry.snapshot().policy(NAME).unwrap().retries_stopped_by(StopReason::Budget);
        spent_budgets.update(|count| count + u32::from(stopped > 0));
    });
    assert!(spent_budgets.get() > 0 || std::env::var("MODEL_SEED").is_ok(), "no seed spent its budget");
}
