//! The errors that we can judge, and how they are found in a source chain.
//!
//! No retryable error that we know is `not_sent`, here or in an adapter. A retry runs the whole body again, and a
//! connection that is refused says nothing of what the body did before it. A permanent error is never retried, so it
//! says `not_sent` where it is certain to have been raised before its request went out.

use std::error::Error;
use std::io;
use std::sync::Arc;

use super::mark::mark_on;
use super::{Classify, FailureKind, Verdict};
use crate::base::rejection::{Details, Rejection, RejectionKind, sources};

/// An error type that keeps its verdict inside a `dyn Error`. The derive and the adapters register theirs.
pub struct Known(pub fn(&(dyn Error + 'static)) -> Option<Verdict>);

inventory::collect!(Known);

impl Known {
    /// The verdict of `link`, if it is an `E`. `Box` and `Arc` hide their contents from the chain, so we look inside.
    pub fn judge<E: Classify + Error + 'static>(link: &(dyn Error + 'static)) -> Option<Verdict> {
        let boxed = || link.downcast_ref::<Box<E>>().map(|error| &**error);
        let shared = || link.downcast_ref::<Arc<E>>().map(|error| &**error);
        link.downcast_ref::<E>().or_else(boxed).or_else(shared)?.known_verdict()
    }
}

/// Lets error types with a hand-written [`Classify`] keep their verdicts inside `anyhow::Error`, `Box<dyn Error>` and
/// `io::Error`, as derived ones do. A generic type is named with its arguments.
///
/// ```
/// use resilience::{Classify, Verdict};
///
/// #[derive(Debug, thiserror::Error)]
/// #[error("status {0}")]
/// struct ApiError(u16);
///
/// impl Classify for ApiError {
///     fn classify(&self) -> Verdict {
///         if self.0 < 500 { Verdict::permanent() } else { Verdict::transient() }
///     }
/// }
/// resilience::register_classify!(ApiError);
///
/// let boxed: Box<dyn std::error::Error> = ApiError(404).into();
/// assert_eq!(boxed.classify(), Verdict::permanent());
/// ```
#[macro_export]
macro_rules! register_classify {
    ($($error:ty),+ $(,)?) => {$(
        $crate::__private::submit!($crate::__private::Known($crate::__private::Known::judge::<$error>));
    )+};
}

/// The verdict of the outermost known error in the chain.
pub(super) fn in_chain(error: &(dyn Error + 'static)) -> Option<Verdict> {
    sources(error).find_map(|link| {
        let ours = link.downcast_ref::<Details>().map(Details::verdict);
        let io = || Known::judge::<io::Error>(link);
        let registered = || inventory::iter::<Known>().find_map(|known| known.0(link));
        ours.or_else(io).or_else(registered).or_else(|| mark_on(link))
    })
}

/// An error's text, and that of each of its sources.
pub(crate) fn with_sources(error: &(impl Error + ?Sized)) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source()).take(64);
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

macro_rules! by_chain {
    ($($(#[$meta:meta])* $type:ty: |$error:ident| $verdict:expr, $text:expr;)*) => {$(
        $(#[$meta])*
        impl Classify for $type {
            fn classify(&self) -> Verdict {
                self.known_verdict().unwrap_or(Verdict::transient())
            }

            fn known_verdict(&self) -> Option<Verdict> {
                let $error = self;
                $verdict
            }

            fn describe(&self) -> Option<String> {
                let $error = self;
                Some($text)
            }
        }
    )*};
}

by_chain! {
    dyn Error: |error| in_chain(error), with_sources(error);
    dyn Error + Send: |error| in_chain(error), with_sources(error);
    dyn Error + Send + Sync: |error| in_chain(error), with_sources(error);
    #[cfg(feature = "anyhow")]
    anyhow::Error: |error| {
        // anyhow's chain skips a box that it was made from.
        let boxed = error.downcast_ref::<Box<dyn Error + Send + Sync>>().and_then(Classify::known_verdict);
        boxed.or_else(|| in_chain(&**error))
    }, format!("{error:#}");
}

impl Classify for io::Error {
    fn describe(&self) -> Option<String> {
        Some(with_sources(self))
    }

    fn classify(&self) -> Verdict {
        use io::ErrorKind::*;
        if let Some(verdict) = self.get_ref().and_then(|payload| in_chain(payload)) {
            return verdict.or_kind(|| io_kind(self));
        }
        let verdict = match self.kind() {
            NotFound | PermissionDenied | AlreadyExists | InvalidInput | InvalidData | Unsupported | NotADirectory
            | IsADirectory | DirectoryNotEmpty | ReadOnlyFilesystem | NotSeekable | FileTooLarge | CrossesDevices
            | TooManyLinks | InvalidFilename | ArgumentListTooLong => Verdict::permanent(),
            _ => Verdict::transient(),
        };
        verdict.of_kind(io_kind(self))
    }
}

pub(crate) fn io_kind(error: &io::Error) -> FailureKind {
    FailureKind::spelt(format_args!("{:?}", error.kind()))
}

impl Details {
    /// The verdict on a rejection that a nested call returned.
    fn verdict(&self) -> Verdict {
        let verdict = match self.kind {
            _ if self.circumstances.is_excused => Verdict::conflict(),
            kind if kind.is_timeout() || kind == RejectionKind::Injected => Verdict::transient(),
            _ => Verdict::refused(),
        };
        verdict.of_kind(FailureKind::of_rejection(self.kind))
    }
}

impl Classify for Rejection {
    fn describe(&self) -> Option<String> {
        Some(with_sources(self))
    }

    fn classify(&self) -> Verdict {
        self.details().verdict()
    }
}

impl Classify for std::convert::Infallible {
    fn classify(&self) -> Verdict {
        match *self {}
    }
}
