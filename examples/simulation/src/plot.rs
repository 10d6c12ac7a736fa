//! Draws runs as SVG. The plots bring their own background, so that they read the same on light and dark pages.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::client::World;
use crate::record::{Record, Second};
use crate::server::Stage;

/// The clients, in the order in which their records are passed.
pub const CLIENTS: [&str; 3] = ["no policy", "retry loop", "resilience"];

/// From Okabe and Ito's palette, which colour-blind readers can tell apart. Later lines are thinner, so that lines
/// that coincide all show.
const PENS: [(RGBColor, u32); 3] =
    [(RGBColor(170, 170, 170), 6), (RGBColor(230, 159, 0), 4), (RGBColor(0, 114, 178), 2)];
const INK: RGBColor = RGBColor(40, 40, 40);
const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Line = Vec<(f64, f64)>;

/// One chart of a plot.
#[derive(Clone, Copy, Debug)]
pub enum Panel {
    /// The requests that reach the server, over time.
    Requests,
    /// The calls that succeed, over time.
    Goodput,
    /// The p99 of served calls, over time.
    P99,
    /// The bulkhead's limit and the server's workers, over time.
    Limit,
    /// The latency of the slowest tenth of calls, by percentile.
    Tail,
}

/// Writes the panels one above the other.
pub fn draw(path: &Path, title: &str, panels: &[Panel], world: &World, records: &[Record; 3]) -> Result<()> {
    let root = SVGBackend::new(path, (800, 50 + 220 * panels.len() as u32)).into_drawing_area();
    root.fill(&WHITE)?;
    let (head, body) = root.split_vertically(44);
    head.draw_text(title, &(FONT, 22).into_font().style(FontStyle::Bold).color(&INK), (16, 14))?;
    for ((name, (colour, width)), x) in CLIENTS.iter().zip(PENS).zip([420, 545, 670]) {
        head.draw(&PathElement::new([(x, 22), (x + 26, 22)], colour.stroke_width(width)))?;
        head.draw_text(name, &(FONT, 17).into_font().color(&INK), (x + 32, 16))?;
    }
    for (area, panel) in body.split_evenly((panels.len(), 1)).iter().zip(panels) {
        panel.draw(area, world, records)?;
    }
    Ok(root.present()?)
}

impl Panel {
    fn caption(self) -> &'static str {
        match self {
            Self::Requests => "Requests that reach the server, per second (dashed: its capacity)",
            Self::Goodput => "Calls that succeed, by the second in which they arrive",
            Self::P99 => "p99 of the calls that succeed, in ms (no line: none does)",
            Self::Limit => "The adaptive limit (dashed: the server's workers)",
            Self::Tail => "Latency in ms, by percentile",
        }
    }

    fn line(self, record: &Record) -> Line {
        let length = record.seconds.len();
        let over_time = |value: &dyn Fn(usize, &Second) -> f64| {
            record.seconds.iter().enumerate().map(|(at, second)| (at as f64 + 0.5, value(at, second))).collect()
        };
        match self {
            Self::Requests => over_time(&|_, second| second.attempts as f64),
            Self::Goodput => over_time(&|_, second| second.served() as f64),
            Self::P99 => over_time(&|at, _| record.quantile(at..at + 1, 0.99)),
            Self::Limit => over_time(&|_, second| if second.limit > 0 { second.limit.into() } else { f64::NAN }),
            Self::Tail => (900..1000).map(f64::from).map(|x| (x / 10.0, record.quantile(0..length, x / 1e3))).collect(),
        }
    }

    /// What the server has to give, as steps.
    fn reference(self, world: &World) -> Line {
        let level = |stage: &Stage| match self {
            Self::Requests => Some(if stage.errors < 1.0 { stage.capacity() } else { 0.0 }),
            Self::Limit => Some(stage.workers as f64),
            _ => None,
        };
        let starts = [0].into_iter().chain(world.stages.iter().map(|stage| stage.until));
        let steps = world.stages.iter().zip(starts).filter_map(|(stage, start)| {
            level(stage).map(|level| [(start as f64, level), (stage.until as f64, level)])
        });
        steps.flatten().collect()
    }

    fn draw(self, area: &Area<'_>, world: &World, records: &[Record; 3]) -> Result<()> {
        let (lines, reference) = (records.each_ref().map(|record| self.line(record)), self.reference(world));
        let top = lines.iter().flatten().chain(&reference).map(|point| point.1).fold(1.0, f64::max);
        let (span, unit) = if let Self::Tail = self { (90.0..100.0, "%") } else { (0.0..world.length() as f64, " s") };
        let text = (FONT, 16).into_font().color(&INK);
        area.draw_text(self.caption(), &(FONT, 18).into_font().color(&INK), (64, 8))?;
        let mut chart = ChartBuilder::on(area)
            .margin_top(32)
            .margin_right(30)
            .x_label_area_size(30)
            .y_label_area_size(64)
            .build_cartesian_2d(span, -0.03 * top..1.08 * top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .axis_style(RGBColor(150, 150, 150))
            .label_style(text)
            .y_labels(6)
            .x_label_formatter(&|x| format!("{x:.0}{unit}"))
            .y_label_formatter(&|y| format!("{y:.0}"))
            .draw()?;
        for (line, (colour, width)) in lines.iter().zip(PENS) {
            for stretch in line.split(|point| point.1.is_nan()).filter(|stretch| !stretch.is_empty()) {
                chart.draw_series(LineSeries::new(stretch.iter().copied(), colour.stroke_width(width)))?;
            }
        }
        chart.draw_series(DashedLineSeries::new(reference, 6, 5, INK.stroke_width(1)))?;
        Ok(())
    }
}
