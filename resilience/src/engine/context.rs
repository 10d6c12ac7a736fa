//! What a body, and the calls nested in it, can learn about the attempts that they run in.
//!
//! An attempt is on this thread's stack of frames only while its body is being polled. A body may run other tasks, as a
//! `LocalSet` does, so code sees only the frames of its own task.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::time::Duration;

use tokio::task;

use super::nested::Nested;
use crate::base::priority::Priority;
use crate::mechanism::bulkhead::LenderId;
use crate::runtime::clock::{self, Time};

/// What an attempt shows its body.
#[derive(Clone, Copy, Default)]
pub(super) struct Frame {
    /// `None` for a frame that only sets a cutoff.
    pub attempt: Option<u32>,
    pub cutoff: Option<Time>,
    pub circuit: Option<StateId>,
    pub bulkhead: Option<StateId>,
    pub priority: Option<Priority>,
    /// Its code says that its body is safe to repeat, whatever that does.
    pub vouches: bool,
    /// It is the attempt's own, and no copy for a task or a thread, so whoever ends the attempt reads its notes.
    pub ends_here: bool,
}

/// What the body may change.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Notes {
    /// The name under which nested calls have borrowed the attempt's slot.
    pub lent_as: Option<LenderId>,
    /// `None` until it has tokens. Then it is the cost, unless the body says otherwise.
    pub tokens_used: Option<u32>,
    pub nested: Nested,
}

impl Notes {
    /// Tells the attempt from all others.
    pub fn name(&mut self) -> LenderId {
        *self.lent_as.get_or_insert_with(LenderId::new)
    }
}

/// Identifies a circuit or a bulkhead for as long as a call keeps it alive.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct StateId(NonZeroUsize);

impl StateId {
    #[inline]
    pub fn of<S>(state: &S) -> Self {
        Self(NonNull::from(state).addr())
    }
}

#[derive(Clone, Copy)]
struct Entry {
    frame: Frame,
    notes: Notes,
    task: Option<task::Id>,
}

/// An [`Entry`] in parts, since reading a whole one just after its parts were written stalls the processor.
struct Top {
    is_in_use: Cell<bool>,
    /// Whether the notes may differ from the attempt's own.
    is_changed: Cell<bool>,
    frame: Cell<Frame>,
    lent_as: Cell<Option<LenderId>>,
    tokens_used: Cell<Option<u32>>,
    nested: Cell<Nested>,
    task: Cell<Option<task::Id>>,
}

impl Top {
    fn notes(&self) -> Notes {
        Notes { lent_as: self.lent_as.get(), tokens_used: self.tokens_used.get(), nested: self.nested.get() }
    }

    fn get(&self) -> Option<Entry> {
        self.is_in_use.get().then(|| Entry { frame: self.frame.get(), notes: self.notes(), task: self.task.get() })
    }

    #[inline(always)]
    fn set(&self, Entry { frame, notes, task }: Entry, is_changed: bool) {
        self.is_in_use.set(true);
        self.is_changed.set(is_changed);
        self.frame.set(frame);
        self.lent_as.set(notes.lent_as);
        self.tokens_used.set(notes.tokens_used);
        self.nested.set(notes.nested);
        self.task.set(task);
    }
}

thread_local! {
    /// The top of the stack stands apart, so that a call that is not nested touches nothing else.
    static TOP: Top = const {
        Top {
            is_in_use: Cell::new(false),
            is_changed: Cell::new(false),
            frame: Cell::new(Frame { attempt: None, cutoff: None, circuit: None, bulkhead: None, priority: None, vouches: false, ends_here: false }),
            lent_as: Cell::new(None),
            tokens_used: Cell::new(None),
            nested: Cell::new(Nested::NONE),
            task: Cell::new(None),
        }
    };
    /// It has no destructor, so that calls can still nest in those of other thread-locals.
    static BELOW: RefCell<ManuallyDrop<Vec<Entry>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    /// The number of an attempt whose outcome a hook is looking at, or 0, and the depth of the stack then.
    static ENDED: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    static FREES_BELOW: FreesBelow = const { FreesBelow };
}

struct FreesBelow;

impl Drop for FreesBelow {
    fn drop(&mut self) {
        BELOW.with_borrow_mut(|below| below.shrink_to_fit());
    }
}

/// Runs `code` with the frame on the stack, and copies the notes back, even if it panics.
#[inline(always)]
pub(super) fn run_in<R>(frame: Frame, notes: &mut Notes, code: impl FnOnce() -> R) -> R {
    run_with(frame, *notes, |changed| *notes = changed, code)
}

/// As [`run_in`], but the notes go to `keep`, and only if they may have changed.
#[inline(always)]
pub(super) fn run_with<R>(frame: Frame, notes: Notes, keep: impl FnMut(Notes), code: impl FnOnce() -> R) -> R {
    struct Entered<K: FnMut(Notes)> {
        keep: K,
        is_nested: bool,
    }
    impl<K: FnMut(Notes)> Drop for Entered<K> {
        #[inline(always)]
        fn drop(&mut self) {
            if self.is_nested || TOP.with(|top| top.is_changed.get()) {
                (self.keep)(pop(self.is_nested));
            } else {
                TOP.with(|top| top.is_in_use.set(false));
            }
        }
    }

    let is_nested = is_in_use();
    if is_nested {
        push();
    }
    let task = task::try_id();
    TOP.with(|top| top.set(Entry { frame, notes, task }, false));
    let _entered = Entered { keep, is_nested };
    code()
}

/// Runs `code` as if in a call that ends at `cutoff`. The caller does the cutting.
pub(super) fn within<R>(cutoff: Option<Time>, code: impl FnOnce() -> R) -> R {
    run_in(Frame { cutoff, ..Frame::default() }, &mut Notes::default(), code)
}

/// Runs a hook, for which [`attempt`] is that of the outcome that it is given.
#[inline(always)]
pub(super) fn with_attempt<R>(number: u32, hook: impl FnOnce() -> R) -> R {
    struct Restore((u32, u32));
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            ENDED.with(|ended| ended.set(self.0));
        }
    }
    let _restore = Restore(ENDED.with(|ended| ended.replace((number, depth() as u32))));
    hook()
}

#[inline]
pub(super) fn depth() -> usize {
    if is_in_use() { 1 + BELOW.with(|below| below.try_borrow().map_or(0, |below| below.len())) } else { 0 }
}

#[cold]
fn push() {
    BELOW.with_borrow_mut(|below| below.extend(TOP.with(Top::get)));
}

#[cold]
fn pop(is_nested: bool) -> Notes {
    let notes = TOP.with(Top::notes);
    TOP.with(|top| match BELOW.with_borrow_mut(|below| is_nested.then(|| below.pop())?) {
        Some(below) => top.set(below, true),
        None => top.is_in_use.set(false),
    });
    if FREES_BELOW.try_with(|_| ()).is_err() {
        drop(FreesBelow);
    }
    notes
}

/// Whether any body is running on this thread. If not, no call can be nested.
#[inline]
pub(super) fn is_in_use() -> bool {
    TOP.with(|top| top.is_in_use.get())
}

/// Visits this task's frames from the innermost outwards, until one gives an answer.
pub(super) fn search<R>(mut visit: impl FnMut(&Frame, &mut Notes) -> Option<R>) -> Option<R> {
    let mut top = TOP.with(Top::get).filter(|top| top.task == task::try_id())?;
    let answer = visit(&top.frame, &mut top.notes);
    TOP.with(|stored| stored.set(top, true));
    answer.or_else(|| {
        BELOW.with_borrow_mut(|below| {
            let mut own = below.iter_mut().rev().take_while(|entry| entry.task == top.task);
            own.find_map(|entry| visit(&entry.frame, &mut entry.notes))
        })
    })
}

/// Visits the attempts that this task's own calls are running, from the innermost outwards: each one's depth and number.
#[inline]
pub(super) fn for_each_attempt(mut visit: impl FnMut(usize, u32)) {
    let (task, depth) = (TOP.with(|top| top.task.get()), depth());
    if depth == 0 || task != task::try_id() {
        return;
    }
    let mut visit = |depth, frame: Frame| frame.attempt.filter(|_| frame.ends_here).map(|number| visit(depth, number));
    visit(depth, TOP.with(|top| top.frame.get()));
    for depth in (1..depth).rev() {
        let entry = BELOW.with_borrow(|below| below[depth - 1]);
        if entry.task != task {
            return;
        }
        visit(depth, entry.frame);
    }
}

#[inline]
pub(super) fn holds_circuit(circuit: StateId) -> bool {
    is_in_use() && search(|frame, _| (frame.circuit == Some(circuit)).then_some(())).is_some()
}

/// The innermost enclosing attempt that holds this bulkhead.
pub(super) fn lender(bulkhead: StateId) -> Option<LenderId> {
    search(|frame, notes| (frame.bulkhead == Some(bulkhead)).then(|| notes.name()))
}

/// That of the innermost enclosing attempt that has one.
pub(super) fn priority() -> Option<Priority> {
    search(|frame, _| frame.priority)
}

/// The nearest timeout or deadline of the enclosing attempts.
pub(super) fn cutoff() -> Option<Time> {
    let mut nearest = None;
    search(|frame, _| {
        nearest = clock::earliest(nearest, frame.cutoff);
        None::<()>
    });
    nearest
}

/// The number of the attempt that this code runs in, from 1, or `None` outside a protected body. In `classify` and
/// `on_retry` it is that of the attempt that has just ended.
///
/// ```
/// # use resilience::resilient;
/// #[resilient(retry)]
/// async fn fetch() -> std::io::Result<&'static str> {
///     Ok(if resilience::attempt() == Some(1) { "from the primary" } else { "from a replica" })
/// }
/// ```
pub fn attempt() -> Option<u32> {
    let (ended, then) = ENDED.get();
    (ended > 0 && then as usize == depth()).then_some(ended).or_else(|| search(|frame, _| frame.attempt))
}

/// The time until the nearest timeout or deadline, an enclosing call's included, or `None` if there is none.
///
/// ```
/// # use resilience::resilient;
/// #[resilient(deadline = "2s")]
/// async fn query() -> std::io::Result<String> {
///     let budget = resilience::remaining().unwrap_or_default();
///     Ok(format!("SET statement_timeout = {}", budget.as_millis()))
/// }
/// ```
pub fn remaining() -> Option<Duration> {
    Some(cutoff()?.since(clock::now()))
}

/// Says how many tokens this attempt really used, where its `cost` was an estimate. When the attempt ends, the rate
/// limit gets the difference back, or takes it. Outside a body with a rate limit it does nothing.
///
/// ```
/// # use resilience::resilient;
/// #[resilient(rate_limit(rate = 90_000, per = "1m"), cost = 4_000)]
/// async fn complete(prompt: &str) -> std::io::Result<String> {
///     let (answer, tokens_used) = (prompt.to_uppercase(), 900);
///     resilience::settle_cost(tokens_used);
///     Ok(answer)
/// }
/// ```
pub fn settle_cost(used: u32) {
    search(|_, notes| notes.tokens_used.as_mut().map(|tokens| *tokens = used));
}
