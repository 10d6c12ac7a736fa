//! The options that are code, and the ways to give a value.

use std::cell::Cell;
use std::time::Duration;

use resilience::testing::isolate;
use resilience::{Backoff, Circuit, Policy, Rejection, RejectionKind, Retry, Verdict, attempt, resilient};
use tests::{Fault, PERMANENT, TRANSIENT, kind, secs};
use tokio::time::Instant;

use crate::{fail_twice, spawned};

#[tokio::test(start_paused = true)]
async fn a_fallback_gets_the_callers_arguments_though_the_body_consumed_them() {
    macro_rules! check {
        ($($options:tt)*) => {{
            #[resilient($($options)*, fallback = |_| async move { Ok(name) })]
            async fn greet(mut name: String) -> Result<String, Fault> {
                name.push('!');
                drop(name);
                Err(TRANSIENT)
            }
            assert_eq!(spawned(greet("a".into())).await.unwrap(), "a");
        }};
    }
    check!(circuit);
    check!(retry);
    check!(hedge(after = "1s"));
}

#[tokio::test(start_paused = true)]
async fn arguments_that_a_fallback_does_not_name_need_be_neither_clone_nor_sync() {
    struct Unique(u32);
    #[resilient(circuit, fallback = |_| async move { Ok(id) })]
    async fn load(id: u32, mut unique: Unique, cell: Cell<u32>, lent: &mut Cell<u32>) -> Result<u32, Fault> {
        tokio::task::yield_now().await;
        unique.0 += id + cell.get() + lent.get();
        if unique.0 > 10 { Err(TRANSIENT) } else { Ok(unique.0) }
    }
    let call = |id| spawned(async move { load(id, Unique(1), Cell::new(2), &mut Cell::new(4)).await });
    assert_eq!((call(1).await, call(20).await), (Ok(8), Ok(20)));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_may_be_a_path_an_async_closure_or_a_method_of_mut_self() {
    async fn zero(_: Fault) -> Result<u32, Fault> {
        Ok(0)
    }
    struct Cache(u32);
    impl Cache {
        #[resilient(fallback = zero)]
        async fn by_path(fault: Fault) -> Result<u32, Fault> {
            Err(fault)
        }

        #[resilient(circuit, fallback = async |_| Ok(self.0))]
        async fn by_closure(&self) -> Result<u32, Fault> {
            Err(TRANSIENT)
        }

        #[resilient(retry(max = 2), fallback = |_| self.stale())]
        async fn by_method(&mut self) -> Result<u32, Fault> {
            self.0 += 1;
            Err(TRANSIENT)
        }

        async fn stale(&mut self) -> Result<u32, Fault> {
            Ok(self.0)
        }
    }
    assert_eq!((Cache::by_path(TRANSIENT).await, Cache::by_path(PERMANENT).await), (Ok(0), Err(PERMANENT)));
    assert_eq!(spawned(Cache(7).by_closure()).await, Ok(7));
    assert_eq!(spawned(async { Cache(0).by_method().await }).await, Ok(3));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_leaves_the_future_send_though_the_error_is_not() {
    #[resilient(retry, circuit, fallback = |_| async { Ok(1) })]
    async fn load() -> Result<u32, Box<dyn std::error::Error>> {
        Err("down".into())
    }
    assert_eq!(spawned(async { load().await.ok() }).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_may_name_a_boxed_result_that_needs_a_coercion() {
    #[resilient(circuit, fallback = |_| async { Ok(Box::new(1) as _) })]
    async fn load() -> Result<Box<dyn std::fmt::Display>, Fault> {
        Err(TRANSIENT)
    }
    assert_eq!(load().await.unwrap().to_string(), "1");
}

#[tokio::test(start_paused = true)]
async fn key_and_cost_read_arguments_that_the_body_then_consumes() {
    macro_rules! check {
        ($($options:tt)*) => {{
            #[resilient($($options)*, rate_limit(rate = 3), key = tenant, cost = items.len() as u32)]
            async fn send(tenant: String, items: Vec<u8>) -> Result<(String, Vec<u8>), Fault> {
                Ok((tenant, items))
            }
            let _guard = isolate();
            assert_eq!(spawned(send("a".into(), vec![1, 2])).await, Ok(("a".into(), vec![1, 2])));
            assert_eq!(kind(send("a".into(), vec![1, 2]).await), RejectionKind::RateLimited);
            assert!(send("a".into(), vec![1]).await.is_ok());
            assert!(send("b".into(), vec![1, 2, 3]).await.is_ok());
        }};
    }
    check!(circuit);
    check!(retry);
    check!(hedge(after = "1s"));
}

#[tokio::test(start_paused = true)]
async fn classify_judges_ok_values_and_may_use_an_argument() {
    #[resilient(retry, classify = |result| if *result == Ok(wanted) { Verdict::success() } else { Verdict::transient() })]
    async fn poll(wanted: u32) -> Result<u32, ()> {
        Ok(attempt().unwrap())
    }
    assert_eq!((poll(2).await, poll(9).await), (Ok(2), Ok(4)));
}

#[tokio::test(start_paused = true)]
async fn a_hedged_functions_hooks_know_its_types() {
    #[resilient(
        hedge(after = "1s"),
        timeout = "5s",
        classify = |result| if result.as_ref().is_ok_and(|text| text.is_empty()) { Verdict::transient() } else { Verdict::success() },
        on_reject = |rejection| rejection.kind(),
    )]
    async fn load() -> Result<String, RejectionKind> {
        Ok("a".repeat(attempt().unwrap() as usize - 1))
    }
    assert_eq!(load().await.as_deref(), Ok("a"));
}

#[tokio::test(start_paused = true)]
async fn on_reject_stands_in_for_from() {
    #[resilient(timeout = "1s", on_reject = |rejection| (id, rejection.kind()))]
    async fn by_closure(id: u32) -> Result<(), (u32, RejectionKind)> {
        std::future::pending().await
    }
    #[resilient(timeout = "1s", on_reject = Some)]
    async fn by_path() -> Result<(), Option<Rejection>> {
        std::future::pending().await
    }
    assert_eq!(by_closure(7).await, Err((7, RejectionKind::TimedOut)));
    assert_eq!(by_path().await.unwrap_err().unwrap().kind(), RejectionKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn constants_stand_for_values_and_for_whole_groups() {
    const DELAY: Duration = secs(1);
    const RETRY: Retry = Retry::new().delay(DELAY).jitter(0.0);
    const CIRCUIT: Circuit = Circuit::named("constant");
    #[resilient(retry = RETRY.backoff(Backoff::Constant), circuit = CIRCUIT)]
    async fn by_group() -> Result<(), Fault> {
        fail_twice().await
    }
    #[resilient(retry(delay = DELAY, jitter = 0, backoff = Backoff::Exp), timeout = Duration::from_secs(9))]
    async fn by_value() -> Result<(), Fault> {
        fail_twice().await
    }
    let (guard, start) = (isolate(), Instant::now());
    assert_eq!((by_group().await, start.elapsed().as_secs()), (Ok(()), 2));
    assert_eq!((by_value().await, start.elapsed().as_secs()), (Ok(()), 2 + 3));
    guard.trip("constant");
    assert_eq!(kind(by_group().await), RejectionKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_bare_policy_name_runs_under_what_the_builder_defines() {
    #[resilient(policy = "hooks.payments")]
    async fn pay() -> Result<(), Fault> {
        fail_twice().await
    }
    let _guard = isolate();
    assert_eq!(kind(pay().await), RejectionKind::UnknownPolicy);
    Policy::builder("hooks.payments").retry(Retry::new()).build().unwrap();
    assert_eq!(pay().await, Ok(()));
}

struct Orders;

impl Orders {
    #[resilient(timeout = "1s")]
    async fn fetch() -> Result<(), Fault> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_is_named_after_the_functions_path_and_known_before_its_first_call() {
    let guard = isolate();
    assert!(guard.registry().policy("attribute::hooks::Orders::fetch").is_some());
    assert_eq!(tests::rejection(Orders::fetch().await).name(), "attribute::hooks::Orders::fetch");
}
