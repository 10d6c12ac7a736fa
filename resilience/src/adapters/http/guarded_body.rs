//! A response's body that keeps its call's verdict, and perhaps its slot, until it ends, fails, idles or is dropped.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::{BoxError, Upload};
use crate::base::classify::Verdict;
use crate::engine::{Part, StreamGuard};

pin_project! {
    pub(crate) struct GuardedBody<B> {
        // `None` once it has ended.
        #[pin]
        body: Option<B>,
        guard: StreamGuard,
        upload: Upload,
    }
}

impl<B> GuardedBody<B> {
    pub fn new(body: B, guard: StreamGuard, upload: Upload) -> Self {
        Self { body: Some(body), guard, upload }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for GuardedBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let this = self.project();
        let next = |mut body: Pin<&mut B>, cx: &mut Context<'_>| {
            body.as_mut().poll_frame(cx).map(|frame| match frame {
                Some(Ok(_)) if !body.is_end_stream() => Part::More(frame),
                Some(Err(_)) => Part::Last(frame, this.upload.judge_break(Verdict::transient())),
                _ => Part::Last(frame, Verdict::success()),
            })
        };
        Poll::Ready(match ready!(this.guard.poll_next(cx, this.body, next, || this.upload.is_late())) {
            Some(Ok(frame)) => frame.map(|frame| frame.map_err(Into::into)),
            // As an `io::Error`, so that reqwest's `is_timeout` knows it.
            Some(Err(rejection)) => Some(Err(io::Error::from(rejection).into())),
            None => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}
