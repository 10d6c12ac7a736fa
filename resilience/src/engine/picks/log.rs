//! The replicas that one call has tried, and those that its attempts hold.

use std::sync::Weak;
use std::time::Duration;

use crate::mechanism::replicas::{Outcome, Pick, ReplicaId, ReplicaSet};
use crate::runtime::clock::{self, Time};

/// Older picks are forgotten, and so may be tried again.
const LONGEST: usize = 16;

#[derive(Default)]
pub(super) struct Log {
    /// Oldest first.
    entries: Vec<Entry>,
    /// The last attempt failed, and a healthy replica is left to try.
    pub is_covered: bool,
    /// The end of the longest hint that was passed over for another replica.
    hint_ends: Option<Time>,
}

struct Entry {
    attempt: u32,
    replica: ReplicaId,
    /// Only an address, which tells one set from another.
    set: usize,
    state: State,
}

enum State {
    Running(Pick),
    /// It has been answered, and the rest of the answer is arriving.
    Flowing(Pick),
    /// It has been counted as a failure, but still loads its replica.
    Stalled(Pick),
    /// A call nested in the attempt has picked it, and has had no answer.
    Nested(Weak<ReplicaSet>),
    Over,
}

/// The replicas of one set that a call has tried, oldest first.
#[derive(Default)]
pub(super) struct Tried {
    ids: [ReplicaId; LONGEST],
    count: usize,
}

impl Tried {
    #[inline]
    pub fn ids(&self) -> &[ReplicaId] {
        &self.ids[..self.count]
    }
}

#[inline]
pub(super) fn address(set: *const ReplicaSet) -> usize {
    set.addr()
}

impl Log {
    /// Adds those of this set, but for the picks of one attempt.
    pub fn list_tried(&self, set: usize, except: Option<u32>, tried: &mut Tried) {
        let entries = self.entries.iter().filter(|entry| entry.set == set && Some(entry.attempt) != except);
        for (id, entry) in tried.ids[tried.count..].iter_mut().zip(entries) {
            (*id, tried.count) = (entry.replica, tried.count + 1);
        }
    }

    /// Returns a pick that it has had to let go of: the attempt's last from the same set, or else the oldest.
    #[inline(never)]
    pub fn add(&mut self, attempt: u32, pick: Pick) -> Option<Pick> {
        let displaced = self.make_room(attempt, address(pick.set().as_ptr()));
        self.entries.push(Entry::running(attempt, pick));
        displaced
    }

    /// As [`add`](Self::add), for a log that is as new.
    #[inline(always)]
    pub fn begin(&mut self, attempt: u32, pick: Pick) {
        // Where the compiler sees that there is room, it builds the entry in its place.
        if self.entries.len() != self.entries.capacity() {
            self.entries.push(Entry::running(attempt, pick));
        } else {
            self.add(attempt, pick);
        }
    }

    /// A nested call has made this pick. It takes no room from the attempt's own.
    pub fn add_nested(&mut self, attempt: u32, replica: ReplicaId, set: &Weak<ReplicaSet>) {
        if self.forget_one() {
            self.entries.push(Entry {
                attempt,
                replica,
                set: address(set.as_ptr()),
                state: State::Nested(set.clone()),
            });
        }
    }

    /// A nested call has had an answer from this set, so a failure of the attempt would be none of its replicas'.
    pub fn forget_nested(&mut self, attempt: u32, set: usize) {
        let is_nested = |entry: &Entry| matches!(entry.state, State::Nested(_));
        self.entries.retain(|entry| !(entry.attempt == attempt && entry.set == set && is_nested(entry)));
    }

    fn make_room(&mut self, attempt: u32, set: usize) -> Option<Pick> {
        let mut own = self.entries.iter_mut().filter(|entry| entry.attempt == attempt && entry.set == set);
        let replaced = own.find_map(|entry| entry.state.pick().is_some().then(|| entry.end())?);
        if self.forget_one() { replaced } else { self.entries.remove(0).end() }
    }

    /// If it is full, forgets the oldest entry that holds no pick. Says whether there is room.
    fn forget_one(&mut self) -> bool {
        let oldest = || self.entries.iter().position(|entry| entry.state.pick().is_none());
        self.entries.len() < LONGEST || oldest().map(|place| self.entries.remove(place)).is_some()
    }

    /// The sets that this attempt has picked from.
    pub fn sets(&self, attempt: u32) -> impl Iterator<Item = usize> {
        self.entries.iter().filter(move |entry| entry.attempt == attempt).map(|entry| entry.set)
    }

    /// Tells the attempt's replicas how it went. If it `flows` on, they stay loaded.
    #[inline]
    pub fn settle(&mut self, attempt: u32, outcome: Outcome, flows: bool) {
        let is_answer = matches!(outcome, Outcome::Success | Outcome::PermanentError);
        for entry in self.entries.iter_mut().filter(|entry| is_answer || entry.attempt == attempt) {
            match &entry.state {
                State::Running(pick) if entry.attempt == attempt => pick.settle(outcome),
                State::Running(pick) if entry.attempt < attempt => pick.settle(Outcome::Overtaken),
                State::Running(pick) => pick.settle(Outcome::Unanswered),
                State::Flowing(pick) if outcome == Outcome::Failure => pick.settle(outcome),
                _ => {}
            }
            if flows && entry.attempt == attempt {
                entry.state = entry.end().map_or(State::Over, State::Flowing);
            } else if is_answer || outcome == Outcome::Unanswered {
                entry.state = State::Over;
            }
        }
    }

    /// Lets go of a failed attempt's replicas.
    pub fn release(&mut self, attempt: u32) {
        self.entries.iter_mut().filter(|entry| entry.attempt == attempt).for_each(|entry| entry.state = State::Over);
    }

    pub fn note_stall(&mut self, attempt: u32) {
        for entry in self.entries.iter_mut().filter(|entry| entry.attempt == attempt) {
            if let State::Running(pick) = &entry.state {
                pick.settle(Outcome::Failure);
                entry.state = entry.end().map_or(State::Over, State::Stalled);
            }
        }
    }

    /// Whether the attempt has picked, and each set that it picked from can serve the call without those it has tried.
    pub fn can_go_elsewhere(&self, attempt: u32) -> bool {
        let own = self.entries.iter().filter(|entry| entry.attempt == attempt);
        let mut sets = own.filter_map(|entry| Some((entry.set, entry.state.set()?))).peekable();
        sets.peek().is_some()
            && sets.all(|(address, set)| {
                let mut tried = Tried::default();
                self.list_tried(address, None, &mut tried);
                set.upgrade().is_some_and(|set| set.can_serve_without(tried.ids()))
            })
    }

    /// The hint that holds for the next attempt: none while it goes elsewhere, and then what is left of the longest.
    pub fn hint_after(&mut self, hint: Option<Duration>) -> Option<Duration> {
        let now = clock::now();
        self.hint_ends = self.hint_ends.filter(|ends| now < *ends).max(now.after(hint));
        self.hint_ends.filter(|_| !self.is_covered).map(|ends| ends.since(now).max(hint.unwrap_or_default()))
    }

    /// Ends every pick that has had no outcome with this one, and leaves it as new.
    #[inline(always)]
    pub fn clear(&mut self, outcome: Outcome, soon: Time) {
        while let Some(Entry { state, .. }) = self.entries.last() {
            if let State::Running(pick) = state {
                pick.settle_at(outcome, soon);
            }
            self.entries.truncate(self.entries.len() - 1);
        }
        (self.is_covered, self.hint_ends) = (false, None);
    }
}

impl Entry {
    #[inline(always)]
    fn running(attempt: u32, pick: Pick) -> Self {
        Self { attempt, replica: pick.id(), set: address(pick.set().as_ptr()), state: State::Running(pick) }
    }

    fn end(&mut self) -> Option<Pick> {
        match std::mem::replace(&mut self.state, State::Over) {
            State::Running(pick) | State::Flowing(pick) | State::Stalled(pick) => Some(pick),
            State::Nested(_) | State::Over => None,
        }
    }
}

impl State {
    fn pick(&self) -> Option<&Pick> {
        match self {
            Self::Running(pick) | Self::Flowing(pick) | Self::Stalled(pick) => Some(pick),
            Self::Nested(_) | Self::Over => None,
        }
    }

    fn set(&self) -> Option<&Weak<ReplicaSet>> {
        if let Self::Nested(set) = self { Some(set) } else { self.pick().map(Pick::set) }
    }
}
