//! The drills, with few enough runs for a debug build. Their targets need the whole table, which CI runs too.

use std::process::Command;

use simulation::client::Client;
use simulation::drill::{self, Setting};
use simulation::harm::{Harm, Score, contenders};
use simulation::report::Report;
use simulation::rules::PEERS;
use simulation::world::World;

fn world(name: &str, seed: u64) -> World {
    drill::draw(name, Setting { seed, rate: 10.0, ..Setting::default() }).unwrap()
}

/// We are measured against these, so neither a drill nor a model may change by accident.
#[test]
fn the_peers_harm_stays_as_it_is() {
    let harm = |peer| drill::NAMES.map(|name| Harm::mean(&[world(name, 1)], &Client::Peer(peer)).total());
    assert_eq!(PEERS.map(|peer| harm(peer).iter().sum::<f64>().round() as u32), [1559, 324, 629, 324, 290, 672, 595]);
}

#[test]
fn one_attempt_wastes_a_restart_and_loses_only_its_end() {
    let world = drill::draw("restart", Setting::default()).unwrap();
    let down = world.stages[1].until - drill::CALM;
    let harm = Harm::mean(&[world], &Client::NoPolicy);
    assert!((harm.wasted - down).abs() < 0.5 && (harm.lost - 0.7).abs() < 0.2, "{harm:?} in {down} s");
}

#[test]
fn a_seed_decides_the_whole_run() {
    let run = |seed| world("flapping", seed).run(&contenders()[0]);
    assert!(run(1) == run(1));
    assert!(run(1) != run(2));
}

#[test]
fn the_targets_are_set_by_the_best_peer() {
    let score = |ours| Score { ours, peers: [90.0, 50.0, 12.0, 13.0, 70.0, 20.0, 30.0] };
    assert!(score(4.0).leads() && !score(4.1).leads());
    assert!(score(17.1).is_behind() && !score(17.0).is_behind());
}

#[test]
fn a_missed_target_fails_the_command() {
    // The best peer does no harm here, so nobody can lead it.
    let output = Command::new(env!("CARGO_BIN_EXE_simulation")).args(["drills", "slower", "--rates", "0.1"]).output();
    let output = output.unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("must be 3"), "{output:?}");
}

#[test]
fn a_table_replaces_its_own_and_no_other() {
    let report = Report { table: vec!["| B | new |".into(), "| 3 | 4 |".into()], misses: Vec::new() };
    let page = |table| format!("Text\n\n| A | a |\n\n{table}\n\nText\n");
    assert_eq!(report.replace_in(&page("| B | old |\n| 1 | 2 |")), Some(page("| B | new |\n| 3 | 4 |")));
    assert_eq!(report.replace_in(&page("| C | c |")), None);
}
