//! The tests are in `tests/`. This runs the guide's examples.

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/guides/operating.md")]
struct Guide;
