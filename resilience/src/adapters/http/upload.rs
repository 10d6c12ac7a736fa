//! Tells the caller's faults from the dependency's, by watching the request's body as it is read.
//!
//! Otherwise any client of a gateway could open a circuit for all the others, by uploading slowly or by hanging up.

use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http_body::{Body, Frame, SizeHint};

use super::BoxError;
use crate::base::classify::{Health, Verdict};
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Mutex;

#[derive(Clone, Copy, Default)]
struct Progress {
    /// The reader has asked for more than the caller has given.
    waiting: bool,
    failed: bool,
    /// When the first wait for the caller began, and when the latest ended.
    waits: Option<(Time, Time)>,
}

/// How a request's body is coming along. The default is for a body that is all there.
#[derive(Clone, Default)]
pub(crate) struct Upload(Option<Arc<Mutex<Progress>>>);

impl Upload {
    /// `convert` makes the watched body's errors.
    pub fn watch<B: Body>(body: B, convert: fn(B::Error) -> BoxError) -> (Self, Watched<B>) {
        let progress = Arc::new(Mutex::new(Progress::default()));
        (Self(Some(progress.clone())), Watched { body, convert, waiting: false, progress })
    }

    #[inline]
    fn progress(&self) -> Option<Progress> {
        self.0.as_ref().map(|progress| *progress.lock())
    }

    /// Whether a timeout now would be the caller's doing: it is being waited for, or was for most of the time so far.
    #[inline]
    pub fn is_late(&self) -> bool {
        let took_most = |(began, ended): (Time, Time)| ended.since(began) > clock::now().since(ended);
        self.progress().is_some_and(|now| now.waiting || now.failed || now.waits.is_some_and(took_most))
    }

    /// The verdict on a response. Whatever a server says to half a request is not held against it.
    #[inline]
    pub fn judge_response(&self, verdict: Verdict) -> Verdict {
        let failed = !verdict.is_success() && self.progress().is_some_and(|progress| progress.failed);
        if failed { Verdict::uncounted() } else { verdict }
    }

    /// The verdict on a broken exchange. A server may well hang up on a caller that keeps it waiting.
    pub fn judge_break(&self, verdict: Verdict) -> Verdict {
        match self.progress() {
            Some(Progress { failed: true, .. }) => Verdict::uncounted(),
            Some(Progress { waiting: true, .. }) if verdict.health() == Health::Failure => Verdict::conflict(),
            _ => verdict,
        }
    }
}

/// A body that reports to its [`Upload`].
pub(crate) struct Watched<B: Body> {
    body: B,
    convert: fn(B::Error) -> BoxError,
    /// As in `progress`, so that a body that is all there never takes the lock.
    waiting: bool,
    progress: Arc<Mutex<Progress>>,
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let poll = Pin::new(&mut self.body).poll_frame(cx).map_err(self.convert);
        if matches!(poll, Poll::Ready(Some(Err(_)))) {
            self.progress.lock().failed = true;
        }
        if std::mem::replace(&mut self.waiting, poll.is_pending()) != poll.is_pending() {
            let (mut progress, now) = (self.progress.lock(), clock::now());
            progress.waiting = poll.is_pending();
            progress.waits = Some((progress.waits.map_or(now, |(began, _)| began), now));
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The caller's own body could not be read.
#[derive(Debug)]
pub(crate) struct UploadFailed(BoxError);

impl UploadFailed {
    pub fn because(cause: impl Into<BoxError>) -> BoxError {
        Box::new(Self(cause.into()))
    }
}

impl fmt::Display for UploadFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request's body could not be read")
    }
}

impl Error for UploadFailed {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;
    use std::time::Duration;

    use bytes::Bytes;

    use super::*;

    type Step = Poll<Option<Result<Frame<Bytes>, &'static str>>>;

    /// Takes these steps, last first.
    struct Scripted(Vec<Step>);

    impl Body for Scripted {
        type Data = Bytes;
        type Error = &'static str;

        fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Step {
            self.0.pop().unwrap()
        }

        fn is_end_stream(&self) -> bool {
            self.0.is_empty()
        }

        fn size_hint(&self) -> SizeHint {
            SizeHint::with_exact(self.0.len() as u64)
        }
    }

    fn poll(body: &mut Watched<Scripted>) -> Option<BoxError> {
        match Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(frame) => frame?.err(),
            Poll::Pending => None,
        }
    }

    /// Here locks are loom's, which work only inside a model.
    fn on_paused_time(test: impl AsyncFn() + Copy + Send + Sync + 'static) {
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let thread = || loom::thread::Builder::new().stack_size(1 << 18);
        loom::model(move || thread().spawn(move || runtime().block_on(test())).unwrap().join().unwrap());
    }

    #[test]
    fn a_caller_is_late_while_it_is_waited_for_and_for_as_long_again() {
        on_paused_time(async || {
            let (upload, mut body) =
                Upload::watch(Scripted(vec![Poll::Ready(None), Poll::Pending]), UploadFailed::because);
            assert_eq!((upload.is_late(), body.size_hint().exact()), (false, Some(2)));
            poll(&mut body);
            assert!(upload.is_late());
            let verdicts = [Verdict::transient(), Verdict::permanent()].map(|verdict| upload.judge_break(verdict));
            assert_eq!(verdicts, [Verdict::conflict(), Verdict::permanent()]);

            tokio::time::advance(Duration::from_millis(10)).await;
            poll(&mut body);
            assert_eq!((upload.judge_break(Verdict::transient()), body.is_end_stream()), (Verdict::transient(), true));
            for (millis, is_late) in [(9, true), (1, false), (1, false)] {
                tokio::time::advance(Duration::from_millis(millis)).await;
                assert_eq!(upload.is_late(), is_late);
            }
        });
    }

    #[test]
    fn a_body_that_fails_is_the_callers_fault_and_says_why() {
        on_paused_time(async || {
            let (upload, mut body) =
                Upload::watch(Scripted(vec![Poll::Ready(Some(Err("reset")))]), UploadFailed::because);
            let error = poll(&mut body).unwrap();
            assert_eq!(format!("{error}: {}", error.source().unwrap()), "the request's body could not be read: reset");
            assert_eq!((upload.is_late(), upload.judge_break(Verdict::transient())), (true, Verdict::uncounted()));
        });
    }
}
