//! What a status means, and the status of a rejection.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Status, TimeoutExpired};

use super::timeout;
use super::transport::{self, Unseen};
use crate::adapters::http::http_kind;
use crate::base::classify::known::with_sources;
use crate::base::classify::{Classify, FailureKind, Health, Known, Verdict};
use crate::base::rejection::{Rejection, RejectionKind, sources};
use crate::runtime::clock;

/// How long the server wants a retry to wait, by gRFC A6.
const PUSHBACK: &str = "grpc-retry-pushback-ms";

const DETAILS: &str = "grpc-status-details-bin";

/// What tonic's message says before the HTTP status of a response that is not gRPC: without a body, and with one.
const MAPPED: &str = "grpc-status header missing, mapped from HTTP status code ";
const UNDECODABLE: &str = "while receiving response with status: ";

/// How the gRPC libraries say, under the code of a spent quota, that a message is too large.
const TOO_LARGE: [&str; 7] = [
    "larger than max",                        // Go, C++, Python
    "a size larger than",                     // Node
    "message exceeds maximum size",           // Java
    "exceeds the maximum configured message", // .NET
    "is larger than configured max",          // Connect
    "exceeded while decompressing message",   // tonic
    "body with more than 4GB",                // tonic
];

pub(super) const HEADER: HeaderName = HeaderName::from_static("grpc-status");

inventory::submit!(Known(Known::judge::<Status>));

/// | Status | Verdict |
/// |---|---|
/// | `Unavailable`, `DeadlineExceeded`, tonic's own timeout, a connection that fails or breaks | transient |
/// | `ResourceExhausted`, `Aborted`, HTTP 429, a graceful `GOAWAY`, `REFUSED_STREAM` | conflict |
/// | `Internal`, `Unknown`, `DataLoss` | fatal |
/// | any other `Cancelled` | as permanent, but not counted |
/// | a message that is too large, and any other error | permanent |
///
/// `grpc-retry-pushback-ms` is a hint; one that is negative or unreadable forbids a retry.
impl Classify for Status {
    fn classify(&self) -> Verdict {
        if let Some(rejection) = Rejection::find(self) {
            return rejection.classify();
        }
        let (verdict, kind) = (without_pushback(self), kind_of(self));
        let verdict = verdict.of_kind(kind);
        let Some(pushback) = self.metadata().get(PUSHBACK).filter(|_| verdict.is_retryable()) else { return verdict };
        match pushback.to_str().ok().and_then(|millis| millis.parse().ok()) {
            Some(millis) => verdict.retry_after(Duration::from_millis(millis)),
            None if verdict.health() == Health::Failure => Verdict::fatal().of_kind(kind),
            None => Verdict::refused().of_kind(kind),
        }
    }

    fn describe(&self) -> Option<String> {
        Some(with_sources(self))
    }
}

/// A status that was made on this side says what became of the connection.
fn kind_of(status: &Status) -> FailureKind {
    if let Some(http_status) = http_status_in(status) {
        return http_kind(http_status);
    }
    match sources(status).filter_map(<dyn Error>::downcast_ref::<std::io::Error>).last() {
        _ if is_timeout(status) => FailureKind::TIMEOUT,
        Some(cause) => FailureKind::spelt(format_args!("gRPC {:?}({:?})", status.code(), cause.kind())),
        None => FailureKind::spelt(format_args!("gRPC {:?}", status.code())),
    }
}

fn without_pushback(status: &Status) -> Verdict {
    if is_timeout(status) {
        // The server was only given what was left of an enclosing call's time, so running out of it is not its fault.
        return if timeout::is_up() { Verdict::conflict() } else { Verdict::transient() };
    }
    // One connection that closes early does not tell a server that is draining from a proxy that has none.
    if matches!(transport::unseen(status), Some(Unseen::GoAway | Unseen::Refused)) {
        return Verdict::conflict();
    }
    match http_status_in(status) {
        // Its code is `Unavailable`, but it is a quota's answer.
        Some(StatusCode::TOO_MANY_REQUESTS) => return Verdict::conflict(),
        Some(http_status) => return by_code(code_of(http_status)),
        None => {}
    }
    // Only a status that was made on this side has a source.
    match (status.code(), status.source()) {
        (Code::ResourceExhausted, _) if TOO_LARGE.iter().any(|words| status.message().contains(words)) => {
            Verdict::permanent()
        }
        (Code::Unknown | Code::Cancelled, Some(source)) => source.classify(),
        (code, _) => by_code(code),
    }
}

fn by_code(code: Code) -> Verdict {
    match code {
        Code::Ok => Verdict::success(),
        Code::Unavailable | Code::DeadlineExceeded => Verdict::transient(),
        // One tenant's quota must not open the circuit for the rest.
        Code::ResourceExhausted | Code::Aborted => Verdict::conflict(),
        Code::Internal | Code::Unknown | Code::DataLoss => Verdict::fatal(),
        // Usually the caller's own doing.
        Code::Cancelled => Verdict::uncounted(),
        _ => Verdict::permanent(),
    }
}

/// tonic reports its timeouts as `Cancelled`, and only the message of a server's one crosses the wire.
pub(crate) fn is_timeout(status: &Status) -> bool {
    match status.code() {
        Code::Cancelled => status.message() == TimeoutExpired(()).to_string(),
        code => code == Code::DeadlineExceeded,
    }
}

/// The outcome that trailers give, or the head of a response that has no messages.
pub(super) fn in_headers(headers: &HeaderMap) -> Option<Result<(), Status>> {
    if headers.get(HEADER)? == "0" {
        return Some(Ok(()));
    }
    // tonic panics on details that are not base64.
    let mut metadata = MetadataMap::from_headers(headers.clone());
    if metadata.get_bin(DETAILS).is_some_and(|details| details.to_bytes().is_err()) {
        metadata.remove_bin(DETAILS);
    }
    Status::from_header_map(metadata.as_ref()).map(Err)
}

/// The error in a response's head. One without a gRPC status, such as a proxy's, is given the one that gRPC maps its HTTP
/// status to. tonic would try to decode its page as a message.
pub(super) fn error_in_head<B>(response: &mut Response<B>) -> Option<Status> {
    let http_status = response.status();
    if http_status != StatusCode::OK && !response.headers().contains_key(HEADER) {
        let mut status = Status::new(code_of(http_status), format!("{MAPPED}{}", http_status.as_u16()));
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        if let Some(seconds) = seconds {
            status.metadata_mut().insert(PUSHBACK, MetadataValue::from(seconds.saturating_mul(1_000)));
        }
        if status.add_header(response.headers_mut()).is_err() {
            return Some(status);
        }
    }
    in_headers(response.headers())?.err()
}

fn code_of(status: StatusCode) -> Code {
    match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}

/// The HTTP status of a response that was not gRPC, which only the message tells.
fn http_status_in(status: &Status) -> Option<StatusCode> {
    // A server's own message may quote one of these, so they must be all of it.
    let undecodable = || Some(status.message().strip_prefix("protocol error: ")?.split_once(UNDECODABLE)?.1);
    let rest = status.message().strip_prefix(MAPPED).or_else(undecodable)?;
    rest.get(..3)?.parse().ok().filter(|status| *status != StatusCode::OK)
}

/// A rate limit is `ResourceExhausted`, a timeout `DeadlineExceeded`, an undefined name `Internal`, and any other
/// `Unavailable`. The time left goes in `grpc-retry-pushback-ms`, and [`Rejection::find`] gives the rejection back.
impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        let code = match rejection.kind() {
            RejectionKind::RateLimited => Code::ResourceExhausted,
            RejectionKind::UnknownPolicy => Code::Internal,
            kind if kind.is_timeout() => Code::DeadlineExceeded,
            _ => Code::Unavailable,
        };
        let mut status = Self::new(code, rejection.to_string());
        if let Some(wait) = rejection.retry_after() {
            status.metadata_mut().insert(PUSHBACK, MetadataValue::from(clock::millis(wait)));
        }
        status.set_source(Arc::new(rejection));
        status
    }
}
