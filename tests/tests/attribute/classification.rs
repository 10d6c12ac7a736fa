//! The attribute and the builder reach the same verdict on every error.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyhow::{Context, anyhow};
use resilience::testing::isolate;
use resilience::{CircuitState, Classify, Policy, Rejection, Retry, Verdict, resilient};

type BoxError = Box<dyn Error + Send + Sync>;

/// What a verdict does to a call: whether it is retried, counts against the circuit, and reaches the fallback.
type Effects = (bool, bool, bool);

const TRANSIENT: Effects = (true, true, true);
const PERMANENT: Effects = (false, false, false);
const FATAL: Effects = (false, true, true);
const CONFLICT: Effects = (true, false, true);
const REFUSED: Effects = (false, false, true);

/// The effects of a call that counts its runs, and whose fallback succeeds.
async fn effects(call: impl AsyncFnOnce(&AtomicU32) -> bool) -> Effects {
    let (guard, runs) = (isolate(), AtomicU32::new(0));
    let fell_back = call(&runs).await;
    (runs.into_inner() == 2, guard.registry().circuit("judged").unwrap().state() == CircuitState::Open, fell_back)
}

macro_rules! by_attribute {
    ($type:ty, $($row:ident =>)? $error:block) => {{
        #[resilient(
            circuit(name = "judged", consecutive_failures = 1, counts = "calls"),
            retry(max = 1),
            on_reject = |rejection| panic!("{rejection}"),
            fallback = |_| async { Ok(()) },
        )]
        async fn fail(runs: &AtomicU32 $(, $row: usize)?) -> Result<(), $type> {
            runs.fetch_add(1, SeqCst);
            Err($error)
        }
        effects(async |runs| fail(runs $(, $row)?).await.is_ok()).await
    }};
}

async fn by_builder<E: Classify>(error: impl AsyncFn() -> E) -> Effects {
    let call = async |runs: &AtomicU32| {
        let policy = Policy::builder("built").circuit("judged").retry(Retry::new().max(1)).build().unwrap();
        let fail = || async {
            runs.fetch_add(1, SeqCst);
            Err(error().await)
        };
        policy.run(fail).on_reject(|rejection| panic!("{rejection}")).fallback(|_| async { Ok(()) }).await.is_ok()
    };
    effects(call).await
}

/// Each row is an error type, and errors of that type with their effects.
macro_rules! table {
    ($($type:ty { $($error:expr => $expected:expr,)* })*) => {$({
        async fn make(row: usize) -> $type {
            let errors: Vec<$type> = vec![$($error),*];
            errors.into_iter().nth(row).unwrap()
        }
        for (row, (text, expected)) in [$((stringify!($error), $expected)),*].into_iter().enumerate() {
            assert_eq!(by_attribute!($type, row => { make(row).await }), expected, "attribute: {text}");
            assert_eq!(by_builder(async || make(row).await).await, expected, "builder: {text}");
        }
    })*};
}

#[derive(Debug, thiserror::Error, Classify)]
#[error("order")]
enum Order {
    #[classify(permanent)]
    Missing,
    #[classify(fatal)]
    Corrupt {
        page: u32,
    },
    #[classify(conflict)]
    Stale(u32, u32),
    #[classify(transient)]
    Overridden(io::Error),
    Unmarked,
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
    Named {
        path: &'static str,
        source: io::Error,
    },
    Nested(Box<Order>),
    Report(anyhow::Error),
    Foreign(Stranger),
}

#[derive(Debug, thiserror::Error, Classify)]
#[classify(permanent)]
#[error("strict")]
enum Strict {
    Unmarked,
    Text(String),
    Io(io::Error),
    Boxed(BoxError),
}

#[derive(Debug, thiserror::Error, Classify)]
#[classify(fatal)]
#[error("marked")]
struct Marked;

#[derive(Debug, thiserror::Error, Classify)]
#[error("wrapper")]
struct Wrapper(io::Error);

#[derive(Debug, thiserror::Error, Classify)]
#[error("generic")]
enum Generic<'a, E, const N: usize> {
    #[classify(conflict)]
    Busy(&'a str),
    Inner(E),
}

#[derive(Debug, thiserror::Error, Classify)]
#[classify(permanent)]
#[error("invalid")]
struct Invalid<T>(T);

/// An error that knows nothing of `Classify`.
#[derive(Debug, thiserror::Error)]
enum Stranger {
    #[error("alone")]
    Alone,
    #[error("caused")]
    Caused(#[source] BoxError),
    #[error(transparent)]
    Rejected(Rejection),
}

fn not_found() -> io::Error {
    ErrorKind::NotFound.into()
}

async fn refusal() -> Rejection {
    #[resilient(circuit(mode = "open"))]
    async fn refuse() -> Result<(), Rejection> {
        Ok(())
    }
    refuse().await.unwrap_err()
}

async fn timeout() -> Rejection {
    #[resilient(timeout = "1ms")]
    async fn hang() -> Result<(), Rejection> {
        std::future::pending().await
    }
    hang().await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn the_attribute_and_the_builder_agree_on_every_error_type() {
    table! {
        io::Error {
            not_found() => PERMANENT,
            ErrorKind::PermissionDenied.into() => PERMANENT,
            ErrorKind::InvalidInput.into() => PERMANENT,
            ErrorKind::ConnectionReset.into() => TRANSIENT,
            io::Error::other("text") => TRANSIENT,
            io::Error::other(Marked) => FATAL,
            refusal().await.into() => REFUSED,
            timeout().await.into() => TRANSIENT,
        }
        Rejection {
            refusal().await => REFUSED,
            timeout().await => TRANSIENT,
        }
        Order {
            Order::Missing => PERMANENT,
            Order::Corrupt { page: 1 } => FATAL,
            Order::Stale(1, 2) => CONFLICT,
            Order::Overridden(not_found()) => TRANSIENT,
            Order::Unmarked => TRANSIENT,
            not_found().into() => PERMANENT,
            refusal().await.into() => REFUSED,
            Order::Named { path: "a", source: not_found() } => PERMANENT,
            Order::Nested(Box::new(Order::Missing)) => PERMANENT,
            Order::Report(Marked.into()) => FATAL,
            Order::Foreign(Stranger::Caused(Marked.into())) => FATAL,
            Order::Foreign(Stranger::Alone) => TRANSIENT,
        }
        Strict {
            Strict::Unmarked => PERMANENT,
            Strict::Text("a".into()) => PERMANENT,
            Strict::Io(ErrorKind::TimedOut.into()) => TRANSIENT,
            Strict::Boxed("unknown".into()) => PERMANENT,
            Strict::Boxed(Marked.into()) => FATAL,
        }
        Marked { Marked => FATAL, }
        Wrapper { Wrapper(not_found()) => PERMANENT, }
        Arc<Order> { Arc::new(Order::Missing) => PERMANENT, }
        Generic<'static, Marked, 1> {
            Generic::Busy("a") => CONFLICT,
            Generic::Inner(Marked) => FATAL,
        }
        Invalid<u32> { Invalid(1) => PERMANENT, }
        BoxError {
            "text".into() => TRANSIENT,
            not_found().into() => PERMANENT,
            Order::Missing.into() => PERMANENT,
            Order::Overridden(not_found()).into() => TRANSIENT,
            Arc::new(Marked).into() => FATAL,
            Stranger::Caused(Order::Stale(1, 2).into()).into() => CONFLICT,
            Stranger::Rejected(refusal().await).into() => REFUSED,
            anyhow!(Marked).context("while loading").into() => FATAL,
        }
        Box<dyn Error> {
            "text".into() => TRANSIENT,
            Order::Missing.into() => PERMANENT,
        }
        anyhow::Error {
            anyhow!("text") => TRANSIENT,
            not_found().into() => PERMANENT,
            Order::Missing.into() => PERMANENT,
            Err::<(), _>(Marked).context("inner").context("outer").unwrap_err() => FATAL,
            anyhow::Error::from_boxed(Marked.into()) => FATAL,
            refusal().await.into() => REFUSED,
            timeout().await.into() => TRANSIENT,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_attribute_judges_an_error_without_classify_by_its_sources() {
    assert_eq!(by_attribute!(Stranger, { Stranger::Caused(not_found().into()) }), PERMANENT);
    assert_eq!(by_attribute!(Stranger, { Stranger::Rejected(refusal().await) }), REFUSED);
    assert_eq!(by_attribute!(Stranger, { Stranger::Alone }), TRANSIENT);
    assert_eq!(by_attribute!(Box<Stranger>, { Box::new(Stranger::Caused(Marked.into())) }), FATAL);
    assert_eq!(by_attribute!(&'static str, { "text" }), TRANSIENT);
    assert_eq!(by_attribute!(Arc<u32>, { Arc::new(1) }), TRANSIENT);
    assert_eq!(by_attribute!(String, { "text".into() }), TRANSIENT);
}

#[tokio::test(start_paused = true)]
async fn a_generic_error_keeps_its_verdict_through_its_bound() {
    #[resilient(retry(max = 1))]
    async fn fail<E: Classify>(error: fn() -> E, runs: &mut u32) -> Result<(), Generic<'static, E, 1>> {
        *runs += 1;
        Err(Generic::Inner(error()))
    }
    let (mut permanent, mut transient) = (0, 0);
    assert!(fail(|| Order::Missing, &mut permanent).await.is_err());
    assert!(fail(|| Order::Unmarked, &mut transient).await.is_err());
    assert_eq!((permanent, transient), (1, 2));
}

#[test]
fn a_wrapped_errors_hint_is_kept() {
    #[derive(Classify)]
    struct Outer(tests::Fault);
    let hint = tests::secs(2);
    assert_eq!(Outer(tests::hinted(hint)).classify(), Verdict::transient().retry_after(hint));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_not_idempotent_is_not_repeated_when_a_later_connection_is_refused() {
    #[resilient(retry(idempotent = false))]
    async fn write_then_connect<E: Classify>(writes: &AtomicU32, wrap: fn(io::Error) -> E) -> Result<(), E> {
        writes.fetch_add(1, SeqCst);
        Err(wrap(ErrorKind::ConnectionRefused.into()))
    }
    let (_guard, writes) = (isolate(), AtomicU32::new(0));
    write_then_connect(&writes, |error| error).await.unwrap_err();
    write_then_connect(&writes, anyhow::Error::from).await.unwrap_err();
    write_then_connect(&writes, BoxError::from).await.unwrap_err();
    assert_eq!(writes.into_inner(), 3);
}

#[test]
fn the_derive_takes_not_sent_beside_any_verdict() {
    #[derive(Debug, thiserror::Error, Classify)]
    #[error("failed")]
    #[classify(permanent, not_sent)]
    enum Local {
        Invalid,
        #[classify(permanent)]
        Missing,
        #[classify(not_sent, transient)]
        NoRoute,
        #[classify(fatal, not_sent)]
        NoCertificate,
        #[classify(conflict)]
        #[classify(not_sent)]
        Locked,
    }
    for (error, verdict) in [
        (Local::Invalid, Verdict::permanent().not_sent()),
        (Local::Missing, Verdict::permanent()),
        (Local::NoRoute, Verdict::transient().not_sent()),
        (Local::NoCertificate, Verdict::fatal().not_sent()),
        (Local::Locked, Verdict::conflict().not_sent()),
    ] {
        assert_eq!(error.classify(), verdict);
        assert_eq!(anyhow::Error::new(error).context("while testing").classify(), verdict);
    }
}
