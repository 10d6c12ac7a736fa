//! Where a call's [`Log`] is while its body is polled, so that `pick` can find it, and where spare logs wait.

use std::cell::{Cell, RefCell};

use super::log::Log;

/// As many calls can pick at once on a thread without allocating.
const MOST_SPARE: usize = 1_024;

#[expect(clippy::vec_box, reason = "a call holds its log in one word, and moves it here at each poll")]
struct Loans {
    /// By the depth of the attempt's frame.
    lent: Vec<Option<Box<Log>>>,
    spare: Vec<Box<Log>>,
}

thread_local! {
    /// How many are lent. It has no destructor, so it is all that a call without picks has to read.
    static LENT: Cell<usize> = const { Cell::new(0) };
    static LOANS: RefCell<Loans> = const { RefCell::new(Loans { lent: Vec::new(), spare: Vec::new() }) };
}

/// `None` on a thread that is being torn down. No log may be dropped or settled meanwhile, since that can run user code.
#[inline(always)]
fn with_loans<R>(work: impl FnOnce(&mut Loans) -> R) -> Option<R> {
    LOANS.try_with(|loans| work(&mut loans.borrow_mut())).ok()
}

impl Loans {
    #[inline]
    fn reach(&mut self, depth: usize) {
        if self.lent.len() <= depth {
            self.lent.resize_with(depth + 1, || None);
        }
    }
}

#[inline(always)]
pub(super) fn any() -> bool {
    LENT.get() > 0
}

pub(super) fn lend(depth: usize, log: &mut Option<Box<Log>>) {
    with_loans(|loans| {
        loans.reach(depth);
        loans.lent[depth] = log.take();
        LENT.set(LENT.get() + 1);
    });
}

#[inline(always)]
pub(super) fn take_back(depth: usize, log: &mut Option<Box<Log>>) {
    if let Some(lent) = with_loans(|loans| loans.lent.get_mut(depth)?.take()).flatten() {
        LENT.set(LENT.get() - 1);
        *log = Some(lent);
    }
}

/// Works on the log of the attempt at this depth, if it has one.
#[inline]
pub(super) fn with_log(depth: usize, work: impl FnOnce(&mut Log)) {
    if any() {
        with_loans(|loans| loans.lent.get_mut(depth)?.as_deref_mut().map(work));
    }
}

/// As [`with_log`], but it is given one if it has none.
#[inline(always)]
pub(super) fn with_new_log<R>(depth: usize, work: impl FnOnce(&mut Log) -> R) -> Option<R> {
    with_loans(|loans| {
        loans.reach(depth);
        work(loans.lent[depth].get_or_insert_with(|| {
            LENT.set(LENT.get() + 1);
            loans.spare.pop().unwrap_or_default()
        }))
    })
}

/// Keeps an empty log for the next call.
#[inline]
pub(super) fn recycle(log: Box<Log>) {
    with_loans(|loans| (loans.spare.len() < MOST_SPARE).then(|| loans.spare.push(log)));
}
