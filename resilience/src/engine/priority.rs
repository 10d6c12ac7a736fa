//! A call's priority: its own, or that of the call around it.

use super::attempt::State;
use super::call::Call;
use super::context;
use crate::base::priority::Priority;

impl Call {
    /// It does nothing once the call has been polled.
    #[inline]
    pub fn set_priority(&mut self, priority: Priority) {
        if matches!(self.attempt.state, State::New) {
            self.params.terms.priority = Some(priority);
        }
    }

    #[inline]
    pub(super) fn priority(&self) -> Priority {
        self.params.terms.priority.unwrap_or_default()
    }

    #[cold]
    pub(super) fn inherit_priority(&mut self) {
        self.params.terms.priority = self.params.terms.priority.or_else(context::priority);
    }
}
