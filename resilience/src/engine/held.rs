//! A call whose result arrives in parts, such as a stream. It keeps its permits, and its verdict, until the last.

use std::task::{Context, Poll, ready};

use super::call::{Call, Permits, Phase};
use super::settle::Judgement;
use crate::base::classify::Verdict;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::Timer;

impl Call {
    /// Keeps the call going after a success, for [`Held::take`]. `first_item` then limits each attempt.
    pub(crate) fn set_hold(&mut self) {
        (self.holds, self.has_limit) = (true, self.plan().stream.first_item.is_some());
    }

    /// Brings the deadline forward, before a call that holds is polled or before [`Held::take`].
    #[cfg(feature = "tonic")]
    pub(crate) fn end_by(&mut self, deadline: Time) {
        self.deadline = self.deadline.min(deadline);
        self.has_limit |= deadline != Time::NEVER;
    }

    /// Whether this outcome is to be held.
    pub(super) fn hold(&mut self, judgement: Judgement) -> bool {
        let held = self.holds && judgement.verdict.is_success() && !judgement.is_error;
        if held {
            self.heed_hint(judgement.verdict);
            self.cutoff = self.deadline;
            if self.started != Time::NEVER {
                self.responded = clock::now();
            }
        }
        held
    }

    /// A call like this one that holds nothing yet.
    pub(super) fn sibling(&self) -> Self {
        let mut sibling = Self::on(self.lease.clone());
        sibling.members = self.members.clone();
        (sibling.cost, sibling.deadline) = (self.cost, self.deadline);
        (sibling.has_limit, sibling.eventful) = (self.has_limit, self.eventful);
        sibling
    }

    /// Moves a sibling's running attempt here, and leaves it finished.
    pub(super) fn take_over(&mut self, from: &mut Self) {
        self.permits = std::mem::replace(&mut from.permits, Permits::none());
        self.phase = std::mem::replace(&mut from.phase, Phase::Finished);
        (self.started, self.responded, self.cutoff) = (from.started, from.responded, from.cutoff);
        self.attempt = from.attempt;
    }
}

/// Giving up on the rest of a good result is no fault of the dependency, and must not leave it without a verdict: a
/// reader that stops at the last item it needs would otherwise never close a circuit.
struct SucceedsOnDrop(Call);

impl Drop for SucceedsOnDrop {
    fn drop(&mut self) {
        if self.0.phase == Phase::Running {
            self.0.conclude(Judgement::SUCCESS);
        }
    }
}

/// Declare it after what it guards, so that the permits are freed last.
pub(crate) struct Held {
    call: SucceedsOnDrop,
    waiting: bool,
    timer: Timer,
}

impl Held {
    /// The rest of a call that has ended in a success that it holds.
    pub fn take(ended: &mut Call) -> Option<Self> {
        (ended.phase == Phase::Running).then(|| {
            let mut call = ended.sibling();
            call.take_over(ended);
            call.began = ended.began;
            Self { call: SucceedsOnDrop(call), waiting: false, timer: Timer::default() }
        })
    }

    /// Polls for the next part, within the deadline and the `idle` timeout. Time that the reader takes is not idleness.
    /// After an `Err`, drop what was polled and call [`cut`](Self::cut).
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        next: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Cut>> {
        let call = &mut self.call.0;
        // A source that is always ready would never meet the timer.
        if call.deadline != Time::NEVER && clock::now() >= call.deadline {
            return Poll::Ready(Err(Cut(RejectionKind::DeadlineExceeded)));
        }
        if let Poll::Ready(part) = call.poll_body(cx, next) {
            (self.waiting, call.cutoff) = (false, call.deadline);
            return Poll::Ready(Ok(part));
        }
        if !std::mem::replace(&mut self.waiting, true) {
            call.cutoff = call.deadline.min(clock::after(call.plan().stream.idle));
        }
        Poll::Ready(Err(Cut(ready!(call.poll_cutoff(&mut self.timer, cx)))))
    }

    /// As [`Call::set_excused`].
    #[cfg(feature = "http")]
    pub fn set_excused(&mut self, excused: bool) {
        self.call.0.set_excused(excused);
    }

    /// Ends the call with the verdict on its last part.
    pub fn finish(&mut self, verdict: Verdict) {
        self.call.0.conclude(Judgement { verdict, refusal: None, is_error: false });
    }

    /// Ends the call because its time ran out.
    pub fn cut(&mut self, Cut(refusal): Cut) -> Rejection {
        let call = &mut self.call.0;
        call.conclude(call.judge_refusal(refusal));
        call.rejection(refusal)
    }
}

/// A held call's time has run out.
pub(crate) struct Cut(RejectionKind);
