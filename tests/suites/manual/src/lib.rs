//! Runs the programs in the manual.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/manual.rs"));
