//! The `grpc-timeout` header.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;
use tonic::metadata::MetadataMap;
use tonic::{IntoRequest, Request};

use crate::engine::remaining;
use crate::runtime::clock;

const HEADER: HeaderName = HeaderName::from_static("grpc-timeout");

/// The protocol allows eight digits.
const LARGEST: u64 = 99_999_999;

/// Makes a request that tells the server how long it has, from [`remaining`]. A shorter timeout on it is kept.
///
/// Call it inside the protected body, so that each attempt sends its own time. A
/// [`ChannelLayer`](super::ChannelLayer) does this itself.
pub fn request<T>(message: impl IntoRequest<T>) -> Request<T> {
    let (metadata, extensions, message) = message.into_request().into_parts();
    let mut headers = metadata.into_headers();
    if let Some(left) = remaining().filter(|left| read(&headers).is_none_or(|own| *left < own)) {
        write(&mut headers, left);
    }
    Request::from_parts(MetadataMap::from_headers(headers), extensions, message)
}

/// Whether the innermost protected body, or one around it, has run out of time.
pub(super) fn is_up() -> bool {
    remaining() == Some(Duration::ZERO)
}

/// A malformed value is ignored, as tonic ignores it.
pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(HEADER)?.to_str().ok()?;
    let (digits, unit) = text.split_at(text.len().checked_sub(1)?);
    let count = digits.parse().ok().filter(|count| *count <= LARGEST)?;
    match unit {
        "H" => Some(Duration::from_hours(count)),
        "M" => Some(Duration::from_mins(count)),
        "S" => Some(Duration::from_secs(count)),
        "m" => Some(Duration::from_millis(count)),
        "u" => Some(Duration::from_micros(count)),
        "n" => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

/// Rounds up, where tonic rounds down, so that the server never gives up before we do.
pub(super) fn write(headers: &mut HeaderMap, timeout: Duration) {
    let (count, unit) = match clock::millis(timeout) {
        millis @ ..=LARGEST => (millis, b'm'),
        millis => (millis.div_ceil(60_000).min(LARGEST), b'M'),
    };
    let mut text = SmallVec::<[u8; 9]>::from_slice(itoa::Buffer::new().format(count).as_bytes());
    text.push(unit);
    headers.insert(HEADER, HeaderValue::from_bytes(&text).expect("digits and a letter are a header value"));
}
