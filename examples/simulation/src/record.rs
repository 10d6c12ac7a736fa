//! What happened in a run, second by second.

use std::ops::Range;
use std::time::Duration;

/// One second. A call belongs to the second in which it arrived, and an attempt to that in which it was sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Second {
    /// The calls that arrived.
    pub offered: usize,
    /// Those of them whose priority was `High`.
    pub high: usize,
    /// Those of these that were served.
    pub high_served: usize,
    /// The requests that reached the server.
    pub attempts: usize,
    /// The calls that our bulkhead refused.
    pub shed: usize,
    /// The milliseconds from arrival to answer of each call that was served, with every queue and retry.
    pub latencies: Vec<f32>,
    /// The bulkhead's limit when the first call arrived, or 0.
    pub limit: u32,
}

/// A whole run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// Its seconds, in order.
    pub seconds: Vec<Second>,
    /// The calls that the best possible client would have served.
    pub servable: f64,
    /// The requests that were refused, never answered, or answered after their caller had left.
    pub wasted: usize,
    /// How often our circuit opened.
    pub openings: usize,
}

impl Second {
    /// The calls that got the right answer, which may be "not found".
    pub fn served(&self) -> usize {
        self.latencies.len()
    }
}

impl Record {
    /// Notes a request, which is wasted until it is answered.
    pub(crate) fn sent(&mut self, now: Duration) {
        self.wasted += 1;
        if let Some(second) = self.seconds.get_mut(now.as_secs() as usize) {
            second.attempts += 1;
        }
    }

    pub(crate) fn answered(&mut self) {
        self.wasted -= 1;
    }

    /// All of its seconds.
    pub fn whole(&self) -> Range<usize> {
        0..self.seconds.len()
    }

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
}
