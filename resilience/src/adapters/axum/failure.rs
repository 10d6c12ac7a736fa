//! Turns rejections and errors into answers.

use std::error::Error;
use std::{fmt, io};

use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, StatusCode};

use crate::adapters::http::{BoxError, UploadFailed};
use crate::base::classify::{Classify, Verdict};
use crate::base::rejection::{Rejection, RejectionKind, sources};

/// The answer to a call that failed. `?` makes one from any error, and the error's text never reaches the client.
///
/// | Cause | Status | `reason` |
/// |---|---|---|
/// | an open circuit | 503, with `X-Circuit-Breaker: open` | `circuit_open` |
/// | a full bulkhead | 503 | `bulkhead_full` |
/// | a rate limit | 429 | `rate_limited` |
/// | a timeout or a deadline | 504 | `timed_out`, `deadline_exceeded` |
/// | a connection that broke, or a server that failed, after the request went out | 502 | `bad_gateway` |
/// | any other transient error, such as a refused connection | 503 | `unavailable` |
/// | the client's own body broke off | 400 | `bad_request_body` |
/// | a policy that nothing defines, or any other error | 500 | `unknown_policy`, `internal` |
///
/// 503 and 429 invite the client to try again, so a refusal that follows an unsafe step of a protected handler is 502.
///
/// The body is JSON: `{"error": "Service Unavailable", "reason": "circuit_open", "service": "orders", "retry_after":
/// 12}`. Where the wait is known it is also in `Retry-After`, rounded up to whole seconds.
///
/// ```
/// use resilience::axum::Failure;
/// # #[resilience::resilient(circuit = "orders")]
/// # async fn fetch_order(id: u64) -> std::io::Result<String> { Ok(id.to_string()) }
///
/// async fn handler() -> Result<String, Failure> {
///     Ok(fetch_order(7).await?)
/// }
/// # let _: axum::routing::MethodRouter = axum::routing::get(handler);
/// ```
pub struct Failure {
    error: BoxError,
    service: Option<String>,
}

/// Left in a response's extensions, so that a layer around the handler judges the cause and not the status.
#[derive(Clone, Copy)]
pub(super) struct Judged(pub Verdict);

impl Failure {
    /// Names the service in the answer. Default: what a rejection names.
    #[must_use]
    pub fn service(self, name: impl Into<String>) -> Self {
        Self { service: Some(name.into()), ..self }
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into(), service: None }
    }
}

/// The status and the reason for an error that is no rejection.
fn describe(error: &(dyn Error + Send + Sync + 'static)) -> (StatusCode, &'static str) {
    if sources(error).any(|cause| cause.is::<UploadFailed>()) {
        (StatusCode::BAD_REQUEST, "bad_request_body")
    } else if sources(error).any(is_timeout) {
        (StatusCode::GATEWAY_TIMEOUT, RejectionKind::TimedOut.as_str())
    } else if !error.known_verdict().is_some_and(Verdict::is_retryable) {
        (StatusCode::INTERNAL_SERVER_ERROR, "internal")
    } else if sources(error).find_map(was_delivered) == Some(true) {
        (StatusCode::BAD_GATEWAY, "bad_gateway")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
    }
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "reqwest")]
    if upstream::error(error).is_some_and(reqwest::Error::is_timeout)
        || upstream::status(error) == Some(StatusCode::GATEWAY_TIMEOUT)
    {
        return true;
    }
    #[cfg(feature = "tonic")]
    if error.downcast_ref().is_some_and(crate::adapters::grpc::is_timeout) {
        return true;
    }
    error.is::<tokio::time::error::Elapsed>()
        || error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

/// Whether the server may have acted on the request, if this error tells.
fn was_delivered(error: &(dyn Error + 'static)) -> Option<bool> {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    #[cfg(feature = "reqwest")]
    if let Some(status) = upstream::status(error) {
        return Some(status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE);
    } else if let Some(error) = upstream::error(error) {
        return Some(!error.is_connect());
    }
    #[cfg(feature = "tonic")]
    if error.is::<tonic::ConnectError>() {
        return Some(false);
    } else if error.downcast_ref::<tonic::Status>().is_some_and(|status| status.code() == tonic::Code::Unknown) {
        return Some(true);
    }
    let kind = error.downcast_ref::<io::Error>()?.kind();
    matches!(kind, BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof).then_some(true)
}

#[cfg(feature = "reqwest")]
mod upstream {
    use super::{Error, StatusCode};
    use crate::adapters::reqwest::StatusError;

    /// The middleware's error hides reqwest's from the chain of sources.
    pub fn error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a reqwest::Error> {
        match error.downcast_ref() {
            Some(reqwest_middleware::Error::Reqwest(error)) => Some(error),
            _ => error.downcast_ref(),
        }
    }

    pub fn status(cause: &(dyn Error + 'static)) -> Option<StatusCode> {
        cause.downcast_ref().map(StatusError::status).or_else(|| error(cause)?.status())
    }
}

fn status_of(rejection: &Rejection) -> StatusCode {
    use RejectionKind::*;
    match rejection.kind() {
        TimedOut | DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        UnknownPolicy => StatusCode::INTERNAL_SERVER_ERROR,
        // A call with attempts of its own was about to be repeated, so the client may repeat it too.
        _ if rejection.may_have_run() && rejection.attempts() == 0 => StatusCode::BAD_GATEWAY,
        CircuitOpen | BulkheadFull | Injected | NoReplicas => StatusCode::SERVICE_UNAVAILABLE,
        RateLimited => StatusCode::TOO_MANY_REQUESTS,
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let rejection = Rejection::find(&*self.error);
        let kind = rejection.as_ref().map(Rejection::kind);
        let (status, reason) = match &rejection {
            Some(rejection) => (status_of(rejection), rejection.kind().as_str()),
            None => describe(&*self.error),
        };
        let wait = rejection.as_ref().and_then(Rejection::retry_after);
        let seconds = wait.map(|wait| wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into()));
        let body = serde_json::json!({
            "error": status.canonical_reason(),
            "reason": reason,
            "service": self.service.as_deref().or(rejection.as_ref().map(Rejection::name)),
            "retry_after": seconds,
        });

        let mut response = (status, body.to_string()).into_response();
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        if kind == Some(RejectionKind::CircuitOpen) {
            headers.insert("x-circuit-breaker", HeaderValue::from_static("open"));
        }
        // A dependency's hint is not for the route's rate limit, which would pause for every client.
        let mut verdict = self.error.classify();
        verdict.hint = None;
        response.extensions_mut().insert(Judged(verdict));
        response
    }
}

/// The answer is that of a [`Failure`].
impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        Failure::from(self).into_response()
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("service", &self.service).finish_non_exhaustive()
    }
}
