//! A short body that is still arriving, readable any number of times.
//!
//! It is recorded as the attempts read it, and not up front, so that a slow caller is under the policy's limits too. One
//! of unknown length may turn out too long. Its rest then goes, unrecorded, to the latest reading alone.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::{BoxError, UploadFailed};

/// No more than this many bytes are ever recorded, whatever the source yields.
#[derive(Clone, Copy)]
pub(crate) enum Length {
    Exactly(usize),
    /// The body's length is unknown.
    Limit(usize),
}

enum Source<B> {
    Recording(B),
    /// With the part that did not fit, until it is read.
    TooLong(Option<Bytes>, B),
    Ended(Option<HeaderMap>),
    Failed,
}

struct Tape<B> {
    source: Source<B>,
    length: Length,
    /// Copied, since each small frame may keep a large buffer alive.
    data: Vec<u8>,
    /// The number of the latest reading.
    latest: u32,
    /// Another reading may follow, so no earlier one may take what is not recorded.
    is_reserved: bool,
    /// The source wakes only the reader that polled it last, so each reader that moves on wakes the others.
    readers: Vec<Waker>,
}

/// The body, from which readings are made.
pub(crate) struct Replay<B>(Arc<Mutex<Tape<B>>>);

/// One reading of the body.
pub(crate) struct Reading<B> {
    tape: Arc<Mutex<Tape<B>>>,
    number: u32,
    position: usize,
    ended: bool,
}

impl<B> Replay<B> {
    pub fn new(source: B, length: Length) -> Self {
        let source = Source::Recording(source);
        let tape = Tape { source, length, data: Vec::new(), latest: 0, is_reserved: false, readers: Vec::new() };
        Self(Arc::new(Mutex::new(tape)))
    }

    /// A reading from the start.
    pub fn read(&self) -> Reading<B> {
        let mut tape = lock(&self.0);
        (tape.latest, tape.is_reserved) = (tape.latest.wrapping_add(1), false);
        tape.wake_readers();
        Reading { tape: self.0.clone(), number: tape.latest, position: 0, ended: false }
    }

    pub fn is_too_long(&self) -> bool {
        matches!(lock(&self.0).source, Source::TooLong(..))
    }

    /// Whether another reading can follow. If so, it can until it is made, however much of the body arrives meanwhile.
    pub fn reserve(&self) -> bool {
        let mut tape = lock(&self.0);
        tape.is_reserved |= !matches!(tape.source, Source::TooLong(..));
        tape.is_reserved
    }

    /// Whether readings side by side can all have the whole body. If not yet, the task is woken as more arrives.
    pub fn can_overlap(&self, cx: &Context<'_>) -> bool {
        let mut tape = lock(&self.0);
        match (&tape.source, tape.length) {
            (Source::Ended(_), _) | (_, Length::Exactly(_)) => return true,
            (Source::Recording(_), _) => tape.wait(cx),
            _ => {}
        }
        false
    }
}

impl<B> Drop for Replay<B> {
    fn drop(&mut self) {
        let mut tape = lock(&self.0);
        tape.is_reserved = false;
        tape.wake_readers();
    }
}

fn lock<B>(tape: &Mutex<Tape<B>>) -> MutexGuard<'_, Tape<B>> {
    tape.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<B> Tape<B> {
    fn wait(&mut self, cx: &Context<'_>) {
        if !self.readers.iter().any(|reader| reader.will_wake(cx.waker())) {
            self.readers.push(cx.waker().clone());
        }
    }

    fn wake_readers(&mut self) {
        self.readers.drain(..).for_each(Waker::wake);
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Tape<B> {
    /// Records one more frame, or the end.
    fn poll_record(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Source::Recording(source) = &mut self.source else { return Poll::Ready(Ok(())) };
        let Poll::Ready(frame) = Pin::new(source).poll_frame(cx) else {
            self.wait(cx);
            return Poll::Pending;
        };
        self.wake_readers();
        let Source::Recording(source) = std::mem::replace(&mut self.source, Source::Failed) else {
            return Poll::Ready(Ok(()));
        };
        let (Length::Exactly(most) | Length::Limit(most)) = self.length;
        self.source = match (frame.transpose()?.map(Frame::into_data), self.length) {
            (Some(Ok(data)), _) if data.len() <= most - self.data.len() => {
                self.data.extend_from_slice(&data);
                Source::Recording(source)
            }
            (Some(Ok(data)), Length::Limit(_)) => Source::TooLong(Some(data), source),
            (Some(Ok(_)), _) => return Poll::Ready(Err(UploadFailed::because("it is longer than it said"))),
            (Some(Err(frame)), _) => Source::Ended(frame.into_trailers().ok()),
            (None, _) => Source::Ended(None),
        };
        Poll::Ready(Ok(()))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for Reading<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let tape = &mut *lock(&this.tape);
        while this.position == tape.data.len() && matches!(tape.source, Source::Recording(_)) {
            ready!(tape.poll_record(cx))?;
        }
        let unread = &tape.data[std::mem::replace(&mut this.position, tape.data.len())..];
        Poll::Ready(match &mut tape.source {
            Source::Failed => Some(Err(UploadFailed::because("it broke off in another attempt"))),
            _ if !unread.is_empty() => Some(Ok(Frame::data(Bytes::copy_from_slice(unread)))),
            Source::Ended(_) if std::mem::replace(&mut this.ended, true) => None,
            Source::Ended(trailers) => trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))),
            _ if this.number != tape.latest => Some(Err(UploadFailed::because("a later attempt is sending it"))),
            Source::TooLong(excess, source) if !tape.is_reserved => match excess.take() {
                Some(data) => Some(Ok(Frame::data(data))),
                None => ready!(Pin::new(source).poll_frame(cx)),
            },
            _ => {
                tape.wait(cx);
                return Poll::Pending;
            }
        })
    }

    fn size_hint(&self) -> SizeHint {
        match lock(&self.tape).length {
            Length::Exactly(length) => SizeHint::with_exact((length - self.position) as u64),
            Length::Limit(_) => SizeHint::default(),
        }
    }
}

impl<B> Drop for Reading<B> {
    fn drop(&mut self) {
        lock(&self.tape).wake_readers();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Yields these frames, last first.
    struct Frames(Vec<Frame<Bytes>>);

    impl Body for Frames {
        type Data = Bytes;
        type Error = BoxError;

        fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
            Poll::Ready(self.0.pop().map(Ok))
        }
    }

    fn replay(length: Length) -> Replay<Frames> {
        let frames = vec![Frame::trailers(HeaderMap::new()), Frame::data("cd".into()), Frame::data("ab".into())];
        Replay::new(Frames(frames), length)
    }

    fn next(reading: &mut Reading<Frames>) -> String {
        match Pin::new(reading).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => "pending".into(),
            Poll::Ready(None) => "end".into(),
            Poll::Ready(Some(frame)) => {
                frame.unwrap().data_ref().map_or("trailers".into(), |data| data.escape_ascii().to_string())
            }
        }
    }

    #[test]
    fn each_reading_has_all_the_data_and_the_trailers_once() {
        let replay = replay(Length::Exactly(4));
        let mut first = replay.read();
        assert_eq!((next(&mut first), first.size_hint().exact()), ("ab".into(), Some(2)));
        assert_eq!([(); 3].map(|()| next(&mut first)), ["cd", "trailers", "end"]);
        let mut second = replay.read();
        assert_eq!([(); 3].map(|()| next(&mut second)), ["abcd", "trailers", "end"]);
        assert!(!replay.is_too_long());
    }

    #[test]
    fn what_does_not_fit_is_held_back_for_a_reserved_reading_until_that_can_no_longer_come() {
        let replay = replay(Length::Limit(3));
        let mut reading = replay.read();
        assert!(replay.reserve() && replay.reserve());
        assert_eq!([(); 2].map(|()| next(&mut reading)), ["ab", "pending"]);
        assert!(replay.is_too_long());
        drop(replay);
        assert_eq!([(); 3].map(|()| next(&mut reading)), ["cd", "trailers", "end"]);
    }
}
