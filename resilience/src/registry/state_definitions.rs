//! Who uses each state, and the options that policies give it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use super::layer::StateId;
use super::resolved_policy::ResolvedPolicy;
use crate::options::{Options, Origin};

#[derive(Default)]
pub(super) struct StateDefinitions {
    states: BTreeMap<StateId, StateEntry>,
    definitions: BTreeMap<DefinitionId, Options>,
    /// The states that start from each state.
    heirs: BTreeMap<StateId, BTreeSet<StateId>>,
}

#[derive(Default)]
struct StateEntry {
    users: usize,
    base: Option<StateId>,
    /// All its definitions in one, kept so that each of the state's users does not merge them again.
    merged: OnceLock<Box<Options>>,
}

/// Those that say the same sort side by side, so that ten thousand of them are passed over as quickly as one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DefinitionId {
    state: StateId,
    fingerprint: Box<str>,
    place: Option<Origin>,
    policy: Option<Arc<str>>,
}

impl DefinitionId {
    fn new(policy: &Arc<str>, state: &StateId, options: &Options) -> Self {
        let (place, policy) = (options.group(state.kind).cloned(), Some(policy.clone()));
        Self { state: state.clone(), fingerprint: options.fingerprint().into(), place, policy }
    }
}

impl StateDefinitions {
    pub fn add(&mut self, policy: &Arc<str>, resolved: &ResolvedPolicy) {
        for used in &resolved.uses {
            self.entry(&used.state).users += 1;
        }
        for (state, options) in &resolved.definitions {
            self.entry(state).merged.take();
            self.definitions.insert(DefinitionId::new(policy, state, options), options.clone());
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
            self.entry(state).merged.take();
            self.definitions.remove(&DefinitionId::new(policy, state, options));
        }
        for (base, heir) in &resolved.derived {
            self.entry(heir).base = None;
            if self.heirs.get_mut(base).is_some_and(|heirs| heirs.remove(heir) && heirs.is_empty()) {
                self.heirs.remove(base);
            }
        }
        for state in states_of(resolved) {
            if !self.is_used(state) && self.definitions(state).next().is_none() {
                self.states.remove(state);
            }
        }
    }

    fn entry(&mut self, state: &StateId) -> &mut StateEntry {
        self.states.entry(state.clone()).or_default()
    }

    pub fn states(&self) -> impl Iterator<Item = &StateId> {
        self.states.keys()
    }

    pub fn is_used(&self, state: &StateId) -> bool {
        self.states.get(state).is_some_and(|entry| entry.users > 0)
    }

    /// One of each different definition.
    pub fn definitions(&self, state: &StateId) -> impl Iterator<Item = &Options> + Clone {
        let first_from = move |state: &StateId, fingerprint: String| {
            let from =
                DefinitionId { state: state.clone(), fingerprint: fingerprint.into(), place: None, policy: None };
            self.definitions.range(from..).next().filter(|(id, _)| id.state == *state)
        };
        let next = move |(id, _): &(&DefinitionId, _)| first_from(&id.state, [&*id.fingerprint, "\0"].concat());
        std::iter::successors(first_from(state, String::new()), next).map(|(_, options)| options)
    }

    /// What [`definitions`](Self::definitions) say, in a few sets however many they are.
    pub fn merged(&self, state: &StateId) -> impl Iterator<Item = &Options> + Clone {
        const FEW: usize = 4;
        let many = self.states.get(state).filter(|_| self.definitions(state).nth(FEW).is_some());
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
