//! One attempt: where it stands, what it holds, and how it gives that back.

use std::time::Duration;

use super::call::Params;
use super::context::Notes;
use super::retry::{Grant, Overtime};
use super::stall::Watch;
use crate::base::classify::Health;
use crate::mechanism::bulkhead::{Measurement, Slot};
use crate::mechanism::circuit::{Sample, Ticket, TurnEnd};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::sync::{Stripe, WaiterId};

/// Plain data: its [`Call`](super::Call) sees to it that the permits are released.
pub(super) struct Attempt {
    /// From 1.
    pub number: u32,
    pub state: State,
    /// Its body has, so its call is about to be dropped.
    pub has_panicked: bool,
    /// Its body has been polled.
    pub has_entered: bool,
    /// That was inside another attempt, which has yet to hear how it went.
    pub is_nested: bool,
    pub permits: Permits,
    /// It is one of the batch of waiters that the circuit has let go.
    pub has_turn: bool,
    /// When it might be admitted, if it was refused.
    pub retry_after: OptionalDuration,
    /// It has run out of time, but not through the dependency's fault.
    pub is_excused: bool,
    /// `None` for a retry that is held back, and for what is no retry.
    pub grant: Option<Grant>,
    /// Only under a circuit, once its body has had to wait.
    pub watch: Option<Watch>,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// A call's first attempt, before it is polled.
    New,
    /// A retry or a hedge that may start at this time, once the task has yielded.
    Planned(Time),
    Waiting(Wait),
    Refused,
    /// Admitted, but held up by chaos until this time.
    Delayed(Timing, Time),
    Running(Timing),
    /// It has succeeded, and the rest of its result is arriving. The times are those of its start and of that success.
    Streaming(Option<(Time, Time)>),
    Done,
}

#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub on: WaitOn,
    /// The end of the backoff, or of the queue's `max_wait` and the call's patience, which may have none.
    pub until: Option<Time>,
}

#[derive(Clone, Copy)]
pub(super) enum WaitOn {
    Backoff(Option<Overtime>),
    /// With the time at which they are due, if it is the next in line.
    Tokens(WaiterId, Option<Time>),
    Slot(WaiterId),
    /// As for tokens.
    Circuit(WaiterId, Option<Time>),
}

/// Empty unless something needs it, since reading the clock costs as much as the rest of a call.
#[derive(Clone, Copy, Default)]
pub(super) struct Timing {
    pub started: Option<Time>,
    pub times_out: Option<Time>,
}

/// Each is released once, by taking it.
#[derive(Default)]
pub(super) struct Permits {
    /// The circuit's.
    pub ticket: Option<Ticket>,
    /// The bulkhead's.
    pub slot: Option<Slot>,
    /// The rate limit's tokens, and whatever else the body can change.
    pub notes: Notes,
}

impl Attempt {
    #[inline]
    pub fn new(number: u32, state: State) -> Self {
        Self {
            number,
            state,
            has_panicked: false,
            has_entered: false,
            is_nested: false,
            permits: Permits::default(),
            has_turn: false,
            retry_after: OptionalDuration::NONE,
            is_excused: false,
            grant: None,
            watch: None,
        }
    }

    #[inline]
    pub fn has_started(&self) -> bool {
        matches!(self.state, State::Delayed(..) | State::Running(_) | State::Streaming(_))
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Empty unless it is on its way to an outcome.
    #[inline]
    pub fn timing(&self) -> Timing {
        match self.state {
            State::Delayed(timing, _) | State::Running(timing) => timing,
            _ => Timing::default(),
        }
    }

    /// When it started and when it had its outcome, if it is timed.
    pub fn span(&self) -> Option<(Time, Time)> {
        match self.state {
            State::Streaming(span) => span,
            _ => Some((self.timing().started?, clock::now())),
        }
    }

    /// Tells the circuit how it went, unless the ticket has been handed in already.
    #[inline]
    pub fn hand_in_ticket(&mut self, params: &Params, health: Health) {
        if let Some(ticket) = self.permits.ticket.take() {
            self.report(params, ticket, health, health != Health::Unknown);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn report(&self, params: &Params, ticket: Ticket, health: Health, may_be_slow: bool) {
        let Some(circuit) = params.circuit() else { return };
        let timed = may_be_slow && ticket.is_timed();
        let slow = timed && self.span().is_some_and(|(started, ended)| circuit.is_slow(ended.since(started)));
        let Timing { started, times_out } = self.timing();
        let timed_out_from = started.filter(|_| times_out.is_some_and(|times_out| clock::now() >= times_out));
        let is_repeat = self.number > 1 && !ticket.is_per_call();
        // `record` would count it too, but by the exact clock.
        if health.is_answer() && !timed && circuit.count_success(ticket, Stripe::current(), clock::soon()) {
            return;
        }
        circuit.record(ticket, Sample { health, slow, is_repeat, timed_out_from }, Stripe::current(), clock::now);
    }

    pub fn end_turn(&mut self, params: &Params, end: TurnEnd) {
        if let Some(circuit) = params.circuit().filter(|_| std::mem::take(&mut self.has_turn)) {
            circuit.waiters().end_turn(end);
        }
    }

    /// Settles the tokens and frees the slot. `overloaded` is what it showed of the dependency, if it showed anything.
    #[cold]
    pub fn release(&mut self, params: &Params, overloaded: Option<bool>) {
        if let Some(used) = self.permits.notes.tokens_used.take() {
            let used = if self.has_started() { used } else { 0 };
            if let Some(limit) = params.rate_limit().filter(|_| used != params.cost) {
                limit.settle(params.cost, used);
            }
        }
        if self.permits.notes.lent_as.is_some() {
            self.leave_slot_to_threads(params, overloaded);
        }
        if let (Some(slot), Some(bulkhead)) = (self.permits.slot.take(), params.bulkhead()) {
            let measurement = if slot == Slot::MEASURED { self.measure(overloaded) } else { None };
            bulkhead.release(
                slot,
                self.permits.notes.lent_as.take(),
                Stripe::current(),
                overloaded == Some(false),
                measurement,
            );
        }
        self.state = State::Done;
    }

    pub fn measure(&self, overloaded: Option<bool>) -> Option<Measurement> {
        let (started, ended) = self.span()?;
        Some(Measurement { started, ended, overloaded: overloaded? })
    }

    /// Gives up its place in a queue, if it has one. For tokens, it returns how long a new attempt would wait.
    pub fn leave_queue(&self, params: &Params) -> Option<Duration> {
        let State::Waiting(wait) = self.state else { return None };
        match wait.on {
            WaitOn::Tokens(id, _) => return params.rate_limit()?.leave(id, params.cost),
            WaitOn::Slot(id) => params.bulkhead()?.leave(id),
            WaitOn::Circuit(id, _) => params.circuit()?.waiters().leave(id),
            WaitOn::Backoff(_) => {}
        }
        None
    }
}
