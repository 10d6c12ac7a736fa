//! What a call through `resilience` costs in time and memory, beside its peers.
//!
//! ```text
//! cargo run --release --manifest-path benches/Cargo.toml [-- FILTER [CHART]]
//! ```
//!
//! Runs the works whose names contain `FILTER`, prints Markdown tables, and draws the main works into the SVG file
//! `CHART`. Fails if one of our successful calls allocates in a stack that otherwise would not, or if a circuit's memory
//! grows with its calls.

mod allocator;
mod channel;
mod chart;
mod client;
mod contender;
mod dependency;
mod load;
mod memory;
mod ours;
mod peers;
mod report;
mod server;
mod size;
mod timing;
mod work;

use std::process::ExitCode;

use chart::Chart;
use report::Report;
use work::WORKS;

/// The works that have no peer, and print a table of their own.
const OTHERS: [(&str, fn()); 2] = [(load::NAME, load::report), (size::NAME, size::report)];

fn main() -> ExitCode {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let works: Vec<_> = WORKS.iter().filter(|work| work.name.contains(&filter)).collect();
    let others: Vec<_> = OTHERS.iter().filter(|(name, _)| name.contains(&filter)).collect();
    if works.is_empty() && others.is_empty() {
        let names: Vec<_> = WORKS.iter().map(|work| work.name).chain(OTHERS.map(|(name, _)| name)).collect();
        eprintln!("no work's name contains {filter:?}; the works are: {}", names.join(", "));
        return ExitCode::FAILURE;
    }

    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build().expect("a tokio runtime");
    let _context = runtime.enter();

    let mut report = Report::start();
    let mut chart = Chart::default();
    let mut faults = Vec::new();
    for work in works {
        let mut contenders = (work.ours)();
        let ours = contenders.len();
        contenders.extend((work.baselines)());
        contenders.extend(work.floor.map(|floor| floor()));

        let times = timing::measure(&contenders);
        report.times(work, &contenders, &times, ours);
        chart.add(work, &contenders, &times, ours);

        for (index, contender) in contenders.iter().enumerate().filter(|(_, contender)| contender.succeeds()) {
            let footprint = memory::footprint(contender);
            report.footprint(work, contender, &footprint);
            if index < ours && work.floor.is_none() && footprint.allocates() {
                faults.push(format!("{}, {}: a successful call allocates", work.name, contender.name));
            }
        }

        if let Some(measure) = work.growth {
            let growth = measure();
            report.growth(work, &growth);
            faults.extend(growth.fault.map(str::to_owned));
        }
    }
    report.finish();
    others.iter().for_each(|(_, report)| report());

    if let Some(path) = std::env::args().nth(2) {
        faults.extend(std::fs::write(&path, chart.svg()).err().map(|error| format!("{path}: {error}")));
    }
    for fault in &faults {
        eprintln!("error: {fault}");
    }
    if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
