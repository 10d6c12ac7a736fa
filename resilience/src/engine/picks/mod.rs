//! Credits an attempt's outcome to the replica that its body picked.
//!
//! A call that picks has a [`Log`], which it lends to the thread while its body is polled (`loans.rs`). The innermost
//! attempt holds the pick. Those around it note it too, so that their own retries avoid that replica.

mod loans;
mod log;

use log::{Log, Tried, address};

use super::attempt::State;
use super::call::Call;
use super::context;
use super::settle::Classified;
use crate::base::classify::{Health, Verdict};
use crate::mechanism::replicas::{Outcome, Pick, ReplicaSet, Value};

/// Empty unless the call's body has picked. Dropping it releases the replicas' load.
#[derive(Default)]
pub(super) struct Picks(Option<Box<Log>>);

/// A replica's value, with its load if no attempt is there to hold that. `None` if the set is empty.
#[inline]
pub(crate) fn pick(set: &ReplicaSet) -> Option<(Value, Option<Pick>)> {
    let mut only_attempt = None;
    if context::depth() == 1 && !loans::any() {
        context::for_each_attempt(|_, attempt| only_attempt = Some(attempt));
    }
    match only_attempt {
        Some(attempt) => Some((first_pick(set, attempt)?, None)),
        None => any_pick(set),
    }
}

/// The usual one: that of a call which is not nested, and has tried nothing.
fn first_pick(set: &ReplicaSet, attempt: u32) -> Option<Value> {
    let (pick, value) = set.choose(&[], true)?;
    loans::with_new_log(1, |log| log.push(attempt, pick));
    Some(value)
}

fn any_pick(set: &ReplicaSet) -> Option<(Value, Option<Pick>)> {
    let (mut innermost, mut is_nested, mut tried) = (None, false, None);
    context::for_each_attempt(|depth, attempt| {
        is_nested = innermost.is_some();
        innermost.get_or_insert((depth, attempt));
        // The other calls in an enclosing attempt are not tries of this one.
        let except = is_nested.then_some(attempt);
        loans::with_log(depth, |log| log.list_tried(address(set), except, tried.get_or_insert_default()));
    });
    let (pick, value) = set.choose(tried.as_ref().map_or(&[], Tried::ids), innermost.is_some())?;
    let Some((own_depth, attempt)) = innermost else { return Some((value, Some(pick))) };
    if is_nested {
        context::for_each_attempt(|depth, attempt| {
            (depth < own_depth).then(|| loans::with_new_log(depth, |log| log.add_nested(attempt, &pick)));
        });
    }
    if let Some(displaced) = loans::with_new_log(own_depth, |log| log.add(attempt, pick)).flatten() {
        displaced.settle(Outcome::Unanswered);
    }
    Some((value, None))
}

impl Picks {
    /// Runs `enter`, which polls the body in a frame of its own, and keeps what that picks, even if it panics.
    #[inline(always)]
    pub fn lend<R>(&mut self, enter: impl FnOnce() -> R) -> R {
        struct Lent<'a>(&'a mut Picks);
        impl Drop for Lent<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                if loans::any() {
                    self.0.take_back();
                }
            }
        }

        if self.0.is_some() {
            self.hand_over();
        }
        let _lent = Lent(self);
        enter()
    }

    #[cold]
    fn hand_over(&mut self) {
        loans::lend(context::depth() + 1, &mut self.0);
    }

    #[inline(never)]
    fn take_back(&mut self) {
        loans::take_back(context::depth() + 1, &mut self.0);
    }

    /// The call's only attempt has succeeded.
    #[inline(always)]
    pub fn succeed(&mut self) {
        if self.0.is_some() {
            self.end_answered();
        }
    }

    #[inline(never)]
    fn end_answered(&mut self) {
        self.0.iter().for_each(|log| tell_of_answer(log, 1));
        self.end(Outcome::Success);
    }

    #[cold]
    fn end_unanswered(&mut self) {
        self.end(Outcome::Unanswered);
    }

    #[inline(always)]
    fn end(&mut self, outcome: Outcome) {
        let Some(mut log) = self.0.take() else { return };
        log.clear(outcome);
        loans::recycle(log);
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

/// Tells the attempts around the call that the sets which this one picked from have answered.
#[inline]
fn tell_of_answer(log: &Log, attempt: u32) {
    if loans::any() {
        context::for_each_attempt(|depth, outer| {
            loans::with_log(depth, |around| log.sets(attempt).for_each(|set| around.forget_nested(outer, set)));
        });
    }
}

impl Drop for Picks {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.end_unanswered();
        }
    }
}

impl Call {
    /// As [`Picks::settle`], for the call's attempt.
    pub(super) fn credit_replicas(&mut self, classified: Classified) -> Classified {
        let (Classified { verdict, rejection, is_error }, number) = (classified, self.attempt.number);
        let begins_stream = self.params.streaming.is_some() && matches!(self.attempt.state, State::Running(_));
        let verdict = if rejection.is_some() && !verdict.is_failure() {
            // Its time ran out, but not through the replica's fault.
            self.picks.settle_as(number, Outcome::Unanswered, verdict, false)
        } else {
            self.picks.settle(number, verdict, begins_stream && verdict.is_success() && !is_error)
        };
        Classified { verdict, ..classified }
    }
}
