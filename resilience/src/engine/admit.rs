//! The way in: an attempt waits out its backoff, takes the circuit's ticket, its tokens and a slot, and starts.

use std::cell::LazyCell;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::attempt::{State, Timing, Wait, WaitOn};
use super::call::{Call, Rest};
use super::context::{self, StateId};
use super::retry::Overtime;
use crate::base::rejection::RejectionKind::{
    self, BulkheadFull, CircuitOpen, DeadlineExceeded, Injected, RateLimited, TimedOut, UnknownPolicy,
};
use crate::mechanism::bulkhead::{Acquired, Slot};
use crate::mechanism::circuit::Ticket;
use crate::mechanism::rate_limit::{Progress, Tokens};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::sync::Stripe;

/// Why the body may not run. It holds no time, since copying a larger value costs a refused call a quarter more.
pub(super) enum Blocked {
    /// Ask again when woken, and at [`Call::wake_at`].
    Waiting,
    /// Ask again once other tasks have run.
    Yield,
    /// Settle the attempt, which releases whatever it has taken.
    Refused(RejectionKind),
}

impl Call {
    /// Takes an attempt that is not yet running as far as it can go without waiting. `Ok` means that its body may run.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn admit(&mut self, waker: &Waker) -> Result<(), Blocked> {
        if !matches!(self.attempt.state, State::New) {
            return self.resume(waker);
        }
        let needs_clock = self.plan().needs_clock || self.params.deadline.is_some();
        let now = if needs_clock { Some(self.begin()?) } else { None };
        if !self.take_free_permits() {
            self.take_permits(Some(waker))?;
        }
        self.start(now)
    }

    /// Starts the clocks of the whole call.
    pub(super) fn start_clocks(&mut self, now: Time) {
        self.history.began = self.plan().policy_state.latency.get().map(|_| now);
        self.end_by(now.after(self.plan().policy.deadline));
    }

    fn begin(&mut self) -> Result<Time, Blocked> {
        let now = clock::now();
        self.start_clocks(now);
        if self.params.is_past_deadline(now) {
            return Err(self.refuse(DeadlineExceeded, None));
        }
        if self.plan().undefined.is_some() { Err(self.refuse(UnknownPolicy, None)) } else { Ok(now) }
    }

    /// Takes, in order, each permit that the attempt lacks. Given a waker, it may join a queue.
    #[cold]
    #[inline(never)]
    pub(super) fn take_permits(&mut self, waker: Option<&Waker>) -> Result<(), Blocked> {
        if context::is_in_use() {
            self.inherit_priority();
        }
        self.take_ticket(waker)?;
        self.take_tokens(waker)?;
        self.take_slot(waker)
    }

    pub(super) fn take_ticket(&mut self, waker: Option<&Waker>) -> Result<(), Blocked> {
        let Some(circuit) = self.params.circuit() else { return Ok(()) };
        if self.attempt.permits.ticket.is_some_and(|ticket| circuit.honours(ticket)) {
            return Ok(());
        }
        // The enclosing attempt's ticket covers this call, though not its retries once the circuit is open.
        if context::holds_circuit(StateId::of(circuit)) && (self.attempt.number == 1 || !circuit.is_open()) {
            return Ok(());
        }
        self.attempt.permits.ticket = circuit.admit_if_clear();
        if self.attempt.permits.ticket.is_some() {
            return Ok(());
        }
        let patient = waker.filter(|_| self.plan().policy.patience.is_some());
        if let Some(admitted) = patient.and_then(|waker| self.take_ticket_patiently(waker, clock::now())) {
            return admitted;
        }
        let Some(circuit) = self.params.circuit() else { return Ok(()) };
        if let Some(left) = (!self.history.has_probed).then(|| circuit.refuse_deep_in_break()).flatten() {
            return Err(self.refuse(CircuitOpen, left.get()));
        }
        let ticket = circuit.admit(self.history.has_probed, clock::now());
        self.attempt.permits.ticket = ticket.ok();
        ticket.map(drop).map_err(|retry_after| self.refuse(CircuitOpen, Some(retry_after)))
    }

    fn take_tokens(&mut self, waker: Option<&Waker>) -> Result<(), Blocked> {
        let notes = self.attempt.permits.notes;
        let Some(limit) = self.params.rate_limit().filter(|_| notes.tokens_used.is_none()) else { return Ok(()) };
        match limit.take(self.params.cost, self.standing(), || self.params.last_moment(), waker) {
            Tokens::Taken => {
                self.attempt.permits.notes.tokens_used = Some(self.params.cost);
                Ok(())
            }
            Tokens::Queued { id, max_wait, due } => {
                Err(self.queue_for(WaitOn::Tokens(id, due), max_wait, clock::now()))
            }
            Tokens::Refused(retry_after) => Err(self.refuse(RateLimited, retry_after)),
            Tokens::Undefined => Err(self.refuse(UnknownPolicy, None)),
        }
    }

    fn take_slot(&mut self, waker: Option<&Waker>) -> Result<(), Blocked> {
        let Some(bulkhead) = self.params.bulkhead().filter(|_| self.attempt.permits.slot.is_none()) else {
            return Ok(());
        };
        let lender = context::lender(StateId::of(bulkhead));
        let parked = lender.is_none().then(|| bulkhead.take_parked(Stripe::current())).flatten();
        let now = LazyCell::new(clock::now);
        let acquired = parked.map_or_else(|| bulkhead.acquire(lender, self.caller(), waker, || *now), Acquired::Slot);
        if !matches!(acquired, Acquired::Slot(_)) {
            // The attempts that hold the slots may have stalled.
            self.lazy_alarms().ring_due(clock::soon());
        }
        match acquired {
            Acquired::Slot(slot) => self.attempt.permits.slot = Some(slot),
            Acquired::Queued(id, max_wait) => return Err(self.queue_for(WaitOn::Slot(id), max_wait, *now)),
            Acquired::Full => return Err(self.refuse(BulkheadFull, None)),
        }
        Ok(())
    }

    pub(super) fn set_waiting(&mut self, on: WaitOn, until: Option<Time>) -> Blocked {
        self.trace_wait(on);
        self.attempt.state = State::Waiting(Wait { on, until });
        self.history.has_queued |= !matches!(on, WaitOn::Backoff(_));
        Blocked::Waiting
    }

    /// Even a backoff of zero lets other tasks run.
    pub(super) fn back_off(&mut self, until: Time, overtime: Option<Overtime>, now: Time) -> Blocked {
        self.attempt.retry_after = OptionalDuration::NONE;
        let waiting = self.set_waiting(WaitOn::Backoff(overtime), Some(until));
        if now < until { waiting } else { Blocked::Yield }
    }

    /// When an attempt that is waiting has to look again, even if nothing wakes it.
    pub(super) fn wake_at(&self) -> Option<Time> {
        let (until, sooner) = match self.attempt.state {
            State::Waiting(Wait { on: WaitOn::Tokens(_, due) | WaitOn::Circuit(_, due), until }) => (until, due),
            State::Waiting(wait) => (wait.until, None),
            State::Delayed(timing, until) => (Some(until), timing.times_out),
            _ => return None,
        };
        [until, sooner, self.params.deadline].into_iter().flatten().min()
    }

    pub(super) fn refuse(&mut self, kind: RejectionKind, retry_after: Option<Duration>) -> Blocked {
        (self.attempt.state, self.attempt.retry_after) = (State::Refused, OptionalDuration::new(retry_after));
        self.attempt.is_excused = kind.is_timeout();
        Blocked::Refused(kind)
    }

    /// Starts the attempt, and its clock if anything reads that. `now` is the time, if it is known.
    #[inline(always)]
    fn start(&mut self, now: Option<Time>) -> Result<(), Blocked> {
        let permits = &self.attempt.permits;
        if now.is_some() || permits.ticket.is_some_and(Ticket::is_timed) || permits.slot == Some(Slot::MEASURED) {
            return self.start_timed(now);
        }
        self.attempt.state = State::Running(Timing::default());
        Ok(())
    }

    #[inline(never)]
    fn start_timed(&mut self, now: Option<Time>) -> Result<(), Blocked> {
        // Admitting a probe has run the listeners, whose time is not the body's.
        let now = now.filter(|_| !self.attempt.permits.ticket.is_some_and(Ticket::is_probe)).unwrap_or_else(clock::now);
        if self.plan().hedge.is_some() {
            self.note_hedged_start(now);
        }
        let plan = self.plan();
        let times_out = clock::earliest(now.after(plan.policy.timeout), now.after(self.first_item()));
        let timing = Timing { started: Some(now), times_out };
        match &plan.faults {
            Some(faults) => self.inject(timing, now + faults.delay(plan.random()).unwrap_or_default(), now),
            None => {
                self.attempt.state = State::Running(timing);
                Ok(())
            }
        }
    }

    #[inline]
    fn first_item(&self) -> Option<Duration> {
        self.plan().stream.first_item.filter(|_| self.params.streaming == Some(Rest::Held))
    }

    /// Goes on with an attempt that has had to wait.
    #[cold]
    #[inline(never)]
    fn resume(&mut self, waker: &Waker) -> Result<(), Blocked> {
        let now = clock::now();
        match self.attempt.state {
            State::Planned(until) => return Err(self.back_off(until, None, now)),
            State::Waiting(wait) => {
                let checked = self.check_wait(wait, now, waker);
                if !matches!(checked, Err(Blocked::Waiting)) {
                    self.end_wait(wait);
                }
                checked?;
            }
            State::Delayed(timing, until) => return self.inject(timing, until, now),
            // Polled after its end. Whatever that is meant to do, it must not run the body again.
            _ => return Err(Blocked::Waiting),
        }
        // Time has passed: the deadline may have too, and the circuit may have opened.
        if self.params.is_past_deadline(now) {
            return Err(self.refuse(DeadlineExceeded, None));
        }
        if matches!(self.attempt.state, State::Waiting(Wait { on: WaitOn::Backoff(_) | WaitOn::Circuit(..), .. }))
            && self.attempt.number > 1
            && self.plan().retry.is_some()
        {
            self.clear_rerun(now)?;
            self.clear_retry(now, waker)?;
        }
        self.take_permits(Some(waker))?;
        self.trace_start();
        self.start_timed(Some(now))?;
        self.list_rerun(waker);
        Ok(())
    }

    /// `Ok` once the attempt has what it waited for.
    fn check_wait(&mut self, wait: Wait, now: Time, waker: &Waker) -> Result<(), Blocked> {
        let Self { params, attempt, .. } = self;
        let (kind, on) = match (wait.on, params.rate_limit(), params.bulkhead()) {
            (WaitOn::Tokens(id, _), Some(limit), _) => match limit.collect(id, params.cost, waker) {
                Progress::Taken => {
                    attempt.permits.notes.tokens_used = Some(params.cost);
                    return Ok(());
                }
                Progress::Refused(retry_after) => return Err(self.refuse(RateLimited, retry_after)),
                Progress::Waiting(due) => (RateLimited, WaitOn::Tokens(id, due)),
            },
            (WaitOn::Slot(id), _, Some(bulkhead)) => {
                if let Poll::Ready(slot) = bulkhead.collect(id, context::lender(StateId::of(bulkhead)), waker) {
                    attempt.permits.slot = slot;
                    return slot.map(drop).ok_or_else(|| self.refuse(BulkheadFull, None));
                }
                (BulkheadFull, wait.on)
            }
            (WaitOn::Circuit(id, _), ..) => return self.check_turn(id, wait, now, waker),
            (WaitOn::Backoff(_), ..) if Some(now) < wait.until && !params.is_past_deadline(now) => {
                return Err(Blocked::Waiting);
            }
            _ => return Ok(()),
        };
        match params.cutoff(wait.until, kind) {
            Some(cutoff) if now >= cutoff.at => {
                let retry_after = attempt.leave_queue(params).filter(|_| cutoff.limit == RateLimited);
                Err(self.refuse(cutoff.limit, retry_after))
            }
            _ => Err(self.set_waiting(on, wait.until)),
        }
    }

    /// Has chaos take the dependency's place: it holds the attempt up `until` then, and may fail it.
    #[cold]
    fn inject(&mut self, timing: Timing, until: Time, now: Time) -> Result<(), Blocked> {
        if now < until {
            self.attempt.state = State::Delayed(timing, until);
            return Err(match self.params.cutoff(timing.times_out, TimedOut) {
                Some(cutoff) if now >= cutoff.at => Blocked::Refused(self.time_out(cutoff)),
                _ => Blocked::Waiting,
            });
        }
        self.attempt.state = State::Running(timing);
        let fails = self.plan().faults.as_ref().is_some_and(|faults| faults.fails(self.plan().random()));
        if fails { Err(Blocked::Refused(Injected)) } else { Ok(()) }
    }
}
