//! Tells a fleet which keys have calls, so that it never has to look through those that have none.
//!
//! A call lists its key unless it is listed already. The fleet takes the new keys, and holds each until it has gone idle.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use super::table::{KeyEntry, Table};
use super::{Choice, Keyed, PINNED, State};
use crate::base::key::{Digest, HashedKey};
use crate::runtime::sync::Mutex;

pub(super) struct InUse<S> {
    /// Only while a fleet takes the keys, since the list keeps them from eviction.
    is_on: AtomicBool,
    new: Mutex<Vec<ListedKey<S>>>,
}

pub(crate) struct ListedKey<S> {
    entry: Arc<KeyEntry<S>>,
    /// Only for a long key, of which the entry has just the start.
    digest: Option<Digest>,
}

impl<S> InUse<S> {
    pub fn new() -> Self {
        Self { is_on: AtomicBool::new(false), new: Mutex::default() }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::SeqCst)
    }

    pub fn list(&self, entry: &Arc<KeyEntry<S>>, key: HashedKey<'_>) {
        if self.is_on() && !entry.is_listed.load(Ordering::SeqCst) && !entry.is_listed.swap(true, Ordering::SeqCst) {
            let listed = ListedKey { entry: entry.clone(), digest: key.digest() };
            self.new.lock().push(listed);
        }
    }
}

impl<S> ListedKey<S> {
    #[cfg(feature = "redis")]
    pub fn digest(&self) -> Digest {
        self.digest.unwrap_or_else(|| Digest::of(&self.entry.key))
    }

    /// The same for two listings of one state.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.entry).addr()
    }

    /// Has the key's next call list it again.
    pub fn unlist(&self) {
        self.entry.is_listed.store(false, Ordering::SeqCst);
    }
}

impl<S> Deref for ListedKey<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.entry
    }
}

impl<S: State> Keyed<S> {
    /// Such a key is never pinned, so that its count of references shows the calls that use it.
    #[inline(never)]
    pub(super) fn choose_and_list(&self, table: &Table<S>, key: HashedKey<'_>, max_keys: u32) -> Choice<S> {
        let found = table.find(key).map(Choice::Entry);
        let choice = found.unwrap_or_else(|| table.add(key, max_keys as usize, &self.unkeyed, None));
        if let Choice::Entry(entry) = &choice {
            self.in_use.list(entry, key);
        }
        choice
    }

    /// Starts or stops listing the keys that have calls.
    pub fn list_keys(&self, is_on: bool) {
        if self.in_use.is_on.swap(is_on, Ordering::SeqCst) && !is_on {
            self.take_new_keys().iter().for_each(ListedKey::unlist);
        }
    }

    pub fn take_new_keys(&self) -> Vec<ListedKey<S>> {
        // The list keeps its room, so that calls seldom allocate.
        let mut new = self.in_use.new.lock();
        let taken: Vec<_> = new.drain(..).collect();
        new.shrink_to(64.max(4 * taken.len()));
        taken
    }

    /// Takes a key off the list, unless a call has it or it is not `at_rest` after all.
    pub fn release(&self, key: &ListedKey<S>, at_rest: impl FnOnce() -> bool) -> bool {
        key.unlist();
        // A call that has still found it listed shows from here on. Its outcome shows once its reference is gone.
        fence(Ordering::SeqCst);
        let is_pinned = (0..PINNED).filter_map(|place| self.pinned(place)).any(|one| Arc::ptr_eq(one, &key.entry));
        let is_ours_alone = Arc::strong_count(&key.entry) <= HELD_BY_RING_INDEX_AND_FLEET + usize::from(is_pinned);
        fence(Ordering::Acquire);
        let released = is_ours_alone && at_rest();
        if !released {
            key.entry.is_listed.store(true, Ordering::SeqCst);
        }
        released
    }
}

const HELD_BY_RING_INDEX_AND_FLEET: usize = 3;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::bulkhead::ConcurrencyLimiter;
    use crate::mechanism::fixtures::{alone, defaults};
    use crate::options::Group;

    fn keyed() -> Keyed<ConcurrencyLimiter> {
        Keyed::new("slots".into(), &defaults(Group::Bulkhead), &Arc::default())
    }

    fn call(keyed: &Keyed<ConcurrencyLimiter>) -> Choice<ConcurrencyLimiter> {
        keyed.choose(HashedKey::new("tenant", &mut None), false, 10_000)
    }

    #[test]
    fn a_key_is_listed_once_until_it_is_released_which_a_call_in_flight_prevents() {
        alone(|| {
            for is_pinned in [false, true] {
                let keyed = keyed();
                if is_pinned {
                    call(&keyed);
                    assert!(matches!(call(&keyed), Choice::Pinned(_)) && keyed.find_to_change("tenant").is_some());
                }
                assert!(keyed.take_new_keys().is_empty());
                keyed.list_keys(true);
                let listed_by_a_call = || (call(&keyed), keyed.take_new_keys()).1;
                let (listed, in_flight) = (listed_by_a_call(), call(&keyed));
                assert!(!keyed.release(&listed[0], || true));
                drop(in_flight);
                assert!(!keyed.release(&listed[0], || false) && listed_by_a_call().is_empty());
                assert!(keyed.release(&listed[0], || true));
                assert_eq!(listed_by_a_call().len(), 1);
            }
        });
    }
}
