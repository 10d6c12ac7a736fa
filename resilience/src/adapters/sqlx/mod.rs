//! Transactions that are safe to retry, for [sqlx](https://docs.rs/sqlx). Needs the `sqlx` feature.
//!
//! ```
//! use resilience::resilient;
//! use resilience::sqlx::transaction;
//!
//! #[resilient(circuit = "db", retry, timeout = "5s")]
//! async fn withdraw<DB: sqlx::Database>(pool: &sqlx::Pool<DB>) -> sqlx::Result<()> {
//!     transaction(pool, async |db| {
//!         // Statements go here, each with `.execute(&mut *db)`.
//!         Ok(())
//!     })
//!     .await
//! }
//! ```
//!
//! An `sqlx::Error` is [`Classify`](crate::Classify), and can hold a [`Rejection`](crate::Rejection).
//!
#![doc = include_str!("../../../docs/sqlx.md")]

mod codes;
mod errors;

use sqlx::error::ErrorKind;
use sqlx::{Database, Error, Pool, Transaction};

use crate::base::classify::{Classify, Verdict};
use crate::engine::{count_step, count_stop};

/// Runs `statements` in a transaction, which it [commits](commit) if they succeed and otherwise rolls back.
///
/// It makes one attempt. Retries and timeouts are those of the protected body that calls it.
///
/// # Errors
///
/// That of `statements`, or the failure to begin or to commit.
pub async fn transaction<DB: Database, T, E: From<Error>>(
    pool: &Pool<DB>,
    statements: impl AsyncFnOnce(&mut DB::Connection) -> Result<T, E>,
) -> Result<T, E> {
    let mut transaction = pool.begin().await?;
    let output = statements(&mut transaction).await?;
    commit(transaction).await?;
    Ok(output)
}

/// Commits a transaction that you began yourself, as with `begin_with`, so that no call around it runs it twice.
///
/// | The commit | The calls around it are retried or hedged |
/// |---|---|
/// | is refused, for a conflict or a constraint | as if it had not begun |
/// | succeeds | only if their code says `idempotent = true` |
/// | is under way, is cut short or fails in any other way | never, since its outcome is unknown |
///
/// # Errors
///
/// As [`Transaction::commit`].
pub async fn commit<DB: Database>(transaction: Transaction<'_, DB>) -> Result<(), Error> {
    // It comes first, because a timeout drops this future at the `await`.
    count_stop(1);
    let result = transaction.commit().await;
    match &result {
        Ok(()) => count_step(1),
        Err(error) if is_refusal(error) => {}
        Err(_) => return result,
    }
    count_stop(-1);
    result
}

/// Not every answer is one: a server that is shutting down may have committed first.
fn is_refusal(error: &Error) -> bool {
    let answer = error.as_database_error();
    answer.is_some_and(|answer| error.classify() == Verdict::conflict() || answer.kind() != ErrorKind::Other)
}
