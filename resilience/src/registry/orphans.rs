//! Policies that the file has dropped while the program still has a handle to them. Their calls go on under the last
//! settings, so they and their states stay in sight.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::explain::Explanation;
use super::live::Live;
use super::name_table::NameTable;
#[cfg(feature = "config")]
use super::{Deferred, Layer, Model, Touched};
use crate::engine::{Binding, Bindings, PlanCell};
use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::keyed::{Keyed, State};
use crate::mechanism::rate_limit::RateLimiter;

pub(super) struct Orphan {
    plans: Weak<PlanCell>,
    settings: Explanation,
}

impl Live {
    pub fn orphan_settings(&self, name: &str) -> Option<&Explanation> {
        self.orphans.get(name).filter(|orphan| orphan.plans.strong_count() > 0).map(|orphan| &orphan.settings)
    }

    /// In order of name, each with whether it is an orphan.
    pub fn all_policies(&self) -> Vec<(Arc<PlanCell>, bool)> {
        let current = self.policies.iter().map(|(name, plans)| (name, (plans.clone(), false)));
        let orphans = self.orphans.iter().filter_map(|(name, orphan)| Some((name, (orphan.plans.upgrade()?, true))));
        current.chain(orphans).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The states of one kind, in order of name.
    pub fn all<S: Listed>(&self) -> Vec<Arc<Keyed<S>>> {
        let states = self.of_orphans().chain(S::table(self).iter().map(|(_, state)| state.clone()));
        states.map(|state| (state.name.clone(), state)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn find<S: Listed>(&self, name: &str) -> Option<Arc<Keyed<S>>> {
        S::table(self).get(name).cloned().or_else(|| self.of_orphans().find(|state| *state.name == *name))
    }

    fn of_orphans<S: Listed>(&self) -> impl Iterator<Item = Arc<Keyed<S>>> {
        self.orphans.values().filter_map(|orphan| Some(S::binding(orphan.plans.upgrade()?.plan().states)?.keyed))
    }
}

/// A kind of state that the registry lists.
pub(super) trait Listed: State {
    fn table(live: &Live) -> &NameTable<Keyed<Self>>;

    fn binding(states: Bindings) -> Option<Binding<Self>>;
}

macro_rules! listed {
    ($($state:ty: $table:ident, $binding:ident;)*) => {$(
        impl Listed for $state {
            fn table(live: &Live) -> &NameTable<Keyed<Self>> {
                &live.$table
            }

            fn binding(states: Bindings) -> Option<Binding<Self>> {
                states.$binding
            }
        }
    )*};
}

listed! {
    CircuitBreaker: circuits, circuit;
    ConcurrencyLimiter: bulkheads, bulkhead;
    RateLimiter: rate_limits, rate_limit;
}

#[cfg(feature = "config")]
impl Live {
    /// Keeps track of the policies that `next` drops and that have a handle. Returns a warning for each.
    pub fn note_orphans(&mut self, previous: &Model, next: &Model, later: &mut Deferred) -> Vec<String> {
        self.orphans.retain(|_, orphan| orphan.plans.strong_count() > 0);
        let is_left = |name: &Arc<str>, plans| {
            previous.policy(name).is_some() && next.policy(name).is_none() && Arc::strong_count(plans) > 1
        };
        let left = self.policies.iter().filter(|(name, plans)| is_left(name, plans));
        let left: Vec<_> = left.map(|(name, plans)| (name.clone(), Arc::downgrade(plans))).collect();
        if left.is_empty() {
            return Vec::new();
        }
        // Its settings are about to be fixed, and an override among them could never end.
        let last = previous.with_overrides(Layer::default());
        let policies = left.iter().map(|(name, _)| name.clone()).collect();
        let states = last.everything().states.into_iter().filter(|state| !next.has_state(state)).collect();
        self.commit(&last, &Touched { policies, states }, later);

        let warn = |(name, plans): (Arc<str>, _)| {
            let warning = format!("the file has no policy `{name}`, which is in use and keeps its last settings");
            self.orphans.extend(last.explain(&name).map(|settings| (name, Orphan { plans, settings })));
            warning
        };
        left.into_iter().map(warn).collect()
    }
}
