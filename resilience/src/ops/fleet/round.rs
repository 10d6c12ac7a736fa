//! One round of exchanges: how they are sent, and what their errors say of the server.

use futures_util::future::join_all;
use redis::aio::ConnectionLike;
use redis::{ErrorKind, RedisError, RedisResult};

use super::exchange::send;
use super::links::Exchange;

/// The most exchanges in one script, which holds up the server's other clients for a few milliseconds.
const BATCH: usize = 32;
/// The most that are sent at once, so that a long round does not make its own exchanges time out.
const WAVE: usize = 256;

#[derive(Default)]
pub(super) struct Round {
    /// Whether the server has served anything.
    pub answered: bool,
    /// The one that reaches furthest.
    pub error: Option<RedisError>,
}

/// What an error is about, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    /// One state, whose hash holds something else, say.
    State,
    /// The server, for the time being. Another connection would fare no better.
    Server,
    /// The connection, unless a cluster's other nodes answer on it.
    Connection,
    /// The server has become a replica, though it still answers reads.
    Demoted,
}

impl Fault {
    pub fn of(error: &RedisError) -> Self {
        match (error.kind(), error.code()) {
            (ErrorKind::UnexpectedReturnType | ErrorKind::Parse, _)
            | (_, Some("WRONGTYPE" | "STALE" | "UNREADABLE")) => Self::State,
            (_, Some("OOM" | "LOADING" | "BUSY" | "MISCONF")) => Self::Server,
            (_, Some("READONLY")) => Self::Demoted,
            _ => Self::Connection,
        }
    }
}

impl Round {
    pub async fn exchange(&mut self, mut exchanges: Vec<Exchange<'_>>, connection: impl ConnectionLike + Clone) {
        exchanges.sort_by_key(|exchange| exchange.request.batch());
        let mut has_hung = false;
        for wave in exchanges.chunks_mut(WAVE) {
            if has_hung {
                wave.iter_mut().for_each(|exchange| exchange.link.go_alone());
                continue;
            }
            let alike = |a: &Exchange<'_>, b: &Exchange<'_>| {
                a.request.batch().is_some_and(|one| Some(one) == b.request.batch())
            };
            let batches = wave.chunk_by_mut(alike).flat_map(|alike| alike.chunks_mut(BATCH));
            let sent: Vec<_> = batches.map(|batch| exchange_batch(batch, connection.clone())).collect();
            let results: Vec<_> = join_all(sent).await.into_iter().flatten().collect();
            has_hung = results.iter().all(|result| result.as_ref().is_err_and(RedisError::is_timeout));
            results.into_iter().for_each(|result| self.note(result));
        }
    }

    pub fn note(&mut self, result: RedisResult<()>) {
        let fault = result.as_ref().err().map(Fault::of);
        self.answered |= fault <= Some(Fault::State);
        if fault > self.fault() {
            self.error = result.err();
        }
    }

    pub fn fault(&self) -> Option<Fault> {
        self.error.as_ref().map(Fault::of)
    }
}

async fn exchange_batch(batch: &mut [Exchange<'_>], connection: impl ConnectionLike) -> Vec<RedisResult<()>> {
    let requests = batch.iter().map(|exchange| &exchange.request).collect();
    let answers = send(requests, connection).await.unwrap_or_else(|error| vec![Err(error); batch.len()]);
    let take = |(Exchange { link, .. }, answer): (&mut Exchange<'_>, RedisResult<_>)| {
        answer.and_then(|answer| link.follow(answer)).inspect_err(|_| link.go_alone())
    };
    batch.iter_mut().zip(answers).map(take).collect()
}

/// What went wrong, without the server's own words, which can quote a password back.
pub(super) fn describe(error: &RedisError) -> String {
    match (error.kind(), error.code()) {
        (ErrorKind::Io, _) => error.to_string(),
        (_, Some(code)) => format!("the server answered {code}"),
        (_, None) => error.category().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(code: &str) -> RedisError {
        redis::make_extension_error(code.into(), Some("the password is hunter2".into()))
    }

    #[test]
    fn a_round_keeps_the_first_of_the_errors_that_reach_furthest() {
        let mut round = Round::default();
        let kept = ["OOM", "BUSY", "WRONGTYPE", "NOAUTH", "READONLY"].map(|code| {
            round.note(Err(answer(code)));
            (describe(round.error.as_ref().unwrap()).replace("the server answered ", ""), round.answered)
        });
        let expected = [("OOM", false), ("OOM", false), ("OOM", true), ("NOAUTH", true), ("READONLY", true)];
        assert_eq!(kept, expected.map(|(code, answered)| (code.to_owned(), answered)));
    }
}
