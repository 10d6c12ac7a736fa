//! A state for each key, within a bound.

use std::future::{pending, ready};

use futures_util::poll;
use resilience::{CircuitState, Config, Policy, Registry, RejectionKind, resilient, testing};
use tests::{Outcome, TRANSIENT, call, kind, secs};

use crate::{apply, registry_with};

const TOUCHY: &str = "circuit = { consecutive_failures = 1, open_jitter = 0 }";

fn policy(max_keys: u32, options: &str) -> (Registry, Policy) {
    let registry = registry_with(Config::from_toml(&format!("[policies.a]\nmax_keys = {max_keys}\n{options}")));
    let policy = registry.policy("a").unwrap();
    (registry, policy)
}

async fn keyed(policy: &Policy, key: &str, outcome: Outcome) -> Outcome {
    policy.run_once(ready(outcome)).key(key).await
}

/// One successful call for each of many keys that are not used again.
async fn churn(policy: &Policy, keys: std::ops::Range<u32>) {
    for key in keys {
        assert_eq!(keyed(policy, &format!("passing-{key}"), Ok(())).await, Ok(()));
    }
}

#[resilient(circuit(name = "tenants", consecutive_failures = 1), key = tenant, max_keys = 2)]
async fn for_tenant(tenant: &str, outcome: Outcome) -> Outcome {
    outcome
}

#[tokio::test(start_paused = true)]
async fn the_attribute_and_the_builder_share_each_keys_circuit_and_no_other() {
    let isolation = testing::isolate();
    let built = Policy::builder("built").circuit("tenants").max_keys(2).build().unwrap();
    assert_eq!(for_tenant("bad", Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(for_tenant("bad", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(kind(keyed(&built, "bad", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(call(&built, Ok(())).await, Ok(()));

    churn(&built, 0..20).await;
    for tenant in 0..20 {
        assert_eq!(for_tenant(&tenant.to_string(), Ok(())).await, Ok(()));
    }
    assert_eq!(isolation.registry().snapshot().circuit("tenants").unwrap().keys, 2);
    assert_eq!(isolation.registry().circuit("tenants").unwrap().open_keys(), ["bad"]);
}

#[tokio::test(start_paused = true)]
async fn a_named_limit_is_one_total_unless_it_says_otherwise() {
    for (limit, split) in [
        ("rate = 1", true),
        ("rate = 1, per_key = false", false),
        ("rate = 1, name = \"r\"", false),
        ("rate = 1, name = \"r\", per_key = true", true),
    ] {
        let (_registry, policy) = policy(10, &format!("rate_limit = {{ {limit} }}"));
        keyed(&policy, "x", Ok(())).await.unwrap();
        assert_eq!(keyed(&policy, "y", Ok(())).await.is_ok(), split, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_is_not_evicted() {
    let (_registry, policy) = policy(3, "bulkhead = { concurrency = 1, queue = 0 }");
    let mut busy = Box::pin(policy.run_once(pending::<Outcome>()).key("busy"));
    assert!(poll!(&mut busy).is_pending());
    churn(&policy, 0..100).await;
    assert_eq!(kind(keyed(&policy, "busy", Ok(())).await), RejectionKind::BulkheadFull);
}

#[tokio::test(start_paused = true)]
async fn an_idle_keys_bulkhead_makes_room_so_that_later_keys_do_not_share_one() {
    let (_registry, policy) = policy(3, "bulkhead = { concurrency = 1, queue = 0 }");
    churn(&policy, 0..100).await;
    let mut busy = Box::pin(policy.run_once(pending::<Outcome>()).key("busy"));
    assert!(poll!(&mut busy).is_pending());
    assert_eq!(keyed(&policy, "other", Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_throttled_key_is_not_evicted() {
    let (registry, policy) = policy(3, "rate_limit = { rate = 1, burst = 500 }");
    policy.run_once(ready(Outcome::Ok(()))).key("greedy").cost(500).await.unwrap();
    for key in 0..100 {
        churn(&policy, key..key + 1).await;
        tokio::time::advance(secs(1)).await;
    }
    let again = policy.run_once(ready(Outcome::Ok(()))).key("greedy").cost(101).await;
    assert_eq!(kind(again), RejectionKind::RateLimited);
    assert_eq!(registry.snapshot().rate_limits[0].keys, 3);
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_tokens_are_back_makes_room_so_that_later_keys_do_not_share_a_limit() {
    let (_registry, policy) = policy(3, "rate_limit = { rate = 1 }");
    for round in 0..10 {
        churn(&policy, 3 * round..3 * round + 3).await;
        tokio::time::advance(secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_key_is_kept_until_a_window_after_its_break() {
    let (registry, policy) = policy(3, TOUCHY);
    let circuit = registry.circuit("a").unwrap();
    keyed(&policy, "bad", Err(TRANSIENT)).await.unwrap_err();
    tokio::time::advance(secs(59)).await;
    churn(&policy, 0..100).await;
    assert_eq!(circuit.key_state("bad"), Some(CircuitState::Open));
    tokio::time::advance(secs(2)).await;
    churn(&policy, 100..200).await;
    assert_eq!(circuit.key_state("bad"), None);
}

#[tokio::test(start_paused = true)]
async fn a_key_in_steady_use_outlasts_passing_ones() {
    let (registry, policy) = policy(10, "circuit.consecutive_failures = 50\ncircuit.min_calls = 100");
    for key in 0..50 {
        assert_eq!(keyed(&policy, "steady", Err(TRANSIENT)).await, Err(TRANSIENT));
        churn(&policy, key..key + 1).await;
    }
    assert_eq!(registry.circuit("a").unwrap().open_keys(), ["steady"]);
}

#[tokio::test(start_paused = true)]
async fn a_new_key_gets_its_own_state_even_where_every_idle_key_was_just_used() {
    let (registry, policy) = policy(200, TOUCHY);
    let circuit = registry.circuit("a").unwrap();
    let mut keys: Vec<String> = (0..200).map(|key| key.to_string()).collect();
    for round in 0..20 {
        for key in keys.iter().chain(&keys) {
            keyed(&policy, key, Ok(())).await.unwrap();
        }
        let newcomer = format!("new-{round}");
        keyed(&policy, &newcomer, Ok(())).await.unwrap();
        assert_eq!(circuit.key_state(&newcomer), Some(CircuitState::Closed), "{newcomer}");
        keys.push(newcomer);
        keys.retain(|key| circuit.key_state(key).is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn when_no_key_can_go_new_ones_share_an_overflow() {
    let (registry, policy) = policy(2, TOUCHY);
    for key in ["a", "b", "c"] {
        assert_eq!(keyed(&policy, key, Err(TRANSIENT)).await, Err(TRANSIENT));
    }
    assert_eq!(kind(keyed(&policy, "d", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(call(&policy, Ok(())).await, Ok(()));
    assert_eq!(registry.circuit("a").unwrap().open_keys(), ["a", "b"]);

    registry.reset_all();
    churn(&policy, 0..5).await;
}

#[tokio::test(start_paused = true)]
async fn long_keys_that_differ_only_at_their_end_stay_apart_and_short() {
    let (registry, policy) = policy(10, TOUCHY);
    let [bad, good] = ["1", "2"].map(|end| "é".repeat(5_000) + end);
    keyed(&policy, &bad, Err(TRANSIENT)).await.unwrap_err();
    assert_eq!(kind(keyed(&policy, &bad, Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(keyed(&policy, &good, Ok(())).await, Ok(()));
    assert!(matches!(&registry.circuit("a").unwrap().open_keys()[..], [key] if key.len() < 80));
}

#[tokio::test(start_paused = true)]
async fn forcing_covers_old_new_and_overflowing_keys() {
    let (registry, policy) = policy(2, TOUCHY);
    let circuit = registry.circuit("a").unwrap();
    for key in ["a", "b", "c"] {
        keyed(&policy, key, Err(TRANSIENT)).await.unwrap_err();
    }
    let admitted = async || {
        let mut admitted = 0;
        for key in ["a", "b", "c", "d", "e"] {
            admitted += u32::from(keyed(&policy, key, Ok(())).await.is_ok());
        }
        admitted
    };
    circuit.force_closed();
    assert_eq!(admitted().await, 5);
    circuit.force_open();
    assert_eq!(admitted().await, 0);
    circuit.reset();
    assert_eq!(admitted().await, 5);
    apply(&registry, "policies.a = { max_keys = 2, circuit.mode = \"open\" }");
    assert_eq!(admitted().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_reload_reaches_every_key_and_a_lowered_bound_is_reached() {
    let (registry, policy) = policy(50, "circuit = true");
    churn(&policy, 0..50).await;
    apply(&registry, &format!("[policies.a]\nmax_keys = 5\n{TOUCHY}"));
    keyed(&policy, "passing-7", Err(TRANSIENT)).await.unwrap_err();
    churn(&policy, 50..150).await;
    assert_eq!(registry.circuit("a").unwrap().open_keys(), ["passing-7"]);
    assert_eq!(registry.snapshot().circuits[0].keys, 5);
}

#[test]
fn memory_is_bounded_by_max_keys_and_a_known_key_allocates_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (_registry, policy) = policy(1_000, "circuit = true\nbulkhead = true");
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
fn a_keys_limit_holds_while_other_threads_race_to_evict_it() {
    use futures_util::FutureExt;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    // Each key has one slot and so has the overflow, so a third call of one key would mean that it had two states.
    let (_, policy) = policy(2, "bulkhead = { concurrency = 1, queue = 0 }");
    let running = [0; 3].map(AtomicU32::new);
    std::thread::scope(|scope| {
        for seed in 0..6 {
            let (policy, running) = (&policy, &running);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for key in (0..20_000).map(|_| random.usize(..running.len())) {
                    let body = async {
                        assert!(running[key].fetch_add(1, SeqCst) < 2);
                        std::thread::yield_now();
                        running[key].fetch_sub(1, SeqCst);
                        Outcome::Ok(())
                    };
                    let _ = policy.run_once(body).key(key.to_string()).now_or_never().unwrap();
                }
            });
        }
    });
}

#[tokio::test(start_paused = true)]
async fn early_and_late_keys_alike_have_a_state_of_their_own_that_outlasts_churn_and_follows_a_reset() {
    let (registry, policy) = policy(1_000, &format!("{TOUCHY}\nbulkhead = {{ concurrency = 1, queue = 0 }}"));
    let keys = Vec::from_iter((0..40).map(|key| format!("host-{key}")));
    let mut running = Vec::from_iter(keys.iter().map(|key| Box::pin(policy.run(pending::<Outcome>).key(key))));
    for (call, key) in running.iter_mut().zip(&keys) {
        assert!(poll!(call).is_pending());
        assert_eq!(kind(keyed(&policy, key, Ok(())).await), RejectionKind::BulkheadFull);
    }
    drop(running);

    for key in [&keys[0], &keys[39]] {
        keyed(&policy, key, Err(TRANSIENT)).await.unwrap_err();
    }
    churn(&policy, 0..3_000).await;
    for (index, key) in keys.iter().enumerate() {
        assert_eq!(keyed(&policy, key, Ok(())).await.is_err(), [0, 39].contains(&index), "{key}");
    }
    assert_eq!(registry.snapshot().circuits[0].keys, 1_000);
    registry.reset_all();
    assert_eq!(keyed(&policy, &keys[0], Ok(())).await, Ok(()));
}
