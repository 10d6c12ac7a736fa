//! A queue of waiting tasks, in order of rank and then of age, in which one that is not being polled holds up no other.
//!
//! Nothing is ever handed to a waiter, who might not be there to use it. A waiter is *called* when what it needs is free,
//! and takes that itself when it is polled. Meanwhile it is held for it, but only for [`GRACE`]. After that the waiter is
//! in no list, and if it ever comes it has its old place.
//!
//! A sleeper can be *displaced* by a call of higher priority. It is woken, and learns of that when it is polled.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::task::Waker;

use super::Wakers;
use super::line::Line;
use super::queue_lock::{Watch, Watched};
use super::rank::{Rank, WaiterId};
use crate::base::priority::Priority;
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::GRACE;

/// It allocates when it is first changed, since each key has one and few are ever used.
#[derive(Default)]
pub(crate) struct Queue(Option<Box<Waiters>>);

impl Deref for Queue {
    type Target = Waiters;

    #[inline]
    fn deref(&self) -> &Waiters {
        static NOBODY: Waiters = Waiters::new();
        self.0.as_deref().unwrap_or(&NOBODY)
    }
}

impl DerefMut for Queue {
    #[inline]
    fn deref_mut(&mut self) -> &mut Waiters {
        self.0.get_or_insert_with(|| Box::new(Waiters::new()))
    }
}

/// Each has a `need`: its tokens, or one slot.
pub(crate) struct Waiters {
    asleep: Line<Sleeper>,
    /// With the time at which each call lapses.
    called: Line<(u32, Time)>,
    /// Until each comes or leaves. They are no longer in the queue.
    displaced: BTreeSet<WaiterId>,
    /// The needs of those that are called.
    held: u64,
    /// Their [`weight`].
    called_weight: u64,
    /// The sleepers of each rank, and their weight.
    by_rank: [(usize, u64); Rank::COUNT],
    joined: u64,
    /// The oldest sleeper, if its own timer is to bring it back, and when.
    appointment: Option<(WaiterId, Time)>,
    /// How many the last roll call woke, if nobody has come since.
    unanswered: usize,
    pub(super) watch: Watch,
}

struct Sleeper {
    need: u32,
    waker: Waker,
    _runtime: Watched,
}

impl Waiters {
    const fn new() -> Self {
        Self {
            asleep: Line::new(),
            called: Line::new(),
            displaced: BTreeSet::new(),
            held: 0,
            called_weight: 0,
            by_rank: [(0, 0); Rank::COUNT],
            joined: 0,
            appointment: None,
            unanswered: 0,
            watch: Watch::NONE,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.asleep.len() + self.called.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn asleep(&self) -> usize {
        self.asleep.len()
    }

    /// The sleepers whose rank passes the test.
    pub fn asleep_of(&self, test: impl Fn(Rank) -> bool) -> usize {
        Rank::all().zip(self.by_rank).filter(|(rank, _)| test(*rank)).map(|(_, (sleepers, _))| sleepers).sum()
    }

    /// All but the patient sleepers, who have no place in a bounded queue.
    pub fn queued(&self) -> usize {
        self.len() - self.asleep_of(Rank::is_patient)
    }

    #[inline]
    pub fn held(&self) -> u64 {
        self.held
    }

    pub fn weight(&self) -> u64 {
        self.called_weight + self.by_rank.iter().map(|(_, weight)| weight).sum::<u64>()
    }

    /// The weight of those that a newcomer of this rank would stand behind.
    pub fn weight_ahead_of(&self, rank: Rank) -> u64 {
        self.called_weight + self.by_rank[..=rank.index()].iter().map(|(_, weight)| weight).sum::<u64>()
    }

    pub fn contains(&self, id: WaiterId) -> bool {
        self.asleep.contains(id) || self.called.contains(id)
    }

    /// The oldest sleeper, and its need.
    #[inline]
    pub fn oldest(&self) -> Option<(WaiterId, u32)> {
        self.asleep.first().map(|(id, sleeper)| (id, sleeper.need))
    }

    pub fn join(&mut self, rank: Rank, need: u32, waker: &Waker) -> WaiterId {
        let id = rank.place(self.joined);
        self.joined += 1;
        self.sleep(id, need, waker);
        id
    }

    fn sleep(&mut self, id: WaiterId, need: u32, waker: &Waker) {
        let (sleepers, total) = &mut self.by_rank[id.rank().index()];
        (*sleepers, *total) = (*sleepers + 1, *total + weight(need));
        self.asleep.insert(id, Sleeper { need, waker: waker.clone(), _runtime: self.watch.current_runtime() });
    }

    fn remove_sleeper(&mut self, id: WaiterId) -> Option<Sleeper> {
        let sleeper = self.asleep.remove(id)?;
        let (sleepers, total) = &mut self.by_rank[id.rank().index()];
        (*sleepers, *total) = (*sleepers - 1, *total - weight(sleeper.need));
        Some(sleeper)
    }

    /// Wakes a sleeper to take what it needs.
    pub fn call(&mut self, id: WaiterId, now: Time, wakers: &mut Wakers) {
        if let Some(Sleeper { need, waker, .. }) = self.remove_sleeper(id) {
            (self.held, self.called_weight) = (self.held + u64::from(need), self.called_weight + weight(need));
            self.called.insert(id, (need, now + GRACE));
            wakers.push(waker);
        }
    }

    /// The next sleeper to be displaced by a call of this priority, and its need: the newest of the lowest that are not
    /// patient.
    pub fn last_below(&self, priority: Priority) -> Option<(WaiterId, u32)> {
        let is_lower =
            |rank: &Rank| self.by_rank[rank.index()].0 > 0 && !rank.is_patient() && rank.priority() < priority;
        let rank = Rank::all().filter(is_lower).min_by_key(|rank| (rank.priority(), Reverse(*rank)))?;
        self.asleep.last_of(rank).map(|(id, sleeper)| (id, sleeper.need))
    }

    pub fn displace(&mut self, id: WaiterId, wakers: &mut Wakers) {
        if let Some(Sleeper { waker, .. }) = self.remove_sleeper(id) {
            self.displaced.insert(id);
            wakers.push(waker);
        }
    }

    /// If so, it has to [`leave`](Self::leave) and not [`arrive`](Self::arrive).
    pub fn is_displaced(&self, id: WaiterId) -> bool {
        self.displaced.contains(&id)
    }

    /// A waiter is being polled. If it has been called, `take` is tried, and told whether no older waiter is asleep.
    /// Unless that gives something, it sleeps on.
    pub fn arrive<T>(
        &mut self,
        (id, need): (WaiterId, u32),
        waker: &Waker,
        wakers: &mut Wakers,
        take: impl FnOnce(bool) -> Option<T>,
    ) -> Option<T> {
        if let Some(Sleeper { waker: stored, .. }) = self.asleep.get_mut(id) {
            if !stored.will_wake(waker) {
                wakers.discard(std::mem::replace(stored, waker.clone()));
            }
            return None;
        }
        self.unanswered = 0;
        self.leave(id, wakers);
        let taken = take(self.oldest().is_none_or(|(oldest, _)| id < oldest));
        if taken.is_none() {
            self.sleep(id, need, waker);
        }
        taken
    }

    pub fn leave(&mut self, id: WaiterId, wakers: &mut Wakers) {
        if let Some((need, _)) = self.called.remove(id) {
            (self.held, self.called_weight) = (self.held - u64::from(need), self.called_weight - weight(need));
        } else if let Some(Sleeper { waker, .. }) = self.remove_sleeper(id) {
            wakers.discard(waker);
        } else {
            self.displaced.remove(&id);
        }
    }

    /// Stops holding anything for those that were called and have not come.
    #[inline]
    pub fn lapse(&mut self, now: Time, wakers: &mut Wakers) {
        while let Some((id, _)) = self.called.first().filter(|(_, (_, lapses))| now >= *lapses) {
            self.leave(id, wakers);
        }
    }

    /// Has the oldest sleeper come back by `due`. It is woken to set its timer, unless it is the one being `polled` or
    /// will come in time anyway. Returns `due` if it is the one being polled.
    pub fn appoint(&mut self, due: Time, polled: Option<WaiterId>, wakers: &mut Wakers) -> Option<Time> {
        let (oldest, Sleeper { waker, .. }) = self.asleep.first()?;
        if polled != Some(oldest) {
            if self.appointment.is_some_and(|(id, time)| id == oldest && time <= due) {
                return None;
            }
            wakers.push(waker.clone());
        }
        self.appointment = Some((oldest, due));
        (polled == Some(oldest)).then_some(due)
    }

    /// When the sleepers have to be looked after, if nobody has come by then.
    #[inline]
    pub(super) fn overdue_at(&self) -> Option<Time> {
        let (oldest, _) = self.oldest()?;
        let missed = self.appointment.filter(|(id, _)| *id == oldest).map(|(_, due)| due + GRACE);
        clock::earliest(missed, self.called.first().map(|(_, (_, lapses))| *lapses))
    }

    /// Calls the oldest sleepers, and twice as many each time that none comes, so that even a long run of waiters that are
    /// not being polled is soon passed.
    pub(super) fn call_roll(&mut self, now: Time, wakers: &mut Wakers) {
        self.lapse(now, wakers);
        self.appointment = None;
        self.unanswered = self.unanswered.saturating_mul(2).clamp(2, self.asleep.len().max(2));
        for _ in 0..self.unanswered {
            let Some((id, _)) = self.oldest() else { break };
            self.call(id, now, wakers);
        }
    }
}

/// A need of 0 counts as 1, so that a bound on the sum is a bound on the queue.
pub(crate) fn weight(need: u32) -> u64 {
    need.max(1).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::sync::Standing;

    #[test]
    fn its_weight_is_that_of_the_sleepers_and_of_those_that_are_called() {
        let mut queue = Queue::default();
        let ids = [5, 0, 3].map(|need| queue.join(Standing::default().rank(), need, Waker::noop()));
        queue.call(ids[0], Time::MIN, &mut Wakers::default());
        assert_eq!((queue.weight(), queue.held()), (9, 5));
    }
}
