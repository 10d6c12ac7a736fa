//! The one timer of a call, armed only when the call has to wait.

use std::pin::Pin;
use std::sync::Once;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep_until};

use crate::clock::{self, Time};

pin_project! {
    #[derive(Default)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    /// Ready at `time` and never before. It replaces any earlier request.
    #[inline]
    pub fn poll_until(self: Pin<&mut Self>, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        if time == Time::NEVER { Poll::Pending } else { self.poll_sleep(time, cx) }
    }

    fn poll_sleep(self: Pin<&mut Self>, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        let mut slot = self.project().sleep;
        let instant = time.instant();
        if slot.is_none() && (tokio::runtime::worker_index().is_some() || Handle::try_current().is_ok()) {
            slot.set(Some(sleep_until(instant)));
        }
        let Some(mut sleep) = slot.as_pin_mut() else { return poll_without_runtime(time, cx) };
        if sleep.deadline() != instant {
            sleep.as_mut().reset(instant);
        }
        // A body that uses up the task's cooperative budget on every poll must still time out.
        Pin::new(&mut unconstrained(sleep)).poll(cx)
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
