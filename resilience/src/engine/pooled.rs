//! A box for a full call, which each thread keeps for its next, so that a call which succeeds does not allocate.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use super::call::Call;

/// The most that a thread keeps, since calls may begin on one and end on another.
const MOST_SPARES: usize = 128;

/// A spare one is empty.
type Place = Box<Option<Call>>;

thread_local! {
    static SPARES: RefCell<Vec<Place>> = const { RefCell::new(Vec::new()) };
}

/// Both options are `None` only while it is dropped.
pub(super) struct PooledCall(Option<Place>);

impl PooledCall {
    /// It takes a closure, so that the call is built in its place.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> Call) -> Self {
        let mut place = SPARES.try_with(|spares| spares.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        place.get_or_insert_with(make);
        Self(Some(place))
    }
}

impl Deref for PooledCall {
    type Target = Call;

    #[inline]
    fn deref(&self) -> &Call {
        self.0.as_deref().and_then(Option::as_ref).expect("it has its call until it is dropped")
    }
}

impl DerefMut for PooledCall {
    #[inline]
    fn deref_mut(&mut self) -> &mut Call {
        self.0.as_deref_mut().and_then(Option::as_mut).expect("it has its call until it is dropped")
    }
}

impl Drop for PooledCall {
    #[inline]
    fn drop(&mut self) {
        let Some(mut place) = self.0.take() else { return };
        // Before the spares are borrowed, since a cancelled call runs listeners.
        *place = None;
        let _ = SPARES.try_with(|spares| {
            let spares = &mut *spares.borrow_mut();
            if spares.len() < MOST_SPARES {
                spares.push(place);
            }
        });
    }
}
