//! What a status means, and the status of a rejection.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};
use tonic::metadata::MetadataValue;
use tonic::{Code, ConnectError, Status, TimeoutExpired};

use super::timeout;
use crate::adapters::http::http_kind;
use crate::base::classify::known::with_sources;
use crate::base::classify::{Classify, FailureKind, Health, Known, Verdict};
use crate::base::rejection::{Rejection, RejectionKind, sources};
use crate::runtime::clock;

/// How long the server wants a retry to wait, by gRFC A6.
const PUSHBACK: &str = "grpc-retry-pushback-ms";

pub(super) const HEADER: HeaderName = HeaderName::from_static("grpc-status");

inventory::submit!(Known(Known::judge::<Status>));

/// | Status | Verdict |
/// |---|---|
/// | `Unavailable`, `DeadlineExceeded`, tonic's own timeout, a connection that fails or breaks | transient |
/// | `ResourceExhausted`, `Aborted` | conflict |
/// | `Internal`, `Unknown`, `DataLoss` | fatal |
/// | any other `Cancelled` | as permanent, but not counted |
/// | any other error | permanent |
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
    // Only a status that was made on this side has a source.
    match (status.code(), status.source()) {
        (Code::Unknown | Code::Cancelled, Some(source)) => source.classify(),
        (code, _) => by_code(code),
    }
}

pub(super) fn is_failure_to_connect(status: &Status) -> bool {
    status.code() == Code::Unavailable && sources(status).any(<dyn Error>::is::<ConnectError>)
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
    // tonic panics on details that are not base64, and we have no use for them.
    let mut headers = headers.clone();
    headers.remove("grpc-status-details-bin");
    Status::from_header_map(&headers).map(Err)
}

/// The verdict on a head without a gRPC status, such as a proxy's, by gRPC's mapping of HTTP statuses.
pub(super) fn by_http_status(status: StatusCode) -> Verdict {
    by_code(match status.as_u16() {
        200 => Code::Ok,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 => Code::ResourceExhausted,
        502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    })
    .or_kind(|| http_kind(status))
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
