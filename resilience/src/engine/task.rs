//! A task that is nested in the call that spawns it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::task::{JoinError, JoinHandle};

use super::context::{self, Frame, Notes};
use super::nested::{self, Nested};
use crate::mechanism::bulkhead::LenderId;

/// As [`tokio::spawn`], but the task is part of the attempt that spawns it.
///
/// It sees that attempt's [`remaining`](crate::remaining) time, number and priority, and an unsafe step in it stops the
/// retries of the calls around it.
///
/// Until the task has been awaited it might yet take such a step, so they are not retried or hedged meanwhile, even if
/// they say `idempotent = true`. It does not share their circuits or slots, and like any task it runs on if it is not
/// aborted.
///
/// ```
/// # use resilience::resilient;
/// #[resilient(retry(idempotent = false))]
/// async fn charge() -> std::io::Result<()> {
///     Ok(())
/// }
///
/// #[resilient(retry, deadline = "2s")]
/// async fn check_out() -> std::io::Result<()> {
///     let payment = resilience::spawn(charge());
///     payment.await? // If this fails, the customer is not charged again.
/// }
/// ```
///
/// # Panics
///
/// Outside a tokio runtime.
#[track_caller]
pub fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> Task<F::Output> {
    let frame = Frame {
        attempt: context::attempt(),
        cutoff: context::cutoff(),
        priority: context::priority(),
        ..Frame::default()
    };
    let (start, parent) = (Nested::for_task(), context::search(|frame, notes| frame.attempt.map(|_| notes.name())));
    // The task might call `stop_retries` or commit, which nobody can vouch for.
    nested::count_stop(1);
    let handle = tokio::spawn(Carried { future, frame, notes: Notes { nested: start, ..Notes::default() } });
    Task { handle, start, parent }
}

pin_project! {
    struct Carried<F> {
        #[pin]
        future: F,
        frame: Frame,
        notes: Notes,
    }
}

impl<F: Future> Future for Carried<F> {
    type Output = (F::Output, Nested);

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let output = ready!(context::run_in(*this.frame, this.notes, || this.future.poll(cx)));
        Poll::Ready((output, this.notes.nested))
    }
}

/// What [`spawn`] returns. Await it for the task's output.
pub struct Task<T> {
    handle: JoinHandle<(T, Nested)>,
    start: Nested,
    /// The attempt that spawned it.
    parent: Option<LenderId>,
}

impl<T> Task<T> {
    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        self.handle.abort();
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (output, nested) = ready!(Pin::new(&mut self.handle).poll(cx))?;
        nested.report_task(self.start, true, |notes| self.parent.is_some() && notes.lent_as == self.parent);
        Poll::Ready(Ok(output))
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.handle.id()).finish()
    }
}
