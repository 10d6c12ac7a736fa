//! The stalled attempts that hold a bulkhead's slots, and which of them is cut short when a slot is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::runtime::clock::Time;
use crate::runtime::sync::Wakers;

/// No attempt is cut before it has run this long, but for a probe that got its slot from a cut.
pub(crate) const OLD_AFTER: Duration = Duration::from_secs(30);
/// Fewer are more likely to be long jobs than a hang.
const LEAST_STALLED: u32 = 10;

/// When the attempt started, and what tells it from others that started then.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StallId(pub Time, pub NonZeroU32);

pub(super) struct Stalled {
    /// The bulkhead's, for the log.
    pub name: Arc<str>,
    attempts: BTreeSet<StallId>,
    cuttable: BTreeMap<StallId, Waker>,
    /// Those that have been told to stop, and still hold their slots.
    cut: BTreeSet<StallId>,
    /// All that have been listed since the list was last empty.
    listed: u32,
    /// `None` once an answer has come since.
    last_cut: Option<Time>,
    /// Calls are kept out by old attempts, and none may be cut.
    pub is_stuck: bool,
}

impl Stalled {
    pub fn new(name: Arc<str>) -> Self {
        let (attempts, cuttable, cut) = Default::default();
        Self { name, attempts, cuttable, cut, listed: 0, last_cut: None, is_stuck: false }
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn add(&mut self, started: Time) -> StallId {
        let id = StallId(started, NonZeroU32::MIN.saturating_add(self.listed));
        self.listed = self.listed.wrapping_add(1);
        self.attempts.insert(id);
        id
    }

    /// With a waker the attempt may be cut, and this says whether it has been.
    pub fn offer(&mut self, id: StallId, waker: Option<&Waker>, wakers: &mut Wakers) -> bool {
        self.cuttable.remove(&id).into_iter().for_each(|waker| wakers.discard(waker));
        match waker {
            Some(_) if self.cut.contains(&id) => return true,
            Some(waker) => drop(self.cuttable.insert(id, waker.clone())),
            None => drop(self.cut.remove(&id)),
        }
        false
    }

    pub fn remove(&mut self, id: StallId, wakers: &mut Wakers) {
        self.offer(id, None, wakers);
        self.attempts.remove(&id);
        self.is_stuck = false;
    }

    pub fn note_answer(&mut self) {
        (self.last_cut, self.is_stuck) = (None, false);
    }

    /// Cuts one attempt if that is allowed and those that are cut already leave some of the `wanted` slots missing. Says
    /// whether it did.
    pub fn make_room(&mut self, wanted: usize, now: Time, wakers: &mut Wakers) -> bool {
        if wanted <= self.cut.len() || self.listed < LEAST_STALLED {
            return false;
        }
        // Until an answer comes, only the attempt that got the last one's slot is cut, unless that never offers itself.
        let successor = self.cuttable.keys().next_back().filter(|id| self.last_cut.is_some_and(|last| id.0 >= last));
        let may_cut_another = self.last_cut.is_none_or(|last| now.since(last) >= 2 * OLD_AFTER);
        let youngest_old = || self.cuttable.keys().rfind(|id| now.since(id.0) >= OLD_AFTER);
        let victim = successor.or_else(|| may_cut_another.then(youngest_old)?).copied();
        let Some((id, waker)) = victim.and_then(|id| self.cuttable.remove_entry(&id)) else { return false };
        self.cut.insert(id);
        self.last_cut = Some(now);
        wakers.push(waker);
        true
    }

    /// A call finds no slot. Says whether the bulkhead has just come to be stuck.
    pub fn note_blocked(&mut self, taken: u64, now: Time) -> bool {
        let all_old = self.attempts.len() as u64 >= taken
            && self.attempts.last().is_some_and(|youngest| now.since(youngest.0) >= OLD_AFTER);
        let may_cut = self.listed >= LEAST_STALLED && !(self.cuttable.is_empty() && self.cut.is_empty());
        all_old && !may_cut && !std::mem::replace(&mut self.is_stuck, true)
    }
}
