//! What a fleet's task sees of a registry.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::{Registry, Shared};
use crate::base::error::Error;
use crate::mechanism::circuit::CircuitBreaker;
use crate::mechanism::keyed::Keyed;
use crate::mechanism::rate_limit::RateLimiter;
use crate::options::Group;
use crate::runtime::registry_context::RegistryContext;

/// The hold that a fleet's task has on a registry, which does not keep it alive.
pub(crate) struct FleetLink(Weak<Shared>, Arc<RegistryContext>);

type States<S> = Vec<Arc<Keyed<S>>>;

impl Registry {
    pub(crate) fn link_to_fleet(&self, instances: u32) -> Result<FleetLink, Error> {
        let joined = |_| Error::new("the registry has joined a fleet already");
        self.0.context.fleet.set(AtomicBool::new(false)).map_err(joined)?;
        let live = &mut self.state().live;
        live.instances = Some(instances);
        live.shared.iter().for_each(|state| live.divide_quota(state));
        Ok(FleetLink(Arc::downgrade(&self.0), self.0.context.clone()))
    }
}

impl FleetLink {
    /// `None` once the registry is gone.
    pub fn shared_states(&self) -> Option<(States<CircuitBreaker>, States<RateLimiter>)> {
        let registry = Registry(self.0.upgrade()?);
        let live = &registry.state().live;
        let names = |kind| live.shared.iter().filter(move |state| state.kind == kind).map(|state| &state.name);
        Some((
            names(Group::Circuit).filter_map(|name| live.circuits.get(name).cloned()).collect(),
            names(Group::RateLimit).filter_map(|name| live.rate_limits.get(name).cloned()).collect(),
        ))
    }

    pub fn set_reachable(&self, reachable: bool) {
        self.1.fleet.get().into_iter().for_each(|flag| flag.store(reachable, Ordering::SeqCst));
    }
}

impl Drop for FleetLink {
    fn drop(&mut self) {
        self.set_reachable(false);
    }
}
