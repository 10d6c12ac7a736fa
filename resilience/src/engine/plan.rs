//! Everything that a call needs to know, fixed when it begins.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::context::{Frame, StateId};
use super::decide::Repeat;
use crate::base::key::HashedKey;
use crate::base::rejection::RejectionKind;
use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::chaos::Faults;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::counters::{Counter, Counters};
use crate::mechanism::failures::PolicyFailures;
use crate::mechanism::hedge::HedgeTuner;
use crate::mechanism::keyed::{Choice, Keyed, State};
use crate::mechanism::latency::Histogram;
use crate::mechanism::rate_limit::RateLimiter;
use crate::mechanism::retry::{Allowance, AnsweringKeys, Budget, KeyTag, Traffic};
use crate::mechanism::slowest_answer::SlowestAnswer;
use crate::options::{
    ChaosSettings, Group, HedgeSettings, HttpSettings, Options, PolicySettings, RetrySettings, StreamSettings,
};
use crate::runtime::clock::{self, Time};
use crate::runtime::random::Random;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::Stripe;

/// What a policy keeps while its options change.
pub(crate) struct PolicyState {
    pub name: Arc<str>,
    pub counters: Counters,
    pub failures: PolicyFailures,
    /// Set once the registry measures latency.
    pub latency: OnceLock<Box<Histogram>>,
    pub slowest_answer: SlowestAnswer,
    /// Set once it has a hedge with no `after`.
    hedge_tuner: OnceLock<Box<HedgeTuner>>,
    /// The attempts that are stalled now. Relaxed: only telemetry reads it.
    pub stalled: AtomicU64,
    pub budget: Budget,
    pub answering_keys: AnsweringKeys,
    pub answering_budget: Budget,
    pub has_warned_of_unsafe_step: AtomicBool,
    pub patient_waiters: AtomicU64,
    pub context: Arc<RegistryContext>,
}

impl PolicyState {
    pub fn new(name: Arc<str>, context: &Arc<RegistryContext>) -> Self {
        Self {
            name,
            counters: Counters::new(),
            failures: PolicyFailures::default(),
            latency: OnceLock::new(),
            slowest_answer: SlowestAnswer::default(),
            hedge_tuner: OnceLock::new(),
            stalled: AtomicU64::new(0),
            budget: Budget::default(),
            answering_keys: AnsweringKeys::default(),
            answering_budget: Budget::default(),
            has_warned_of_unsafe_step: AtomicBool::new(false),
            patient_waiters: AtomicU64::new(0),
            context: context.clone(),
        }
    }

    /// Each call comes here once. `began` is when it was first polled.
    #[inline(always)]
    pub(super) fn count_end(&self, stripe: Stripe, outcome: Counter, began: Option<Time>) {
        self.counters.add_on(stripe, outcome);
        if let Some(began) = began
            && let Some(histogram) = self.latency.get()
        {
            histogram.add_since(began);
        }
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic { calls: self.counters.calls(), answers: self.counters.answers(), now: clock::now() }
    }
}

/// A state that a policy uses.
pub(crate) struct Binding<S: State> {
    pub keyed: Arc<Keyed<S>>,
    /// Whether the policy gives it a name, which decides whether keys split it.
    pub named: bool,
    /// The state's name, for rejections.
    pub name: Arc<str>,
}

impl<S: State> Binding<S> {
    pub fn new(keyed: Arc<Keyed<S>>, named: bool) -> Self {
        Self { name: keyed.name.clone(), keyed, named }
    }

    /// The state for a call that has made this choice, or has no key.
    #[inline]
    pub(super) fn state<'a>(&'a self, choice: Option<&'a Choice<S>>) -> &'a S {
        choice.map_or(&self.keyed.unkeyed, |choice| self.keyed.state(choice))
    }

    /// The key of a call that has made this choice, if it has a state of its own here.
    pub(super) fn key<'a>(binding: &'a Option<Self>, choice: &'a Choice<S>) -> Option<&'a str> {
        binding.as_ref()?.keyed.key(choice)
    }
}

/// Each clone has a name of its own, so that threads whose calls are refused share no reference count.
impl<S: State> Clone for Binding<S> {
    fn clone(&self) -> Self {
        Self { keyed: self.keyed.clone(), named: self.named, name: Arc::from(&*self.name) }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Bindings {
    pub circuit: Option<Binding<CircuitBreaker>>,
    pub rate_limit: Option<Binding<RateLimiter>>,
    pub bulkhead: Option<Binding<ConcurrencyLimiter>>,
}

/// The states that one call uses.
pub(super) trait States {
    fn circuit(&self) -> Option<&CircuitBreaker>;

    fn rate_limit(&self) -> Option<&RateLimiter>;

    fn bulkhead(&self) -> Option<&ConcurrencyLimiter>;
}

/// Those of a call without a key.
impl States for Bindings {
    #[inline(always)]
    fn circuit(&self) -> Option<&CircuitBreaker> {
        Some(self.circuit.as_ref()?.state(None))
    }

    #[inline(always)]
    fn rate_limit(&self) -> Option<&RateLimiter> {
        Some(self.rate_limit.as_ref()?.state(None))
    }

    #[inline(always)]
    fn bulkhead(&self) -> Option<&ConcurrencyLimiter> {
        Some(self.bulkhead.as_ref()?.state(None))
    }
}

#[cfg(feature = "reqwest")]
impl Bindings {
    pub fn is_empty(&self) -> bool {
        self.circuit.is_none() && self.rate_limit.is_none() && self.bulkhead.is_none()
    }
}

/// The states of one key, where keys split them.
#[derive(Clone)]
pub(super) struct KeyStates {
    pub circuit: Choice<CircuitBreaker>,
    pub rate_limit: Choice<RateLimiter>,
    pub bulkhead: Choice<ConcurrencyLimiter>,
    /// Only if retries have a budget.
    pub tag: Option<KeyTag>,
}

/// What the code has agreed to for a body. No file can add to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Consent {
    None,
    /// It may run twice.
    Repeats,
    /// Even after an unsafe step.
    Vouches,
}

/// Each thread has a copy, so what is large is behind an `Arc`.
#[derive(Clone)]
pub(crate) struct Plan {
    pub policy_state: Arc<PolicyState>,
    pub states: Bindings,
    pub policy: PolicySettings,
    pub retry: Option<Arc<RetrySettings>>,
    pub hedge: Option<Arc<HedgeSettings>>,
    pub allowance: Option<Allowance>,
    pub is_idempotent: bool,
    /// Its code says `idempotent = true`, which a default or a file cannot do for it.
    pub vouches: bool,
    /// The limit for a body. An adapter knows by itself which requests are safe.
    pub body_repeat: Repeat,
    pub stream: StreamSettings,
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the HTTP adapters read it"))]
    pub http: Arc<HttpSettings>,
    pub faults: Option<Arc<Faults>>,
    /// The name that nothing defines, if the policy is or extends one.
    pub undefined: Option<Arc<str>>,
    /// Whether its calls can be [light](super::light).
    pub(super) is_light: bool,
    /// The shorter of the timeout and the deadline.
    pub(super) first_limit: Option<Duration>,
    /// What a light call shows its body, but for its own cutoff and priority.
    pub(super) frame: Frame,
    /// Whether a call has anything to do as it begins, beyond taking its permits. All such things read the clock.
    pub needs_clock: bool,
}

impl Plan {
    /// `options` have their defaults filled in.
    pub fn new(
        policy_state: Arc<PolicyState>,
        options: &Options,
        states: Bindings,
        undefined: Option<&str>,
        consent: Consent,
    ) -> Self {
        let policy = PolicySettings::read(options);
        let retry = options.has(Group::Retry).then(|| Arc::new(RetrySettings::read(options)));
        let hedge = options.has(Group::Hedge).then(|| Arc::new(HedgeSettings::read(options)));
        let allowance = (retry.as_ref().and_then(|retry| Some(Allowance::new(retry.budget?, retry.max))))
            .or(hedge.as_ref().and_then(|hedge| Some(Allowance::new(hedge.budget?, hedge.max))));
        let is_idempotent =
            retry.as_ref().is_none_or(|retry| retry.idempotent) && hedge.as_ref().is_none_or(|hedge| hedge.idempotent);
        let vouches = is_idempotent && consent == Consent::Vouches;
        let faults = options.has(Group::Chaos).then(|| Arc::new(Faults::new(ChaosSettings::read(options))));
        let stream = StreamSettings::read(options);
        let first_limit = policy.timeout.into_iter().chain(policy.deadline).min();
        let measured = policy_state.context.measures_latency.load(Ordering::SeqCst);
        if measured {
            policy_state.latency.get_or_init(|| Box::new(Histogram::new()));
        }
        if hedge.as_ref().is_some_and(|hedge| hedge.after.is_none()) {
            policy_state.hedge_tuner.get_or_init(Box::default);
        }
        let is_odd = hedge.is_some() || faults.is_some() || undefined.is_some();
        let needs_clock = first_limit.or(stream.first_item).is_some() || measured || is_odd;
        Self {
            policy_state,
            frame: Frame {
                attempt: Some(1),
                circuit: states.circuit().map(StateId::of),
                bulkhead: states.bulkhead().map(StateId::of),
                vouches,
                ends_here: true,
                ..Frame::default()
            },
            states,
            allowance,
            is_idempotent,
            vouches,
            body_repeat: if consent == Consent::None { Repeat::IfNotSent } else { Repeat::Always },
            stream,
            http: HttpSettings::shared(options),
            needs_clock,
            is_light: !is_odd && policy.patience.is_none(),
            first_limit,
            undefined: undefined.map(Arc::from),
            policy,
            retry,
            hedge,
            faults,
        }
    }

    #[inline]
    pub(super) fn states_of(&self, key: &str) -> KeyStates {
        #[inline]
        fn choose<S: State>(binding: &Option<Binding<S>>, key: HashedKey<'_>, max_keys: u32) -> Choice<S> {
            binding.as_ref().map_or(Choice::Unkeyed, |binding| binding.keyed.choose(key, binding.named, max_keys))
        }
        let mut buffer = None;
        let key = HashedKey::new(key, &mut buffer);
        KeyStates {
            circuit: choose(&self.states.circuit, key, self.policy.max_keys),
            rate_limit: choose(&self.states.rate_limit, key, self.policy.max_keys),
            bulkhead: choose(&self.states.bulkhead, key, self.policy.max_keys),
            tag: (self.retry.is_some() && self.allowance.is_some()).then(|| KeyTag::of(key.hash)),
        }
    }

    /// The name that a rejection gives: that of the state which refused the call, or else the policy's.
    #[inline]
    pub(super) fn name_behind(&self, rejection: RejectionKind) -> &Arc<str> {
        fn name<S: State>(binding: &Option<Binding<S>>) -> Option<&Arc<str>> {
            binding.as_ref().map(|binding| &binding.name)
        }
        let state = match rejection {
            RejectionKind::CircuitOpen => name(&self.states.circuit),
            RejectionKind::BulkheadFull => name(&self.states.bulkhead),
            RejectionKind::RateLimited => name(&self.states.rate_limit),
            RejectionKind::UnknownPolicy => self.undefined.as_ref().or(name(&self.states.rate_limit)),
            _ => None,
        };
        state.unwrap_or(&self.policy_state.name)
    }

    pub(super) fn random(&self) -> &Random {
        &self.policy_state.context.random
    }

    /// The balance of the budget, if there is one.
    pub fn balance(&self) -> Option<f64> {
        Some(self.policy_state.budget.balance(self.allowance?, self.policy_state.traffic()))
    }

    /// What times its hedges, if no `after` does.
    #[inline]
    pub fn hedge_tuner(&self) -> Option<&HedgeTuner> {
        self.hedge.as_ref().filter(|hedge| hedge.after.is_none())?;
        self.policy_state.hedge_tuner.get().map(|tuner| &**tuner)
    }

    /// The time from one attempt's start to the next's, if it hedges and knows when to.
    #[inline]
    pub fn hedge_after(&self) -> Option<Duration> {
        self.hedge.as_ref()?.after.or_else(|| self.hedge_tuner()?.delay())
    }

    /// Whether a call may have a second attempt, so that an adapter has to keep a copy of its request.
    #[inline]
    pub fn repeats(&self) -> bool {
        self.retry.is_some() || self.hedge.is_some()
    }
}
