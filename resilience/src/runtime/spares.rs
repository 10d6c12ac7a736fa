//! Boxes that each thread keeps for its next calls, so that a call which succeeds does not allocate.

use std::cell::{Cell, RefCell};
use std::thread::LocalKey;

/// A thread keeps no more than `MOST`, since calls may begin on one and end on another.
pub(crate) struct Spares<T, const MOST: usize> {
    latest: Cell<Option<Box<T>>>,
    earlier: RefCell<Vec<Box<T>>>,
}

impl<T: Default, const MOST: usize> Spares<T, MOST> {
    pub const fn new() -> Self {
        Self { latest: Cell::new(None), earlier: RefCell::new(Vec::new()) }
    }

    #[inline(always)]
    pub fn take(spares: &'static LocalKey<Self>) -> Box<T> {
        spares.try_with(|spares| spares.latest.take()).ok().flatten().unwrap_or_else(|| Self::take_earlier(spares))
    }

    #[inline(never)]
    fn take_earlier(spares: &'static LocalKey<Self>) -> Box<T> {
        spares.try_with(|spares| spares.earlier.borrow_mut().pop()).ok().flatten().unwrap_or_default()
    }

    /// It must be as new.
    #[inline(always)]
    pub fn give_back(spares: &'static LocalKey<Self>, spare: Box<T>) {
        let mut spare = Some(spare);
        let _ = spares.try_with(|spares| spare = spares.latest.replace(spare.take()));
        if let Some(earlier) = spare {
            Self::keep_earlier(spares, earlier);
        }
    }

    #[inline(never)]
    fn keep_earlier(spares: &'static LocalKey<Self>, spare: Box<T>) {
        let _ = spares.try_with(|spares| {
            let earlier = &mut *spares.earlier.borrow_mut();
            if earlier.len() + 1 < MOST {
                earlier.push(spare);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    thread_local! {
        static SPARES: Spares<u32, 4> = const { Spares::new() };
    }

    #[test]
    fn a_thread_keeps_its_latest_box_and_no_more_than_the_most() {
        (1..=9).for_each(|mark| Spares::give_back(&SPARES, Box::new(mark)));
        assert_eq!([(); 5].map(|()| *Spares::take(&SPARES)), [9, 3, 2, 1, 0]);
    }
}
