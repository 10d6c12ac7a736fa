//! One value for each of a few stripes, each on its own cache lines, so that threads don't write to each other's.

use std::sync::atomic::{AtomicUsize, Ordering};

use once_cell::sync::{Lazy, OnceCell};
use thread_local::ThreadLocal;

/// A stripe for each core and for the main thread, so that workers have their own. At most 64, which fit a bit set.
static WIDTH: Lazy<usize> = Lazy::new(|| {
    let cores = std::thread::available_parallelism().map_or(8, usize::from);
    (cores + 1).next_power_of_two().min(64)
});

/// A thread's stripe. Sharing one is slower, never wrong.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stripe(pub usize);

impl Stripe {
    pub fn of_this_thread() -> Self {
        // A new thread inherits the entry of one that has ended, which keeps the live ones dense.
        static STRIPES: ThreadLocal<usize> = ThreadLocal::new();
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        // Relaxed: only the uniqueness of the number matters.
        Self(*STRIPES.get_or(|| NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

/// x86 fetches cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

pub(crate) struct Striped<T> {
    /// Allocated at first use: most of a large configuration is idle.
    stripes: OnceCell<Box<[Padded<T>]>>,
    /// Stands in for the stripes where there is only one.
    single: T,
    /// The number of stripes, a power of two, less one.
    mask: usize,
}

impl<T: Default> Striped<T> {
    pub fn wide() -> Self {
        let striped = Self { mask: *WIDTH - 1, ..Self::narrow() };
        // Loom does not see the `OnceCell`, so it would take the stripes' creation for a race.
        #[cfg(test)]
        striped.get(Stripe(0));
        striped
    }

    /// A single stripe, for the many small states of keys.
    pub fn narrow() -> Self {
        Self { stripes: OnceCell::new(), single: T::default(), mask: 0 }
    }

    #[inline]
    pub fn get(&self, stripe: Stripe) -> &T {
        match self.stripes.get().and_then(|stripes| stripes.get(stripe.0 & self.mask)) {
            Some(padded) => &padded.0,
            None if self.mask == 0 => &self.single,
            None => self.allocate(stripe),
        }
    }

    #[cold]
    fn allocate(&self, stripe: Stripe) -> &T {
        &self.stripes.get_or_init(|| (0..=self.mask).map(|_| Padded::default()).collect())[stripe.0 & self.mask].0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.stripes.get().into_iter().flatten().map(|padded| &padded.0).chain([&self.single])
    }

    /// The stripe, as a member of a bit set.
    pub fn bit(&self, stripe: Stripe) -> u64 {
        1 << (stripe.0 & self.mask)
    }

    /// The stripes in a bit set.
    pub fn among(&self, mut bits: u64) -> impl Iterator<Item = &T> {
        std::iter::from_fn(move || {
            let highest = bits.checked_ilog2()?;
            bits ^= 1 << highest;
            Some(self.get(Stripe(highest as usize)))
        })
    }
}
