//! The objects that calls use, and how they are made to match the model.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::layer::StateId;
use super::model::{Model, Touched};
use super::recipe::Recipe;
use super::sharing::is_shared;
use super::shelf::Shelf;
use crate::bulkhead::Slots;
use crate::circuit::Breaker;
use crate::engine::{Account, Binding, Bindings, Lanes, Plan};
use crate::family::{Family, State};
use crate::hub::Hub;
use crate::options::Group;
use crate::rate_limit::Limiter;
use crate::sync::Deferred;

#[derive(Default)]
pub(super) struct Live {
    hub: Arc<Hub>,
    /// Those that something defines or that a function refers to.
    pub policies: Shelf<Lanes>,
    /// By site. Each has plans of its own, since it may be unable to do all that its policy says.
    pub functions: HashMap<usize, Arc<Lanes>>,
    pub circuits: Shelf<Family<Breaker>>,
    pub bulkheads: Shelf<Family<Slots>>,
    pub rate_limits: Shelf<Family<Limiter>>,
    /// The states that say `shared = true`.
    pub shared: BTreeSet<StateId>,
    /// The expected size of the fleet, once the registry has joined one.
    pub instances: Option<u32>,
}

impl Live {
    pub fn new(hub: Arc<Hub>) -> Self {
        Self { hub, ..Self::default() }
    }

    pub fn commit(&mut self, model: &Model, touched: &Touched, later: &mut Deferred) {
        for state in &touched.states {
            let shared = match state.kind {
                Group::Circuit => commit_state(&mut self.circuits, state, model, &self.hub, later),
                Group::Bulkhead => commit_state(&mut self.bulkheads, state, model, &self.hub, later),
                _ => commit_state(&mut self.rate_limits, state, model, &self.hub, later),
            };
            if shared {
                self.shared.insert(state.clone());
                self.divide_quota(state);
            } else {
                self.shared.remove(state);
            }
        }
        for name in &touched.policies {
            self.commit_policy(name, model);
        }
    }

    /// In a fleet, a shared rate limit starts with one instance's part of its quota.
    pub fn divide_quota(&self, state: &StateId) {
        let limit = self.rate_limits.get(&state.name).filter(|_| state.kind == Group::RateLimit);
        if let (Some(limit), Some(instances)) = (limit, self.instances) {
            limit.whole.share_among(instances);
        }
    }

    fn commit_policy(&mut self, name: &Arc<str>, model: &Model) {
        let (defined, functions) = (model.recipe(name), model.functions(name));
        if defined.is_none() && functions.is_empty() {
            return self.policies.retire(name);
        }
        let unknown = Recipe::unknown(name);
        let recipe = defined.unwrap_or(&unknown);
        let existing = self.policies.revive(name);
        let account =
            existing.as_ref().map_or_else(|| Arc::new(Account::new(name, &self.hub)), |lanes| lanes.account());
        let (options, undefined) = (recipe.filled(model.defaults()), recipe.undefined.as_deref());
        let states = Bindings {
            circuit: binding(&self.circuits, recipe, Group::Circuit),
            bulkhead: binding(&self.bulkheads, recipe, Group::Bulkhead),
            rate_limit: binding(&self.rate_limits, recipe, Group::RateLimit),
        };

        for function in functions {
            let (states, undefined) =
                if function.can_reject() { (states.clone(), undefined) } else { Default::default() };
            let plan = Plan::new(account.clone(), &function.restrict(&options), states, undefined);
            match self.functions.entry(function.site.id()) {
                Entry::Occupied(lanes) => lanes.get().replace(plan),
                Entry::Vacant(vacant) => drop(vacant.insert(Arc::new(Lanes::new(plan)))),
            }
        }
        let plan = Plan::new(account, &options, states, undefined);
        match existing {
            // The handles of a removed policy go on under its last settings.
            Some(_) if defined.is_none() => {}
            Some(lanes) => lanes.replace(plan),
            None => self.policies.insert(name, Arc::new(Lanes::new(plan))),
        }
    }
}

/// Says whether the state is shared.
fn commit_state<S: State>(
    shelf: &mut Shelf<Family<S>>,
    id: &StateId,
    model: &Model,
    hub: &Arc<Hub>,
    later: &mut Deferred,
) -> bool {
    if !model.has_state(id) {
        shelf.retire(&id.name);
        return false;
    }
    let (options, _) = model.state(id);
    match shelf.revive(&id.name) {
        Some(family) => family.configure(&options, later),
        None => shelf.insert(&id.name, Arc::new(Family::new(&id.name, &options, hub))),
    }
    is_shared(id.kind, &options)
}

fn binding<S: State>(shelf: &Shelf<Family<S>>, recipe: &Recipe, kind: Group) -> Option<Binding<S>> {
    let used = recipe.used(kind)?;
    Some(Binding::new(shelf.get(&used.state.name)?.clone(), used.named))
}
