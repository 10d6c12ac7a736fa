//! Calls whose closures borrow can be joined in a spawned task.

use futures_util::future::try_join_all;
use resilience::{Policy, Registry, Retry, Verdict};
use tests::{Fault, TRANSIENT};

async fn length<E>(text: &str) -> Result<usize, E> {
    Ok(text.len())
}

fn policy() -> Policy {
    Policy::builder("orders").retry(Retry::new()).build_in(Registry::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_task_may_join_calls_whose_operations_and_hooks_borrow() {
    let (policy, text) = (policy(), "abc".to_owned());
    let task = tokio::spawn(async move {
        tokio::try_join!(
            policy.run(|| length::<Fault>(&text)),
            policy.run(|| async { length(&text).await }).classify(|_| Verdict::success()),
            policy.run_once(length(&text)).on_reject(|_| Fault::Judged(Verdict::fatal())),
            policy.run(|| async { Err(TRANSIENT) }).fallback(|_| length(&text)),
        )
    });
    assert_eq!(task.await.unwrap(), Ok((3, 3, 3, 3)));
}

#[tokio::test(start_paused = true)]
async fn a_task_may_fan_out_over_borrowed_items() {
    let (policy, texts) = (policy(), ["a".to_owned(), "bc".to_owned()]);
    let task = tokio::spawn(async move {
        try_join_all(texts.iter().map(|text| policy.run(|| length::<anyhow::Error>(text)))).await
    });
    assert_eq!(task.await.unwrap().unwrap(), [1, 2]);
}
