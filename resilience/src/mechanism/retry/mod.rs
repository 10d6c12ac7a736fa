//! When to try again: how long to wait, and whether retries still help.

mod backoff;
mod budget;
#[cfg(test)]
mod models;

pub(crate) use backoff::wait;
pub(crate) use budget::{Allowance, Budget};
