//! Prints the table of the simulation, draws its plots, and fails if a target is missed.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use simulation::client::Client;
use simulation::plot::{self, CLIENTS, Panel};
use simulation::scenario::{self, Figure, Scenario, Setup, Target};
use simulation::sweep;

const USAGE: &str = "\
Usage: cargo run --release -p simulation -- [OPTIONS]

  --seed N       decides everything that is random (default: 1)
  --load FACTOR  multiplies the rate of calls, from 0.001 to 10 (default: 1)
  --images DIR   where the plots go (default: docs/images, unless a seed or a load is given)
  --sweep        runs our policies alone on 40 other servers and in harder cases, and lists each miss
  --only TEXT    limits the sweep to the cases with TEXT in their name";

fn main() -> Result<ExitCode> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(ExitCode::SUCCESS);
    }
    let seed: Option<u64> = arguments.opt_value_from_str("--seed").context("--seed takes a whole number")?;
    let load: Option<f64> = arguments.opt_value_from_str("--load").context("--load takes a number")?;
    let images: Option<PathBuf> = arguments.opt_value_from_str("--images")?;
    let only: Option<String> = arguments.opt_value_from_str("--only")?;
    let sweeps = arguments.contains("--sweep") || only.is_some();
    let unknown = arguments.finish();
    ensure!(unknown.is_empty(), "unexpected arguments {unknown:?}\n\n{USAGE}");

    let default = Setup::default();
    let setup = Setup { seed: seed.unwrap_or(default.seed), load: load.unwrap_or(default.load), ..default };
    ensure!((0.001..=10.0).contains(&setup.load), "--load must be from 0.001 to 10");
    // The plots in the docs are those of the default run.
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/images");
    let images = images.or((seed.is_none() && load.is_none()).then_some(docs));

    let misses = if sweeps { sweep(setup, &only.unwrap_or_default())? } else { compare(setup, images.as_deref())? };
    if misses > 0 {
        eprintln!("Targets missed: {misses}");
    }
    Ok(if misses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs each scenario with each client, and counts the targets that we miss.
fn compare(setup: Setup, images: Option<&Path>) -> Result<usize> {
    let scenarios: [(Scenario, &str, &[Panel]); 7] = [
        (scenario::outage(setup, 60, false), "outage.svg", &[Panel::Requests, Panel::Goodput]),
        (scenario::spike(setup), "spike.svg", &[Panel::Requests, Panel::Goodput]),
        (scenario::overload(setup), "overload.svg", &[Panel::Goodput, Panel::P99, Panel::Limit]),
        (scenario::stragglers(setup), "hedging.svg", &[Panel::Tail]),
        (scenario::healthy(setup, 1.0), "", &[]),
        (scenario::healthy(setup, 10.0), "", &[]),
        (scenario::healthy(setup, 1000.0), "", &[]),
    ];
    println!("| Scenario | Figure | {} | Target |\n|---|---|--:|--:|--:|---|", CLIENTS.join(" | "));
    let mut misses = 0;
    for (scenario, file, panels) in scenarios {
        let records = [&Client::NoPolicy, &Client::RetryLoop, &scenario.ours].map(|client| scenario.world.run(client));
        let figures = records.each_ref().map(|record| scenario.measure(record));
        for (row, ours) in figures[2].iter().enumerate() {
            let name = if row == 0 { scenario.name.as_str() } else { "" };
            let values = figures.each_ref().map(|figures| show(figures[row].value)).join(" | ");
            let verdict = if ours.is_met() { "" } else { " MISSED" };
            println!("| {name} | {} | {values} | {}{verdict} |", ours.name, ours.target);
            misses += usize::from(!ours.is_met());
        }
        if let Some(directory) = images.filter(|_| !panels.is_empty()) {
            std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
            let path = directory.join(file);
            plot::draw(&path, &scenario.name, panels, &scenario.world, &records)
                .with_context(|| format!("cannot draw {}", path.display()))?;
        }
    }
    Ok(misses)
}

/// Runs each case on each server, and counts the targets that we miss.
fn sweep(base: Setup, only: &str) -> Result<usize> {
    let setups = sweep::setups(base);
    let cases = sweep::VARIATIONS.iter().chain(sweep::ADAPTIVE).map(|case| (case(base).name, case));
    let cases: Vec<_> = cases.filter(|(name, _)| name.contains(only)).collect();
    ensure!(!cases.is_empty(), "no case has {only:?} in its name");

    println!("| Case | Figure | Median | Worst | Target | Met |\n|---|---|--:|--:|---|--:|");
    let mut misses = Vec::new();
    for (name, case) in cases {
        let runs: Vec<Vec<Figure>> = setups.iter().map(|setup| case(*setup).figures()).collect();
        for (row, Figure { name: figure, target, .. }) in runs[0].iter().enumerate() {
            let mut results: Vec<(Figure, &Setup)> = runs.iter().map(|figures| figures[row]).zip(&setups).collect();
            let sign = if let Target::AtLeast(_) = target { 1.0 } else { -1.0 };
            results.sort_by(|(a, _), (b, _)| (sign * a.value).total_cmp(&(sign * b.value)));
            let (worst, median) = (show(results[0].0.value), show(results[results.len() / 2].0.value));
            results.retain(|(figure, _)| !figure.is_met());
            let (label, met) = (if row == 0 { name.as_str() } else { "" }, setups.len() - results.len());
            println!("| {label} | {figure} | {median} | {worst} | {target} | {met}/{} |", setups.len());
            misses.extend(results.iter().map(|(missed, Setup { load, workers, latency, shape, .. })| {
                let server = format!("{workers} workers, {:.0} ms, {shape:?}, load {load:.2}", latency * 1e3);
                format!("{name}: {figure} = {} ({server})", show(missed.value))
            }));
        }
    }
    misses.iter().for_each(|miss| eprintln!("{miss}"));
    Ok(misses.len())
}

fn show(value: f64) -> String {
    match value {
        f64::INFINITY => "never".into(),
        _ if value.is_nan() => "none".into(),
        _ if value.fract() == 0.0 => format!("{value:.0}"),
        _ if value.abs() < 0.05 => "0".into(),
        _ => format!("{value:.1}"),
    }
}
