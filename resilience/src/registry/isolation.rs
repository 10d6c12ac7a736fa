//! Registries that stand in for the global one on single tokio runtimes.
//!
//! They are found by the runtime's id: a task-local would be lost across `spawn`, and a thread-local across workers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use tokio::runtime::{Handle, Id};

use super::Registry;
use crate::runtime::sync::Deferred;

/// The last entry for a runtime holds, so that isolations can nest.
static ISOLATED: RwLock<Vec<(Id, Registry)>> = RwLock::new(Vec::new());
/// The number of entries, which spares a program that has none the lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn current() -> Option<Registry> {
    if COUNT.load(Ordering::SeqCst) == 0 { None } else { look_up() }
}

#[cold]
fn look_up() -> Option<Registry> {
    let runtime = Handle::try_current().ok()?.id();
    let isolated = ISOLATED.read().unwrap_or_else(PoisonError::into_inner);
    isolated.iter().rfind(|(id, _)| *id == runtime).map(|(_, registry)| registry.clone())
}

pub(crate) fn begin(runtime: Id, seed: u64) -> Registry {
    let registry = Registry::with_functions(Some(seed), &mut Deferred::default());
    edit(|isolated| isolated.push((runtime, registry.clone())));
    registry
}

pub(crate) fn end(registry: &Registry) {
    edit(|isolated| isolated.retain(|(_, other)| !Arc::ptr_eq(&other.0, &registry.0)));
}

fn edit(edit: impl FnOnce(&mut Vec<(Id, Registry)>)) {
    let mut isolated = ISOLATED.write().unwrap_or_else(PoisonError::into_inner);
    edit(&mut isolated);
    COUNT.store(isolated.len(), Ordering::SeqCst);
}
