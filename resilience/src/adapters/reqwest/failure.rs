//! What the engine is given as an attempt's error. A response that may be retried is one, so that it reaches `on_retry`
//! and a later rejection's text.

use std::io;

use reqwest::Response;
use reqwest_middleware::Error;

use super::errors::{StatusError, keep_only_origin};
use crate::base::classify::{Classify, Verdict};
use crate::base::rejection::Rejection;

pub(super) enum Failure {
    Status(StatusError, Verdict),
    Error(Error, Verdict),
    Rejected(Rejection),
}

impl Failure {
    /// An attempt's result for the engine. From here on an error has no more of its URL than the origin.
    pub fn split(result: Result<Response, Error>, verdict: Verdict) -> Result<Response, Self> {
        match result {
            Ok(response) if verdict.is_retryable() => Err(Self::Status(StatusError(Box::new(response)), verdict)),
            Ok(response) => Ok(response),
            Err(error) => Err(Self::Error(keep_only_origin(error), verdict)),
        }
    }

    /// What the caller gets if it is the last.
    pub fn into_result(self) -> Result<Response, Error> {
        match self {
            Self::Status(status, _) => Ok(status.into_response()),
            Self::Error(error, _) => Err(error),
            Self::Rejected(rejection) => Err(Error::middleware(rejection)),
        }
    }

    /// Shows it to `hook` as the client's own error type.
    pub fn show(&self, hook: impl FnOnce(&Error)) {
        match self {
            Self::Status(status, _) => hook(&match status.0.error_for_status_ref() {
                Err(error) => keep_only_origin(error.into()),
                // `retry_statuses` may list one that is no error to reqwest.
                Ok(_) => Error::middleware(io::Error::other(status.to_string())),
            }),
            Self::Error(error, _) => hook(error),
            Self::Rejected(rejection) => hook(&Error::middleware(rejection.clone())),
        }
    }
}

impl Classify for Failure {
    fn classify(&self) -> Verdict {
        match self {
            Self::Status(_, verdict) | Self::Error(_, verdict) => *verdict,
            Self::Rejected(rejection) => rejection.classify(),
        }
    }

    fn describe(&self) -> Option<String> {
        match self {
            Self::Status(status, _) => status.describe(),
            Self::Error(error, _) => error.describe(),
            Self::Rejected(rejection) => rejection.describe(),
        }
    }
}
