//! What an outcome means: whether to retry it, count it against the circuit, or fall back.

pub(crate) mod dispatch;
mod kind;
pub(crate) mod known;
mod mark;
mod verdict;

pub(crate) use kind::FailureKind;
pub use known::Known;
pub use mark::{Mark, Marked};
pub(crate) use verdict::Health;
pub use verdict::Verdict;

/// Says what an error means. Derive it, or write it:
///
/// ```
/// use resilience::{Classify, Verdict};
/// use std::time::Duration;
///
/// enum ApiError {
///     BadRequest,
///     Busy { retry_after: Duration },
/// }
///
/// impl Classify for ApiError {
///     fn classify(&self) -> Verdict {
///         match self {
///             Self::BadRequest => Verdict::permanent(),
///             Self::Busy { retry_after } => Verdict::transient().retry_after(*retry_after).with_kind("Busy"),
///         }
///     }
/// }
/// ```
///
/// Inside `anyhow::Error`, `Box<dyn Error>` or `io::Error`, a hand-written impl is found only if you add
/// [`register_classify!(ApiError);`](crate::register_classify).
///
#[doc = include_str!("../../../docs/classify.md")]
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say which of its errors may be retried",
    label = "this error type needs `resilience::Classify`",
    note = "add `#[derive(resilience::Classify)]` to your own type, or the bound `resilience::Classify` to a generic one",
    note = "or judge the result yourself with the `classify` option; for `anyhow::Error`, turn on the `anyhow` feature"
)]
pub trait Classify {
    /// The verdict on this error.
    fn classify(&self) -> Verdict;

    /// This error's text, for a [`Rejection`](crate::Rejection) that ends the call after it. The derive writes it for a
    /// type that is `Display`, and the attribute does not need it.
    fn describe(&self) -> Option<String> {
        None
    }

    /// `None` where [`classify`](Self::classify) is only a guess, as for a box of an unknown error.
    #[doc(hidden)]
    fn known_verdict(&self) -> Option<Verdict> {
        Some(self.classify())
    }
}

macro_rules! through_pointers {
    ($($pointer:ty),*) => {$(
        impl<E: Classify + ?Sized> Classify for $pointer {
            fn classify(&self) -> Verdict {
                (**self).classify()
            }

            fn known_verdict(&self) -> Option<Verdict> {
                (**self).known_verdict()
            }

            fn describe(&self) -> Option<String> {
                (**self).describe()
            }
        }
    )*};
}

through_pointers!(&E, Box<E>, std::sync::Arc<E>);
