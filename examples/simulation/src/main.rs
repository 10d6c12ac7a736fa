//! Prints a table of the simulation, and fails if a target is missed.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use pico_args::Arguments;
use simulation::drill::Setting;
use simulation::report::{self, Report};
use simulation::scenario::Setup;
use simulation::{plot, replicas};

const USAGE: &str = "\
Usage: cargo run --release -p simulation -- COMMAND [OPTIONS]

  drills [NAME]        the harm that we and the models of our peers let through, in every drill or in one
    --rates A,B,C      calls per second, each from 0.01 to 10000 (default: 2,20,200)
    --latency SECONDS  the server's mean, from 0.001 to 60 (default: 0.02)
  replicas             some of three replicas in trouble, on 20 services, beside tower's balancer
  scenarios            overload, hedging and rare errors
  sweep [TEXT]         40 other servers and harder cases, or only the cases with TEXT in their name
    --load FACTOR      for these three: multiplies the rate of calls, from 0.001 to 10 (default: 1)

  --seed N             decides everything that is random (default: 1)
  --docs               rewrites the command's table and plots in docs/simulation.md; takes no other option";

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(ExitCode::SUCCESS);
    }
    let command = arguments.subcommand()?.unwrap_or_default();
    let docs = arguments.contains("--docs");
    ensure!(!docs || arguments.clone().finish().is_empty(), "the docs show the default run, so --docs stands alone");
    let seed = arguments.opt_value_from_str("--seed").context("--seed takes a whole number")?.unwrap_or(1);

    let report = match command.as_str() {
        "drills" => drills(seed, arguments)?,
        "replicas" | "scenarios" => {
            let setup = setup(seed, &mut arguments)?;
            ensure!(word(arguments)?.is_none(), "`{command}` takes no name\n\n{USAGE}");
            if command == "replicas" { replicas::report(setup) } else { report::scenarios(setup) }
        }
        "sweep" => report::sweep(setup(seed, &mut arguments)?, &word(arguments)?.unwrap_or_default())?,
        _ => bail!("expected a command\n\n{USAGE}"),
    };
    println!("{}", report.table.join("\n"));
    if docs {
        rewrite_docs(&command, &report)?;
    }
    report.misses.iter().for_each(|miss| eprintln!("Missed: {miss}"));
    Ok(if report.misses.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn drills(seed: u64, mut arguments: Arguments) -> Result<Report> {
    let rates = arguments.opt_value_from_fn("--rates", |list| list.split(',').map(str::parse).collect());
    let rates: Vec<f64> = rates.context("--rates takes numbers between commas")?.unwrap_or(vec![2.0, 20.0, 200.0]);
    ensure!(rates.iter().all(|rate| (0.01..=1e4).contains(rate)), "--rates must be from 0.01 to 10000");
    let latency = arguments.opt_value_from_str("--latency").context("--latency takes a number of seconds")?;
    let default = Setting::default();
    let setting = Setting { seed, latency: latency.unwrap_or(default.latency), ..default };
    ensure!((0.001..=60.0).contains(&setting.latency), "--latency must be from 0.001 to 60");
    report::drills(setting, &rates, word(arguments)?.as_deref())
}

fn setup(seed: u64, arguments: &mut Arguments) -> Result<Setup> {
    let load = arguments.opt_value_from_str("--load").context("--load takes a number")?.unwrap_or(1.0);
    ensure!((0.001..=10.0).contains(&load), "--load must be from 0.001 to 10");
    Ok(Setup { seed, load, ..Setup::default() })
}

/// The one word that may be left once the options are taken.
fn word(arguments: Arguments) -> Result<Option<String>> {
    let mut rest: Vec<String> = arguments.finish().iter().map(|word| word.to_string_lossy().into()).collect();
    ensure!(rest.len() <= 1 && !rest.concat().starts_with('-'), "unexpected arguments {rest:?}\n\n{USAGE}");
    Ok(rest.pop())
}

fn rewrite_docs(command: &str, report: &Report) -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    let (path, images) = (docs.join("simulation.md"), docs.join("images"));
    let page = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let page = report.replace_in(&page).with_context(|| format!("{} has no such table", path.display()))?;
    fs::write(&path, page).with_context(|| format!("cannot write {}", path.display()))?;
    match command {
        "drills" => plot::restart(&images.join("restart.svg")),
        "scenarios" => plot::overload(&images.join("overload.svg")).and(plot::hedging(&images.join("hedging.svg"))),
        _ => Ok(()),
    }
}
