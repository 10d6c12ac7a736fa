//! Who holds a bulkhead's slots, who has lent one to a nested call, and who waits.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use super::adaptive::{Adaptive, Measurement};
use crate::options::BulkheadSettings;
use crate::runtime::clock::Time;
use crate::runtime::sync::{Queue, WaiterId, Wakers};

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
    pub(super) const PLAIN: Self = Self(NonZeroU64::MIN);
    /// The bulkhead wants a [`Measurement`] of the attempt.
    pub const MEASURED: Self = Self(Self::PLAIN.0.saturating_add(1));

    fn borrowed_from(self) -> Option<LenderId> {
        (self.0 > Self::MEASURED.0).then_some(LenderId(self.0))
    }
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
}

impl Nested {
    fn insert(&mut self, id: WaiterId, lender: LenderId) {
        self.lenders.insert(id, lender);
        self.by_lender.insert((lender, Some(id)));
    }

    fn remove(&mut self, id: WaiterId) {
        if let Some(lender) = self.lenders.remove(&id) {
            self.by_lender.remove(&(lender, Some(id)));
        }
    }

    fn oldest(&self, lender: LenderId) -> Option<WaiterId> {
        self.by_lender.range((lender, None)..).next().filter(|next| next.0 == lender)?.1
    }
}

pub(super) struct SlotTable {
    pub settings: Arc<BulkheadSettings>,
    /// The slots that are held or parked. It exceeds the limit only after the limit was lowered.
    pub taken: u64,
    /// Not empty only while no slot is free.
    pub queue: Queue<(), Slot>,
    /// Made when needed, since each key has a table.
    nested: Option<Box<Nested>>,
    adaptive: Option<Box<Adaptive>>,
}

impl SlotTable {
    pub fn new(settings: Arc<BulkheadSettings>) -> Self {
        let adaptive = settings.adaptive.then(|| Box::new(Adaptive::new(settings.concurrency)));
        Self { settings, taken: 0, queue: Queue::new(), nested: None, adaptive }
    }

    pub fn limit(&self) -> u32 {
        self.adaptive.as_ref().map_or(self.settings.concurrency, |adaptive| adaptive.limit())
    }

    pub fn has_free_slot(&self) -> bool {
        self.taken < self.limit().into()
    }

    pub fn take(&mut self, lender: Option<LenderId>) -> Option<Slot> {
        if let Some(lender) = lender
            && let Entry::Vacant(loan) = self.nested.get_or_insert_default().loans.entry(lender)
        {
            loan.insert(None);
            return Some(Slot(lender.0));
        }
        self.has_free_slot().then(|| {
            self.taken += 1;
            if self.adaptive.is_some() { Slot::MEASURED } else { Slot::PLAIN }
        })
    }

    /// An adaptive limit needs to see every attempt, so its slots are never parked.
    pub fn take_to_park(&mut self) -> bool {
        self.adaptive.is_none() && self.take(None).is_some()
    }

    pub fn unpark(&mut self, slots: u64) {
        self.taken -= slots;
    }

    /// Lets an adaptive limit see that a call finds no free slot. Whatever it frees goes to the waiters first.
    pub fn note_blocked(&mut self, now: impl FnOnce() -> Time, wakers: &mut Wakers) {
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.note_blocked(now());
            self.serve(wakers);
        }
    }

    /// A place in the queue, if it has room, and the longest wait.
    pub fn enqueue(&mut self, lender: Option<LenderId>, waker: &Waker) -> Option<(WaiterId, Duration)> {
        let BulkheadSettings { queue, max_wait, .. } = *self.settings;
        let room = self.adaptive.as_ref().map_or(queue, |adaptive| adaptive.queue(queue));
        if self.queue.len() >= room as usize || max_wait.is_zero() {
            return None;
        }
        let id = self.queue.join((), waker);
        if let Some(lender) = lender {
            self.nested.get_or_insert_default().insert(id, lender);
        }
        Some((id, max_wait))
    }

    /// As [`Queue::leave`].
    pub fn leave(&mut self, id: WaiterId, spent: &mut Option<Waker>) -> Option<Slot> {
        self.nested.iter_mut().for_each(|nested| nested.remove(id));
        self.queue.leave(id, spent)
    }

    fn grant(&mut self, id: WaiterId, slot: Slot, wakers: &mut Wakers) {
        self.nested.iter_mut().for_each(|nested| nested.remove(id));
        self.queue.serve(id, slot, wakers);
    }

    pub fn give_back(
        &mut self,
        mut slot: Slot,
        lent_as: Option<LenderId>,
        measurement: Option<Measurement>,
        wakers: &mut Wakers,
    ) {
        if let (Some(adaptive), Some(measurement)) = (&mut self.adaptive, measurement) {
            adaptive.observe(measurement, self.taken);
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
            if let Some(sibling) = nested.oldest(lender) {
                nested.loans.insert(lender, None);
                self.grant(sibling, slot, wakers);
            }
            return;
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

    fn serve(&mut self, wakers: &mut Wakers) {
        while let Some((id, _)) = self.queue.oldest()
            && let Some(slot) = self.take(None)
        {
            self.grant(id, slot, wakers);
        }
    }
}
