//! Where names meet: every policy and every state, found by name.
//!
//! The `Model` works out, from all that is written in code and files, what each name should be. Only when that has no
//! new problem is it committed to the `Live` objects, which calls use. So a change is all or nothing, and since calls
//! hold their objects themselves, they never take the registry's lock.

mod address_map;
mod agreement;
mod explain;
#[cfg(feature = "redis")]
mod fleet_link;
mod handles;
#[cfg(feature = "testing")]
pub(crate) mod isolation;
mod layer;
mod live;
mod model;
mod name_table;
mod orphans;
#[cfg(feature = "admin")]
mod overrides;
mod problem;
#[cfg(feature = "config")]
mod reload;
mod replicas;
mod resolved_policy;
mod self_type;
mod sharing;
mod site;
mod snapshot;
mod state_definitions;
mod switches;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;

pub use explain::{Explained, Explanation};
#[cfg(feature = "redis")]
pub(crate) use fleet_link::FleetLink;
pub use handles::{CircuitHandle, RateLimitHandle};
#[cfg(feature = "config")]
pub(crate) use layer::{Layer, Loaded, StateId, fold, key_path, section};
use live::Live;
use model::{Model, Touched};
#[cfg(feature = "admin")]
pub(crate) use overrides::{Ended, Ending, MAX_OVERRIDES, Override, Refusal};
#[cfg(feature = "config")]
pub(crate) use reload::Watch;
pub use replicas::{ReplicaSetSnapshot, ReplicaSnapshot};
#[cfg(feature = "redis")]
pub(crate) use sharing::TaskHealth;
pub use site::{Abilities, Site};
pub use snapshot::{
    BulkheadSnapshot, CircuitSnapshot, PolicySnapshot, PrioritySnapshot, RateLimitSnapshot, ReloadSnapshot, SharedKeys,
    Snapshot,
};

use crate::base::error::Error;
use crate::base::event::{Event, ListenerId};
use crate::base::failures::Detail;
use crate::engine::PlanCell;
use crate::options::Options;
use crate::runtime::random::Random;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::Deferred;

/// The global registry, which knows every annotated function before its first call.
///
/// ```standalone_crate
/// resilience::registry().check()?; // At start-up: conflicts and undefined names, all at once.
/// # Ok::<(), resilience::Error>(())
/// ```
pub fn registry() -> Registry {
    #[cfg(feature = "testing")]
    if let Some(isolated) = isolation::current() {
        return isolated;
    }
    global().clone()
}

fn global() -> &'static Registry {
    static GLOBAL: OnceCell<Registry> = OnceCell::new();
    let mut later = Deferred::default();
    GLOBAL.get_or_init(|| {
        let registry = Registry::with_functions(None, &mut later);
        inventory::iter::<&Site>().for_each(|site| site.bind(&registry));
        registry
    })
}

/// A set of policies and of the circuits, bulkheads and rate limits that they share by name. Clones are handles to the
/// same registry.
#[derive(Clone)]
pub struct Registry(Arc<Shared>);

struct Shared {
    context: Arc<RegistryContext>,
    state: Mutex<RegistryState>,
}

#[derive(Default)]
struct RegistryState {
    model: Model,
    live: Live,
    reloads: ReloadSnapshot,
    switches_in_code: [bool; Detail::ALL.len()],
    #[cfg(feature = "config")]
    watch: Watch,
    #[cfg(feature = "admin")]
    overrides: overrides::Overrides,
}

impl Registry {
    /// A private registry. It holds no annotated functions.
    pub fn new() -> Self {
        Self::create(None)
    }

    /// A private registry whose jitter is the same on every run.
    #[cfg(feature = "testing")]
    pub fn seeded(seed: u64) -> Self {
        Self::create(Some(seed))
    }

    fn create(seed: Option<u64>) -> Self {
        let context = Arc::new(RegistryContext { random: Random::new(seed), ..RegistryContext::default() });
        let state = RegistryState { live: Live::new(context.clone()), ..RegistryState::default() };
        Self(Arc::new(Shared { context, state: Mutex::new(state) }))
    }

    fn with_functions(seed: Option<u64>, later: &mut Deferred) -> Self {
        let registry = Self::create(seed);
        registry.state().add_functions(inventory::iter::<&Site>().copied().collect(), later);
        registry
    }

    pub(crate) fn context(&self) -> &Arc<RegistryContext> {
        &self.0.context
    }

    fn state(&self) -> MutexGuard<'_, RegistryState> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports every conflict between definitions, every name that nothing defines, and every entry of the file that
    /// nothing uses. Call it once all policies are built.
    ///
    /// # Errors
    ///
    /// If there is any such problem.
    pub fn check(&self) -> Result<(), Error> {
        let RegistryState { model, live, .. } = &*self.state();
        let problems = model.problems(&model.everything()).into_iter().map(|problem| problem.text);
        Error::listing_all(problems.chain(model.unused_entries()).chain(live.sharing_problems()).collect())
    }

    /// The names of all policies, in order.
    pub fn policy_names(&self) -> Vec<String> {
        self.state().model.defined().map(str::to_owned).collect()
    }

    /// Removes what the builder defined under `name`, and says whether there was anything.
    ///
    /// Calls in flight finish, and handles go on under the last settings. Functions and policies that refer to the name
    /// get [`UnknownPolicy`](crate::RejectionKind::UnknownPolicy), unless something else defines it too.
    pub fn remove(&self, name: &str) -> bool {
        let mut later = Deferred::default();
        let RegistryState { model, live, .. } = &mut *self.state();
        let (previous, touched) = model.set_built(name, None);
        live.commit(model, &touched, &mut later);
        previous.is_some()
    }

    /// Calls `listener` with every [`Event`], on the thread where it happens and under no lock of ours. It may use the
    /// registry, and a panic in it harms nothing. Keep it quick: the call that caused the event waits for it.
    ///
    /// ```
    /// use resilience::Event;
    ///
    /// resilience::registry().on_event(|event| {
    ///     if let Event::StateChanged { circuit, to, .. } = event {
    ///         println!("{circuit} is now {to:?}");
    ///     }
    /// });
    /// ```
    pub fn on_event(&self, listener: impl Fn(&Event) + Send + Sync + 'static) -> ListenerId {
        self.0.context.events.listen(listener)
    }

    /// Stops calling a listener.
    pub fn remove_listener(&self, listener: ListenerId) {
        self.0.context.events.forget(listener);
    }

    pub(crate) fn plans(&self, name: &str) -> Option<Arc<PlanCell>> {
        let RegistryState { model, live, .. } = &mut *self.state();
        model.mark_used(name).then(|| live.policies.get(name).cloned())?
    }

    /// Sets what the builder defines under `name`.
    pub(crate) fn define(&self, name: &str, options: Options) -> Result<Arc<PlanCell>, Error> {
        let mut later = Deferred::default();
        let RegistryState { model, live, .. } = &mut *self.state();
        let (previous, touched) = model.set_built(name, Some(Arc::new(options)));
        let blocking = model.problems(&touched).into_iter().filter(|problem| problem.blocks);
        if let Err(error) = Error::unless_empty(blocking.map(|problem| problem.text)) {
            model.set_built(name, previous);
            return Err(error);
        }
        live.commit(model, &touched, &mut later);
        live.policies.get(name).cloned().ok_or_else(|| Error::new(format!("nothing defines `{name}`")))
    }
}

impl RegistryState {
    fn add_functions(&mut self, sites: Vec<&'static Site>, later: &mut Deferred) {
        let touched = self.model.add_functions(sites);
        self.commit_code(&touched, later);
    }

    /// Problems cannot be returned from here, so they are logged.
    fn commit_code(&mut self, touched: &Touched, later: &mut Deferred) {
        self.live.commit(&self.model, touched, later);
        for problem in self.model.problems(touched).into_iter().filter(|problem| problem.blocks) {
            later.push(move || tracing::error!("{}", problem.text));
        }
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
