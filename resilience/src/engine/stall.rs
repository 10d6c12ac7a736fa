//! Notices an attempt that hangs, with no timeout set.
//!
//! An attempt under a circuit sets a lazy alarm when its body first has to wait. Nearly all end before it rings. One that
//! does not is woken now and then by other calls, and tells its circuit how long it has had no answer. If it stalls, it
//! tells its bulkhead too, which may cut it short. An attempt that nobody polls says nothing, and so is held against
//! nobody.

use std::num::NonZeroU32;
use std::task::Waker;
use std::time::Duration;

use super::call::Call;
use super::decide::Repeat;
use crate::mechanism::bulkhead::{OLD_AFTER, StallId};
use crate::mechanism::circuit::{CircuitBreaker, Ticket, Unanswered};
use crate::options::StallAfter;
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::{LazyAlarm, LazyAlarms};

const FIRST_LOOK: Duration = Duration::from_millis(250);
const LEAST_LEARNED_STALL: Duration = Duration::from_secs(5);
/// The coarse clock cannot tell much less.
const LEAST_OVERDUE: Duration = Duration::from_millis(25);

/// Its times are those of [`clock::soon`].
#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub since: Time,
    alarm: LazyAlarm,
    /// The rest of its [`StallId`], once its bulkhead has listed it.
    listed: Option<NonZeroU32>,
    has_reported: bool,
}

struct Limits {
    overdue_after: Duration,
    /// `None` while there has been no answer, and nothing else says how long one may take.
    stall_after: Option<Duration>,
    old_after: Duration,
}

impl Call {
    #[inline]
    pub(super) fn lazy_alarms(&self) -> &LazyAlarms {
        &self.plan().policy_state.context.lazy_alarms
    }

    /// The body has to wait. Says whether the attempt has been cut short for another that needs its slot.
    #[inline(always)]
    pub(super) fn watch_for_stall(&mut self, waker: &Waker) -> bool {
        if self.attempt.watch.is_some() {
            return self.look_again(waker);
        }
        if self.params.circuit().is_some_and(CircuitBreaker::notices_stalls) {
            let (alarms, now) = (self.lazy_alarms(), clock::soon());
            alarms.ring_due(now);
            let alarm = alarms.set(now + FIRST_LOOK, waker);
            self.attempt.watch = Some(Watch { since: now, alarm, listed: None, has_reported: false });
        }
        false
    }

    fn look_again(&mut self, waker: &Waker) -> bool {
        let Some(mut watch) = self.attempt.watch else { return false };
        let has_rung = self.lazy_alarms().has_rung(watch.alarm, Some(waker));
        if !has_rung && watch.listed.is_none() {
            return false;
        }
        let now = clock::soon();
        let (waited, limits) = (now.since(watch.since), self.limits());
        if has_rung {
            if !self.history.caller_is_slow {
                self.report(&mut watch, waited, &limits);
            }
            self.lazy_alarms().cancel(watch.alarm);
            watch.alarm = self.lazy_alarms().set(watch.since + limits.next_look(waited), waker);
        }
        let mut is_cut = false;
        if let Some(bulkhead) = self.params.bulkhead().filter(|_| self.attempt.permits.slot.is_some()) {
            let is_stalled = waited >= limits.stall_after.unwrap_or(limits.old_after);
            if is_stalled && watch.listed.is_none() {
                let name = self.plan().states.bulkhead.as_ref().map(|binding| &binding.name);
                watch.listed = name.map(|name| bulkhead.list_stalled(watch.since, name).1);
            }
            let is_expendable = waited >= limits.old_after || self.attempt.permits.ticket.is_some_and(Ticket::is_probe);
            let may_cut = is_stalled && limits.stall_after.is_some() && is_expendable && self.may_retry();
            is_cut = watch.listed.is_some_and(|id| bulkhead.offer(StallId(watch.since, id), may_cut.then_some(waker)));
        }
        self.attempt.watch = Some(watch);
        self.history.cuts = self.history.cuts.saturating_add(is_cut.into());
        self.history.has_probed |= is_cut;
        is_cut
    }

    fn may_retry(&self) -> bool {
        self.has_retries_left() && self.repeat() == Repeat::Always
    }

    fn limits(&self) -> Limits {
        let (plan, slowest) = (self.plan(), self.plan().policy_state.slowest_answer.get());
        let has_answered = plan.policy_state.counters.answers() > 0;
        let learned = || has_answered.then(|| slowest.saturating_mul(10).max(LEAST_LEARNED_STALL));
        let stall_after = match self.params.circuit().map(CircuitBreaker::stall_after) {
            Some(StallAfter::Set(limit)) => Some(limit),
            Some(StallAfter::Default) => plan.policy.timeout.or(plan.policy.deadline).or_else(learned),
            Some(StallAfter::Off) | None => None,
        };
        // What was cut may have been a long job after all.
        let patience = 10_u32.saturating_pow(self.history.cuts.into());
        let stall_after = stall_after.map(|limit| limit.saturating_mul(patience));
        let overdue_after = if has_answered { slowest.saturating_mul(3).max(LEAST_OVERDUE) } else { Duration::MAX };
        Limits {
            overdue_after: overdue_after.min(stall_after.unwrap_or(Duration::MAX)),
            stall_after,
            old_after: OLD_AFTER.saturating_mul(patience),
        }
    }

    fn report(&self, watch: &mut Watch, waited: Duration, limits: &Limits) {
        let Limits { overdue_after, stall_after: Some(stall_after), .. } = *limits else { return };
        if let Some(circuit) = self.params.circuit().filter(|_| waited >= overdue_after) {
            let is_first_report = !std::mem::replace(&mut watch.has_reported, true);
            circuit.note_unanswered(Unanswered { waited, overdue_after, stall_after, is_first_report });
        }
    }

    /// The attempt has had its answer, no later than `now`.
    #[inline]
    pub(super) fn end_watch_with_answer(&self, watch: Watch, now: Time) {
        self.plan().policy_state.slowest_answer.note(watch.since, now);
        self.end_watch(watch);
    }

    /// The attempt has run out of time or been dropped, and the dependency is what it was waiting for.
    pub(super) fn end_watch_unanswered(&self, mut watch: Watch) {
        // An alarm that has rung in vain shows that nobody was polling it.
        if !self.lazy_alarms().has_rung(watch.alarm, None) {
            let waited = clock::soon().since(watch.since);
            self.report(&mut watch, waited, &self.limits());
        }
        self.end_watch(watch);
    }

    #[inline]
    pub(super) fn end_watch(&self, watch: Watch) {
        self.lazy_alarms().cancel(watch.alarm);
        if let Some(id) = watch.listed
            && let Some(bulkhead) = self.params.bulkhead()
        {
            bulkhead.unlist(StallId(watch.since, id));
        }
    }
}

impl Limits {
    /// At the next limit, or once it has waited half as long again.
    fn next_look(&self, waited: Duration) -> Duration {
        let regular = (waited >= self.overdue_after).then(|| waited.saturating_add(FIRST_LOOK.max(waited / 2)));
        let limits = [Some(self.overdue_after), self.stall_after, Some(self.old_after), regular];
        // What is known of the answers may change meanwhile.
        limits.into_iter().flatten().filter(|limit| *limit > waited).fold(waited.max(FIRST_LOOK) * 4, Duration::min)
    }
}
