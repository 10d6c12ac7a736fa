//! Waiting, for blocking code. It needs no runtime, and relies on none: the parked thread may be the one that drives it.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use crate::runtime::clock::{self, Time};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn new_waker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Lends a waker that ends this thread's [`park_until`].
#[inline(always)]
pub(crate) fn with_waker<R>(mut code: impl FnMut(&Waker) -> R) -> R {
    thread_local! {
        static WAKER: Waker = new_waker();
    }
    WAKER.try_with(&mut code).unwrap_or_else(|_| at_thread_exit(&mut code))
}

#[cold]
fn at_thread_exit<R>(code: &mut dyn FnMut(&Waker) -> R) -> R {
    code(&new_waker())
}

/// Returns at `time`, when woken, or for no reason.
pub(crate) fn park_until(time: Option<Time>) {
    let Some(time) = time else { return thread::park() };
    let (left, began) = (time.since(clock::now()), Instant::now());
    thread::park_timeout(left);
    if began.elapsed() >= left {
        clock::catch_up(time);
    }
}
