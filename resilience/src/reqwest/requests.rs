//! The request of each attempt.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use reqwest::{Body, Request, Url};

use crate::http::{BoxError, Replay, Upload, UploadFailed, Watched};

/// What the body of each attempt is made from.
pub(super) enum Payload {
    /// The request keeps its body, and is sent once.
    Once,
    Absent,
    Whole(Bytes),
    Arriving(Replay<Watched<Body>>),
}

impl Payload {
    /// Takes the request's body if it can be replayed within `limit`, which is `None` for a request that is sent once.
    #[inline]
    pub fn take(request: &mut Request, limit: Option<u32>) -> (Self, Upload) {
        let Some(mut body) = request.body_mut().take() else {
            return (limit.map_or(Self::Once, |_| Self::Absent), Upload::default());
        };
        let length = body.size_hint().exact().filter(|length| limit.is_some_and(|limit| *length <= limit.into()));
        let (body, upload) = match (body.as_bytes().is_some(), length) {
            (true, Some(_)) => return (Self::Whole(into_bytes(&mut body)), Upload::default()),
            (true, None) => (body, Upload::default()),
            (false, _) => match (Upload::watch(body, UploadFailed::because), length) {
                ((upload, body), Some(length)) => return (Self::Arriving(Replay::new(body, length as usize)), upload),
                ((upload, body), None) => (Body::wrap(body), upload),
            },
        };
        *request.body_mut() = Some(body);
        (Self::Once, upload)
    }

    /// The request for one attempt. It leaves `next` with a copy, if there may be another.
    #[inline]
    pub fn request(&self, next: &mut Option<Request>) -> Request {
        let mut request = next.take().expect("the engine never repeats a call that is marked `Repeat::Never`");
        *request.body_mut() = match self {
            Self::Once => return request,
            Self::Absent => None,
            Self::Whole(bytes) => Some(bytes.clone().into()),
            Self::Arriving(replay) => Some(Body::wrap(replay.again())),
        };
        // All that reqwest sends or obeys. `try_clone` would add three allocations to keep a timeout that is not set.
        let copy = next.insert(Request::new(request.method().clone(), request.url().clone()));
        if !request.headers().is_empty() {
            *copy.headers_mut() = request.headers().clone();
        }
        *copy.version_mut() = request.version();
        if let Some(timeout) = request.timeout() {
            *copy.timeout_mut() = Some(*timeout);
        }
        request
    }
}

/// A body in memory yields itself at once, and without a copy.
fn into_bytes(body: &mut Body) -> Bytes {
    match Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
        _ => Bytes::new(),
    }
}

/// The scheme, the host and any port but the default, as in `https://example.com:8443`.
#[inline]
pub(super) fn origin(url: &Url) -> Cow<'_, str> {
    if !url.username().is_empty() || url.password().is_some() {
        return url.origin().ascii_serialization().into();
    }
    let after = |part: Option<&str>| part.map_or(0, |part| 1 + part.len());
    let rest = url.path().len() + after(url.query()) + after(url.fragment());
    url.as_str()[..url.as_str().len() - rest].into()
}

/// Makes the body of an incoming request, such as axum's, into that of an outgoing one. It is streamed and keeps its
/// length, so a short one can be replayed. [`Body::wrap`] does the same only for a body that is `Sync`.
///
/// ```
/// let body = resilience::reqwest::forward_body(String::from("hello"));
/// assert_eq!(http_body::Body::size_hint(&body).exact(), Some(5));
/// ```
pub fn forward_body<B>(body: B) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    if body.is_end_stream() { Body::default() } else { Body::wrap(Locked(Mutex::new(body))) }
}

struct Locked<B>(Mutex<B>);

impl<B: http_body::Body + Unpin> http_body::Body for Locked<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(self.get_mut().0.get_mut().unwrap_or_else(PoisonError::into_inner)).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().is_ok_and(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().map(|body| body.size_hint()).unwrap_or_default()
    }
}
