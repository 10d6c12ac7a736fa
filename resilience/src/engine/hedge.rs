//! Hedging: extra attempts beside the first, all polled by the call's own future.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::attempts::Runner;
use super::call::{Call, Phase};
use super::settle::{Ended, Judgement};
use super::tally::Counter;
use crate::classify::{Health, Verdict};
use crate::clock::{self, Time};
use crate::event::Event;
use crate::rejection::Rejection;

/// A call's extra attempts. Nothing is allocated until one starts.
pub(super) struct Hedges<Fut> {
    running: Vec<Hedge<Fut>>,
    started: u32,
    /// The server has asked for a wait, so no more may start.
    stopped: bool,
}

impl<Fut> Default for Hedges<Fut> {
    #[inline(always)]
    fn default() -> Self {
        Self { running: Vec::new(), started: 0, stopped: false }
    }
}

struct Hedge<Fut> {
    runner: Pin<Box<Runner<Fut>>>,
    won: bool,
}

impl<Fut> Drop for Hedge<Fut> {
    fn drop(&mut self) {
        if !self.won {
            self.runner.call.note_failure(true, clock::now());
        }
    }
}

impl<T, E, Fut: Future<Output = Result<T, E>>> Hedges<Fut> {
    #[inline(never)]
    pub fn poll(
        &mut self,
        mut first: Pin<&mut Runner<Fut>>,
        cx: &mut Context<'_>,
        mut make: impl FnMut() -> Fut,
        mut classify: impl FnMut(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
    ) -> Poll<Ended<T, E>> {
        // Position 0 is the first attempt. A hedge that starts in this pass is polled in the next, so the task yields.
        let (mut position, mut last) = (usize::from(first.call.phase == Phase::Idle), self.running.len());
        self.running.iter_mut().for_each(|hedge| hedge.runner.as_mut().call().excused = first.call.excused);
        while position <= last {
            let mut runner = if position == 0 { first.as_mut() } else { self.running[position - 1].runner.as_mut() };
            let Poll::Ready(outcome) = runner.as_mut().poll(cx, &mut make) else {
                position += 1;
                continue;
            };
            let judgement = runner.call.judge(&outcome, &mut classify);
            let hedge = position.checked_sub(1).map(|index| self.running.remove(index));
            if let Some(falls_back) = self.settle(first.as_mut(), hedge, judgement, cx) {
                return Poll::Ready(first.call.ended(outcome, falls_back, reject));
            }
            if position == 0 { position = 1 } else { last -= 1 }
        }
        if first.as_mut().poll_hedge_due(cx).is_ready() {
            self.start(first.call(), cx);
        }
        Poll::Pending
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
            return (call.phase == Phase::Idle && self.running.is_empty()).then(|| call.finish(judgement));
        }

        self.running.clear();
        let call = first.stop();
        if let Some(hedge) = &mut hedge {
            hedge.won = verdict.health() != Health::Failure;
            call.give_way_to(hedge.runner.as_mut().call());
        }
        Some(call.conclude(judgement))
    }

    /// Starts a hedge if it can have everything at once.
    fn start(&mut self, first: &mut Call, cx: &mut Context<'_>) {
        let now = clock::now();
        let max = first.plan().hedge.as_ref().map_or(0, |hedge| hedge.max);
        let wanted = |hedges: &Self| hedges.started < max && !hedges.stopped;
        if wanted(self)
            && let Some(call) = first.hedge(self.started + 1, now)
        {
            self.started += 1;
            self.running.push(Hedge { runner: Box::pin(Runner::new(call, None)), won: false });
        }
        if first.phase != Phase::Delayed {
            if wanted(self) { first.schedule_hedge(now) } else { first.wake_at = Time::NEVER }
        }
        cx.waker().wake_by_ref();
    }
}

impl Call {
    /// An extra attempt, already admitted.
    fn hedge(&mut self, earlier_attempts: u32, now: Time) -> Option<Self> {
        self.mark_eventful();
        // Only a closed circuit is clear, so a probe is never hedged.
        let clear = self.circuit().is_none_or(|circuit| circuit.admit_if_clear().is_some());
        if !clear || now >= self.deadline || self.plan().balance().is_some_and(|balance| balance < 1.0) {
            return None;
        }
        let mut hedge = self.sibling();
        (hedge.is_hedge, hedge.phase, hedge.earlier_attempts) = (true, Phase::Tokens, earlier_attempts);
        hedge.take_permits(None).ok()?;
        // Under `counts = "calls"` the first attempt's ticket stands for all.
        hedge.permits.ticket.take_if(|ticket| ticket.is_per_call() && !ticket.is_probe());
        hedge.start(Some(now));
        self.count(Counter::Hedge);
        self.emit(|policy| Event::Hedge { policy, attempt: hedge.attempt_number() });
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
        let per_call = self.permits.ticket.take_if(|ticket| ticket.is_per_call());
        self.hand_in_ticket(Health::Unknown);
        self.abandon_attempt();
        self.take_over(winner);
        self.permits.ticket = self.permits.ticket.or(per_call);
    }
}
