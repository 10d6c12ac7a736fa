//! What the HTTP adapters have in common. Needs the `http` feature, which `reqwest` and `axum` turn on.
//!
//! The rules themselves are a policy's [`Http`](crate::Http) options. [`Key`], [`Cost`], [`Priority`] and [`Idempotent`] are
//! request extensions:
//!
//! ```
//! use resilience::http::{Cost, Idempotent, Key};
//!
//! let search = http::Request::post("/search").extension(Idempotent);
//! let request = search.extension(Key::new("tenant-7")).extension(Cost(3)).body(())?;
//! # Ok::<(), http::Error>(())
//! ```

// Each adapter uses a part of this.
#![cfg_attr(not(all(feature = "axum", feature = "reqwest")), allow(dead_code, unused_imports))]

mod briefed;
mod deadline;
mod guarded_body;
mod replay;
mod rules;
mod upload;

use std::sync::Arc;

use http::Extensions;

pub(crate) use briefed::Briefed;
pub(crate) use deadline::{adopt_deadline, send_deadline};
pub(crate) use guarded_body::GuardedBody;
pub(crate) use replay::{Length, Replay};
pub(crate) use rules::{fall_back, http_kind};
pub(crate) use upload::{Upload, UploadFailed, Watched};

use crate::base::key::AsKey;
use crate::base::priority::Priority;
use crate::engine::Call;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Gives a request's key its own circuit, and its own bulkhead and rate limit where these are unnamed.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(KeyText);

#[derive(Clone, PartialEq, Eq)]
enum KeyText {
    /// With its length. Any integer fits, and so takes no allocation.
    Short([u8; SHORT_KEY], u8),
    Long(Arc<str>),
}

const SHORT_KEY: usize = <i128 as itoa::Integer>::MAX_STR_LEN;

impl Key {
    /// A key such as a tenant's name or number. The policy's `max_keys` bounds the states that keys create.
    pub fn new<Kind>(key: impl AsKey<Kind>) -> Self {
        Self(key.with_text(|text| {
            let mut bytes = [0; SHORT_KEY];
            let Some(start) = bytes.get_mut(..text.len()) else { return KeyText::Long(text.into()) };
            start.copy_from_slice(text.as_bytes());
            KeyText::Short(bytes, text.len() as u8)
        }))
    }

    fn text(&self) -> &str {
        match &self.0 {
            KeyText::Short(bytes, len) => str::from_utf8(&bytes[..usize::from(*len)]).unwrap_or_default(),
            KeyText::Long(text) => text,
        }
    }
}

/// A key may be a secret.
impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Key").finish_non_exhaustive()
    }
}

/// The tokens that each attempt of a request takes from the rate limit. Default: 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost(pub u32);

/// Says that this request is safe to send twice, whatever its method: a search by POST, or a gRPC call that only reads.
///
/// The calls around it may then be retried or hedged, and the reqwest middleware treats it as a GET. It does not overrule
/// a policy with `idempotent = false`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Idempotent;

/// Gives the call the request's [`Cost`], [`Priority`] and [`Key`], and says whether there was a key.
#[inline]
pub(crate) fn read_extensions(call: &mut Call, extensions: &Extensions) -> bool {
    if let Some(Cost(cost)) = extensions.get() {
        call.set_cost(*cost);
    }
    if let Some(priority) = extensions.get::<Priority>() {
        call.set_priority(*priority);
    }
    extensions.get().map(|key: &Key| call.set_key(key.text())).is_some()
}
