//! The ways into the engine: what the attribute expands to, the builder, and the helpers for users' tests.

#[doc(hidden)]
pub mod expansion;
pub(crate) mod inline;
pub(crate) mod policy;
pub(crate) mod replicas;
#[cfg(feature = "testing")]
pub mod testing;
