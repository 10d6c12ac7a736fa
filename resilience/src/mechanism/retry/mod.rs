//! When to try again: how long to wait, and whether retries still help.

mod answering;
mod backoff;
mod budget;
#[cfg(test)]
mod models;
mod outlook;

pub(crate) use answering::{AnsweringKeys, KeyTag};
pub(crate) use backoff::{least_total, wait};
pub(crate) use budget::{Allowance, Budget, Permission, Traffic};
