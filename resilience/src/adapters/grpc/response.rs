//! A response's body, which ends the call when its trailers come.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tonic::Status;

use super::channel::Hooks;
use super::{BoxError, status};
use crate::adapters::http::Upload;
use crate::base::classify::Verdict;
use crate::engine::{Part, StreamGuard};

pin_project! {
    /// The body of a [`PolicyChannel`](super::PolicyChannel)'s response. It holds the call's slot until it ends or is
    /// dropped.
    pub struct ResponseBody<B> {
        // `None` once the guard has ended the call.
        #[pin]
        body: Option<B>,
        // `None` if the response's head ended the call.
        guard: Option<StreamGuard>,
        upload: Upload,
        hooks: Hooks,
        // What is left of a fallback's response, last frame first.
        canned: Vec<Frame<Bytes>>,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(body: B, guard: Option<StreamGuard>, upload: Upload, hooks: Hooks) -> Self {
        Self { body: Some(body), guard, upload, hooks, canned: Vec::new() }
    }

    /// A response of one encoded message.
    pub(super) fn of_message(message: &[u8]) -> Result<Response<Self>, Status> {
        let too_large = |_| Status::internal("the fallback's message is larger than 4 GB");
        let mut framed = Vec::with_capacity(5 + message.len());
        framed.put_u8(0); // It is not compressed.
        framed.put_u32(message.len().try_into().map_err(too_large)?);
        framed.put_slice(message);
        let trailers = HeaderMap::from_iter([(status::HEADER, 0.into())]);
        let canned = vec![Frame::trailers(trailers), Frame::data(framed.into())];
        let (upload, hooks) = Default::default();
        let mut response = Response::new(Self { body: None, guard: None, upload, hooks, canned });
        response.headers_mut().insert(CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
        Ok(response)
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, Status>>> {
        let this = self.project();
        if let Some(frame) = this.canned.pop() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let poll_frame = |body: Pin<&mut B>, cx: &mut Context<'_>| {
            body.poll_frame(cx).map_err(|error| Status::from_error(error.into()))
        };
        let Some(guard) = this.guard else {
            return this.body.as_pin_mut().map_or(Poll::Ready(None), |body| poll_frame(body, cx));
        };
        let next = |body: Pin<&mut B>, cx: &mut Context<'_>| {
            poll_frame(body, cx).map(|frame| match final_verdict(&frame, this.hooks) {
                Some(verdict) => Part::Last(frame, this.upload.judge_response(verdict)),
                None => Part::More(frame),
            })
        };
        let part = ready!(guard.poll_next(cx, this.body, next, || this.upload.is_late()));
        Poll::Ready(part.and_then(|part| part.unwrap_or_else(|rejection| Some(Err(rejection.into())))))
    }

    fn is_end_stream(&self) -> bool {
        self.canned.is_empty() && self.body.as_ref().is_none_or(|body| self.guard.is_none() && body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(B::size_hint).unwrap_or_default()
    }
}

/// The verdict on the call, if this frame ends it. A response that ends without a status was cut off.
fn final_verdict<D>(frame: &Option<Result<Frame<D>, Status>>, hooks: &Hooks) -> Option<Verdict> {
    Some(match frame {
        Some(Ok(frame)) => match status::in_headers(frame.trailers_ref()?) {
            Some(Ok(())) => Verdict::success(),
            Some(Err(status)) => hooks.classify(&status),
            None => Verdict::fatal(),
        },
        Some(Err(status)) => hooks.classify(status),
        None => Verdict::fatal(),
    })
}
