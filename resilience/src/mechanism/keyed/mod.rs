//! Everything under one name: the unkeyed state, and a bounded table of states like it, one for each key.
//!
//! The first key to hash to each of a few places is *pinned*: it is never evicted. A call can therefore borrow its state
//! as it does the unkeyed one, and it is striped like that. This keeps shared writes out of a client of a few hosts.

#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only a fleet calls it"))]
mod in_use;
mod index;
#[cfg(test)]
mod models;
mod overflow;
mod table;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use in_use::InUse;
#[cfg(feature = "redis")]
pub(crate) use in_use::ListedKey;
use once_cell::race::OnceBox;
use overflow::Guest;
use table::{KeyEntry, Place, Table};

use crate::base::key::HashedKey;
use crate::options::Options;
use crate::runtime::clock::Time;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{Deferred, Mutex};

/// A circuit, a bulkhead or a rate limit.
pub(crate) trait State: Sized + 'static {
    type Settings: PartialEq;

    /// Reads the settings, and whether keys split the state, if the options say.
    fn settings(options: &Options) -> (Self::Settings, Option<bool>);

    fn new(name: &Arc<str>, settings: Arc<Self::Settings>, context: &Arc<RegistryContext>) -> Self;

    /// A fresh state with the same settings, for one key. A `pinned` key's is worth striping.
    fn for_key(&self, pinned: bool) -> Self;

    /// As [`for_key`](Self::for_key), but with what past calls have left here. Calls in flight stay behind.
    fn copy_for_key(&self, pinned: bool) -> Self;

    /// Changes parameters, never state.
    fn configure(&self, settings: &Arc<Self::Settings>, later: &mut Deferred);

    /// Whether a key's state, which no call is using, may be forgotten to make room.
    fn is_idle(&self, now: Time) -> bool;

    /// Whether a fresh state would do just as well as this one, which no call is using.
    fn is_as_new(&self, now: Time) -> bool;
}

/// Which of the states a call uses.
pub(crate) enum Choice<S> {
    Unkeyed,
    /// Its place, which is filled. It is as wide as a pointer, so that a choice is returned in two registers.
    Pinned(usize),
    Entry(Arc<KeyEntry<S>>),
    Overflow(Arc<Guest<S>>),
}

impl<S> Clone for Choice<S> {
    fn clone(&self) -> Self {
        match self {
            Self::Unkeyed => Self::Unkeyed,
            Self::Pinned(index) => Self::Pinned(*index),
            Self::Entry(entry) => Self::Entry(entry.clone()),
            Self::Overflow(guest) => Self::Overflow(guest.clone()),
        }
    }
}

pub(crate) struct Keyed<S: State> {
    pub name: Arc<str>,
    /// The state of calls without a key, and of all calls if keys don't split it.
    pub unkeyed: S,
    /// Whether keys split it, for a policy that does not name it and for one that does.
    split: [AtomicBool; 2],
    in_use: InUse<S>,
    /// Made for the first key. That is before its state is made from the unkeyed one, so a change that finds no keys
    /// misses none.
    keys: OnceBox<Keys<S>>,
    /// The latest. Held while a state is given them, so that older ones never follow. No call takes it.
    settings: Mutex<Arc<S::Settings>>,
    /// If it is a function's, those of the function's `Self` types. Held throughout [`change_each`](Self::change_each).
    /// No call takes it but a type's first.
    types: Mutex<Vec<Weak<Self>>>,
}

struct Keys<S> {
    /// They are in the table too.
    pinned: [Place<S>; PINNED],
    table: Table<S>,
}

const PINNED: usize = 16;
/// A smaller table cannot spare any keys from eviction.
const LEAST_KEYS_FOR_PINNED: u32 = 1_000;

impl<S: State> Keyed<S> {
    pub fn new(name: Arc<str>, options: &Options, context: &Arc<RegistryContext>) -> Self {
        let (settings, per_key) = S::settings(options);
        let settings = Arc::new(settings);
        Self {
            unkeyed: S::new(&name, settings.clone(), context),
            name,
            split: split(per_key).map(AtomicBool::new),
            in_use: InUse::new(),
            keys: OnceBox::new(),
            settings: Mutex::new(settings),
            types: Mutex::default(),
        }
    }

    /// The keys follow `later`, so that the caller's lock is not held for all of them.
    pub fn configure(self: &Arc<Self>, options: &Options, later: &mut Deferred) {
        let (settings, per_key) = S::settings(options);
        let mut latest = self.settings.lock();
        if **latest == settings {
            return;
        }
        *latest = Arc::new(settings);
        self.split.iter().zip(split(per_key)).for_each(|(flag, split)| flag.store(split, Ordering::SeqCst));
        self.unkeyed.configure(&latest, later);
        let keyed = self.clone();
        later.push(move || keyed.configure_keys());
    }

    #[inline]
    fn keys(&self) -> &Keys<S> {
        self.keys.get_or_init(|| Box::new(Keys { pinned: Default::default(), table: Table::new() }))
    }

    fn table(&self) -> Option<&Table<S>> {
        Some(&self.keys.get()?.table)
    }

    #[inline]
    fn pinned(&self, place: usize) -> Option<&Arc<KeyEntry<S>>> {
        self.keys.get()?.pinned[place % PINNED].get().map(|(_, entry)| entry)
    }

    fn configure_keys(&self) {
        let Some(table) = self.table() else { return };
        table.for_each(|_, state| {
            // One for each key, so that a waiter whom the new settings admit does not wait for the other keys.
            let mut later = Deferred::default();
            state.configure(&self.settings.lock(), &mut later);
        });
    }

    /// Visits the unkeyed state, the overflow, which has no key either, and each key's state. It holds up no call.
    pub fn for_each(&self, mut visit: impl FnMut(Option<&str>, &S)) {
        visit(None, &self.unkeyed);
        self.table().into_iter().for_each(|table| table.for_each(&mut visit));
    }

    /// Changes every state, and those of its types. Of two such changes, all states get the same one last.
    pub fn change_each(&self, mut change: impl FnMut(&S)) {
        let types = self.types.lock();
        self.for_each(|_, state| change(state));
        for of_type in types.iter().filter_map(Weak::upgrade) {
            let _changing = of_type.types.lock();
            of_type.for_each(|_, state| change(state));
        }
    }

    /// Has later changes reach a type's states too. If that is news, `catch_up` stands in for the earlier ones.
    pub fn add_type(&self, of_type: &Arc<Self>, mut catch_up: impl FnMut(&S)) {
        let (mut types, weak) = (self.types.lock(), Arc::downgrade(of_type));
        if !types.iter().any(|known| known.ptr_eq(&weak)) {
            types.retain(|known| known.strong_count() > 0);
            types.push(weak);
            of_type.change_each(&mut catch_up);
        }
    }

    pub fn type_names(&self) -> Vec<Arc<str>> {
        self.types.lock().iter().filter_map(|of_type| Some(of_type.upgrade()?.name.clone())).collect()
    }

    /// The state of a key that has one.
    pub fn find(&self, key: &str) -> Option<Arc<KeyEntry<S>>> {
        self.table()?.find(HashedKey::new(key, &mut None))
    }

    /// As [`find`](Self::find), for a change that a fleet must hear of.
    pub fn find_to_change(&self, key: &str) -> Option<Arc<KeyEntry<S>>> {
        let mut buffer = None;
        let key = HashedKey::new(key, &mut buffer);
        self.table()?.find(key).inspect(|entry| self.in_use.list(entry, key))
    }

    /// The state for a call with this key.
    #[inline(never)]
    pub fn choose(&self, key: HashedKey<'_>, named: bool, max_keys: u32) -> Choice<S> {
        if !self.split[usize::from(named)].load(Ordering::SeqCst) {
            return Choice::Unkeyed;
        }
        let Keys { pinned, table } = self.keys();
        table.sweep_if_due();
        if self.in_use.is_on() {
            return self.choose_and_list(table, key, max_keys);
        }
        let place = key.hash as usize % PINNED;
        match pinned[place].get() {
            Some((hash, pinned)) if *hash == key.hash && *pinned.key == *key.text => Choice::Pinned(place),
            _ => table.find(key).map(Choice::Entry).unwrap_or_else(|| {
                let place = (max_keys >= LEAST_KEYS_FOR_PINNED).then(|| &pinned[place]);
                table.add(key, max_keys as usize, &self.unkeyed, place)
            }),
        }
    }

    #[inline]
    pub fn state<'a>(&'a self, choice: &'a Choice<S>) -> &'a S {
        match choice {
            Choice::Unkeyed => &self.unkeyed,
            Choice::Pinned(index) => self.pinned(*index).map_or(&self.unkeyed, |entry| entry),
            Choice::Entry(entry) => entry,
            Choice::Overflow(guest) => guest,
        }
    }

    pub fn key<'a>(&'a self, choice: &'a Choice<S>) -> Option<&'a str> {
        match choice {
            Choice::Pinned(index) => self.pinned(*index).map(|entry| &*entry.key),
            Choice::Entry(entry) => Some(&entry.key),
            Choice::Unkeyed | Choice::Overflow(_) => None,
        }
    }
}

fn split(per_key: Option<bool>) -> [bool; 2] {
    [per_key.unwrap_or(true), per_key.unwrap_or(false)]
}
