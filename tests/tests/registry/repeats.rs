//! Only code can allow a body to run twice, or vouch for the unsafe calls in it.

use std::future::ready;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::{StreamExt, stream};
use resilience::{Config, Hedge, Policy, Registry, Retry, Verdict, resilient, testing};
use tests::{Fault, Outcome, TRANSIENT, ms, record_logs};
use tracing::Level;

use crate::{apply, assert_mentions, refusal};

async fn write(runs: &AtomicU32) -> Outcome {
    runs.fetch_add(1, Ordering::SeqCst);
    tokio::time::sleep(ms(100)).await;
    Err(TRANSIENT)
}

async fn runs_of(function: impl AsyncFn(&AtomicU32) -> Outcome) -> u32 {
    let runs = AtomicU32::new(0);
    assert_eq!(function(&runs).await, Err(TRANSIENT));
    runs.into_inner()
}

async fn runs_under(policy: &Policy) -> u32 {
    runs_of(async |runs| policy.run(|| write(runs)).await).await
}

#[resilient(policy = "payments")]
async fn bare(runs: &AtomicU32) -> Outcome {
    write(runs).await
}

#[resilient(extends = "payments")]
async fn extending(runs: &AtomicU32) -> Outcome {
    write(runs).await
}

#[resilient(extends = "payments", retry)]
async fn agreeing(runs: &AtomicU32) -> Outcome {
    write(runs).await
}

#[tokio::test(start_paused = true)]
async fn a_retry_from_outside_the_code_repeats_only_the_function_that_has_agreed() {
    let guard = testing::isolate();
    Policy::builder("lax").retry(Retry::new().max(2)).build().unwrap();
    let by_variable = Config::from_toml("[policies.payments]").unwrap();
    for config in [
        Config::from_toml("policies.payments.retry.max = 2"),
        Config::from_toml("policies.payments.retry = { max = 2, idempotent = true }"),
        Config::from_toml("policies.payments.extends = 'lax'"),
        by_variable.with_vars([("RESILIENCE__POLICIES__PAYMENTS__RETRY__MAX", "2")]),
    ] {
        guard.registry().apply(config.unwrap()).unwrap();
        assert_eq!([runs_of(bare).await, runs_of(extending).await, runs_of(agreeing).await], [1, 1, 3]);
    }
    Policy::builder("payments").retry(Retry::new()).build().unwrap();
    assert_eq!([runs_of(bare).await, runs_of(extending).await], [3, 3], "the code has agreed, and the variable tunes");
}

#[tokio::test(start_paused = true)]
async fn what_is_ignored_is_logged_once_with_the_way_to_agree() {
    let guard = testing::isolate();
    let (logs, _guard) = record_logs(Level::WARN);
    let about = |whom: &str| logs.take().into_iter().filter(|line| line.contains(whom)).collect::<Vec<_>>().concat();
    apply(guard.registry(), "policies.payments.retry.max = 2");
    assert_mentions(about("repeats::bare"), &["policies.payments", "does not repeat", "repeats.rs:", "`extends`"]);
    apply(guard.registry(), "policies.payments.retry.max = 5");
    assert_eq!(about("does not repeat"), "");
    Policy::builder("payments").build().unwrap();
    assert_mentions(about("`run`"), &["add `retry` to the builder"]);
}

#[tokio::test(start_paused = true)]
async fn a_builder_s_calls_and_streams_are_repeated_only_if_its_code_says_so() {
    for repeats in ["retry.max = 1", "hedge.after = '1ms'"] {
        let registry = Registry::new();
        apply(&registry, &format!("policies.built.{repeats}\npolicies.filed.{repeats}"));
        let built = Policy::builder("built").build_in(&registry).unwrap();
        let child = Policy::builder("child").extends("filed").build_in(&registry).unwrap();
        for policy in [&built, &child, &registry.policy("built").unwrap()] {
            assert_eq!(runs_under(policy).await, 1, "{repeats}");
            let runs = AtomicU32::new(0);
            let items = policy.stream(|| async { write(&runs).await.map(|()| stream::empty::<Outcome>()) });
            assert_eq!((items.count().await, runs.into_inner()), (1, 1));
        }
        let unsent =
            || ready(if tests::attempt() == 1 { Err(Fault::Judged(Verdict::transient().not_sent())) } else { Ok(()) });
        assert_eq!(built.run(unsent).await, Ok(()), "what was never sent is no duplicate");
        assert_eq!(runs_under(&registry.policy("filed").unwrap()).await, 2, "its caller has left it to the file");
    }
    let registry = Registry::new();
    apply(&registry, "policies.filed.retry.max = 1");
    let child = Policy::builder("child").extends("filed").retry(Retry::new()).build_in(&registry).unwrap();
    assert_eq!(runs_under(&child).await, 2);
}

#[resilient(policy = "debit", hedge(after = "1ms", idempotent = false))]
async fn debit(runs: &AtomicU32) -> Outcome {
    write(runs).await
}

#[tokio::test(start_paused = true)]
async fn a_hedge_s_idempotent_false_cannot_be_undone_either() {
    let guard = testing::isolate();
    let child = Policy::builder("debit.child").extends("debit").build().unwrap();
    for toml in [
        "policies.debit.hedge.idempotent = true",
        "policies.'debit.child'.hedge.idempotent = true",
        "policies.'debit.child'.extends = 'lax'\npolicies.lax.hedge.after = '1ms'",
        "policies.'debit.child'.extends = 'lax'\npolicies.lax.retry = true",
    ] {
        assert_mentions(refusal(guard.registry(), toml), &["undoes `idempotent = false`", "repeats::debit"]);
    }
    apply(guard.registry(), "defaults.hedge.idempotent = true");
    assert_eq!([runs_of(debit).await, runs_under(&child).await], [1, 1]);
}

#[resilient(policy = "vouching", retry(max = 1, idempotent = true))]
async fn vouching(runs: &AtomicU32) -> Outcome {
    debit(runs).await
}

#[resilient(policy = "vouching")]
async fn sibling(runs: &AtomicU32) -> Outcome {
    debit(runs).await
}

#[resilient(extends = "vouching", retry)]
async fn heir(runs: &AtomicU32) -> Outcome {
    debit(runs).await
}

#[resilient(policy = "silent", retry(max = 1), timeout = "1h")]
async fn silent(runs: &AtomicU32) -> Outcome {
    debit(runs).await
}

struct Generic<T>(T);

impl<T> Generic<T> {
    #[resilient(retry(max = 1, idempotent = true))]
    async fn vouching(runs: &AtomicU32) -> Outcome {
        debit(runs).await
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_function_s_own_attribute_vouches_whatever_a_file_says() {
    let guard = testing::isolate();
    for config in [
        Ok(Config::default()),
        Config::from_toml("policies.vouching.retry.idempotent = true\npolicies.silent.retry.idempotent = true"),
        Config::from_toml("defaults.retry.idempotent = true\npolicies.silent.extends = 'vouching'"),
        Config::default().with_vars([("RESILIENCE__POLICIES__SILENT__RETRY__IDEMPOTENT", "true")]),
    ] {
        guard.registry().apply(config.unwrap()).unwrap();
        assert_eq!([runs_of(vouching).await, runs_of(Generic::<u8>::vouching).await], [2, 2]);
        assert_eq!([runs_of(sibling).await, runs_of(heir).await, runs_of(silent).await], [1, 1, 1]);
    }
    apply(guard.registry(), "policies.vouching.retry.idempotent = false");
    assert_eq!(runs_of(vouching).await, 1);
}

#[tokio::test(start_paused = true)]
async fn only_a_policy_s_own_builder_vouches_for_its_handles() {
    let guard = testing::isolate();
    let hedge = Hedge::new().after(ms(500)).idempotent(true);
    Policy::builder("built").hedge(hedge).build().unwrap();
    Policy::builder("built.child").extends("built").build().unwrap();
    let toml = "policies.built.hedge.idempotent = true\npolicies.filed.retry.idempotent = true";
    apply(guard.registry(), &format!("{toml}\npolicies.'filed.child'.extends = 'built'"));
    for (name, runs) in [("built", 2), ("built.child", 1), ("filed", 1), ("filed.child", 1), ("vouching", 1)] {
        let policy = guard.registry().policy(name).unwrap();
        assert_eq!(runs_of(async |runs| policy.run(|| debit(runs)).await).await, runs, "{name}");
    }
}
