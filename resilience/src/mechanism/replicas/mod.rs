//! A set of replicas: which one an attempt goes to, and which are left out.
//!
//! `choice.rs` picks one, and `pick.rs` brings its outcome back to that replica's `record.rs`. A replica is judged only
//! beside its peers (`outliers.rs`): it is ejected while it does clearly worse than one that serves, so trouble that all
//! share ejects none. An ejected one is probed by a circuit's machine.
//!
//! Times are those of [`clock::soon`], whose tick is far below any difference in latency that ejects a replica.

mod choice;
mod outliers;
mod pick;
mod record;
mod replica;

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

pub(crate) use pick::{Outcome, Pick};
use record::Latency;
use replica::Replica;
pub(crate) use replica::{ReplicaId, Status};

use crate::runtime::clock;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{Deferred, ReadMostly};

/// What the user has given for a replica, such as its URL.
pub(crate) type Value = Arc<dyn Any + Send + Sync>;

pub(crate) struct ReplicaSet {
    common: Arc<Common>,
    /// Locked before any replica's ejection.
    members: ReadMostly<Members>,
}

/// What each replica knows of its set. Attempts keep it alive, but not the set's values.
struct Common {
    name: Arc<str>,
    /// Relaxed: a pick that races with the change may go either way.
    in_order: std::sync::atomic::AtomicBool,
    /// That of all the replicas' successes.
    latency: Latency,
    set: Weak<ReplicaSet>,
    context: Arc<RegistryContext>,
}

#[derive(Default)]
struct Members {
    all: Vec<Member>,
    /// The places of those that are not ejected, in order. It is empty only if `all` is.
    serving: Vec<usize>,
}

struct Member {
    replica: Arc<Replica>,
    value: Value,
}

impl Common {
    #[inline]
    fn is_in_order(&self) -> bool {
        self.in_order.load(Ordering::Relaxed)
    }
}

impl ReplicaSet {
    /// An empty set, which the registry's snapshots show for as long as it lives.
    pub fn new(name: &str, context: &Arc<RegistryContext>) -> Arc<Self> {
        let set = Arc::new_cyclic(|set| {
            let (name, context, set) = (name.into(), context.clone(), set.clone());
            let common = Common { name, in_order: false.into(), latency: Latency::default(), set, context };
            Self { common: Arc::new(common), members: ReadMostly::new(Members::default()) }
        });
        let listed = &mut *context.replica_sets();
        if listed.len() == listed.capacity() {
            listed.retain(|set| set.strong_count() > 0);
        }
        listed.push(Arc::downgrade(&set) as _);
        set
    }

    /// Those of this registry that are alive.
    pub fn all(context: &RegistryContext) -> Vec<Arc<Self>> {
        let listed = &mut *context.replica_sets();
        listed.retain(|set| set.strong_count() > 0);
        listed.shrink_to(2 * listed.len());
        listed.iter().filter_map(|set| set.upgrade()?.downcast().ok()).collect()
    }

    pub fn name(&self) -> &Arc<str> {
        &self.common.name
    }

    pub fn prefer_first(&self) {
        self.common.in_order.store(true, Ordering::Relaxed);
    }

    pub fn is_in_order(&self) -> bool {
        self.common.is_in_order()
    }

    /// Replaces the members. A name that stays keeps its state, and of a name that is repeated only the first counts.
    pub fn replace(&self, mut wanted: Vec<(Arc<str>, Value)>) {
        let (given, mut names) = (wanted.len(), HashSet::new());
        wanted.retain(|(name, _)| names.insert(name.clone()));
        if wanted.len() < given {
            tracing::warn!(replicas = ?self.name(), "a replica's name is given twice, and only the first is used");
        }
        let mut later = Deferred::default();
        // The old values are dropped outside the lock, since that runs their code.
        let _old = self.members.write(|members| {
            let old = std::mem::take(&mut members.all);
            let known: HashMap<_, _> = old.iter().map(|Member { replica, .. }| (&replica.name, replica)).collect();
            let member = |(name, value): (Arc<str>, Value)| {
                let kept = known.get(&name).map(|replica| Arc::clone(replica));
                Member { replica: kept.unwrap_or_else(|| Arc::new(Replica::new(name, self.common.clone()))), value }
            };
            members.all = wanted.into_iter().map(member).collect();
            if members.replicas().all(Replica::is_ejected) {
                members.replicas().for_each(|replica| replica.readmit(&mut later));
            }
            members.list_serving();
            old
        });
    }

    #[cfg(feature = "reqwest")]
    pub fn values(&self) -> Vec<Value> {
        self.members.read(|members| members.all.iter().map(|member| member.value.clone()).collect())
    }

    pub fn statuses(&self) -> Vec<Status> {
        let now = clock::soon();
        self.members.read(|members| members.all.iter().map(|member| member.replica.status(now)).collect())
    }
}

impl Members {
    fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.all.iter().map(|member| &*member.replica)
    }

    fn list_serving(&mut self) {
        let serving = self.replicas().enumerate().filter(|(_, replica)| !replica.is_ejected());
        self.serving = serving.map(|(place, _)| place).collect();
    }

    /// A few of those that serve, none of them `excluded`. They stand for all, however large the set is.
    fn sample<'a>(
        &'a self,
        excluded: &'a [ReplicaId],
        rng: &mut fastrand::Rng,
    ) -> impl Iterator<Item = &'a Member> + Clone + use<'a> {
        const SAMPLE: usize = 8;
        let (before, after) = self.serving.split_at(rng.usize(..self.serving.len().max(1)));
        let members = after.iter().chain(before).map(|place| &self.all[*place]);
        members.filter(|member| !excluded.contains(&member.replica.id())).take(SAMPLE)
    }
}
