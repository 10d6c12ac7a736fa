//! The request of each attempt.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Version};
use http_body::{Body as _, Frame, SizeHint};
use reqwest::{Body, Request, Url};

use crate::adapters::http::{BoxError, Replay, Upload, UploadFailed, Watched};

/// All of a request that reqwest sends or obeys, for the attempts after the first. `Request::try_clone` would cost
/// three more allocations, to keep a timeout that is not set.
pub(super) struct RequestCopy {
    method: Method,
    pub url: Url,
    version: Version,
    headers: Option<HeaderMap>,
    timeout: Option<Duration>,
    body: Option<SpareBody>,
}

enum SpareBody {
    Whole(Bytes),
    Arriving(Replay<Watched<Body>>),
}

impl RequestCopy {
    /// Copies the request if its body is within `limit`, which is `None` for a request that is sent once. Either way,
    /// `upload` watches a body that is still arriving.
    #[inline(always)]
    pub fn of(request: &mut Request, limit: Option<u32>, upload: &mut Upload) -> Option<Self> {
        let body = match request.body() {
            Some(_) => Some(SpareBody::of(request.body_mut(), limit, upload)?),
            None => limit.map(|_| None)?,
        };
        Some(Self {
            method: request.method().clone(),
            url: request.url().clone(),
            version: request.version(),
            headers: Some(request.headers()).filter(|headers| !headers.is_empty()).cloned(),
            timeout: request.timeout().copied(),
            body,
        })
    }

    #[cold]
    fn request(&self) -> Request {
        let mut request = Request::new(self.method.clone(), self.url.clone());
        *request.version_mut() = self.version;
        *request.headers_mut() = self.headers.clone().unwrap_or_default();
        *request.timeout_mut() = self.timeout;
        *request.body_mut() = self.body.as_ref().map(SpareBody::body);
        request
    }
}

impl SpareBody {
    fn of(place: &mut Option<Body>, limit: Option<u32>, upload: &mut Upload) -> Option<Self> {
        let body = place.as_mut()?;
        let length = body.size_hint().exact().filter(|length| limit.is_some_and(|limit| *length <= limit.into()));
        let spare = if body.as_bytes().is_some() {
            length.map(|_| Self::Whole(into_bytes(body)))?
        } else {
            let watched;
            (*upload, watched) = Upload::watch(std::mem::take(body), UploadFailed::because);
            let Some(length) = length else {
                *body = Body::wrap(watched);
                return None;
            };
            Self::Arriving(Replay::new(watched, length as usize))
        };
        *body = spare.body();
        Some(spare)
    }

    fn body(&self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.clone().into(),
            Self::Arriving(replay) => Body::wrap(replay.again()),
        }
    }
}

/// The caller's own request the first time, and then a copy.
#[inline(always)]
pub(super) fn next_request(first: &mut Option<Request>, spare: &Option<RequestCopy>) -> Request {
    match first.take() {
        Some(request) => request,
        None => spare.as_ref().expect("the engine never repeats a call that is marked `Repeat::Never`").request(),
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
