//! Credits an attempt's outcome to the replica that its body picked.
//!
//! A call that picks has a [`Log`], which is in its frame while its body is polled. The innermost
//! attempt holds the pick. Those around it note it too, so that their own retries avoid that replica.

mod log;

use log::{Log, Tried, address};

use super::call::Call;
use super::context;
use super::settle::Classified;
use crate::base::classify::{Health, Verdict};
use crate::mechanism::replicas::{Outcome, Pick, ReplicaSet, Value};
use crate::runtime::clock::{self, Time};
use crate::runtime::spares::Spares;

/// Empty unless the call's body has picked. Dropping it releases the replicas' load.
#[derive(Default)]
pub(super) struct Picks(Option<Box<Log>>);

thread_local! {
    static SPARE_LOGS: Spares<Log, 1_024> = const { Spares::new() };
}

/// A replica's value. Its load is left in `unclaimed` if no attempt is there to hold that. `None` if the set is empty.
#[inline]
pub(crate) fn pick(set: &ReplicaSet, unclaimed: &mut Option<Pick>) -> Option<Value> {
    match context::lone_attempt() {
        Some(attempt) => first_pick(set, attempt),
        None => any_pick(set, unclaimed),
    }
}

/// The usual one: that of a call which is not nested, and has tried nothing.
fn first_pick(set: &ReplicaSet, attempt: u32) -> Option<Value> {
    let mut log = Spares::take(&SPARE_LOGS);
    let value = set.choose(&[], true, |pick| log.begin(attempt, pick));
    context::keep_first_picks(Picks(Some(log)));
    value
}

fn any_pick(set: &ReplicaSet, unclaimed: &mut Option<Pick>) -> Option<Value> {
    let (mut attempts, mut tried) = (0, Tried::default());
    context::for_each_attempt(|attempt, picks| {
        // The other calls in an enclosing attempt are not tries of this one.
        let except = (attempts > 0).then_some(attempt);
        picks.0.iter().for_each(|log| log.list_tried(address(set), except, &mut tried));
        attempts += 1;
    });
    let value = set.choose(tried.ids(), attempts > 0, |pick| *unclaimed = Some(pick))?;
    let for_outer = unclaimed.as_ref().filter(|_| attempts > 1).map(|pick| (pick.id(), pick.set().clone()));
    let mut displaced = None;
    context::for_each_attempt(|attempt, picks| {
        let log = picks.0.get_or_insert_with(|| Spares::take(&SPARE_LOGS));
        match unclaimed.take() {
            Some(pick) => displaced = log.add(attempt, pick),
            None => for_outer.iter().for_each(|(replica, set)| log.add_nested(attempt, *replica, set)),
        }
    });
    displaced.into_iter().for_each(|pick| pick.settle(Outcome::Unanswered));
    Some(value)
}

impl Picks {
    pub const NONE: Self = Self(None);

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The call's only attempt has succeeded. `soon` is [`clock::soon`], if that has been read, and is set if it is now.
    #[inline(always)]
    pub fn succeed(&mut self, soon: &mut Option<Time>) {
        if let Some(log) = self.0.take() {
            *soon = Some(end_answered(log, *soon));
        }
    }

    /// Takes an attempt's verdict, and returns the one that its policy is to act on. If the attempt `flows`, this is only
    /// the first part of its result.
    pub fn settle(&mut self, attempt: u32, verdict: Verdict, flows: bool) -> Verdict {
        let outcome = match verdict.health() {
            Health::Success => Outcome::Success,
            Health::PermanentError => Outcome::PermanentError,
            // A replica that sheds its load or has conflicts must not be sent more for answering so soon.
            _ if verdict.is_trouble() => Outcome::Failure,
            _ => Outcome::Unanswered,
        };
        self.settle_as(attempt, outcome, verdict, flows)
    }

    fn settle_as(&mut self, attempt: u32, outcome: Outcome, mut verdict: Verdict, flows: bool) -> Verdict {
        let Some(log) = self.0.as_deref_mut() else { return verdict };
        if verdict.health().is_answer() {
            tell_of_answer(log, attempt);
        }
        log.settle(attempt, outcome, flows);
        log.is_covered = outcome == Outcome::Failure && log.can_go_elsewhere(attempt);
        if outcome == Outcome::Failure {
            log.release(attempt);
        }
        if verdict.is_trouble() {
            verdict.hint = log.hint_after(verdict.hint);
        }
        if log.is_covered { verdict.excused() } else { verdict }
    }

    /// Whether the last attempt failed, and a healthy replica is left to try.
    pub fn is_covered(&self) -> bool {
        self.0.as_ref().is_some_and(|log| log.is_covered)
    }

    /// Whether this attempt waits for a replica, and a healthy one is left to try.
    pub fn can_go_elsewhere(&self, attempt: u32) -> bool {
        self.0.as_ref().is_some_and(|log| log.can_go_elsewhere(attempt))
    }

    /// The attempt may never end, so its replica hears of it now.
    pub fn note_stall(&mut self, attempt: u32) {
        self.0.iter_mut().for_each(|log| log.note_stall(attempt));
    }
}

#[inline(never)]
fn end_answered(mut log: Box<Log>, soon: Option<Time>) -> Time {
    tell_of_answer(&log, 1);
    let soon = soon.unwrap_or_else(clock::soon);
    log.clear(Outcome::Success, soon);
    Spares::give_back(&SPARE_LOGS, log);
    soon
}

#[cold]
fn end_unanswered(mut log: Box<Log>) {
    log.clear(Outcome::Unanswered, clock::soon());
    Spares::give_back(&SPARE_LOGS, log);
}

/// Tells the attempts around the call that the sets which this one picked from have answered.
#[inline(always)]
fn tell_of_answer(log: &Log, attempt: u32) {
    if context::is_in_use() {
        context::for_each_attempt(|outer, picks| {
            let Some(around) = &mut picks.0 else { return };
            log.sets(attempt).for_each(|set| around.forget_nested(outer, set));
        });
    }
}

impl Drop for Picks {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(log) = self.0.take() {
            end_unanswered(log);
        }
    }
}

impl Call {
    /// As [`Picks::settle`], for the call's attempt.
    #[inline]
    pub(super) fn credit_replicas(&mut self, classified: Classified) -> Classified {
        if self.picks.is_empty() {
            return classified;
        }
        let (Classified { verdict, rejection, .. }, number) = (classified, self.attempt.number);
        let verdict = if rejection.is_some() && !verdict.is_failure() {
            // Its time ran out, but not through the replica's fault.
            self.picks.settle_as(number, Outcome::Unanswered, verdict, false)
        } else {
            self.picks.settle(number, verdict, self.begins_streaming(classified))
        };
        Classified { verdict, ..classified }
    }
}
