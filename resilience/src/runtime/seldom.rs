//! An optional value that most calls lack.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// An `Option` that takes one test to drop while it is empty. The compiler would call a function for that, which is a
/// tenth of a successful call for each field.
#[derive(Clone)]
pub(crate) struct Seldom<T>(ManuallyDrop<Option<T>>);

impl<T> Default for Seldom<T> {
    #[inline(always)]
    fn default() -> Self {
        Self(ManuallyDrop::new(None))
    }
}

impl<T> Deref for Seldom<T> {
    type Target = Option<T>;

    #[inline(always)]
    fn deref(&self) -> &Option<T> {
        &self.0
    }
}

impl<T> DerefMut for Seldom<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Option<T> {
        &mut self.0
    }
}

impl<T> Seldom<T> {
    #[inline(always)]
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(Some(value)))
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        #[cold]
        #[inline(never)]
        fn clear<T>(value: &mut Option<T>) {
            *value = None;
        }
        if self.is_some() {
            clear(&mut self.0);
        }
    }
}

impl<T> Drop for Seldom<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.clear();
    }
}
