//! Waits until a circuit would admit a call, without making one.

use std::future::poll_fn;
use std::task::Poll;

use super::{CircuitBreaker, Turn, TurnEnd, Waiters};
use crate::runtime::sync::{Standing, WaiterId};
use crate::runtime::timer::Timer;

/// Leaves the queue when it is dropped.
struct Place<'a>(&'a Waiters, Option<WaiterId>);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|id| self.0.leave(id));
    }
}

impl CircuitBreaker {
    pub async fn ready(&self) {
        if self.refuses_nothing() {
            return;
        }
        let (mut place, mut timer) = (Place(self.waiters(), None), Timer::default());
        poll_fn(|cx| {
            let Place(waiters, id) = &mut place;
            // Calls that wait go first, since they have their work in hand.
            let id = *id.get_or_insert_with(|| waiters.join(Standing::default().rank().behind(), cx.waker()).0);
            while let Turn::Waiting(due) = waiters.collect(id, cx.waker()) {
                if due.is_none_or(|due| timer.poll_until(due, cx).is_pending()) {
                    return Poll::Pending;
                }
            }
            waiters.end_turn(TurnEnd::Unanswered);
            Poll::Ready(())
        })
        .await;
    }
}
