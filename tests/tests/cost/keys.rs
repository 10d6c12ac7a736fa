//! Keys take bounded memory.

use std::future::ready;

use resilience::{Policy, Registry};
use tests::{Outcome, apply};

async fn keyed(policy: &Policy, key: &str, outcome: Outcome) -> Outcome {
    policy.run_once(ready(outcome)).key(key).await
}

/// One successful call for each of many keys that are not used again.
async fn churn(policy: &Policy, keys: std::ops::Range<u32>) {
    for key in keys {
        assert_eq!(keyed(policy, &format!("passing-{key}"), Ok(())).await, Ok(()));
    }
}

#[test]
fn memory_is_bounded_by_max_keys_and_a_known_key_allocates_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let registry = Registry::new();
    apply(&registry, "[policies.a]\nmax_keys = 1000\ncircuit = true\nbulkhead = true");
    let policy = registry.policy("a").unwrap();
    let measure = |keys| allocation_counter::measure(|| runtime.block_on(churn(&policy, keys)));
    runtime.block_on(churn(&policy, 0..1));
    let (filled, churned) = (measure(1..1_000).bytes_current, measure(1_000..50_000).bytes_current);
    assert!(filled + churned < 1_000 * 1_024, "{filled} + {churned} bytes");
    // The map's tables may double once, as deletions leave marks in them.
    assert!(churned < filled / 4, "{filled} + {churned} bytes");

    let long = "k".repeat(200);
    let known = || ["short", &long].iter().for_each(|key| runtime.block_on(keyed(&policy, key, Ok(()))).unwrap());
    known();
    assert_eq!(allocation_counter::measure(known).count_total, 0);
}

#[test]
fn the_calls_of_a_known_key_free_what_a_burst_of_keys_took_and_allocate_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let registry = Registry::new();
    apply(&registry, "[policies.a]\nmax_keys = 1000000\ncircuit = true\nbulkhead = true");
    let policy = registry.policy("a").unwrap();
    let measure = |keys| allocation_counter::measure(|| runtime.block_on(churn(&policy, keys)));
    measure(0..1);
    let burst = measure(1..40_000).bytes_current;

    runtime.block_on(async { tokio::time::advance(tests::secs(61)).await });
    let known = || (0..2_000).for_each(|_| runtime.block_on(keyed(&policy, "passing-0", Ok(()))).unwrap());
    let swept = allocation_counter::measure(known);
    assert_eq!(swept.count_total, 0);
    assert!(burst + swept.bytes_current < burst / 8, "{burst} + {} bytes", swept.bytes_current);

    // The index follows as new keys come.
    let left = burst + swept.bytes_current + measure(40_000..40_100).bytes_current;
    assert!(left < 1_124 * 1_024, "{left} bytes");
}
