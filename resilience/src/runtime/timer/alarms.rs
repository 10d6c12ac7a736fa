//! Many deadlines in front of one tokio timer.
//!
//! Nearly every timeout is cancelled long before it is due, and tokio's timer takes one lock for the whole runtime both to
//! set and to cancel. So each thread keeps its calls' deadlines in a heap of its own, and sets tokio's timer only for the
//! earliest. That timer's waker wakes the calls that are due and sets the timer again, so no task is
//! involved, and a call that is not being polled delays no other.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};

use slab::Slab;
use tokio::runtime::{self, Handle, RuntimeFlavor};

use super::sleep::Sleep;
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Wakers;

/// The room that a heap starts with, and goes back to when it falls idle.
const RESERVE: usize = 256;
/// The most alarms in one heap. A heap cannot shrink while its keys are in use, so this bounds what a long call keeps.
const FULL: usize = 16 * RESERVE;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Alarms>>> = const { RefCell::new(None) };
    /// `Some` while this thread holds a [`Winding`], with whether the timer has called its waker meanwhile.
    static WINDING: Cell<Option<bool>> = const { Cell::new(None) };
}

/// A request to be woken. Dropping it cancels it.
pub(crate) struct Alarm {
    pub(super) time: Time,
    alarms: Arc<Alarms>,
    key: usize,
}

struct Alarms {
    runtime: Option<runtime::Id>,
    /// Whether it belongs to a worker of a multi-thread runtime, which works for no other.
    of_worker: bool,
    /// The timer's waker.
    bell: Waker,
    locked: Mutex<Locked>,
}

/// Weak, so that the timer keeps no heap alive which has neither a thread nor an alarm.
struct Bell(Weak<Alarms>);

struct Locked {
    entries: Slab<(Time, Status)>,
    /// A cancelled alarm stays here until it comes to the top, or such alarms outnumber the others.
    by_time: BinaryHeap<Reverse<(Time, usize)>>,
    sleep: Sleep,
    /// What `sleep` is set for. No waiting alarm is earlier.
    wound_to: Option<Time>,
}

enum Status {
    Waiting(Waker),
    Rung,
    /// The runtime has shut down.
    Abandoned,
}

impl Alarm {
    pub fn set(time: Time, waker: &Waker) -> Self {
        Self::set_in(Alarms::current(), time, waker)
    }

    fn set_in(alarms: Arc<Alarms>, time: Time, waker: &Waker) -> Self {
        let (waker, mut wakers) = (waker.clone(), Wakers::default());
        let mut locked = alarms.lock();
        // Before anything changes, since it may panic.
        locked.sleep.start(time);
        let key = locked.entries.insert((time, Status::Waiting(waker)));
        locked.by_time.push(Reverse((time, key)));
        if locked.wound_to.is_none_or(|wound_to| time < wound_to) {
            alarms.ring(&mut locked, &mut wakers);
        }
        let is_full = locked.entries.len() >= FULL;
        drop(locked);
        if is_full {
            // It goes with its last alarm, and the thread starts another.
            let _retired = CURRENT.try_with(RefCell::take);
        }
        Self { time, alarms, key }
    }

    /// As [`set`](Self::set), from any thread. `None` on one that is being torn down.
    pub fn set_on(runtime: Option<&Handle>, time: Time, waker: &Waker) -> Option<Self> {
        match Handle::try_current() {
            Err(error) if error.is_thread_local_destroyed() => None,
            current if current.as_ref().ok().map(Handle::id) == runtime.map(Handle::id) => Some(Self::set(time, waker)),
            // Not in this thread's heap, whose timer would then belong to a runtime that may never be driven.
            _ => {
                let _entered = runtime.map(Handle::enter);
                Some(Self::set_in(Alarms::new(runtime, false), time, waker))
            }
        }
    }

    /// `None` if it has to be set again.
    pub(super) fn poll(&self, waker: &Waker) -> Option<Poll<()>> {
        let _replaced;
        match &mut self.alarms.lock().entries[self.key].1 {
            Status::Waiting(stored) => {
                _replaced = (!stored.will_wake(waker)).then(|| std::mem::replace(stored, waker.clone()));
                Some(Poll::Pending)
            }
            Status::Rung => Some(Poll::Ready(())),
            Status::Abandoned => None,
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let _removed;
        let mut locked = self.alarms.lock();
        _removed = locked.entries.remove(self.key);
        if locked.entries.is_empty() {
            locked.by_time.clear();
            // A paused clock jumps to the next timer, so it must not find one that nobody waits for.
            if clock::may_be_paused() {
                locked.stop();
            }
        } else if locked.by_time.len() >= 2 * locked.entries.len() + RESERVE / 2 {
            locked.sweep();
        }
    }
}

impl Alarms {
    /// This thread's, on the current runtime if there is one.
    fn current() -> Arc<Self> {
        let on_worker = runtime::worker_index().is_some();
        let find = |current: &mut Option<Arc<Self>>| {
            // Asking for the runtime writes a shared reference count, which workers are spared.
            if let Some(alarms) =
                current.as_ref().filter(|alarms| on_worker && alarms.of_worker && !clock::may_be_paused())
            {
                return alarms.clone();
            }
            let runtime = Handle::try_current().ok();
            current.take_if(|alarms| alarms.runtime != runtime.as_ref().map(Handle::id));
            current.get_or_insert_with(|| Self::new(runtime.as_ref(), on_worker)).clone()
        };
        CURRENT.try_with(|current| find(&mut current.borrow_mut())).unwrap_or_else(|_| find(&mut None))
    }

    #[cold]
    fn new(runtime: Option<&Handle>, on_worker: bool) -> Arc<Self> {
        let (entries, by_time) = (Slab::with_capacity(RESERVE), BinaryHeap::with_capacity(RESERVE));
        Arc::new_cyclic(|this| Self {
            bell: Arc::new(Bell(this.clone())).into(),
            runtime: runtime.map(Handle::id),
            of_worker: on_worker
                && runtime.is_some_and(|runtime| runtime.runtime_flavor() != RuntimeFlavor::CurrentThread),
            locked: Mutex::new(Locked { entries, by_time, sleep: Sleep::new(runtime.is_some()), wound_to: None }),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes the alarms that are due, and sets the timer for the next.
    fn ring(&self, locked: &mut Locked, wakers: &mut Wakers) {
        let mut fired_for = None;
        while let Some(next) = locked.wake_until(clock::now(), || Status::Rung, wakers) {
            // A timer fires before its time only when its runtime shuts down.
            if fired_for == Some(next) {
                locked.wake_until(Time::MAX, || Status::Abandoned, wakers);
                break;
            }
            let winding = Winding::begin();
            let is_set = locked.sleep.reset(next, &mut Context::from_waker(&self.bell)).is_pending();
            if is_set && !winding.was_woken() {
                locked.wound_to = Some(next);
                return;
            }
            fired_for = Some(next);
        }
        locked.stop();
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if WINDING.get().is_some() {
            return WINDING.set(Some(true));
        }
        let (Some(alarms), mut wakers) = (self.0.upgrade(), Wakers::default()) else { return };
        alarms.ring(&mut alarms.lock(), &mut wakers);
    }
}

/// Covers every use of the timer that can call its waker on the spot, under the lock that we hold: resetting it to a time
/// that has come, and polling it just as the runtime fires it.
struct Winding;

impl Winding {
    fn begin() -> Self {
        WINDING.set(Some(false));
        Self
    }

    fn was_woken(&self) -> bool {
        WINDING.get() == Some(true)
    }
}

impl Drop for Winding {
    fn drop(&mut self) {
        WINDING.set(None);
    }
}

impl Locked {
    /// Wakes the alarms up to `limit`, and returns the time of the next.
    fn wake_until(&mut self, limit: Time, status: impl Fn() -> Status, wakers: &mut Wakers) -> Option<Time> {
        loop {
            let Reverse((time, key)) = *self.by_time.peek()?;
            // The key may have gone to another alarm since. If that has the same time, it is just as due.
            if let Some((_, waiting @ Status::Waiting(_))) = self.entries.get_mut(key).filter(|entry| entry.0 == time) {
                if time > limit {
                    return Some(time);
                }
                if let Status::Waiting(waker) = std::mem::replace(waiting, status()) {
                    wakers.push(waker);
                }
            }
            self.by_time.pop();
        }
    }

    /// Takes the cancelled alarms out of the heap, in a time that depends on its length and not on its room.
    fn sweep(&mut self) {
        let mut by_time = std::mem::take(&mut self.by_time).into_vec();
        by_time.retain(|&Reverse((time, key))| self.entries.get(key).is_some_and(|entry| entry.0 == time));
        // Alarms that had the same key and the same time look alike.
        by_time.sort_unstable();
        by_time.dedup();
        self.by_time = by_time.into();
    }

    fn stop(&mut self) {
        self.sleep.stop();
        self.wound_to = None;
        if self.entries.is_empty() && self.entries.capacity() > RESERVE {
            (self.entries, self.by_time) = (Slab::with_capacity(RESERVE), BinaryHeap::with_capacity(RESERVE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_wake_from_inside_the_timer_is_noted_and_does_not_wait_for_our_own_lock() {
        let alarms = Alarms::current();
        let (_locked, winding) = (alarms.lock(), Winding::begin());
        assert!(!winding.was_woken());
        alarms.bell.wake_by_ref();
        assert!(winding.was_woken());
    }

    #[tokio::test]
    async fn cancelled_alarms_are_swept_once_they_far_outnumber_the_others() {
        let at = |seconds| clock::now() + std::time::Duration::from_secs(seconds);
        let waiting = Vec::from_iter((0..10).map(|_| Alarm::set(at(1_000), Waker::noop())));
        let lengths = (0..1_000).map(|seconds| {
            drop(Alarm::set(at(2_000 + seconds), Waker::noop()));
            waiting[0].alarms.lock().by_time.len()
        });
        let lengths = Vec::from_iter(lengths);
        assert_eq!((lengths.iter().min(), lengths.iter().max()), (Some(&10), Some(&(2 * 10 + RESERVE / 2 - 1))));
    }

    #[tokio::test]
    async fn a_thread_keeps_to_one_heap_until_that_is_full_and_an_idle_one_gives_back_its_room() {
        let hour = clock::now() + std::time::Duration::from_hours(1);
        let mut set = Vec::from_iter((0..=FULL).map(|_| Alarm::set(hour, Waker::noop())));
        let heap = set[0].alarms.clone();
        assert_eq!(set.iter().take_while(|alarm| Arc::ptr_eq(&alarm.alarms, &heap)).count(), FULL);
        set.clear();
        assert_eq!(heap.lock().entries.capacity(), RESERVE);
    }

    #[test]
    fn an_alarm_for_another_runtime_is_not_in_this_threads_heap() {
        let [here, there] = [(); 2].map(|()| runtime::Builder::new_current_thread().enable_time().build().unwrap());
        let (_entered, hour) = (here.enter(), clock::now() + std::time::Duration::from_hours(1));
        let [own, other] =
            [&here, &there].map(|runtime| Alarm::set_on(Some(runtime.handle()), hour, Waker::noop()).unwrap());
        assert!(Arc::ptr_eq(&own.alarms, &Alarms::current()));
        assert_eq!((own.alarms.runtime, other.alarms.runtime), (Some(here.handle().id()), Some(there.handle().id())));
    }

    #[test]
    fn only_a_worker_of_a_multi_thread_runtime_keeps_its_heap_without_asking_for_the_runtime() {
        let is_of_worker = || async { Alarms::current().of_worker };
        let single = runtime::Builder::new_current_thread().build().unwrap();
        let multi = runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        assert!(!single.block_on(is_of_worker()) && !multi.block_on(is_of_worker()));
        assert!(multi.block_on(multi.spawn(is_of_worker())).unwrap());
    }
}
