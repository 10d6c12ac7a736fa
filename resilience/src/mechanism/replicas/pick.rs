//! One attempt on one replica.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::ReplicaSet;
use super::replica::{Replica, ReplicaId};
use crate::mechanism::circuit::Ticket;
use crate::runtime::clock::{self, Time};

/// It counts towards its replica's load until it is dropped.
pub(crate) struct Pick {
    pub(super) replica: Arc<Replica>,
    pub(super) probe: Option<Ticket>,
    pub(super) started: Time,
}

/// How an attempt ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Success,
    PermanentError,
    Failure,
    /// An attempt that started later was answered first.
    Overtaken,
    /// It was given up, which says only that an answer would have taken longer.
    Unanswered,
}

/// What an outcome says of a replica.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sign {
    Good,
    /// A permanent error that came sooner than successes do.
    QuickError,
    Slow,
    Failed,
    Nothing,
}

impl Pick {
    #[inline]
    pub(super) fn new(replica: &Arc<Replica>, probe: Option<Ticket>, started: Time) -> Self {
        replica.attempts.fetch_add(1, Ordering::Relaxed);
        Self { replica: replica.clone(), probe, started }
    }

    #[inline]
    pub fn id(&self) -> ReplicaId {
        self.replica.id()
    }

    #[inline]
    pub fn set(&self) -> &Weak<ReplicaSet> {
        &self.replica.common.set
    }

    /// Tells the replica how the attempt went. A stream that has begun well may still fail.
    #[inline(never)]
    pub fn settle(&self, outcome: Outcome) {
        self.settle_at(outcome, clock::soon());
    }

    /// As [`settle`](Self::settle), for a caller that has read [`clock::soon`], and whose outcome is a constant.
    #[inline(always)]
    pub fn settle_at(&self, outcome: Outcome, soon: Time) {
        let Replica { record, common, .. } = &*self.replica;
        let waited = soon.as_nanos().saturating_sub(self.started.as_nanos()) as i64 as f32;
        let is_long = common.latency.is_far_below(waited);
        let sign = match outcome {
            Outcome::Failure => Sign::Failed,
            Outcome::Overtaken => Sign::Slow,
            Outcome::Unanswered if is_long => Sign::Slow,
            Outcome::Unanswered => Sign::Nothing,
            // The order says which is wanted, however long it takes.
            _ if is_long && !common.is_in_order() && common.latency.padded() > 0.0 => Sign::Slow,
            Outcome::PermanentError if 2.0 * waited < common.latency.padded() => Sign::QuickError,
            Outcome::PermanentError | Outcome::Success => Sign::Good,
        };
        if sign == Sign::Failed {
            self.replica.failures.fetch_add(1, Ordering::Relaxed);
        }
        if sign != Sign::Good && self.replica.has_changed_since(self.started) {
            return;
        }
        if outcome == Outcome::Success {
            record.latency.add(waited, 8);
            // One slow replica must not move the measure by which it is slow.
            common.latency.add(if sign == Sign::Slow { common.latency.slow_after() } else { waited }, 64);
        }
        if !matches!(outcome, Outcome::Overtaken | Outcome::Unanswered) {
            record.failures.add(sign == Sign::Failed);
            record.errors.add(outcome != Outcome::Success && sign != Sign::Slow);
        }
        let (is_bad, is_late) = (matches!(sign, Sign::Slow | Sign::Failed), is_long && !common.is_in_order());
        let is_straggler = is_bad && is_late && record.note_late(self.started);
        match sign {
            Sign::Good => {
                record.note_prompt_answer(self.started);
                record.slow.add(false);
            }
            Sign::Slow if is_straggler => record.slow.add_old(),
            Sign::Slow => record.slow.add(true),
            _ => {}
        }
        if self.probe.is_some() || (is_bad && !(is_late && record.may_be_draining())) {
            self.review(sign);
        }
    }
}
