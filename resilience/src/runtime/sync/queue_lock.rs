//! The lock around a state that has a [`Queue`], and the alarm that calls the roll when the queue stands still.

use std::sync::Arc;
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
    /// That of the newest sleeper, which is the last to go. Whoever frees a permit may have no runtime.
    runtime: Option<Handle>,
    /// The alarm is left to ring rather than moved, so a busy queue sets it once in each [`GRACE`].
    set_for: Option<Time>,
    alarm: Option<Alarm>,
}

impl Watch {
    pub const NONE: Self = Self { runtime: None, set_for: None, alarm: None };

    pub fn use_current_runtime(&mut self) {
        self.runtime = Handle::try_current().ok().or(self.runtime.take());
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
        if queue.watch.runtime.is_none() {
            return;
        }
        match queue.overdue_at() {
            Some(overdue) if !queue.watch.rings_by(overdue) => wakers.push(self.0.clone().into()),
            None if queue.is_empty() => queue.watch.runtime = None,
            _ => {}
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
        let (runtime, _rung) = (queue.watch.runtime.clone(), queue.watch.alarm.take());
        drop(state);

        let mut alarm =
            next.zip(runtime).and_then(|(time, runtime)| Alarm::set_on(&runtime, time, &self.clone().into()));
        let mut state = self.0.lock();
        if state.queue().watch.set_for == next {
            std::mem::swap(&mut state.queue().watch.alarm, &mut alarm);
        }
    }
}
