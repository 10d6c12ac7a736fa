//! What the errors of the `redis` crate mean.

use redis::{ErrorKind, ParsingError, RedisError, ServerError};

use crate::base::classify::{Classify, FailureKind, Known, Verdict};
use crate::base::rejection::Rejection;

inventory::submit!(Known(Known::judge::<RedisError>));

// `#[error(transparent)]` hides a `RedisError` from a walk of the chain, but not the reply in it.
inventory::submit!(Known(|link| link.downcast_ref().map(by_reply)));
inventory::submit!(Known(|link| link.is::<ParsingError>().then_some(Verdict::permanent())));

/// Outages and failovers are transient, and a command's own faults, such as `WRONGTYPE`, are permanent.
impl Classify for RedisError {
    fn classify(&self) -> Verdict {
        // A pipeline or a transaction has a reply for each command that failed, and `code` would not show it.
        if let Some([(_, reply), ..]) = self.clone().into_server_errors().as_deref() {
            return by_reply(reply);
        }
        if let Some(code) = self.code() {
            return by_code(code, self.detail());
        }
        let verdict = match self.kind() {
            // Whatever the kind: a server that is down may show as a socket file that is not found.
            ErrorKind::Io => Rejection::find(self).map_or(Verdict::transient(), |rejection| rejection.classify()),
            ErrorKind::ClusterConnectionNotFound
            | ErrorKind::MasterNameNotFoundBySentinel
            | ErrorKind::NoValidReplicasFoundBySentinel => Verdict::transient(),
            ErrorKind::InvalidClientConfig | ErrorKind::EmptySentinelList => Verdict::permanent().not_sent(),
            // `Parse` too, which is how a reply of another type than the caller's shows, a missing key's among them.
            _ => Verdict::permanent(),
        };
        verdict.or_kind(|| match self.kind() {
            _ if self.is_timeout() => FailureKind::TIMEOUT,
            _ if self.is_connection_refusal() => FailureKind::named("Redis ConnectionRefused"),
            kind => FailureKind::spelt(format_args!("Redis {kind:?}")),
        })
    }

    /// Its source would only repeat its text.
    fn describe(&self) -> Option<String> {
        Some(self.to_string())
    }
}

/// The rejection travels as an I/O error, where [`Rejection::find`] finds it.
impl From<Rejection> for RedisError {
    fn from(rejection: Rejection) -> Self {
        std::io::Error::from(rejection).into()
    }
}

fn by_reply(reply: &ServerError) -> Verdict {
    by_code(reply.code(), reply.details())
}

fn by_code(code: &str, detail: Option<&str>) -> Verdict {
    let verdict = match code {
        "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" | "READONLY" | "NOREPLICAS" => Verdict::transient(),
        "ERR" if detail.is_some_and(|detail| detail.starts_with("max number of clients")) => Verdict::transient(),
        // A slot is moving between nodes that are well.
        "TRYAGAIN" | "MOVED" | "ASK" => Verdict::conflict(),
        // It is out of memory, or cannot save.
        "OOM" | "MISCONF" => Verdict::fatal(),
        _ => Verdict::permanent(),
    };
    // Only the codes above, since a script may reply with any.
    verdict.or_kind(|| FailureKind::spelt(format_args!("Redis {code}")))
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn an_io_error_has_the_kind_of_its_cause() {
        let kinds = [io::ErrorKind::TimedOut, io::ErrorKind::ConnectionRefused, io::ErrorKind::BrokenPipe]
            .map(|kind| RedisError::from(io::Error::from(kind)).classify().failure_kind().unwrap().as_str());
        assert_eq!(kinds, [FailureKind::TIMEOUT.as_str(), "Redis ConnectionRefused", "Redis Io"]);
    }

    #[test]
    fn of_the_plain_errors_only_a_lack_of_room_for_clients_is_transient() {
        let details = ["max number of clients reached", "syntax error"];
        assert_eq!(details.map(|detail| by_code("ERR", Some(detail)).is_retryable()), [true, false]);
    }
}
