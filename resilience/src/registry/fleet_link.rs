//! What a fleet's task sees of a registry.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::sharing::{Membership, TaskHealth};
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
        live.fleet = Some(Membership { instances, task: TaskHealth::Running });
        live.shared.iter().for_each(|state| live.match_to_fleet(state));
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

    /// A change for the worse is logged, and `check()` reports it for as long as it lasts.
    pub fn set_health(&self, health: TaskHealth) {
        let Some(registry) = self.0.upgrade().map(Registry) else { return };
        {
            let live = &mut registry.state().live;
            let Some(fleet) = live.fleet.as_mut().filter(|fleet| fleet.task != health) else { return };
            fleet.task = health;
            live.shared.iter().for_each(|state| live.match_to_fleet(state));
        }
        match health.problem() {
            // It is also how every process ends.
            Some(problem) if health == TaskHealth::Stopped => tracing::warn!("{problem}"),
            Some(problem) => tracing::error!("{problem}"),
            None => {}
        }
    }
}

impl Drop for FleetLink {
    fn drop(&mut self) {
        self.set_reachable(false);
        self.set_health(TaskHealth::Stopped);
    }
}
