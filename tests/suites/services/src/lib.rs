//! What the tests of the tower, gRPC and SQL adapters share.

use std::error::Error;

use resilience::{Circuit, Classify, PolicyBuilder, RateLimit, Retry, Verdict};
use tests::{HOUR, Subject, ms};
use tower::BoxError;

/// A policy with a circuit, alone in its registry.
pub fn guarded(more: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::build(|policy| more(policy.circuit(Circuit::new())))
}

/// Up to three retries, with no wait to speak of.
pub fn retrying() -> Subject {
    guarded(|policy| policy.retry(Retry::new().delay(ms(1))))
}

/// Has a token for one attempt, and so refuses the first retry.
pub fn refusing_retries() -> Subject {
    guarded(|policy| policy.retry(Retry::new().delay(ms(1))).rate_limit(RateLimit::new().rate(1).per(HOUR)))
}

/// Checks the verdict on an error, bare and in each wrapper that users put it in.
#[track_caller]
pub fn assert_verdict_survives_wrapping<E: Classify + Error + Send + Sync + 'static>(
    make: impl Fn() -> E,
    verdict: Verdict,
) {
    #[derive(Debug, thiserror::Error, Classify)]
    enum Derived<E> {
        #[error(transparent)]
        Inner(E),
    }

    #[derive(Debug, thiserror::Error)]
    #[error("a stranger")]
    struct Stranger(#[source] BoxError);

    assert_eq!(make().classify(), verdict, "bare");
    assert_eq!(BoxError::from(make()).classify(), verdict, "boxed");
    assert_eq!(anyhow::Error::from(make()).context("while testing").classify(), verdict, "in anyhow");
    assert_eq!(BoxError::from(Stranger(make().into())).classify(), verdict, "as a source");
    assert_eq!(Classify::classify(&Derived::Inner(make())), verdict, "in a derived enum");
}
