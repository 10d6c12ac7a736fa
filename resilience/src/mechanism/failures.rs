//! The kinds of the failures that a circuit or a policy has seen. Only an attempt that fails comes here.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::base::classify::FailureKind;
use crate::base::failures::{Detail, RecentFailures, Switches};
use crate::runtime::clock::Time;
use crate::runtime::sync::Mutex;

/// The failures that shares are taken of. Each failing key keeps as many.
const KEPT: usize = 32;
const SHOWN_KINDS: usize = 5;
/// Each is a series of a metric. Further kinds count as `other`.
const COUNTED_KINDS: usize = 20;
/// How long a policy's failure is recent. A circuit goes by its `window`.
const POLICY_WINDOW: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    pub at: Time,
    pub text: Option<Arc<str>>,
    pub key: Option<Arc<str>>,
}

/// The latest failures, none of them more than a window older than the last.
#[derive(Default)]
pub(crate) struct FailureLog {
    /// Each with its time, in whole seconds.
    entries: VecDeque<(u32, FailureKind)>,
    text: Option<Arc<str>>,
    key: Option<Arc<str>>,
}

fn seconds(time: Time) -> u32 {
    Duration::from_nanos(time.as_nanos()).as_secs() as u32
}

impl FailureLog {
    pub fn add(&mut self, Failure { kind, at, text, key }: Failure, window: Duration) {
        self.forget_before(at.before(window));
        if self.entries.len() == KEPT {
            self.entries.pop_front();
        }
        // A timeout has no text, and says less than the error before it.
        self.text = text.or(self.text.take().filter(|_| !self.entries.is_empty()));
        self.key = key;
        self.entries.push_back((seconds(at), kind));
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.entries.pop_front_if(|(at, _)| *at < seconds(time)).is_some() {}
    }

    pub fn add_many(&mut self, failure: &Failure, count: u64, window: Duration) {
        (0..count.min(KEPT as u64)).for_each(|_| self.add(failure.clone(), window));
    }

    /// The key stays, since a key's circuit names it when it closes too.
    pub fn clear(&mut self) {
        (self.entries, self.text) = (VecDeque::new(), None);
    }

    pub fn key(&self) -> &Option<Arc<str>> {
        &self.key
    }
}

/// Adds up logs, such as those of a circuit's keys.
#[derive(Default)]
pub(crate) struct FailureSummary {
    counts: Vec<(FailureKind, u64)>,
    latest: u32,
    text: Option<Arc<str>>,
    key: Option<Arc<str>>,
}

impl FailureSummary {
    /// Takes in the failures from `since` on.
    pub fn add(&mut self, log: &FailureLog, since: Time) {
        let recent = || log.entries.iter().filter(|(at, _)| *at >= seconds(since));
        recent().for_each(|(_, kind)| count(&mut self.counts, *kind));
        if let Some((at, _)) = recent().next_back().filter(|(at, _)| *at >= self.latest) {
            (self.latest, self.text, self.key) = (*at, log.text.clone(), log.key.clone());
        }
    }

    pub fn or(self, other: Self) -> Self {
        if self.counts.is_empty() { other } else { self }
    }

    pub fn finish(mut self, switches: &Switches) -> RecentFailures {
        let total: u64 = self.counts.iter().map(|(_, count)| count).sum();
        self.counts.sort_by_key(|(kind, count)| (Reverse(*count), kind.as_str()));
        let shares = self.counts.iter().map(|(kind, count)| (kind.as_str(), *count as f64 / total as f64));
        RecentFailures {
            kinds: shares.take(SHOWN_KINDS).collect(),
            last_error: switches.show(Detail::ErrorText, &self.text),
            last_key: switches.show(Detail::Keys, &self.key),
        }
    }
}

fn count(counts: &mut Vec<(FailureKind, u64)>, kind: FailureKind) {
    match counts.iter_mut().find(|(known, _)| *known == kind) {
        Some((_, count)) => *count += 1,
        None => counts.push((kind, 1)),
    }
}

/// A policy's failures: all of them by kind, and the latest. It allocates at the first.
#[derive(Default)]
pub(crate) struct PolicyFailures(Mutex<Option<Box<Kept>>>);

#[derive(Default)]
struct Kept {
    totals: Vec<(FailureKind, u64)>,
    log: FailureLog,
}

impl PolicyFailures {
    pub fn add(&self, failure: Failure) {
        let mut locked = self.0.lock();
        let Kept { totals, log } = &mut **locked.get_or_insert_default();
        let has_room = totals.len() < COUNTED_KINDS || totals.iter().any(|(known, _)| *known == failure.kind);
        count(totals, if has_room { failure.kind } else { FailureKind::OTHER });
        log.add(failure, POLICY_WINDOW);
    }

    /// In order of kind.
    pub fn totals(&self) -> Vec<(&'static str, u64)> {
        let locked = self.0.lock();
        let totals = locked.iter().flat_map(|kept| &kept.totals);
        let mut totals: Vec<_> = totals.map(|(kind, count)| (kind.as_str(), *count)).collect();
        totals.sort_unstable();
        totals
    }

    pub fn recent(&self, now: Time, switches: &Switches) -> RecentFailures {
        let mut summary = FailureSummary::default();
        self.0.lock().iter().for_each(|kept| summary.add(&kept.log, now.before(POLICY_WINDOW)));
        summary.finish(switches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, ms};

    #[test]
    fn a_failure_without_text_keeps_the_last_one_only_while_that_is_recent() {
        let mut log = FailureLog::default();
        let texts =
            [(0, Some("refused")), (10_000, None), (21_000, None), (21_000, Some("reset"))].map(|(millis, text)| {
                log.add(
                    Failure { kind: FailureKind::TIMEOUT, at: at(millis), text: text.map(Arc::from), key: None },
                    ms(10_000),
                );
                (log.entries.len(), log.text.as_deref().unwrap_or_default().to_owned())
            });
        assert_eq!(texts, [(1, "refused".into()), (2, "refused".into()), (1, String::new()), (2, "reset".into())]);
        log.clear();
        assert_eq!((log.entries.len(), log.text), (0, None));
    }
}
