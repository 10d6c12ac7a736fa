//! The one timer of a call, armed only when the call has to wait.

mod alarms;
mod lazy;

use std::sync::Once;
use std::task::{Context, Poll};
use std::time::Duration;

pub(crate) use alarms::Alarm;
pub(crate) use lazy::{LazyAlarm, LazyAlarms};

use crate::runtime::clock::{self, Time};

/// How long a task that has been woken may take to run, before it is taken for one that is not being polled.
pub(crate) const GRACE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Timer(Option<Alarm>);

impl Timer {
    /// Ready at `time` and never before. It replaces any earlier request.
    pub fn poll_until(&mut self, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        let poll = self.0.as_ref().filter(|alarm| alarm.time == time).and_then(|alarm| alarm.poll(cx.waker()));
        if poll == Some(Poll::Pending) {
            return Poll::Pending;
        }
        self.0 = None;
        poll.unwrap_or_else(|| {
            self.0 = Alarm::set(time, cx.waker());
            if self.0.is_some() { Poll::Pending } else { poll_without_runtime(time, cx) }
        })
    }
}

/// With no runtime there is no timer, and we start no thread: all that is left is to keep looking at the clock.
#[cold]
fn poll_without_runtime(time: Time, cx: &mut Context<'_>) -> Poll<()> {
    static WARNED: Once = Once::new();
    if clock::now() >= time {
        return Poll::Ready(());
    }
    WARNED.call_once(|| tracing::warn!("a call waits outside a tokio runtime, which keeps a core busy"));
    cx.waker().wake_by_ref();
    Poll::Pending
}
