//! A box for a full call, which each thread keeps for its next, so that a call which succeeds does not allocate.

use std::ops::{Deref, DerefMut};

use super::call::Call;
use crate::runtime::spares::Spares;

thread_local! {
    static SPARES: Spares<Option<Call>, 128> = const { Spares::new() };
}

/// Both options are `None` only while it is dropped.
pub(super) struct PooledCall(Option<Box<Option<Call>>>);

impl PooledCall {
    /// It takes a closure, so that the call is built in its place.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> Call) -> Self {
        let mut place = Spares::take(&SPARES);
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
        *place = None;
        Spares::give_back(&SPARES, place);
    }
}
