//! The shared names of one kind and their keys that are in use, each with its link to Redis.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use redis::{RedisResult, Value};

use super::exchange::Request;
use crate::mechanism::keyed::{Keyed, ListedKey, State};
use crate::runtime::clock::Time;

/// A registry, as one member of a fleet.
pub(super) struct Instance {
    pub prefix: String,
    pub expected: u32,
    pub member: u64,
}

/// What ties one shared state to Redis.
pub(super) trait Link: Send {
    /// Looks at the state, and gives a request if one is due. In a `hurry`, a report always is.
    fn request(&mut self, now: Time, hurry: bool) -> Option<Request>;

    /// Takes the answer to the last request.
    fn follow(&mut self, answer: Value) -> RedisResult<()>;

    /// Tells the state that an exchange has failed.
    fn go_alone(&mut self);

    /// Whether the last exchange succeeded.
    fn is_in_sync(&self) -> bool;
}

pub(super) trait StateLink: Link + Sized {
    type State: State;

    /// A key's is given its name's link.
    fn new(subject: Subject<Self::State>, of_name: Option<&Self>, instance: &Instance) -> Self;

    fn subject(&self) -> &Subject<Self::State>;

    /// Whether a key has nothing more to exchange, until its next call.
    fn is_at_rest(&self) -> bool;
}

/// The state of one key, or that of a name's calls without a key.
pub(super) struct Subject<S: State> {
    pub keyed: Arc<Keyed<S>>,
    pub key: Option<ListedKey<S>>,
}

impl<S: State> Deref for Subject<S> {
    type Target = S;

    fn deref(&self) -> &S {
        self.key.as_deref().unwrap_or(&self.keyed.unkeyed)
    }
}

pub(super) struct Exchange<'a> {
    pub link: &'a mut dyn Link,
    pub request: Request,
}

/// Both maps are by the address of a state, which its link keeps alive.
pub(super) struct Links<L: StateLink>(HashMap<usize, Name<L>>);

struct Name<L: StateLink> {
    link: L,
    keys: HashMap<usize, L>,
}

impl<L: StateLink> Links<L> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn match_up(&mut self, states: Vec<Arc<Keyed<L::State>>>, instance: &Instance) {
        let mut old = std::mem::take(&mut self.0);
        for keyed in states {
            let address = Arc::as_ptr(&keyed).addr();
            let new = || Name { link: L::new(Subject { keyed, key: None }, None, instance), keys: HashMap::new() };
            let mut name = old.remove(&address).unwrap_or_else(new);
            name.match_keys(instance);
            self.0.insert(address, name);
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &dyn Link> {
        self.0.values().map(|name| &name.link as &dyn Link)
    }

    /// Only names are in a `hurry`.
    pub fn due(&mut self, now: Time, hurry: bool, with_keys: bool) -> impl Iterator<Item = Exchange<'_>> {
        let links = self.0.values_mut().flat_map(move |Name { link, keys }| {
            let keys = with_keys.then(|| keys.values_mut()).into_iter().flatten();
            keys.map(|key| (key, false)).chain([(link, hurry)])
        });
        links.filter_map(move |(link, hurry)| Some(Exchange { request: link.request(now, hurry)?, link }))
    }

    pub fn go_alone(&mut self) {
        self.0.values_mut().for_each(Name::go_alone);
    }
}

impl<L: StateLink> Name<L> {
    fn match_keys(&mut self, instance: &Instance) {
        let keyed = &self.link.subject().keyed;
        keyed.list_keys(true);
        let release = |link: &L| link.subject().key.iter().all(|key| keyed.release(key, || link.is_at_rest()));
        self.keys.retain(|_, link| !(link.is_at_rest() && release(link)));
        self.keys.shrink_to(4 * self.keys.len());
        for key in keyed.take_new_keys() {
            let (address, subject) = (key.address(), Subject { keyed: keyed.clone(), key: Some(key) });
            self.keys.entry(address).or_insert_with(|| L::new(subject, Some(&self.link), instance));
        }
    }

    fn go_alone(&mut self) {
        self.link.go_alone();
        self.keys.values_mut().for_each(L::go_alone);
    }
}

/// The name is no longer shared, or the task has ended.
impl<L: StateLink> Drop for Name<L> {
    fn drop(&mut self) {
        self.go_alone();
        self.link.subject().keyed.list_keys(false);
        self.keys.values().filter_map(|link| link.subject().key.as_ref()).for_each(ListedKey::unlist);
    }
}
