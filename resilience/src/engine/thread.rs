//! Blocking work on a thread of tokio's, nested in the attempt that spawns it.
//!
//! The thread cannot be dropped with the attempt's body. So each enclosing attempt looks up its threads as it ends: it
//! leaves them its slot, and settles with them whether another attempt may follow.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem, panic};

use tokio::task::{JoinError, JoinHandle};

use super::attempt::Attempt;
use super::call::Params;
use super::context::{self, Frame, Notes};
use super::nested::{self, Nested};
use crate::mechanism::bulkhead::{LenderId, Measurement, Slot};
use crate::runtime::sync::Stripe;

/// The threads of the attempts that are running, by each attempt's name.
static THREADS: Mutex<BTreeMap<LenderId, Vec<Arc<Thread>>>> = Mutex::new(BTreeMap::new());
/// Its length, so that a program with no such threads never takes its lock. Relaxed: an attempt sees its own entry.
static LISTED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CURRENT: RefCell<Option<Arc<Thread>>> = const { RefCell::new(None) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Thread(Mutex<Shared>);

struct Shared {
    step: Step,
    /// The slots of the attempts that have ended. `None` once it has returned.
    slots: Option<Vec<Arc<LeftSlot>>>,
    waker: Option<Waker>,
}

/// Whether the thread has done what must not be done twice.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    NotYet,
    Taken,
    /// Another attempt has its place, so it must not.
    Forbidden,
    /// It has been awaited, and has told all that it did.
    Reported,
}

/// It is freed with the last thread that has it.
struct LeftSlot {
    params: Params,
    slot: Slot,
    lent_as: Option<LenderId>,
    measurement: Option<Measurement>,
}

impl Drop for LeftSlot {
    fn drop(&mut self) {
        if let Some(bulkhead) = self.params.bulkhead() {
            bulkhead.release(self.slot, self.lent_as, Stripe::current(), false, self.measurement.take());
        }
    }
}

/// As [`tokio::task::spawn_blocking`], but the thread is part of the attempt that spawns it, and that attempt's slot is held
/// until the thread returns. So a `timeout` frees the caller, and the bulkhead still bounds the threads in a vendor's SDK.
///
/// ```
/// # use resilience::resilient;
/// # fn sdk_quote(id: u64) -> std::io::Result<u64> { Ok(id) }
/// #[resilient(bulkhead(concurrency = 4), timeout = "2s", retry)]
/// async fn quote(id: u64) -> std::io::Result<u64> {
///     resilience::spawn_blocking(move || sdk_quote(id)).await?
/// }
/// # #[tokio::main] async fn main() { assert_eq!(quote(7).await.unwrap(), 7); }
/// ```
///
/// The thread sees [`remaining`](crate::remaining) and [`attempt`](crate::attempt()), and calls in it are nested.
///
/// # Unsafe steps
///
/// One in the thread stops the retries and hedges of the calls around it. A thread that reaches such a step too late,
/// when its attempt has been given up for another, is cancelled there: it unwinds, with no message. Under
/// `panic = "abort"` it cannot, so no call is repeated until the thread has been awaited.
///
/// # Panics
///
/// Outside a tokio runtime.
#[track_caller]
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> BlockingTask<T> {
    let step = if cfg!(panic = "unwind") { Step::NotYet } else { Step::Taken };
    let thread = Arc::new(Thread(Mutex::new(Shared { step, slots: Some(Vec::new()), waker: None })));
    let (start, mut frames) = (Nested::for_task(), Vec::new());
    context::search(|frame, notes| {
        frames.push((*frame, notes.name()));
        None::<()>
    });
    for (_, name) in frames.iter().filter(|(frame, _)| frame.ends_here) {
        let threads = &mut *lock(&THREADS);
        let listed = threads.entry(*name).or_default();
        if listed.len() == listed.capacity() {
            listed.retain(|thread| thread.matters());
        }
        listed.push(thread.clone());
        LISTED.store(threads.len(), Ordering::Relaxed);
    }
    let parent = frames.iter().find(|(frame, _)| frame.attempt.is_some()).map(|(_, name)| *name);
    let (own, running) = (Frame { attempt: context::attempt(), ..Frame::default() }, Running(thread.clone()));
    let handle = tokio::task::spawn_blocking(move || {
        CURRENT.set(Some(running.0.clone()));
        let mut notes = Notes { nested: start, ..Notes::default() };
        let output = run_within(&frames, || context::run_in(own, &mut notes, work));
        drop(running);
        (output, notes.nested)
    });
    BlockingTask { handle, thread, start, parent, has_counted_stop: false }
}

/// `frames` begin with the innermost.
fn run_within<R>(frames: &[(Frame, LenderId)], work: impl FnOnce() -> R) -> R {
    let Some(((frame, name), inner)) = frames.split_last() else { return work() };
    let mut notes = Notes { lent_as: Some(*name), ..Notes::default() };
    context::run_in(Frame { ends_here: false, ..*frame }, &mut notes, || run_within(inner, work))
}

/// Frees the thread's slots when it returns or unwinds, or is never run.
struct Running(Arc<Thread>);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.borrow_mut().take_if(|current| Arc::ptr_eq(current, &self.0)));
        let _slots = lock(&self.0.0).slots.take();
    }
}

impl Thread {
    /// Whether it runs, or has taken a step that nobody has heard of.
    fn matters(&self) -> bool {
        let shared = lock(&self.0);
        shared.slots.is_some() || shared.step == Step::Taken
    }
}

/// The running code is about to take an unsafe step. If it is a thread whose attempt has been replaced, it unwinds.
pub(super) fn before_unsafe_step() {
    let Ok(Some(thread)) = CURRENT.try_with(|current| current.borrow().clone()) else { return };
    let mut shared = lock(&thread.0);
    if shared.step == Step::Forbidden && !std::thread::panicking() {
        drop(shared);
        panic::resume_unwind(Box::new("the attempt that spawned this thread has been replaced"));
    }
    shared.step = Step::Taken;
    let waker = shared.waker.take();
    drop(shared);
    waker.into_iter().for_each(Waker::wake);
}

impl Notes {
    fn threads<R>(
        &self,
        read: impl FnOnce(&mut BTreeMap<LenderId, Vec<Arc<Thread>>>, LenderId) -> Option<R>,
    ) -> Option<R> {
        let name = self.lent_as.filter(|_| LISTED.load(Ordering::Relaxed) > 0)?;
        let threads = &mut *lock(&THREADS);
        let found = read(threads, name);
        LISTED.store(threads.len(), Ordering::Relaxed);
        found
    }

    pub fn has_threads(&self) -> bool {
        self.threads(|threads, name| Some(threads.get(&name)?.iter().any(|thread| thread.matters()))) == Some(true)
    }

    /// The attempt is over. It learns of its threads' unsafe steps, and forbids later ones if it `may_be_replaced`.
    pub fn hear_from_threads(&mut self, may_be_replaced: bool) {
        if self.lent_as.is_none() {
            return;
        }
        let threads = self.threads(|threads, name| threads.get(&name).cloned()).unwrap_or_default();
        let mut threads = Vec::from_iter(threads.iter().map(|thread| &thread.0));
        // One that has taken its step may go on to others.
        threads.retain(|thread| {
            let step = &mut lock(thread).step;
            if *step == Step::NotYet && may_be_replaced {
                *step = Step::Forbidden;
            }
            *step == Step::Taken
        });
        if !threads.is_empty() {
            self.nested.stop();
        }
    }

    /// The attempt's threads, which are no longer listed under it.
    fn take_threads(&self) -> Vec<Arc<Thread>> {
        self.threads(|threads, name| threads.remove(&name)).unwrap_or_default()
    }

    pub fn forget_threads(&self) {
        self.take_threads();
    }
}

impl Attempt {
    /// `overloaded` is as for [`release`](Self::release).
    #[cold]
    pub fn leave_slot_to_threads(&mut self, params: &Params, overloaded: Option<bool>) {
        let mut threads = self.permits.notes.take_threads();
        threads.retain(|thread| lock(&thread.0).slots.is_some());
        let Some(slot) = self.permits.slot.take_if(|_| !threads.is_empty()) else { return };
        let (lent_as, measurement) = (self.permits.notes.lent_as.take(), self.measure(overloaded));
        let left = Arc::new(LeftSlot { params: params.clone(), slot, lent_as, measurement });
        for thread in threads {
            lock(&thread.0).slots.iter_mut().for_each(|slots| slots.push(left.clone()));
        }
    }
}

/// What [`spawn_blocking`] returns. Await it for the thread's output. If it is dropped, the thread runs on.
pub struct BlockingTask<T> {
    handle: JoinHandle<(T, Nested)>,
    thread: Arc<Thread>,
    start: Nested,
    /// The attempt that spawned it.
    parent: Option<LenderId>,
    has_counted_stop: bool,
}

impl<T> Future for BlockingTask<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (_replaced, step) = {
            let mut shared = lock(&self.thread.0);
            (shared.waker.replace(cx.waker().clone()), shared.step)
        };
        // Hedges must hear of it at once.
        if step == Step::Taken && !mem::replace(&mut self.has_counted_stop, true) {
            nested::count_stop(1);
        }
        let (output, nested) = ready!(Pin::new(&mut self.handle).poll(cx))?;
        let is_parent = |notes: &Notes| self.parent.is_some() && notes.lent_as == self.parent;
        if nested.report_task(self.start, self.has_counted_stop, is_parent) {
            lock(&self.thread.0).step = Step::Reported;
        }
        Poll::Ready(Ok(output))
    }
}

impl<T> fmt::Debug for BlockingTask<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockingTask").field(&self.handle.id()).finish()
    }
}
