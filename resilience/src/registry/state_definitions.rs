//! Who uses each state, and the options that policies give it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::layer::StateId;
use super::resolved_policy::ResolvedPolicy;
use crate::options::{Options, Origin};

#[derive(Default)]
pub(super) struct StateDefinitions {
    states: BTreeMap<StateId, Claimed>,
    /// The states that start from each state.
    heirs: BTreeMap<StateId, BTreeSet<StateId>>,
}

#[derive(Default)]
struct Claimed {
    users: usize,
    base: Option<StateId>,
    /// By fingerprint, so that ten thousand policies that say the same cost as little as one; then by place and policy.
    definitions: BTreeMap<String, BTreeMap<Claimant, Options>>,
}

type Claimant = (Option<Origin>, Arc<str>);

impl StateDefinitions {
    pub fn add(&mut self, policy: &Arc<str>, recipe: &ResolvedPolicy) {
        for used in &recipe.uses {
            self.entry(&used.state).users += 1;
        }
        for (state, options) in &recipe.claims {
            let alike = self.entry(state).definitions.entry(options.fingerprint()).or_default();
            alike.insert((options.group(state.kind).cloned(), policy.clone()), options.clone());
        }
        for (base, heir) in &recipe.derived {
            self.entry(heir).base = Some(base.clone());
            self.heirs.entry(base.clone()).or_default().insert(heir.clone());
        }
    }

    pub fn remove(&mut self, policy: &Arc<str>, recipe: &ResolvedPolicy) {
        for used in &recipe.uses {
            self.entry(&used.state).users -= 1;
        }
        for (state, options) in &recipe.claims {
            let (definitions, fingerprint) = (&mut self.entry(state).definitions, options.fingerprint());
            if let Some(alike) = definitions.get_mut(&fingerprint) {
                alike.remove(&(options.group(state.kind).cloned(), policy.clone()));
                if alike.is_empty() {
                    definitions.remove(&fingerprint);
                }
            }
        }
        for (base, heir) in &recipe.derived {
            self.entry(heir).base = None;
            if self.heirs.get_mut(base).is_some_and(|heirs| heirs.remove(heir) && heirs.is_empty()) {
                self.heirs.remove(base);
            }
        }
        for state in states_of(recipe) {
            if self.states.get(state).is_some_and(|claimed| claimed.users == 0 && claimed.definitions.is_empty()) {
                self.states.remove(state);
            }
        }
    }

    fn entry(&mut self, state: &StateId) -> &mut Claimed {
        self.states.entry(state.clone()).or_default()
    }

    pub fn states(&self) -> impl Iterator<Item = &StateId> {
        self.states.keys()
    }

    pub fn is_used(&self, state: &StateId) -> bool {
        self.states.get(state).is_some_and(|claimed| claimed.users > 0)
    }

    /// One of each different definition.
    pub fn definitions(&self, state: &StateId) -> impl Iterator<Item = &Options> + Clone {
        let alike = self.states.get(state).into_iter().flat_map(|claimed| claimed.definitions.values());
        alike.filter_map(|alike| alike.values().next())
    }

    pub fn base(&self, state: &StateId) -> Option<&StateId> {
        self.states.get(state)?.base.as_ref()
    }

    pub fn heirs<'a>(&'a self, state: &StateId) -> impl Iterator<Item = &'a StateId> + use<'a> {
        self.heirs.get(state).into_iter().flatten()
    }
}

/// The states that a recipe has any bearing on.
pub(super) fn states_of(recipe: &ResolvedPolicy) -> impl Iterator<Item = &StateId> {
    recipe.uses.iter().map(|used| &used.state).chain(recipe.claims.iter().map(|(state, _)| state))
}
