//! The bulkhead: a limit on the attempts that run at once.
//!
//! The [`SlotTable`], under a lock, is the authority. While nobody waits, a freed slot is not returned to it but parked on
//! the stripe that it came from, where the next attempt on that thread finds it. Before the table refuses or queues
//! anyone it closes the stripes and takes their slots back. So a call is never refused while a slot is free, and since
//! stripes stay closed while anyone waits, no call gets past the queue.

mod adaptive;
#[cfg(test)]
mod models;
mod slot_table;
mod stalled;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Poll, Waker};
use std::time::Duration;

pub(crate) use adaptive::Measurement;
use slot_table::SlotTable;
pub(crate) use slot_table::{Caller, LenderId, Slot};
use stalled::Stalled;
pub(crate) use stalled::{OLD_AFTER, StallId};

use crate::mechanism::keyed::State;
use crate::options::{BulkheadSettings, Options};
use crate::runtime::clock::Time;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{
    AtomicU64, Deferred, HasQueue, MaybeStriped, Ordering, Queue, QueueLock, Stripe, StripeSet, WaiterId, Wakers,
};

/// A stripe is 0 while it is closed, and otherwise this plus the slots parked on it.
const OPEN: u64 = 1;

pub(crate) struct ConcurrencyLimiter {
    /// Acquire and release, as a semaphore: what one holder did is visible to the next.
    parked: MaybeStriped<AtomicU64>,
    /// Relaxed: it only spares a newcomer a look for a spare slot, before it asks in earnest.
    has_sleepers: AtomicBool,
    locked: QueueLock<Locked>,
}

struct Locked {
    table: SlotTable,
    /// The stripes that are open.
    open: StripeSet,
}

impl HasQueue for Locked {
    fn queue(&mut self) -> &mut Queue {
        &mut self.table.queue
    }
}

pub(crate) enum Acquired {
    Slot(Slot),
    /// With the longest that it may wait before it needs patience.
    Queued(WaiterId, Duration),
    Full,
}

/// A bulkhead at one moment.
pub(crate) struct Status {
    pub limit: u32,
    pub in_flight: u64,
    pub queued: u64,
    /// Old attempts keep calls out, and none may be cut short.
    pub is_stuck: bool,
}

impl ConcurrencyLimiter {
    fn create(settings: Arc<BulkheadSettings>, parked: MaybeStriped<AtomicU64>) -> Self {
        let locked = QueueLock::new(Locked { table: SlotTable::new(settings), open: StripeSet::default() });
        Self { parked, has_sleepers: AtomicBool::new(false), locked }
    }

    /// A slot that is parked on this stripe.
    #[inline]
    pub fn take_parked(&self, stripe: Stripe) -> Option<Slot> {
        let take = |word: u64| (word > OPEN).then(|| word - 1);
        self.parked.get(stripe).fetch_update(Ordering::Acquire, Ordering::Relaxed, take).ok().map(|_| Slot::PLAIN)
    }

    /// A slot that is free for anyone to take, and needs no measurement.
    #[cold]
    pub fn take_spare(&self) -> Option<Slot> {
        (!self.has_sleepers.load(Ordering::Relaxed)).then(|| self.locked.lock().table.take_plain())?
    }

    /// The slot of `lender` if that is not lent out, or a free one, or else, given a waker, a place in the queue.
    pub fn acquire(
        &self,
        lender: Option<LenderId>,
        caller: Caller,
        waker: Option<&Waker>,
        now: impl Fn() -> Time,
    ) -> Acquired {
        let mut later = Deferred::default();
        self.update(&mut Wakers::default(), |locked, wakers| {
            if !locked.table.has_spare_slot() {
                self.reclaim(locked);
                locked.table.note_blocked(now, wakers);
            }
            if let Some(slot) = locked.table.take(lender) {
                return Acquired::Slot(slot);
            }
            let place = waker.and_then(|waker| locked.table.enqueue(lender, caller, waker, wakers));
            locked.table.note_if_stuck(&mut later);
            place.map_or(Acquired::Full, |(id, max_wait)| Acquired::Queued(id, max_wait))
        })
    }

    /// Takes a waiter's slot once its turn has come. `None` if a higher call has taken its place.
    pub fn collect(&self, id: WaiterId, lender: Option<LenderId>, waker: &Waker) -> Poll<Option<Slot>> {
        self.update(&mut Wakers::default(), |locked, wakers| {
            // Stripes are open only while nobody sleeps, so this waiter has been called, and may have come late.
            self.reclaim(locked);
            locked.table.collect(id, lender, waker, wakers)
        })
    }

    pub fn leave(&self, id: WaiterId) {
        self.update(&mut Wakers::default(), |locked, wakers| locked.table.leave(id, wakers));
    }

    /// Lists an attempt that holds a slot and has stalled or `is_rerun`, until it is [unlisted](Self::unlist).
    pub fn list_stalled(&self, started: Time, is_rerun: bool, name: &Arc<str>) -> StallId {
        self.locked
            .lock()
            .table
            .stalled
            .get_or_insert_with(|| Box::new(Stalled::new(name.clone())))
            .add(started, is_rerun)
    }

    /// Whether the retry of an attempt that was cut may ask for a slot.
    pub fn has_room_for_rerun(&self) -> bool {
        let table = &self.locked.lock().table;
        table.stalled.as_ref().is_none_or(|stalled| stalled.has_room_for_rerun(table.limit()))
    }

    /// With a waker, the stalled attempt may be cut short, and this says whether it has been.
    pub fn offer(&self, id: StallId, caller: Caller, waker: Option<&Waker>) -> bool {
        let mut later = Deferred::default();
        self.update(&mut Wakers::default(), |Locked { table, .. }, wakers| {
            let is_cut = table.stalled.as_mut().is_some_and(|stalled| stalled.offer(id, waker, wakers));
            table.cut_stalled(table.wanted_from(caller), wakers);
            if table.has_patient_waiters() {
                table.note_if_stuck(&mut later);
            }
            is_cut
        })
    }

    #[cold]
    pub fn unlist(&self, id: StallId) {
        self.update(&mut Wakers::default(), |Locked { table, .. }, wakers| {
            table.stalled.iter_mut().for_each(|stalled| stalled.remove(id, wakers));
            table.stalled.take_if(|stalled| stalled.is_empty());
        });
    }

    /// Frees a slot that has never been lent, if that needs no lock.
    #[inline]
    pub fn park(&self, slot: Slot, stripe: Stripe) -> bool {
        let park = |word: u64| (word >= OPEN).then(|| word + 1);
        slot == Slot::PLAIN && self.parked.get(stripe).fetch_update(Ordering::Release, Ordering::Relaxed, park).is_ok()
    }

    /// Frees a slot. `lent_as` is the name under which its holder has lent it, if it ever has.
    pub fn release(
        &self,
        slot: Slot,
        lent_as: Option<LenderId>,
        stripe: Stripe,
        answered: bool,
        measurement: Option<Measurement>,
    ) {
        if lent_as.is_none() && self.park(slot, stripe) {
            return;
        }
        self.update(&mut Wakers::default(), |locked, wakers| {
            locked.table.stalled.iter_mut().filter(|_| answered).for_each(|stalled| stalled.note_answer());
            locked.table.give_back(slot, lent_as, measurement, wakers);
            if !self.parked.is_in(locked.open, stripe) && locked.table.take_to_park() {
                self.parked.add_to(&mut locked.open, stripe);
                self.parked.get(stripe).store(OPEN + 1, Ordering::Release);
            }
        });
    }

    #[inline]
    fn update<R>(&self, wakers: &mut Wakers, step: impl FnOnce(&mut Locked, &mut Wakers) -> R) -> R {
        let mut locked = self.locked.lock();
        let result = step(&mut locked, wakers);
        self.locked.keep_watch(locked.queue(), wakers);
        let has_sleepers = locked.queue().asleep() > 0;
        if self.has_sleepers.load(Ordering::Relaxed) != has_sleepers {
            self.has_sleepers.store(has_sleepers, Ordering::Relaxed);
        }
        result
    }

    fn reclaim(&self, locked: &mut Locked) {
        let parked = self.parked.among(std::mem::take(&mut locked.open));
        locked.table.unpark(parked.map(|word| word.swap(0, Ordering::Acquire) - OPEN).sum());
    }

    pub fn status(&self) -> Status {
        let locked = &mut self.locked.lock();
        self.reclaim(locked);
        let table = &locked.table;
        let is_stuck = table.stalled.as_ref().is_some_and(|stalled| stalled.is_stuck);
        Status { limit: table.limit(), in_flight: table.taken, queued: table.queue.queued() as u64, is_stuck }
    }
}

impl State for ConcurrencyLimiter {
    type Settings = BulkheadSettings;

    fn settings(options: &Options) -> (BulkheadSettings, Option<bool>) {
        let settings = BulkheadSettings::read(options);
        let per_key = settings.per_key;
        (settings, per_key)
    }

    fn new(_: &Arc<str>, settings: Arc<BulkheadSettings>, _: &Arc<RegistryContext>) -> Self {
        Self::create(settings, MaybeStriped::wide())
    }

    fn for_key(&self, pinned: bool) -> Self {
        Self::create(
            self.locked.lock().table.settings.clone(),
            if pinned { MaybeStriped::wide() } else { MaybeStriped::narrow() },
        )
    }

    /// Past calls hold no slots.
    fn copy_for_key(&self, pinned: bool) -> Self {
        self.for_key(pinned)
    }

    fn configure(&self, settings: &Arc<BulkheadSettings>, later: &mut Deferred) {
        let mut wakers = Wakers::default();
        self.update(&mut wakers, |locked, wakers| {
            self.reclaim(locked);
            locked.table.configure(settings.clone(), wakers);
        });
        later.wake(wakers);
    }

    fn is_idle(&self, _: Time) -> bool {
        true
    }

    fn is_as_new(&self, _: Time) -> bool {
        let table = &self.locked.lock().table;
        table.limit() == table.settings.concurrency
    }
}
