//! The timer keeps no memory for calls that have ended.

use std::future::pending;
use std::thread;

use allocation_counter::measure;
use futures_util::FutureExt;
use resilience::{Policy, Registry};
use tests::{HOUR, Outcome};
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

/// Room for a few heaps of deadlines, but not for one for each call or thread.
const FEW_HEAPS: i64 = 64 * 1_024;

fn timed_policy() -> Policy {
    Policy::builder("orders").timeout(HOUR).build_in(Registry::new()).unwrap()
}

fn single_threaded() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

fn multi_threaded() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap()
}

/// A call that waits once, and so sets its timer.
fn call_on(runtime: &Runtime, policy: &Policy) {
    assert_eq!(runtime.block_on(policy.run_once(yield_now().map(Outcome::Ok))), Ok(()));
}

#[test]
fn a_thread_that_alternates_between_runtimes_keeps_nothing_for_its_calls() {
    for make in [single_threaded, multi_threaded] {
        let (runtimes, policy) = ([make(), make(), make()], timed_policy());
        let kept = measure(|| runtimes.iter().cycle().take(3_000).for_each(|runtime| call_on(runtime, &policy)));
        assert!(kept.bytes_current < FEW_HEAPS, "{kept:?}");
    }
}

/// The counter sees only this thread, so it measures what is freed with the runtime and the policy.
#[test]
fn threads_that_have_ended_leave_nothing_with_their_runtime_or_policy() {
    let left_by = |threads| {
        let (runtime, policy) = (single_threaded(), timed_policy());
        for _ in 0..threads {
            thread::scope(|scope| scope.spawn(|| call_on(&runtime, &policy)).join().unwrap());
        }
        -measure(|| drop((runtime, policy))).bytes_current
    };
    let (one, many) = (left_by(1), left_by(1_000));
    assert!(one > 0 && many < one + FEW_HEAPS, "{one} bytes after one thread, and {many} after many");
}

#[test]
fn what_a_burst_of_waiting_calls_took_is_freed_wherever_in_it_a_long_call_began() {
    const BURST: usize = 100_000;
    for survivor in [None, Some(0), Some(BURST / 2), Some(BURST - 1)] {
        let (runtime, policy, mut long_call) = (single_threaded(), timed_policy(), None);
        let _entered = runtime.enter();
        let kept = measure(|| {
            let mut calls = Vec::from_iter((0..BURST).map(|_| Box::pin(policy.run_once(pending::<Outcome>()))));
            assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
            long_call = survivor.map(|index| calls.remove(index));
        });
        // The burst's deadlines take 5 MB or more.
        assert!(kept.bytes_current < 512 * 1_024, "{survivor:?}: {kept:?}");
        assert!(long_call.is_none_or(|call| call.now_or_never().is_none()));
    }
}

#[test]
fn calls_that_come_and_go_beside_a_long_one_leave_no_deadlines_behind() {
    let (runtime, policy) = (single_threaded(), timed_policy());
    let _entered = runtime.enter();
    let mut long_call = policy.run_once(pending::<Outcome>());
    assert!((&mut long_call).now_or_never().is_none());
    let short_call = || policy.run_once(pending::<Outcome>()).now_or_never();
    let kept = measure(|| assert!((0..50_000).all(|_| short_call().is_none())));
    assert!(kept.bytes_current < FEW_HEAPS, "{kept:?}");
}
