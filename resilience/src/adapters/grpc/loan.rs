//! Lends a request to each attempt, for as long as it can be sent from its start.
//!
//! Messages are kept as the attempts read them, without a copy. The first is kept whatever its size, since the caller had
//! it in memory, so a unary call can always be sent again. A stream that outgrows its limit goes on in the attempt that
//! has read the most.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::Request;
use http::request::Parts;
use http_body::{Body as HttpBody, Frame};
use smallvec::SmallVec;
use tonic::Status;
use tonic::body::Body;

use super::BoxError;
use crate::adapters::http::{Upload, Watched};
use crate::runtime::sync::Mutex;

#[derive(Clone)]
pub(super) struct Lender(Arc<Shared>);

struct Shared {
    head: Parts,
    tape: Mutex<Tape>,
}

struct Tape {
    /// `None` once it has ended.
    source: Option<Watched<Body>>,
    /// `None` once there can be no new reader, since they have outgrown their room or the source has failed.
    frames: Option<SmallVec<[Bytes; 1]>>,
    /// The bytes left for frames after the first.
    room: usize,
    readers: SmallVec<[Reader; 1]>,
    loans_made: u64,
}

struct Reader {
    id: u64,
    /// The next frame to read, or `None` until it is first polled.
    position: Option<usize>,
    waker: Option<Waker>,
}

impl Lender {
    pub fn new(request: Request<Body>, room: usize) -> (Self, Upload) {
        let (head, body) = request.into_parts();
        let (upload, source) = Upload::watch(body, BoxError::from);
        let tape =
            Tape { source: Some(source), frames: Some(SmallVec::new()), room, readers: SmallVec::new(), loans_made: 0 };
        (Self(Arc::new(Shared { head, tape: Mutex::new(tape) })), upload)
    }

    pub fn head(&self) -> &Parts {
        &self.0.head
    }

    pub fn can_lend(&self) -> bool {
        self.0.tape.lock().frames.is_some()
    }

    /// The request from its start, unless that is gone.
    pub fn lend(&self) -> Option<(Request<Body>, Receipt)> {
        let id = {
            let mut tape = self.0.tape.lock();
            tape.frames.as_ref()?;
            tape.loans_made += 1;
            let id = tape.loans_made;
            tape.readers.push(Reader { id, position: None, waker: None });
            id
        };
        let body = Body::new(Loan { lender: self.clone(), id });
        Some((Request::from_parts(self.0.head.clone(), body), Receipt { lender: self.clone(), id: Some(id) }))
    }
}

/// Takes a loan back when it is dropped, so that an attempt that is over reads no more of the caller's stream.
pub(super) struct Receipt {
    lender: Lender,
    id: Option<u64>,
}

/// How far a loan had come when it was taken back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Returned {
    Unread,
    Read,
    /// The request went on in another attempt.
    Overtaken,
}

impl Receipt {
    /// Lets the attempt go on reading.
    pub fn waive(&mut self) {
        self.id = None;
    }

    pub fn take_back(&mut self) -> Returned {
        let Some(id) = self.id.take() else { return Returned::Read };
        let mut tape = self.lender.0.tape.lock();
        tape.wake_readers();
        match tape.find(id).map(|index| tape.readers.swap_remove(index).position) {
            Some(None) => Returned::Unread,
            Some(Some(_)) => Returned::Read,
            None => Returned::Overtaken,
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.take_back();
    }
}

impl Tape {
    fn find(&self, id: u64) -> Option<usize> {
        self.readers.iter().position(|reader| reader.id == id)
    }

    /// The source wakes only the reader that polled it last, so each one that moves on or leaves wakes the others.
    fn wake_readers(&mut self) {
        self.readers.iter_mut().filter_map(|reader| reader.waker.take()).for_each(Waker::wake);
    }

    fn poll_read(&mut self, id: u64, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(index) = self.find(id) else { return Poll::Ready(Some(Err(gone().into()))) };
        let position = self.readers[index].position.get_or_insert(0);
        if let Some(frame) = self.frames.as_ref().and_then(|frames| frames.get(*position)) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(frame.clone()))));
        }
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let Poll::Ready(next) = Pin::new(source).poll_frame(cx) else {
            self.readers[index].waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        self.wake_readers();
        match &next {
            None => self.source = None,
            Some(frame) => match frame.as_ref().ok().and_then(Frame::data_ref).and_then(|data| self.keep(data)) {
                Some(kept) => self.readers[index].position = Some(kept),
                None => {
                    self.frames = None;
                    self.readers.retain(|reader| reader.id == id);
                }
            },
        }
        Poll::Ready(next)
    }

    /// How many frames are kept, if this one fits.
    fn keep(&mut self, data: &Bytes) -> Option<usize> {
        let frames = self.frames.as_mut()?;
        if !frames.is_empty() {
            self.room = self.room.checked_sub(data.len() + size_of::<Bytes>())?;
        }
        frames.push(data.clone());
        Some(frames.len())
    }
}

pub(super) fn gone() -> Status {
    Status::cancelled("the request has gone to another attempt")
}

struct Loan {
    lender: Lender,
    id: u64,
}

impl HttpBody for Loan {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.lender.0.tape.lock().poll_read(self.id, cx)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.lender.0.tape.lock().wake_readers();
    }
}
