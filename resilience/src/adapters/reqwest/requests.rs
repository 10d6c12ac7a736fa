//! The request of each attempt.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, Version};
use http_body::{Body as _, Frame, SizeHint};
use reqwest::{Body, Request, Url};

use crate::adapters::http::{BoxError, Length, Replay, Upload, UploadFailed, Watched};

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
    /// Copies the request, unless its body is still arriving and is known to exceed `limit`, which is `None` for a
    /// request that is sent once. Either way, `upload` watches a body that is still arriving.
    #[inline(always)]
    pub fn of(request: &mut Request, limit: Option<u32>, upload: &mut Upload) -> Option<Self> {
        let body = match request.body() {
            Some(_) => Some(SpareBody::of(request, limit, upload)?),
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
    pub fn request(&self) -> Request {
        let mut request = Request::new(self.method.clone(), self.url.clone());
        *request.version_mut() = self.version;
        *request.headers_mut() = self.headers.clone().unwrap_or_default();
        *request.timeout_mut() = self.timeout;
        *request.body_mut() = self.body.as_ref().map(SpareBody::body);
        request
    }

    pub fn headers(&self) -> Option<&HeaderMap> {
        self.headers.as_ref()
    }

    #[inline]
    pub fn is_too_long(&self) -> bool {
        self.replay().is_some_and(Replay::is_too_long)
    }

    /// Whether a retry can follow.
    pub fn reserve(&self) -> bool {
        self.replay().is_none_or(Replay::reserve)
    }

    /// Whether a hedge can start. If not yet, the task is woken as more of the body arrives.
    pub fn can_overlap(&self, cx: &Context<'_>) -> bool {
        self.replay().is_none_or(|replay| replay.can_overlap(cx))
    }

    #[inline]
    fn replay(&self) -> Option<&Replay<Watched<Body>>> {
        if let Some(SpareBody::Arriving(replay)) = &self.body { Some(replay) } else { None }
    }
}

impl SpareBody {
    fn of(request: &mut Request, limit: Option<u32>, upload: &mut Upload) -> Option<Self> {
        let spare = if request.body()?.as_bytes().is_some() {
            Self::Whole(into_bytes(limit.and(request.body_mut().as_mut())?))
        } else {
            let length = limit.and_then(|limit| match stated_length(request) {
                Some(length) => (length <= limit.into()).then_some(Length::Exactly(length as usize)),
                None => Some(Length::Limit(limit as usize)),
            });
            let watched;
            (*upload, watched) = Upload::watch(request.body_mut().take()?, UploadFailed::because);
            let Some(length) = length else {
                *request.body_mut() = Some(Body::wrap(watched));
                return None;
            };
            Self::Arriving(Replay::new(watched, length))
        };
        *request.body_mut() = Some(spare.body());
        Some(spare)
    }

    fn body(&self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.clone().into(),
            Self::Arriving(replay) => Body::wrap(replay.read()),
        }
    }
}

/// A multipart form states its length only in the header.
fn stated_length(request: &Request) -> Option<u64> {
    let in_header = || request.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
    request.body()?.size_hint().exact().or_else(in_header)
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
