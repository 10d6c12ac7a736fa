//! Everything that a call needs to know, fixed when it begins.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::chaos::Faults;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::counters::Counters;
use crate::mechanism::keyed::{Keyed, State};
use crate::mechanism::latency::Histogram;
use crate::mechanism::rate_limit::RateLimiter;
use crate::mechanism::retry::{Allowance, Budget};
use crate::options::{
    ChaosSettings, Group, HedgeSettings, HttpSettings, Options, PolicySettings, RetrySettings, StreamSettings,
};
use crate::runtime::clock;
use crate::runtime::registry_context::RegistryContext;

/// What a policy keeps while its options change.
pub(crate) struct PolicyState {
    pub name: Arc<str>,
    pub counters: Counters,
    /// Set once the registry measures latency.
    pub latency: OnceLock<Box<Histogram>>,
    pub budget: Budget,
    pub context: Arc<RegistryContext>,
}

impl PolicyState {
    pub fn new(name: &str, context: &Arc<RegistryContext>) -> Self {
        Self {
            name: name.into(),
            counters: Counters::new(),
            latency: OnceLock::new(),
            budget: Budget::default(),
            context: context.clone(),
        }
    }
}

/// A state that a policy uses.
pub(crate) struct Binding<S: State> {
    pub keyed: Arc<Keyed<S>>,
    /// Whether the policy gives it a name, which decides whether keys split it.
    pub named: bool,
    /// The family's name, for rejections.
    pub name: Arc<str>,
}

impl<S: State> Binding<S> {
    pub fn new(keyed: Arc<Keyed<S>>, named: bool) -> Self {
        Self { name: Arc::from(&*keyed.name), keyed, named }
    }
}

/// Each clone has a name of its own, so that threads whose calls are refused share no reference count.
impl<S: State> Clone for Binding<S> {
    fn clone(&self) -> Self {
        Self::new(self.keyed.clone(), self.named)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Bindings {
    pub circuit: Option<Binding<CircuitBreaker>>,
    pub rate_limit: Option<Binding<RateLimiter>>,
    pub bulkhead: Option<Binding<ConcurrencyLimiter>>,
}

impl Bindings {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.circuit.is_none() && self.rate_limit.is_none() && self.bulkhead.is_none()
    }
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub account: Arc<PolicyState>,
    pub states: Bindings,
    pub policy: PolicySettings,
    pub retry: Option<RetrySettings>,
    pub hedge: Option<HedgeSettings>,
    pub allowance: Option<Allowance>,
    pub stream: StreamSettings,
    #[cfg_attr(not(any(feature = "axum", feature = "reqwest")), expect(dead_code, reason = "only these read it"))]
    pub http: HttpSettings,
    pub faults: Option<Arc<Faults>>,
    /// The name that nothing defines, if the policy is or extends one.
    pub undefined: Option<Arc<str>>,
    /// Whether a call has anything to do as it begins, or an attempt as it starts, beyond taking its permits.
    pub has_extras: bool,
    /// Whether it has neither extras nor states, so that a first attempt just runs.
    pub is_bare: bool,
}

impl Plan {
    /// `options` have their defaults filled in.
    pub fn new(account: Arc<PolicyState>, options: &Options, states: Bindings, undefined: Option<&str>) -> Self {
        let policy = PolicySettings::read(options);
        let retry = options.has(Group::Retry).then(|| RetrySettings::read(options));
        let hedge = options.has(Group::Hedge).then(|| HedgeSettings::read(options));
        let budget = retry.as_ref().map(|retry| (retry.budget, retry.max));
        let budget = budget.or(hedge.as_ref().map(|hedge| (hedge.budget, hedge.max)));
        let faults = options.has(Group::Chaos).then(|| Arc::new(Faults::new(ChaosSettings::read(options))));
        let timed = policy.timeout.or(policy.deadline).is_some();
        let measured = account.context.measures_latency.load(Ordering::SeqCst);
        if measured {
            account.latency.get_or_init(|| Box::new(Histogram::new()));
        }
        let has_extras = timed || measured || hedge.is_some() || faults.is_some() || undefined.is_some();
        Self {
            is_bare: !has_extras && states.is_empty(),
            account,
            states,
            allowance: budget.and_then(|(per_call, max)| Some(Allowance::new(per_call?, max))),
            stream: StreamSettings::read(options),
            http: HttpSettings::read(options),
            has_extras,
            undefined: undefined.map(Arc::from),
            policy,
            retry,
            hedge,
            faults,
        }
    }

    /// The balance of the budget, if there is one.
    pub fn balance(&self) -> Option<f64> {
        Some(self.account.budget.balance(self.allowance?, self.account.counters.calls(), clock::now()))
    }

    /// Whether a call may have a second attempt, so that an adapter has to keep a copy of its request.
    #[cfg(any(feature = "reqwest", feature = "tower"))]
    #[inline]
    pub fn repeats(&self) -> bool {
        self.retry.is_some() || self.hedge.is_some()
    }
}
