//! Alarms that cost almost nothing and need no runtime, but ring only when some call comes by to look at them.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

use crate::runtime::clock::Time;
use crate::runtime::sync::{Stripe, Striped, Wakers};

const BETWEEN_ROUNDS: Duration = Duration::from_millis(100);
/// The room that a stripe keeps for alarms when it has none.
const RESERVE: usize = 256;

/// What a stripe's first alarm holds in place of a time.
const FREE: u64 = 0;
const RUNG: u64 = u64::MAX;

pub(crate) struct LazyAlarms {
    stripes: Striped<Alarms>,
    /// Relaxed: two rounds at once do no harm.
    last_round: AtomicU64,
}

/// A stripe's first alarm is set without a lock, if the same task had it last. Only the stripe's owner takes it, and
/// whoever has it frees it with release ordering, on any thread.
#[derive(Default)]
struct Alarms {
    first: AtomicU64,
    /// The addresses in `first_waker`, which cannot be reused while that is kept.
    first_waker_id: [AtomicUsize; 2],
    locked: Mutex<Locked>,
}

#[derive(Default)]
struct Locked {
    first_waker: Option<Waker>,
    /// Each has its time until it has rung.
    others: Slab<(Option<Time>, Waker)>,
}

/// It must be cancelled, even if it has rung.
#[derive(Clone, Copy)]
pub(crate) struct LazyAlarm {
    stripe: u16,
    is_first: bool,
    key: u32,
}

impl Default for LazyAlarms {
    fn default() -> Self {
        Self { stripes: Striped::wide(), last_round: AtomicU64::new(0) }
    }
}

impl LazyAlarms {
    #[inline]
    pub fn set(&self, time: Time, waker: &Waker) -> LazyAlarm {
        let stripe = Stripe::current();
        let key = match self.stripes.owned(stripe).filter(|alarms| alarms.first.load(Ordering::Acquire) == FREE) {
            Some(alarms) => {
                alarms.set_first_waker(waker);
                alarms.first.store(time.as_nanos(), Ordering::Release);
                None
            }
            None => Some(self.stripes.get(stripe).add(time, waker)),
        };
        LazyAlarm { stripe: stripe.0 as u16, is_first: key.is_none(), key: key.unwrap_or(0) }
    }

    /// If not, `waker` is the one to wake.
    pub fn has_rung(&self, alarm: LazyAlarm, waker: Option<&Waker>) -> bool {
        let alarms = self.stripes.get(Stripe(alarm.stripe.into()));
        if alarm.is_first {
            waker.into_iter().for_each(|waker| alarms.set_first_waker(waker));
            return alarms.first.load(Ordering::Relaxed) == RUNG;
        }
        #[expect(clippy::needless_late_init, reason = "the waker must be dropped after the lock")]
        let _replaced;
        let (time, stored) = &mut alarms.lock().others[alarm.key as usize];
        _replaced =
            waker.filter(|waker| !stored.will_wake(waker)).map(|waker| std::mem::replace(stored, waker.clone()));
        time.is_none()
    }

    #[inline]
    pub fn cancel(&self, alarm: LazyAlarm) {
        let alarms = self.stripes.get(Stripe(alarm.stripe.into()));
        if alarm.is_first { alarms.first.store(FREE, Ordering::Release) } else { alarms.remove(alarm.key) }
    }

    /// Rings the alarms that are due, unless that was done a moment ago.
    #[inline]
    pub fn ring_due(&self, now: Time) {
        // Wrapping, since calls may be on different clocks.
        if now.as_nanos().wrapping_sub(self.last_round.load(Ordering::Relaxed)) >= BETWEEN_ROUNDS.as_nanos() as u64 {
            self.make_round(now);
        }
    }

    #[cold]
    fn make_round(&self, now: Time) {
        self.last_round.store(now.as_nanos(), Ordering::Relaxed);
        for alarms in self.stripes.iter() {
            let mut wakers = Wakers::default();
            let Locked { first_waker, others } = &mut *alarms.lock();
            let ring = |time| (time != FREE && time <= now.as_nanos()).then_some(RUNG);
            if alarms.first.fetch_update(Ordering::Relaxed, Ordering::Relaxed, ring).is_ok() {
                first_waker.iter().for_each(|waker| wakers.push(waker.clone()));
            }
            for (_, (time, waker)) in others.iter_mut() {
                if time.take_if(|time| *time <= now).is_some() {
                    wakers.push(waker.clone());
                }
            }
            if others.capacity() > RESERVE.max(16 * others.len()) {
                others.shrink_to_fit();
            }
        }
    }
}

impl Alarms {
    fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn set_first_waker(&self, waker: &Waker) {
        let id = [waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr()];
        if self.first_waker_id.iter().zip(id).any(|(stored, part)| stored.load(Ordering::Relaxed) != part) {
            self.replace_first_waker(waker);
        }
    }

    fn replace_first_waker(&self, waker: &Waker) {
        let waker = waker.clone();
        let id = [waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr()];
        self.first_waker_id.iter().zip(id).for_each(|(stored, part)| stored.store(part, Ordering::Relaxed));
        let _replaced = self.lock().first_waker.replace(waker);
    }

    fn add(&self, time: Time, waker: &Waker) -> u32 {
        let alarm = (Some(time), waker.clone());
        self.lock().others.insert(alarm) as u32
    }

    fn remove(&self, key: u32) {
        #[expect(clippy::needless_late_init, reason = "the waker must be dropped after the lock")]
        let _removed;
        let others = &mut self.lock().others;
        _removed = others.remove(key as usize);
        if others.is_empty() && others.capacity() > RESERVE {
            *others = Slab::with_capacity(RESERVE);
        } else if key as usize > RESERVE.max(16 * others.len()) {
            // It has outlived a burst. Set again in the same place, it would keep all the room below.
            others.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn at(seconds: u64) -> Time {
        Time::MIN + Duration::from_secs(seconds)
    }

    #[test]
    fn each_alarm_rings_at_its_time_and_wakes_the_waker_that_it_was_last_given() {
        let (alarms, wakes) = (LazyAlarms::default(), [(); 3].map(|()| Arc::<Wakes>::default()));
        let set = [2, 3, 4].map(|seconds| alarms.set(at(seconds), Waker::noop()));
        assert!(set.iter().zip(&wakes).all(|(alarm, wakes)| !alarms.has_rung(*alarm, Some(&wakes.clone().into()))));
        for (seconds, rung) in [(1, [0, 0, 0]), (3, [1, 1, 0]), (9, [1, 1, 1])] {
            alarms.ring_due(at(seconds));
            assert_eq!(wakes.each_ref().map(|wakes| wakes.0.load(Ordering::SeqCst)), rung);
            assert_eq!(set.map(|alarm| usize::from(alarms.has_rung(alarm, None))), rung);
        }
    }

    #[test]
    fn the_room_that_a_burst_took_is_given_back_at_its_end_or_in_the_next_round() {
        for kept in [0, 3] {
            let alarms = LazyAlarms::default();
            let set = Vec::from_iter((0..2 * RESERVE).map(|_| alarms.set(at(9), Waker::noop())));
            let room = || alarms.stripes.get(Stripe::current()).lock().others.capacity();
            set[kept..].iter().for_each(|alarm| alarms.cancel(*alarm));
            alarms.ring_due(at(1));
            assert!(room() <= RESERVE);
        }
    }
}
