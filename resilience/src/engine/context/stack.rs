//! This thread's stack of frames. An attempt is on it only while its body is being polled.
//!
//! A body may run other tasks, as a `LocalSet` does, so code sees only the frames of its own task.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use tokio::task;

use super::{Frame, Notes};
use crate::engine::picks::Picks;

/// What a frame belongs to. It keeps the notes and the picks between polls.
pub(in crate::engine) trait Owner {
    fn frame(&self) -> Frame;

    /// `None` stands for the default, and is cheaper.
    fn notes(&self) -> Option<Notes>;

    /// The notes may have changed.
    fn keep(&mut self, notes: Notes);

    fn picks(&mut self) -> &mut Picks;

    fn note_panic(&mut self) {}
}

// The bits of the top's state, so that the usual frame takes one test to leave.
const IN_USE: u8 = 1;
/// Without it, the notes are the default.
const HAS_NOTES: u8 = 2;
/// They may differ from the owner's.
const IS_CHANGED: u8 = 4;
const HAS_PICKS: u8 = 8;
const IS_NESTED: u8 = 16;

/// The top of the stack stands apart, so that a call that is not nested touches nothing else. It has no destructor.
struct Top {
    state: Cell<u8>,
    task: Cell<Option<task::Id>>,
    frame: Cell<Frame>,
    notes: Cell<Notes>,
    picks: ManuallyDrop<Cell<Picks>>,
}

/// A frame below the top.
struct Entry {
    task: Option<task::Id>,
    frame: Frame,
    notes: Notes,
    picks: Picks,
}

thread_local! {
    static TOP: Top = const {
        Top {
            state: Cell::new(0),
            task: Cell::new(None),
            frame: Cell::new(Frame { attempt: None, cutoff: None, circuit: None, bulkhead: None, priority: None, vouches: false, ends_here: false }),
            notes: Cell::new(Notes::NONE),
            picks: ManuallyDrop::new(Cell::new(Picks::NONE)),
        }
    };
    /// It has no destructor, so that calls can still nest in those of other thread-locals.
    static BELOW: RefCell<ManuallyDrop<Vec<Entry>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static FREES_BELOW: FreesBelow = const { FreesBelow };
}

struct FreesBelow;

impl Drop for FreesBelow {
    fn drop(&mut self) {
        BELOW.with_borrow_mut(|below| below.shrink_to_fit());
    }
}

impl Top {
    #[inline(always)]
    fn has(&self, bits: u8) -> bool {
        self.state.get() & bits != 0
    }

    #[inline(always)]
    fn add(&self, bits: u8) {
        self.state.set(self.state.get() | bits);
    }

    fn notes(&self) -> Notes {
        if self.has(HAS_NOTES) { self.notes.get() } else { Notes::NONE }
    }

    /// There must be none in their place.
    #[inline(always)]
    fn put_picks(&self, picks: Picks) {
        if !picks.is_empty() {
            self.add(HAS_PICKS);
            std::mem::forget(self.picks.replace(picks));
        }
    }

    /// Whether there is a frame, and it is this task's.
    #[inline(always)]
    fn is_own(&self) -> bool {
        self.has(IN_USE) && self.task.get() == task::try_id()
    }
}

/// Runs `code` with the owner's frame on the stack, and gives it back what has changed, even if `code` panics.
#[inline(always)]
pub(in crate::engine) fn run_with<O: Owner, R>(owner: &mut O, code: impl FnOnce() -> R) -> R {
    struct Unwinding<'a, O: Owner>(&'a mut O);
    impl<O: Owner> Drop for Unwinding<'_, O> {
        #[inline(always)]
        fn drop(&mut self) {
            leave(self.0);
            self.0.note_panic();
        }
    }

    enter(owner);
    let unwinding = Unwinding(owner);
    let output = code();
    std::mem::forget(unwinding);
    leave(owner);
    output
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn enter(owner: &mut impl Owner) {
    if is_in_use() {
        push();
    } else {
        TOP.with(|top| top.state.set(IN_USE));
    }
    // First, so that nothing else has to be kept across the call.
    let task = task::try_id();
    let (frame, notes) = (owner.frame(), owner.notes());
    TOP.with(|top| top.task.set(task));
    TOP.with(|top| top.frame.set(frame));
    if let Some(notes) = notes {
        TOP.with(|top| (top.notes.set(notes), top.add(HAS_NOTES)));
    }
    if !owner.picks().is_empty() {
        lend(owner.picks());
    }
}

#[cold]
fn lend(picks: &mut Picks) {
    TOP.with(|top| top.put_picks(std::mem::take(picks)));
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn leave(owner: &mut impl Owner) {
    let state = TOP.with(|top| top.state.replace(0));
    if state & (HAS_PICKS | IS_CHANGED | IS_NESTED) == 0 {
        return;
    }
    std::hint::cold_path();
    if state & HAS_PICKS != 0 {
        // The owner has lent all that it had.
        std::mem::forget(std::mem::replace(owner.picks(), TOP.with(|top| top.picks.take())));
    }
    if state & (IS_CHANGED | IS_NESTED) != 0 {
        give_back_notes(owner, state);
    }
}

#[inline(never)]
fn give_back_notes(owner: &mut impl Owner, state: u8) {
    let notes = TOP.with(|top| top.notes.get());
    if state & IS_NESTED != 0 {
        pop();
    }
    if state & IS_CHANGED != 0 {
        owner.keep(notes);
    }
}

#[cold]
fn push() {
    TOP.with(|top| {
        let entry = Entry { task: top.task.get(), frame: top.frame.get(), notes: top.notes(), picks: top.picks.take() };
        BELOW.with_borrow_mut(|below| below.push(entry));
        top.state.set(IN_USE | IS_NESTED);
    });
}

fn pop() {
    let Some((entry, is_nested)) = BELOW.with_borrow_mut(|below| Some((below.pop()?, !below.is_empty()))) else {
        return;
    };
    TOP.with(|top| {
        top.state.set(IN_USE | HAS_NOTES | IS_CHANGED | if is_nested { IS_NESTED } else { 0 });
        top.task.set(entry.task);
        top.frame.set(entry.frame);
        top.notes.set(entry.notes);
        top.put_picks(entry.picks);
    });
    if FREES_BELOW.try_with(|_| ()).is_err() {
        drop(FreesBelow);
    }
}

/// Whether any body is running on this thread. If not, no call can be nested.
#[inline(always)]
pub(in crate::engine) fn is_in_use() -> bool {
    TOP.with(|top| top.state.get() != 0)
}

#[inline]
pub(super) fn depth() -> usize {
    if is_in_use() { 1 + BELOW.with(|below| below.try_borrow().map_or(0, |below| below.len())) } else { 0 }
}

/// Visits this task's frames from the innermost outwards, until one gives an answer.
#[inline]
pub(in crate::engine) fn search<R>(mut visit: impl FnMut(&Frame, &mut Notes) -> Option<R>) -> Option<R> {
    let (task, frame, mut notes) =
        TOP.with(|top| top.is_own().then(|| (top.task.get(), top.frame.get(), top.notes())))?;
    let answer = visit(&frame, &mut notes);
    TOP.with(|top| (top.notes.set(notes), top.add(HAS_NOTES | IS_CHANGED)));
    answer.or_else(|| {
        BELOW.with_borrow_mut(|below| {
            let mut own = below.iter_mut().rev().take_while(|entry| entry.task == task);
            own.find_map(|entry| visit(&entry.frame, &mut entry.notes))
        })
    })
}

/// Visits the attempts that this task's own calls are running, from the innermost outwards: each one's number and
/// picks. `visit` must run no user code.
pub(in crate::engine) fn for_each_attempt(mut visit: impl FnMut(u32, &mut Picks)) {
    let mut visit = |frame: Frame, picks: &mut Picks| frame.own_attempt().map(|number| visit(number, picks));
    TOP.with(|top| {
        if top.is_own() {
            let mut picks = top.picks.take();
            visit(top.frame.get(), &mut picks);
            top.put_picks(picks);
            BELOW.with_borrow_mut(|below| {
                for entry in below.iter_mut().rev().take_while(|entry| entry.task == top.task.get()) {
                    visit(entry.frame, &mut entry.picks);
                }
            });
        }
    });
}

/// The number of the running attempt, if it is nested in no other and its call has picked nothing.
#[inline(always)]
pub(in crate::engine) fn lone_attempt() -> Option<u32> {
    TOP.with(|top| (!top.has(HAS_PICKS | IS_NESTED) && top.is_own()).then(|| top.frame.get().own_attempt())?)
}

/// Gives the [`lone_attempt`] its picks.
#[inline(always)]
pub(in crate::engine) fn keep_first_picks(picks: Picks) {
    TOP.with(|top| top.put_picks(picks));
}
