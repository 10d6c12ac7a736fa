//! A first-in-first-out queue of waiting tasks, which any of them may leave at any time.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::task::Waker;

use super::Wakers;

/// A place in a queue. Older places are smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaiterId(NonZeroU64);

/// Each waiter asks for a `Request`, and is served a `Grant`, which stays here until it is collected.
pub(crate) struct Queue<Request, Grant> {
    waiting: BTreeMap<WaiterId, (Request, Waker)>,
    served: BTreeMap<WaiterId, Grant>,
    next: NonZeroU64,
}

impl<Request: Copy, Grant> Queue<Request, Grant> {
    pub fn new() -> Self {
        Self { waiting: BTreeMap::new(), served: BTreeMap::new(), next: NonZeroU64::MIN }
    }

    /// The waiters that are not served yet.
    #[inline]
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn join(&mut self, request: Request, waker: &Waker) -> WaiterId {
        let id = WaiterId(self.next);
        self.next = self.next.saturating_add(1);
        self.waiting.insert(id, (request, waker.clone()));
        id
    }

    #[inline]
    pub fn oldest(&self) -> Option<(WaiterId, Request)> {
        self.waiting.first_key_value().map(|(id, (request, _))| (*id, *request))
    }

    pub fn serve(&mut self, id: WaiterId, grant: Grant, wakers: &mut Wakers) {
        if let Some((_, waker)) = self.waiting.remove(&id) {
            self.served.insert(id, grant);
            wakers.push(waker);
        }
    }

    /// Has the oldest waiter look again at how long it must wait.
    pub fn nudge_oldest(&self, wakers: &mut Wakers) {
        if let Some((_, (_, waker))) = self.waiting.first_key_value() {
            wakers.push(waker.clone());
        }
    }

    /// The waiter's grant, if it has been served. If not, `waker` is the one to wake, and any that it replaces goes to
    /// `spent`, to be dropped outside the lock.
    pub fn collect(&mut self, id: WaiterId, waker: &Waker, spent: &mut Option<Waker>) -> Option<Grant> {
        let grant = self.served.remove(&id);
        if grant.is_none()
            && let Some((_, stored)) = self.waiting.get_mut(&id).filter(|(_, stored)| !stored.will_wake(waker))
        {
            *spent = Some(std::mem::replace(stored, waker.clone()));
        }
        grant
    }

    /// Removes the waiter, and returns its grant if it had been served. Its waker goes to `spent`.
    pub fn leave(&mut self, id: WaiterId, spent: &mut Option<Waker>) -> Option<Grant> {
        *spent = self.waiting.remove(&id).map(|(_, waker)| waker);
        self.served.remove(&id)
    }
}
