//! The scenarios' targets, on a few seeds. The traffic is lighter than the command's where that keeps a debug build quick.

use resilience::{Policy, Retry};
use simulation::client::Client;
use simulation::scenario::{self, Scenario, Setup};
use simulation::world::Shape;
use simulation::{priorities, sweep};

/// 250 calls a second of normal traffic.
fn setups() -> impl Iterator<Item = Setup> {
    let shapes = [(11, Shape::LogNormal(0.25)), (12, Shape::LogNormal(0.5)), (13, Shape::Exponential)];
    shapes.into_iter().map(|(seed, shape)| Setup { seed, workers: 15, latency: 0.04, shape, load: 1.0 })
}

#[track_caller]
fn assert_met(scenario: Scenario) {
    for figure in scenario.figures() {
        assert!(figure.is_met(), "{}, seed {}: {figure:?}", scenario.name, scenario.world.seed);
    }
}

#[track_caller]
fn assert_missed(scenario: Scenario, client: Client) {
    let figures = scenario.measure(&scenario.world.run(&client));
    assert!(!figures[0].is_met(), "{}, {client:?}: {figures:?}", scenario.name);
}

fn small() -> Setup {
    Setup { workers: 5, latency: 0.04, ..Setup::default() }
}

#[test]
fn retries_do_not_prolong_a_spike_even_without_a_bulkhead() {
    setups().for_each(|setup| assert_met(scenario::spike(setup)));
    assert_missed(
        scenario::spike(small()),
        Client::Ours(Policy::builder("call").retry(Retry::new().budget(false)).into(), 1),
    );
}

#[test]
fn the_adaptive_bulkhead_keeps_goodput_and_latency_under_overload() {
    setups().for_each(|setup| assert_met(scenario::overload(setup)));
    assert_missed(scenario::overload(small()), Client::NoPolicy);
}

#[test]
fn hedging_cuts_the_tail_for_little_extra_load() {
    setups().for_each(|setup| assert_met(scenario::stragglers(Setup { workers: 30, ..setup })));
}

#[test]
fn high_calls_are_served_under_overload_before_each_kind_of_limit() {
    for (case, setup) in priorities::CASES.into_iter().zip(setups()) {
        assert_met(case(setup));
    }
    assert_missed(priorities::fixed(small()), Client::NoPolicy);
}

#[test]
fn a_learned_hedge_spares_a_small_server_that_a_fixed_one_harms() {
    let setup = Setup { workers: 4, latency: 0.01, load: 1.2, shape: Shape::Bimodal, ..Setup::default() };
    assert_met(scenario::stragglers_anywhere(setup));
    assert!(scenario::stragglers_with_fixed_delay(setup).figures()[0].value < 1.0 / 1.1);
}

#[test]
fn adaptive_bulkheads_that_share_a_server_keep_its_goodput_and_latency() {
    setups().for_each(|setup| assert_met(sweep::shared(setup, 4)));
}

#[test]
fn rare_errors_never_open_the_circuit() {
    setups().for_each(|setup| assert_met(scenario::healthy(setup, 1.0)));
    assert_met(scenario::healthy(Setup::default(), 10.0));
}

#[test]
fn the_adaptive_bulkhead_copes_with_each_harder_case() {
    for case in sweep::ADAPTIVE {
        assert_met(case(Setup { seed: 21, workers: 12, latency: 0.06, ..Setup::default() }));
    }
}
