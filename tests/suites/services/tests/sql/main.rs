//! The errors of sqlx, from real databases.

mod commits;
mod mariadb;
mod postgres;
mod proxy;
mod sqlite;

use std::future::ready;
use std::io;

use resilience::{Classify, Rejection, RejectionKind, Verdict};
use services_tests::{assert_verdict_survives_wrapping, refusing_retries, retrying};
use sqlx::Error;

#[test]
fn an_error_keeps_its_verdict_in_any_wrapper() {
    assert_verdict_survives_wrapping(|| Error::RowNotFound, Verdict::permanent());
    assert_verdict_survives_wrapping(|| Error::Decode(io::Error::other("short").into()), Verdict::permanent());
    assert_verdict_survives_wrapping(|| Error::Protocol("junk".into()), Verdict::fatal());
}

#[test]
fn a_permanent_error_from_before_the_statement_went_out_says_so() {
    let not_sent = Verdict::permanent().not_sent();
    assert_verdict_survives_wrapping(|| Error::Configuration("no driver".into()), not_sent);
    assert_verdict_survives_wrapping(|| Error::InvalidArgument("empty".into()), not_sent);
    assert_verdict_survives_wrapping(|| Error::Encode("too large".into()), not_sent);
    assert_verdict_survives_wrapping(|| Error::PoolClosed, not_sent);
    assert_verdict_survives_wrapping(|| Error::InvalidSavePointStatement, not_sent);
}

#[test]
fn no_outage_claims_that_nothing_was_sent_since_an_earlier_statement_may_have_been() {
    assert_verdict_survives_wrapping(|| Error::PoolTimedOut, Verdict::transient());
    for kind in [io::ErrorKind::ConnectionRefused, io::ErrorKind::NotFound, io::ErrorKind::UnexpectedEof] {
        assert_verdict_survives_wrapping(|| Error::Io(kind.into()), Verdict::transient());
    }
}

#[tokio::test]
async fn an_error_can_hold_a_rejection_which_keeps_its_verdict() {
    let subject = retrying();
    subject.circuit().force_open();
    let error = subject.policy().run(|| ready(Ok::<(), Error>(()))).await.unwrap_err();
    let rejection = Rejection::find(&error).unwrap();
    assert_eq!(rejection.kind(), RejectionKind::CircuitOpen);
    assert_verdict_survives_wrapping(|| Error::from(rejection.clone()), rejection.classify());
}

#[tokio::test]
async fn a_refused_retry_tells_the_caller_what_came_before_it() {
    let error = refusing_retries().policy().run(|| ready(Err::<(), _>(Error::PoolTimedOut))).await.unwrap_err();
    let rejection = Rejection::find(&error).unwrap();
    assert_eq!((rejection.attempts(), rejection.may_have_run()), (1, true));
    assert!(error.describe().unwrap().ends_with(&Error::PoolTimedOut.to_string()));
}
