//! Everything under one name: the state itself, and a bounded set of copies, one for each key.
//!
//! Keys are evicted by the clock algorithm: a hand sweeps the ring, spares a key that was used since its last visit,
//! and takes the first that is neither in use nor holding anything worth remembering.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::io::Write;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dashmap::DashSet;
use once_cell::sync::{Lazy, OnceCell};

use crate::clock::{self, Time};
use crate::hub::Hub;
use crate::options::Options;
use crate::sync::{Deferred, Mutex};

/// A circuit, a bulkhead or a rate limit.
pub(crate) trait State: Sized {
    type Settings: PartialEq;

    /// Reads the settings, and whether keys split the state, if the options say.
    fn settings(options: &Options) -> (Self::Settings, Option<bool>);

    /// Whether a fleet shares the state, so that no key may split it.
    fn is_shared(_: &Self::Settings) -> bool {
        false
    }

    fn new(name: &Arc<str>, settings: Arc<Self::Settings>, hub: &Arc<Hub>) -> Self;

    /// A fresh state with the same settings, for one key.
    fn for_key(&self) -> Self;

    /// Changes parameters, never state.
    fn configure(&self, settings: &Arc<Self::Settings>, later: &mut Deferred);

    /// Whether a key's state, which no call is using, may be forgotten.
    fn is_idle(&self, now: Time) -> bool;
}

/// One key's state. A call that uses it holds a reference, which is what keeps it from eviction.
pub(crate) struct Member<S> {
    key: Box<str>,
    state: S,
    /// Relaxed: it only guides the choice of a victim.
    recently_used: AtomicBool,
}

impl<S> Deref for Member<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// A member as the table holds it: a single pointer, found by the key behind it, since most of a table's slots are empty.
struct ByKey<S>(Arc<Member<S>>);

impl<S> Borrow<str> for ByKey<S> {
    fn borrow(&self) -> &str {
        &self.0.key
    }
}

impl<S> Hash for ByKey<S> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.key.hash(hasher);
    }
}

impl<S> PartialEq for ByKey<S> {
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl<S> Eq for ByKey<S> {}

pub(crate) struct Family<S: State> {
    pub name: Arc<str>,
    /// The state of calls without a key, and of all calls if keys don't split it.
    pub whole: S,
    /// Whether keys split it, for a policy that does not name it and for one that does.
    split: [AtomicBool; 2],
    shared: AtomicBool,
    /// Whether a key would have split it while it was shared.
    refused_a_key: AtomicBool,
    members: OnceCell<DashSet<ByKey<S>, foldhash::fast::RandomState>>,
    /// Held to add or evict a key, and to change all of them, so that a new key misses no change.
    ring: Mutex<Ring<S>>,
}

struct Ring<S: State> {
    /// The latest, so that a change to something else does not visit every key.
    settings: Arc<S::Settings>,
    keys: VecDeque<Arc<Member<S>>>,
    /// The steps that the hand may take. Each new key earns a few, so that sweeping costs a constant per key.
    steps: usize,
    overflow: Option<Arc<Member<S>>>,
}

/// Longer keys are hashed.
const LONGEST_KEY: usize = 64;
const STEPS_PER_KEY: usize = 16;

impl<S: State> Family<S> {
    pub fn new(name: &str, options: &Options, hub: &Arc<Hub>) -> Self {
        let name = name.into();
        let (settings, per_key) = S::settings(options);
        let settings = Arc::new(settings);
        Self {
            whole: S::new(&name, settings.clone(), hub),
            name,
            split: split(per_key).map(AtomicBool::new),
            shared: AtomicBool::new(S::is_shared(&settings)),
            refused_a_key: AtomicBool::new(false),
            members: OnceCell::new(),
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
        visit(None, &self.whole);
        ring.keys.iter().for_each(|member| visit(Some(&member.key), member));
        ring.overflow.iter().for_each(|overflow| visit(None, overflow));
    }

    /// The state of a key that has one.
    pub fn find(&self, key: &str) -> Option<Arc<Member<S>>> {
        let member = self.members.get()?.get(shorten(key, &mut [0; _]))?.0.clone();
        if !member.recently_used.load(Ordering::Relaxed) {
            member.recently_used.store(true, Ordering::Relaxed);
        }
        Some(member)
    }

    /// The state for a call with this key, or `None` if it is the whole.
    pub fn member(&self, key: &str, named: bool, max_keys: u32) -> Option<Arc<Member<S>>> {
        let split = self.split[usize::from(named)].load(Ordering::SeqCst);
        if split && self.shared.load(Ordering::SeqCst) {
            self.refuse_key();
            return None;
        }
        split.then(|| self.find(key).unwrap_or_else(|| self.add(key, max_keys as usize)))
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
    fn add(&self, key: &str, max_keys: usize) -> Arc<Member<S>> {
        let members = self.members.get_or_init(DashSet::default);
        let fresh = |key: &str| {
            Arc::new(Member { key: key.into(), state: self.whole.for_key(), recently_used: AtomicBool::new(false) })
        };
        let mut ring = self.ring.lock();
        if let Some(member) = self.find(key) {
            return member;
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
            let can_go = |ByKey(member): &ByKey<S>| {
                !(member.recently_used.swap(false, Ordering::Relaxed) && spares)
                    // The table's and the ring's. Under the table's lock, no call can add one.
                    && Arc::strong_count(member) == 2
                    && member.is_idle(*now)
            };
            match members.remove_if(&*candidate.key, can_go) {
                Some(_) => evicted += 1,
                None => ring.keys.push_back(candidate),
            }
        }
        if ring.keys.len() >= max_keys && evicted == 0 {
            return ring.overflow.get_or_insert_with(|| fresh("")).clone();
        }

        let member = fresh(shorten(key, &mut [0; _]));
        ring.keys.push_back(member.clone());
        members.insert(ByKey(member.clone()));
        member
    }
}

fn split(per_key: Option<bool>) -> [bool; 2] {
    [per_key.unwrap_or(true), per_key.unwrap_or(false)]
}

/// The key itself, or its start and a 128-bit secret-keyed hash, which together are longer than any key kept whole.
#[inline]
fn shorten<'a>(key: &'a str, buffer: &'a mut [u8; LONGEST_KEY + 8]) -> &'a str {
    static SECRET: Lazy<RandomState> = Lazy::new(RandomState::new);
    if key.len() <= LONGEST_KEY {
        return key;
    }
    let start = &key[..key.floor_char_boundary(LONGEST_KEY - 28)];
    let [high, low] = [0, 1].map(|half| SECRET.hash_one((half, key)));
    let mut free = &mut buffer[..];
    let _ = write!(free, "{start}#{high:016x}{low:016x}");
    let unused = free.len();
    str::from_utf8(&buffer[..buffer.len() - unused]).unwrap_or(start)
}
