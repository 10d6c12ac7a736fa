//! Everything that the macros' output names. None of it is public API.

use std::marker::PhantomData;
pub use std::option::Option;
pub use std::option::Option::{None, Some};
use std::pin::Pin;
pub use std::result::Result::{Err, Ok};
pub use std::string::String;
use std::task::{Context, Poll};
pub use std::time::Duration;
pub use std::{any::type_name_of_val, pin::pin};

pub use inventory::submit;
use pin_project_lite::pin_project;

use crate::base::classify::dispatch::keep_kind;
pub use crate::base::classify::dispatch::{Derived, Dispatch, judge_result};
pub use crate::base::classify::{Classify, Known, Verdict};
use crate::base::key::AsKey;
pub use crate::base::priority::Priority;
use crate::base::rejection::{FromRejection, Rejection};
use crate::engine::{Call, KeepNothing, Retrying};
pub use crate::engine::{KeepError, KeepResult, NoHook, Reporter};
pub use crate::options::{Entry, Finding, Input, check_attribute, constant};
pub use crate::registry::{Abilities, Site};
pub use crate::to_be_retried_this_argument_must_be_clone_or_only_borrowed;

/// The traits that generated code picks methods from.
pub mod dispatch {
    pub use super::{ByClone, ByNothing, KeepsError, KeepsNothing, KeepsResult};
    pub use crate::base::classify::dispatch::{
        AsDisplay, AsError, AsNothing, FindError, FindNothing, UsualNothing, UsualOwn, UsualReport, UsualSources,
        ViaBound, ViaClassify, ViaDerive, ViaNothing, ViaPointer, ViaPointerBound, ViaPointerSources, ViaReport,
        ViaSources,
    };
}

/// What an annotated function returns.
#[diagnostic::on_unimplemented(
    message = "a `#[resilient]` function must return a `Result`, not `{Self}`",
    label = "not a `Result`",
    note = "write `Result<{Self}, E>`: the error is how a policy learns of a failure, and how it refuses a call"
)]
pub trait IsResult {
    /// Its [`Returns`].
    type Returns: Default;
}

#[diagnostic::do_not_recommend]
impl<T, E> IsResult for Result<T, E> {
    type Returns = Returns<T, E>;
}

/// The [`Returns`] of a return type. Everything that depends on that type passes through it, so that any other type
/// than a `Result` gives one error, here.
#[inline]
pub fn returns<R: IsResult>() -> R::Returns {
    R::Returns::default()
}

/// Stands for `Result<T, E>`. Its methods hand back what they are given, having inferred and checked its type.
pub struct Returns<T, E>(PhantomData<fn() -> (T, E)>);

impl<T, E> Default for Returns<T, E> {
    #[inline]
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T, E> Returns<T, E> {
    /// What an attempt came to.
    #[inline]
    pub fn outcome<R>(&self, outcome: Result<Result<T, E>, R>) -> Result<Result<T, E>, R> {
        outcome
    }

    /// What starts a hedged attempt.
    #[inline]
    pub fn attempts<F: FnMut() -> Fut, Fut: Future<Output = Result<T, E>>>(&self, attempts: F) -> F {
        attempts
    }

    /// Calls the `classify` option. `usual` gives the verdict that an error would have had, whose kind is kept.
    #[inline]
    pub fn classify(
        &self,
        result: &Result<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        usual: impl FnOnce(&E) -> Option<Verdict>,
    ) -> Verdict {
        keep_kind(classify(result), result, usual)
    }

    /// The same, for attempts that share one closure.
    #[inline]
    pub fn classify_hedged<F: FnMut(&Result<T, E>) -> Verdict, U: Fn(&E) -> Option<Verdict>>(
        &self,
        mut classify: F,
        usual: U,
    ) -> impl FnMut(&Result<T, E>) -> Verdict + use<T, E, F, U> {
        move |result| keep_kind(classify(result), result, &usual)
    }

    /// The `on_retry` option.
    #[inline]
    pub fn on_retry<F: FnMut(&E, Retrying)>(&self, hook: F) -> F {
        hook
    }

    /// What gives an error's text.
    #[inline]
    pub fn describe(&self, describe: fn(&E) -> Option<String>) -> fn(&E) -> Option<String> {
        describe
    }

    /// Calls the `fallback` option.
    #[inline]
    pub fn fallback<F, Fut>(&self, error: E, fallback: F) -> Fallback<Fut, T, E>
    where
        F: FnOnce(E) -> Fut,
        Fut: IsFallback<T, E>,
    {
        Fallback { future: fallback(error), poll: Fut::poll }
    }

    /// The same, for a plain function.
    #[inline]
    pub fn blocking_fallback(&self, error: E, fallback: impl FnOnce(E) -> Result<T, E>) -> Result<T, E> {
        fallback(error)
    }

    /// What the caller gets.
    #[inline]
    pub fn result(&self, result: Result<T, E>) -> Result<T, E> {
        result
    }
}

/// Picks where a call keeps its outcome while a retry is held back: the most that leaves its future `Send`.
pub trait KeepsResult<T, E> {
    /// Empty.
    #[inline]
    fn keeper(&self) -> KeepResult<T, E> {
        KeepResult::default()
    }
}

impl<T: Send, E: Send> KeepsResult<T, E> for &&Returns<T, E> {}

/// As [`KeepsResult`].
pub trait KeepsError<E> {
    /// Empty.
    #[inline]
    fn keeper(&self) -> KeepError<E> {
        KeepError::default()
    }
}

impl<T, E: Send> KeepsError<E> for &Returns<T, E> {}

/// As [`KeepsResult`].
pub trait KeepsNothing {
    /// Empty.
    #[inline]
    fn keeper(&self) -> KeepNothing {
        KeepNothing
    }
}

impl<T, E> KeepsNothing for Returns<T, E> {}

/// What a fallback returns. It exists for its message.
#[diagnostic::on_unimplemented(
    message = "a `fallback` must return a future of the function's own `Result<{T}, {E}>`",
    label = "this returns `{Self}`",
    note = "write `fallback = |error| async {{ Ok(..) }}`, or name an `async fn` that takes the error"
)]
pub trait IsFallback<T, E> {
    /// Polls it.
    fn poll(future: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>>;
}

#[diagnostic::do_not_recommend]
impl<T, E, Fut: Future<Output = Result<T, E>>> IsFallback<T, E> for Fut {
    #[inline]
    fn poll(future: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        future.poll(cx)
    }
}

pin_project! {
    /// A fallback's future. It asks nothing more of `Fut`, so that awaiting a wrong one gives no second error.
    pub struct Fallback<Fut, T, E> {
        #[pin]
        future: Fut,
        poll: fn(Pin<&mut Fut>, &mut Context<'_>) -> Poll<Result<T, E>>,
    }
}

impl<Fut, T, E> Future for Fallback<Fut, T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        let this = self.project();
        (this.poll)(this.future, cx)
    }
}

/// Gives `input` to a constant that no option takes, which has drawn its error already.
pub trait NoInput: Sized {
    /// Never called.
    fn input(self) -> Input<'static> {
        Input::Other
    }
}

impl<T> NoInput for T {}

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

/// Gives the call its `key`.
#[inline]
pub fn set_key<K: AsKey<Kind> + ?Sized, Kind>(key: &K, call: &mut Call) {
    key.with_text(|key| call.set_key(key));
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
pub struct ArgumentCopy<T>(T);

impl<T> ArgumentCopy<T> {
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

/// `(&Dispatch::of(&argument)).spare(&argument)` is a [`ArgumentCopy`] if the argument is `Clone`.
pub trait ByClone<T> {
    /// A copy.
    fn spare(&self, argument: &T) -> ArgumentCopy<T>;

    /// As `spare`.
    fn spare_or_freeze(&self, argument: &T) -> ArgumentCopy<T> {
        self.spare(argument)
    }
}

impl<T: Clone> ByClone<T> for Dispatch<T> {
    #[inline]
    fn spare(&self, argument: &T) -> ArgumentCopy<T> {
        ArgumentCopy(argument.clone())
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

impl<T> ByNothing<T> for &Dispatch<T> {}

/// A `mut` argument, which the body may change.
#[diagnostic::on_unimplemented(
    message = "a `mut` argument must be `Clone` for the function to be retried, and `{Self}` is not",
    label = "a retry would start from whatever the last attempt left of this",
    note = "derive `Clone`; or take it by `&mut`, if a retry should see the changes; or create it inside the function",
    note = "or remove `retry`: a function that runs once can take any argument"
)]
pub trait Restartable: Sized {
    /// A copy.
    fn spare(&self) -> ArgumentCopy<Self>;
}

impl<T: Clone> Restartable for T {
    #[inline]
    fn spare(&self) -> ArgumentCopy<T> {
        ArgumentCopy(self.clone())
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

impl<T: Clone> Shareable for T {
    #[inline]
    fn share(&self) -> T {
        self.clone()
    }
}
