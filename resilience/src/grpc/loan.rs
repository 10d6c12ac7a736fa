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

use crate::classify::Verdict;
use crate::sync::Mutex;

/// What the lender and the borrower both see.
enum Shelf {
    Unread(Body),
    Taken,
    /// The caller's own body has failed, say on a message too large to encode.
    Broken,
}

pub(super) struct Lender {
    /// The request, unless it is on loan.
    request: Option<Request<Body>>,
    /// A copy of its head, if there may be another attempt.
    head: Option<Parts>,
    pub upload: Upload,
}

impl Lender {
    pub fn new(request: Request<Body>, repeats: bool) -> Self {
        let (head, body) = request.into_parts();
        Self {
            head: repeats.then(|| head.clone()),
            request: Some(Request::from_parts(head, body)),
            upload: Upload(None),
        }
    }

    /// The request, unless an earlier attempt has kept it.
    pub fn lend(&mut self) -> Option<Request<Body>> {
        Some(self.request.take()?.map(|body| {
            let shelf = self.upload.0.insert(Arc::new(Mutex::new(Shelf::Unread(body)))).clone();
            Body::new(Loan { shelf, body: None })
        }))
    }

    /// Takes the request back if it can. From then on the last attempt cannot read it.
    pub fn reclaim(&mut self) -> bool {
        let body = self.upload.0.as_deref().and_then(take_unread);
        self.request = self.head.clone().zip(body).map(|(head, body)| Request::from_parts(head, body));
        self.request.is_some()
    }
}

/// What becomes of the body that was lent last.
#[derive(Default)]
pub(super) struct Upload(Option<Arc<Mutex<Shelf>>>);

impl Upload {
    /// A failure is not the server's if the caller's own body has failed.
    pub fn excuse(&self, verdict: Verdict) -> Verdict {
        let is_broken = || self.0.as_ref().is_some_and(|shelf| matches!(*shelf.lock(), Shelf::Broken));
        if !verdict.is_success() && is_broken() { Verdict::permanent() } else { verdict }
    }
}

fn take_unread(shelf: &Mutex<Shelf>) -> Option<Body> {
    let mut shelf = shelf.lock();
    match std::mem::replace(&mut *shelf, Shelf::Taken) {
        Shelf::Unread(body) => Some(body),
        other => {
            *shelf = other;
            None
        }
    }
}

struct Loan {
    shelf: Arc<Mutex<Shelf>>,
    body: Option<Body>,
}

impl HttpBody for Loan {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.body.is_none() {
            self.body = take_unread(&self.shelf);
        }
        let Some(body) = &mut self.body else {
            return Poll::Ready(Some(Err(Status::cancelled("the request has gone to another attempt"))));
        };
        let poll = Pin::new(body).poll_frame(cx);
        if let Poll::Ready(Some(Err(_))) = poll {
            *self.shelf.lock() = Shelf::Broken;
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
