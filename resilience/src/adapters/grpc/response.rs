//! A response's body, which ends the call when its trailers come.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tonic::Status;

use super::{BoxError, status};
use crate::adapters::http::Upload;
use crate::base::classify::{Classify, Verdict};
use crate::engine::Held;

pin_project! {
    /// The body of a [`PolicyChannel`](super::PolicyChannel)'s response. It holds the call's slot until it ends or is
    /// dropped.
    pub struct ResponseBody<B> {
        // `None` once it is cut short.
        #[pin]
        body: Option<B>,
        // `None` once the call has its verdict.
        held: Option<Held>,
        upload: Upload,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(body: B, held: Option<Held>, upload: Upload) -> Self {
        Self { body: Some(body), held, upload }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, Status>>> {
        let mut this = self.project();
        let Some(body) = this.body.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        let next = |cx: &mut Context<'_>| body.poll_frame(cx).map_err(|error| Status::from_error(error.into()));
        let Some(held) = this.held else { return next(cx) };

        let polled = ready!(held.poll(cx, next));
        let is_late = polled.is_err() && this.upload.is_late();
        let frame = match polled {
            Ok(frame) => {
                let Some(verdict) = final_verdict(&frame) else { return Poll::Ready(frame) };
                held.finish(this.upload.judge_response(verdict));
                frame
            }
            Err(cut) => {
                this.body.set(None);
                held.set_excused(is_late);
                Some(Err(held.cut(cut).into()))
            }
        };
        *this.held = None;
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_none() && self.body.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(B::size_hint).unwrap_or_default()
    }
}

/// The verdict on the call, if this frame ends it. A response that ends without a status was cut off.
fn final_verdict<D>(frame: &Option<Result<Frame<D>, Status>>) -> Option<Verdict> {
    Some(match frame {
        Some(Ok(frame)) => match status::in_headers(frame.trailers_ref()?) {
            Some(Ok(())) => Verdict::success(),
            Some(Err(status)) => status.classify(),
            None => Verdict::fatal(),
        },
        Some(Err(status)) => status.classify(),
        None => Verdict::fatal(),
    })
}
