//! Where a call keeps its last outcome while its retry is held back, since it ends with that if the retry never goes.
//!
//! What a future keeps across a wait decides whether it is `Send`, so the attribute picks the most that is.

use super::settle::{Classified, Outcome};
use crate::runtime::seldom::Seldom;

/// An outcome that has been recorded.
pub struct Kept<T, E>(pub(super) Outcome<T, E>, pub(super) Classified);

pub trait Keeper<T, E> {
    /// If not, the call ends where it would have been held back.
    fn can_keep(&self, outcome: &Outcome<T, E>) -> bool;

    fn keep(&mut self, kept: Kept<T, E>);

    fn take(&mut self) -> Option<Kept<T, E>>;

    fn clear(&mut self);
}

/// Boxed, so that it adds one word to a future.
pub struct KeepResult<T, E>(Seldom<Box<Kept<T, E>>>);

/// As [`KeepResult`], but only an error.
pub struct KeepError<E>(KeepResult<(), E>);

#[derive(Default)]
pub struct KeepNothing;

impl<T, E> Default for KeepResult<T, E> {
    #[inline]
    fn default() -> Self {
        Self(Seldom::default())
    }
}

impl<E> Default for KeepError<E> {
    #[inline]
    fn default() -> Self {
        Self(KeepResult::default())
    }
}

impl<T, E> KeepResult<T, E> {
    /// Call it before a retry runs: the outcome may hold a connection that the retry needs.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<E> KeepError<E> {
    /// As [`KeepResult::clear`].
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl KeepNothing {
    #[inline]
    pub fn clear(&mut self) {}
}

impl<T, E> Keeper<T, E> for KeepResult<T, E> {
    fn can_keep(&self, _: &Outcome<T, E>) -> bool {
        true
    }

    fn keep(&mut self, kept: Kept<T, E>) {
        *self.0 = Some(Box::new(kept));
    }

    fn take(&mut self) -> Option<Kept<T, E>> {
        self.0.take().map(|kept| *kept)
    }

    #[inline]
    fn clear(&mut self) {
        self.clear();
    }
}

impl<T, E> Keeper<T, E> for KeepError<E> {
    fn can_keep(&self, outcome: &Outcome<T, E>) -> bool {
        !matches!(outcome, Ok(Ok(_)))
    }

    fn keep(&mut self, Kept(outcome, classified): Kept<T, E>) {
        self.0.keep(Kept(outcome.map(|result| result.map(drop)), classified));
    }

    fn take(&mut self) -> Option<Kept<T, E>> {
        let Kept(outcome, classified) = self.0.take()?;
        Some(Kept(outcome.map(Result::err).transpose()?.map(Err), classified))
    }

    #[inline]
    fn clear(&mut self) {
        self.clear();
    }
}

impl<T, E> Keeper<T, E> for KeepNothing {
    fn can_keep(&self, _: &Outcome<T, E>) -> bool {
        false
    }

    fn keep(&mut self, _: Kept<T, E>) {}

    fn take(&mut self) -> Option<Kept<T, E>> {
        None
    }

    fn clear(&mut self) {}
}
