//! A call's key: as it is given, and as the tables of all its states look it up.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;

use once_cell::sync::Lazy;

/// What can be a key: anything that is `AsRef<str>`, or an integer, which is the same key as its decimal text.
///
/// `Kind` is inferred. It only keeps the impls apart, since an integer might one day be `AsRef<str>`.
///
#[doc = include_str!("../../docs/keys.md")]
#[diagnostic::on_unimplemented(
    message = "a `key` must be a string or an integer, not `{Self}`",
    label = "this is neither `AsRef<str>` nor an integer",
    note = "add `.to_string()`"
)]
pub trait AsKey<Kind> {
    /// Lends the key's text.
    fn with_text<R>(&self, read: impl FnOnce(&str) -> R) -> R;
}

pub struct Text;
pub struct Integer;
pub struct BorrowedInteger;

#[diagnostic::do_not_recommend]
impl<K: AsRef<str> + ?Sized> AsKey<Text> for K {
    #[inline]
    fn with_text<R>(&self, read: impl FnOnce(&str) -> R) -> R {
        read(self.as_ref())
    }
}

#[diagnostic::do_not_recommend]
impl<K: itoa::Integer> AsKey<Integer> for K {
    #[inline]
    fn with_text<R>(&self, read: impl FnOnce(&str) -> R) -> R {
        read(itoa::Buffer::new().format(*self))
    }
}

#[diagnostic::do_not_recommend]
impl<K: itoa::Integer> AsKey<BorrowedInteger> for &K {
    #[inline]
    fn with_text<R>(&self, read: impl FnOnce(&str) -> R) -> R {
        K::with_text(self, read)
    }
}

/// Longer keys are shortened.
const LONGEST: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'a> {
    pub text: &'a str,
    pub hash: u64,
    whole: &'a str,
}

/// Holds a shortened key.
pub(crate) type Buffer = Option<[u8; LONGEST + 8]>;

impl<'a> HashedKey<'a> {
    #[inline]
    pub fn new(key: &'a str, buffer: &'a mut Buffer) -> Self {
        let text = if key.len() <= LONGEST { key } else { shorten(key, buffer.insert([0; _])) };
        Self { text, hash: Self::hash(text), whole: key }
    }

    /// `None` if the key is kept whole.
    pub fn digest(self) -> Option<Digest> {
        #[cfg(feature = "redis")]
        let digest = || Some(Digest::of(self.whole));
        #[cfg(not(feature = "redis"))]
        let digest = || None;
        if self.whole.len() > LONGEST { digest() } else { None }
    }

    #[inline]
    pub fn hash(text: &str) -> u64 {
        static SEED: Lazy<foldhash::quality::RandomState> = Lazy::new(Default::default);
        SEED.hash_one(text)
    }
}

/// What a fleet stores in place of a key, which may be a secret. All processes agree on it, as they do not on the hash that
/// shortens a key.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only a fleet reads it"))]
pub(crate) struct Digest(pub [u8; 20]);

#[cfg(feature = "redis")]
impl Digest {
    pub fn of(key: &str) -> Self {
        Self(sha1_smol::Sha1::from(key).digest().bytes())
    }
}

/// The key's start and a 128-bit secret-keyed hash, which together are longer than any key that is kept whole.
fn shorten<'a>(key: &'a str, buffer: &'a mut [u8]) -> &'a str {
    static SECRET: Lazy<RandomState> = Lazy::new(RandomState::new);
    let start = &key[..key.floor_char_boundary(LONGEST - 28)];
    let [high, low] = [0, 1].map(|half| SECRET.hash_one((half, key)));
    let mut free = &mut buffer[..];
    let _ = write!(free, "{start}#{high:016x}{low:016x}");
    let unused = free.len();
    str::from_utf8(&buffer[..buffer.len() - unused]).unwrap_or(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_kept_whole_up_to_64_bytes_and_a_longer_one_brings_its_digest_to_a_fleet() {
        for (length, is_whole) in [(1, true), (64, true), (65, false), (900, false)] {
            let (text, mut buffer) = ("k".repeat(length), None);
            let key = HashedKey::new(&text, &mut buffer);
            assert_eq!((key.text == text, key.digest().is_some()), (is_whole, !is_whole && cfg!(feature = "redis")));
        }
    }
}
