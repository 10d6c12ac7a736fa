//! The stalled attempts that hold a bulkhead's slots, and which of them is cut short when a slot is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::runtime::clock::Time;
use crate::runtime::sync::Wakers;

/// No attempt is cut before it has run this long, but for a probe.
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
    /// The retries of attempts that were cut. They are listed from their start.
    reruns: BTreeSet<StallId>,
    /// All that have been listed since the list was last empty.
    listed: u32,
    /// Each answer pays for one cut.
    answers: usize,
    /// `None` once an answer has come since.
    last_cut: Option<Time>,
    /// Calls are kept out by old attempts, and none may be cut.
    pub is_stuck: bool,
}

impl Stalled {
    pub fn new(name: Arc<str>) -> Self {
        let (attempts, cuttable, cut, reruns) = Default::default();
        Self { name, attempts, cuttable, cut, reruns, listed: 0, answers: 0, last_cut: None, is_stuck: false }
    }

    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub fn add(&mut self, started: Time, is_rerun: bool) -> StallId {
        let id = StallId(started, NonZeroU32::MIN.saturating_add(self.listed));
        self.listed = self.listed.wrapping_add(1);
        self.attempts.insert(id);
        self.reruns.extend(is_rerun.then_some(id));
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
        self.reruns.remove(&id);
        self.is_stuck = false;
    }

    /// Reruns are slow to be cut again, so while others stall they get a tenth of the slots. With more, what was cut to
    /// make room would take the room back.
    pub fn has_room_for_rerun(&self, limit: u32) -> bool {
        self.reruns.len() < limit.div_ceil(10) as usize || self.reruns.len() == self.attempts.len()
    }

    pub fn has_answers(&self) -> bool {
        self.answers > 0
    }

    /// Whether another answer would allow another cut.
    pub fn wants_answers(&self) -> bool {
        self.answers < self.attempts.len()
    }

    pub fn note_answer(&mut self) {
        self.answers += usize::from(self.wants_answers());
        (self.last_cut, self.is_stuck) = (None, false);
    }

    /// Cuts one attempt if that is allowed and those that are cut already leave some of the `wanted` slots missing. Says
    /// whether it did.
    pub fn make_room(&mut self, wanted: usize, now: Time, wakers: &mut Wakers) -> bool {
        if wanted <= self.cut.len() || self.listed < LEAST_STALLED {
            return false;
        }
        // With no answer to pay, only the attempt that got the last one's slot is cut, unless that never offers itself.
        let successor = self.cuttable.keys().next_back().filter(|id| self.last_cut.is_some_and(|last| id.0 >= last));
        let may_cut_another = self.has_answers() || self.last_cut.is_none_or(|last| now.since(last) >= 2 * OLD_AFTER);
        let youngest_old = || self.cuttable.keys().rfind(|id| now.since(id.0) >= OLD_AFTER);
        // The probes of a dead circuit would fill a shared bulkhead again faster than they grow old.
        let probe = || self.cuttable.keys().next().filter(|_| self.has_answers());
        let victim = successor.or_else(|| may_cut_another.then(youngest_old)?).or_else(probe).copied();
        let Some((id, waker)) = victim.and_then(|id| self.cuttable.remove_entry(&id)) else { return false };
        self.cut.insert(id);
        (self.last_cut, self.answers) = (Some(now), self.answers.saturating_sub(1));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::at;

    /// This many attempts, which began one in each millisecond.
    fn stalled(count: u64, are_cuttable: bool) -> Stalled {
        let mut stalled = Stalled::new("slots".into());
        for started in 0..count {
            let id = stalled.add(at(started), false);
            stalled.offer(id, are_cuttable.then_some(Waker::noop()), &mut Wakers::default());
        }
        stalled
    }

    fn cut_one(stalled: &mut Stalled, millis: u64) -> bool {
        stalled.make_room(usize::MAX, at(millis), &mut Wakers::default())
    }

    #[test]
    fn of_ten_or_more_the_youngest_old_one_is_cut_and_with_no_answer_the_next_only_after_a_minute() {
        assert!(!cut_one(&mut stalled(9, true), 40_000));
        let mut stalled = stalled(10, true);
        assert_eq!(
            [29_999, 30_004, 90_003, 90_004].map(|millis| cut_one(&mut stalled, millis)),
            [false, true, false, true]
        );
        assert!(stalled.cut.iter().map(|id| id.0).eq([at(4), at(9)]));
    }

    #[test]
    fn each_answer_pays_for_one_cut_and_no_more_are_saved_than_there_are_attempts() {
        let mut stalled = stalled(10, true);
        (0..9).for_each(|_| stalled.note_answer());
        assert!(stalled.wants_answers());
        (0..5).for_each(|_| stalled.note_answer());
        assert!(!stalled.wants_answers());
        assert!((0..10).all(|_| stalled.has_answers() && cut_one(&mut stalled, 1_000)));
        assert!(!stalled.has_answers());
    }

    #[test]
    fn it_is_stuck_once_all_the_slots_are_held_by_old_attempts_that_may_not_be_cut() {
        let is_stuck =
            |count, are_cuttable, taken, millis| stalled(count, are_cuttable).note_blocked(taken, at(millis));
        assert!(is_stuck(10, false, 10, 30_009) && is_stuck(9, true, 9, 30_009));
        assert!(
            !is_stuck(10, false, 10, 30_008) && !is_stuck(10, false, 11, 30_009) && !is_stuck(10, true, 10, 30_009)
        );
    }

    #[test]
    fn it_is_empty_once_its_last_attempt_has_gone() {
        let mut stalled = stalled(0, false);
        let id = stalled.add(at(0), false);
        assert!(!stalled.is_empty());
        stalled.remove(id, &mut Wakers::default());
        assert!(stalled.is_empty());
    }
}
