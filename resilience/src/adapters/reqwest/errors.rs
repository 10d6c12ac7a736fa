//! What reqwest's errors mean.

use std::error::Error;
use std::{fmt, io};

use http::StatusCode;
use reqwest::{Response, Url};

use super::{connections, hints};
use crate::base::classify::known::{io_kind, with_sources};
use crate::base::classify::{Classify, FailureKind, Known, Verdict};
use crate::base::rejection::{Rejection, sources};
use crate::options::HttpSettings;

inventory::submit!(Known(Known::judge::<reqwest::Error>));
inventory::submit!(Known(Known::judge::<reqwest_middleware::Error>));
inventory::submit!(Known(Known::judge::<StatusError>));

/// A connection that failed or timed out is transient, and a status follows the defaults of [`Http`](crate::Http). A
/// request that cannot be built or read, a redirect loop and a body that does not parse are permanent. A pooled
/// connection that had been closed is a conflict, if the middleware or [`error_for_status`] saw it answer before.
///
/// Only a request that cannot be built is `not_sent`: a refused connection may be that of a redirect's second hop.
impl Classify for reqwest::Error {
    fn classify(&self) -> Verdict {
        let causes = || sources(self).skip(1);
        let own_body = |cause: &(dyn Error + 'static)| cause.downcast_ref().is_some_and(Self::is_body);
        if let Some(status) = self.status() {
            HttpSettings::built_in().judge(status)
        } else if self.is_builder() && self.url().is_none() {
            Verdict::permanent().not_sent()
        } else if self.is_builder() || self.is_request() && causes().any(own_body) {
            // A URL that reqwest cannot use gives the same error whether it came from the caller or from a redirect.
            Verdict::uncounted()
        } else if self.is_connect() && causes().any(|cause| cause.to_string() == NO_TLS) {
            Verdict::uncounted()
        } else if self.is_redirect() {
            Verdict::permanent()
        } else if let Some(rejection) = Rejection::find(self) {
            rejection.classify()
        } else if self.is_timeout() && !self.is_connect() {
            Verdict::transient().of_kind(FailureKind::TIMEOUT)
        } else if (self.is_decode() || self.is_body()) && is_malformed(self) {
            Verdict::permanent()
        } else if connections::was_stale(self) {
            Verdict::conflict().with_kind("stale connection")
        } else {
            let step = if self.is_connect() {
                "connect"
            } else if self.is_request() {
                "request"
            } else {
                "response"
            };
            Verdict::transient()
                .of_kind(causes().filter_map(<dyn Error>::downcast_ref).last().map(io_kind))
                .within(step)
        }
    }

    fn describe(&self) -> Option<String> {
        Some(without_secrets(with_sources(self), self.url()))
    }
}

/// What hyper's connector says to an `https` URL in a client that was built without TLS. Its error has no other mark.
const NO_TLS: &str = "invalid URL, scheme is not http";

/// Whether a body would be as unreadable next time. One that breaks off, in the connection or in a decompressor, may not.
fn is_malformed(error: &reqwest::Error) -> bool {
    // A client with a timeout wraps the cause once more.
    let Some(cause) = sources(error).find(|cause| !cause.is::<reqwest::Error>()) else { return false };
    match cause.downcast_ref::<io::Error>() {
        Some(error) => !error.classify().is_retryable(),
        None => !cause.is::<hyper::Error>() && cause.source().is_none(),
    }
}

impl Classify for reqwest_middleware::Error {
    fn classify(&self) -> Verdict {
        let mut verdict = match self {
            Self::Reqwest(error) => error.classify(),
            Self::Middleware(error) => <dyn Error + Send + Sync as Classify>::classify(&**error),
        };
        // Another middleware may fail after the request has gone out, so that is no leave to send it again.
        verdict.not_sent &= !verdict.is_retryable();
        verdict
    }

    fn describe(&self) -> Option<String> {
        Some(without_secrets(with_sources(self), self.url()))
    }
}

/// Turns a 4xx or 5xx response into an error that keeps `Retry-After`, which reqwest's own method discards.
///
/// ```
/// use resilience::reqwest::error_for_status;
/// use resilience::resilient;
///
/// #[resilient(circuit, retry)]
/// async fn fetch(client: &reqwest::Client, url: &str) -> Result<String, Box<dyn std::error::Error>> {
///     Ok(error_for_status(client.get(url).send().await?)?.text().await?)
/// }
/// ```
///
/// # Errors
///
/// If the status is 400 or above.
pub fn error_for_status(response: Response) -> Result<Response, StatusError> {
    connections::note_answer(&response);
    if response.status().as_u16() < 400 { Ok(response) } else { Err(StatusError(Box::new(response))) }
}

/// A 4xx or 5xx response, judged by the defaults of [`Http`](crate::Http). It prints no URL and no header.
pub struct StatusError(pub(super) Box<Response>);

impl StatusError {
    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    /// The response, with its body unread.
    pub fn into_response(self) -> Response {
        *self.0
    }
}

impl Classify for StatusError {
    fn classify(&self) -> Verdict {
        hints::judge(HttpSettings::built_in(), self.0.status(), self.0.headers())
    }

    fn describe(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}", self.status())
    }
}

impl fmt::Debug for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StatusError").field(&self.status()).finish()
    }
}

impl Error for StatusError {}

pub(super) fn keep_only_origin(mut error: reqwest_middleware::Error) -> reqwest_middleware::Error {
    error.url_mut().into_iter().for_each(cut_to_origin);
    error
}

/// An error's text, with no more of its URL than the origin.
fn without_secrets(text: String, url: Option<&Url>) -> String {
    let Some(url) = url else { return text };
    let mut origin = url.clone();
    cut_to_origin(&mut origin);
    text.replace(url.as_str(), origin.as_str())
}

/// Errors get logged, and a URL's password, path and query may all be secrets.
pub(super) fn cut_to_origin(url: &mut Url) {
    // These fail only for a URL that cannot have either.
    let _ = (url.set_username(""), url.set_password(None));
    url.set_path("");
    url.set_query(None);
    url.set_fragment(None);
}
