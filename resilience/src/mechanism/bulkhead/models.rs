//! Loom runs each of these races of the real bulkhead in every order.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Wake, Waker};

use loom::cell::UnsafeCell;
use loom::thread;

use super::*;
use crate::base::priority::Priority;
use crate::options::Group;
use crate::runtime::clock;
use crate::runtime::sync::Standing;

const HERE: Stripe = Stripe(0);
const THERE: Stripe = Stripe(2);

fn settings(concurrency: u32) -> Arc<BulkheadSettings> {
    let mut options = Options::default();
    options.fill(Group::Bulkhead, &Options::default());
    Arc::new(BulkheadSettings { concurrency, ..BulkheadSettings::read(&options) })
}

/// A bulkhead that has been used, so that its slots are parked on an open stripe.
fn warm(concurrency: u32) -> Arc<ConcurrencyLimiter> {
    let slots = ConcurrencyLimiter::create(settings(concurrency), MaybeStriped::wide());
    let held: Vec<Slot> = (0..concurrency).map(|_| take(&slots, HERE).unwrap()).collect();
    held.into_iter().for_each(|slot| slots.release(slot, None, HERE, true, None));
    Arc::new(slots)
}

fn take(slots: &ConcurrencyLimiter, stripe: Stripe) -> Option<Slot> {
    slots.take_parked(stripe).or_else(|| {
        if let Acquired::Slot(slot) = slots.acquire(None, Caller::default(), None, clock::now) {
            Some(slot)
        } else {
            None
        }
    })
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn queue(slots: &ConcurrencyLimiter, lender: Option<LenderId>) -> (WaiterId, Arc<Woken>) {
    let woken = Arc::<Woken>::default();
    let Acquired::Queued(id, _) = slots.acquire(lender, Caller::default(), Some(&woken.clone().into()), clock::now)
    else {
        panic!("not queued")
    };
    (id, woken)
}

fn was_served(slots: &ConcurrencyLimiter, (id, woken): &(WaiterId, Arc<Woken>)) -> bool {
    woken.0.load(Ordering::SeqCst) && matches!(slots.collect(*id, None, Waker::noop()), Poll::Ready(Some(_)))
}

fn load(slots: &ConcurrencyLimiter) -> (u64, u64) {
    let status = slots.status();
    (status.in_flight, status.queued)
}

fn spawn<T: Send + 'static>(
    slots: &Arc<ConcurrencyLimiter>,
    work: impl FnOnce(&ConcurrencyLimiter) -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    let slots = slots.clone();
    thread::spawn(move || work(&slots))
}

#[test]
fn two_threads_never_hold_one_slot_and_the_second_sees_what_the_first_did() {
    for other in [HERE, THERE] {
        loom::model(move || {
            // Loom fails the model if two accesses to the cell are not ordered.
            let (slots, guarded) = (warm(1), std::rc::Rc::new(UnsafeCell::new(())));
            let threads = [HERE, other].map(|stripe| {
                let (slots, guarded) = (slots.clone(), guarded.clone());
                thread::spawn(move || {
                    let slot = take(&slots, stripe)?;
                    guarded.with_mut(|_| ());
                    slots.release(slot, None, stripe, true, None);
                    Some(())
                })
            });
            assert_ne!(threads.map(|thread| thread.join().unwrap()), [None, None]);
            assert_eq!(load(&slots), (0, 0));
        });
    }
}

#[test]
fn a_slot_that_is_parked_on_another_stripe_is_not_refused() {
    loom::model(|| {
        let slots = warm(2);
        let other = spawn(&slots, |slots| take(slots, THERE));
        assert!(take(&slots, HERE).is_some() && other.join().unwrap().is_some());
        assert_eq!((take(&slots, HERE), load(&slots)), (None, (2, 0)));
    });
}

#[test]
fn a_slot_that_is_parked_while_a_call_queues_reaches_that_call() {
    loom::model(|| {
        let slots = warm(1);
        let held = take(&slots, HERE).unwrap();
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        let woken = Arc::<Woken>::default();
        let acquired = slots.acquire(None, Caller::default(), Some(&woken.clone().into()), clock::now);
        holder.join().unwrap();
        match acquired {
            Acquired::Queued(id, _) => assert!(was_served(&slots, &(id, woken))),
            other => assert!(matches!(other, Acquired::Slot(_))),
        }
        assert_eq!(load(&slots), (1, 0));
    });
}

#[test]
fn a_newcomer_never_gets_the_slot_that_is_freed_for_a_waiter() {
    loom::model(|| {
        let slots = warm(1);
        let (held, waiter) = (take(&slots, HERE).unwrap(), queue(&slots, None));
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        assert_eq!(take(&slots, HERE), None);
        holder.join().unwrap();
        assert!(was_served(&slots, &waiter));
    });
}

#[test]
fn a_waiter_that_leaves_as_it_is_served_loses_no_slot() {
    loom::model(|| {
        let slots = warm(1);
        let (held, (leaver, _), next) = (take(&slots, HERE).unwrap(), queue(&slots, None), queue(&slots, None));
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        slots.leave(leaver);
        holder.join().unwrap();
        assert!(was_served(&slots, &next));
        assert_eq!(load(&slots), (1, 0));
    });
}

/// A bulkhead of one slot, which is held, and one place, which a normal call has.
fn full() -> (Arc<ConcurrencyLimiter>, Slot, (WaiterId, Arc<Woken>)) {
    let slots = warm(1);
    slots.configure(&Arc::new(BulkheadSettings { queue: 1, ..(*settings(1)).clone() }), &mut Deferred::default());
    let (held, waiter) = (take(&slots, HERE).unwrap(), queue(&slots, None));
    (slots, held, waiter)
}

fn queue_high(slots: &ConcurrencyLimiter) -> (WaiterId, Arc<Woken>) {
    let caller = Caller { standing: Standing { priority: Priority::High, patience: None }, ..Caller::default() };
    let woken = Arc::<Woken>::default();
    let Acquired::Queued(id, _) = slots.acquire(None, caller, Some(&woken.clone().into()), clock::now) else {
        panic!("refused")
    };
    (id, woken)
}

#[test]
fn a_slot_that_is_freed_as_a_higher_call_comes_to_a_full_queue_goes_to_that_call() {
    loom::model(|| {
        let (slots, held, (lower, woken)) = full();
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        let higher = queue_high(&slots);
        holder.join().unwrap();
        // It was displaced, or else it had been called, and now keeps its place.
        let collected = slots.collect(lower, None, Waker::noop());
        assert!(woken.0.load(Ordering::SeqCst) && matches!(collected, Poll::Ready(None) | Poll::Pending));
        assert!(was_served(&slots, &higher));
        assert_eq!(load(&slots), (1, collected.is_pending().into()));
    });
}

#[test]
fn a_waiter_that_leaves_as_it_is_displaced_is_forgotten() {
    loom::model(|| {
        let (slots, _held, (lower, _)) = full();
        let leaver = spawn(&slots, move |slots| slots.leave(lower));
        queue_high(&slots);
        leaver.join().unwrap();
        assert!(!slots.locked.lock().table.queue.is_displaced(lower));
        assert_eq!(load(&slots), (1, 1));
    });
}

#[test]
fn a_lent_slot_is_freed_once_by_whichever_of_lender_and_borrower_ends_last() {
    loom::model(|| {
        let (slots, lender) = (warm(2), Some(LenderId::new()));
        let (held, _other) = (take(&slots, HERE).unwrap(), take(&slots, HERE).unwrap());
        let Acquired::Slot(borrowed) = slots.acquire(lender, Caller::default(), None, clock::now) else {
            panic!("not lent")
        };
        let outer = spawn(&slots, move |slots| slots.release(held, lender, HERE, true, None));
        assert_eq!(take(&slots, HERE), None);
        slots.release(borrowed, None, THERE, true, None);
        outer.join().unwrap();
        assert_eq!(load(&slots), (1, 0));
    });
}

#[test]
fn a_slot_that_is_freed_while_the_limit_shrinks_is_not_given_out_again() {
    loom::model(|| {
        let slots = warm(2);
        let (held, _other) = (take(&slots, HERE).unwrap(), take(&slots, HERE).unwrap());
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        slots.configure(&settings(1), &mut Deferred::default());
        holder.join().unwrap();
        assert_eq!((take(&slots, HERE), load(&slots)), (None, (1, 0)));
    });
}

#[test]
fn a_limit_that_grows_while_a_slot_is_freed_serves_one_waiter_for_each() {
    loom::model(|| {
        let slots = warm(1);
        let (held, waiters) = (take(&slots, HERE).unwrap(), [(); 3].map(|()| queue(&slots, None)));
        let holder = spawn(&slots, move |slots| slots.release(held, None, HERE, true, None));
        slots.configure(&settings(2), &mut Deferred::default());
        holder.join().unwrap();
        assert_eq!(waiters.map(|waiter| was_served(&slots, &waiter)), [true, true, false]);
    });
}

#[test]
fn a_parked_slot_is_taken_and_freed_while_another_thread_holds_the_lock() {
    loom::model(|| {
        let slots = warm(1);
        let locked = slots.locked.lock();
        // Loom fails the model if this would wait for ever.
        spawn(&slots, |slots| slots.release(take(slots, HERE).unwrap(), None, HERE, true, None)).join().unwrap();
        drop(locked);
        assert_eq!(load(&slots), (0, 0));
    });
}
