//! Everything under one name: the state itself, and a bounded set of copies, one for each key.
//!
//! Keys are evicted by the clock algorithm: a hand sweeps the ring, spares a key that was used since its last visit,
//! and takes the first that is neither in use nor holding anything worth remembering.
//!
//! The ring owns the keys' states, and calls find them without a lock through a table of weak references. So a state that
//! can be unwrapped is in no call's hands, and can come into none.
//!
//! The first key to hash to each of a few places is a *resident*, which is never evicted. A call can therefore borrow its
//! state from the family as it does the whole, and it is striped like the whole. That keeps shared writes out of a client
//! of a few hosts.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use once_cell::sync::{Lazy, OnceCell};

use crate::base::key::HashedKey;
use crate::options::Options;
use crate::runtime::clock::{self, Time};
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{Deferred, Mutex};

/// A circuit, a bulkhead or a rate limit.
pub(crate) trait State: Sized {
    type Settings: PartialEq;

    /// Reads the settings, and whether keys split the state, if the options say.
    fn settings(options: &Options) -> (Self::Settings, Option<bool>);

    /// Whether a fleet shares the state, so that no key may split it.
    fn is_shared(_: &Self::Settings) -> bool {
        false
    }

    fn new(name: &Arc<str>, settings: Arc<Self::Settings>, context: &Arc<RegistryContext>) -> Self;

    /// A fresh state with the same settings, for one key. A `resident`'s is worth striping.
    fn for_key(&self, pinned: bool) -> Self;

    /// Changes parameters, never state.
    fn configure(&self, settings: &Arc<Self::Settings>, later: &mut Deferred);

    /// Whether a key's state, which no call is using, may be forgotten.
    fn is_idle(&self, now: Time) -> bool;
}

/// One key's state. A call that uses it holds a reference, which is what keeps it from eviction.
pub(crate) struct KeyEntry<S> {
    key: Box<str>,
    state: S,
    /// Relaxed: it only guides the choice of a victim.
    recently_used: AtomicBool,
}

impl<S> Deref for KeyEntry<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// Which of a family's states a call uses.
pub(crate) enum Choice<S> {
    Unkeyed,
    /// Its place, which is filled. It is as wide as a pointer, so that a choice is returned in two registers.
    Pinned(usize),
    Entry(Arc<KeyEntry<S>>),
}

impl<S> Clone for Choice<S> {
    fn clone(&self) -> Self {
        match self {
            Self::Unkeyed => Self::Unkeyed,
            Self::Pinned(index) => Self::Pinned(*index),
            Self::Entry(entry) => Self::Entry(entry.clone()),
        }
    }
}

/// By the key's hash. Of two keys with one hash, the second has to use the overflow.
type Table<S> = papaya::HashMap<u64, Weak<KeyEntry<S>>, foldhash::fast::RandomState>;

pub(crate) struct Keyed<S: State> {
    pub name: Arc<str>,
    /// The state of calls without a key, and of all calls if keys don't split it.
    pub unkeyed: S,
    /// Whether keys split it, for a policy that does not name it and for one that does.
    split: [AtomicBool; 2],
    shared: AtomicBool,
    /// Whether a key would have split it while it was shared.
    refused_a_key: AtomicBool,
    /// With their hashes, which give their places. Filled under the ring's lock. They are in the ring and the table too.
    pinned: [OnceCell<(u64, Arc<KeyEntry<S>>)>; PINNED],
    entries: OnceCell<Box<Table<S>>>,
    /// Held to add or evict a key, and to change all of them, so that a new key misses no change.
    ring: Mutex<Ring<S>>,
}

struct Ring<S: State> {
    /// The latest, so that a change to something else does not visit every key.
    settings: Arc<S::Settings>,
    keys: VecDeque<Arc<KeyEntry<S>>>,
    /// The steps that the hand may take. Each new key earns a few, so that sweeping costs a constant per key.
    steps: usize,
    overflow: Option<Arc<KeyEntry<S>>>,
}

const STEPS_PER_KEY: usize = 16;
const PINNED: usize = 16;
/// A smaller table cannot spare any keys from eviction.
const LEAST_KEYS_FOR_PINNED: usize = 1_000;

impl<S: State> Keyed<S> {
    pub fn new(name: &str, options: &Options, context: &Arc<RegistryContext>) -> Self {
        let name = name.into();
        let (settings, per_key) = S::settings(options);
        let settings = Arc::new(settings);
        Self {
            unkeyed: S::new(&name, settings.clone(), context),
            name,
            split: split(per_key).map(AtomicBool::new),
            shared: AtomicBool::new(S::is_shared(&settings)),
            refused_a_key: AtomicBool::new(false),
            pinned: Default::default(),
            entries: OnceCell::new(),
            ring: Mutex::new(Ring { settings, keys: VecDeque::new(), steps: 0, overflow: None }),
        }
    }

    pub fn configure(&self, options: &Options, later: &mut Deferred) {
        let (settings, per_key) = S::settings(options);
        let settings = Arc::new(settings);
        if std::mem::replace(&mut self.ring.lock().settings, settings.clone()) == settings {
            return;
        }
        self.split.iter().zip(split(per_key)).for_each(|(flag, split)| flag.store(split, Ordering::SeqCst));
        self.shared.store(S::is_shared(&settings), Ordering::SeqCst);
        self.refused_a_key.store(false, Ordering::SeqCst);
        self.for_each(|_, state| state.configure(&settings, later));
    }

    /// Visits the whole, which comes first, then each key's state and the overflow, which has no key either.
    pub fn for_each(&self, mut visit: impl FnMut(Option<&str>, &S)) {
        let ring = self.ring.lock();
        visit(None, &self.unkeyed);
        ring.keys.iter().for_each(|entry| visit(Some(&entry.key), entry));
        ring.overflow.iter().for_each(|overflow| visit(None, overflow));
    }

    /// The state of a key that has one.
    pub fn find(&self, key: &str) -> Option<Arc<KeyEntry<S>>> {
        let mut buffer = None;
        let key = HashedKey::new(key, &mut buffer);
        // Under the lock, or a key might be missed while the hand examines it.
        let _ring = self.ring.lock();
        self.look_up(key)
    }

    #[inline]
    fn look_up(&self, key: HashedKey<'_>) -> Option<Arc<KeyEntry<S>>> {
        let entry = self.entries.get()?.pin().get(&key.hash)?.upgrade().filter(|entry| *entry.key == *key.text)?;
        if !entry.recently_used.load(Ordering::Relaxed) {
            entry.recently_used.store(true, Ordering::Relaxed);
        }
        Some(entry)
    }

    /// The state for a call with this key.
    #[inline(never)]
    pub fn choose(&self, key: HashedKey<'_>, named: bool, max_keys: u32) -> Choice<S> {
        if !self.split[usize::from(named)].load(Ordering::SeqCst) {
            return Choice::Unkeyed;
        }
        if self.shared.load(Ordering::SeqCst) {
            self.refuse_key();
            return Choice::Unkeyed;
        }
        let place = key.hash as usize % PINNED;
        match self.pinned[place].get() {
            Some((hash, pinned)) if *hash == key.hash && *pinned.key == *key.text => Choice::Pinned(place),
            _ => Choice::Entry(self.look_up(key).unwrap_or_else(|| self.add(key, max_keys as usize))),
        }
    }

    #[inline(always)]
    pub fn state<'a>(&'a self, choice: &'a Choice<S>) -> &'a S {
        match choice {
            Choice::Unkeyed => &self.unkeyed,
            Choice::Pinned(index) => self.pinned[index % PINNED].get().map_or(&self.unkeyed, |(_, entry)| entry),
            Choice::Entry(entry) => entry,
        }
    }

    /// A key that is given at run time cannot fail a build. Its call uses the whole, which keeps to the fleet's quota.
    #[cold]
    fn refuse_key(&self) {
        if !self.has_refused_a_key() && !self.refused_a_key.swap(true, Ordering::SeqCst) {
            tracing::error!(name = ?self.name, "a `key` cannot split a `shared` state; set `per_key = false`");
        }
    }

    pub fn has_refused_a_key(&self) -> bool {
        self.refused_a_key.load(Ordering::SeqCst)
    }

    #[cold]
    fn add(&self, key: HashedKey<'_>, max_keys: usize) -> Arc<KeyEntry<S>> {
        let entries = self.entries.get_or_init(Box::default).pin();
        let fresh = |key: &str, pinned: bool| {
            Arc::new(KeyEntry {
                key: key.into(),
                state: self.unkeyed.for_key(pinned),
                recently_used: AtomicBool::new(false),
            })
        };
        let mut ring = self.ring.lock();
        if let Some(entry) = self.look_up(key) {
            return entry;
        }

        // Two laps at the most: one clears the marks, and one finds a victim.
        ring.steps = (ring.steps + STEPS_PER_KEY).min(2 * ring.keys.len());
        let now = Lazy::new(clock::now);
        let mut evicted = 0;
        // Two for one, so that a table above a lowered bound shrinks.
        while ring.keys.len() >= max_keys && ring.steps > 0 && evicted < 2 {
            ring.steps -= 1;
            let Some(candidate) = ring.keys.pop_front() else { break };
            // With its last steps the hand spares nothing for being recent: overflow is for when no key can go.
            let spares = ring.steps >= (ring.keys.len() + 1).min(STEPS_PER_KEY / 2);
            let spared = candidate.recently_used.swap(false, Ordering::Relaxed) && spares;
            if spared || Arc::strong_count(&candidate) > 1 || !candidate.is_idle(*now) {
                ring.keys.push_back(candidate);
                continue;
            }
            // A call may have come since, and may even have gone.
            match Arc::try_unwrap(candidate) {
                Ok(entry) if entry.is_idle(*now) => {
                    entries.remove(&HashedKey::hash(&entry.key));
                    evicted += 1;
                }
                Ok(entry) => ring.keys.push_back(self.enter(Arc::new(entry))),
                Err(busy) => ring.keys.push_back(busy),
            }
        }
        if (ring.keys.len() >= max_keys && evicted == 0) || entries.contains_key(&key.hash) {
            return ring.overflow.get_or_insert_with(|| fresh("", false)).clone();
        }

        let place = &self.pinned[key.hash as usize % PINNED];
        let vacancy = Some(place).filter(|place| place.get().is_none() && max_keys >= LEAST_KEYS_FOR_PINNED);
        let entry = self.enter(fresh(key.text, vacancy.is_some()));
        if let Some(place) = vacancy {
            place.get_or_init(|| (key.hash, entry.clone()));
        }
        ring.keys.push_back(entry.clone());
        entry
    }

    /// Under the ring's lock: lets calls find the member.
    fn enter(&self, entry: Arc<KeyEntry<S>>) -> Arc<KeyEntry<S>> {
        self.entries.get_or_init(Box::default).pin().insert(HashedKey::hash(&entry.key), Arc::downgrade(&entry));
        entry
    }
}

fn split(per_key: Option<bool>) -> [bool; 2] {
    [per_key.unwrap_or(true), per_key.unwrap_or(false)]
}
