//! Verdicts that `Mark` puts on errors.

use std::error::Error;
use std::io;

use anyhow::{Context, anyhow};
use resilience::{Classify, Mark, Marked, Rejection, RejectionKind, Verdict, resilient, testing};
use tests::{Subject, attempt, secs};

type BoxError = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("no such order")]
struct Missing(#[source] std::fmt::Error);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Transparent(#[from] anyhow::Error);

fn missing() -> Result<(), Missing> {
    Err(Missing(std::fmt::Error))
}

/// What `?` makes of the error.
fn raised<E: From<F>, F>(result: Result<(), F>) -> E {
    result.unwrap_err().into()
}

#[test]
fn each_verdict_survives_every_wrapper_and_any_mix_of_them() {
    type Marker = fn(Result<(), Missing>) -> Result<(), Marked>;
    let marks: [(Marker, _); 7] = [
        (Mark::permanent, Verdict::permanent()),
        (Mark::fatal, Verdict::fatal()),
        (Mark::conflict, Verdict::conflict()),
        (Mark::not_sent, Verdict::transient().not_sent()),
        (|result| result.permanent().not_sent(), Verdict::permanent().not_sent()),
        (|result| result.permanent().context("loading").fatal().conflict(), Verdict::conflict()),
        (|result| result.mark(Verdict::transient().retry_after(secs(1))), Verdict::transient().retry_after(secs(1))),
    ];
    for (mark, verdict) in marks {
        let report = || raised::<anyhow::Error, _>(mark(missing()));
        let verdicts = [
            mark(missing()).unwrap_err().classify(),
            report().classify(),
            report().context("loading").context("serving").classify(),
            raised::<BoxError, _>(mark(missing())).classify(),
            raised::<Box<dyn Error>, _>(mark(missing())).classify(),
            raised::<io::Error, _>(mark(missing())).classify(),
            BoxError::from(report()).classify(),
            anyhow!(raised::<BoxError, _>(mark(missing()))).classify(),
            io::Error::new(io::ErrorKind::NotFound, report()).classify(),
            anyhow::Error::from(io::Error::other(report())).classify(),
            BoxError::from(Transparent(report())).classify(),
        ];
        assert_eq!(verdicts, [verdict; 11]);
        assert_eq!(anyhow::Error::from(missing().unwrap_err()).classify(), Verdict::transient(), "nothing lingers");
    }
}

#[test]
fn any_kind_of_error_can_be_marked_and_keeps_its_text_its_sources_and_its_type() {
    let plain = format!("{:#}", raised::<anyhow::Error, _>(missing()));
    for (marked, text) in [
        (missing().fatal(), plain.clone()),
        (missing().permanent().fatal(), plain.clone()),
        (missing().map_err(BoxError::from).fatal(), plain.clone()),
        (missing().map_err(anyhow::Error::from).fatal(), plain.clone()),
        (missing().context("loading").context("serving").fatal(), format!("serving: loading: {plain}")),
    ] {
        let error: anyhow::Error = raised(marked);
        assert_eq!((format!("{error:#}"), error.describe()), (text.clone(), Some(text)));
        assert_eq!(error.classify(), Verdict::fatal());
        assert!(error.root_cause().is::<std::fmt::Error>());
        assert!(Marked::find::<Missing>(&*error).is_some());
    }

    let local: Box<dyn Error> = raised(missing().map_err(Box::<dyn Error>::from).permanent().not_sent());
    assert_eq!((local.classify(), local.describe()), (Verdict::permanent().not_sent(), Some(plain)));
    assert!(Marked::find::<Missing>(&*local).is_some());
    assert!(missing().fatal().unwrap_err().into_inner().is::<Missing>());
    assert_eq!(raised::<BoxError, _>(Err("no stock").permanent()).to_string(), "no stock");
}

#[test]
fn a_mark_outranks_a_known_error_and_hides_neither_its_kind_nor_a_rejection() {
    let absent = || Err(io::Error::from(io::ErrorKind::NotFound));
    let error: io::Error = raised(absent().transient());
    assert_eq!((error.kind(), error.classify()), (io::ErrorKind::NotFound, Verdict::transient()));
    assert_eq!(raised::<io::Error, _>(absent().not_sent()).classify(), Verdict::permanent().not_sent());

    let rejection = Rejection::new(RejectionKind::CircuitOpen, "orders");
    assert_eq!(Rejection::find(&raised::<io::Error, _>(Err(rejection.clone()).fatal())), Some(rejection));
}

#[tokio::test(start_paused = true)]
async fn a_permanent_mark_is_not_retried_and_opens_no_circuit() {
    #[resilient(circuit(consecutive_failures = 1), retry)]
    async fn order() -> anyhow::Result<()> {
        missing().permanent().with_context(|| format!("attempt {}", attempt()))
    }
    #[resilient(retry)]
    async fn wrapped() -> Result<(), Transparent> {
        assert_eq!(attempt(), 1);
        Ok(missing().permanent().map_err(anyhow::Error::from)?)
    }
    let _guard = testing::isolate();
    for _ in 0..20 {
        assert_eq!(order().await.unwrap_err().to_string(), "attempt 1");
    }
    assert_eq!(wrapped().await.unwrap_err().to_string(), "no such order");
}

#[tokio::test(start_paused = true)]
async fn a_builder_s_body_may_return_the_mark_and_say_that_nothing_was_sent() {
    let subject = Subject::build(|policy| policy.retry(resilience::Retry::new().idempotent(false)));
    let body = || async { if attempt() < 3 { missing().not_sent() } else { Err(attempt().to_string()).transient() } };
    let error = tokio::spawn(subject.policy().run(body)).await.unwrap().unwrap_err();
    assert_eq!(error.to_string(), "3");
}
