//! What comes after an attempt. It reads no clock, takes no lock and counts nothing.

use std::time::Duration;

use crate::base::classify::Verdict;
use crate::mechanism::counters::StopReason;
use crate::runtime::clock::Time;

/// Whether the operation may be sent again. The strictest is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Repeat {
    Always,
    /// Only after a failure that is known not to have reached the dependency.
    IfNotSent,
    Never,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Trigger {
    Ended(Verdict),
    HedgeDue,
    /// A backoff is over, and the budget or the circuit has stopped the retry.
    HeldBack(StopReason),
}

/// What the circuit would say to another attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    Admits,
    /// It is in a break that ends within the rest of the backoff.
    AdmitsLater,
    /// It is in a break, and the call has the patience to wait for its turn.
    IsWaitedFor,
    Blocks,
}

/// What bears on another attempt.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    /// How many more retries or hedges `max` allows.
    pub attempts_left: u32,
    pub repeat: Repeat,
    pub circuit: Gate,
    pub budget_left: bool,
    /// Whether the call can wait without a retry being sure to follow.
    pub can_hold_back: bool,
    /// The backoff, which is zero for a hedge. `None` if the server has asked for a longer wait than there can be.
    pub wait: Option<Duration>,
    pub now: Time,
    pub deadline: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    StartAfter(Duration),
    /// Keep the outcome, and ask again after this wait.
    HoldBack(Duration),
    /// Start nothing, and leave the result to the attempts that are still running.
    AwaitOthers,
    /// End the call with this outcome. There is a reason if the outcome could have been retried.
    Finish(Option<StopReason>),
}

/// `facts` are asked for only if they matter, and are `None` for a policy that has neither retries nor hedges.
#[inline]
pub(super) fn decide(trigger: Trigger, others_running: bool, facts: impl FnOnce() -> Option<Facts>) -> Next {
    let stop = |reason| if others_running { Next::AwaitOthers } else { Next::Finish(reason) };
    let not_sent = match trigger {
        Trigger::Ended(verdict) if verdict.is_retryable() => verdict.not_sent,
        // A refusal, ours or a nested policy's, says nothing of how the other attempts will fare.
        Trigger::Ended(verdict) if verdict.is_refusal() => return stop(None),
        Trigger::Ended(_) => return Next::Finish(None),
        Trigger::HedgeDue => false,
        Trigger::HeldBack(_) => true,
    };
    let Some(facts) = facts() else { return stop(None) };
    let may_repeat = facts.repeat == Repeat::Always || (facts.repeat == Repeat::IfNotSent && not_sent);
    let (exhausted, can_hold_back) = match trigger {
        Trigger::HeldBack(reason) => (reason, true),
        _ => (StopReason::Exhausted, facts.can_hold_back),
    };
    stop(Some(match facts.wait {
        _ if facts.attempts_left == 0 => exhausted,
        _ if !may_repeat => StopReason::NotRepeatable,
        _ if facts.circuit == Gate::Blocks => StopReason::CircuitOpen,
        _ if facts.circuit == Gate::AdmitsLater && !can_hold_back => StopReason::CircuitOpen,
        _ if !facts.budget_left && !can_hold_back && facts.circuit != Gate::IsWaitedFor => StopReason::Budget,
        None => StopReason::Hint,
        Some(wait) if facts.deadline.is_some_and(|deadline| facts.now + wait >= deadline) => StopReason::Deadline,
        Some(wait) if facts.circuit == Gate::Admits && facts.budget_left => return Next::StartAfter(wait),
        Some(wait) => return Next::HoldBack(wait),
    }))
}

#[cfg(test)]
mod tests {
    use super::Next::{AwaitOthers, Finish, HoldBack, StartAfter};
    use super::Trigger::{Ended, HedgeDue, HeldBack};
    use super::*;

    const WAIT: Duration = Duration::from_millis(100);
    const FAILED: Trigger = Ended(Verdict::transient());
    const CLEAR: Facts = Facts {
        attempts_left: 1,
        repeat: Repeat::Always,
        circuit: Gate::Admits,
        budget_left: true,
        can_hold_back: false,
        wait: Some(WAIT),
        now: Time::MIN,
        deadline: None,
    };

    /// What comes next for a lone attempt, and beside others.
    fn next(trigger: Trigger, facts: Option<Facts>) -> [Next; 2] {
        [false, true].map(|others_running| decide(trigger, others_running, || facts))
    }

    #[test]
    fn the_verdict_says_whether_another_attempt_is_wanted_and_whether_it_beats_the_others() {
        for (trigger, expected) in [
            (Ended(Verdict::success()), [Finish(None); 2]),
            (Ended(Verdict::permanent()), [Finish(None); 2]),
            (Ended(Verdict::fatal()), [Finish(None); 2]),
            (Ended(Verdict::refused()), [Finish(None), AwaitOthers]),
            (Ended(Verdict::conflict()), [StartAfter(WAIT); 2]),
            (FAILED, [StartAfter(WAIT); 2]),
            (HedgeDue, [StartAfter(WAIT); 2]),
        ] {
            assert_eq!(next(trigger, Some(CLEAR)), expected, "{trigger:?}");
        }
        assert_eq!(next(FAILED, None), [Finish(None), AwaitOthers]);
    }

    #[test]
    fn each_obstacle_is_the_reason_until_a_weightier_one_joins_it() {
        type Obstacle = fn(&mut Facts);
        let obstacles: [(Obstacle, StopReason); 6] = [
            (|facts| facts.deadline = Some(facts.now + WAIT), StopReason::Deadline),
            (|facts| facts.wait = None, StopReason::Hint),
            (|facts| facts.budget_left = false, StopReason::Budget),
            (|facts| facts.circuit = Gate::Blocks, StopReason::CircuitOpen),
            (|facts| facts.repeat = Repeat::Never, StopReason::NotRepeatable),
            (|facts| facts.attempts_left = 0, StopReason::Exhausted),
        ];
        let mut together = CLEAR;
        for (add, reason) in obstacles {
            let mut alone = CLEAR;
            add(&mut alone);
            add(&mut together);
            for (trigger, facts) in [(FAILED, alone), (FAILED, together), (HedgeDue, alone)] {
                assert_eq!(next(trigger, Some(facts)), [Finish(Some(reason)), AwaitOthers]);
            }
        }
    }

    #[test]
    fn the_budget_or_a_short_break_holds_back_the_retry_of_a_call_that_can_wait() {
        for (facts, reason) in [
            (Facts { budget_left: false, ..CLEAR }, StopReason::Budget),
            (Facts { circuit: Gate::AdmitsLater, ..CLEAR }, StopReason::CircuitOpen),
        ] {
            let patient = Facts { can_hold_back: true, ..facts };
            assert_eq!(next(FAILED, Some(facts))[0], Finish(Some(reason)));
            assert_eq!(next(FAILED, Some(patient))[0], HoldBack(WAIT));
            assert_eq!(next(HeldBack(reason), Some(facts))[0], HoldBack(WAIT));
            assert_eq!(next(HeldBack(reason), Some(Facts { attempts_left: 0, ..facts }))[0], Finish(Some(reason)));
            let blocked = Facts { circuit: Gate::Blocks, ..patient };
            assert_eq!(next(FAILED, Some(blocked))[0], Finish(Some(StopReason::CircuitOpen)));
        }
    }

    #[test]
    fn a_patient_call_waits_for_the_circuit_whatever_it_can_keep_and_whatever_the_budget() {
        let facts = Facts { circuit: Gate::IsWaitedFor, budget_left: false, ..CLEAR };
        assert_eq!(next(FAILED, Some(facts))[0], HoldBack(WAIT));
    }

    #[test]
    fn a_wait_may_end_just_before_the_deadline() {
        let deadline = Some(CLEAR.now + WAIT + Duration::from_nanos(1));
        assert_eq!(next(FAILED, Some(Facts { deadline, ..CLEAR }))[0], StartAfter(WAIT));
    }

    #[test]
    fn what_is_not_safe_to_repeat_is_repeated_only_if_it_was_not_sent() {
        let (not_sent, stopped) = (Ended(Verdict::transient().not_sent()), Finish(Some(StopReason::NotRepeatable)));
        for (repeat, trigger, expected) in [
            (Repeat::IfNotSent, not_sent, StartAfter(WAIT)),
            (Repeat::IfNotSent, FAILED, stopped),
            (Repeat::IfNotSent, HedgeDue, stopped),
            (Repeat::Never, not_sent, stopped),
        ] {
            assert_eq!(next(trigger, Some(Facts { repeat, ..CLEAR }))[0], expected, "{repeat:?}, {trigger:?}");
        }
    }
}
