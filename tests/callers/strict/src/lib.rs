//! Compiles only if the macros' output draws no lint, and depends on neither the crate's name nor the prelude.

#![forbid(unsafe_code)]
#![deny(warnings, missing_docs, rust_2018_idioms, rust_2024_compatibility, let_underscore_drop, unreachable_pub)]
#![deny(unused_qualifications, unused_results, trivial_casts, unused_lifetimes)]
#![deny(clippy::pedantic, clippy::nursery, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::io;
use std::sync::Arc;

pub use sturdy;
use sturdy::{resilient, Classify, Rejection, Verdict};

/// An error with each kind of variant.
#[derive(Debug, Classify)]
#[classify(crate = sturdy)]
pub enum Error {
    /// Marked.
    #[classify(permanent)]
    Missing,
    /// Judged by what it wraps.
    Rejected(Rejection),
    /// Neither.
    Busy,
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// A generic error.
#[derive(Debug, Classify)]
#[classify(crate = sturdy)]
pub struct Wrapper<E>(pub E);

/// Fails a call's first attempt.
///
/// # Errors
///
/// On that attempt.
pub async fn flaky() -> Result<(), Error> {
    std::future::ready(if sturdy::attempt() == Some(1) { Err(Error::Busy) } else { Ok(()) }).await
}

/// Runs once.
///
/// # Errors
///
/// Always.
#[resilient(crate = sturdy, circuit, timeout = "1s", key = name, cost = 2)]
pub async fn once(name: String, mut items: Vec<u8>, _: u8, _spare: String, total: &mut usize) -> Result<(), Error> {
    items.push(1);
    *total += name.len() + items.len();
    flaky().await
}

/// Is retried.
///
/// # Errors
///
/// If it is refused.
#[resilient(crate = sturdy, retry(max = 100_000, jitter = 0.123_456_789), timeout = "100000s", key = name)]
pub async fn retried(
    name: String,
    mut items: Vec<u8>,
    (id, mut text): (usize, String),
    _: u8,
    _spare: String,
    total: &mut usize,
) -> Result<usize, Error> {
    items.push(1);
    text.push('a');
    *total += 1;
    flaky().await?;
    Ok(name.len() + items.len() + id + text.len())
}

/// Is hedged.
///
/// # Errors
///
/// If it is refused.
#[resilient(crate = sturdy, hedge(after = "1s"), circuit)]
pub async fn hedged(id: usize, mut name: String) -> Result<usize, Error> {
    name.push('a');
    flaky().await?;
    Ok(id + name.len())
}

/// Has every hook.
///
/// # Errors
///
/// Never.
#[resilient(
    crate = sturdy,
    circuit,
    classify = |_| Verdict::fatal(),
    on_reject = io::Error::other,
    fallback = |_| async move { Ok(id) },
)]
pub async fn hooked(id: usize, name: String, _spare: String, total: &mut usize) -> io::Result<usize> {
    *total += id;
    std::future::ready(Err(io::Error::other(name))).await
}

/// Has a body that never ends normally.
///
/// # Errors
///
/// Never.
#[resilient(crate = sturdy, retry)]
pub async fn looping(id: u8) -> Result<u8, Error> {
    loop {
        if flaky().await.is_ok() || id > 0 {
            return Ok(id);
        }
    }
}

/// A receiver.
#[derive(Clone, Debug)]
pub struct Client(pub usize);

impl Client {
    /// Takes `self` in an `Arc`.
    ///
    /// # Errors
    ///
    /// Never.
    #[tracing::instrument(skip_all)]
    #[resilient(crate = sturdy, retry)]
    pub async fn shared(self: Arc<Self>) -> Result<usize, Error> {
        flaky().await.map(|()| self.0)
    }

    /// Takes `&mut self`.
    ///
    /// # Errors
    ///
    /// Never.
    #[resilient(crate = sturdy, retry)]
    pub async fn bump(&mut self) -> Result<(), Error> {
        self.0 += 1;
        flaky().await
    }
}

/// A trait object.
#[async_trait::async_trait]
pub trait Store {
    /// Takes each kind of argument.
    async fn put(&mut self, name: String, suffix: &str) -> Result<String, Error>;
}

#[async_trait::async_trait]
impl Store for Client {
    #[resilient(crate = sturdy, retry)]
    async fn put(&mut self, mut name: String, suffix: &str) -> Result<String, Error> {
        self.0 += 1;
        name.push_str(suffix);
        flaky().await.map(|()| name)
    }
}

/// Has no prelude, and gives its names other meanings.
#[no_implicit_prelude]
pub mod shadowed {
    use ::sturdy::{resilient, Classify};

    macro_rules! shadow {
        ($($name:ident)*) => {$(
            /// Not the prelude's.
            #[derive(::core::fmt::Debug)]
            pub struct $name;
        )*};
    }
    shadow!(Ok Err Some None Option Result Box Clone Future Send Sized Drop From Into Duration Verdict);

    /// Not the crate.
    pub mod core {}
    /// Not the crate.
    pub mod std {}

    /// Derived here.
    #[derive(Classify)]
    #[classify(crate = ::sturdy)]
    pub struct Failure(pub super::Error);

    /// Is retried.
    ///
    /// # Errors
    ///
    /// Never.
    #[resilient(crate = ::sturdy, retry(delay = "1ms"), cost = 1, fallback = |error| ::core::future::ready(::core::result::Result::Err(error)))]
    pub async fn retried(name: ::std::string::String) -> ::core::result::Result<usize, Failure> {
        super::flaky().await.map(|()| name.len()).map_err(Failure)
    }
}

#[cfg(test)]
mod tests {
    use super::{hedged, hooked, looping, once, retried, shadowed, Arc, Client, Error, Store};

    #[tokio::test(start_paused = true)]
    async fn functions_work_on_edition_2021_under_another_crate_name() {
        let (text, mut total) = (|| String::from("a"), 0);
        assert!(matches!(once(text(), vec![], 0, text(), &mut total).await, Err(Error::Busy)));
        assert_eq!(retried(text(), vec![], (1, text()), 0, text(), &mut total).await.ok(), Some(5));
        assert_eq!(hooked(7, text(), text(), &mut total).await.ok(), Some(7));
        assert_eq!(total, 2 + 2 + 7);
        assert_eq!(hedged(1, text()).await.ok(), Some(3));
        assert_eq!(looping(1).await.ok(), Some(1));
        assert_eq!(Arc::new(Client(1)).shared().await.ok(), Some(1));
        assert_eq!(Client(0).put(text(), "b").await.ok().as_deref(), Some("ab"));
    }

    #[tokio::test]
    #[allow(tail_expr_drop_order)]
    async fn temporaries_at_the_end_of_a_body_outlive_its_locals_as_on_edition_2021() {
        struct Noisy<'a>(&'a std::sync::Mutex<String>, char);
        impl Drop for Noisy<'_> {
            fn drop(&mut self) {
                self.0.lock().map(|mut log| log.push(self.1)).ok().unwrap_or_default();
            }
        }
        #[sturdy::resilient(crate = sturdy, circuit)]
        async fn run(log: &std::sync::Mutex<String>) -> Result<char, Error> {
            let _local = Noisy(log, 'l');
            Ok(Noisy(log, 't').1)
        }
        let log = std::sync::Mutex::default();
        assert_eq!(run(&log).await.ok(), Some('t'));
        assert_eq!(log.into_inner().ok().as_deref(), Some("lt"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_module_may_shadow_the_prelude() {
        assert_eq!(shadowed::retried("ab".into()).await.ok(), Some(2));
    }
}
