//! What the mechanisms share between threads. This crate's unit tests swap in loom's primitives, so that its models
//! run the real code.

mod line;
mod published;
mod queue;
mod queue_lock;
mod rank;
mod read_mostly;
mod striped;

use std::sync::{PoisonError, TryLockError};
use std::task::Waker;

#[cfg(test)]
use loom::sync as primitives;
#[cfg(not(test))]
use std::sync as primitives;

pub(crate) use primitives::MutexGuard;
pub(crate) use primitives::atomic::{AtomicU32, AtomicU64, Ordering};
pub(crate) use published::{Published, publish};
pub(crate) use queue::{Queue, weight};
pub(crate) use queue_lock::{HasQueue, QueueLock};
pub(crate) use rank::{Rank, Standing, WaiterId};
pub(crate) use read_mostly::ReadMostly;
pub(crate) use striped::{MaybeStriped, Stripe, StripeSet, Striped};

/// A mutex under which no user code runs, so that poison means nothing.
#[derive(Default)]
pub(crate) struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// Work that runs user code (listeners, wakers), put off until this is dropped. Declare it before taking a lock.
#[derive(Default)]
pub(crate) struct Deferred(Vec<Box<dyn FnOnce()>>);

impl Deferred {
    pub fn push(&mut self, work: impl FnOnce() + 'static) {
        self.0.push(Box::new(work));
    }

    pub fn wake(&mut self, wakers: Wakers) {
        if wakers.last.is_some() || wakers.discarded.is_some() {
            self.push(move || drop(wakers));
        }
    }
}

impl Drop for Deferred {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(|work| work());
        }
    }
}

/// Tasks to wake when this is dropped. Declare it before taking a lock.
#[derive(Default)]
pub(crate) struct Wakers {
    /// Spares the usual case, a single task, an allocation.
    last: Option<Waker>,
    earlier: Vec<Waker>,
    /// Dropping a waker may run user code too.
    discarded: Option<Waker>,
}

impl Wakers {
    pub fn push(&mut self, waker: Waker) {
        self.earlier.extend(self.last.replace(waker));
    }

    /// Drops a waker without waking it. A step under a lock discards one at most.
    pub fn discard(&mut self, waker: Waker) {
        self.discarded = Some(waker);
    }

    #[inline(never)]
    fn wake(&mut self) {
        if !self.earlier.is_empty() {
            self.earlier.drain(..).for_each(Waker::wake);
        }
        self.last.take().into_iter().for_each(Waker::wake);
    }
}

impl Drop for Wakers {
    #[inline]
    fn drop(&mut self) {
        if self.last.is_some() {
            self.wake();
        }
    }
}
