//! A state for each key, within a bound.

mod integers;
mod large;
mod overflow;

use std::future::ready;

use futures_util::poll;
use resilience::{Circuit, CircuitState, Policy, Registry, RejectionKind, resilient, testing};
use tests::{Outcome, Subject, TRANSIENT, apply, both, kind, record_logs, secs};

const TOUCHY: &str = "circuit = { consecutive_failures = 1, open_for = '30s', open_jitter = 0 }";

fn from_file(max_keys: u32, options: &str) -> Subject {
    let registry = Registry::new();
    apply(&registry, &format!("[policies.a]\nmax_keys = {max_keys}\n{options}"));
    Subject::of(registry.policy("a").unwrap(), &registry)
}

async fn keyed(subject: &Subject, key: &str, outcome: Outcome) -> Outcome {
    subject.key(key).call(outcome).await
}

/// One successful call for each of many keys that are not used again.
async fn churn(subject: &Subject, keys: std::ops::Range<u32>) {
    for key in keys {
        assert_eq!(keyed(subject, &format!("passing-{key}"), Ok(())).await, Ok(()));
    }
}

#[resilient(circuit(name = "tenants", consecutive_failures = 1), key = tenant, max_keys = 2)]
async fn for_tenant(tenant: &str, outcome: Outcome) -> Outcome {
    outcome
}

both!(
    #[policy(bulkhead(concurrency = 1, queue = 0), max_keys = 3)]
    #[takes(key)]
    async fn a_busy_key_is_not_evicted(subject: Subject) {
        let mut busy = subject.key("busy").hang();
        assert!(poll!(&mut busy).is_pending());
        churn(&subject, 0..100).await;
        assert_eq!(kind(keyed(&subject, "busy", Ok(())).await), RejectionKind::BulkheadFull);
    }

    #[policy(bulkhead(concurrency = 1, queue = 0), max_keys = 3)]
    #[takes(key)]
    async fn an_idle_keys_bulkhead_makes_room_so_that_later_keys_do_not_share_one(subject: Subject) {
        churn(&subject, 0..100).await;
        let mut busy = subject.key("busy").hang();
        assert!(poll!(&mut busy).is_pending());
        assert_eq!(keyed(&subject, "other", Ok(())).await, Ok(()));
    }

    #[policy(rate_limit(rate = 1, burst = 500), max_keys = 3)]
    #[takes(key, cost)]
    async fn a_throttled_key_is_not_evicted(subject: Subject) {
        subject.key("greedy").cost(500).call(Ok(())).await.unwrap();
        for key in 0..100 {
            churn(&subject, key..key + 1).await;
            tokio::time::advance(secs(1)).await;
        }
        let again = subject.key("greedy").cost(101).call(Ok(())).await;
        assert_eq!(kind(again), RejectionKind::RateLimited);
        assert_eq!(subject.bucket().keys, 3);
    }

    #[policy(rate_limit(rate = 1), max_keys = 3)]
    #[takes(key)]
    async fn a_key_whose_tokens_are_back_makes_room_so_that_later_keys_do_not_share_a_limit(subject: Subject) {
        for round in 0..10 {
            churn(&subject, 3 * round..3 * round + 3).await;
            tokio::time::advance(secs(1)).await;
        }
    }

    #[policy(circuit(consecutive_failures = 1, open_for = "30s", open_jitter = 0.0), max_keys = 3)]
    #[takes(key)]
    async fn an_open_key_is_kept_until_a_window_after_its_break(subject: Subject) {
        let circuit = subject.circuit();
        keyed(&subject, "bad", Err(TRANSIENT)).await.unwrap_err();
        tokio::time::advance(secs(59)).await;
        churn(&subject, 0..100).await;
        assert_eq!(circuit.key_state("bad"), Some(CircuitState::Open));
        tokio::time::advance(secs(2)).await;
        churn(&subject, 100..200).await;
        assert_eq!(circuit.key_state("bad"), None);
    }

    #[policy(circuit(consecutive_failures = 50, min_calls = 100), max_keys = 10)]
    #[takes(key)]
    async fn a_key_in_steady_use_outlasts_passing_ones(subject: Subject) {
        for key in 0..50 {
            assert_eq!(keyed(&subject, "steady", Err(TRANSIENT)).await, Err(TRANSIENT));
            churn(&subject, key..key + 1).await;
        }
        assert_eq!(subject.circuit().open_keys(), ["steady"]);
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0), max_keys = 200)]
    #[takes(key)]
    async fn a_new_key_gets_its_own_state_even_where_every_idle_key_was_just_used(subject: Subject) {
        let circuit = subject.circuit();
        let mut keys: Vec<String> = (0..200).map(|key| key.to_string()).collect();
        for round in 0..20 {
            for key in keys.iter().chain(&keys) {
                keyed(&subject, key, Ok(())).await.unwrap();
            }
            let newcomer = format!("new-{round}");
            keyed(&subject, &newcomer, Ok(())).await.unwrap();
            assert_eq!(circuit.key_state(&newcomer), Some(CircuitState::Closed), "{newcomer}");
            keys.push(newcomer);
            keys.retain(|key| circuit.key_state(key).is_some());
        }
    }

    #[policy(circuit(consecutive_failures = 1, open_jitter = 0.0), max_keys = 10)]
    #[takes(key)]
    async fn long_keys_that_differ_only_at_their_end_stay_apart_and_short(subject: Subject) {
        let [bad, good] = ["1", "2"].map(|end| "é".repeat(5_000) + end);
        keyed(&subject, &bad, Err(TRANSIENT)).await.unwrap_err();
        assert_eq!(kind(keyed(&subject, &bad, Ok(())).await), RejectionKind::CircuitOpen);
        assert_eq!(keyed(&subject, &good, Ok(())).await, Ok(()));
        assert!(matches!(&subject.circuit().open_keys()[..], [key] if key.len() < 80));
    }

    #[policy(
        circuit(consecutive_failures = 1, open_jitter = 0.0),
        bulkhead(concurrency = 1, queue = 0),
        max_keys = 1_000
    )]
    #[takes(key)]
    async fn early_and_late_keys_alike_have_a_state_of_their_own_that_outlasts_churn_and_follows_a_reset(
        subject: Subject,
    ) {
        let keys = Vec::from_iter((0..40).map(|key| format!("host-{key}")));
        let mut running = Vec::from_iter(keys.iter().map(|key| subject.key(key).hang()));
        for (call, key) in running.iter_mut().zip(&keys) {
            assert!(poll!(call).is_pending());
            assert_eq!(kind(keyed(&subject, key, Ok(())).await), RejectionKind::BulkheadFull);
        }
        drop(running);

        for key in [&keys[0], &keys[39]] {
            keyed(&subject, key, Err(TRANSIENT)).await.unwrap_err();
        }
        churn(&subject, 0..3_000).await;
        for (index, key) in keys.iter().enumerate() {
            assert_eq!(keyed(&subject, key, Ok(())).await.is_err(), [0, 39].contains(&index), "{key}");
        }
        assert_eq!(subject.circuit_snapshot().keys, 1_000);
        subject.registry.reset_all();
        assert_eq!(keyed(&subject, &keys[0], Ok(())).await, Ok(()));
    }
);

#[tokio::test(start_paused = true)]
async fn the_attribute_and_the_builder_share_each_keys_circuit_and_no_other() {
    let isolation = testing::isolate();
    let built = Subject::built(Policy::builder("built").circuit("tenants").max_keys(2), isolation.registry());
    assert_eq!(for_tenant("bad", Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(for_tenant("bad", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(kind(keyed(&built, "bad", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(built.call(Ok(())).await, Ok(()));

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
        let subject = from_file(10, &format!("rate_limit = {{ {limit} }}"));
        keyed(&subject, "x", Ok(())).await.unwrap();
        assert_eq!(keyed(&subject, "y", Ok(())).await.is_ok(), split, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn when_no_key_can_go_new_ones_share_an_overflow() {
    let subject = from_file(2, TOUCHY);
    for key in ["a", "b", "c"] {
        assert_eq!(keyed(&subject, key, Err(TRANSIENT)).await, Err(TRANSIENT));
    }
    assert_eq!(kind(keyed(&subject, "d", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(subject.call(Ok(())).await, Ok(()));
    assert_eq!(subject.circuit().open_keys(), ["a", "b"]);

    subject.registry.reset_all();
    churn(&subject, 0..5).await;
}

#[tokio::test(start_paused = true)]
async fn forcing_covers_old_new_and_overflowing_keys() {
    let subject = from_file(2, TOUCHY);
    let circuit = subject.circuit();
    for key in ["a", "b", "c"] {
        keyed(&subject, key, Err(TRANSIENT)).await.unwrap_err();
    }
    let admitted = async || {
        let mut admitted = 0;
        for key in ["a", "b", "c", "d", "e"] {
            admitted += u32::from(keyed(&subject, key, Ok(())).await.is_ok());
        }
        admitted
    };
    circuit.force_closed();
    assert_eq!(admitted().await, 5);
    circuit.force_open();
    assert_eq!(admitted().await, 0);
    circuit.reset();
    assert_eq!(admitted().await, 5);
    apply(&subject.registry, "policies.a = { max_keys = 2, circuit.mode = \"open\" }");
    assert_eq!(admitted().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_reload_reaches_every_key_and_a_lowered_bound_is_reached() {
    let subject = from_file(50, "circuit = true");
    churn(&subject, 0..50).await;
    apply(&subject.registry, &format!("[policies.a]\nmax_keys = 5\n{TOUCHY}"));
    keyed(&subject, "passing-7", Err(TRANSIENT)).await.unwrap_err();
    churn(&subject, 50..150).await;
    assert_eq!(subject.circuit().open_keys(), ["passing-7"]);
    assert_eq!(subject.registry.snapshot().circuits[0].keys, 5);
}

#[test]
fn a_keys_limit_holds_while_other_threads_race_to_evict_it() {
    use futures_util::FutureExt;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    // Each key has one slot and so has the overflow, so a second call of one key would mean that it had two states.
    let policy = from_file(2, "bulkhead = { concurrency = 1, queue = 0 }").policy().clone();
    let running = [0; 3].map(AtomicU32::new);
    std::thread::scope(|scope| {
        for seed in 0..6 {
            let (policy, running) = (&policy, &running);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for key in (0..20_000).map(|_| random.usize(..running.len())) {
                    let body = async {
                        assert_eq!(running[key].fetch_add(1, SeqCst), 0);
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
async fn an_outage_of_a_key_is_logged_when_it_starts_and_when_it_ends_without_the_key() {
    let policy = Policy::builder("hooks").circuit(Circuit::new().min_calls(1)).build_in(Registry::new()).unwrap();
    let (lines, _guard) = record_logs(tracing::Level::INFO);
    for outcome in [Err(TRANSIENT), Err(TRANSIENT), Err(TRANSIENT), Ok(())] {
        assert_eq!(policy.run_once(ready(outcome.clone())).key("secret-host").await, outcome);
        tokio::time::sleep(secs(33)).await;
    }
    let [opened, closed] = &lines.take()[..] else { panic!("expected two lines") };
    assert!(opened.contains("WARN") && opened.contains("a key is open"), "{opened}");
    assert!(closed.contains("INFO") && closed.contains("a key is closed"), "{closed}");
    assert!(!opened.contains("secret") && !closed.contains("secret"));
}
