//! A map by hash that grows and shrinks one shard at a time (linear hashing), so that no step moves more than a shard.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// The mean size of a shard is kept between half of this and this.
const SHARD_SIZE: usize = 512;

type Shard<V> = HashMap<u64, V, BuildHasherDefault<Prehashed>>;

/// Passes a hash on. Its halves are swapped, since a shard's hashes all end in the same bits.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a shard's keys are `u64`s");
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash.rotate_left(32);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

pub(super) struct Index<V> {
    /// Never empty.
    shards: Vec<Shard<V>>,
    len: usize,
}

impl<V> Index<V> {
    pub fn new() -> Self {
        Self { shards: vec![Shard::default()], len: 0 }
    }

    #[inline]
    pub fn get(&self, hash: u64) -> Option<&V> {
        self.shards[shard_of(hash, self.shards.len())].get(&hash)
    }

    /// The hash must not be in the map.
    pub fn insert(&mut self, hash: u64, value: V) {
        self.len += 1;
        if self.len > self.shards.len() * SHARD_SIZE {
            self.split();
        } else if self.len < (self.shards.len() - 1) * SHARD_SIZE / 2 {
            self.merge();
        }
        self.shard_mut(hash).insert(hash, value);
    }

    /// Leaves merging to the next insertions, so that it never allocates.
    pub fn remove(&mut self, hash: u64) {
        self.len -= usize::from(self.shard_mut(hash).remove(&hash).is_some());
        if self.shard_mut(hash).is_empty() {
            *self.shard_mut(hash) = Shard::default();
        }
    }

    fn shard_mut(&mut self, hash: u64) -> &mut Shard<V> {
        let count = self.shards.len();
        &mut self.shards[shard_of(hash, count)]
    }

    fn split(&mut self) {
        let new = self.shards.len();
        let parent = &mut self.shards[parent_of(new)];
        let moved = parent.extract_if(|hash, _| shard_of(*hash, new + 1) == new).collect();
        parent.shrink_to_fit();
        self.shards.push(moved);
    }

    fn merge(&mut self) {
        let last = self.shards.pop().unwrap_or_default();
        let parent = parent_of(self.shards.len());
        self.shards[parent].extend(last);
        self.shards[parent].shrink_to_fit();
    }
}

/// The shard that the hash's low bits name, or if that does not exist yet, the one that it will be split from.
#[inline]
fn shard_of(hash: u64, count: usize) -> usize {
    let mask = count.next_power_of_two() - 1;
    let shard = hash as usize & mask;
    // Arithmetic, since a branch would go either way at random.
    shard & (mask >> u32::from(shard >= count))
}

fn parent_of(shard: usize) -> usize {
    shard - (1 << shard.ilog2())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::key::HashedKey;

    fn hashes(keys: std::ops::Range<u32>) -> impl Iterator<Item = (u64, u32)> {
        keys.map(|key| (HashedKey::hash(&key.to_string()), key))
    }

    #[test]
    fn shards_stay_small_as_it_grows_and_merge_again_with_nothing_lost() {
        let mut index = Index::new();
        for (hash, key) in hashes(0..50_000) {
            index.insert(hash, key);
            assert!(index.shard_mut(hash).len() < 3 * SHARD_SIZE);
        }
        assert!(hashes(0..50_000).all(|(hash, key)| index.get(hash) == Some(&key)));

        hashes(0..49_500).for_each(|(hash, _)| index.remove(hash));
        hashes(50_000..50_200).for_each(|(hash, key)| index.insert(hash, key));
        assert_eq!(index.shards.len(), 3);
        assert!(index.shards.iter().all(|shard| shard.capacity() < 2 * SHARD_SIZE));
        assert!(hashes(0..50_200).all(|(hash, key)| index.get(hash) == (key >= 49_500).then_some(&key)));
    }
}
