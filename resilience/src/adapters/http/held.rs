//! A response's body that keeps its call's slot, and its verdict, until it ends, fails, idles or is dropped.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::{BoxError, Upload};
use crate::base::classify::Verdict;
use crate::engine::Held;

pin_project! {
    pub(crate) struct HeldBody<B> {
        // `None` once it has ended.
        #[pin]
        body: Option<B>,
        held: Held,
        upload: Upload,
    }
}

impl<B> HeldBody<B> {
    pub fn new(body: B, held: Held, upload: Upload) -> Self {
        Self { body: Some(body), held, upload }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for HeldBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let mut this = self.project();
        let Some(mut body) = this.body.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        let last = match ready!(this.held.poll(cx, |cx| body.as_mut().poll_frame(cx))) {
            Ok(Some(Ok(frame))) if !body.is_end_stream() => return Poll::Ready(Some(Ok(frame))),
            last => last,
        };
        this.body.set(None);
        Poll::Ready(match last {
            Ok(Some(Err(error))) => {
                this.held.finish(this.upload.judge_break(Verdict::transient()));
                Some(Err(error.into()))
            }
            Ok(frame) => {
                this.held.finish(Verdict::success());
                frame.and_then(Result::ok).map(Ok)
            }
            Err(cut) => {
                this.held.set_excused(this.upload.is_late());
                Some(Err(this.held.cut(cut).into()))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}
