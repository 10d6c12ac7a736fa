//! Neglected waiters on the real clock, among threads and runtimes. A task that is held up here waits for ever.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use futures_util::FutureExt;
use futures_util::future::{join_all, poll_fn};
use resilience::RejectionKind::TimedOut;
use resilience::{Bulkhead, PolicyBuilder, RateLimit};
use tests::{Call, HOUR, Outcome, Subject, kind, ms, secs};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::neglect;

fn threaded(workers: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(workers).enable_time().build().unwrap()
}

/// Its timers ring only inside `block_on`.
fn undriven() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

/// A queue behind one call that never ends, until a reload lets others through.
struct Jam {
    subject: Subject,
    options: fn(PolicyBuilder, bool) -> PolicyBuilder,
    _holder: Call,
}

impl Jam {
    /// One for a slot and one for tokens.
    fn each() -> [Self; 2] {
        let options: [fn(PolicyBuilder, bool) -> PolicyBuilder; 2] = [
            |p, eased| p.bulkhead(Bulkhead::new().concurrency(1 + u32::from(eased)).queue(999).max_wait(HOUR)),
            |p, eased| {
                let limit = RateLimit::new().rate(1).burst(1).max_wait(999 * HOUR);
                p.rate_limit(limit.per(if eased { ms(5) } else { HOUR }))
            },
        ];
        options.map(|options| {
            let subject = Subject::build(|p| options(p, false));
            Self { _holder: neglect(subject.hang()), subject, options }
        })
    }

    fn neglect_on(&self, runtime: &Runtime) -> Call {
        let _entered = runtime.enter();
        neglect(self.subject.call(Ok(())))
    }

    /// A task that has taken its place in the queue.
    fn wait_on(&self, runtime: &Runtime) -> JoinHandle<Outcome> {
        let (mut call, (polled, was_polled)) = (self.subject.call(Ok(())), tokio::sync::oneshot::channel());
        let mut polled = Some(polled);
        let task = runtime.spawn(poll_fn(move |cx| {
            let poll = call.poll_unpin(cx);
            polled.take().map(|polled| polled.send(()));
            poll
        }));
        runtime.block_on(was_polled).unwrap();
        task
    }

    fn ease(&self) {
        self.subject.rebuild(|p| (self.options)(p, true));
    }
}

#[track_caller]
fn assert_served(runtime: &Runtime, task: JoinHandle<Outcome>) {
    assert_eq!(runtime.block_on(async { timeout(secs(20), task).await }).expect("it is held up").unwrap(), Ok(()));
}

#[test]
fn a_permit_that_a_plain_thread_frees_passes_neglected_waiters() {
    for (runtime, count) in [(threaded(1), 1), (threaded(1), 200), (undriven(), 1), (undriven(), 200)] {
        for jam in Jam::each() {
            let neglected = Vec::from_iter((0..count).map(|_| jam.neglect_on(&runtime)));
            let task = jam.wait_on(&runtime);
            jam.ease();
            assert_served(&runtime, task);
            assert_served(&runtime, runtime.spawn(neglected.into_iter().next().unwrap()));
        }
    }
}

#[test]
fn a_task_passes_the_waiters_of_a_runtime_that_is_busy_elsewhere_or_shut_down() {
    let ours = threaded(1);
    for make in [undriven, || threaded(1)] {
        for (behind, shuts_down) in [(0, false), (0, true), (1, false), (1, true)] {
            for jam in Jam::each() {
                let mut theirs = Some(make());
                let other = theirs.as_ref().unwrap();
                let (_ahead, task) = (jam.neglect_on(other), jam.wait_on(&ours));
                let _behind = Vec::from_iter((0..behind).map(|_| jam.neglect_on(other)));
                theirs.take_if(|_| shuts_down);
                jam.ease();
                assert_served(&ours, task);
            }
        }
    }
}

#[test]
fn a_runtime_that_shuts_down_with_its_waiting_tasks_leaves_the_queue_working() {
    let ours = threaded(1);
    for (make, eases_first) in [(undriven as fn() -> _, false), (undriven, true), (|| threaded(1), false)] {
        for jam in Jam::each() {
            let theirs = make();
            let (_neglected, _ahead, task, _behind) =
                (jam.neglect_on(&ours), jam.wait_on(&theirs), jam.wait_on(&ours), jam.wait_on(&theirs));
            if eases_first {
                jam.ease();
            }
            drop(theirs);
            jam.ease();
            assert_served(&ours, task);
        }
    }
}

#[test]
fn a_worker_that_frees_a_permit_for_an_idle_runtime_still_times_its_own_calls_out() {
    for jam in Jam::each() {
        let (ours, theirs, timed) = (threaded(1), undriven(), Subject::build(|p| p.timeout(ms(20))));
        let _waiters = (jam.neglect_on(&theirs), jam.wait_on(&theirs));
        let task = ours.spawn(async move {
            assert_eq!(kind(timed.hang().await), TimedOut);
            jam.ease();
            assert_eq!(kind(timed.hang().await), TimedOut);
            Ok(())
        });
        assert_served(&ours, task);
    }
}

#[test]
fn tasks_that_are_slower_to_be_polled_than_the_grace_all_get_through_and_keep_to_the_limits() {
    const CALLS: u32 = 24;
    let (runtime, done) = (threaded(2), Arc::new(AtomicBool::new(false)));
    for done in std::iter::repeat_n(done.clone(), 4) {
        runtime.spawn(async move {
            while !done.load(SeqCst) {
                thread::sleep(ms(12));
                yield_now().await;
            }
        });
    }
    let (began, running, started) = (Instant::now(), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let slots = Subject::build(|p| p.bulkhead(Bulkhead::new().concurrency(2).max_wait(HOUR)));
    let tokens = Subject::build(|p| p.rate_limit(RateLimit::new().rate(50).burst(2).max_wait(HOUR)));
    let tasks = (0..CALLS).flat_map(|_| {
        let (running, started) = (running.clone(), started.clone());
        let in_slot = slots.once(async move {
            assert!(running.fetch_add(1, SeqCst) < 2, "over the concurrency");
            sleep(ms(1)).await;
            running.fetch_sub(1, SeqCst);
            Ok(())
        });
        let paid = tokens.once(async move {
            assert!((started.fetch_add(1, SeqCst) as u128) < 2 + began.elapsed().as_millis() / 20, "over the rate");
            Ok(())
        });
        [runtime.spawn(in_slot), runtime.spawn(paid)]
    });
    let results = runtime.block_on(async { timeout(secs(120), join_all(tasks)).await });
    done.store(true, SeqCst);
    assert!(results.expect("they are held up").into_iter().all(|result| result.unwrap().is_ok()));
    assert_eq!((slots.load(), tokens.bucket().queued), ((0, 0), 0));
}
