//! Lends a request to an attempt, and gets it back if none of its body was read.
//!
//! Nothing is buffered, so a stream is as good as a single message, and no message can be sent twice.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Request;
use http::request::Parts;
use http_body::{Body as HttpBody, Frame, SizeHint};
use tonic::Status;
use tonic::body::Body;

use super::BoxError;
use crate::adapters::http::{Upload, Watched};
use crate::runtime::sync::Mutex;

/// Holds the body until an attempt starts to read it.
type Shelf = Arc<Mutex<Option<Watched<Body>>>>;

pub(super) struct Lender {
    /// The request, unless it is on loan.
    request: Option<Request<Watched<Body>>>,
    /// A copy of its head, if there may be another attempt.
    head: Option<Parts>,
    /// Where the body of the last loan is.
    shelf: Option<Shelf>,
}

impl Lender {
    pub fn new(request: Request<Body>, repeats: bool) -> (Self, Upload) {
        let (head, body) = request.into_parts();
        let (upload, body) = Upload::watch(body, BoxError::from);
        let copy = repeats.then(|| head.clone());
        (Self { request: Some(Request::from_parts(head, body)), head: copy, shelf: None }, upload)
    }

    /// The request, unless an earlier attempt has kept it.
    pub fn lend(&mut self) -> Option<Request<Body>> {
        Some(self.request.take()?.map(|body| {
            Body::new(Loan { shelf: self.shelf.insert(Arc::new(Mutex::new(Some(body)))).clone(), body: None })
        }))
    }

    /// Takes the body back, and says whether it was unread. From then on the last attempt cannot read it.
    pub fn reclaim(&mut self) -> bool {
        let Some(body) = self.shelf.take().and_then(|shelf| shelf.lock().take()) else { return false };
        self.request = self.head.clone().map(|head| Request::from_parts(head, body));
        true
    }
}

struct Loan {
    shelf: Shelf,
    body: Option<Watched<Body>>,
}

impl HttpBody for Loan {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.body.is_none() {
            let unread = self.shelf.lock().take();
            self.body = unread;
        }
        match &mut self.body {
            Some(body) => Pin::new(body).poll_frame(cx),
            None => Poll::Ready(Some(Err(Status::cancelled("the request has gone to another attempt").into()))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_some_and(HttpBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(HttpBody::size_hint).unwrap_or_default()
    }
}
