//! A deadline that is the caller's: on one call, or on all the calls in a future.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;

use super::attempt::State;
use super::call::Call;
use super::{context, nested};
use crate::base::name::Name;
use crate::base::rejection::{Circumstances, Rejection, RejectionKind};
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::Timer;

impl Call {
    /// Gives the call a deadline of its caller's, `left` from now. It does nothing once the call has been polled.
    pub(crate) fn set_deadline(&mut self, left: Duration) {
        let deadline = clock::now() + left;
        if matches!(self.attempt.state, State::New) && !self.params.is_past_deadline(deadline) {
            (self.params.deadline, self.history.has_callers_deadline) = (Some(deadline), true);
        }
    }

    /// Gives the call a deadline of its policy's. Of several deadlines, the nearest holds.
    #[inline]
    pub(crate) fn end_by(&mut self, deadline: Option<Time>) {
        if deadline.is_some_and(|new| self.params.deadline.is_none_or(|old| new <= old)) {
            (self.params.deadline, self.history.has_callers_deadline) = (deadline, false);
        }
    }

    /// Whether running into `limit` means that the caller has left.
    pub(super) fn is_callers(&self, limit: RejectionKind) -> bool {
        limit == RejectionKind::DeadlineExceeded && self.history.has_callers_deadline
    }
}

/// Gives a future, and all the calls in it, the time that your own caller has `left`, counted from now.
///
/// Inside, [`remaining`](crate::remaining) reports it, no backoff begins that would outlast it, and the adapters pass it
/// on. A nearer deadline around it still holds. It reaches the tasks of [`spawn`](crate::spawn), but does not end them.
///
/// ```
/// # use resilience::resilient;
/// # use std::time::Duration;
/// #[resilient(circuit, retry)]
/// async fn price(item: u64) -> std::io::Result<u64> {
///     Ok(item)
/// }
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let both = async { std::io::Result::Ok(price(1).await? + price(2).await?) };
/// assert_eq!(resilience::with_deadline(Duration::from_millis(800), both).await??, 3);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`DeadlineExceeded`](RejectionKind::DeadlineExceeded) when the time is up. The future is dropped then, so its calls
/// are cancelled: their fallbacks do not run, and no circuit counts a failure. With no time left it is never polled.
pub fn with_deadline<F: IntoFuture>(left: Duration, future: F) -> WithDeadline<F::IntoFuture> {
    WithDeadline { has_begun: false, ..WithDeadline::begun(Some(clock::now() + left), || future.into_future()) }
}

pin_project! {
    /// The future of [`with_deadline`].
    #[must_use = "a future does nothing until it is awaited"]
    pub struct WithDeadline<F> {
        #[pin]
        future: Option<F>,
        deadline: Option<Time>,
        has_begun: bool,
        timer: Timer,
    }
}

impl<F> WithDeadline<F> {
    /// For work that begins in `begin`, as a service's may.
    pub(crate) fn begun(deadline: Option<Time>, begin: impl FnOnce() -> F) -> Self {
        Self { future: Some(context::within(deadline, begin)), deadline, has_begun: true, timer: Timer::default() }
    }
}

impl<F: Future> Future for WithDeadline<F> {
    type Output = Result<F::Output, Rejection>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let Some(future) = this.future.as_mut().as_pin_mut() else { return Poll::Pending };
        *this.has_begun = *this.has_begun || this.deadline.is_none_or(|deadline| clock::now() < deadline);
        if *this.has_begun {
            if let Poll::Ready(output) = context::within(*this.deadline, || future.poll(cx)) {
                return Poll::Ready(Ok(output));
            }
            ready!(this.deadline.map_or(Poll::Pending, |deadline| this.timer.poll_until(deadline, cx)));
        }
        this.future.set(None);
        let circumstances = Circumstances {
            attempts: (*this.has_begun).into(),
            may_have_run: *this.has_begun || nested::has_unsafe_step(),
            is_excused: true,
            last_error: None,
        };
        let name = Name::new(&"with_deadline".into());
        Poll::Ready(Err(Rejection::of_call(RejectionKind::DeadlineExceeded, name, None, circumstances)))
    }
}
