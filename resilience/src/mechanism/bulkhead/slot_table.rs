//! Who holds a bulkhead's slots, who has lent one to a nested call, and who waits.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::adaptive::{Adaptive, Measurement};
use super::stalled::Stalled;
use crate::base::priority::Priority;
use crate::options::BulkheadSettings;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{Deferred, Queue, Rank, Standing, WaiterId, Wakers};

/// Names an attempt that lends its slot to the calls nested in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LenderId(NonZeroU64);

impl LenderId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // Relaxed: only the uniqueness of the number matters.
        Self(Slot::MEASURED.0.saturating_add(NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

/// The right to run one attempt. It is released exactly once. Every call carries one, so it is a single word: one of
/// the constants, or above them the [`LenderId`] that it is borrowed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(NonZeroU64);

impl Slot {
    pub const PLAIN: Self = Self(NonZeroU64::MIN);
    /// The bulkhead wants a [`Measurement`] of the attempt.
    pub const MEASURED: Self = Self(Self::PLAIN.0.saturating_add(1));

    fn borrowed_from(self) -> Option<LenderId> {
        (self.0 > Self::MEASURED.0).then_some(LenderId(self.0))
    }
}

/// What a bulkhead knows of an attempt.
#[derive(Clone, Copy, Default)]
pub(crate) struct Caller {
    pub standing: Standing,
    /// Tells one circuit from another.
    pub circuit: Option<NonZeroUsize>,
    /// It admits only probes. So it would refuse those who queued earlier, if their turn came now.
    pub is_down: bool,
}

/// What only nested calls need.
#[derive(Default)]
struct Nested {
    /// The slots that are lent out. A lender that ends before its borrower leaves its slot here.
    loans: BTreeMap<LenderId, Option<Slot>>,
    /// The waiters that have a lender, so that the end of a nested call need not search the queue.
    lenders: BTreeMap<WaiterId, LenderId>,
    /// Always `Some`: `None` sorts first, and so starts the range of a lender.
    by_lender: BTreeSet<(LenderId, Option<WaiterId>)>,
    /// The waiters that have been called to borrow a slot, while it is not lent out.
    offers: BTreeMap<LenderId, WaiterId>,
}

impl Nested {
    fn insert(&mut self, id: WaiterId, lender: LenderId) {
        self.lenders.insert(id, lender);
        self.by_lender.insert((lender, Some(id)));
    }

    /// Returns the waiter's lender.
    fn remove(&mut self, id: WaiterId) -> Option<LenderId> {
        let lender = self.lenders.remove(&id)?;
        self.by_lender.remove(&(lender, Some(id)));
        Some(lender)
    }

    /// The lender's waiters, oldest first.
    fn waiters(&self, lender: LenderId) -> impl Iterator<Item = WaiterId> {
        self.by_lender.range((lender, None)..).take_while(move |next| next.0 == lender).filter_map(|next| next.1)
    }

    /// The oldest of the lender's waiters that is in the queue.
    fn oldest(&self, lender: LenderId, queue: &Queue) -> Option<WaiterId> {
        self.waiters(lender).find(|id| queue.contains(*id))
    }

    fn borrow(&mut self, lender: LenderId) -> Option<Slot> {
        (!self.loans.contains_key(&lender)).then(|| {
            self.loans.insert(lender, None);
            self.offers.remove(&lender);
            Slot(lender.0)
        })
    }
}

pub(super) struct SlotTable {
    pub settings: Arc<BulkheadSettings>,
    /// The slots that are held or parked. It exceeds the limit only after the limit was lowered.
    pub taken: u64,
    /// Has sleepers only while no slot is spare.
    pub queue: Queue,
    /// The circuit of all who have joined the queue since it was empty, if they have the same.
    queued_circuit: Option<NonZeroUsize>,
    /// Made when needed, since each key has a table.
    nested: Option<Box<Nested>>,
    adaptive: Option<Box<Adaptive>>,
    /// There while any attempt is listed in it.
    pub stalled: Option<Box<Stalled>>,
}

impl SlotTable {
    pub fn new(settings: Arc<BulkheadSettings>) -> Self {
        let adaptive = settings.adaptive.then(|| Box::new(Adaptive::new(settings.concurrency)));
        Self {
            settings,
            taken: 0,
            queue: Queue::default(),
            queued_circuit: None,
            nested: None,
            adaptive,
            stalled: None,
        }
    }

    pub fn limit(&self) -> u32 {
        self.adaptive.as_ref().map_or(self.settings.concurrency, |adaptive| adaptive.limit())
    }

    /// Whether a slot is free, and not held for a waiter that has been called.
    pub fn has_spare_slot(&self) -> bool {
        self.taken + self.queue.held() < self.limit().into()
    }

    /// A slot for a newcomer, who overtakes no waiter.
    pub fn take(&mut self, lender: Option<LenderId>) -> Option<Slot> {
        let borrowed = lender.and_then(|lender| {
            let nested = self.nested.get_or_insert_default();
            nested.oldest(lender, &self.queue).is_none().then(|| nested.borrow(lender))?
        });
        borrowed.or_else(|| self.has_spare_slot().then(|| self.issue()))
    }

    fn issue(&mut self) -> Slot {
        self.taken += 1;
        if self.adaptive.is_some() { Slot::MEASURED } else { Slot::PLAIN }
    }

    pub fn take_plain(&mut self) -> Option<Slot> {
        self.adaptive.is_none().then(|| self.take(None))?
    }

    /// An adaptive limit needs to see every attempt, so its slots are never parked. Nor are they while answers count.
    pub fn take_to_park(&mut self) -> bool {
        let counts_answers = self.stalled.as_ref().is_some_and(|stalled| stalled.wants_answers());
        self.adaptive.is_none() && !counts_answers && self.take(None).is_some()
    }

    pub fn unpark(&mut self, slots: u64) {
        self.taken -= slots;
    }

    /// A call finds no spare slot. An adaptive limit may then grow, and whatever is freed goes to the waiters first.
    pub fn note_blocked(&mut self, now: impl Fn() -> Time, wakers: &mut Wakers) {
        self.adaptive.iter_mut().for_each(|adaptive| adaptive.note_blocked(now()));
        if self.queue.held() > 0 {
            self.queue.lapse(now(), wakers);
        }
        self.serve(wakers);
    }

    /// A place in the queue, if it has room or the caller is patient, and the longest wait that takes no patience.
    pub fn enqueue(
        &mut self,
        lender: Option<LenderId>,
        caller: Caller,
        waker: &Waker,
        wakers: &mut Wakers,
    ) -> Option<(WaiterId, Duration)> {
        /// An attempt that is cut takes a moment to free its slot.
        const HANDOVER: Duration = Duration::from_millis(100);
        let max_wait = self.settings.max_wait;
        let has_cut = self.cut_stalled(self.queue.asleep() + 1, wakers);
        let max_wait = if has_cut { max_wait.max(HANDOVER) } else { max_wait };
        let has_room = has_cut || (!max_wait.is_zero() && self.make_room(caller.standing, wakers));
        if !has_room && caller.standing.patience.is_none() {
            return None;
        }
        self.queued_circuit = caller.circuit.filter(|_| self.queue.is_empty() || self.queued_circuit == caller.circuit);
        let rank = self.rank(caller);
        let id = self.queue.join(rank, 1, waker);
        if let Some(lender) = lender {
            self.nested.get_or_insert_default().insert(id, lender);
        }
        Some((id, if has_room { max_wait } else { Duration::ZERO }))
    }

    /// Whether the queue has room for a call, if need be in the place of a lower one. A patient call takes no place, so
    /// it has room if it would have had.
    fn make_room(&mut self, Standing { priority, patience }: Standing, wakers: &mut Wakers) -> bool {
        let configured = self.settings.queue;
        let usual = self.adaptive.as_ref().map_or(configured, |adaptive| adaptive.queue(configured)) as usize;
        let most = if priority == Priority::High { configured as usize } else { usual };
        if patience.is_some() {
            return self.queue.asleep_of(|rank| rank.priority() >= priority) < most;
        }
        if self.queue.asleep() < usual {
            return true;
        }
        let rivals = self.queue.asleep_of(|rank| !rank.is_patient());
        if rivals >= usual
            && let Some((lower, _)) = self.queue.last_below(priority)
        {
            self.queue.displace(lower, wakers);
            return true;
        }
        rivals < most
    }

    /// Whether none of the queue can run before one of the caller's probes has passed. Those then go ahead.
    fn waits_for_probe(&self, caller: Caller) -> bool {
        caller.is_down && self.queued_circuit == caller.circuit
    }

    /// Among other circuits' calls, a probe must not be the one to get the only slot that a cut frees, and hang in it.
    fn rank(&self, caller: Caller) -> Rank {
        let rank = caller.standing.rank();
        if self.waits_for_probe(caller) {
            rank.ahead()
        } else if caller.is_down && self.stalled.as_ref().is_some_and(|stalled| !stalled.has_answers()) {
            rank.behind()
        } else {
            rank
        }
    }

    /// The sleepers that could use a slot, for all that the caller knows.
    pub fn wanted_from(&self, caller: Caller) -> usize {
        if !self.waits_for_probe(caller) {
            return self.queue.asleep();
        }
        // Patient waiters never make way for a new call, so one of them has to be the probe.
        self.queue.asleep_of(Rank::is_ahead).max(self.has_patient_waiters().into())
    }

    pub fn has_patient_waiters(&self) -> bool {
        self.queue.asleep_of(Rank::is_patient) > 0
    }

    /// A call is kept out. Warns if old attempts have just come to be what does that.
    pub fn note_if_stuck(&mut self, later: &mut Deferred) {
        if let Some(stalled) = &mut self.stalled
            && stalled.note_blocked(self.taken, clock::soon())
        {
            let bulkhead = stalled.name.clone();
            later.push(move || tracing::warn!(?bulkhead, "bulkhead is full of old attempts; set a `timeout`"));
        }
    }

    /// Cuts a stalled attempt short, if one may be and it takes that to free the `wanted` slots.
    pub fn cut_stalled(&mut self, wanted: usize, wakers: &mut Wakers) -> bool {
        self.stalled.as_mut().is_some_and(|stalled| stalled.make_room(wanted, clock::soon(), wakers))
    }

    /// A slot for a waiter that is being polled, once its turn has come, or `None` if it has been displaced.
    pub fn collect(
        &mut self,
        id: WaiterId,
        lender: Option<LenderId>,
        waker: &Waker,
        wakers: &mut Wakers,
    ) -> Poll<Option<Slot>> {
        if self.queue.is_displaced(id) {
            self.leave(id, wakers);
            return Poll::Ready(None);
        }
        let is_free = self.taken < self.limit().into();
        let turn = self.queue.arrive((id, 1), waker, wakers, |is_first| {
            let borrowed = lender.and_then(|lender| self.nested.get_or_insert_default().borrow(lender));
            (borrowed.is_some() || (is_first && is_free)).then_some(borrowed)
        });
        let slot = turn.map(|borrowed| {
            self.nested.as_mut().and_then(|nested| nested.remove(id));
            borrowed.unwrap_or_else(|| self.issue())
        });
        self.serve(wakers);
        slot.map_or(Poll::Pending, |slot| Poll::Ready(Some(slot)))
    }

    pub fn leave(&mut self, id: WaiterId, wakers: &mut Wakers) {
        self.queue.leave(id, wakers);
        if let Some(lender) = self.nested.as_mut().and_then(|nested| nested.remove(id)) {
            self.offer_loan(lender, wakers);
        }
        self.serve(wakers);
    }

    /// Calls the next of a lender's waiters, if its slot is not lent out.
    fn offer_loan(&mut self, lender: LenderId, wakers: &mut Wakers) {
        let Some(nested) = self.nested.as_mut().filter(|nested| !nested.loans.contains_key(&lender)) else { return };
        nested.offers.remove(&lender);
        if let Some(sibling) = nested.oldest(lender, &self.queue) {
            nested.offers.insert(lender, sibling);
            self.queue.call(sibling, clock::now(), wakers);
        }
    }

    /// Calls all the siblings of a waiter that did not come for its loan. The queue's own roll call would stop at the
    /// first stranger who answers, and who cannot borrow.
    fn renew_lapsed_offers(&mut self, wakers: &mut Wakers) {
        let Some(nested) = &mut self.nested else { return };
        let lapsed = Vec::from_iter(nested.offers.extract_if(.., |_, id| !self.queue.contains(*id)));
        for sibling in lapsed.into_iter().flat_map(|(lender, _)| nested.waiters(lender)) {
            self.queue.call(sibling, clock::now(), wakers);
        }
    }

    pub fn give_back(
        &mut self,
        mut slot: Slot,
        lent_as: Option<LenderId>,
        measurement: Option<Measurement>,
        wakers: &mut Wakers,
    ) {
        if let (Some(adaptive), Some(measurement)) = (&mut self.adaptive, measurement) {
            adaptive.observe(measurement, self.taken + self.queue.held());
        }
        if let Some(loan) = lent_as.and_then(|lender| self.nested.as_mut()?.loans.get_mut(&lender)) {
            *loan = Some(slot);
            return self.serve(wakers);
        }
        // A borrowed slot goes to the next call nested in the same lender, or back up the chain of lenders.
        while let (Some(lender), Some(nested)) = (slot.borrowed_from(), &mut self.nested) {
            if let Some(Some(orphan)) = nested.loans.remove(&lender) {
                slot = orphan;
                continue;
            }
            return self.offer_loan(lender, wakers);
        }
        self.taken -= 1;
        self.serve(wakers);
    }

    pub fn configure(&mut self, settings: Arc<BulkheadSettings>, wakers: &mut Wakers) {
        let adaptive = self.adaptive.take().unwrap_or_else(|| Box::new(Adaptive::new(settings.concurrency)));
        self.adaptive = settings.adaptive.then_some(adaptive);
        self.adaptive.iter_mut().for_each(|adaptive| adaptive.set_ceiling(settings.concurrency));
        self.settings = settings;
        self.serve(wakers);
    }

    /// Calls a waiter for each spare slot, and for each that waits to be borrowed.
    fn serve(&mut self, wakers: &mut Wakers) {
        if self.queue.is_empty() {
            return;
        }
        // Otherwise the queue's alarm sees to the calls that lapse.
        if self.has_spare_slot() {
            let now = clock::now();
            self.queue.lapse(now, wakers);
            while let Some((id, _)) = self.queue.oldest().filter(|_| self.has_spare_slot()) {
                self.queue.call(id, now, wakers);
            }
        }
        self.renew_lapsed_offers(wakers);
    }
}
