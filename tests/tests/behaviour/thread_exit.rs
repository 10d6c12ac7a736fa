//! A thread's end. A panic in a thread-local destructor aborts the process, so a fault here fails the whole program.

use std::cell::RefCell;
use std::future::{pending, ready};
use std::thread;

use futures_util::FutureExt;
use resilience::{Policy, Registry, RejectionKind, resilient};
use tests::{OnDrop, Outcome, Recorder, TRANSIENT, apply, kind};

fn file(window: u32) -> String {
    format!(
        "[policies.p]\nmax_keys = 200\ncircuit = {{ window = '{window}s', consecutive_failures = 1 }}\n\
         bulkhead = {{ concurrency = 1, queue = 0 }}\nrate_limit.rate = 1000000"
    )
}

fn registry_and_policy() -> (Registry, Policy) {
    let registry = Registry::new();
    apply(&registry, &file(30));
    let policy = registry.policy("p").unwrap();
    (registry, policy)
}

fn keyed(policy: &Policy, key: impl ToString, outcome: Outcome) -> Outcome {
    policy.run_once(ready(outcome)).key(key.to_string()).now_or_never().unwrap()
}

fn served(policy: &Policy, keys: usize) -> usize {
    (0..keys).filter(|key| keyed(policy, key, Ok(())).is_ok()).count()
}

/// Runs `life` on a thread, and what it returns in a thread-local destructor of that thread. Destructors run in the order
/// of first use or its reverse, so this tries one that is set up before the library's and one that is set up after.
fn at_thread_exit<R: Send + 'static, F: FnOnce() -> R + 'static>(life: fn() -> F) -> Vec<R> {
    type LastWords = OnDrop<Box<dyn FnMut()>>;
    thread_local! {
        static LAST_WORDS: RefCell<Option<LastWords>> = const { RefCell::new(None) };
    }
    let results = Recorder::default();
    for is_first in [true, false] {
        let results = results.clone();
        let thread = thread::spawn(move || {
            if is_first {
                LAST_WORDS.set(None);
            }
            let mut last_words = Some(life());
            LAST_WORDS.set(Some(OnDrop(Box::new(move || results.push(last_words.take().unwrap()())))));
        });
        thread.join().unwrap();
    }
    results.take()
}

#[test]
fn a_thread_can_end_with_the_last_reference_to_a_table_of_any_size() {
    for keys in (1..1_500).step_by(7) {
        let thread = thread::spawn(move || {
            let (registry, policy) = registry_and_policy();
            let served = served(&policy, keys);
            thread::spawn(move || drop((registry, policy))).join().unwrap();
            served
        });
        assert_eq!(thread.join().unwrap(), keys);
    }
}

#[test]
fn a_destructor_can_make_calls_reload_and_drop_the_registry() {
    let results = at_thread_exit(|| {
        let (registry, policy) = registry_and_policy();
        assert_eq!(served(&policy, 50), 50);
        move || {
            let before = served(&policy, 100);
            apply(&registry, &file(40));
            keyed(&policy, "bad", Err(TRANSIENT)).unwrap_err();
            let unkeyed = policy.run_once(ready(Outcome::Ok(()))).now_or_never();
            let keys = registry.snapshot().circuits[0].keys;
            (before, served(&policy, 150), kind(keyed(&policy, "bad", Ok(()))), unkeyed, keys)
        }
    });
    assert_eq!(results, vec![(100, 150, RejectionKind::CircuitOpen, Some(Ok(())), 101); 2]);
}

#[test]
fn a_destructor_can_make_the_first_call_of_a_policy_or_a_function() {
    #[resilient(circuit, bulkhead, key = key)]
    async fn annotated(key: &str) -> Outcome {
        Ok(())
    }
    let results = at_thread_exit(|| {
        assert_eq!(served(&registry_and_policy().1, 10), 10);
        || (served(&registry_and_policy().1, 10), annotated("a").now_or_never())
    });
    assert_eq!(results, vec![(10, Some(Ok(()))); 2]);
}

#[test]
fn a_destructor_can_drop_a_call_in_flight_and_its_runtime() {
    let results = at_thread_exit(|| {
        let (registry, policy) = registry_and_policy();
        apply(&registry, &format!("{}\ntimeout = '1h'", file(30)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut call = Box::pin(policy.run_once(pending::<Outcome>()).key("a"));
        assert!(runtime.block_on(async { call.as_mut().now_or_never() }).is_none());
        move || {
            let refused = kind(keyed(&policy, "a", Ok(())));
            drop((call, runtime));
            (refused, keyed(&policy, "a", Ok(())), registry.snapshot().policies[0].cancelled)
        }
    });
    assert_eq!(results, vec![(RejectionKind::BulkheadFull, Ok(()), 1); 2]);
}

#[test]
fn nested_calls_in_a_destructor_each_borrow_the_slot_and_the_circuit() {
    fn nest_twice(policy: &Policy) -> Outcome {
        let leaf = || policy.run_once(ready(Outcome::Ok(())));
        let body = async {
            leaf().await?;
            policy.run_once(leaf()).await?;
            leaf().await
        };
        policy.run_once(body).now_or_never().unwrap()
    }
    let results = at_thread_exit(|| {
        let (registry, policy) = registry_and_policy();
        assert_eq!(nest_twice(&policy), Ok(()));
        move || {
            let (outcomes, snapshot) = ([nest_twice(&policy), nest_twice(&policy)], registry.snapshot());
            (outcomes, snapshot.circuits[0].calls, snapshot.bulkheads[0].in_flight, resilience::attempt())
        }
    });
    assert_eq!(results, vec![([Ok(()), Ok(())], 3, 0, None); 2]);
}
