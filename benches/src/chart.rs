//! The main works as an SVG bar chart.

use std::fmt::Write;

use crate::contender::Contender;
use crate::timing::{MODES, Times};
use crate::work::Work;

const CHARTED: [&str; 3] = ["standard stack", "full", "closed circuit"];
const LABELS: f64 = 150.0;
const COLUMN: f64 = 170.0;
const LONGEST_BAR: f64 = 120.0;
const ROW: f64 = 20.0;

#[derive(Default)]
pub struct Chart {
    shapes: String,
    rows: usize,
}

impl Chart {
    /// Adds our contenders, which come first, and the peer that is fastest in each mode. Each cell has its own scale.
    pub fn add(&mut self, work: &Work, contenders: &[Contender], times: &[Times], ours: usize) {
        if !CHARTED.contains(&work.name) {
            return;
        }
        let peer: Times =
            std::array::from_fn(|mode| times[ours..].iter().map(|t| t[mode]).fold(f64::INFINITY, f64::min));
        self.rows += 1;
        self.text(10.0, &format!(r#"<tspan font-weight="bold">{}</tspan>"#, work.name));
        let ours = contenders.iter().zip(times).take(ours).map(|(contender, times)| (contender.name, times, "#1a7f5a"));
        for (name, times, colour) in ours.chain([("fastest peer", &peer, "#9aa0a6")]) {
            self.rows += 1;
            self.text(22.0, name);
            for (mode, nanos) in times.iter().enumerate() {
                let (x, y, width) =
                    (LABELS + COLUMN * mode as f64, self.baseline() - 12.0, LONGEST_BAR * nanos / peer[mode]);
                let _ =
                    writeln!(self.shapes, r#"<rect x="{x}" y="{y}" width="{width:.1}" height="15" fill="{colour}"/>"#);
                self.text(x + width + 5.0, &format!("{nanos:.0}"));
            }
        }
    }

    pub fn svg(mut self) -> String {
        let (width, height) = (LABELS + COLUMN * MODES.len() as f64, self.baseline() + 12.0);
        self.rows = 0;
        self.text(10.0, "ns per call");
        MODES.iter().enumerate().for_each(|(index, mode)| self.text(LABELS + COLUMN * index as f64, mode.name));
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" \
             font-size=\"13\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            self.shapes
        )
    }

    fn baseline(&self) -> f64 {
        ROW * (self.rows + 1) as f64
    }

    fn text(&mut self, x: f64, text: &str) {
        let _ = writeln!(self.shapes, r#"<text x="{x:.1}" y="{}">{text}</text>"#, self.baseline());
    }
}
