//! What happened in a run, second by second.

use std::ops::Range;

/// One second. A call belongs to the second in which it arrived, and an attempt to that in which it was sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Second {
    /// The calls that arrived.
    pub offered: usize,
    /// The requests that reached the server.
    pub attempts: usize,
    /// The calls that a bulkhead refused.
    pub shed: usize,
    /// The milliseconds from arrival to answer of each call that succeeded, with every queue and retry.
    pub latencies: Vec<f32>,
    /// The bulkhead's limit at the start of the second, or 0.
    pub limit: u32,
}

/// A whole run.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Its seconds, in order.
    pub seconds: Vec<Second>,
    /// How often a circuit opened.
    pub openings: usize,
}

impl Second {
    /// The calls that succeeded.
    pub fn served(&self) -> usize {
        self.latencies.len()
    }
}

impl Record {
    /// The sum of `count` over some seconds.
    pub fn sum(&self, span: Range<usize>, count: fn(&Second) -> usize) -> f64 {
        self.seconds[span].iter().map(count).sum::<usize>() as f64
    }

    /// That sum as a percentage of the calls offered.
    pub fn percent(&self, span: Range<usize>, count: fn(&Second) -> usize) -> f64 {
        100.0 * self.sum(span.clone(), count) / self.sum(span, |second| second.offered)
    }

    /// The latency in milliseconds within which this share of the served calls ended, or NaN if none was served.
    pub fn quantile(&self, span: Range<usize>, share: f64) -> f64 {
        let mut latencies: Vec<f32> = self.seconds[span].iter().flat_map(|second| &second.latencies).copied().collect();
        if latencies.is_empty() {
            return f64::NAN;
        }
        let rank = ((latencies.len() - 1) as f64 * share).round() as usize;
        f64::from(*latencies.select_nth_unstable_by(rank, f32::total_cmp).1)
    }

    /// The seconds after `from` until 95% of the calls succeed in every second that is left. Infinite unless that
    /// holds for the last ten.
    pub fn recovery(&self, from: usize) -> f64 {
        let after = &self.seconds[from..];
        let bad = after.iter().rposition(|second| second.served() * 100 < second.offered * 95);
        let seconds = bad.map_or(0, |last| last + 1);
        if seconds + 10 > after.len() { f64::INFINITY } else { seconds as f64 }
    }
}
