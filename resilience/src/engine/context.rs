//! What a body, and the calls nested in it, can learn about the attempts that they run in.
//!
//! An attempt is on this thread's stack of frames only while its body is being polled, so the frames are always those
//! of the code that asks.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::mechanism::bulkhead::LenderId;
use crate::runtime::clock::{self, Time};

#[derive(Clone, Copy)]
pub(super) struct Frame {
    /// From 1; 0 marks the empty stack.
    pub attempt: u32,
    /// Whether the attempt took tokens.
    pub metered: bool,
    /// On the stack, the nearest of this frame's and the enclosing ones'.
    pub cutoff: Time,
    /// The addresses of the circuit and the bulkhead that the attempt holds, or 0.
    pub circuit: usize,
    pub bulkhead: usize,
    pub notes: Notes,
}

/// What the body leaves for its attempt.
#[derive(Clone, Copy)]
pub(super) struct Notes {
    pub lent_as: Option<LenderId>,
    /// The cost, unless the body has said otherwise.
    pub tokens_used: u32,
}

impl Notes {
    pub const NONE: Self = Self { lent_as: None, tokens_used: 0 };
}

const EMPTY: Frame =
    Frame { attempt: 0, metered: false, cutoff: Time::NEVER, circuit: 0, bulkhead: 0, notes: Notes::NONE };

/// The attempt number of a frame that only sets a cutoff, outside any attempt.
const NO_ATTEMPT: u32 = u32::MAX;

/// A frame in parts, since copying a whole one just after writing a part of it stalls the processor.
struct Top {
    attempt: Cell<u32>,
    metered: Cell<bool>,
    cutoff: Cell<Time>,
    circuit: Cell<usize>,
    bulkhead: Cell<usize>,
    lent_as: Cell<Option<LenderId>>,
    tokens_used: Cell<u32>,
}

impl Top {
    #[inline(always)]
    fn notes(&self) -> Notes {
        Notes { lent_as: self.lent_as.get(), tokens_used: self.tokens_used.get() }
    }

    fn get(&self) -> Frame {
        Frame {
            attempt: self.attempt.get(),
            metered: self.metered.get(),
            cutoff: self.cutoff.get(),
            circuit: self.circuit.get(),
            bulkhead: self.bulkhead.get(),
            notes: self.notes(),
        }
    }

    #[inline(always)]
    fn set(&self, frame: Frame) {
        self.attempt.set(frame.attempt);
        self.metered.set(frame.metered);
        self.cutoff.set(frame.cutoff);
        self.circuit.set(frame.circuit);
        self.bulkhead.set(frame.bulkhead);
        self.lent_as.set(frame.notes.lent_as);
        self.tokens_used.set(frame.notes.tokens_used);
    }
}

thread_local! {
    /// The top of the stack stands apart, so that a call that is not nested touches nothing else.
    static TOP: Top = const {
        Top {
            attempt: Cell::new(0),
            metered: Cell::new(false),
            cutoff: Cell::new(Time::NEVER),
            circuit: Cell::new(0),
            bulkhead: Cell::new(0),
            lent_as: Cell::new(None),
            tokens_used: Cell::new(0),
        }
    };
    static BELOW: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a frame on the stack, and copies its notes back when dropped.
pub(super) struct Entered<'a> {
    notes: &'a mut Notes,
    nested: bool,
}

#[inline]
pub(super) fn enter(mut frame: Frame, notes: &mut Notes) -> Entered<'_> {
    let nested = is_nested();
    if nested {
        frame.cutoff = frame.cutoff.min(push_down());
    }
    TOP.with(|top| top.set(frame));
    Entered { notes, nested }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.notes = TOP.with(Top::notes);
        if self.nested {
            pop_up();
        } else {
            TOP.with(|top| top.attempt.set(0));
        }
    }
}

/// Runs `code` as if in a call that ends at `cutoff`. The caller does the cutting.
#[cfg(feature = "tonic")]
pub(crate) fn within<R>(cutoff: Time, code: impl FnOnce() -> R) -> R {
    let mut notes = Notes::NONE;
    let _entered = enter(Frame { attempt: attempt().unwrap_or(NO_ATTEMPT), cutoff, ..EMPTY }, &mut notes);
    code()
}

#[cold]
fn push_down() -> Time {
    // Fails only while the thread is being torn down.
    let _ = BELOW.try_with(|below| below.borrow_mut().push(TOP.with(Top::get)));
    TOP.with(Top::get).cutoff
}

#[cold]
fn pop_up() {
    let below = BELOW.try_with(|below| below.borrow_mut().pop()).ok().flatten();
    TOP.with(|top| top.set(below.unwrap_or(EMPTY)));
}

#[inline]
pub(super) fn is_nested() -> bool {
    TOP.with(|top| top.attempt.get()) != 0
}

/// Visits the frames from the innermost outwards, until one gives an answer.
fn search<R>(mut visit: impl FnMut(&mut Frame) -> Option<R>) -> Option<R> {
    let mut frame = is_nested().then(|| TOP.with(Top::get))?;
    let answer = visit(&mut frame);
    TOP.with(|top| top.set(frame));
    answer.or_else(|| BELOW.try_with(|below| below.borrow_mut().iter_mut().rev().find_map(visit)).ok()?)
}

#[inline]
pub(super) fn holds_circuit(address: usize) -> bool {
    search(|frame| (frame.circuit == address).then_some(())).is_some()
}

/// The innermost enclosing attempt that holds this bulkhead.
pub(super) fn lender(address: usize) -> Option<LenderId> {
    search(|frame| (frame.bulkhead == address).then(|| *frame.notes.lent_as.get_or_insert_with(LenderId::new)))
}

/// The nearest timeout or deadline of the enclosing attempts.
pub(super) fn cutoff() -> Time {
    if is_nested() { TOP.with(Top::get).cutoff } else { Time::NEVER }
}

/// The number of the attempt that this code runs in, from 1, or `None` outside a protected body.
///
/// ```
/// # use resilience::resilient;
/// #[resilient(retry)]
/// async fn fetch() -> std::io::Result<&'static str> {
///     Ok(if resilience::attempt() == Some(1) { "from the primary" } else { "from a replica" })
/// }
/// ```
pub fn attempt() -> Option<u32> {
    is_nested().then(|| TOP.with(Top::get).attempt).filter(|attempt| *attempt != NO_ATTEMPT)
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
    let cutoff = cutoff();
    (cutoff != Time::NEVER).then(|| cutoff.since(clock::now()))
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
    search(|frame| frame.metered.then(|| frame.notes.tokens_used = used));
}
