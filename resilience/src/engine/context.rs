//! What a body, and the calls nested in it, can learn about the attempts that they run in.
//!
//! An attempt is on this thread's stack of frames only while its body is being polled, so the frames are always those
//! of the code that asks.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::bulkhead::LenderId;
use crate::clock::{self, Time};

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
#[derive(Clone, Copy, Default)]
pub(super) struct Notes {
    pub lent_as: Option<LenderId>,
    pub tokens_used: Option<u32>,
}

const EMPTY: Frame = Frame {
    attempt: 0,
    metered: false,
    cutoff: Time::NEVER,
    circuit: 0,
    bulkhead: 0,
    notes: Notes { lent_as: None, tokens_used: None },
};

/// The attempt number of a frame that only sets a cutoff, outside any attempt.
const NO_ATTEMPT: u32 = u32::MAX;

thread_local! {
    /// The top of the stack stands apart, so that a call that is not nested touches nothing else.
    static TOP: Cell<Frame> = const { Cell::new(EMPTY) };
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
    TOP.set(frame);
    Entered { notes, nested }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        let top = TOP.get();
        *self.notes = top.notes;
        if self.nested {
            pop_up();
        } else {
            TOP.set(Frame { attempt: 0, ..top });
        }
    }
}

/// Runs `code` as if in a call that ends at `cutoff`. The caller does the cutting.
#[cfg(feature = "tonic")]
pub(crate) fn within<R>(cutoff: Time, code: impl FnOnce() -> R) -> R {
    let mut notes = Notes::default();
    let _entered = enter(Frame { attempt: attempt().unwrap_or(NO_ATTEMPT), cutoff, ..EMPTY }, &mut notes);
    code()
}

#[cold]
fn push_down() -> Time {
    // Fails only while the thread is being torn down.
    let _ = BELOW.try_with(|below| below.borrow_mut().push(TOP.get()));
    TOP.get().cutoff
}

#[cold]
fn pop_up() {
    TOP.set(BELOW.try_with(|below| below.borrow_mut().pop()).ok().flatten().unwrap_or(EMPTY));
}

#[inline]
pub(super) fn is_nested() -> bool {
    TOP.get().attempt != 0
}

/// Visits the frames from the innermost outwards, until one gives an answer.
fn search<R>(mut visit: impl FnMut(&mut Frame) -> Option<R>) -> Option<R> {
    let mut top = Some(TOP.get()).filter(|top| top.attempt != 0)?;
    let answer = visit(&mut top);
    TOP.set(top);
    answer.or_else(|| BELOW.try_with(|below| below.borrow_mut().iter_mut().rev().find_map(visit)).ok()?)
}

pub(super) fn holds_circuit(address: usize) -> bool {
    search(|frame| (frame.circuit == address).then_some(())).is_some()
}

/// The innermost enclosing attempt that holds this bulkhead.
pub(super) fn lender(address: usize) -> Option<LenderId> {
    search(|frame| (frame.bulkhead == address).then(|| *frame.notes.lent_as.get_or_insert_with(LenderId::new)))
}

/// The nearest timeout or deadline of the enclosing attempts.
pub(super) fn cutoff() -> Time {
    if is_nested() { TOP.get().cutoff } else { Time::NEVER }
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
    is_nested().then(|| TOP.get().attempt).filter(|attempt| *attempt != NO_ATTEMPT)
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
    search(|frame| frame.metered.then(|| frame.notes.tokens_used = Some(used)));
}
