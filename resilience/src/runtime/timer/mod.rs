//! The one timer of a call, armed only when the call has to wait.

mod alarms;
mod lazy;
pub(crate) mod park;
mod sleep;

use std::task::{Context, Poll};
use std::time::Duration;

pub(crate) use alarms::Alarm;
pub(crate) use lazy::{LazyAlarm, LazyAlarms};

use crate::runtime::clock::Time;
use crate::runtime::seldom::Seldom;

/// How long a task that has been woken may take to run, before it is taken for one that is not being polled.
pub(crate) const GRACE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Timer(Seldom<Alarm>);

impl Timer {
    /// Ready at `time` and never before. It replaces any earlier request.
    pub fn poll_until(&mut self, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        let poll = self.0.as_ref().filter(|alarm| alarm.time == time).and_then(|alarm| alarm.poll(cx.waker()));
        if poll == Some(Poll::Pending) {
            return Poll::Pending;
        }
        self.0.clear();
        poll.unwrap_or_else(|| {
            *self.0 = Some(Alarm::set(time, cx.waker()));
            Poll::Pending
        })
    }
}
