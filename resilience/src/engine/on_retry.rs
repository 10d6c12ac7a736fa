//! What becomes of an error that the caller will not get, because another attempt follows it.

use std::time::Duration;

use super::call::Call;
use super::context;
use super::settle::Outcome;
use crate::base::rejection::{LastError, Rejection};

/// What `on_retry` is told beside the error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retrying {
    /// The number of the attempt that failed, from 1.
    pub attempt: u32,
    /// The backoff before the next. A retry that the budget or the circuit holds back waits longer, and may never go.
    pub wait: Duration,
}

/// A closure, or the marker for its absence.
pub trait OnRetry<E> {
    const IS_SET: bool;

    fn call(&mut self, error: &E, retrying: Retrying);
}

/// Marks a call without `on_retry`.
#[derive(Clone, Copy, Debug)]
pub struct NoHook;

impl<E> OnRetry<E> for NoHook {
    const IS_SET: bool = false;

    #[inline]
    fn call(&mut self, _: &E, _: Retrying) {}
}

impl<E, F: FnMut(&E, Retrying)> OnRetry<E> for F {
    const IS_SET: bool = true;

    fn call(&mut self, error: &E, retrying: Retrying) {
        self(error, retrying);
    }
}

/// Who hears of such errors.
pub struct Reporter<'a, E, H> {
    /// Gives the text that a later rejection carries.
    pub describe: fn(&E) -> Option<String>,
    /// The hook, or [`NoHook`].
    pub on_retry: &'a mut H,
}

impl Call {
    /// The outcome is not the call's last.
    pub(super) fn report_retry<T, E, H: OnRetry<E>>(
        &mut self,
        outcome: &Outcome<T, E>,
        rejection: Option<Rejection>,
        retrying: Retrying,
        reject: impl FnOnce(Rejection) -> E,
        reporter: &mut Reporter<'_, E, H>,
    ) {
        let mut hook = |error: &E| context::with_attempt(retrying.attempt, || reporter.on_retry.call(error, retrying));
        if let Ok(Err(error)) = outcome {
            *self.history.last_error = (reporter.describe)(error).map(LastError::new);
            hook(error);
        } else if let Some(rejection) = rejection {
            // A timeout says less than whatever came before it.
            self.history.last_error.get_or_insert_with(|| LastError::new(rejection.to_string()));
            if H::IS_SET {
                hook(&reject(rejection));
            }
        }
    }
}
