//! The one state that keys share when the table has no room, and what keeps them to their limits when it has again.
//!
//! A key never uses two states at once: it stays here while it has a call in flight. Its own state then starts as a copy
//! of this one, so that it gets no fresh tokens and escapes no break.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use super::State;
use crate::runtime::clock;
use crate::runtime::sync::Mutex;

pub(super) struct Overflow<S> {
    pub state: S,
    guests: Mutex<Guests>,
}

#[derive(Default)]
struct Guests {
    /// The calls in flight, by their key's hash.
    in_flight: BTreeMap<u64, usize>,
    /// The keys that have come since the state was last found idle. A part of each hash bounds the set, at the price that
    /// a key is now and then taken for another.
    recent: BTreeSet<u16>,
}

/// One call's use of the overflow.
pub(crate) struct Guest<S> {
    overflow: Arc<Overflow<S>>,
    hash: u64,
}

impl<S: State> Overflow<S> {
    pub fn new(state: S) -> Self {
        Self { state, guests: Mutex::default() }
    }

    pub fn admit(self: &Arc<Self>, hash: u64) -> Arc<Guest<S>> {
        let mut guests = self.guests.lock();
        *guests.in_flight.entry(hash).or_default() += 1;
        guests.recent.insert(hash as u16);
        Arc::new(Guest { overflow: self.clone(), hash })
    }

    pub fn is_used_by(&self, hash: u64) -> bool {
        self.guests.lock().in_flight.contains_key(&hash)
    }

    /// Whether the state may hold something of this key's that must not be forgotten.
    pub fn remembers(&self, hash: u64) -> bool {
        let mut guests = self.guests.lock();
        if !guests.recent.is_empty() && guests.in_flight.is_empty() && self.state.is_idle(clock::now()) {
            guests.recent.clear();
        }
        guests.recent.contains(&(hash as u16))
    }
}

impl<S> Deref for Guest<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.overflow.state
    }
}

impl<S> Drop for Guest<S> {
    fn drop(&mut self) {
        let in_flight = &mut self.overflow.guests.lock().in_flight;
        if let Some(calls) = in_flight.remove(&self.hash).filter(|calls| *calls > 1) {
            in_flight.insert(self.hash, calls - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::bulkhead::ConcurrencyLimiter;
    use crate::mechanism::fixtures::{alone, defaults};
    use crate::options::Group;

    #[test]
    fn a_key_is_a_guest_until_its_last_call_ends_and_is_remembered_until_the_state_is_idle() {
        alone(|| {
            let (settings, _) = ConcurrencyLimiter::settings(&defaults(Group::Bulkhead));
            let overflow =
                Arc::new(Overflow::new(ConcurrencyLimiter::new(&"slots".into(), settings.into(), &Arc::default())));
            let mut calls = vec![overflow.admit(7), overflow.admit(7)];
            for is_left in [true, false] {
                calls.pop();
                assert_eq!(
                    [overflow.is_used_by(7), overflow.remembers(7), overflow.remembers(8)],
                    [is_left, is_left, false]
                );
            }
        });
    }
}
