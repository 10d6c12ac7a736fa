//! Watching for hangs keeps no memory for calls that have ended.

use std::future::pending;

use allocation_counter::measure;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use resilience::{Bulkhead, Circuit, Policy, Registry, Retry};
use tests::{Outcome, secs};
use tokio::runtime::Builder;
use tokio::time::advance;

#[test]
fn what_a_burst_of_stalled_calls_took_is_freed_wherever_in_it_long_calls_began() {
    const BURST: usize = 20_000;
    for survivors in [vec![], vec![0], vec![BURST - 1], vec![BURST - 1, BURST / 2, 0]] {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let policy = Policy::builder("orders").circuit(Circuit::new().stall_after(secs(1)).min_calls(u32::MAX));
        let policy = policy.retry(Retry::new()).bulkhead(Bulkhead::new().concurrency(u32::MAX));
        let (policy, mut long_calls) = (policy.build_in(Registry::new()).unwrap(), Vec::new());
        let hang = || policy.run(pending::<Outcome>).boxed();
        let wait = async |calls: &mut Vec<BoxFuture<Outcome>>| {
            advance(secs(60)).await;
            assert!(hang().now_or_never().is_none());
            assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
        };
        let kept = measure(|| {
            runtime.block_on(async {
                let mut calls = Vec::from_iter((0..BURST).map(|_| hang()));
                wait(&mut calls).await;
                wait(&mut calls).await;
                long_calls.extend(survivors.iter().map(|index| calls.remove(*index)));
                drop(calls);
                for _ in 0..8 {
                    wait(&mut long_calls).await;
                }
            });
        });
        // The burst takes over 2 MB.
        assert!(kept.bytes_current < 64 * 1_024, "{survivors:?}: {kept:?}");
    }
}
