//! Hedging: extra attempts beside the first, all polled by the call's own future.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::attempts::Runner;
use super::call::{Call, Phase, Repeat};
use super::settle::{Ended, Judgement};
use crate::base::classify::{Health, Verdict};
use crate::base::event::Event;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::mechanism::counters::Counter;
use crate::runtime::clock::{self, Time};

/// A call's extra attempts, once it has any. Other calls neither allocate nor have anything to drop.
pub(super) struct Kept<Fut>(Option<Box<Hedges<Fut>>>);

impl<Fut> Default for Kept<Fut> {
    #[inline(always)]
    fn default() -> Self {
        Self(None)
    }
}

impl<Fut> Drop for Kept<Fut> {
    /// Dropped in line, the hedges would have every call's destructor save its registers.
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_aside<T>(_: T) {}
        if let Some(hedges) = self.0.take() {
            drop_aside(hedges);
        }
    }
}

struct Hedges<Fut> {
    running: Vec<Hedge<Fut>>,
    started: u32,
    /// The server has asked for a wait, so no more may start.
    stopped: bool,
}

struct Hedge<Fut> {
    runner: Pin<Box<Runner<Fut>>>,
    /// It has run, and has not won.
    futile: bool,
}

impl<Fut> Drop for Hedge<Fut> {
    fn drop(&mut self) {
        if self.futile {
            self.runner.call.note_failure(true, clock::now());
        }
    }
}

/// One poll of all of a call's attempts. If a hedge's body panics, it makes that attempt the call's own, so that the call
/// ends as it does when its first attempt panics.
struct Pass<'a, Fut> {
    hedges: &'a mut Hedges<Fut>,
    first: Pin<&'a mut Runner<Fut>>,
}

impl<Fut> Drop for Pass<'_, Fut> {
    fn drop(&mut self) {
        if let Some(index) = self.hedges.running.iter().position(|hedge| hedge.runner.call.phase == Phase::Polling) {
            let mut culprit = self.hedges.running.remove(index);
            self.hedges.running.clear();
            self.first.as_mut().stop().give_way_to(culprit.runner.as_mut().stop());
        }
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Kept<Fut> {
    /// Polls all the attempts of a call.
    #[inline(never)]
    pub fn poll(
        &mut self,
        first: Pin<&mut Runner<Fut>>,
        cx: &mut Context<'_>,
        make: impl FnMut() -> Fut,
        classify: impl FnMut(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Poll<Ended<T, E>> {
        let mut fresh = Hedges { running: Vec::new(), started: 0, stopped: false };
        let poll = self.0.as_deref_mut().unwrap_or(&mut fresh).pass(first, cx, make, classify, reject);
        // With none started, whatever stops hedging also ends the call.
        if fresh.started > 0 {
            self.0 = Some(Box::new(fresh));
        }
        poll
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Hedges<Fut> {
    fn pass(
        &mut self,
        first: Pin<&mut Runner<Fut>>,
        cx: &mut Context<'_>,
        mut make: impl FnMut() -> Fut,
        mut classify: impl FnMut(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Poll<Ended<T, E>> {
        let Pass { hedges, first } = &mut Pass { hedges: self, first };
        // Position 0 is the first attempt. A hedge that is admitted in this pass runs in the next, so the task yields.
        let (mut position, mut last) = (usize::from(first.call.phase == Phase::Idle), hedges.running.len());
        while position <= last {
            if position > 0
                && let Err(refusal) = hedges.running[position - 1].launch()
            {
                let retry_after = hedges.running.remove(position - 1).runner.call.retry_after;
                if hedges.are_all_over(&first.call) {
                    // Like a retry that is refused after its backoff.
                    first.as_mut().call().retry_after = retry_after;
                    return Poll::Ready(first.as_mut().call().settle_last(Err(refusal), classify, reject));
                }
                last -= 1;
                continue;
            }
            let mut runner = if position == 0 { first.as_mut() } else { hedges.running[position - 1].runner.as_mut() };
            let Poll::Ready(outcome) = runner.as_mut().poll(cx, &mut make) else {
                position += 1;
                continue;
            };
            let judgement = runner.call.judge(&outcome, &mut classify);
            let hedge = position.checked_sub(1).map(|index| hedges.running.remove(index));
            if let Some(falls_back) = hedges.settle(first.as_mut(), hedge, judgement, cx) {
                return Poll::Ready(first.call.ended(outcome, falls_back, reject));
            }
            if position == 0 { position = 1 } else { last -= 1 }
        }
        if first.as_mut().poll_hedge_due(cx).is_ready() {
            hedges.start(first.as_mut().call(), cx);
        }
        Poll::Pending
    }

    fn are_all_over(&self, first: &Call) -> bool {
        first.phase == Phase::Idle && self.running.is_empty()
    }

    /// Takes the outcome of a hedge, or else of the first attempt. If it ends the call: whether the fallback runs.
    fn settle(
        &mut self,
        mut first: Pin<&mut Runner<Fut>>,
        mut hedge: Option<Hedge<Fut>>,
        judgement: Judgement,
        cx: &mut Context<'_>,
    ) -> Option<bool> {
        let verdict = judgement.verdict;
        if verdict.is_retryable() {
            hedge.as_mut().map_or(first.as_mut().call(), |hedge| hedge.runner.as_mut().call()).retire(judgement);
            drop(hedge);
            let call = first.call();
            self.stopped |= verdict.hint.is_some();
            if call.may_repeat(verdict) {
                self.start(call, cx);
            }
            return self.are_all_over(call).then(|| call.finish(judgement));
        }

        self.running.clear();
        let call = first.stop();
        if let Some(hedge) = &mut hedge {
            hedge.futile = verdict.health() == Health::Failure;
            call.give_way_to(hedge.runner.as_mut().call());
        }
        Some(call.conclude(judgement))
    }

    /// Admits a hedge if it can have everything at once.
    fn start(&mut self, first: &mut Call, cx: &mut Context<'_>) {
        let now = clock::now();
        let max = first.plan().hedge.as_ref().map_or(0, |hedge| hedge.max);
        let wanted = |hedges: &Self| hedges.started < max && !hedges.stopped;
        if wanted(self)
            && let Some(call) = first.hedge(self.started.saturating_add(2), now)
        {
            self.started += 1;
            self.running.push(Hedge { runner: Box::pin(Runner::new(call, None)), futile: false });
        }
        first.hedge_at = if wanted(self) { first.hedge_due_after(now) } else { Time::NEVER };
        // The next pass launches it, and arms the timer for the one after.
        cx.waker().wake_by_ref();
    }
}

impl<Fut> Hedge<Fut> {
    /// Starts the attempt, unless it has started. Since it was admitted, the circuit may have opened.
    fn launch(&mut self) -> Result<(), RejectionKind> {
        let call = self.runner.as_mut().call();
        if call.has_started() {
            return Ok(());
        }
        let now = clock::now();
        if now >= call.deadline {
            return Err(RejectionKind::DeadlineExceeded);
        }
        call.take_permits(None)?;
        call.start(Some(now));
        call.count(Counter::Hedge);
        call.emit(|policy| Event::Hedge { policy, attempt: call.attempt });
        self.futile = true;
        Ok(())
    }
}

impl Call {
    /// When the next hedge is due, or never if the call may have none.
    #[inline]
    pub(super) fn hedge_due_after(&self, start: Time) -> Time {
        let after = self.plan().hedge.as_ref().and_then(|hedge| hedge.after);
        start.after(after.filter(|_| !self.is_hedge && self.repeat == Repeat::Always))
    }

    /// An extra attempt, already admitted.
    fn hedge(&mut self, attempt: u32, now: Time) -> Option<Self> {
        self.mark_eventful();
        // A half-open circuit refuses calls, so a probe is never hedged.
        let clear = self.circuit().is_none_or(|circuit| circuit.refuses_nothing());
        if !clear || now >= self.deadline || self.plan().balance().is_some_and(|balance| balance < 1.0) {
            return None;
        }
        let mut hedge = self.sibling();
        (hedge.is_hedge, hedge.phase, hedge.attempt) = (true, Phase::Tokens, attempt);
        hedge.take_permits(None).ok()?;
        Some(hedge)
    }

    /// Ends an attempt that failed, while the call may go on.
    fn retire(&mut self, judgement: Judgement) {
        self.record(judgement);
        self.note_failure(false, clock::now());
        self.free_after(judgement);
        self.phase = Phase::Idle;
    }

    /// Drops this call's own attempt, and makes the winner's its own.
    fn give_way_to(&mut self, winner: &mut Self) {
        // Under `counts = "calls"` no attempt has handed in its ticket, and any one of them stands for the call.
        let per_call = self.permits.ticket.take_if(|ticket| ticket.is_per_call());
        self.hand_in_ticket(Health::Unknown);
        self.abandon_attempt();
        self.take_over(winner);
        self.permits.ticket = self.permits.ticket.or(per_call);
    }
}
