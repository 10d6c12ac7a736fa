//! How a future holds the closures that it is given.
//!
//! When the compiler checks that a task is `Send`, it forgets which lifetimes are the same. It could then not prove that a
//! closure takes the very result that the operation gives, if that has a lifetime, as even a `Box<dyn Error>` does. So a
//! closure is stored with a pointer to the function that calls it, and needs no proof.

use std::marker::PhantomData;

use super::hooks::{ByClassify, ByFrom, Classifier, NoFallback, Rejecter, WithFallback};
use crate::base::classify::Verdict;
use crate::base::rejection::Rejection;
use crate::engine::{NoHook, OnRetry, Retrying};

/// A marker in the type of a call whose result is a `Result<T, E>`.
pub trait Hook {
    type Stored<T, E>;
}

pub struct Closure<G, P> {
    pub(crate) closure: G,
    pub(crate) call: P,
}

macro_rules! absent {
    ($($marker:ty),*) => {$(
        impl Hook for $marker {
            type Stored<T, E> = Self;
        }
    )*};
}

absent!(ByClassify, ByFrom, NoFallback, NoHook);

macro_rules! given {
    ($($marker:ident: |$($argument:ident: $type:ty),*| $(-> $output:ty)?;)*) => {$(
        pub struct $marker<G>(PhantomData<G>);

        impl<G> Hook for $marker<G> {
            type Stored<T, E> = Closure<G, fn(&mut G, $($type),*) $(-> $output)?>;
        }

        impl<G> $marker<G> {
            #[inline]
            #[allow(clippy::extra_unused_type_parameters, reason = "not every hook sees the value")]
            pub(crate) fn store<T, E>(closure: G) -> <Self as Hook>::Stored<T, E>
            where
                G: FnMut($($type),*) $(-> $output)?,
            {
                Closure { closure, call: |closure, $($argument),*| closure($($argument),*) }
            }
        }
    )*};
}

given! {
    WithClassify: |result: &Result<T, E>| -> Verdict;
    WithOnReject: |rejection: Rejection| -> E;
    WithOnRetry: |error: &E, retrying: Retrying|;
    WithWhen: |error: &E| -> bool;
}

pub struct FallingBack<G, Fut>(PhantomData<(G, Fut)>);

impl<G, Fut> Hook for FallingBack<G, Fut> {
    type Stored<T, E> = WithFallback<G, Fut, T, E>;
}

impl<G, T, E> Classifier<T, E> for Closure<G, fn(&mut G, &Result<T, E>) -> Verdict> {
    #[inline]
    fn classify(&mut self, result: &Result<T, E>) -> Verdict {
        (self.call)(&mut self.closure, result)
    }
}

impl<G, E> Rejecter<E> for Closure<G, fn(&mut G, Rejection) -> E> {
    fn reject(&mut self, rejection: Rejection) -> E {
        (self.call)(&mut self.closure, rejection)
    }
}

impl<G, E> OnRetry<E> for Closure<G, fn(&mut G, &E, Retrying)> {
    const IS_SET: bool = true;

    fn call(&mut self, error: &E, retrying: Retrying) {
        (self.call)(&mut self.closure, error, retrying);
    }
}
