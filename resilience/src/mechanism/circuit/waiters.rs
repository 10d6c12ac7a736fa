//! The patient calls that wait for a circuit, which takes them in turns.
//!
//! While it is open, the oldest sleeps until a probe is due, and the rest until they are woken. Once it has closed, they
//! go in a batch that grows by one with each answer, and so doubles in each round trip.

use std::task::Waker;
use std::time::Duration;

use crate::runtime::clock::{self, Time};
use crate::runtime::sync::{HasQueue, Queue, QueueLock, Rank, WaiterId, Wakers};

/// The time between turns that may not get past the circuit.
const REST: Duration = Duration::from_millis(100);
/// The batch also grows once nobody has had a turn for this long, since its calls may be slow or hung.
const GROWS_ANYWAY_AFTER: Duration = Duration::from_secs(1);

/// Whom a circuit lets through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admits {
    Calls,
    ProbeFrom(Time),
    Nobody,
}

pub(crate) enum Turn {
    Come,
    /// Look again when woken, and at this time.
    Waiting(Option<Time>),
}

/// What became of a call that had its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TurnEnd {
    Answered,
    Unanswered,
    /// The circuit did not admit it after all.
    Refused,
}

pub(crate) struct Waiters(QueueLock<Locked>);

struct Locked {
    queue: Queue,
    admits: Admits,
    /// The turns that have been taken and have not ended.
    out: u64,
    /// How many may be out.
    batch: u64,
    last_call: Option<Time>,
    rests_until: Option<Time>,
}

impl HasQueue for Locked {
    fn queue(&mut self) -> &mut Queue {
        &mut self.queue
    }
}

impl Waiters {
    pub(super) fn new() -> Self {
        let (queue, admits) = (Queue::default(), Admits::Nobody);
        Self(QueueLock::new(Locked { queue, admits, out: 0, batch: 1, last_call: None, rests_until: None }))
    }

    /// Under the circuit's lock, so that the latest word is the last.
    pub(super) fn follow(&self, admits: Admits, wakers: &mut Wakers) {
        if self.0.lock().admits != admits {
            self.update(None, wakers, |locked, _, _| {
                locked.admits = admits;
                if admits == Admits::Calls {
                    // The probe's turn is the first batch. Any others are of probes that hang.
                    (locked.out, locked.batch, locked.rests_until) = (locked.out.min(1), 1, None);
                }
            });
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().queue.is_empty()
    }

    /// A place, and the time at which to ask for its turn if nothing wakes it before.
    pub fn join(&self, rank: Rank, waker: &Waker) -> (WaiterId, Option<Time>) {
        let wakers = &mut Wakers::default();
        let locked = &mut *self.0.lock();
        let id = locked.queue.join(rank, 1, waker);
        let due = locked.serve(clock::now(), Some(id), wakers);
        self.0.keep_watch(&mut locked.queue, wakers);
        (id, due)
    }

    /// A turn that has come must be [ended](Self::end_turn).
    pub fn collect(&self, id: WaiterId, waker: &Waker) -> Turn {
        let mut has_come = false;
        let due = self.update(Some(id), &mut Wakers::default(), |locked, now, wakers| {
            locked.serve(now, Some(id), wakers);
            let is_due = match locked.admits {
                Admits::Calls => locked.out < locked.batch,
                Admits::ProbeFrom(from) => now >= from && locked.rests_until.is_none_or(|until| now >= until),
                Admits::Nobody => false,
            };
            has_come =
                locked.queue.arrive((id, 1), waker, wakers, |is_first| (is_first && is_due).then_some(())).is_some();
            locked.out += u64::from(has_come);
            if has_come && locked.admits != Admits::Calls {
                locked.rests_until = Some(now + REST);
            }
        });
        if has_come { Turn::Come } else { Turn::Waiting(due) }
    }

    pub fn end_turn(&self, end: TurnEnd) {
        self.update(None, &mut Wakers::default(), |locked, now, _| {
            locked.out = locked.out.saturating_sub(1);
            match end {
                TurnEnd::Answered => locked.batch += 1,
                TurnEnd::Unanswered => {}
                TurnEnd::Refused => locked.rests_until = Some(now + REST),
            }
        });
    }

    pub fn leave(&self, id: WaiterId) {
        self.update(None, &mut Wakers::default(), |locked, _, wakers| locked.queue.leave(id, wakers));
    }

    /// Runs a step, and then does as [`Locked::serve`].
    fn update(
        &self,
        polled: Option<WaiterId>,
        wakers: &mut Wakers,
        step: impl FnOnce(&mut Locked, Time, &mut Wakers),
    ) -> Option<Time> {
        let locked = &mut *self.0.lock();
        let now = clock::now();
        step(locked, now, wakers);
        let due = locked.serve(now, polled, wakers);
        self.0.keep_watch(&mut locked.queue, wakers);
        due
    }
}

impl Locked {
    /// Calls the waiters whose turn it is. If the one that is being `polled` is the next, it returns when that is due.
    fn serve(&mut self, now: Time, polled: Option<WaiterId>, wakers: &mut Wakers) -> Option<Time> {
        self.queue.lapse(now, wakers);
        loop {
            let ((oldest, _), going) = (self.queue.oldest()?, self.out + self.queue.held());
            let due = match self.admits {
                Admits::Calls if going < self.batch => None,
                Admits::Calls => self.last_call.map(|last| last + GROWS_ANYWAY_AFTER),
                Admits::ProbeFrom(from) if self.queue.held() == 0 => Some(from),
                Admits::ProbeFrom(_) | Admits::Nobody => return None,
            };
            if let Some(due) = due.max(self.rests_until).filter(|due| now < *due) {
                return self.queue.appoint(due, polled, wakers);
            }
            (self.batch, self.last_call) = (self.batch.max(going + 1), Some(now));
            self.queue.call(oldest, now, wakers);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::alone;
    use crate::runtime::sync::Standing;

    #[test]
    fn a_waiter_that_is_called_has_its_turn_only_if_the_circuit_still_admits_it() {
        alone(|| {
            let waiters = Waiters::new();
            assert!(waiters.is_empty());
            let ids = [(); 5].map(|()| waiters.join(Standing::default().rank(), Waker::noop()).0);
            let has_turn = |place: usize| matches!(waiters.collect(ids[place], Waker::noop()), Turn::Come);
            assert!(!waiters.is_empty() && !has_turn(0));

            waiters.follow(Admits::Calls, &mut Wakers::default());
            assert_eq!([0, 1].map(has_turn), [true, false]);
            waiters.end_turn(TurnEnd::Answered);
            waiters.follow(Admits::Nobody, &mut Wakers::default());
            assert!(!has_turn(1));
            waiters.follow(Admits::ProbeFrom(Time::MAX), &mut Wakers::default());
            assert!(!has_turn(2));
        });
    }
}
