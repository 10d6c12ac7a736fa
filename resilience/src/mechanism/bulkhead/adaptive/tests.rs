use std::time::Duration;

use super::*;
use crate::mechanism::fixtures::{assert_near, at};

fn attempt(ended: u64, took_millis: f64, overloaded: bool) -> Measurement {
    Measurement { started: at(ended).before(Duration::from_secs_f64(took_millis / 1e3)), ended: at(ended), overloaded }
}

/// Successes, one each millisecond and two at a time, that take these milliseconds in turn.
fn round_under(limit: u32, count: u64, latencies: &[f64]) -> Round {
    let mut round = Round::default();
    (0..count).zip(latencies.iter().cycle()).for_each(|(end, took)| round.add(attempt(end, *took, false), 2, limit));
    round
}

fn calm(count: u64, latencies: &[f64]) -> Round {
    round_under(10, count, latencies)
}

fn saturated(count: u64, latencies: &[f64]) -> Round {
    round_under(2, count, latencies)
}

/// A hundred attempts of 10 ms.
fn failing(failures: u64) -> Round {
    let mut round = Round::default();
    (0..100).for_each(|end| round.add(attempt(end, 10.0, end < failures), 2, 10));
    round
}

fn baseline(latencies: &[f64]) -> Baseline {
    let mut baseline = Baseline::default();
    baseline.learn(&calm(64, latencies), false);
    baseline
}

fn millis(baseline: &Baseline) -> f64 {
    1e3 * baseline.latency(&Round::default())
}

fn variance(baseline: &Baseline) -> f64 {
    baseline.error(&Round::default()).powi(2)
}

/// Of 64 latencies that go up and down by 4 ms.
const VARIANCE: f64 = 63.0 * 16e-6 / 128.0;

#[test]
fn a_round_times_only_its_successes() {
    let mut round = Round::default();
    for (ended, took, overloaded, in_flight) in
        [(100, 10.0, false, 2), (130, 30.0, false, 4), (150, 1.0, true, 6), (160, 20.0, false, 4)]
    {
        round.add(attempt(ended, took, overloaded), in_flight, 4);
    }
    assert_eq!((round.attempts, round.successes, round.saturated, round.concurrency()), (4.0, 3.0, 3.0, 4.0));
    assert_near(round.span, 0.06);
    assert_near(round.latency(), 0.02);
    assert_near(round.variance(), (400e-6 + 100e-6) / 6.0);
    assert_near(round.throughput(), 200.0);
    assert_near(round.goodput(), 150.0);
}

#[test]
fn a_round_is_calm_while_slots_are_spare_and_calls_do_not_pile_up() {
    let is_calm = |last_in_flight, limit| {
        let mut round = Round::default();
        [5, 5, 5, 9, 5, 5, 5, last_in_flight]
            .into_iter()
            .for_each(|held| round.add(attempt(0, 1.0, false), held, limit));
        round.is_calm()
    };
    assert_eq!([is_calm(6, 10), is_calm(7, 10), is_calm(5, 9)], [true, false, false]);
}

#[test]
fn failures_stand_out_a_tenth_beyond_chance_and_nine_in_ten_are_an_outage() {
    assert_eq!([9, 11].map(|failures| failing(failures).fails_more_than(0.0)), [false, true]);
    assert_eq!([45, 47].map(|failures| failing(failures).fails_more_than(0.2)), [false, true]);
    assert_eq!([89, 90].map(|failures| failing(failures).is_down()), [false, true]);
    assert_eq!(failing(90).throughput(), 0.0);
}

#[test]
fn a_baseline_is_known_after_64_calm_attempts() {
    let (mut baseline, round) = (Baseline::default(), calm(32, &[10.0]));
    baseline.learn(&round, false);
    assert!(!baseline.is_known() && !baseline.expects(&round) && baseline.is_exceeded_by(&round));
    assert_eq!(baseline.usual_rate(), None);
    assert_near(baseline.latency(&calm(32, &[70.0])), 0.07);

    baseline.learn(&round, false);
    assert_near(baseline.latency(&calm(32, &[70.0])), 0.01);
    assert_near(baseline.usual_rate().unwrap(), 1_000.0);
}

#[test]
fn the_target_allows_for_the_spread_of_the_latency_up_to_a_bound() {
    let target = |latencies| baseline(latencies).target(&Round::default());
    assert_near(target(&[10.0]), 0.0135);
    assert_near(target(&[8.0, 12.0]), 0.0135 + 0.4 * VARIANCE.sqrt());
    assert_near(target(&[73.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]), 0.0195);
}

#[test]
fn a_rounds_error_is_by_the_wider_of_its_own_spread_and_the_usual_one() {
    assert_near(baseline(&[10.0]).error(&calm(64, &[8.0, 12.0])), (VARIANCE / 64.0).sqrt());
    assert_near(baseline(&[8.0, 12.0]).least_latency(&calm(16, &[10.0])), 0.01 - 2.0 * (VARIANCE / 16.0).sqrt());
}

#[test]
fn a_round_is_expected_within_a_fifth_and_exceeds_by_its_latency_or_its_failures() {
    let baseline = baseline(&[10.0]);
    assert_eq!([7.9, 8.1, 11.9, 12.1].map(|took| baseline.expects(&calm(32, &[took]))), [false, true, true, false]);
    let rounds = [calm(32, &[13.0]), calm(32, &[14.0]), failing(20)];
    assert_eq!(rounds.map(|round| baseline.is_exceeded_by(&round)), [false, true, true]);
}

#[test]
fn only_rounds_in_which_the_limit_played_no_part_move_the_latency_and_the_failures() {
    let mut baseline = baseline(&[10.0]);
    baseline.learn(&saturated(64, &[20.0]), false);
    baseline.learn(&calm(64, &[20.0]), true);
    baseline.learn(&failing(30), true);
    assert_near(millis(&baseline), 10.0);
    assert_eq!(baseline.failure_ratio, 0.0);

    baseline.learn(&calm(64, &[20.0]), false);
    assert_near(millis(&baseline), 15.0);
    (0..2).for_each(|_| baseline.learn(&failing(30), false));
    assert_near(baseline.failure_ratio, 0.05 + 0.25 / 6.0);
}

#[test]
fn the_past_weighs_as_500_attempts_at_the_most() {
    let mut baseline = Baseline::default();
    baseline.learn(&calm(2_000, &[10.0]), false);
    baseline.learn(&calm(500, &[20.0]), false);
    assert_near(millis(&baseline), 15.0);
}

#[test]
fn the_spread_of_a_long_queue_of_our_own_is_not_learned() {
    let after = |round| {
        let mut baseline = baseline(&[10.0]);
        baseline.learn(&round, true);
        variance(&baseline)
    };
    assert_near(after(saturated(64, &[18.0, 22.0])), VARIANCE / 2.0);
    assert_near(after(calm(64, &[19.0, 23.0])), VARIANCE / 2.0);
    assert_eq!(after(saturated(64, &[19.0, 23.0])), 0.0);
}

#[test]
fn a_trial_lowers_the_baseline_readily_and_raises_it_by_little_unless_it_is_far_slower() {
    let after = |found: &[f64]| {
        let mut baseline = baseline(&[10.0]);
        baseline.adopt(&calm(64, found));
        millis(&baseline)
    };
    assert_near(after(&[6.0, 10.0]), 8.0 + 1e3 * (VARIANCE / 64.0).sqrt());
    assert_near(after(&[12.0]), 10.0);
    assert_near(after(&[27.0]), 1.02 * 27.0 / 1.35);
    assert_near(after(&[28.0]), 28.0);
}

#[test]
fn the_spread_goes_with_the_latency_if_the_dependency_itself_has_changed() {
    let after = |found| {
        let mut baseline = baseline(&[8.0, 12.0]);
        baseline.adopt(&calm(64, &[found]));
        variance(&baseline) / (VARIANCE / 2.0)
    };
    assert_near(after(40.0), 16.0);
    assert_near(after(5.0), (0.5 + 100.0 * (VARIANCE / 64.0).sqrt()).powi(2));
    assert_near(after(20.0), 1.0);
}

#[test]
fn a_surge_is_a_run_of_slow_answers_during_which_more_calls_come_and_pile_up() {
    let throughput = |run, millis, growth: u64| {
        let surge = (0..run).fold(Surge::new(at(0), 10), |surge, _| surge.longer());
        surge.throughput(at(millis), 10 + growth, 100.0)
    };
    assert_eq!([throughput(7, 125, 100), throughput(8, 125, 100)], [None, Some(100.0)]);
    assert_eq!([throughput(8, 500, 83), throughput(8, 500, 84)], [None, Some(100.0)]);
    assert_eq!([throughput(40, 125, 18), throughput(40, 125, 19)], [None, Some(320.0)]);
    assert_eq!(throughput(40, 0, 100), None);
}

fn held_to(limit: f64) -> Adaptive {
    Adaptive { limit, baseline: baseline(&[10.0]), ..Adaptive::new(100) }
}

#[test]
fn only_a_limit_that_holds_nothing_back_follows_the_ceiling_up() {
    let after = |limit, ceiling| {
        let mut adaptive = held_to(limit);
        adaptive.set_ceiling(ceiling);
        adaptive.limit()
    };
    assert_eq!([after(100.0, 200), after(40.0, 200), after(40.0, 30)], [200, 40, 30]);
}

#[test]
fn the_queue_shrinks_with_the_limit_and_to_one_place_while_answers_are_slow() {
    assert_eq!([100.0, 31.0, 2.5, 2.4].map(|limit| held_to(limit).queue(50)), [50, 11, 1, 0]);
    let during = |round| Adaptive { round, ..held_to(31.0) }.queue(50);
    assert_eq!([calm(2, &[16.0]), calm(2, &[17.0]), calm(1, &[17.0])].map(during), [11, 1, 11]);
}

#[test]
fn the_limit_doubles_once_calls_are_blocked_for_a_second_and_for_four_times_the_slowest_attempt() {
    for (took, patience) in [(10.0, 1_000), (500.0, 2_000)] {
        let mut adaptive = held_to(10.0);
        adaptive.observe(attempt(0, took, false), 1);
        let limits = [0, patience - 1, patience, 2 * patience - 1, 2 * patience].map(|millis| {
            adaptive.note_blocked(at(millis));
            adaptive.limit()
        });
        assert_eq!(limits, [10, 10, 20, 20, 40]);
    }
}
