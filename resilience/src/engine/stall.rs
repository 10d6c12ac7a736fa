//! Notices an attempt that hangs, with no timeout set.
//!
//! An attempt under a circuit sets a lazy alarm when its body first has to wait. Nearly all end before it rings. One that
//! does not is woken now and then by other calls, and tells its circuit how long it has had no answer. If it stalls, it
//! tells its bulkhead too, which may cut it short. An attempt that nobody polls says nothing, and so is held against
//! nobody.

use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use super::admit::Blocked;
use super::call::Call;
use super::decide::Repeat;
use super::plan::Plan;
use crate::base::classify::Health;
use crate::base::event::CircuitState;
use crate::base::rejection::RejectionKind;
use crate::mechanism::bulkhead::{Caller, OLD_AFTER, StallId};
use crate::mechanism::circuit::{CircuitBreaker, Ticket, Unanswered};
use crate::options::StallAfter;
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::{LazyAlarm, LazyAlarms};

const FIRST_LOOK: Duration = Duration::from_millis(250);
const LEAST_LEARNED_STALL: Duration = Duration::from_secs(5);
/// The coarse clock cannot tell much less.
const LEAST_OVERDUE: Duration = Duration::from_millis(25);
/// The retry of a cut attempt asks for room this often, and for as long as it would be let run.
const RERUN_WAIT: Duration = Duration::from_secs(2);
const MOST_RERUN_WAITS: u8 = (10 * OLD_AFTER.as_secs() / RERUN_WAIT.as_secs()) as u8;

/// Its times are those of [`clock::soon`].
#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub since: Time,
    alarm: LazyAlarm,
    /// The rest of its [`StallId`], once its bulkhead has listed it.
    listed: Option<NonZeroU32>,
    has_reported: bool,
    is_stalled: bool,
    pub is_cut: bool,
}

impl Watch {
    /// `None` unless the circuit notices stalls.
    #[inline(always)]
    pub fn begin(plan: &Plan, circuit: Option<&CircuitBreaker>, waker: &Waker) -> Option<Self> {
        circuit.filter(|circuit| circuit.notices_stalls())?;
        let (alarms, now) = (plan.lazy_alarms(), clock::soon());
        alarms.ring_due(now);
        let alarm = alarms.set(now + FIRST_LOOK, waker);
        Some(Self { since: now, alarm, listed: None, has_reported: false, is_stalled: false, is_cut: false })
    }

    /// If not, `waker` is the one to wake.
    pub fn has_rung(&self, plan: &Plan, waker: &Waker) -> bool {
        plan.lazy_alarms().has_rung(self.alarm, Some(waker))
    }

    /// Ends it, as the attempt has had its answer. Returns [`clock::soon`].
    #[inline(always)]
    pub fn answer(&self, plan: &Plan) -> Time {
        let now = clock::soon();
        plan.policy_state.slowest_answer.note(self.since, now);
        plan.lazy_alarms().cancel(self.alarm);
        now
    }
}

impl Plan {
    #[inline]
    fn lazy_alarms(&self) -> &LazyAlarms {
        &self.policy_state.context.lazy_alarms
    }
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
        self.plan().lazy_alarms()
    }

    /// The body has to wait. Says whether the attempt has been cut short for another that needs its slot.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn watch_for_stall(&mut self, waker: &Waker) -> bool {
        if self.attempt.watch.is_some() {
            return self.look_again(waker);
        }
        self.attempt.watch = Watch::begin(self.plan(), self.params.circuit(), waker);
        false
    }

    /// Patient calls may wait for this attempt's slot with no new call coming by, so it rings the alarms itself. Returns
    /// when to do so again: each second at first, and less often as it ages.
    pub(super) fn ring_for_waiters(&self) -> Option<Time> {
        self.attempt.permits.slot?;
        let (since, now) = (self.attempt.watch?.since, clock::soon());
        self.lazy_alarms().ring_due(now);
        let seconds = now.since(since).as_secs() + 1;
        Some(since + Duration::from_secs(seconds.next_multiple_of((seconds / 16).next_power_of_two())))
    }

    fn look_again(&mut self, waker: &Waker) -> bool {
        let Some(mut watch) = self.attempt.watch else { return false };
        let has_rung = watch.has_rung(self.plan(), waker);
        if !has_rung && watch.listed.is_none() {
            return false;
        }
        let now = clock::soon();
        let (waited, limits) = (now.since(watch.since), self.limits());
        if has_rung {
            if !self.history.caller_is_slow {
                self.report(&mut watch, waited, &limits, false);
            }
            self.lazy_alarms().cancel(watch.alarm);
            watch.alarm = self.lazy_alarms().set(watch.since + limits.next_look(waited), waker);
        }
        let is_stalled = waited >= limits.stall_after.unwrap_or(limits.old_after);
        if is_stalled && !std::mem::replace(&mut watch.is_stalled, true) {
            self.plan().policy_state.stalled.fetch_add(1, Ordering::Relaxed);
            self.picks.note_stall(self.attempt.number);
        }
        if let Some(bulkhead) = self.params.bulkhead().filter(|_| self.attempt.permits.slot.is_some()) {
            if is_stalled && watch.listed.is_none() {
                watch.listed = self.list(watch.since);
            }
            let is_expendable = waited >= limits.old_after || self.attempt.permits.ticket.is_some_and(Ticket::is_probe);
            let may_cut = is_stalled && limits.stall_after.is_some() && is_expendable && self.may_retry();
            let offer = |id| bulkhead.offer(StallId(watch.since, id), self.caller(), may_cut.then_some(waker));
            watch.is_cut = watch.listed.is_some_and(offer);
        }
        self.attempt.watch = Some(watch);
        if watch.is_cut {
            (self.history.cuts, self.history.has_probed) = (self.history.cuts.saturating_add(1), true);
            // The circuit knows of the wait. A failure would start a break, and turn away the probe that needs the slot.
            self.attempt.hand_in_ticket(&self.params, Health::Unknown);
        }
        watch.is_cut
    }

    pub(super) fn caller(&self) -> Caller {
        let Some(circuit) = self.params.circuit() else {
            return Caller { standing: self.standing(), ..Caller::default() };
        };
        let is_down = !circuit.refuses_nothing() && circuit.state() != CircuitState::Closed;
        Caller { standing: self.standing(), circuit: NonZeroUsize::new(std::ptr::from_ref(circuit).addr()), is_down }
    }

    fn list(&self, started: Time) -> Option<NonZeroU32> {
        let name = &self.plan().states.bulkhead.as_ref()?.name;
        Some(self.params.bulkhead()?.list_stalled(started, self.history.cuts > 0, name).1)
    }

    /// A retry's backoff is over. `Ok` unless it is a *rerun*, the retry of a cut attempt, and has to wait for room.
    pub(super) fn clear_rerun(&mut self, now: Time) -> Result<(), Blocked> {
        if self.history.cuts == 0 || self.params.bulkhead().is_none_or(|bulkhead| bulkhead.has_room_for_rerun()) {
            return Ok(());
        }
        // It is no longer about to go, so it must not keep other retries from the budget.
        self.end_grant(false);
        let until = now + RERUN_WAIT;
        let has_waited_enough = self.history.rerun_waits >= MOST_RERUN_WAITS && !self.is_patient_for_ever();
        if has_waited_enough || self.params.last_moment().is_some_and(|last| until >= last) {
            return Err(self.refuse(RejectionKind::BulkheadFull, None));
        }
        self.history.rerun_waits = self.history.rerun_waits.saturating_add(1);
        Err(self.back_off(until, None, now))
    }

    /// The attempt has started after a wait.
    pub(super) fn list_rerun(&mut self, waker: &Waker) {
        if self.history.cuts > 0 && self.attempt.watch.is_none() {
            self.watch_for_stall(waker);
            self.attempt.watch = self.attempt.watch.map(|watch| Watch { listed: self.list(watch.since), ..watch });
        }
    }

    fn may_retry(&self) -> bool {
        self.has_retries_left() && self.repeat() == Repeat::Always && !self.attempt.permits.notes.has_threads()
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

    fn report(&self, watch: &mut Watch, waited: Duration, limits: &Limits, is_last_report: bool) {
        let Limits { overdue_after, stall_after: Some(stall_after), .. } = *limits else { return };
        if let Some(circuit) = self
            .params
            .circuit()
            .filter(|_| waited >= overdue_after && !self.picks.can_go_elsewhere(self.attempt.number))
        {
            let is_first_report = !std::mem::replace(&mut watch.has_reported, true);
            let report = Unanswered { waited, overdue_after, stall_after, is_first_report, is_last_report };
            circuit.note_unanswered(report, self.shown_key());
        }
    }

    /// The attempt has run out of time or been dropped, and the dependency is what it was waiting for.
    pub(super) fn end_watch_unanswered(&self, mut watch: Watch) {
        // An alarm that has rung in vain shows that nobody was polling it.
        if !watch.is_cut && !self.lazy_alarms().has_rung(watch.alarm, None) {
            let waited = clock::soon().since(watch.since);
            self.report(&mut watch, waited, &self.limits(), true);
        }
        self.end_watch(watch);
    }

    pub(super) fn end_watch(&self, watch: Watch) {
        self.lazy_alarms().cancel(watch.alarm);
        self.unlist(watch);
    }

    #[inline(always)]
    pub(super) fn unlist(&self, watch: Watch) {
        if watch.is_stalled {
            self.plan().policy_state.stalled.fetch_sub(1, Ordering::Relaxed);
        }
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
