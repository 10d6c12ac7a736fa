//! The one timer of a call, armed only when the call has to wait.

mod alarms;

use std::sync::Once;
use std::task::{Context, Poll};

use alarms::Alarm;

use crate::runtime::clock::{self, Time};

#[derive(Default)]
pub(crate) struct Timer(Option<Alarm>);

impl Timer {
    /// Ready at `time` and never before. It replaces any earlier request.
    #[inline]
    pub fn poll_until(&mut self, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        if time == Time::NEVER { Poll::Pending } else { self.poll_alarm(time, cx) }
    }

    fn poll_alarm(&mut self, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(poll) = self.0.as_ref().filter(|alarm| alarm.time == time).and_then(|alarm| alarm.poll(cx.waker()))
        {
            return poll;
        }
        self.0 = None;
        self.0 = Alarm::set(time, cx.waker());
        if self.0.is_some() { Poll::Pending } else { poll_without_runtime(time, cx) }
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
