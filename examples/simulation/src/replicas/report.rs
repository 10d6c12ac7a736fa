//! The table of every case on every service, beside tower.

use super::{Balancer, CASES, Outcome, healthy_p99, setups};
use crate::parallel;
use crate::report::{Report, show};
use crate::scenario::{Figure, Setup, Target};
use crate::world::Stage;

/// Runs each case on each of the services that are drawn from `base`.
pub fn report(base: Setup) -> Report {
    let setups = setups(base);
    let [ours, tower] = [Balancer::Ours, Balancer::Tower].map(|balancer| {
        parallel::map(&setups, |setup| {
            let healthy = healthy_p99(*setup, balancer);
            CASES.map(|case| case.run(*setup, balancer, healthy))
        })
    });

    let head = "| Replicas | Figure | tower: median | worst | resilience: median | worst | Target | Met |";
    let mut report = Report::new(head, "|---|---|--:|--:|--:|--:|---|--:|");
    for (place, case) in CASES.iter().enumerate() {
        for (row, Figure { name, target, .. }) in ours[0][place].figures.iter().enumerate() {
            let [ours, tower] =
                [&ours, &tower].map(|runs| Vec::from_iter(runs.iter().map(|cases| cases[place].figures[row])));
            let (label, met) = (if row == 0 { case.name } else { "" }, ours.iter().filter(|one| one.is_met()).count());
            let cells = [median_and_worst(&tower), median_and_worst(&ours)].join(" | ");
            report.table.push(format!("| {label} | {name} | {cells} | {target} | {met}/{} |", setups.len()));
            for (missed, setup) in ours.iter().zip(&setups).filter(|(figure, _)| !figure.is_met()) {
                let Stage { rate, latency, shape, .. } = setup.stage(0, 1.0);
                let service =
                    format!("{rate:.0} calls/s, {} workers, {:.0} ms, {shape:?}", setup.workers, latency * 1e3);
                report.misses.push(format!("{}: {name} = {:.2} ({service})", case.name, missed.value));
            }
        }
    }

    let [ours, tower] = [ours, tower].map(|runs| runs.iter().flatten().map(|Outcome { lost, .. }| lost).sum::<f64>());
    let is_met = 2.0 * ours <= tower;
    let met = if is_met { "yes" } else { "no" };
    report.table.push(format!("| **all** | calls lost, in total | {tower} | | {ours} | | ≤ half of tower's | {met} |"));
    report.misses.extend((!is_met).then(|| format!("we lose {ours} calls, and tower {tower}")));
    report
}

/// Two cells of the table.
fn median_and_worst(figures: &[Figure]) -> String {
    let mut values: Vec<f64> = figures.iter().map(|figure| figure.value).collect();
    values.sort_by(f64::total_cmp);
    let worst = if let Target::AtLeast(_) = figures[0].target { values[0] } else { values[values.len() - 1] };
    format!("{} | {}", show(values[values.len() / 2]), show(worst))
}
