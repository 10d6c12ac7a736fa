//! Feeds latency to a backend whose histograms take single measurements, as `opentelemetry`'s and `metrics`' do.
//!
//! It does so when the backend is read, so that no exporter's code runs in a call. Each call that has ended since the last
//! reading is given as the mean of those in its bucket, which keeps the count, the sum and each bucket exact.

use std::collections::HashMap;

use super::LATENCY_BUCKETS;
use super::series_history::MOST_GONE;
use crate::mechanism::latency::BUCKETS;
use crate::registry::Snapshot;

/// By the id of each policy's counters, which a policy keeps if it is removed and comes back with its counts.
#[derive(Default)]
pub(super) struct LatencyFeed(HashMap<u64, [Given; BUCKETS]>);

#[derive(Clone, Copy, Default)]
struct Given {
    calls: u64,
    micros: u64,
}

impl LatencyFeed {
    /// `record` takes a policy's name, a time in seconds, and the number of calls that are to have it.
    pub fn feed(&mut self, snapshot: &Snapshot, mut record: impl FnMut(&str, f64, u64)) {
        let mut gone = std::mem::take(&mut self.0);
        for policy in &snapshot.policies {
            let Some(latency) = &policy.latency else { continue };
            let mut buckets = gone.remove(&policy.totals.counters_id).unwrap_or_default();
            for (index, (given, (_, calls))) in buckets.iter_mut().zip(latency.buckets()).enumerate() {
                let new = calls.saturating_sub(given.calls);
                let micros = latency.micros[index].saturating_sub(given.micros);
                // A call that ends during a snapshot may be in the count and not yet in the sum, or the reverse.
                let least = index.checked_sub(1).map_or(0.0, |below| LATENCY_BUCKETS[below].next_up());
                let most = LATENCY_BUCKETS.get(index).copied().unwrap_or(f64::MAX);
                let mean = (micros as f64 / new.max(1) as f64 / 1e6).clamp(least, most);
                // The first is given even if it is empty, so that the series is there from the start.
                if new > 0 || index == 0 {
                    record(&policy.name, mean, new);
                }
                given.calls += new;
                given.micros += (mean * 1e6 * new as f64).round() as u64;
            }
            self.0.insert(policy.totals.counters_id, buckets);
        }
        if gone.len() <= MOST_GONE / BUCKETS {
            self.0.extend(gone);
        }
    }
}
