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
