//! What everything in one registry shares.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use crate::base::event::Events;
use crate::base::failures::Switches;
use crate::runtime::random::Random;
use crate::runtime::timer::LazyAlarms;

#[derive(Default)]
pub(crate) struct RegistryContext {
    pub events: Events,
    pub switches: Switches,
    pub random: Random,
    /// Those of the attempts that are watched for stalls.
    pub lazy_alarms: LazyAlarms,
    /// The names of the circuits that readiness depends on.
    pub critical: Mutex<BTreeSet<String>>,
    /// Read as each plan is made.
    pub measures_latency: AtomicBool,
    /// Set when the registry joins a fleet: whether the last exchange with Redis succeeded.
    pub fleet: OnceLock<AtomicBool>,
    /// Those that users have made, some of which may be gone.
    pub replica_sets: Mutex<Vec<Weak<dyn Any + Send + Sync>>>,
}

impl RegistryContext {
    pub fn critical(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.critical.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn replica_sets(&self) -> MutexGuard<'_, Vec<Weak<dyn Any + Send + Sync>>> {
        self.replica_sets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn redis_reachable(&self) -> Option<bool> {
        self.fleet.get().map(|reachable| reachable.load(Ordering::SeqCst))
    }
}
