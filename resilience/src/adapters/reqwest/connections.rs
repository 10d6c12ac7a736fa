//! Tells a pooled connection that went stale from a server that hangs up.
//!
//! A NAT, a load balancer or the server may close an idle connection without our knowing, and its next request then
//! breaks. That says nothing of the server's health. hyper does not report whether a connection was reused, so we
//! remember which ones have answered.

use std::error::Error;
use std::hash::BuildHasher;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::quality::FixedState;
use http::Extensions;
use hyper_util::client::legacy::{self, connect::HttpInfo};
use reqwest::Response;

use crate::base::rejection::sources;

/// Hashes of the connections that answered last. Forgetting one costs at most a failure that should not have counted.
/// There are far fewer places than local ports, so a port is mostly forgotten before it comes round again.
///
/// Relaxed, since no other memory depends on an entry.
static ANSWERED: [AtomicU32; 4_096] = [const { AtomicU32::new(0) }; 4_096];

/// The connection's place in [`ANSWERED`], and what that holds if it has answered.
#[inline]
fn entry(extensions: &Extensions) -> Option<(&'static AtomicU32, u32)> {
    let info: &HttpInfo = extensions.get()?;
    let hash = FixedState::default().hash_one((info.local_addr(), info.remote_addr()));
    Some((&ANSWERED[hash as usize % ANSWERED.len()], (hash >> 32) as u32 | 1))
}

#[inline]
pub(super) fn note_answer(response: &Response) {
    if let Some((place, hash)) = entry(response.extensions())
        && place.load(Ordering::Relaxed) != hash
    {
        place.store(hash, Ordering::Relaxed);
    }
}

/// Whether a connection that had answered before was closed with no answer to this request.
pub(super) fn was_stale(error: &reqwest::Error) -> bool {
    let mut extensions = Extensions::new();
    if let Some(connection) = sources(error).find_map(|cause| cause.downcast_ref::<legacy::Error>()?.connect_info()) {
        connection.get_extras(&mut extensions);
    }
    entry(&extensions).is_some_and(|(place, hash)| place.load(Ordering::Relaxed) == hash)
        && sources(error).any(is_closed)
}

fn is_closed(cause: &(dyn Error + 'static)) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let by_hyper = |error: &hyper::Error| error.is_incomplete_message() || error.is_canceled() || error.is_closed();
    let by_io =
        |error: &io::Error| matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof);
    cause.downcast_ref().is_some_and(by_hyper) || cause.downcast_ref().is_some_and(by_io)
}
