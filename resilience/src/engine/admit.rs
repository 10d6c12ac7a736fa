//! The way in: backoff, circuit, rate limit, bulkhead.

use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::call::{Call, Phase, address};
use super::context;
use crate::base::rejection::RejectionKind::{
    self, BulkheadFull, CircuitOpen, DeadlineExceeded, Injected, RateLimited, UnknownPolicy,
};
use crate::mechanism::bulkhead::{Acquired, Slot};
use crate::mechanism::circuit::Ticket;
use crate::mechanism::rate_limit::{Progress, Tokens};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::sync::Stripe;
use crate::runtime::timer::Timer;

impl Call {
    /// Ready once the body may run. Whatever a refused attempt has taken is released when it is settled.
    #[inline(always)]
    pub(super) fn poll_admission(
        &mut self,
        timer: &mut Timer,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), RejectionKind>> {
        if self.phase == Phase::New { self.poll_first(timer, cx) } else { self.poll_waiting(timer, cx) }
    }

    /// A call's first poll, which normally goes straight through.
    #[inline(always)]
    fn poll_first(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), RejectionKind>> {
        if self.plan().is_bare && !self.has_limit {
            self.phase = Phase::Running;
            return Poll::Ready(Ok(()));
        }
        self.phase = Phase::Tokens;
        let now = if self.plan().has_extras { Some(self.begin()?) } else { None };
        self.take_permits(Some(cx.waker()))?;
        if self.permits.waiter.is_none() {
            self.start(now);
        }
        match self.phase {
            Phase::Running => Poll::Ready(Ok(())),
            // The queue has this very waker, so there is no need to look at it yet.
            Phase::Slot if timer.poll_until(self.cutoff, cx).is_pending() => Poll::Pending,
            _ => self.poll_waiting(timer, cx),
        }
    }

    fn begin(&mut self) -> Result<Time, RejectionKind> {
        let now = clock::now();
        if self.plan().account.latency.get().is_some() {
            self.began = now;
        }
        if self.plan().undefined.is_some() {
            return Err(UnknownPolicy);
        }
        self.deadline = self.deadline.min(now.after(self.plan().policy.deadline));
        Ok(now)
    }

    #[inline(never)]
    fn poll_waiting(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), RejectionKind>> {
        while self.phase < Phase::Delayed {
            match self.phase {
                Phase::Tokens => ready!(self.poll_tokens(timer, cx))?,
                Phase::Slot => ready!(self.poll_slot(timer, cx))?,
                _ => ready!(self.poll_backoff(timer, cx)),
            }
            // Time has passed: the deadline may have too, and the circuit may have opened.
            let now = clock::now();
            if now >= self.deadline {
                return Poll::Ready(Err(DeadlineExceeded));
            }
            self.take_permits(Some(cx.waker()))?;
            if self.permits.waiter.is_none() {
                self.start(Some(now));
            }
        }
        match self.phase {
            Phase::Delayed => self.poll_faults(timer, cx),
            Phase::Running => Poll::Ready(Ok(())),
            // Polled after its end. Whatever that is meant to do, it must not run the body again.
            _ => Poll::Pending,
        }
    }

    /// Takes, in order, each permit that the attempt lacks. Given a waker, it may stop in a queue.
    #[inline(always)]
    pub(super) fn take_permits(&mut self, waker: Option<&Waker>) -> Result<(), RejectionKind> {
        if let Some(circuit) = self.circuit() {
            match circuit.admit_if_clear() {
                Some(ticket) if self.permits.ticket.is_none() && !context::is_nested() => {
                    self.permits.ticket = Some(ticket);
                }
                _ => self.enter_circuit()?,
            }
        }
        if let Some(limit) = self.rate_limit()
            && !self.permits.has_tokens
        {
            (self.permits.has_tokens, self.permits.notes.tokens_used) = (limit.take_batched(self.cost), self.cost);
            if !self.permits.has_tokens && !self.take_tokens(waker)? {
                return Ok(());
            }
        }
        if let Some(bulkhead) = self.bulkhead()
            && self.permits.slot.is_none()
        {
            match if context::is_nested() { None } else { bulkhead.take_parked(Stripe::current()) } {
                Some(slot) => self.permits.slot = Some(slot),
                None => self.take_slot(waker)?,
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn enter_circuit(&mut self) -> Result<(), RejectionKind> {
        let Some(circuit) = self.circuit() else { return Ok(()) };
        if self.permits.ticket.is_some_and(|ticket| circuit.honours(ticket)) {
            return Ok(());
        }
        // The enclosing attempt's ticket covers this call, though not its retries once the circuit is open.
        if context::holds_circuit(address(circuit)) && (self.attempt == 1 || !circuit.is_open()) {
            return Ok(());
        }
        let ticket = circuit.admit_if_clear().map_or_else(|| circuit.admit(clock::now()), Ok);
        self.permits.ticket = ticket.ok();
        ticket.map(drop).map_err(|retry_after| self.refuse(CircuitOpen, retry_after))
    }

    /// False if the attempt has to wait for them.
    #[inline(never)]
    fn take_tokens(&mut self, waker: Option<&Waker>) -> Result<bool, RejectionKind> {
        let Some(limit) = self.rate_limit() else { return Ok(true) };
        match limit.take(self.cost, || self.deadline.min(context::cutoff()), waker) {
            Tokens::Taken => self.permits.has_tokens = true,
            Tokens::Queued(id, max_wait) => {
                (self.phase, self.permits.waiter) = (Phase::Tokens, Some(id));
                self.cutoff = self.deadline.min(clock::now() + max_wait);
            }
            Tokens::Refused(retry_after) => return Err(self.refuse(RateLimited, retry_after)),
            Tokens::Undefined => return Err(UnknownPolicy),
        }
        Ok(self.permits.has_tokens)
    }

    #[inline(never)]
    fn take_slot(&mut self, waker: Option<&Waker>) -> Result<(), RejectionKind> {
        let Some(bulkhead) = self.bulkhead() else { return Ok(()) };
        match bulkhead.acquire(context::lender(address(bulkhead)), waker) {
            Acquired::Slot(slot) => self.permits.slot = Some(slot),
            Acquired::Queued(id, max_wait) => {
                (self.phase, self.permits.waiter) = (Phase::Slot, Some(id));
                self.cutoff = self.deadline.min(clock::now() + max_wait);
            }
            Acquired::Full => return Err(BulkheadFull),
        }
        Ok(())
    }

    fn poll_backoff(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<()> {
        let first_poll = std::mem::replace(&mut self.phase, Phase::Backoff) == Phase::Failed;
        if clock::now() < self.wake_at {
            ready!(timer.poll_until(self.wake_at, cx));
        }
        if first_poll {
            // Even a wait of zero lets other tasks run.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.wake_at = Time::NEVER;
        Poll::Ready(())
    }

    fn poll_tokens(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), RejectionKind>> {
        let (Some(limit), Some(id)) = (self.rate_limit(), self.permits.waiter) else { return Poll::Ready(Ok(())) };
        let taken = loop {
            match limit.collect(id, cx.waker()) {
                Progress::Taken => break Ok(()),
                Progress::Refused => break Err(RateLimited),
                Progress::Waiting(due) => {
                    ready!(timer.poll_until(due.min(self.cutoff), cx));
                    if due >= self.cutoff {
                        let left = limit.leave(id, self.cost);
                        break left.map_err(|retry_after| self.give_up(RateLimited, retry_after));
                    }
                }
            }
        };
        (self.permits.waiter, self.permits.has_tokens) = (None, taken.is_ok());
        Poll::Ready(taken)
    }

    fn poll_slot(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), RejectionKind>> {
        let (Some(bulkhead), Some(id)) = (self.bulkhead(), self.permits.waiter) else { return Poll::Ready(Ok(())) };
        let mut slot = bulkhead.collect(id, cx.waker());
        if slot.is_none() {
            ready!(timer.poll_until(self.cutoff, cx));
            slot = bulkhead.leave(id);
        }
        (self.permits.waiter, self.permits.slot) = (None, slot);
        Poll::Ready(slot.map(drop).ok_or_else(|| self.give_up(BulkheadFull, None)))
    }

    /// Ends a wait in a queue that has run out: at the deadline, or else as given.
    fn give_up(&mut self, kind: RejectionKind, retry_after: Option<Duration>) -> RejectionKind {
        if self.cutoff == self.deadline { DeadlineExceeded } else { self.refuse(kind, retry_after) }
    }

    fn refuse(&mut self, kind: RejectionKind, retry_after: Option<Duration>) -> RejectionKind {
        self.retry_after = OptionalDuration::new(retry_after);
        kind
    }

    /// Starts the attempt's clock, if anything reads it. `now` is the time, if it is known.
    #[inline(always)]
    pub(super) fn start(&mut self, now: Option<Time>) {
        self.phase = Phase::Running;
        let watched = self.permits.ticket.is_some_and(Ticket::is_timed) || self.permits.slot == Some(Slot::MEASURED);
        if now.is_some() || watched || self.has_limit {
            // Admitting a probe has run the listeners, whose time is not the body's.
            let known = now.filter(|_| !self.permits.ticket.is_some_and(Ticket::is_probe));
            self.start_clock(known.unwrap_or_else(clock::now));
        }
    }

    fn start_clock(&mut self, now: Time) {
        let plan = &*self.lease;
        let first_item = now.after(plan.stream.first_item.filter(|_| self.has_limit));
        self.started = now;
        self.cutoff = self.deadline.min(now.after(plan.policy.timeout)).min(first_item);
        if let Some(faults) = &plan.faults {
            self.phase = Phase::Delayed;
            self.wake_at = now + faults.delay(&plan.account.context.random).unwrap_or_default();
        }
        self.hedge_at = self.hedge_due_after(now);
    }

    #[cold]
    fn poll_faults(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), RejectionKind>> {
        if clock::now() < self.wake_at {
            return self.poll_cutoff(timer, cx).map(Err);
        }
        (self.phase, self.wake_at) = (Phase::Running, Time::NEVER);
        let plan = self.plan();
        let fails = plan.faults.as_ref().is_some_and(|faults| faults.fails(&plan.account.context.random));
        Poll::Ready(if fails { Err(Injected) } else { Ok(()) })
    }
}
