//! What the connection says of a call that failed on this side. tonic's code for it depends on tonic's features, so we
//! read the status's sources.

use std::error::Error;

use h2::Reason;
use tonic::{Code, ConnectError, Status};

use crate::base::rejection::sources;

/// Why the server's application never saw a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unseen {
    /// The server is closing the connection gracefully, and the request came after the last that it will handle.
    GoAway,
    /// `REFUSED_STREAM`.
    Refused,
    /// The connection closed before the request was written.
    Closed,
}

impl Unseen {
    /// A call may meet several connections that are closing, but a server that refuses streams may be overloaded.
    pub fn most_resends(self) -> u8 {
        if self == Self::Refused { 1 } else { 4 }
    }
}

pub(super) fn unseen(status: &Status) -> Option<Unseen> {
    sources(status).find_map(|link| {
        if link.downcast_ref().is_some_and(hyper::Error::is_canceled) {
            return Some(Unseen::Closed);
        }
        let error = link.downcast_ref::<h2::Error>().filter(|error| error.is_remote())?;
        match error.reason()? {
            Reason::NO_ERROR if error.is_go_away() => Some(Unseen::GoAway),
            Reason::REFUSED_STREAM if error.is_reset() => Some(Unseen::Refused),
            _ => None,
        }
    })
}

pub(super) fn is_failure_to_connect(status: &Status) -> bool {
    status.code() == Code::Unavailable && sources(status).any(<dyn Error>::is::<ConnectError>)
}

pub(super) fn is_broken_connection(status: &Status) -> bool {
    sources(status).any(<dyn Error>::is::<hyper::Error>)
}
