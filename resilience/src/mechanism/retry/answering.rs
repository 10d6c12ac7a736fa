//! Which keys have answered lately, so that dead keys cannot take their retries.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

use once_cell::sync::OnceCell;

const PLACES: usize = 4_096;
/// The low bits of a place hold how many more failures it takes for its key to be forgotten.
const LIVES: u32 = 7;

/// Enough of a key's hash to tell it from most others.
#[derive(Clone, Copy)]
pub(crate) struct KeyTag(NonZeroU32);

impl KeyTag {
    #[inline]
    pub fn of(hash: u64) -> Self {
        Self(NonZeroU32::new(LIVES).unwrap_or(NonZeroU32::MIN) | hash as u32)
    }

    #[inline]
    fn place(self) -> usize {
        (self.0.get() >> 20) as usize % PLACES
    }
}

/// A key may push another out, which then has only the retries that all keys share. Relaxed: a race does no worse.
#[derive(Default)]
pub(crate) struct AnsweringKeys(OnceCell<Box<[AtomicU32]>>);

impl AnsweringKeys {
    #[inline]
    pub fn note_answer(&self, key: KeyTag) {
        let place = &self.0.get_or_init(|| (0..PLACES).map(|_| AtomicU32::new(0)).collect())[key.place()];
        // A store would take the cache line from every other thread.
        if place.load(Ordering::Relaxed) != key.0.get() {
            place.store(key.0.get(), Ordering::Relaxed);
        }
    }

    /// Says whether the key was answering until then.
    pub fn note_failure(&self, key: KeyTag) -> bool {
        let lose_a_life = |word| is_alive(word, key).then(|| word - 1);
        self.place(key)
            .is_some_and(|place| place.fetch_update(Ordering::Relaxed, Ordering::Relaxed, lose_a_life).is_ok())
    }

    pub fn contains(&self, key: KeyTag) -> bool {
        self.place(key).is_some_and(|place| is_alive(place.load(Ordering::Relaxed), key))
    }

    fn place(&self, key: KeyTag) -> Option<&AtomicU32> {
        Some(&self.0.get()?[key.place()])
    }
}

fn is_alive(word: u32, key: KeyTag) -> bool {
    word | LIVES == key.0.get() && word & LIVES > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(place: u64, rest: u64) -> KeyTag {
        KeyTag::of(place << 20 | rest << 3)
    }

    #[test]
    fn a_key_counts_as_answering_for_seven_failures() {
        let (keys, key) = (AnsweringKeys::default(), key(1, 1));
        assert!(!keys.note_failure(key));
        keys.note_answer(key);
        assert_eq!((0..20).filter(|_| keys.note_failure(key)).count(), 7);
        assert!(!keys.contains(key));
    }

    #[test]
    fn a_key_pushes_out_only_the_one_in_its_place() {
        let (keys, all) = (AnsweringKeys::default(), [key(1, 1), key(4_095, 1), key(2, 1), key(2, 2)]);
        all.into_iter().for_each(|key| keys.note_answer(key));
        assert_eq!(all.map(|key| keys.contains(key)), [true, true, false, true]);
    }
}
