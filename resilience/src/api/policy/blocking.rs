//! One call of blocking code.

use std::time::Duration;

use super::hooks::{ByClassify, ByFrom, Classifier, NoFallback, Rejecter};
use crate::base::classify::Verdict;
use crate::base::key::AsKey;
use crate::base::priority::Priority;
use crate::base::rejection::Rejection;
use crate::engine::{KeepResult, LightCall, NoHook, OnRetry, Reporter, Retrying};

/// A call of [`Policy::blocking`](crate::Policy::blocking). Chain its options, which are those of [`Run`](super::Run),
/// and then [`call`](Self::call) it.
#[must_use = "it does nothing until it is called"]
pub struct Blocking<F, C = ByClassify, R = ByFrom, H = NoFallback, N = NoHook> {
    call: LightCall,
    operation: F,
    classify: C,
    reject: R,
    fallback: H,
    on_retry: N,
}

pub trait BlockingFallback<T, E> {
    fn run(self, error: E) -> Result<T, E>;
}

impl<T, E> BlockingFallback<T, E> for NoFallback {
    #[inline]
    fn run(self, error: E) -> Result<T, E> {
        Err(error)
    }
}

impl<T, E, G: FnOnce(E) -> Result<T, E>> BlockingFallback<T, E> for G {
    fn run(self, error: E) -> Result<T, E> {
        self(error)
    }
}

impl<F> Blocking<F> {
    #[inline(always)]
    pub(super) fn new(call: LightCall, operation: F) -> Self {
        Self { call, operation, classify: ByClassify, reject: ByFrom, fallback: NoFallback, on_retry: NoHook }
    }
}

impl<F: FnMut() -> Result<T, E>, T, E, C, R, H, N> Blocking<F, C, R, H, N> {
    /// As [`Run::key`](super::Run::key).
    #[inline]
    pub fn key<Kind>(mut self, key: impl AsKey<Kind>) -> Self {
        key.with_text(|key| self.call.full().set_key(key));
        self
    }

    /// As [`Run::cost`](super::Run::cost).
    #[inline]
    pub fn cost(mut self, cost: u32) -> Self {
        self.call.full().set_cost(cost);
        self
    }

    /// As [`Run::priority`](super::Run::priority).
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.call.set_priority(priority);
        self
    }

    /// As [`Run::deadline`](super::Run::deadline). It bounds the waits, and cannot cut the operation short.
    #[inline]
    pub fn deadline(mut self, left: Duration) -> Self {
        self.call.full().set_deadline(left);
        self
    }

    /// As [`Run::classify`](super::Run::classify).
    #[inline]
    pub fn classify<G: FnMut(&Result<T, E>) -> Verdict>(self, classify: G) -> Blocking<F, G, R, H, N> {
        let Self { call, operation, reject, fallback, on_retry, .. } = self;
        Blocking { call, operation, classify, reject, fallback, on_retry }
    }

    /// As [`Run::on_reject`](super::Run::on_reject).
    #[inline]
    pub fn on_reject<G: FnMut(Rejection) -> E>(self, reject: G) -> Blocking<F, C, G, H, N> {
        let Self { call, operation, classify, fallback, on_retry, .. } = self;
        Blocking { call, operation, classify, reject, fallback, on_retry }
    }

    /// As [`Run::on_retry`](super::Run::on_retry).
    #[inline]
    pub fn on_retry<G: FnMut(&E, Retrying)>(self, on_retry: G) -> Blocking<F, C, R, H, G> {
        let Self { call, operation, classify, reject, fallback, .. } = self;
        Blocking { call, operation, classify, reject, fallback, on_retry }
    }

    /// As [`Run::fallback`](super::Run::fallback), but it returns the result itself.
    #[inline]
    pub fn fallback<G: FnOnce(E) -> Result<T, E>>(self, fallback: G) -> Blocking<F, C, R, G, N> {
        let Self { mut call, operation, classify, reject, on_retry, .. } = self;
        call.set_fallback();
        Blocking { call, operation, classify, reject, fallback, on_retry }
    }

    /// Makes the call, and parks this thread wherever it has to wait.
    ///
    /// # Errors
    ///
    /// With the last attempt's error, or a rejection.
    #[inline(always)]
    pub fn call(mut self) -> Result<T, E>
    where
        C: Classifier<T, E>,
        R: Rejecter<E>,
        H: BlockingFallback<T, E>,
        N: OnRetry<E>,
    {
        let mut kept = KeepResult::default();
        let ended = loop {
            let outcome = self.call.attempt_blocking(|| {
                kept.clear();
                (self.operation)()
            });
            let (classify, reject) = (|result: &_| self.classify.classify(result), |why| self.reject.reject(why));
            let reporter = Reporter { describe: C::describe, on_retry: &mut self.on_retry };
            if let Some(ended) = self.call.settle(outcome, classify, reject, &mut kept, reporter) {
                break ended;
            }
        };
        ended.unless_fallback().unwrap_or_else(|error| self.fallback.run(error))
    }
}
