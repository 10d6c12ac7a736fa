//! What sqlx's errors mean.

use std::error::Error as StdError;

use sqlx::Error;
use sqlx::error::DatabaseError;

use crate::base::classify::known::{io_kind, with_sources};
use crate::base::classify::{Classify, FailureKind, Known, Verdict};
use crate::base::rejection::{Rejection, sources};

inventory::submit!(Known(Known::judge::<Error>));

// `#[error(transparent)]` hides an `Error` from a walk of the chain, but not the database's answer in it.
inventory::submit!(Known(|link| link.downcast_ref::<Box<dyn DatabaseError>>().map(|answer| by_code(&**answer))));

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

fn by_code(answer: &dyn DatabaseError) -> Verdict {
    let code = answer.code().unwrap_or_default();
    // An SQLSTATE has five characters, and SQLite's result codes have at most four digits.
    match code.parse() {
        Ok(number) if code.len() < 5 => {
            by_sqlite_code(number).of_kind(FailureKind::spelt(format_args!("SQLite {number}")))
        }
        _ => by_sqlstate(&code).of_kind(FailureKind::spelt(format_args!("SQLSTATE {code:.5}"))),
    }
}

/// The names are those of PostgreSQL's appendix of error codes.
fn by_sqlstate(state: &str) -> Verdict {
    match (state.get(..2).unwrap_or_default(), state) {
        // serialization_failure, deadlock_detected, lock_not_available
        (_, "40001" | "40P01" | "55P03") => Verdict::conflict(),
        // statement_completion_unknown, system errors, internal errors
        (_, "40003") | ("58" | "XX", _) => Verdict::fatal(),
        // Connection exceptions, insufficient resources, and interventions: shutdown, start-up, `statement_timeout`
        ("08" | "53" | "57", _) => Verdict::transient(),
        _ => Verdict::permanent(),
    }
}

/// The low byte of an extended result code is the primary one.
fn by_sqlite_code(extended: u16) -> Verdict {
    match extended & 0xff {
        // BUSY, LOCKED, PROTOCOL, SCHEMA
        5 | 6 | 15 | 17 => Verdict::conflict(),
        // NOMEM, IOERR, FULL, CANTOPEN
        7 | 10 | 13 | 14 => Verdict::transient(),
        // INTERNAL, CORRUPT, NOTADB
        2 | 11 | 26 => Verdict::fatal(),
        _ => Verdict::permanent(),
    }
}
