//! Drives a call whose attempts overlap. All are polled by the call's own future, and share its one timer.
//!
//! An extra attempt changes places with the call's own while it is polled, so it takes the same steps as any other. One
//! that wins or panics stays there, and the call ends as it would with a single attempt.

use std::mem::{replace, swap};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::attempt::{Attempt, State};
use super::call::Call;
use super::decide::{Next, Repeat, Trigger, decide};
use super::driver::poll_body;
use super::on_retry::{OnRetry, Reporter, Retrying};
use super::settle::{Classified, Outcome};
use crate::base::classify::Verdict;
use crate::base::event::Event;
use crate::base::rejection::Rejection;
use crate::mechanism::counters::Counter;
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::timer::Timer;

/// The attempts that run beside a call's own. A `Vec` would make every such call's future a word larger.
pub(super) struct Hedges<Fut>(Box<[Hedge<Fut>]>);

struct Hedge<Fut> {
    body: Pin<Box<Option<Fut>>>,
    attempt: Attempt,
}

impl<Fut> Default for Hedges<Fut> {
    #[inline]
    fn default() -> Self {
        Self(Box::default())
    }
}

/// Why the other attempts are not to be polled.
enum Stop<T, E> {
    Ended(Outcome<T, E>, Classified),
    /// This one has taken a step that they must not take too.
    Unsafe,
}

/// Collects the times that the attempts wait for, so that the timer is set once.
#[derive(Default)]
struct Agenda {
    /// Known only once the timer has rung.
    now: Option<Time>,
    earliest: Option<Time>,
}

impl Agenda {
    fn sleep_until(&mut self, time: Time) -> Poll<()> {
        if self.now.is_some_and(|now| now >= time) {
            return Poll::Ready(());
        }
        self.earliest = clock::earliest(self.earliest, Some(time));
        Poll::Pending
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Hedges<Fut> {
    /// Ready with the outcome that ends the call. `body` is that of the call's own attempt, and `settle` is as
    /// [`Call::settle_hedged`].
    #[inline(never)]
    pub fn poll(
        &mut self,
        call: &mut Call,
        mut body: Pin<&mut Option<Fut>>,
        timer: &mut Timer,
        cx: &mut Context<'_>,
        mut make: impl FnMut() -> Fut,
        mut settle: impl FnMut(&mut Call, &Outcome<T, E>, bool) -> Option<Classified>,
    ) -> Poll<(Outcome<T, E>, Classified)> {
        let mut agenda = Agenda::default();
        loop {
            let mut running = usize::from(!call.attempt.is_done()) + self.0.len();
            // Polls the attempt that is in the call, and any that follows it there.
            let mut poll_one = |call: &mut Call, mut body: Pin<&mut Option<Fut>>| {
                while !call.attempt.is_done() {
                    let sleep_until = |time, _: &mut Context<'_>| agenda.sleep_until(time);
                    let poll = call.poll_attempt(cx, sleep_until, |cx| poll_body(body.as_mut(), &mut make, cx));
                    let Poll::Ready(outcome) = poll else { break };
                    body.set(None);
                    if let Some(classified) = settle(call, &outcome, running > 1 && !call.body_forbids_repeat()) {
                        return Some(Stop::Ended(outcome, classified));
                    }
                    running -= usize::from(call.attempt.is_done());
                }
                (running > 1 && !call.attempt.is_done() && call.body_forbids_repeat()).then_some(Stop::Unsafe)
            };
            let stop = poll_one(call, body.as_mut()).map(|stop| (stop, None)).or_else(|| {
                self.0.iter_mut().enumerate().find_map(|(index, hedge)| {
                    swap(&mut call.attempt, &mut hedge.attempt);
                    let stop = poll_one(call, hedge.body.as_mut());
                    if !matches!(stop, Some(Stop::Ended(..))) {
                        swap(&mut call.attempt, &mut hedge.attempt);
                    }
                    Some((stop?, Some(index)))
                })
            });
            match stop {
                Some((Stop::Ended(outcome, classified), _)) => {
                    self.abandon_all(call, body);
                    return Poll::Ready((outcome, classified));
                }
                Some((Stop::Unsafe, index)) => self.keep_only(index, call, body.as_mut()),
                None => self.0 = self.take().filter(|hedge| !hedge.attempt.is_done()).collect(),
            }

            let forbids = |attempt: &Attempt| !attempt.is_done() && call.is_forbidden_by(attempt);
            let may_hedge =
                running > 0 && !forbids(&call.attempt) && !self.0.iter().any(|hedge| forbids(&hedge.attempt));
            if may_hedge && call.next_hedge_at().is_some_and(|due| agenda.sleep_until(due).is_ready()) {
                let started = call.start_hedge().map(|attempt| Hedge { body: Box::pin(None), attempt });
                self.0 = self.take().chain(started).collect();
                agenda.earliest = None;
                continue;
            }
            let Some(earliest) = agenda.earliest.take() else { return Poll::Pending };
            ready!(timer.poll_until(earliest, cx));
            agenda.now = Some(clock::now());
        }
    }
}

impl<Fut> Hedges<Fut> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take(&mut self) -> std::vec::IntoIter<Hedge<Fut>> {
        std::mem::take(&mut self.0).into_vec().into_iter()
    }

    /// Ends the hedges of a call that is being dropped, and leaves it an attempt to be cancelled by.
    #[cold]
    pub fn cancel(&mut self, call: &mut Call, body: Pin<&mut Option<Fut>>) {
        let running = self.0.iter_mut().find(|hedge| !hedge.attempt.is_done());
        if let Some(hedge) = running.filter(|_| call.attempt.is_done()) {
            swap(&mut call.attempt, &mut hedge.attempt);
        }
        self.abandon_all(call, body);
    }

    /// Abandons every attempt but the hedge at `index`, or else the call's own.
    fn keep_only(&mut self, index: Option<usize>, call: &mut Call, mut body: Pin<&mut Option<Fut>>) {
        let mut others = Vec::from_iter(self.take());
        let kept = index.map(|index| others.swap_remove(index));
        for Hedge { body, mut attempt } in others {
            drop(body);
            call.abandon_hedged(&mut attempt);
        }
        if let Some(kept) = kept {
            self.0 = Box::new([kept]);
            body.set(None);
            let mut own = replace(&mut call.attempt, Attempt::new(1, State::Done));
            call.abandon_hedged(&mut own);
        }
    }

    /// Drops every body before any permit, since the swaps may have parted a body from its attempt.
    fn abandon_all(&mut self, call: &mut Call, mut body: Pin<&mut Option<Fut>>) {
        body.set(None);
        self.0.iter_mut().for_each(|hedge| hedge.body.set(None));
        self.take().for_each(|mut hedge| call.abandon_hedged(&mut hedge.attempt));
    }
}

impl Call {
    /// The call goes on to a result, and if that is a rejection it has to tell of this attempt too.
    fn abandon_hedged(&mut self, attempt: &mut Attempt) {
        if attempt.has_started() {
            self.history.attempts_run = self.history.attempts_run.saturating_add(1);
            self.history.may_have_sent |= attempt.has_entered;
        }
        attempt.permits.notes.hear_from_threads(true);
        self.abandon(attempt);
    }

    /// `None` if the call may have no more, or its first attempt has yet to start.
    fn next_hedge_at(&self) -> Option<Time> {
        let hedge = self.plan().hedge.as_ref()?;
        let may = self.history.extra_attempts < hedge.max && !self.history.hinted;
        let last = self.history.last_hedge.or(self.attempt.timing().started)?;
        let after = self.plan().hedge_after().filter(|_| may && self.params.repeat() == Repeat::Always)?;
        // A learned delay may be very short, and a call that hangs is not to wake that often.
        Some(last + after.saturating_mul(self.history.skipped_hedges.max(1).into()))
    }

    #[inline]
    pub(super) fn note_hedged_start(&mut self, now: Time) {
        if self.attempt.number > 1 {
            self.history.skipped_hedges = 0;
            self.count(Counter::Hedge);
            self.emit(|policy| Event::Hedge { policy, attempt: self.attempt.number });
        } else if let Some(tuner) = self.plan().hedge_tuner() {
            self.history.is_sampled = self.params.repeat() == Repeat::Always && tuner.wants_sample(now);
        }
    }

    /// Tells the tuner, if there is one, of the answer that ends the call.
    #[inline(never)]
    fn teach_tuner(&self, others_running: bool) {
        let Some(tuner) = self.plan().hedge_tuner() else { return };
        let is_hedge = self.attempt.number > 1;
        if self.history.last_hedge.is_some() {
            tuner.note_late_answer(others_running.then_some(is_hedge));
        }
        // A hedge with no rival has followed a failure, which says nothing of the latency.
        let is_timed = self.history.is_sampled && (others_running || !is_hedge);
        if let Some((started, ended)) = self.attempt.span().filter(|_| is_timed) {
            // The attempt that it beat would have taken at least this long.
            let head_start = tuner.delay().filter(|_| is_hedge).unwrap_or_default();
            tuner.add_sample(head_start.saturating_add(ended.since(started)));
        }
    }

    /// The hedge that is due, unless it has to be skipped.
    fn start_hedge(&mut self) -> Option<Attempt> {
        self.leave_fast_path();
        self.history.last_hedge = Some(clock::now());
        if self.plan().hedge_tuner().is_some() {
            self.history.skipped_hedges = self.history.skipped_hedges.saturating_add(1);
        }
        let Next::StartAfter(wait) = decide(Trigger::HedgeDue, true, || self.facts(None)) else {
            return None;
        };
        let plan = self.plan();
        if plan.hedge_tuner().is_some_and(|tuner| !tuner.take_credit(plan.policy_state.counters.answers())) {
            return None;
        }
        let mut hedge = self.next_attempt(wait);
        swap(&mut self.attempt, &mut hedge);
        let is_admitted = self.reserve_permits();
        swap(&mut self.attempt, &mut hedge);
        is_admitted.then_some(hedge)
    }

    /// As [`settle`](Self::settle), for one of attempts that may overlap. `Some` if the outcome ends the call.
    pub(super) fn settle_hedged<T, E, H: OnRetry<E>>(
        &mut self,
        outcome: &Outcome<T, E>,
        others_running: bool,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        reporter: &mut Reporter<'_, E, H>,
    ) -> Option<Classified> {
        let classified = self.classify(outcome, classify);
        let classified = self.examine(outcome, classified, reporter.describe);
        let (attempt, rejection) = (self.attempt.number, self.cut_short(classified));
        if (self.history.is_sampled || self.history.last_hedge.is_some()) && classified.verdict.health().is_answer() {
            self.teach_tuner(others_running);
        }
        if self.succeed_at_first_try(classified.verdict) || self.end_hedged_attempt(classified, others_running) {
            return Some(classified);
        }
        if classified.verdict.is_retryable() {
            self.report_retry(outcome, rejection, Retrying { attempt, wait: Duration::ZERO }, reject, reporter);
        }
        None
    }

    /// Whether the outcome ends the call. If not, the next hedge may have taken the attempt's place.
    fn end_hedged_attempt(&mut self, classified: Classified, others_running: bool) -> bool {
        match self.end_attempt(classified, others_running) {
            Next::Finish(_) => true,
            Next::AwaitOthers => false,
            Next::StartAfter(_) | Next::HoldBack(_) => {
                self.history.last_hedge = Some(clock::now());
                let per_call_ticket = self.attempt.permits.ticket.filter(|_| !others_running);
                let is_over = !self.reserve_permits() && !others_running;
                if is_over {
                    self.attempt.permits.ticket = per_call_ticket;
                    self.finish(classified);
                }
                is_over
            }
        }
    }

    /// A hedge never waits: it has all its permits at once, or it is as if it had never been planned.
    fn reserve_permits(&mut self) -> bool {
        let is_admitted = self.take_permits(None).is_ok();
        if !is_admitted {
            // A hedge's ticket is never a probe's, so it needs no handing in.
            self.attempt.permits.ticket = None;
            self.attempt.release(&self.params, None);
            self.attempt.retry_after = OptionalDuration::NONE;
            self.history.extra_attempts -= 1;
        }
        is_admitted
    }
}
