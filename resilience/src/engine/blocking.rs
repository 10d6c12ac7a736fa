//! Drives a call on the caller's thread, which it parks for each wait. A body that blocks cannot be cut short.

use std::thread;

use super::admit::Blocked;
use super::call::Call;
use crate::base::rejection::RejectionKind;
use crate::runtime::timer::park;

impl Call {
    /// Waits out any backoff, gets admitted, and runs `body` to its end.
    #[inline(always)]
    pub fn attempt_blocking<R>(&mut self, body: impl FnOnce() -> R) -> Result<R, RejectionKind> {
        while let Err(blocked) = park::with_waker(|waker| self.admit(waker)) {
            match blocked {
                Blocked::Refused(kind) => return Err(kind),
                Blocked::Waiting => park::park_until(self.wake_at()),
                Blocked::Yield => thread::yield_now(),
            }
        }
        Ok(self.enter(self.attempt.timing().times_out, body))
    }
}
