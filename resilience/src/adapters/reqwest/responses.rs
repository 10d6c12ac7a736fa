//! Changes to a response's body, which reqwest allows only by making a new response.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use reqwest::{Body, Response, ResponseBuilderExt, Url};

/// reqwest learns a response's URL only from an extension of its own.
pub(super) fn with_url(url: Url, mut response: http::Response<Body>) -> Response {
    let with_url = http::Response::builder().url(url).body(()).unwrap_or_default();
    response.extensions_mut().extend(with_url.into_parts().0.extensions);
    response.into()
}

/// Reads the body into memory. If it turns out longer than `limit`, the rest is left to follow what was read.
pub(super) async fn buffer(response: Response, limit: usize) -> reqwest::Result<Response> {
    let url = response.url().clone();
    let (head, mut body) = http::Response::<Body>::from(response).into_parts();
    let mut data = Vec::new();
    let body = loop {
        let frame = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await.transpose();
        let next = match frame.map_err(|error| error.with_url(url.clone()))?.map(Frame::into_data) {
            None => break Body::from(data),
            Some(Ok(part)) if part.len() <= limit - data.len() => {
                data.extend_from_slice(&part);
                continue;
            }
            Some(Ok(excess)) => Frame::data(excess),
            Some(Err(trailers)) => trailers,
        };
        let begun = (!data.is_empty()).then(|| Frame::data(data.into()));
        break Body::wrap(Resumed { read: [begun, Some(next)], rest: body });
    };
    Ok(with_url(url, http::Response::from_parts(head, body)))
}

/// A body of which the start has been read.
struct Resumed {
    read: [Option<Frame<Bytes>>; 2],
    rest: Body,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<reqwest::Result<Frame<Bytes>>>> {
        match self.read.iter_mut().find_map(Option::take) {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }
}
