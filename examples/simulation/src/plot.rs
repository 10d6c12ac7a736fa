//! Draws the plots of the docs. They bring their own background, so that they read the same on light and dark pages.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::client::Client;
use crate::drill::{self, CALM, Setting};
use crate::harm::{self, Harm};
use crate::record::{Record, Second};
use crate::scenario::{self, Scenario, Setup};
use crate::world::{Stage, World};

/// From Okabe and Ito's palette, which colour-blind readers can tell apart. The second line is thinner, so that both
/// show where they coincide.
const PENS: [(RGBColor, u32); 2] = [(RGBColor(230, 159, 0), 4), (RGBColor(0, 114, 178), 2)];
const INK: RGBColor = RGBColor(40, 40, 40);
const FONT: &str = "sans-serif";

type Line = Vec<(f64, f64)>;

/// One run of the restart drill, with a chart for each contender.
pub fn restart(path: &Path) -> Result<()> {
    let setting = Setting::default();
    let world = drill::runs("restart", setting).context("there is no such drill")?.remove(0);
    let down = CALM..world.stages[1].until;
    let chart = |client: &Client| {
        let record = world.run(client);
        let kind = if let Client::Peer(_) = client { ", model" } else { "" };
        let caption = format!("{}{kind}: harm {:.1}", client.name(), Harm::of(&world, &record).total());
        let lines = [|second: &Second| second.attempts, Second::served]
            .map(|count| over_time(&record, |at| count(&record.seconds[at]) as f64));
        // One scale for all, up to four requests for each call.
        let (span, top) = (CALM - 5.0..CALM + 70.0, 4.3 * setting.rate);
        Chart { span, top, shade: Some(down.clone()), ..Chart::new(&caption, &world, lines) }
    };
    let charts: Vec<Chart> = harm::contenders().iter().map(chart).collect();
    let title = format!("A restart of {:.0} s (shaded)", down.end - down.start);
    draw(path, &title, ["requests sent/s", "calls served/s"], &charts, 2)
}

/// The adaptive bulkhead under lasting overload.
pub fn overload(path: &Path) -> Result<()> {
    let scenario = scenario::overload(Setup::default());
    let records = records(&scenario);
    let chart = |caption, value: fn(&Record, usize) -> f64| {
        Chart::new(caption, &scenario.world, records.each_ref().map(|record| over_time(record, |at| value(record, at))))
    };
    let limit = |record: &Record, at: usize| match record.seconds[at].limit {
        0 => f64::NAN,
        limit => limit.into(),
    };
    let dashed = steps(&scenario.world, |stage| stage.capacity.workers() as f64);
    let charts = [
        chart("Calls that succeed, by the second in which they arrive", |record, at| {
            record.seconds[at].served() as f64
        }),
        chart("p99 of the calls that succeed, in ms (no line: none does)", |record, at| {
            record.quantile(at..at + 1, 0.99)
        }),
        Chart { dashed, ..chart("The adaptive limit (dashed: the server's workers)", limit) },
    ];
    draw(path, &scenario.name, [Client::NoPolicy.name(), scenario.ours.name()], &charts, 1)
}

/// The slowest tenth of calls, with and without hedging.
pub fn hedging(path: &Path) -> Result<()> {
    let scenario = scenario::stragglers(Setup::default());
    let lines = records(&scenario).map(|record| {
        (900..1000).map(f64::from).map(|x| (x / 10.0, record.quantile(record.whole(), x / 1e3))).collect()
    });
    let chart = Chart::new("Latency in ms, by percentile", &scenario.world, lines);
    let chart = Chart { span: 90.0..100.0, unit: "%", ..chart };
    draw(path, &scenario.name, [Client::NoPolicy.name(), scenario.ours.name()], &[chart], 1)
}

fn records(scenario: &Scenario) -> [Record; 2] {
    [&Client::NoPolicy, &scenario.ours].map(|client| scenario.world.run(client))
}

fn over_time(record: &Record, value: impl Fn(usize) -> f64) -> Line {
    record.whole().map(|at| (at as f64 + 0.5, value(at))).collect()
}

fn steps(world: &World, level: fn(&Stage) -> f64) -> Line {
    let starts = [0.0].into_iter().chain(world.stages.iter().map(|stage| stage.until));
    world.stages.iter().zip(starts).flat_map(|(stage, start)| [start, stage.until].map(|x| (x, level(stage)))).collect()
}

/// Writes the charts in a grid, under a title and the names of their two lines.
fn draw(path: &Path, title: &str, legend: [&str; 2], charts: &[Chart], columns: usize) -> Result<()> {
    let rows = charts.len().div_ceil(columns);
    let height = if columns == 1 { 220 } else { 170 };
    let root = SVGBackend::new(path, (800, 50 + height * rows as u32)).into_drawing_area();
    root.fill(&WHITE)?;
    let (head, body) = root.split_vertically(44);
    head.draw_text(title, &(FONT, 22).into_font().style(FontStyle::Bold).color(&INK), (16, 14))?;
    for ((name, (colour, width)), x) in legend.iter().zip(PENS).zip([440, 620]) {
        head.draw(&PathElement::new([(x, 22), (x + 26, 22)], colour.stroke_width(width)))?;
        head.draw_text(name, &(FONT, 17).into_font().color(&INK), (x + 32, 16))?;
    }
    for (area, chart) in body.split_evenly((rows, columns)).iter().zip(charts) {
        chart.draw(area)?;
    }
    root.present().with_context(|| format!("cannot write {}", path.display()))
}

struct Chart {
    caption: String,
    /// A line has a gap where it is NaN.
    lines: [Line; 2],
    dashed: Line,
    shade: Option<Range<f64>>,
    span: Range<f64>,
    unit: &'static str,
    top: f64,
}

impl Chart {
    /// A chart of the whole run, as high as its lines.
    fn new(caption: &str, world: &World, lines: [Line; 2]) -> Self {
        let top = lines.iter().flatten().map(|point| point.1).fold(1.0, f64::max);
        let span = 0.0..world.length();
        Self { caption: caption.into(), lines, dashed: Line::new(), shade: None, span, unit: " s", top }
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
        let (bottom, top) = (-0.03 * self.top, 1.08 * self.top);
        area.draw_text(&self.caption, &(FONT, 18).into_font().color(&INK), (64, 8))?;
        let mut chart = ChartBuilder::on(area)
            .margin_top(32)
            .margin_right(30)
            .x_label_area_size(30)
            .y_label_area_size(64)
            .build_cartesian_2d(self.span.clone(), bottom..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .axis_style(RGBColor(150, 150, 150))
            .label_style((FONT, 16).into_font().color(&INK))
            .x_labels(area.dim_in_pixel().0 as usize / 70)
            .y_labels(6)
            .x_label_formatter(&|x| format!("{x:.0}{}", self.unit))
            .y_label_formatter(&|y| format!("{y:.0}"))
            .draw()?;
        let shade = |span: &Range<f64>| Rectangle::new([(span.start, bottom), (span.end, top)], INK.mix(0.12).filled());
        chart.draw_series(self.shade.iter().map(shade))?;
        for (line, (colour, width)) in self.lines.iter().zip(PENS) {
            let stretches = line.split(|(x, y)| y.is_nan() || !self.span.contains(x));
            for stretch in stretches.filter(|stretch| !stretch.is_empty()) {
                chart.draw_series(LineSeries::new(stretch.iter().copied(), colour.stroke_width(width)))?;
            }
        }
        chart.draw_series(DashedLineSeries::new(self.dashed.iter().copied(), 6, 5, INK.stroke_width(1)))?;
        Ok(())
    }
}
