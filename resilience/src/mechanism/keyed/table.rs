//! The keys' states: how they are found, added, visited and evicted. No lock is held for more than a few keys.
//!
//! At `max_keys`, keys are evicted by the clock algorithm: a hand goes round the ring, spares a key that was used since
//! its last visit, and takes the first that is neither in use nor holding anything that must be kept. Below `max_keys`,
//! the calls of a large table sweep it now and then for keys whose loss changes nothing.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use once_cell::sync::{Lazy, OnceCell};

use super::index::Index;
use super::overflow::Overflow;
use super::{Choice, State};
use crate::base::key::HashedKey;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{Mutex, ReadMostly};

const STEPS_PER_NEW_KEY: usize = 16;
/// The keys that a visit or a sweep handles under the lock at a time.
const BATCH: usize = 32;
/// Sweeps leave this many keys.
const SMALL: usize = 1_024;
const BETWEEN_SWEEPS: Duration = Duration::from_secs(60);

/// One key's state. A call that uses it holds a reference, which is what keeps it from eviction.
pub(crate) struct KeyEntry<S> {
    pub(super) key: Box<str>,
    state: S,
    /// Relaxed: it only guides the choice of a victim.
    recently_used: AtomicBool,
    /// Whether a fleet knows that it is in use.
    pub(super) is_listed: AtomicBool,
}

impl<S> Deref for KeyEntry<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// A place for a pinned key, with its hash.
pub(super) type Place<S> = OnceCell<(u64, Arc<KeyEntry<S>>)>;

pub(super) struct Table<S> {
    /// Of two keys with one hash, the second has to use the overflow.
    index: ReadMostly<Index<Arc<KeyEntry<S>>>>,
    /// Held to add or evict a key, and locked before the index.
    ring: Mutex<Ring<S>>,
    /// 0 if no sweep is planned. Written under the ring's lock. Relaxed: a call that reads it late leaves the sweep to the next.
    sweep_at: AtomicU64,
}

struct Ring<S> {
    /// By serial number, which gives a walk a place to go on from.
    entries: BTreeMap<u64, Arc<KeyEntry<S>>>,
    next_serial: u64,
    /// What is left of the hand's lap.
    hand: Range<u64>,
    /// The steps that the hand may take. Each new key earns a few, so that eviction costs a constant per key.
    steps: usize,
    /// What is left of the sweep, if one is under way.
    sweep: Option<Range<u64>>,
    overflow: Option<Arc<Overflow<S>>>,
}

impl<S: State> Table<S> {
    pub fn new() -> Self {
        let ring = Ring { entries: BTreeMap::new(), next_serial: 0, hand: 0..0, steps: 0, sweep: None, overflow: None };
        Self { index: ReadMostly::new(Index::new()), ring: Mutex::new(ring), sweep_at: AtomicU64::new(0) }
    }

    #[inline(always)]
    pub fn find(&self, key: HashedKey<'_>) -> Option<Arc<KeyEntry<S>>> {
        let entry = self.with_hash(key.hash).filter(|entry| *entry.key == *key.text)?;
        if !entry.recently_used.load(Ordering::Relaxed) {
            entry.recently_used.store(true, Ordering::Relaxed);
        }
        Some(entry)
    }

    #[inline(always)]
    fn with_hash(&self, hash: u64) -> Option<Arc<KeyEntry<S>>> {
        self.index.read(|index| index.get(hash).cloned())
    }

    /// Gives the key a state like `unkeyed` if there is room, and pins it if `place` is vacant.
    #[cold]
    pub fn add(&self, key: HashedKey<'_>, max_keys: usize, unkeyed: &S, place: Option<&Place<S>>) -> Choice<S> {
        let ring = &mut *self.ring.lock();
        let overflows = match self.with_hash(key.hash) {
            Some(entry) if *entry.key == *key.text => return Choice::Entry(entry),
            Some(_) => true,
            None if ring.overflow.as_ref().is_some_and(|overflow| overflow.is_used_by(key.hash)) => true,
            None => !self.make_room(ring, max_keys),
        };
        if overflows {
            let overflow = ring.overflow.get_or_insert_with(|| Arc::new(Overflow::new(unkeyed.for_key(false))));
            return Choice::Overflow(overflow.admit(key.hash));
        }

        let vacancy = place.filter(|place| place.get().is_none());
        let state = match ring.overflow.as_ref().filter(|overflow| overflow.remembers(key.hash)) {
            Some(overflow) => overflow.state.copy_for_key(vacancy.is_some()),
            None => unkeyed.for_key(vacancy.is_some()),
        };
        let (recently_used, is_listed) = Default::default();
        let entry = Arc::new(KeyEntry { key: key.text.into(), state, recently_used, is_listed });
        if let Some(place) = vacancy {
            place.get_or_init(|| (key.hash, entry.clone()));
        }
        self.index.write(|index| index.insert(key.hash, entry.clone()));
        ring.entries.insert(ring.next_serial, entry.clone());
        ring.next_serial += 1;
        if self.sweep_at().is_none() {
            self.plan_sweep(ring);
        }
        Choice::Entry(entry)
    }

    /// Says whether a key may be added.
    fn make_room(&self, ring: &mut Ring<S>, max_keys: usize) -> bool {
        // Two laps at the most: one clears the marks, and one finds a victim.
        ring.steps = (ring.steps + STEPS_PER_NEW_KEY).min(2 * ring.entries.len());
        let now = Lazy::new(clock::now);
        let mut evicted = 0;
        // Two for one, so that a table above a lowered bound shrinks.
        while ring.entries.len() >= max_keys && ring.steps > 0 && evicted < 2 {
            let Some((serial, was_used)) = pass_next(&ring.entries, &mut ring.hand) else {
                ring.hand = 0..ring.next_serial;
                continue;
            };
            ring.steps -= 1;
            // With its last steps the hand spares nothing for being recent: overflow is for when no key can go.
            let spared = was_used && ring.steps >= ring.entries.len().min(STEPS_PER_NEW_KEY / 2);
            evicted += u32::from(!spared && self.evict_if(ring, serial, |state| state.is_idle(*now)));
        }
        ring.entries.len() < max_keys || evicted > 0
    }

    /// Evicts a key, unless it is in use or pinned.
    fn evict_if(&self, ring: &mut Ring<S>, serial: u64, may_go: impl Fn(&S) -> bool) -> bool {
        let entry = &ring.entries[&serial];
        let can_go = || {
            let only_in_ring_and_index = Arc::strong_count(entry) == 2;
            // So that what the last call did is seen.
            fence(Ordering::Acquire);
            only_in_ring_and_index && may_go(entry)
        };
        // A call may come, and even go, between the first look and the lock.
        let remove = |index: &mut Index<_>| can_go().then(|| index.remove(HashedKey::hash(&entry.key))).is_some();
        can_go() && self.index.write(remove) && ring.entries.remove(&serial).is_some()
    }

    #[inline]
    pub fn sweep_if_due(&self) {
        if let Some(due) = self.sweep_at() {
            self.sweep_a_batch_at(due);
        }
    }

    #[cold]
    #[inline(never)]
    fn sweep_a_batch_at(&self, due: Time) {
        if clock::soon() < due {
            return;
        }
        let Some(mut ring) = self.ring.try_lock().filter(|_| self.sweep_at() == Some(due)) else { return };
        let (mut rest, now) = (ring.sweep.take().unwrap_or(0..ring.next_serial), clock::now());
        for _ in 0..BATCH {
            match pass_next(&ring.entries, &mut rest).filter(|_| ring.entries.len() > SMALL) {
                Some((serial, was_used)) => self.evict_if(&mut ring, serial, |state| !was_used && state.is_as_new(now)),
                None => return self.plan_sweep(&ring),
            };
        }
        ring.sweep = Some(rest);
    }

    #[inline]
    fn sweep_at(&self) -> Option<Time> {
        Some(self.sweep_at.load(Ordering::Relaxed)).filter(|nanos| *nanos > 0).map(Time::from_nanos)
    }

    fn plan_sweep(&self, ring: &Ring<S>) {
        let due = clock::after((ring.entries.len() > SMALL).then_some(BETWEEN_SWEEPS));
        self.sweep_at.store(due.map_or(0, Time::as_nanos), Ordering::Relaxed);
    }

    /// Visits the overflow, which has no key, and then the keys that there are by then, under no lock. A later key is
    /// made from the unkeyed state or the overflow, so it misses no change that the unkeyed state had first.
    pub fn for_each(&self, mut visit: impl FnMut(Option<&str>, &S)) {
        let overflow = self.ring.lock().overflow.clone();
        overflow.iter().for_each(|overflow| visit(None, &overflow.state));

        let mut rest = 0..self.ring.lock().next_serial;
        let mut batch = Vec::new();
        while !rest.is_empty() {
            // Weak, or the whole batch would be safe from eviction, and new keys would overflow.
            let weak = |(serial, entry): (&u64, _)| (*serial, Arc::downgrade(entry));
            batch.extend(self.ring.lock().entries.range(rest.clone()).take(BATCH).map(weak));
            rest.start = batch.last().map_or(rest.end, |(serial, _)| serial + 1);
            let entries = batch.drain(..).filter_map(|(_, entry)| Weak::upgrade(&entry));
            entries.for_each(|entry| visit(Some(&entry.key), &entry));
        }
    }
}

/// Moves past the first key of `rest`. Gives its serial number, and whether it was used since it was last passed.
fn pass_next<S>(entries: &BTreeMap<u64, Arc<KeyEntry<S>>>, rest: &mut Range<u64>) -> Option<(u64, bool)> {
    let (&serial, entry) = entries.range(rest.clone()).next()?;
    rest.start = serial + 1;
    Some((serial, entry.recently_used.swap(false, Ordering::Relaxed)))
}
