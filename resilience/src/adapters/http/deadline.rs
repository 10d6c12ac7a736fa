//! The header that `deadline_header` names. It holds the time left and not a time of day, so clocks need not agree.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::engine::{Call, remaining};
use crate::runtime::clock;

/// Makes the time that a request says it has the call's own deadline. A malformed value is ignored.
#[inline]
pub(crate) fn adopt_deadline(call: &mut Call, headers: &HeaderMap) {
    let read = |name: &str| headers.get(name)?.to_str().ok()?.trim().parse().ok().map(Duration::from_millis);
    if let Some(left) = call.plan().http.deadline_header.as_deref().and_then(read) {
        call.set_deadline(left);
    }
}

/// Says how long this attempt has. It rounds up, so that the server never gives up before we do.
pub(crate) fn send_deadline(name: &HeaderName, headers: &mut HeaderMap) {
    if let Some(left) = remaining() {
        // A map that is full has no room for it, and the request is still worth sending.
        let _ = headers.try_insert(name, clock::millis(left).into());
    }
}
