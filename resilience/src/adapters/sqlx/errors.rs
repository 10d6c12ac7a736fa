//! What sqlx's errors mean.

use std::error::Error as StdError;

use sqlx::Error;
use sqlx::error::DatabaseError;

use super::codes::by_code;
use crate::base::classify::known::{io_kind, with_sources};
use crate::base::classify::{Classify, Known, Verdict};
use crate::base::rejection::{Rejection, sources};

inventory::submit!(Known(Known::judge::<Error>));

// `#[error(transparent)]` hides an `Error` from a walk of the chain, but not the database's answer in it.
inventory::submit!(Known(|link| link.downcast_ref::<Box<dyn DatabaseError>>().map(|answer| by_code(&**answer))));

/// How the drivers say, as a protocol error, that a statement's arguments are wrong or too many.
const BAD_ARGUMENTS: [&str; 7] = [
    "too many arguments for query",
    "too many parameter format codes",
    "too large for binary protocol",
    "message size out of range for protocol",
    "parameters were provided",
    "parameters with non-integer names",
    "unsupported SQL parameter format",
];

/// Outages are transient, lost races between transactions are conflicts, and a statement's own faults are permanent.
///
/// ```
/// use resilience::{Classify, Verdict};
///
/// assert_eq!(sqlx::Error::PoolTimedOut.classify(), Verdict::transient());
/// assert_eq!(sqlx::Error::RowNotFound.classify(), Verdict::permanent());
/// ```
impl Classify for Error {
    fn classify(&self) -> Verdict {
        match self {
            Self::Database(answer) => by_code(&**answer),
            // Whatever the kind: a server that is down may show as a socket file that is not found.
            Self::Io(error) => Rejection::find(error)
                .map_or(Verdict::transient().of_kind(io_kind(error)), |rejection| rejection.classify()),
            // The pool retries refused connections itself, so this is how an outage shows.
            Self::PoolTimedOut => Verdict::transient().with_kind("PoolTimedOut"),
            Self::Protocol(text) if BAD_ARGUMENTS.iter().any(|words| text.contains(words)) => {
                Verdict::permanent().not_sent()
            }
            Self::Tls(_) => Verdict::fatal().with_kind("Tls"),
            Self::Protocol(_) => Verdict::fatal().with_kind("Protocol"),
            Self::WorkerCrashed => Verdict::fatal().with_kind("WorkerCrashed"),
            Self::BeginFailed => Verdict::fatal().with_kind("BeginFailed"),
            // These are raised on this side, before the statement goes out.
            Self::Configuration(_)
            | Self::InvalidArgument(_)
            | Self::Encode(_)
            | Self::PoolClosed
            | Self::InvalidSavePointStatement => {
                self.source().and_then(inner_verdict).unwrap_or(Verdict::permanent().not_sent())
            }
            // A failed migration holds the error of its statement.
            _ => self.source().and_then(inner_verdict).unwrap_or(Verdict::permanent()),
        }
    }

    fn describe(&self) -> Option<String> {
        Some(with_sources(self))
    }
}

/// The rejection travels as an [`Error::Io`], where [`Rejection::find`] finds it.
impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        Self::Io(rejection.into())
    }
}

fn inner_verdict(source: &(dyn StdError + 'static)) -> Option<Verdict> {
    sources(source).find_map(Known::judge::<Error>)
}
