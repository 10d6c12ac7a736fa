//! What a body, and the calls nested in it, can learn about the attempts that they run in.
//!
//! Each attempt shows a [`Frame`] and [`Notes`], which `stack.rs` holds while its body is being polled.

mod stack;

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::time::Duration;

use stack::depth;
pub(super) use stack::{Owner, for_each_attempt, is_in_use, keep_first_picks, lone_attempt, run_with, search};

use super::nested::Nested;
use super::picks::Picks;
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

impl Frame {
    #[inline(always)]
    fn own_attempt(self) -> Option<u32> {
        self.attempt.filter(|_| self.ends_here)
    }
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
    const NONE: Self = Self { lent_as: None, tokens_used: None, nested: Nested::NONE };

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

thread_local! {
    /// The number of an attempt whose outcome a hook is looking at, or 0, and the depth of the stack then.
    static ENDED: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
}

/// Runs `code` in a frame that is no attempt's own, and so takes no picks.
#[inline(always)]
pub(super) fn run_in<R>(frame: Frame, notes: &mut Notes, code: impl FnOnce() -> R) -> R {
    struct Copied<'a>(Frame, &'a mut Notes, Picks);
    impl Owner for Copied<'_> {
        fn frame(&self) -> Frame {
            self.0
        }

        fn notes(&self) -> Option<Notes> {
            Some(*self.1)
        }

        fn keep(&mut self, notes: Notes) {
            *self.1 = notes;
        }

        fn picks(&mut self) -> &mut Picks {
            &mut self.2
        }
    }
    run_with(&mut Copied(frame, notes, Picks::default()), code)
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
