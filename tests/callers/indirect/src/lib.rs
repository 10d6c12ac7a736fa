//! Compiles only if the macros' output names nothing but the path that it is given.

#![deny(warnings, clippy::pedantic)]

use caller_strict::sturdy::{Classify, attempt, resilient};

#[derive(Debug, PartialEq, Classify)]
#[classify(crate = caller_strict::sturdy)]
pub enum Error {
    Busy,
    #[classify(permanent)]
    Missing(String),
}

/// # Errors
///
/// Always: a transient one, then a permanent one.
#[resilient(crate = caller_strict::sturdy, retry)]
pub async fn find(name: String) -> Result<(), Error> {
    std::future::ready(Err(if attempt() == Some(2) { Error::Missing(name) } else { Error::Busy })).await
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn the_macros_work_through_a_re_export() {
    assert_eq!(find("a".into()).await, Err(Error::Missing("a".into())));
}
