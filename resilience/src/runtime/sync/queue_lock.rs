//! The lock around a state that has a [`Queue`], and the alarm that calls the roll when the queue stands still.

use std::sync::{Arc, Weak};
use std::task::Wake;

use tokio::runtime::Handle;

use super::{Mutex, MutexGuard, Queue, Wakers};
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::{Alarm, GRACE};

pub(crate) trait HasQueue: Send + 'static {
    fn queue(&mut self) -> &mut Queue;
}

pub(crate) struct QueueLock<S>(Arc<Shared<S>>);

/// It is its own alarm's waker, so that the alarm depends on no task.
struct Shared<S>(Mutex<S>);

pub(super) struct Watch {
    /// Those of the sleepers. Each gets an alarm, since any other may be idle or shut down, and whoever frees a permit
    /// may have none.
    runtimes: Vec<Weak<Option<Handle>>>,
    /// The alarm is left to ring rather than moved, so a busy queue sets it once in each [`GRACE`].
    set_for: Option<Time>,
    alarms: Vec<Alarm>,
}

/// Keeps a sleeper's runtime, or its lack of one, among those of the [`Watch`].
pub(super) type Watched = Arc<Option<Handle>>;

impl Watch {
    pub const NONE: Self = Self { runtimes: Vec::new(), set_for: None, alarms: Vec::new() };

    pub fn current_runtime(&mut self) -> Watched {
        let (current, id) = (Handle::try_current().ok(), |runtime: &Option<Handle>| runtime.as_ref().map(Handle::id));
        if let Some(known) = self.runtimes().find(|runtime| id(runtime) == id(&current)) {
            return known;
        }
        let current = Arc::new(current);
        self.runtimes.retain(|runtime| runtime.strong_count() > 0);
        self.runtimes.push(Arc::downgrade(&current));
        self.set_for = None;
        current
    }

    fn runtimes(&self) -> impl Iterator<Item = Watched> {
        self.runtimes.iter().filter_map(Weak::upgrade)
    }

    /// An alarm that is long past is on a runtime that nobody drives.
    fn rings_by(&self, time: Time) -> bool {
        self.set_for.is_some_and(|set| set <= time && (time <= set + 2 * GRACE || clock::now() <= set + GRACE))
    }
}

impl<S: HasQueue> QueueLock<S> {
    pub fn new(state: S) -> Self {
        Self(Arc::new(Shared(Mutex::new(state))))
    }

    /// After changing the queue, call [`keep_watch`](Self::keep_watch).
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, S> {
        self.0.0.lock()
    }

    /// Sees to it that the alarm is set in time, once `wakers` is dropped.
    #[inline]
    pub fn keep_watch(&self, queue: &mut Queue, wakers: &mut Wakers) {
        // In the unit tests the lock is loom's, which a timer's thread cannot take.
        let is_watched = !queue.watch.runtimes.is_empty() && cfg!(not(test));
        if is_watched && queue.overdue_at().is_some_and(|time| !queue.watch.rings_by(time)) {
            wakers.push(self.0.clone().into());
        }
    }
}

impl<S: HasQueue> Wake for Shared<S> {
    fn wake(self: Arc<Self>) {
        let mut wakers = Wakers::default();
        let mut state = self.0.lock();
        let (queue, now) = (state.queue(), clock::now());
        if queue.overdue_at().is_some_and(|overdue| now >= overdue) {
            queue.call_roll(now, &mut wakers);
        }
        // If it is as it was, it has been set already, or its runtime has shut down.
        let next = queue.overdue_at();
        if std::mem::replace(&mut queue.watch.set_for, next) == next {
            return;
        }
        let (runtimes, _rung) = (Vec::from_iter(queue.watch.runtimes()), std::mem::take(&mut queue.watch.alarms));
        drop(state);

        let waker = self.clone().into();
        let mut alarms =
            Vec::from_iter(runtimes.iter().filter_map(|runtime| Alarm::set_on(Option::as_ref(runtime), next?, &waker)));
        let mut state = self.0.lock();
        if state.queue().watch.set_for == next {
            state.queue().watch.alarms.append(&mut alarms);
        }
    }
}
