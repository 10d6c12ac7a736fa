//! The layer, and what it is told about requests.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use tower_layer::Layer;

use super::fallback::LayerFallback;
use super::service::PolicyService;
use crate::api::policy::{ByClassify, ByFrom, NoFallback, Policy, WithFallback};
use crate::base::classify::Verdict;
use crate::base::priority::Priority;
use crate::base::rejection::Rejection;
use crate::engine::{LightCall, NoHook, Repeat, Retrying};

/// Runs each request of type `Req` under a policy.
///
/// The service must be `Clone`; put `tower::buffer` around one that is not. Its error type needs
/// [`Classify`](crate::Classify) or [`classify`](Self::classify), and `From<Rejection>` or
/// [`on_reject`](Self::on_reject). `tower::BoxError` has both.
///
/// Each attempt waits for the service to be ready once it is admitted. So the timeout covers that wait, and an open
/// circuit refuses at once, from the call's future: an error from `poll_ready` would mark the service dead. An error
/// from the inner `poll_ready` fails the attempt, and that instance is not used again.
pub struct PolicyLayer<Req, C = ByClassify, R = ByFrom, H = NoHook, F = NoFallback> {
    rules: Rules<Req>,
    classify: C,
    reject: R,
    on_retry: H,
    fallback: F,
}

type Question<Req, Answer> = Arc<dyn Fn(&Req) -> Answer + Send + Sync>;
type Key<Req> = Arc<dyn Fn(&Req) -> Cow<'_, str> + Send + Sync>;
type FallbackOf<G, Fut, T, E> = LayerFallback<G, WithFallback<G, Fut, T, E>>;
pub(super) type Copier<Req> = fn(&Req) -> Req;

/// What is needed to begin a call, and not afterwards.
pub(super) struct Rules<Req> {
    pub policy: Policy,
    pub backpressure: bool,
    copy: Option<Copier<Req>>,
    is_safe: Option<Question<Req, bool>>,
    key: Option<Key<Req>>,
    cost: Option<Question<Req, u32>>,
    priority: Option<Question<Req, Priority>>,
}

impl<Req> Rules<Req> {
    /// Sets up the call for this request, and says how to copy the request if it may be sent again.
    #[inline]
    pub fn prepare(&self, call: &mut LightCall, request: &Req) -> Option<Copier<Req>> {
        if let Some(key) = &self.key {
            call.full().set_key(&key(request));
        }
        if let Some(cost) = &self.cost {
            call.full().set_cost(cost(request));
        }
        if let Some(priority) = &self.priority {
            call.set_priority(priority(request));
        }
        let copy = self.copy.filter(|_| self.is_safe.as_ref().is_none_or(|is_safe| is_safe(request)));
        if copy.is_none() {
            call.terms().set_unsafe();
        }
        let copy = copy.filter(|_| call.plan().repeats());
        call.terms().limit_repeats(if copy.is_some() { Repeat::Always } else { Repeat::Never });
        copy
    }
}

impl<Req> PolicyLayer<Req> {
    /// Sends each request once, whatever the policy says of retries and hedges. Once one may have been sent, the calls
    /// around it are not retried or hedged either, unless its verdict is `not_sent` or their code says
    /// `idempotent = true`.
    pub fn new(policy: Policy) -> Self {
        let rules =
            Rules { policy, backpressure: false, copy: None, is_safe: None, key: None, cost: None, priority: None };
        Self { rules, classify: ByClassify, reject: ByFrom, on_retry: NoHook, fallback: NoFallback }
    }

    /// For a service to which every request is safe to send twice: the policy may retry or hedge it.
    pub fn idempotent(policy: Policy) -> Self
    where
        Req: Clone,
    {
        let mut layer = Self::new(policy);
        layer.rules.copy = Some(Req::clone);
        layer
    }

    /// As [`idempotent`](Self::idempotent) for the requests that `is_safe` accepts. The others are as for
    /// [`new`](Self::new).
    pub fn idempotent_if(policy: Policy, is_safe: impl Fn(&Req) -> bool + Send + Sync + 'static) -> Self
    where
        Req: Clone,
    {
        let mut layer = Self::idempotent(policy);
        layer.rules.is_safe = Some(Arc::new(is_safe));
        layer
    }
}

impl<Req, C, R, H, F> PolicyLayer<Req, C, R, H, F> {
    /// Gives each key its own circuit, and its own bulkhead and rate limit where these are unnamed.
    pub fn key(mut self, key: impl Fn(&Req) -> Cow<'_, str> + Send + Sync + 'static) -> Self {
        self.rules.key = Some(Arc::new(key));
        self
    }

    /// Sets the tokens that each attempt of a request takes from the rate limit. Default: 1.
    pub fn cost(mut self, cost: impl Fn(&Req) -> u32 + Send + Sync + 'static) -> Self {
        self.rules.cost = Some(Arc::new(cost));
        self
    }

    /// Sets a request's place in the queues. Default: that of the call around it, or `Normal`.
    pub fn priority(mut self, priority: impl Fn(&Req) -> Priority + Send + Sync + 'static) -> Self {
        self.rules.priority = Some(Arc::new(priority));
        self
    }

    /// Makes `poll_ready` that of the inner service, for a load balancer or a load shedder above this layer. The wait
    /// in `poll_ready` comes before the call, so no timeout covers it.
    pub fn backpressure(mut self) -> Self {
        self.rules.backpressure = true;
        self
    }

    /// Judges each result, `Ok` ones included, in place of the error's [`Classify`](crate::Classify).
    pub fn classify<T, E, G>(self, classify: G) -> PolicyLayer<Req, G, R, H, F>
    where
        G: Fn(&Result<T, E>) -> Verdict + Clone,
    {
        PolicyLayer {
            rules: self.rules,
            classify,
            reject: self.reject,
            on_retry: self.on_retry,
            fallback: self.fallback,
        }
    }

    /// Makes the error of a call that is refused or cut short, in place of `From<Rejection>`.
    pub fn on_reject<E, G: Fn(Rejection) -> E + Clone>(self, reject: G) -> PolicyLayer<Req, C, G, H, F> {
        PolicyLayer {
            rules: self.rules,
            classify: self.classify,
            reject,
            on_retry: self.on_retry,
            fallback: self.fallback,
        }
    }

    /// Is told of each error or timeout that another attempt is to follow. A closure must name the error's type, as in
    /// `|error: &BoxError, retry| ..`, since the layer has yet to meet its service.
    pub fn on_retry<E, G: Fn(&E, Retrying) + Clone>(self, on_retry: G) -> PolicyLayer<Req, C, R, G, F> {
        PolicyLayer {
            rules: self.rules,
            classify: self.classify,
            reject: self.reject,
            on_retry,
            fallback: self.fallback,
        }
    }

    /// Runs once, last, on a rejection or on any error that is not permanent. It may return the error that it is given.
    pub fn fallback<T, E, G, Fut>(self, fallback: G) -> PolicyLayer<Req, C, R, H, FallbackOf<G, Fut, T, E>>
    where
        G: Fn(E) -> Fut + Clone,
        Fut: Future<Output = Result<T, E>>,
    {
        let Self { rules, classify, reject, on_retry, .. } = self;
        PolicyLayer { rules, classify, reject, on_retry, fallback: LayerFallback::new(fallback) }
    }
}

impl<S, Req, C: Clone, R: Clone, H: Clone, F: Clone> Layer<S> for PolicyLayer<Req, C, R, H, F> {
    type Service = PolicyService<S, Req, C, R, H, F>;

    fn layer(&self, inner: S) -> Self::Service {
        let Self { rules, classify, reject, on_retry, fallback } = self.clone();
        PolicyService { inner, rules: Arc::new(rules), classify, reject, on_retry, fallback }
    }
}

impl<Req> Clone for Rules<Req> {
    fn clone(&self) -> Self {
        let Self { policy, is_safe, key, cost, priority, .. } = self;
        Self {
            policy: policy.clone(),
            is_safe: is_safe.clone(),
            key: key.clone(),
            cost: cost.clone(),
            priority: priority.clone(),
            ..*self
        }
    }
}

impl<Req, C: Clone, R: Clone, H: Clone, F: Clone> Clone for PolicyLayer<Req, C, R, H, F> {
    fn clone(&self) -> Self {
        let Self { rules, classify, reject, on_retry, fallback } = self;
        Self {
            rules: rules.clone(),
            classify: classify.clone(),
            reject: reject.clone(),
            on_retry: on_retry.clone(),
            fallback: fallback.clone(),
        }
    }
}

impl<Req, C, R, H, F> fmt::Debug for PolicyLayer<Req, C, R, H, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyLayer").field("policy", &self.rules.policy.name()).finish_non_exhaustive()
    }
}
