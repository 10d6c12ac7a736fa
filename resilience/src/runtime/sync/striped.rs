//! One value for each of a few stripes, each on its own cache lines, so that threads don't write to each other's.
//!
//! The first threads to ask, one for each core and a few more, each own a stripe until they end. An owner is its stripe's
//! only writer, so it counts with a plain load and store, which is several times faster than a locked instruction. Any
//! further threads share a second set of stripes.

use std::cell::Cell;
use std::sync::{Mutex, PoisonError};

use once_cell::race::OnceBox;
use once_cell::sync::Lazy;

/// The stripes that threads can own. Twice as many must fit a [`StripeSet`].
static OWNED: Lazy<usize> = Lazy::new(|| {
    let cores = std::thread::available_parallelism().map_or(8, usize::from);
    (cores + 2).next_power_of_two().min(64)
});

/// Packed, since each key's states have two, which a wider alignment would pad.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed(8))]
pub(crate) struct StripeSet(u128);

/// An even stripe has one owner, and an odd one is shared. It is good only on the thread that got it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stripe(pub usize);

const UNSET: Stripe = Stripe(usize::MAX);
const SHARED: Stripe = Stripe(1);

thread_local! {
    static CURRENT: Cell<Stripe> = const { Cell::new(UNSET) };
    static CLAIM: Claim = Claim::new();
}

impl Stripe {
    #[inline]
    pub fn current() -> Self {
        Some(CURRENT.get()).filter(|stripe| *stripe != UNSET).unwrap_or_else(Self::claim)
    }

    #[cold]
    fn claim() -> Self {
        CURRENT.set(CLAIM.try_with(|claim| claim.0).unwrap_or(SHARED));
        CURRENT.get()
    }
}

/// Frees a thread's stripe when the thread ends.
struct Claim(Stripe);

/// The owned stripes that are taken, and the threads that found none. The lock also orders one owner's writes before the
/// next one's.
static CLAIMS: Mutex<(u64, usize)> = Mutex::new((0, 0));

impl Claim {
    fn new() -> Self {
        let (taken, sharers) = &mut *CLAIMS.lock().unwrap_or_else(PoisonError::into_inner);
        let free = taken.trailing_ones() as usize;
        if free < *OWNED {
            *taken |= 1 << free;
            return Self(Stripe(2 * free));
        }
        *sharers = (*sharers + 1) % *OWNED;
        Self(Stripe(2 * *sharers + 1))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CURRENT.set(SHARED);
        if self.0.0.is_multiple_of(2) {
            CLAIMS.lock().unwrap_or_else(PoisonError::into_inner).0 &= !(1 << (self.0.0 / 2));
        }
    }
}

/// x86 fetches cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(T);

pub(crate) enum Striped<T, Single = Never> {
    /// Each stripe is allocated at its first use: most of a large configuration is idle.
    Wide(Box<[OnceBox<Padded<T>>]>),
    /// A single, shared stripe, for the many small states of keys.
    Narrow(Single),
}

/// One that may be narrow, and so has room for a value in itself.
pub(crate) type MaybeStriped<T> = Striped<T, Inline<T>>;

pub(crate) struct Inline<T>(T);

pub(crate) enum Never {}

impl<T> AsRef<T> for Inline<T> {
    #[inline]
    fn as_ref(&self) -> &T {
        &self.0
    }
}

impl<T> AsRef<T> for Never {
    fn as_ref(&self) -> &T {
        match *self {}
    }
}

impl<T: Default> MaybeStriped<T> {
    pub fn narrow() -> Self {
        Self::Narrow(Inline(T::default()))
    }
}

impl<T: Default, Single: AsRef<T>> Striped<T, Single> {
    pub fn wide() -> Self {
        let striped = Self::Wide((0..2 * *OWNED).map(|_| OnceBox::new()).collect());
        // Loom does not see a `OnceBox`, so it would take a stripe's creation for a race.
        #[cfg(test)]
        (0..2 * *OWNED).for_each(|stripe| _ = striped.get(Stripe(stripe)));
        striped
    }

    #[inline(always)]
    fn stripes(&self) -> &[OnceBox<Padded<T>>] {
        if let Self::Wide(stripes) = self { stripes } else { &[] }
    }

    /// The stripe's value, if this thread is its only writer and has used it before.
    #[inline(always)]
    pub fn owned(&self, stripe: Stripe) -> Option<&T> {
        Some(&self.stripes().get(stripe.0).filter(|_| stripe.0.is_multiple_of(2))?.get()?.0)
    }

    #[inline(always)]
    pub fn get(&self, stripe: Stripe) -> &T {
        match self {
            Self::Wide(stripes) => &stripes[stripe.0].get().unwrap_or_else(|| Self::allocate(&stripes[stripe.0])).0,
            Self::Narrow(value) => {
                std::hint::cold_path();
                value.as_ref()
            }
        }
    }

    #[cold]
    fn allocate(stripe: &OnceBox<Padded<T>>) -> &Padded<T> {
        stripe.get_or_init(Box::default)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let single = if let Self::Narrow(value) = self { Some(value.as_ref()) } else { None };
        self.stripes().iter().filter_map(|stripe| Some(&stripe.get()?.0)).chain(single)
    }

    pub fn is_in(&self, set: StripeSet, stripe: Stripe) -> bool {
        set.0 & self.bit(stripe) != 0
    }

    pub fn add_to(&self, set: &mut StripeSet, stripe: Stripe) {
        set.0 |= self.bit(stripe);
    }

    fn bit(&self, stripe: Stripe) -> u128 {
        if matches!(self, Self::Wide(_)) { 1 << stripe.0 } else { 1 }
    }

    pub fn among(&self, StripeSet(mut set): StripeSet) -> impl Iterator<Item = &T> {
        std::iter::from_fn(move || {
            let highest = set.checked_ilog2()?;
            set ^= 1 << highest;
            Some(self.get(Stripe(highest as usize)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_even_stripe_of_a_wide_value_has_an_owner() {
        let (wide, narrow) = (MaybeStriped::<u8>::wide(), MaybeStriped::<u8>::narrow());
        assert_eq!([0, 1, 2].map(|stripe| wide.owned(Stripe(stripe)).is_some()), [true, false, true]);
        assert!(narrow.owned(Stripe(0)).is_none());
    }

    #[test]
    fn a_set_has_each_stripe_once_and_all_are_one_to_a_narrow_value() {
        for (striped, members) in [(MaybeStriped::<u8>::wide(), 2), (MaybeStriped::narrow(), 1)] {
            let mut set = StripeSet::default();
            [0, 3, 3, 0].into_iter().for_each(|stripe| striped.add_to(&mut set, Stripe(stripe)));
            assert_eq!((striped.among(set).count(), striped.is_in(set, Stripe(3))), (members, true));
            assert_eq!(striped.is_in(set, Stripe(1)), members == 1);
        }
    }

    #[test]
    fn no_two_threads_own_one_stripe_however_many_come_and_go() {
        for _ in 0..3 {
            let all_are_alive = std::sync::Barrier::new(3 * *OWNED);
            let claim = || (Stripe::current().0, all_are_alive.wait()).0;
            let mut stripes = std::thread::scope(|scope| {
                let threads = Vec::from_iter((0..3 * *OWNED).map(|_| scope.spawn(claim)));
                Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
            });
            stripes.sort_unstable();
            assert!(stripes.windows(2).all(|pair| pair[0] != pair[1] || pair[0] % 2 == 1));
            stripes.dedup();
            assert!(stripes.iter().all(|stripe| *stripe < 2 * *OWNED));
            assert!(stripes.iter().filter(|stripe| *stripe % 2 == 1).count() > 1);
        }
    }
}
