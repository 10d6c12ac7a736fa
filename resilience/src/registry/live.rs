//! The objects that calls use, and how they are made to match the model.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::layer::StateId;
use super::model::{Model, Touched};
use super::name_table::NameTable;
use super::orphans::Orphan;
use super::resolved_policy::ResolvedPolicy;
use super::sharing::{Membership, is_shared};
use super::site::FunctionId;
use crate::engine::{Binding, Bindings, Plan, PlanCell, PolicyState};
use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::keyed::{Keyed, State};
use crate::mechanism::rate_limit::RateLimiter;
use crate::options::Group;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::Deferred;

#[derive(Default)]
pub(super) struct Live {
    pub context: Arc<RegistryContext>,
    /// Those that something defines or that a function refers to.
    pub policies: NameTable<PlanCell>,
    pub orphans: BTreeMap<Arc<str>, Orphan>,
    /// Each has plans of its own, since it may be unable to do all that its policy says.
    pub functions: HashMap<FunctionId, Arc<PlanCell>>,
    pub circuits: NameTable<Keyed<CircuitBreaker>>,
    pub bulkheads: NameTable<Keyed<ConcurrencyLimiter>>,
    pub rate_limits: NameTable<Keyed<RateLimiter>>,
    /// The states that say `shared = true`.
    pub shared: BTreeSet<StateId>,
    pub fleet: Option<Membership>,
    /// The warnings that still hold, by policy, so that a reload does not repeat them.
    warned: HashMap<Arc<str>, Vec<String>>,
}

impl Live {
    pub fn new(context: Arc<RegistryContext>) -> Self {
        Self { context, ..Self::default() }
    }

    pub fn commit(&mut self, model: &Model, touched: &Touched, later: &mut Deferred) {
        for state in &touched.states {
            let shared = match state.kind {
                Group::Circuit => commit_state(&mut self.circuits, state, model, &self.context, later),
                Group::Bulkhead => commit_state(&mut self.bulkheads, state, model, &self.context, later),
                _ => commit_state(&mut self.rate_limits, state, model, &self.context, later),
            };
            if shared {
                self.shared.insert(state.clone());
            } else {
                self.shared.remove(state);
            }
            self.match_to_fleet(state);
        }
        for name in &touched.policies {
            self.tie_to_function(name, model, later);
            self.commit_policy(name, model, later);
        }
    }

    /// What is done by hand to a function's circuit holds for those of its `Self` types.
    fn tie_to_function(&self, policy: &str, model: &Model, later: &mut Deferred) {
        let implementor = model.functions(policy).first().and_then(|function| function.implementor.as_ref());
        if let Some(function) = implementor.and_then(|implementor| self.circuits.get(&implementor.parent))
            && let Some(of_type) = self.circuits.get(policy)
        {
            function.add_type(of_type, |circuit| circuit.take_over_force(&function.unkeyed, later));
        }
    }

    fn commit_policy(&mut self, name: &Arc<str>, model: &Model, later: &mut Deferred) {
        let (defined, functions) = (model.policy(name), model.functions(name));
        if defined.is_none() && functions.is_empty() {
            self.warned.remove(name);
            return self.policies.retire(name);
        }
        if defined.is_some() {
            self.orphans.remove(name);
        }
        let unknown = ResolvedPolicy::unknown(name);
        let resolved = defined.unwrap_or(&unknown);
        let existing = self.policies.revive(name);
        let policy_state = existing
            .as_ref()
            .map_or_else(|| Arc::new(PolicyState::new(name.clone(), &self.context)), |plans| plans.policy_state());
        let (options, agreement) = (resolved.filled(model.defaults()), &resolved.agreement);
        self.warn(name, agreement.warnings(&options, functions), later);
        let undefined = resolved.undefined.as_deref();
        let states = Bindings {
            circuit: binding(&self.circuits, resolved, Group::Circuit),
            bulkhead: binding(&self.bulkheads, resolved, Group::Bulkhead),
            rate_limit: binding(&self.rate_limits, resolved, Group::RateLimit),
        };

        for function in functions {
            let (states, undefined) =
                if function.can_reject() { (states.clone(), undefined) } else { Default::default() };
            let consent = agreement.of_function(function);
            let plan = Plan::new(policy_state.clone(), &function.restrict(&options), states, undefined, consent);
            match self.functions.entry(function.id()) {
                Entry::Occupied(plans) => plans.get().replace(plan),
                Entry::Vacant(vacant) => drop(vacant.insert(Arc::new(PlanCell::new(plan)))),
            }
        }
        let plan = Plan::new(policy_state, &options, states, undefined, agreement.of_handles());
        match existing {
            // The handles of a removed policy go on under its last settings.
            Some(_) if defined.is_none() => {}
            Some(plans) => plans.replace(plan),
            None => self.policies.insert(name, Arc::new(PlanCell::new(plan))),
        }
    }

    fn warn(&mut self, name: &Arc<str>, warnings: Vec<String>, later: &mut Deferred) {
        let given = self.warned.remove(name).unwrap_or_default();
        for warning in warnings.iter().filter(|warning| !given.contains(warning)) {
            let text = format!("policy `{name}`: {warning}");
            later.push(move || tracing::warn!("{text}"));
        }
        if !warnings.is_empty() {
            self.warned.insert(name.clone(), warnings);
        }
    }
}

/// Says whether the state is shared.
fn commit_state<S: State>(
    table: &mut NameTable<Keyed<S>>,
    id: &StateId,
    model: &Model,
    context: &Arc<RegistryContext>,
    later: &mut Deferred,
) -> bool {
    if !model.has_state(id) {
        table.retire(&id.name);
        return false;
    }
    let options = model.state(id);
    match table.revive(&id.name) {
        Some(keyed) => keyed.configure(&options, later),
        None => table.insert(&id.name, Arc::new(Keyed::new(id.name.clone(), &options, context))),
    }
    is_shared(id.kind, &options)
}

fn binding<S: State>(table: &NameTable<Keyed<S>>, resolved: &ResolvedPolicy, kind: Group) -> Option<Binding<S>> {
    let used = resolved.used(kind)?;
    Some(Binding::new(table.get(&used.state.name)?.clone(), used.named))
}
