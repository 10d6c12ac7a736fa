//! A short body that is still arriving, readable any number of times.
//!
//! It is recorded as the attempts read it, and not up front, so that a slow caller is under the policy's limits too.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::{BoxError, UploadFailed};

struct Tape<B> {
    /// `None` once it has ended.
    source: Option<B>,
    /// Copied, since each small frame may keep a large buffer alive.
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    failed: bool,
    /// The source wakes only the reader that polled it last, so each reader that moves on wakes the others.
    readers: Vec<Waker>,
}

/// One reading of the body.
pub(crate) struct Replay<B> {
    tape: Arc<Mutex<Tape<B>>>,
    length: usize,
    position: usize,
    ended: bool,
}

impl<B> Replay<B> {
    /// No more than `length` bytes are ever kept, whatever the source yields.
    pub fn new(source: B, length: usize) -> Self {
        let tape = Tape { source: Some(source), data: Vec::new(), trailers: None, failed: false, readers: Vec::new() };
        Self { tape: Arc::new(Mutex::new(tape)), length, position: 0, ended: false }
    }

    /// Another reading, from the start.
    pub fn again(&self) -> Self {
        Self { tape: self.tape.clone(), length: self.length, position: 0, ended: false }
    }
}

fn lock<B>(tape: &Mutex<Tape<B>>) -> MutexGuard<'_, Tape<B>> {
    tape.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Tape<B> {
    /// Records one more frame, or the end.
    fn poll_record(&mut self, length: usize, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Some(source) = &mut self.source else { return Poll::Ready(Ok(())) };
        let Poll::Ready(frame) = Pin::new(source).poll_frame(cx) else {
            if !self.readers.iter().any(|reader| reader.will_wake(cx.waker())) {
                self.readers.push(cx.waker().clone());
            }
            return Poll::Pending;
        };
        self.readers.drain(..).for_each(Waker::wake);
        match frame.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) if data.len() <= length - self.data.len() => self.data.extend_from_slice(&data),
            Some(Ok(_)) => return Poll::Ready(Err(UploadFailed::because("it is longer than it said"))),
            Some(Err(frame)) => (self.source, self.trailers) = (None, frame.into_trailers().ok()),
            None => self.source = None,
        }
        Poll::Ready(Ok(()))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for Replay<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut tape = lock(&this.tape);
        while this.position == tape.data.len() && tape.source.is_some() {
            ready!(tape.poll_record(this.length, cx)).inspect_err(|_| (tape.source, tape.failed) = (None, true))?;
        }
        let unread = &tape.data[std::mem::replace(&mut this.position, tape.data.len())..];
        Poll::Ready(match unread {
            _ if tape.failed => Some(Err(UploadFailed::because("it broke off in another attempt"))),
            [_, ..] => Some(Ok(Frame::data(Bytes::copy_from_slice(unread)))),
            [] if std::mem::replace(&mut this.ended, true) => None,
            [] => tape.trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))),
        })
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact((self.length - self.position) as u64)
    }
}

impl<B> Drop for Replay<B> {
    fn drop(&mut self) {
        lock(&self.tape).readers.drain(..).for_each(Waker::wake);
    }
}
