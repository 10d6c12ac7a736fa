//! The Markdown tables. Times are printed as they come, and memory after them.

use std::array::from_fn;

use crate::contender::Contender;
use crate::memory::{Footprint, Growth};
use crate::timing::{MODES, ROUNDS, Times};
use crate::work::Work;

#[derive(Default)]
pub struct Report {
    footprints: Vec<String>,
    growths: Vec<String>,
}

impl Report {
    pub fn start() -> Self {
        println!("Lower quartile of ns per call as each thread sees it, over {ROUNDS} interleaved rounds.\n");
        print_header(&["Work", "Contender"], &MODES.map(|mode| mode.name));
        Self::default()
    }

    /// The first `ours` contenders also get their ratio to the fastest of the rest, mode by mode. A floor comes last.
    pub fn times(&self, work: &Work, contenders: &[Contender], times: &[Times], ours: usize) {
        for (contender, nanos) in contenders.iter().zip(times) {
            println!("{}", row(work, contender.name, nanos.map(|nanos| format!("{nanos:.1}"))));
        }
        let (floor, times) = match times {
            [rest @ .., floor] if work.floor.is_some() => (*floor, rest),
            _ => (Times::default(), times),
        };
        let times = Vec::from_iter(times.iter().map(|nanos| -> Times { from_fn(|mode| nanos[mode] - floor[mode]) }));
        let (ours, baselines) = times.split_at(ours);
        let fastest = |mode: usize| baselines.iter().map(|nanos| nanos[mode]).fold(f64::INFINITY, f64::min);
        for (contender, nanos) in contenders.iter().zip(ours) {
            let ratios = nanos.iter().enumerate().map(|(mode, nanos)| format!("**{:.2}**", nanos / fastest(mode)));
            println!("{}", row(work, &format!("**{} / {}**", contender.name, work.against), ratios));
        }
    }

    pub fn footprint(&mut self, work: &Work, contender: &Contender, footprint: &Footprint) {
        // Unrounded, so that one allocation in thousands of calls does not show as none.
        let [ready, pending] = footprint.allocations.map(|count| count.to_string());
        self.footprints.push(row(work, contender.name, [ready, pending, footprint.parked_bytes.to_string()]));
    }

    pub fn growth(&mut self, work: &Work, growth: &Growth) {
        self.growths.extend(growth.bytes.map(|(what, bytes)| row(work, what, [bytes.to_string()])));
    }

    pub fn finish(self) {
        print_table(
            "Allocations per successful call, and the bytes (future and heap) that a parked call holds.",
            &["Work", "Contender"],
            &["allocations, ready", "allocations, pending", "parked bytes"],
            &self.footprints,
        );
        print_table("Our live heap in a long run.", &["Work", "What"], &["bytes"], &self.growths);
    }
}

fn row(work: &Work, label: &str, figures: impl IntoIterator<Item = String>) -> String {
    format!("| {} | {label} | {} |", work.name, Vec::from_iter(figures).join(" | "))
}

fn print_header(labels: &[&str], figures: &[&str]) {
    println!("| {} | {} |", labels.join(" | "), figures.join(" | "));
    println!("|{}{}", "---|".repeat(labels.len()), "--:|".repeat(figures.len()));
}

fn print_table(caption: &str, labels: &[&str], figures: &[&str], rows: &[String]) {
    if !rows.is_empty() {
        println!("\n{caption}\n");
        print_header(labels, figures);
        println!("{}", rows.join("\n"));
    }
}
