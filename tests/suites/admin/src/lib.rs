//! Tests of the admin router and its page.

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/guides/admin.md")]
mod guide {}
