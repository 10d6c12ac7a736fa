//! Who uses each state, and the options that policies give it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use super::layer::StateId;
use super::resolved_policy::ResolvedPolicy;
use crate::options::{Options, Origin};

#[derive(Default)]
pub(super) struct StateDefinitions {
    states: BTreeMap<StateId, StateEntry>,
    /// The states that start from each state.
    heirs: BTreeMap<StateId, BTreeSet<StateId>>,
}

#[derive(Default)]
struct StateEntry {
    users: usize,
    base: Option<StateId>,
    definitions: Definitions,
    /// All of them in one, kept so that each of the state's users does not merge them again.
    merged: OnceLock<Box<Options>>,
}

/// By fingerprint, so that ten thousand policies that say the same cost as little as one; then by place and policy.
type Definitions = BTreeMap<String, BTreeMap<(Option<Origin>, Arc<str>), Options>>;

impl StateDefinitions {
    pub fn add(&mut self, policy: &Arc<str>, resolved: &ResolvedPolicy) {
        for used in &resolved.uses {
            self.entry(&used.state).users += 1;
        }
        for (state, options) in &resolved.definitions {
            let alike = self.definitions_mut(state).entry(options.fingerprint()).or_default();
            alike.insert((options.group(state.kind).cloned(), policy.clone()), options.clone());
        }
        for (base, heir) in &resolved.derived {
            self.entry(heir).base = Some(base.clone());
            self.heirs.entry(base.clone()).or_default().insert(heir.clone());
        }
    }

    pub fn remove(&mut self, policy: &Arc<str>, resolved: &ResolvedPolicy) {
        for used in &resolved.uses {
            self.entry(&used.state).users -= 1;
        }
        for (state, options) in &resolved.definitions {
            let (definitions, fingerprint) = (self.definitions_mut(state), options.fingerprint());
            if let Some(alike) = definitions.get_mut(&fingerprint) {
                alike.remove(&(options.group(state.kind).cloned(), policy.clone()));
                if alike.is_empty() {
                    definitions.remove(&fingerprint);
                }
            }
        }
        for (base, heir) in &resolved.derived {
            self.entry(heir).base = None;
            if self.heirs.get_mut(base).is_some_and(|heirs| heirs.remove(heir) && heirs.is_empty()) {
                self.heirs.remove(base);
            }
        }
        for state in states_of(resolved) {
            if self.states.get(state).is_some_and(|entry| entry.users == 0 && entry.definitions.is_empty()) {
                self.states.remove(state);
            }
        }
    }

    fn entry(&mut self, state: &StateId) -> &mut StateEntry {
        self.states.entry(state.clone()).or_default()
    }

    fn definitions_mut(&mut self, state: &StateId) -> &mut Definitions {
        let entry = self.entry(state);
        entry.merged.take();
        &mut entry.definitions
    }

    pub fn states(&self) -> impl Iterator<Item = &StateId> {
        self.states.keys()
    }

    pub fn is_used(&self, state: &StateId) -> bool {
        self.states.get(state).is_some_and(|entry| entry.users > 0)
    }

    /// One of each different definition.
    pub fn definitions(&self, state: &StateId) -> impl Iterator<Item = &Options> + Clone {
        let alike = self.states.get(state).into_iter().flat_map(|entry| entry.definitions.values());
        alike.filter_map(|alike| alike.values().next())
    }

    /// What [`definitions`](Self::definitions) say, in a few sets however many they are.
    pub fn merged(&self, state: &StateId) -> impl Iterator<Item = &Options> + Clone {
        const FEW: usize = 4;
        let many = self.states.get(state).filter(|entry| entry.definitions.len() > FEW);
        let merged = many.map(|entry| &**entry.merged.get_or_init(|| Options::merge(self.definitions(state)).0.into()));
        merged.into_iter().chain(self.definitions(state).take(if merged.is_some() { 0 } else { FEW }))
    }

    pub fn base(&self, state: &StateId) -> Option<&StateId> {
        self.states.get(state)?.base.as_ref()
    }

    pub fn heirs<'a>(&'a self, state: &StateId) -> impl Iterator<Item = &'a StateId> + use<'a> {
        self.heirs.get(state).into_iter().flatten()
    }
}

/// The states that a policy has any bearing on.
pub(super) fn states_of(resolved: &ResolvedPolicy) -> impl Iterator<Item = &StateId> {
    resolved.uses.iter().map(|used| &used.state).chain(resolved.definitions.iter().map(|(state, _)| state))
}
