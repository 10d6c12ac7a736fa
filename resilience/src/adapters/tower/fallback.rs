//! A layer's fallback, of which each call gets a copy.

use crate::api::policy::{NoFallback, WithFallback};

/// Marks a layer with a fallback.
pub struct LayerFallback<G, ForCall> {
    fallback: G,
    /// It stands in for trait bounds, as in [`WithFallback`].
    for_call: fn(G) -> ForCall,
}

impl<G: Fn(E) -> Fut, Fut: Future<Output = Result<T, E>>, T, E> LayerFallback<G, WithFallback<G, Fut, T, E>> {
    pub(super) fn new(fallback: G) -> Self {
        Self { fallback, for_call: WithFallback::new }
    }
}

impl<G: Clone, ForCall> Clone for LayerFallback<G, ForCall> {
    fn clone(&self) -> Self {
        Self { fallback: self.fallback.clone(), for_call: self.for_call }
    }
}

pub trait FallbackSource {
    type ForCall;
    const IS_SET: bool;

    fn for_call(&self) -> Self::ForCall;
}

impl FallbackSource for NoFallback {
    type ForCall = Self;
    const IS_SET: bool = false;

    #[inline]
    fn for_call(&self) -> Self {
        Self
    }
}

impl<G: Clone, ForCall> FallbackSource for LayerFallback<G, ForCall> {
    type ForCall = ForCall;
    const IS_SET: bool = true;

    fn for_call(&self) -> ForCall {
        (self.for_call)(self.fallback.clone())
    }
}
