//! What `opentelemetry` and `metrics` both need: a memory of each counter's series.

use std::collections::HashMap;

use super::table::Metric;
use crate::registry::Snapshot;

/// The removed series of one counter that are remembered, in case they come back.
pub(super) const MOST_GONE: usize = 100_000;

/// Follows one counter's series, by the values of their labels. A policy that is removed and defined again may count
/// from zero or go on from where it was, and neither backend can tell which.
#[derive(Default)]
pub(super) struct SeriesHistory {
    current: HashMap<Vec<String>, Count>,
    gone: HashMap<Vec<String>, Count>,
}

#[derive(Default)]
pub(super) struct Count {
    last: u64,
    counters_id: Option<u64>,
    /// Since the last reading.
    #[cfg_attr(not(feature = "metrics"), expect(dead_code, reason = "OpenTelemetry takes totals"))]
    pub growth: u64,
    /// All the growth since the series appeared or came back.
    pub total: u64,
}

impl SeriesHistory {
    pub fn read(&mut self, metric: &Metric<u64>, snapshot: &Snapshot, mut visit: impl FnMut(&[&str], &Count)) {
        let mut earlier = std::mem::take(&mut self.current);
        let of_policy = metric.labels.first() == Some(&"policy");
        (metric.read)(snapshot, &mut |values, value| {
            let key = owned(values);
            let revived = || self.gone.remove(&key).map(|count| Count { total: 0, ..count });
            let before = earlier.remove(&key).or_else(revived).unwrap_or_default();
            let counters_id =
                of_policy.then(|| snapshot.policy(values[0])).flatten().map(|policy| policy.totals.counters_id);
            let growth = value.checked_sub(before.last).filter(|_| counters_id == before.counters_id).unwrap_or(value);
            let count = Count { last: value, counters_id, growth, total: before.total + growth };
            visit(values, &count);
            self.current.insert(key, count);
        });
        if self.gone.len() + earlier.len() > MOST_GONE {
            self.gone.clear();
        }
        self.gone.extend(earlier.into_iter().take(MOST_GONE));
    }
}

pub(super) fn owned(values: &[&str]) -> Vec<String> {
    values.iter().map(|&value| value.to_owned()).collect()
}
