//! The bulkhead: a limit on the attempts that run at once.
//!
//! The [`Ledger`], under a lock, is the authority. While nobody waits, a freed slot is not returned to it but parked on
//! the stripe that it came from, where the next attempt on that thread finds it. Before the ledger refuses or queues
//! anyone it closes the stripes and takes their slots back. So a call is never refused while a slot is free, and since
//! stripes stay closed while anyone waits, nobody overtakes the queue.

mod adaptive;
mod ledger;
#[cfg(test)]
mod models;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub(crate) use adaptive::Measurement;
use ledger::Ledger;
pub(crate) use ledger::{LenderId, Slot};

use crate::clock::{self, Time};
use crate::family::State;
use crate::hub::Hub;
use crate::options::{BulkheadSettings, Options};
use crate::sync::{AtomicU64, Deferred, Mutex, Ordering, Stripe, StripeSet, Striped, WaiterId, Wakers};

/// A stripe is 0 while it is closed, and otherwise this plus the slots parked on it.
const OPEN: u64 = 1;

pub(crate) struct Slots {
    /// Acquire and release, as a semaphore: what one holder did is visible to the next.
    parked: Striped<AtomicU64>,
    locked: Mutex<Locked>,
}

struct Locked {
    ledger: Ledger,
    /// The stripes that are open.
    open: StripeSet,
}

pub(crate) enum Acquired {
    Slot(Slot),
    /// With the longest that it may wait.
    Queued(WaiterId, Duration),
    Full,
}

/// A bulkhead at one moment.
pub(crate) struct Status {
    pub limit: u32,
    pub in_flight: u64,
    pub queued: u64,
}

impl Slots {
    fn create(settings: Arc<BulkheadSettings>, parked: Striped<AtomicU64>) -> Self {
        Self { parked, locked: Mutex::new(Locked { ledger: Ledger::new(settings), open: 0 }) }
    }

    /// A slot that is parked on this stripe.
    #[inline]
    pub fn take_parked(&self, stripe: Stripe) -> Option<Slot> {
        let take = |word: u64| (word > OPEN).then(|| word - 1);
        self.parked.get(stripe).fetch_update(Ordering::Acquire, Ordering::Relaxed, take).ok().map(|_| Slot::PLAIN)
    }

    /// The slot of `lender` if that is not lent out, or a free one, or else, given a waker, a place in the queue.
    pub fn acquire(&self, lender: Option<LenderId>, waker: Option<&Waker>) -> Acquired {
        let mut wakers = Wakers::default();
        let mut locked = self.locked.lock();
        if !locked.ledger.has_free_slot() {
            self.reclaim(&mut locked);
            locked.ledger.note_blocked(clock::now, &mut wakers);
        }
        match locked.ledger.take(lender) {
            Some(slot) => Acquired::Slot(slot),
            None => waker
                .and_then(|waker| locked.ledger.enqueue(lender, waker))
                .map_or(Acquired::Full, |(id, wait)| Acquired::Queued(id, wait)),
        }
    }

    /// The waiter's slot, if it has got one.
    pub fn collect(&self, id: WaiterId, waker: &Waker) -> Option<Slot> {
        let mut spent = None;
        self.locked.lock().ledger.queue.collect(id, waker, &mut spent)
    }

    /// Leaves the queue. A slot that had just been granted is now the caller's to use or release.
    pub fn leave(&self, id: WaiterId) -> Option<Slot> {
        let mut spent = None;
        self.locked.lock().ledger.leave(id, &mut spent)
    }

    /// Frees a slot. `lent_as` is the name under which its holder has lent it, if it ever has.
    #[inline]
    pub fn release(&self, slot: Slot, lent_as: Option<LenderId>, stripe: Stripe, measurement: Option<Measurement>) {
        let park = |word: u64| (word >= OPEN).then(|| word + 1);
        let parked = slot == Slot::PLAIN
            && lent_as.is_none()
            && self.parked.get(stripe).fetch_update(Ordering::Release, Ordering::Relaxed, park).is_ok();
        if !parked {
            self.return_to_ledger(slot, lent_as, stripe, measurement);
        }
    }

    fn return_to_ledger(
        &self,
        slot: Slot,
        lent_as: Option<LenderId>,
        stripe: Stripe,
        measurement: Option<Measurement>,
    ) {
        let mut wakers = Wakers::default();
        let mut locked = self.locked.lock();
        locked.ledger.give_back(slot, lent_as, measurement, &mut wakers);
        if locked.open & self.parked.bit(stripe) == 0 && locked.ledger.take_to_park() {
            locked.open |= self.parked.bit(stripe);
            self.parked.get(stripe).store(OPEN + 1, Ordering::Release);
        }
    }

    fn reclaim(&self, locked: &mut Locked) {
        let parked = self.parked.among(std::mem::take(&mut locked.open));
        locked.ledger.unpark(parked.map(|word| word.swap(0, Ordering::Acquire) - OPEN).sum());
    }

    pub fn status(&self) -> Status {
        let mut locked = self.locked.lock();
        self.reclaim(&mut locked);
        let ledger = &locked.ledger;
        Status { limit: ledger.limit(), in_flight: ledger.taken, queued: ledger.queue.len() as u64 }
    }
}

impl State for Slots {
    type Settings = BulkheadSettings;

    fn settings(options: &Options) -> (BulkheadSettings, Option<bool>) {
        let settings = BulkheadSettings::read(options);
        let per_key = settings.per_key;
        (settings, per_key)
    }

    fn new(_: &Arc<str>, settings: Arc<BulkheadSettings>, _: &Arc<Hub>) -> Self {
        Self::create(settings, Striped::wide())
    }

    fn for_key(&self, resident: bool) -> Self {
        Self::create(
            self.locked.lock().ledger.settings.clone(),
            if resident { Striped::wide() } else { Striped::narrow() },
        )
    }

    fn configure(&self, settings: &Arc<BulkheadSettings>, later: &mut Deferred) {
        let mut wakers = Wakers::default();
        let mut locked = self.locked.lock();
        self.reclaim(&mut locked);
        locked.ledger.configure(settings.clone(), &mut wakers);
        later.wake(wakers);
    }

    fn is_idle(&self, _: Time) -> bool {
        true
    }
}
