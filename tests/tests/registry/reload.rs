//! Reloading changes parameters, never state.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use resilience::{CircuitState, Config, Event, Policy, Registry, RejectionKind};
use tests::{Parked, TRANSIENT, call, calls, kind, let_tasks_run, record_events, record_logs, rejection, secs};
use tracing::Level;

use crate::{apply, assert_mentions, refusal, registry_with, value};

fn policy(toml: &str) -> (Registry, Policy) {
    let registry = registry_with(Config::from_toml(toml));
    let policy = registry.policy("a").unwrap();
    (registry, policy)
}

#[tokio::test(start_paused = true)]
async fn a_circuit_keeps_its_window_its_state_and_its_handle() {
    let (registry, policy) = policy("policies.a.circuit.min_calls = 10");
    let circuit = registry.circuit("a").unwrap();
    calls(&policy, 4, Err(TRANSIENT)).await;
    apply(&registry, "policies.a.circuit.min_calls = 5");
    calls(&policy, 1, Err(TRANSIENT)).await;
    assert_eq!(circuit.state(), CircuitState::Open);

    apply(&registry, "policies.a.circuit = { open_for = \"7s\", open_jitter = 0 }");
    assert_eq!(rejection(call(&policy, Ok(())).await).retry_after(), Some(secs(7)));
    circuit.force_closed();
    apply(&registry, "policies.a.circuit.probes = 2");
    assert_eq!(circuit.state(), CircuitState::ForcedClosed);
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_keeps_its_balance() {
    let (registry, policy) = policy("policies.a.rate_limit.rate = 3");
    calls(&policy, 3, Ok(())).await;
    apply(&registry, "policies.a.rate_limit.rate = 100");
    assert_eq!(kind(call(&policy, Ok(())).await), RejectionKind::RateLimited);
}

#[tokio::test(start_paused = true)]
async fn growing_a_bulkhead_wakes_waiters_in_order() {
    let (registry, policy) = policy("policies.a.bulkhead.concurrency = 1");
    let parked = [Parked::new(&policy).await, Parked::new(&policy).await, Parked::new(&policy).await];
    apply(&registry, "policies.a.bulkhead.concurrency = 2");
    let_tasks_run().await;
    assert_eq!(parked.each_ref().map(Parked::has_started), [true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn shrinking_a_bulkhead_lets_its_calls_finish_and_then_holds() {
    let (registry, policy) = policy("policies.a.bulkhead.concurrency = 2");
    let [first, second] = [Parked::new(&policy).await, Parked::new(&policy).await];
    apply(&registry, "policies.a.bulkhead.concurrency = 1");
    let waiter = Parked::new(&policy).await;
    assert_eq!(first.finish(Ok(())).await, Ok(()));
    assert!(!waiter.has_started());
    assert_eq!(second.finish(Ok(())).await, Ok(()));
    assert!(waiter.has_started());
}

#[tokio::test(start_paused = true)]
async fn a_call_in_flight_keeps_the_timeout_that_it_began_with() {
    let (registry, policy) = policy("policies.a.timeout = \"10s\"");
    let call = Parked::new(&policy).await;
    apply(&registry, "policies.a.timeout = \"1s\"");
    tokio::time::sleep(secs(5)).await;
    assert_eq!(call.finish(Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_leaves_the_file_and_comes_back_finds_its_permits() {
    let toml = "policies.a.bulkhead = { concurrency = 1, queue = 0 }";
    let (registry, policy) = policy(toml);
    let _held = Parked::new(&policy).await;
    apply(&registry, "");
    apply(&registry, toml);
    assert_eq!(kind(call(&registry.policy("a").unwrap(), Ok(())).await), RejectionKind::BulkheadFull);
}

#[tokio::test(start_paused = true)]
async fn a_file_that_says_the_same_changes_and_logs_nothing() {
    let (registry, policy) = policy("policies.a.circuit.failure_ratio = 1");
    calls(&policy, 3, Err(TRANSIENT)).await;
    let (before, events, (logs, _guard)) = (registry.snapshot(), record_events(&registry), record_logs(Level::INFO));
    apply(&registry, "# A comment.\n[policies.a.circuit]\nfailure_ratio = 1.0");
    assert_eq!((registry.snapshot(), events.take(), logs.take()), (before, vec![], vec![]));
}

#[test]
fn each_changed_value_is_logged() {
    let (registry, _) = policy("[policies.a]\ntimeout = \"1s\"\nmax_keys = 5\ndeadline = \"9s\"\ncircuit = \"c\"");
    let (events, (logs, _guard)) = (record_events(&registry), record_logs(Level::INFO));
    apply(
        &registry,
        "circuits.c.probes = 2\n[policies.a]\ntimeout = \"2s\"\nmax_keys = 5\nretry = true\ncircuit = \"c\"",
    );
    assert_mentions(
        logs.take().concat(),
        &[
            r#"setting=policies.a.timeout from="1s" to="2s""#,
            r#"setting=policies.a.deadline from="9s" to=unset"#,
            "setting=policies.a.retry from=unset to={}",
            "setting=circuits.c.probes from=unset to=2",
        ],
    );
    assert!(matches!(events.take()[..], [Event::Reloaded { changes: 4, .. }]));
}

#[test]
fn a_refused_file_changes_nothing_and_shows_until_a_good_one() {
    let good = "policies.a.max_keys = 5";
    let (registry, _) = policy(good);
    let events = record_events(&registry);
    let error = refusal(&registry, "policies.a.max_keys = 6\npolicies.b.extends = \"typo\"");
    assert_eq!((value(&registry, "a", "max_keys"), registry.policy_names()), ("5".into(), vec!["a".into()]));
    let reloads = registry.snapshot().reloads;
    assert_eq!((reloads.applied, reloads.failed, reloads.last_error), (1, 1, Some(error)));

    apply(&registry, good);
    let reloads = registry.snapshot().reloads;
    assert_eq!((reloads.applied, reloads.failed, reloads.last_error), (2, 1, None));
    assert!(matches!(events.take()[..], [Event::ReloadFailed { .. }, Event::Reloaded { changes: 0, .. }]));
}

#[test]
fn a_misspelt_rate_limit_does_not_take_a_working_policy_down() {
    let (registry, _) = policy("rate_limits.search.rate = 5\npolicies.a.rate_limit = \"search\"");
    assert_mentions(
        refusal(&registry, "rate_limits.search.rate = 5\npolicies.a.rate_limit = \"serach\""),
        &["`serach`"],
    );
}

#[test]
fn a_listener_may_apply_a_file() {
    let registry = Registry::new();
    let inner = registry.clone();
    registry.on_event(move |_| apply(&inner, "[policies.b]"));
    apply(&registry, "[policies.a]");
    assert_eq!(registry.policy_names(), ["b"]);
}

#[test]
fn reloads_under_load_lose_no_call() {
    let reloads = 2_000;
    let version = |limit| {
        let toml = format!(
            "[policies.a]\ncircuit.probes = {limit}\nbulkhead = {{ concurrency = {limit}, max_wait = \"1h\" }}"
        );
        Config::from_toml(&toml).unwrap()
    };
    let versions = [version(1), version(3)];
    let registry = registry_with(Ok(version(2)));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    let (done, running) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
    let caller = || {
        let (policy, done, running) = (registry.policy("a").unwrap(), done.clone(), running.clone());
        runtime.spawn(async move {
            let mut calls = 0_u64;
            while calls == 0 || !done.load(Ordering::SeqCst) {
                let body = async {
                    assert!(running.fetch_add(1, Ordering::SeqCst) < 3);
                    tokio::task::yield_now().await;
                    running.fetch_sub(1, Ordering::SeqCst);
                    tests::Outcome::Ok(())
                };
                policy.run_once(body).await.unwrap();
                calls += 1;
            }
            calls
        })
    };
    let callers: Vec<_> = (0..8).map(|_| caller()).collect();
    (0..reloads).for_each(|index| registry.apply(versions[index % 2].clone()).unwrap());
    done.store(true, Ordering::SeqCst);

    let calls: u64 = callers.into_iter().map(|caller| runtime.block_on(caller).unwrap()).sum();
    let snapshot = registry.snapshot();
    assert_eq!((snapshot.policies[0].succeeded, snapshot.policies[0].calls), (calls, calls));
    assert_eq!((snapshot.bulkheads[0].in_flight, snapshot.reloads.applied), (0, 1 + reloads as u64));
}

/// On one thread, which is all that the counter sees. Each version also has a name that no later one has.
#[test]
fn reloads_between_calls_leave_memory_flat() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (registry, policy) = policy("[policies.a]");
    let reload = |index: usize| {
        let extra = if index.is_multiple_of(3) { "[policies.extra]" } else { "" };
        apply(&registry, &format!("policies.a.bulkhead.queue = {index}\npolicies.p{index}.circuit = true\n{extra}"));
        runtime.block_on(call(&policy, Ok(()))).unwrap();
    };
    // Dead names are swept in batches and a thread keeps a few old plans, so the peaks are what must stay level.
    let [early, late] = [0..1_000, 1_000..3_000].map(|range| allocation_counter::measure(|| range.for_each(reload)));
    let grown = early.bytes_current + late.bytes_max as i64 - early.bytes_max as i64;
    assert!(grown < 2_000 * 8, "{grown} bytes is a pointer or more for each reload");
}
