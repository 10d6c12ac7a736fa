//! Tests of the tower, gRPC and SQL adapters.

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/guides/adapters.md")]
mod guide {}
