//! A verdict that is put on an error where it arises, and travels with it.

use std::cell::Cell;
use std::error::Error;
use std::{fmt, io};

use super::{Classify, FailureKind, Verdict};
use crate::base::rejection::{Rejection, sources};

type Shared = dyn Error + Send + Sync;

/// Gives a result's error a verdict, with no error type of your own.
///
/// ```
/// use resilience::{Mark, resilient};
///
/// #[resilient(circuit, retry)]
/// async fn order(id: &str) -> Result<u64, Box<dyn std::error::Error + Send + Sync>> {
///     let id = id.parse::<u64>().permanent().not_sent()?;
///     Ok(id)
/// }
/// ```
///
/// The error may be a std error, an `anyhow::Error`, a boxed error or a string. Its text and sources stay as they are,
/// and the verdict holds inside `anyhow::Error`, `Box<dyn Error>` and `io::Error`. Of two marks the outer one holds.
/// To get your own error back, use [`Marked::find`] in place of a downcast. In an `anyhow::Error` that was marked, that
/// needs the `anyhow` feature, and the backtrace starts again at the mark.
///
/// A mark covers every error of its result, a nested call's `Rejection` too, so mark the narrowest step.
///
/// `B` is inferred: it is `dyn Error` for a box that is not `Send`.
pub trait Mark<T, B: Classify + ?Sized = Shared>: Sized {
    #[doc(hidden)]
    type Unmarked;

    #[doc(hidden)]
    fn with_boxed_error(self) -> Result<T, Box<B>>;

    /// Gives the error any verdict, such as one with a server's hint.
    fn mark(self, verdict: Verdict) -> Result<T, Marked<B>> {
        self.with_boxed_error().map_err(|error| {
            let kind = || error.classify().failure_kind().unwrap_or_else(FailureKind::of_type::<Self::Unmarked>);
            Marked { verdict: verdict.or_kind(kind), error }
        })
    }

    /// Marks the error [permanent](Verdict::permanent).
    fn permanent(self) -> Result<T, Marked<B>> {
        self.mark(Verdict::permanent())
    }

    /// Marks the error [transient](Verdict::transient).
    fn transient(self) -> Result<T, Marked<B>> {
        self.mark(Verdict::transient())
    }

    /// Marks the error [fatal](Verdict::fatal).
    fn fatal(self) -> Result<T, Marked<B>> {
        self.mark(Verdict::fatal())
    }

    /// Marks the error a [conflict](Verdict::conflict).
    fn conflict(self) -> Result<T, Marked<B>> {
        self.mark(Verdict::conflict())
    }

    /// Adds [`not_sent`](Verdict::not_sent) to the verdict that the error has. It speaks for the whole body so far.
    fn not_sent(self) -> Result<T, Marked<B>> {
        self.with_boxed_error().map_err(|error| Marked { verdict: error.classify().not_sent(), error })
    }
}

impl<T, E: Into<Box<Shared>> + 'static> Mark<T, Shared> for Result<T, E> {
    type Unmarked = E;

    fn with_boxed_error(self) -> Result<T, Box<Shared>> {
        self.map_err(boxed)
    }
}

impl<T> Mark<T, dyn Error> for Result<T, Box<dyn Error>> {
    type Unmarked = Box<dyn Error>;

    fn with_boxed_error(self) -> Self {
        self
    }
}

impl<T> Mark<T, dyn Error> for Result<T, Marked<dyn Error>> {
    type Unmarked = Box<dyn Error>;

    fn with_boxed_error(self) -> Result<T, Box<dyn Error>> {
        self.map_err(Into::into)
    }
}

fn boxed<E: Into<Box<Shared>> + 'static>(error: E) -> Box<Shared> {
    // anyhow's `Into` would hide the type of its outermost error.
    #[cfg(feature = "anyhow")]
    let error = {
        let mut slot = Some(error);
        let report = <dyn std::any::Any>::downcast_mut::<Option<anyhow::Error>>(&mut slot).and_then(Option::take);
        match report {
            Some(report) => return report.reallocate_into_boxed_dyn_error_without_backtrace(),
            None => slot.expect("only a report is taken"),
        }
    };
    error.into()
}

/// An error with the verdict that [`Mark`] gave it. It has that error's text and sources, and takes its place in a chain.
pub struct Marked<B: ?Sized = Shared> {
    error: Box<B>,
    verdict: Verdict,
}

impl Marked {
    /// The outermost `E` in an error's source chain, marked or not.
    ///
    /// ```
    /// use resilience::{Mark, Marked};
    /// use std::num::ParseIntError;
    ///
    /// let error: Box<dyn std::error::Error> = "x".parse::<u64>().permanent().unwrap_err().into();
    /// assert!(Marked::find::<ParseIntError>(&*error).is_some());
    /// ```
    pub fn find<'a, E: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a E> {
        sources(error).find_map(|link| link.downcast_ref())
    }

    /// The error that `link` stands for, if it is a mark.
    pub(crate) fn inside<'a>(link: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
        let local = || Some(&*link.downcast_ref::<Marked<dyn Error>>()?.error);
        link.downcast_ref::<Self>().map(|marked| &*marked.error as _).or_else(local)
    }
}

impl<B: ?Sized> Marked<B> {
    /// The error without its mark, which can be downcast.
    pub fn into_inner(self) -> Box<B> {
        self.error
    }
}

thread_local! {
    /// The verdict of the mark that was last asked for its source.
    static LAST_ASKED: Cell<Option<Verdict>> = const { Cell::new(None) };
}

/// The verdict of `link`, if it is a mark or a transparent wrapper of one.
///
/// A downcast cannot see through `#[error(transparent)]` or a boxed `anyhow::Error`, and a link of its own in the chain
/// would add to the error's text. But every wrapper passes `source` on, so the mark answers there.
pub(super) fn mark_on(link: &(impl Error + ?Sized)) -> Option<Verdict> {
    LAST_ASKED.set(None);
    link.source();
    LAST_ASKED.get()
}

impl<B: Error + ?Sized> Error for Marked<B> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        // In this order, so that the outer of two marks holds.
        let source = self.error.source();
        LAST_ASKED.set(Some(self.verdict));
        source
    }
}

impl<B: fmt::Display + ?Sized> fmt::Display for Marked<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: fmt::Debug + ?Sized> fmt::Debug for Marked<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: Error + ?Sized> Classify for Marked<B> {
    fn classify(&self) -> Verdict {
        self.verdict
    }

    fn describe(&self) -> Option<String> {
        Some(super::known::with_sources(self))
    }
}

/// So that a body may return a marked result as it is.
impl<B: ?Sized> From<Rejection> for Marked<B>
where
    Box<B>: From<Rejection>,
{
    fn from(rejection: Rejection) -> Self {
        Self { verdict: rejection.classify(), error: rejection.into() }
    }
}

/// A marked `io::Error` keeps its kind.
impl From<Marked> for io::Error {
    fn from(marked: Marked) -> Self {
        Self::new(Marked::find(&marked).map_or(io::ErrorKind::Other, Self::kind), marked)
    }
}
