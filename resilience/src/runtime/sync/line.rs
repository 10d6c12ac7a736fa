//! A map by place in a queue. Most waiters join at the back and leave at the front, which takes no search.

use std::collections::{BTreeMap, VecDeque};

use super::rank::{Rank, WaiterId};

/// The room that it keeps after a burst.
const RESERVE: usize = 64;

pub(super) struct Line<V> {
    /// Of one rank, and sorted. One who leaves from the middle leaves a gap, but there is none at either end.
    in_order: VecDeque<(WaiterId, Option<V>)>,
    gaps: usize,
    /// Those that could not go at the back.
    others: BTreeMap<WaiterId, V>,
}

impl<V> Line<V> {
    pub const fn new() -> Self {
        Self { in_order: VecDeque::new(), gaps: 0, others: BTreeMap::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.in_order.len() - self.gaps + self.others.len()
    }

    #[inline]
    pub fn first(&self) -> Option<(WaiterId, &V)> {
        let front = self.in_order.front().and_then(|(id, value)| Some((*id, value.as_ref()?)));
        if self.others.is_empty() {
            return front;
        }
        self.others.first_key_value().map(|(id, value)| (*id, value)).into_iter().chain(front).min_by_key(|(id, _)| *id)
    }

    pub fn last_of(&self, rank: Rank) -> Option<(WaiterId, &V)> {
        let back = self.in_order.back().filter(|(id, _)| id.rank() == rank);
        let other = self.others.range(rank.places()).next_back().map(|(id, value)| (*id, value));
        back.and_then(|(id, value)| Some((*id, value.as_ref()?))).into_iter().chain(other).max_by_key(|(id, _)| *id)
    }

    pub fn contains(&self, id: WaiterId) -> bool {
        self.position(id).is_some() || self.others.contains_key(&id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: WaiterId) -> Option<&mut V> {
        match self.position(id) {
            Some(position) => self.in_order[position].1.as_mut(),
            None => self.others.get_mut(&id),
        }
    }

    /// The place must be vacant.
    #[inline]
    pub fn insert(&mut self, id: WaiterId, value: V) {
        if self.in_order.back().is_none_or(|(last, _)| *last < id && last.rank() == id.rank()) {
            self.in_order.push_back((id, Some(value)));
        } else {
            self.others.insert(id, value);
        }
    }

    #[inline]
    pub fn remove(&mut self, id: WaiterId) -> Option<V> {
        let Some(position) = self.position(id) else { return self.others.remove(&id) };
        let value = if position == 0 { self.in_order.pop_front()?.1 } else { self.in_order[position].1.take() };
        self.gaps += usize::from(position > 0);
        if self.gaps > 0 {
            self.close_gaps();
        }
        if self.in_order.capacity() > RESERVE.max(4 * self.in_order.len()) {
            self.in_order.shrink_to(RESERVE.max(2 * self.in_order.len()));
        }
        value
    }

    fn close_gaps(&mut self) {
        let is_gap = |(_, value): &mut (WaiterId, Option<V>)| value.is_none();
        while self.in_order.pop_front_if(is_gap).or_else(|| self.in_order.pop_back_if(is_gap)).is_some() {
            self.gaps -= 1;
        }
        if 2 * self.gaps > self.in_order.len() {
            self.in_order.retain(|(_, value)| value.is_some());
            self.gaps = 0;
        }
    }

    #[inline]
    fn position(&self, id: WaiterId) -> Option<usize> {
        let first = self.in_order.front().map(|(first, _)| *first).filter(|first| *first <= id)?;
        if first == id {
            return Some(0);
        }
        let position = self.in_order.binary_search_by_key(&id, |(id, _)| *id).ok();
        position.filter(|position| self.in_order[*position].1.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_does_what_a_plain_map_does_and_keeps_little_room() {
        let ranks = Vec::from_iter(Rank::all().take(3));
        for seed in 0..50 {
            let (mut line, mut map, mut rng) = (Line::new(), BTreeMap::new(), fastrand::Rng::with_seed(seed));
            let mut ids = Vec::new();
            for step in 0..2_000 {
                if step < 1_000 && rng.u8(..4) > 0 {
                    ids.push(ranks[if rng.u8(..10) == 0 { rng.usize(..3) } else { 1 }].place(step));
                }
                let newest = ids.last().filter(|id| !map.contains_key(*id));
                let chosen = [map.keys().next(), rng.choice(&ids), rng.choice(map.keys())][rng.usize(..3)];
                let Some(id) = newest.filter(|_| step < 1_000).or(chosen).copied() else { continue };
                assert_eq!((line.contains(id), line.get_mut(id)), (map.contains_key(&id), map.get_mut(&id)));
                let removed = map.remove(&id);
                assert_eq!(line.remove(id), removed);
                if removed.is_none() && step < 1_000 {
                    line.insert(id, step);
                    map.insert(id, step);
                }
                let last_of = |rank: Rank| map.range(rank.places()).next_back().map(|(id, value)| (*id, value));
                assert!(ranks.iter().all(|rank| line.last_of(*rank) == last_of(*rank)));
                assert_eq!(
                    (line.len(), line.first()),
                    (map.len(), map.first_key_value().map(|(id, step)| (*id, step)))
                );
                assert!(line.in_order.capacity() <= RESERVE.max(8 * line.len()));
            }
        }
    }
}
