//! Everything that the macros' output names. None of it is public API.

use std::marker::PhantomData;
pub use std::option::Option::{None, Some};
pub use std::result::Result::{Err, Ok};
pub use std::time::Duration;
pub use std::{any::type_name_of_val, pin::pin};

pub use inventory::submit;

pub use crate::classify::probe::{Derived, Probe, judge_result};
pub use crate::classify::{Classify, Known, Verdict};
pub use crate::options::{Entry, Finding, Input, check_attribute, constant};
pub use crate::registry::{Abilities, Site};
use crate::rejection::{FromRejection, Rejection};
pub use crate::to_be_retried_this_argument_must_be_clone_or_only_borrowed;

/// The traits that generated code picks methods from.
pub mod probes {
    pub use super::{ByClone, ByNothing};
    pub use crate::classify::probe::{
        FindError, FindNothing, ViaBound, ViaClassify, ViaDerive, ViaNothing, ViaReport, ViaSources,
    };
}

/// What an annotated function returns.
#[diagnostic::on_unimplemented(
    message = "a `#[resilient]` function must return a `Result`, not `{Self}`",
    label = "not a `Result`",
    note = "its error is how a policy learns that an attempt failed, and how it refuses a call"
)]
pub trait IsResult {}

impl<T, E> IsResult for Result<T, E> {}

/// Fails the build, at the caller's span, if the attribute's mistake is in this entry.
#[track_caller]
pub const fn check_entry(finding: &Finding, entry: usize) {
    if let Some((culprit, message)) = finding
        && *culprit == entry
    {
        panic!("{}", message.as_str());
    }
}

/// The default `on_reject`.
pub fn from_rejection<E: FromRejection>(rejection: Rejection) -> E {
    E::from_rejection(rejection)
}

/// Gives a body its return type, from a branch that is never taken.
pub fn never<T>() -> T {
    unreachable!()
}

/// The `on_reject` of a function that has no option which rejects. The registry gives it none.
pub fn never_rejected<E>(rejection: Rejection) -> E {
    unreachable!("{rejection}, in a function that cannot be rejected")
}

/// The text of a `key`.
#[inline]
pub fn key<K: AsRef<str> + ?Sized>(key: &K) -> &str {
    key.as_ref()
}

/// Calls a fallback, whose types it thereby infers and checks.
#[inline]
pub fn fall_back<T, E, F, Fut>(error: E, fallback: F) -> Fut
where
    F: FnOnce(E) -> Fut,
    Fut: Future<Output = Result<T, E>>,
{
    fallback(error)
}

/// Sets `next` to an argument's spare, or else to the argument itself. If the body has consumed that, the error is the
/// borrow checker's, which we cannot reword; but it names the macro that it arose in.
#[doc(hidden)]
#[macro_export]
macro_rules! to_be_retried_this_argument_must_be_clone_or_only_borrowed {
    ($next:ident, $spare:ident, $argument:ident) => {
        #[allow(unreachable_code, clippy::diverging_sub_expression)]
        match $spare.take() {
            ($crate::__private::Some(spare), _) => $next = spare,
            ($crate::__private::None, none) => {
                none.reuse();
                $next = ($argument,).0;
            }
        }
    };
}

/// An argument's copy for the next attempt.
pub struct Spare<T>(T);

impl<T> Spare<T> {
    /// The copy.
    #[inline]
    pub fn take(self) -> (Option<T>, HadSpare) {
        (Some(self.0), HadSpare)
    }
}

/// Stands where an argument is not `Clone`.
pub struct NoSpare<'a, T>(PhantomData<&'a ()>, PhantomData<fn() -> T>);

impl<T> NoSpare<'_, T> {
    /// No copy.
    #[inline]
    pub fn take(self) -> (Option<T>, HadNone) {
        (None, HadNone)
    }
}

/// Its `reuse` never returns, so the borrow checker lets the body consume the original.
pub struct HadSpare;

impl HadSpare {
    /// Never called.
    pub fn reuse(self) -> ! {
        unreachable!()
    }
}

/// Its `reuse` returns, so the borrow checker demands that the original is still there.
pub struct HadNone;

impl HadNone {
    /// Does nothing.
    #[inline]
    pub fn reuse(self) {}
}

/// `(&Probe::of(&argument)).spare(&argument)` is a [`Spare`] if the argument is `Clone`.
pub trait ByClone<T> {
    /// A copy.
    fn spare(&self, argument: &T) -> Spare<T>;

    /// As `spare`.
    fn spare_or_freeze(&self, argument: &T) -> Spare<T> {
        self.spare(argument)
    }
}

impl<T: Clone> ByClone<T> for Probe<T> {
    #[inline]
    fn spare(&self, argument: &T) -> Spare<T> {
        Spare(argument.clone())
    }
}

/// And a [`NoSpare`] if it is not.
pub trait ByNothing<T> {
    /// No copy.
    fn spare(&self, _: &T) -> NoSpare<'static, T> {
        NoSpare(PhantomData, PhantomData)
    }

    /// No copy, but a borrow that keeps the body from changing the argument. It is for `self`, which cannot be rebound
    /// to take away the `mut` that we need.
    fn spare_or_freeze<'a>(&self, _: &'a T) -> NoSpare<'a, T> {
        NoSpare(PhantomData, PhantomData)
    }
}

impl<T> ByNothing<T> for &Probe<T> {}

/// A `mut` argument, which the body may change.
#[diagnostic::on_unimplemented(
    message = "a `mut` argument must be `Clone` for the function to be retried, and `{Self}` is not",
    label = "a retry would start from whatever the last attempt left of this",
    note = "derive `Clone`; or take it by `&mut`, if a retry should see the changes; or create it inside the function",
    note = "or remove `retry`: a function that runs once can take any argument"
)]
pub trait Restartable: Sized {
    /// A copy.
    fn spare(&self) -> Spare<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Restartable for T {
    #[inline]
    fn spare(&self) -> Spare<T> {
        Spare(self.clone())
    }
}

/// An owned argument of a hedged function.
#[diagnostic::on_unimplemented(
    message = "an owned argument must be `Clone` for the function to be hedged, and `{Self}` is not",
    label = "attempts run side by side, and each needs its own",
    note = "derive `Clone`, or take it by `&`"
)]
pub trait Shareable: Sized {
    /// A copy.
    fn share(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Shareable for T {
    #[inline]
    fn share(&self) -> T {
        self.clone()
    }
}
