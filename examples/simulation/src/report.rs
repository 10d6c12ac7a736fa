//! Runs the drills, the scenarios or the sweep, and makes a table of them.

use std::array;

use anyhow::{Result, ensure};

use crate::client::Client;
use crate::drill::{self, Setting};
use crate::harm::{self, Harm, LEAD, Score};
use crate::rules::PEERS;
use crate::scenario::{self, Figure, Setup, Target};
use crate::{parallel, priorities, sweep};

/// What a command found.
pub struct Report {
    /// The lines of a Markdown table.
    pub table: Vec<String>,
    /// A line for each target that we missed.
    pub misses: Vec<String>,
}

impl Report {
    pub(crate) fn new(head: &str, alignment: &str) -> Self {
        Self { table: vec![head.into(), alignment.into()], misses: Vec::new() }
    }

    /// `page` with this table in place of the one that has the same first column, if there is one.
    pub fn replace_in(&self, page: &str) -> Option<String> {
        let (first_column, _) = self.table[0].split_once(" | ")?;
        let (before, rest) = page.split_once(&format!("\n{first_column} |"))?;
        let after = rest.find("\n\n").map_or("\n", |end| &rest[end..]);
        Some(format!("{before}\n{}{after}", self.table.join("\n")))
    }
}

/// Runs every drill, or `only` one, at each rate with each contender.
pub fn drills(base: Setting, rates: &[f64], only: Option<&str>) -> Result<Report> {
    let names: Vec<_> = drill::NAMES.into_iter().filter(|name| only.is_none_or(|only| only == *name)).collect();
    ensure!(!names.is_empty(), "the drills are: {}", drill::NAMES.join(", "));
    let rows = names.iter().flat_map(|name| rates.iter().map(move |&rate| (name, rate)));
    let rows: Vec<_> =
        rows.filter_map(|(name, rate)| Some((name, rate, drill::runs(name, Setting { rate, ..base })?))).collect();
    ensure!(!rows.is_empty(), "`warming` and `spike` need at least 10 calls/s, and `slower` at most 20");

    let contenders = harm::contenders();
    let cells: Vec<_> = rows.iter().flat_map(|row| contenders.iter().map(move |client| (&row.2, client))).collect();
    let harms = parallel::map(&cells, |(worlds, client)| Harm::mean(worlds, client));

    let peers = PEERS.map(|peer| peer.name).join(" | ");
    let head = format!("| Drill | Calls/s | resilience (lost + wasted) | {peers} |");
    let mut report = Report::new(&head, &format!("|---|--:|--:|{}", "--:|".repeat(PEERS.len())));
    let mut all = Score::default();
    for ((name, rate, _), harms) in rows.iter().zip(harms.chunks(contenders.len())) {
        let row = Score { ours: harms[0].total(), peers: array::from_fn(|peer| harms[1 + peer].total()) };
        let (Harm { lost, wasted }, peers) = (harms[0], row.peers.map(|harm| format!("{harm:.1}")).join(" | "));
        report.table.push(format!("| {name} | {rate} | {:.1} ({lost:.1} + {wasted:.1}) | {peers} |", row.ours));
        if row.is_behind() {
            report.misses.push(format!("{name} at {rate} calls/s: behind the best peer"));
        }
        all.add(row);
    }
    let sums = all.peers.map(|sum| format!("{sum:.0}")).join(" | ");
    let multiples = all.peers.map(|sum| format!("{:.2}", sum / all.ours)).join(" | ");
    report.table.push(format!("| **all** | | {:.0} | {sums} |", all.ours));
    report.table.push(format!("| **× ours** | | 1 | {multiples} |"));
    if !all.leads() {
        report.misses.push(format!("the best peer's harm is {:.2} times ours, and must be {LEAD}", all.lead()));
    }
    Ok(report)
}

/// Runs each scenario with no policy and with ours.
pub fn scenarios(setup: Setup) -> Report {
    let mut scenarios = vec![scenario::overload(setup), scenario::stragglers(setup)];
    scenarios.extend([1.0, 10.0, 1000.0].map(|rate| scenario::healthy(setup, rate)));
    let runs: Vec<_> = scenarios.iter().flat_map(|one| [(one, &Client::NoPolicy), (one, &one.ours)]).collect();
    let figures = parallel::map(&runs, |(scenario, client)| scenario.measure(&scenario.world.run(client)));

    let mut report = Report::new("| Scenario | Figure | no policy | resilience | Target |", "|---|---|--:|--:|---|");
    for (scenario, [plain, ours]) in scenarios.iter().zip(figures.as_chunks().0) {
        for (row, (plain, ours)) in plain.iter().zip(ours).enumerate() {
            let label = if row == 0 { scenario.name.as_str() } else { "" };
            let (figure, plain, value) = (ours.name, show(plain.value), show(ours.value));
            report.table.push(format!("| {label} | {figure} | {plain} | {value} | {} |", ours.target));
            if !ours.is_met() {
                report.misses.push(format!("{}: {figure} = {value}", scenario.name));
            }
        }
    }
    report
}

/// Runs each case that has `only` in its name on each server.
pub fn sweep(base: Setup, only: &str) -> Result<Report> {
    let setups = sweep::setups(base);
    let cases =
        sweep::VARIATIONS.iter().chain(sweep::ADAPTIVE).chain(&priorities::CASES).map(|case| (case(base).name, case));
    let cases: Vec<_> = cases.filter(|(name, _)| name.contains(only)).collect();
    ensure!(!cases.is_empty(), "no case has {only:?} in its name");

    let mut report = Report::new("| Case | Figure | Median | Worst | Target | Met |", "|---|---|--:|--:|---|--:|");
    for (name, case) in cases {
        let runs = parallel::map(&setups, |setup| case(*setup).figures());
        // A case's last figures may not apply to every server.
        let fullest = runs.iter().max_by_key(|figures| figures.len()).expect("there are servers");
        for (row, Figure { name: figure, target, .. }) in fullest.iter().enumerate() {
            let results = runs.iter().zip(&setups).filter_map(|(figures, setup)| Some((*figures.get(row)?, setup)));
            let mut results: Vec<(Figure, &Setup)> = results.collect();
            let judged = results.len();
            let sign = if let Target::AtLeast(_) = target { 1.0 } else { -1.0 };
            results.sort_by(|(a, _), (b, _)| (sign * a.value).total_cmp(&(sign * b.value)));
            let (worst, median) = (show(results[0].0.value), show(results[results.len() / 2].0.value));
            results.retain(|(figure, _)| !figure.is_met());
            let (label, met) = (if row == 0 { name.as_str() } else { "" }, judged - results.len());
            report.table.push(format!("| {label} | {figure} | {median} | {worst} | {target} | {met}/{judged} |"));
            report.misses.extend(results.iter().map(|(missed, Setup { load, workers, latency, shape, .. })| {
                let server = format!("{workers} workers, {:.0} ms, {shape:?}, load {load:.2}", latency * 1e3);
                format!("{name}: {figure} = {} ({server})", show(missed.value))
            }));
        }
    }
    Ok(report)
}

pub(crate) fn show(value: f64) -> String {
    match value {
        _ if value.is_nan() => "none".into(),
        _ if value.fract() == 0.0 => format!("{value:.0}"),
        _ if value.abs() < 0.05 => "0".into(),
        _ => format!("{value:.1}"),
    }
}
