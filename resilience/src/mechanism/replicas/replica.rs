//! One replica's state.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::Common;
use super::record::Record;
use crate::base::event::{Cause, CircuitState, harmlessly};
use crate::mechanism::circuit::{Ejection, Ticket};
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{Deferred, Mutex};

/// Its *load*, the attempts that it has, is the number of references to it beside its set's. So whatever ends an attempt
/// releases that. Relaxed throughout: the counts stand alone, and whoever acts on a time takes the lock.
// What each pick touches comes first, beside that number.
#[repr(C)]
pub(super) struct Replica {
    pub attempts: AtomicU64,
    pub common: Arc<Common>,
    pub record: Record,
    /// Zero unless it is ejected. That changes only while the set's members are locked for writing.
    next_probe: AtomicU64,
    pub failures: AtomicU64,
    ejections: AtomicU64,
    /// When it was last ejected or readmitted.
    changed: AtomicU64,
    /// When it was last ejected, other than in a relapse.
    outage_began: AtomicU64,
    ejected: Mutex<Option<Box<Ejected>>>,
    pub name: Arc<str>,
}

pub(super) struct Ejected {
    pub ejection: Ejection,
    /// The chance that a healthy replica would have done as badly in the probes since the last that passed.
    pub doubt: f32,
}

/// Tells a replica from the others that are alive.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ReplicaId(usize);

/// A replica at one moment.
pub(crate) struct Status {
    pub name: Arc<str>,
    pub state: CircuitState,
    /// With the time since then.
    pub ejected_for: Option<(Cause, Duration)>,
    pub retry_after: Option<Duration>,
    pub in_flight: u64,
    pub attempts: u64,
    pub failures: u64,
    pub ejections: u64,
    pub latency: Option<Duration>,
}

impl Replica {
    pub fn new(name: Arc<str>, common: Arc<Common>) -> Self {
        let [attempts, next_probe, failures, ejections, changed, outage_began] = Default::default();
        let (record, ejected) = Default::default();
        Self { record, attempts, next_probe, common, failures, ejections, changed, outage_began, ejected, name }
    }

    #[inline]
    pub fn id(&self) -> ReplicaId {
        ReplicaId(std::ptr::from_ref(self).addr())
    }

    #[inline]
    pub fn load(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }

    #[inline]
    pub fn is_ejected(&self) -> bool {
        self.next_probe.load(Ordering::Relaxed) != 0
    }

    /// Whether it has been ejected or readmitted since an attempt that started then.
    pub fn has_changed_since(&self, started: Time) -> bool {
        started.as_nanos() < self.changed.load(Ordering::Relaxed)
    }

    /// Runs a step of its ejection, if it has one, and publishes when the next probe is due.
    pub fn with_ejection<R>(&self, step: impl FnOnce(&mut Ejected) -> R) -> Option<R> {
        let mut locked = self.ejected.lock();
        let ejected = locked.as_deref_mut()?;
        let result = step(ejected);
        self.next_probe.store(ejected.ejection.next_probe().as_nanos(), Ordering::Relaxed);
        Some(result)
    }

    /// A pick has come upon it while it is ejected.
    pub fn try_probe(&self, now: Time, rng: &mut fastrand::Rng) -> Option<Ticket> {
        /// A probe may cost a call, and a pick that goes elsewhere costs next to nothing.
        const PICKS_TO_A_REFUSAL: u32 = 32;
        if now.as_nanos() >= self.next_probe.load(Ordering::Relaxed) {
            return self.with_ejection(|ejected| ejected.ejection.admit(now))?;
        }
        if rng.u32(..PICKS_TO_A_REFUSAL) == 0 {
            self.with_ejection(|ejected| ejected.ejection.add_refusal());
        }
        None
    }

    pub fn eject(&self, cause: Cause, later: &mut Deferred) {
        let now = clock::soon();
        // A few stragglers can make one that has just returned look slow.
        if cause == Cause::SlowCalls || !self.has_changed_since(now.before(Ejection::RELAPSE)) {
            self.outage_began.store(now.as_nanos(), Ordering::Relaxed);
        }
        let outage_began = Time::from_nanos(self.outage_began.load(Ordering::Relaxed));
        let ejection = Ejection::new(cause, outage_began, now, &self.common.context.random);
        self.change(Some(Box::new(Ejected { ejection, doubt: 1.0 })), now);
        self.ejections.fetch_add(1, Ordering::Relaxed);
        let (replicas, replica, cause) = (self.common.name.clone(), self.name.clone(), cause.as_str());
        later.push(move || harmlessly(|| tracing::warn!(?replicas, ?replica, cause, "a replica is ejected")));
    }

    pub fn readmit(&self, later: &mut Deferred) {
        self.record.put_on_probation();
        self.change(None, clock::soon());
        let (replicas, replica) = (self.common.name.clone(), self.name.clone());
        later.push(move || harmlessly(|| tracing::info!(?replicas, ?replica, "a replica is back")));
    }

    fn change(&self, to: Option<Box<Ejected>>, now: Time) {
        let mut ejected = self.ejected.lock();
        self.next_probe.store(to.as_ref().map_or(0, |to| to.ejection.next_probe().as_nanos()), Ordering::Relaxed);
        self.changed.store(now.as_nanos(), Ordering::Relaxed);
        *ejected = to;
    }

    pub fn status(self: &Arc<Self>, now: Time) -> Status {
        let ejected = self.ejected.lock();
        let ejection = ejected.as_ref().map(|ejected| &ejected.ejection);
        Status {
            name: self.name.clone(),
            state: ejection.map_or(CircuitState::Closed, Ejection::state),
            ejected_for: ejection.map(|ejection| (ejection.cause, now.since(ejection.began))),
            retry_after: ejection.map(|ejection| ejection.next_probe().since(now)),
            in_flight: self.load() as u64,
            attempts: self.attempts.load(Ordering::Relaxed),
            failures: self.failures.load(Ordering::Relaxed),
            ejections: self.ejections.load(Ordering::Relaxed),
            latency: self.record.latency.get(),
        }
    }
}
