//! Turns a light call into a full one, which goes on from where it stood. That is also how one is cancelled.

use std::mem::ManuallyDrop;

use super::{LightCall, Stage};
use crate::base::rejection::RejectionKind;
use crate::engine::attempt::{State, Timing};
use crate::engine::call::Call;
use crate::engine::pooled::PooledCall;
use crate::runtime::clock;

impl LightCall {
    /// Keeps the full call's code out of the light one's way.
    #[cold]
    #[inline(never)]
    pub(super) fn in_full<R>(&mut self, step: impl FnOnce(&mut Call) -> R) -> R {
        step(self.full())
    }

    /// For a caller that knows from the start that the call will not be light, and has room for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn into_full(self) -> Call {
        let mut new = ManuallyDrop::new(self);
        Call::on(new.plan.take(), new.terms)
    }

    /// The full call, which it is from here on.
    #[inline]
    pub fn full(&mut self) -> &mut Call {
        if self.full.is_none() {
            self.grow();
        }
        self.full.as_mut().expect("it has just grown")
    }

    #[inline(never)]
    fn grow(&mut self) {
        let mut full = PooledCall::new(|| Call::on(self.plan.take(), self.terms));
        let call = &mut *full;
        match std::mem::replace(&mut self.stage, Stage::Full) {
            Stage::Running => {
                self.started.into_iter().for_each(|now| call.start_clocks(now));
                let times_out = self.started.and_then(|now| now.after(call.plan().policy.timeout));
                call.attempt.state = State::Running(Timing { started: self.started, times_out });
                (call.attempt.permits, call.attempt.watch) = (self.permits(call.plan()), self.watch);
                (call.attempt.has_entered, call.picks) = (true, std::mem::take(&mut *self.picks));
            }
            Stage::Refused => {
                call.start_clocks(clock::now());
                call.refuse(RejectionKind::CircuitOpen, self.retry_after.get());
            }
            Stage::Done => call.attempt.state = State::Done,
            Stage::New | Stage::Full => {}
        }
        *self.full = Some(full);
    }

    /// Cancels the call, unless it is over or has not begun.
    #[inline(never)]
    fn end(&mut self) {
        if self.stage == Stage::Running {
            self.grow();
        }
        drop((self.full.take(), self.plan.take()));
    }
}

impl Drop for LightCall {
    /// No field has a drop of its own, so that this is small enough to be inlined.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if !(self.stage == Stage::Done && self.plan.put_back()) {
            self.end();
        }
    }
}
