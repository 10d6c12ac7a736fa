//! How generated code picks the best way to judge a type, without specialization.
//!
//! It calls `(&&&&&&&&&Dispatch::of(error)).judge()`. Method lookup strips one `&` at a time and stops at the first trait
//! below whose bounds hold. The judge that it returns then gives the verdict.

use std::error::Error;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;

use super::known::{Known, in_chain, with_sources};
use super::mark::mark_on;
use super::{Classify, Verdict};

/// Stands for the type `E` in a method call.
pub struct Dispatch<E: ?Sized>(pub PhantomData<E>);

impl<E: ?Sized> Dispatch<E> {
    /// The probe for a value's type.
    pub fn of(_: &E) -> Self {
        Self(PhantomData)
    }
}

/// Marks every type with `#[derive(Classify)]`, even where the derived impl's bounds do not hold.
pub trait Derived {}

/// The pointers that pass on their target's `Classify`.
pub trait Pointer: Deref {}

impl<E> Pointer for &E {}
impl<E> Pointer for Box<E> {}
impl<E> Pointer for std::sync::Arc<E> {}

macro_rules! ladder {
    ($($(#[$doc:meta])* $step:ident for $probe:ty where [$($bound:tt)*] => $judge:ident;)*) => {$(
        $(#[$doc])*
        pub trait $step {
            /// The judge for this kind of type.
            fn judge(&self) -> $judge {
                $judge
            }
        }

        impl<E: ?Sized> $step for $probe where $($bound)* {}
    )*};
}

ladder! {
    /// The type says what it means.
    ViaClassify for &&&&&&&&Dispatch<E> where [E: Classify] => Own;
    /// The type was meant to, so the compiler should say why it does not.
    ViaDerive for &&&&&&&Dispatch<E> where [E: Derived] => Own;
    /// A pointer is `Unpin` whatever it points to, so three steps ask of its target what the last ones ask of a type.
    ViaPointerSources for &&&&&&Dispatch<E> where [E: Error + Pointer<Target: Unpin>] => Sources;
    /// A pointer to any other concrete type.
    ViaPointer for &&&&&Dispatch<E> where [E: Pointer<Target: Unpin>] => Unknown;
    /// A pointer to a type parameter.
    ViaPointerBound for &&&&Dispatch<E> where [E: Pointer] => Own;
    /// An error, which may have a known source. Nearly every concrete type is `Unpin`, and no type parameter is.
    ViaSources for &&&Dispatch<E> where [E: Error + Unpin] => Sources;
    /// A report such as anyhow's or eyre's.
    ViaReport for &&Dispatch<E> where [E: Deref<Target = dyn Error + Send + Sync> + Unpin] => Report;
    /// Any other concrete type.
    ViaNothing for &Dispatch<E> where [E: Unpin] => Unknown;
    /// A type parameter. It might be `Classify` without our knowing, so the bound is demanded.
    ViaBound for Dispatch<E> where [] => Own;
}

/// Asks the error.
pub struct Own;

impl Own {
    /// The verdict, if there is one.
    pub fn verdict<E: Classify + ?Sized>(self, error: &E) -> Option<Verdict> {
        error.known_verdict()
    }
}

/// Walks the error's sources.
pub struct Sources;

impl Sources {
    /// The verdict, if there is one.
    pub fn verdict<E: Error + ?Sized>(self, error: &E) -> Option<Verdict> {
        mark_on(error).or_else(|| in_chain(error.source()?))
    }
}

/// Walks the sources of the error in a report.
pub struct Report;

impl Report {
    /// The verdict, if there is one.
    pub fn verdict(self, report: &impl Deref<Target = dyn Error + Send + Sync>) -> Option<Verdict> {
        in_chain(&**report)
    }
}

/// Has no opinion.
pub struct Unknown;

impl Unknown {
    /// Never a verdict.
    pub fn verdict<E: ?Sized>(self, _: &E) -> Option<Verdict> {
        None
    }
}

/// Finds a derived type in a chain, if it is an error: `(&Dispatch::<E>(PhantomData)).find(link)`.
pub trait FindError {
    /// The verdict of `link`, if it is of the probe's type.
    fn find(&self, link: &(dyn Error + 'static)) -> Option<Verdict>;
}

impl<E: Classify + Error + 'static> FindError for Dispatch<E> {
    fn find(&self, link: &(dyn Error + 'static)) -> Option<Verdict> {
        Known::judge::<E>(link)
    }
}

/// A derived type that is no error is never in a chain.
pub trait FindNothing {
    /// Never a verdict.
    fn find(&self, _: &(dyn Error + 'static)) -> Option<Verdict> {
        None
    }
}

impl<E> FindNothing for &Dispatch<E> {}

/// Picks how an error is put into words: `(&&&Dispatch::of(error)).text(error)`.
macro_rules! describers {
    ($($step:ident for $probe:ty where [$($bound:tt)*] => |$error:pat_param| $text:expr;)*) => {$(
        /// One way to put an error into words.
        pub trait $step<E: ?Sized> {
            /// The text, if there is any.
            fn text(&self, error: &E) -> Option<String>;
        }

        impl<E: ?Sized> $step<E> for $probe where $($bound)* {
            fn text(&self, $error: &E) -> Option<String> {
                $text
            }
        }
    )*};
}

describers! {
    AsError for &&Dispatch<E> where [E: Error] => |error| Some(with_sources(error));
    AsDisplay for &Dispatch<E> where [E: Display] => |error| Some(format!("{error:#}"));
    AsNothing for Dispatch<E> where [] => |_| None;
}

/// Picks how to learn the kind of an error that the `classify` option has judged: `(&&&&Dispatch::of(error)).usual(error)`.
macro_rules! usual_verdicts {
    ($($step:ident for $probe:ty where [$($bound:tt)*] => $judge:ident;)*) => {$(
        /// One way to find the verdict that an error would have had.
        pub trait $step<E: ?Sized> {
            /// The verdict, if there is one.
            fn usual(&self, error: &E) -> Option<Verdict>;
        }

        impl<E> $step<E> for $probe where $($bound)* {
            fn usual(&self, error: &E) -> Option<Verdict> {
                $judge.verdict(error)
            }
        }
    )*};
}

usual_verdicts! {
    UsualOwn for &&&Dispatch<E> where [E: Classify] => Own;
    UsualSources for &&Dispatch<E> where [E: Error] => Sources;
    UsualReport for &Dispatch<E> where [E: Deref<Target = dyn Error + Send + Sync>] => Report;
    UsualNothing for Dispatch<E> where [] => Unknown;
}

/// The verdict that the `classify` option has given a result, with the kind that its error has anyway.
#[inline]
pub(crate) fn keep_kind<T, E>(
    verdict: Verdict,
    result: &Result<T, E>,
    usual: impl FnOnce(&E) -> Option<Verdict>,
) -> Verdict {
    verdict.or_kind(|| usual(result.as_ref().err()?)?.failure_kind())
}

/// The verdict on a result, given the verdict on its error.
#[inline]
pub fn judge_result<T, E>(result: &Result<T, E>, judge: impl FnOnce(&E) -> Option<Verdict>) -> Verdict {
    match result {
        Ok(_) => Verdict::success(),
        Err(error) => judge(error).unwrap_or(Verdict::transient()),
    }
}
