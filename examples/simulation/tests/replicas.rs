//! The targets for replicas, on traffic that is light enough for a debug build.

use simulation::replicas::{Balancer, CASES, Outcome, healthy_p99};
use simulation::scenario::Setup;
use simulation::world::Shape;

/// 100 calls a second.
const SETUP: Setup = Setup { seed: 31, load: 0.25, workers: 8, latency: 0.02, shape: Shape::LogNormal(0.5) };

fn run(balancer: Balancer, cases: usize) -> Vec<Outcome> {
    let healthy = healthy_p99(SETUP, balancer);
    CASES[..cases].iter().map(|case| case.run(SETUP, balancer, healthy)).collect()
}

#[track_caller]
fn assert_met(outcomes: &[Outcome]) {
    for (case, outcome) in CASES.iter().zip(outcomes) {
        assert!(outcome.figures.iter().all(|figure| figure.is_met()), "{}: {:?}", case.name, outcome.figures);
    }
}

#[test]
fn calls_go_around_every_kind_of_trouble_and_fewer_are_lost_than_under_tower() {
    let [ours, tower] = [Balancer::Ours, Balancer::Tower].map(|balancer| run(balancer, CASES.len()));
    assert_met(&ours);
    assert!(!tower[0].figures[1].is_met(), "a dead replica draws the traffic of a balancer that sees only latency");
    let [ours, tower] = [ours, tower].map(|outcomes| outcomes.iter().map(|outcome| outcome.lost).sum::<f64>());
    assert!(2.0 * ours < tower, "{ours} against {tower}");
}

#[test]
fn calls_fail_over_from_a_first_replica_that_is_dead_and_come_back() {
    assert_met(&run(Balancer::OursInOrder, 1));
}
