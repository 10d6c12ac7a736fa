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

    pub fn join(&mut self, request: Request, waker: Waker) -> WaiterId {
        let id = WaiterId(self.next);
        self.next = self.next.saturating_add(1);
        self.waiting.insert(id, (request, waker));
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

    /// The waiter's grant, if it has been served. If not, its waker is swapped with `waker`, so that the caller drops
    /// the old one outside the lock.
    pub fn collect(&mut self, id: WaiterId, waker: &mut Waker) -> Option<Grant> {
        if let Some((_, stored)) = self.waiting.get_mut(&id) {
            std::mem::swap(stored, waker);
        }
        self.served.remove(&id)
    }

    /// Removes the waiter, and returns its grant if it had been served. Its waker goes to `spent`, to be dropped outside
    /// the lock.
    pub fn leave(&mut self, id: WaiterId, spent: &mut Option<Waker>) -> Option<Grant> {
        *spent = self.waiting.remove(&id).map(|(_, waker)| waker);
        self.served.remove(&id)
    }
}
