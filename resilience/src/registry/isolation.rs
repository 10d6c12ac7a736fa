//! Registries that stand in for the global one on single tokio runtimes, or on threads that have none.
//!
//! They are found by the runtime's id: a task-local would be lost across `spawn`, and a thread-local across workers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, ThreadId};

use tokio::runtime::{self, Handle};

use super::Registry;
use crate::runtime::sync::Deferred;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Runtime(runtime::Id),
    Thread(ThreadId),
}

impl Scope {
    fn current() -> Self {
        Handle::try_current()
            .map_or_else(|_| Self::Thread(thread::current().id()), |runtime| Self::Runtime(runtime.id()))
    }
}

/// The last entry for a scope holds, so that isolations can nest.
static ISOLATED: RwLock<Vec<(Scope, Registry)>> = RwLock::new(Vec::new());
/// The number of entries, which spares a program that has none the lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn current() -> Option<Registry> {
    if COUNT.load(Ordering::SeqCst) == 0 { None } else { look_up() }
}

#[cold]
fn look_up() -> Option<Registry> {
    let current = Scope::current();
    let isolated = ISOLATED.read().unwrap_or_else(PoisonError::into_inner);
    isolated.iter().rfind(|(scope, _)| *scope == current).map(|(_, registry)| registry.clone())
}

pub(crate) fn begin(seed: u64) -> Registry {
    let registry = Registry::with_functions(Some(seed), &mut Deferred::default());
    edit(|isolated| isolated.push((Scope::current(), registry.clone())));
    registry
}

pub(crate) fn end(registry: &Registry) {
    edit(|isolated| isolated.retain(|(_, other)| !Arc::ptr_eq(&other.0, &registry.0)));
}

fn edit(edit: impl FnOnce(&mut Vec<(Scope, Registry)>)) {
    let mut isolated = ISOLATED.write().unwrap_or_else(PoisonError::into_inner);
    edit(&mut isolated);
    COUNT.store(isolated.len(), Ordering::SeqCst);
}
