//! Calls whose closures borrow can be joined in a spawned task.

use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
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

#[tokio::test(start_paused = true)]
async fn a_task_may_await_a_borrowing_call_with_a_boxed_error_and_a_fallback() {
    async fn echo(text: &str) -> Result<&str, Box<dyn std::error::Error + Send + Sync>> {
        if text.is_empty() { Err("empty".into()) } else { Ok(text) }
    }
    let (policy, text) = (policy(), "abc".to_owned());
    let task = tokio::spawn(async move { policy.run(|| echo("")).fallback(|_| echo(&text)).await.map(str::len) });
    assert_eq!(task.await.unwrap().unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_task_may_join_calls_whose_results_have_lifetimes_with_any_hook() {
    type Boxed = Box<dyn std::error::Error + Send + Sync>;
    async fn echo(text: &str) -> Result<&str, Boxed> {
        Ok(text)
    }
    let (policy, text) = (policy(), "abc".to_owned());
    let task = tokio::spawn(async move {
        let echoes = tokio::try_join!(
            policy.run(|| echo(&text)),
            policy.run(|| async { echo(&text).await }).classify(|_| Verdict::success()),
            policy.run(|| echo(&text)).on_reject(|rejection| rejection.into()),
            policy.run(|| echo(&text)).on_retry(|_, _| ()),
            policy.run(|| echo(&text)).fallback(|_| async { Ok("") }),
        );
        <[&str; 5]>::from(echoes.unwrap()).concat()
    });
    assert_eq!(task.await.unwrap(), "abc".repeat(5));
}

#[tokio::test(start_paused = true)]
async fn a_task_may_join_streams_that_borrow() {
    async fn words(text: &str) -> Result<impl Stream<Item = Result<&str, Fault>>, Fault> {
        Ok(stream::iter(Vec::from_iter(text.split(' ').map(Ok))))
    }
    let (policy, text) = (policy(), "a b c".to_owned());
    let task = tokio::spawn(async move {
        tokio::join!(policy.stream(|| words(&text)).count(), policy.stream(|| words(&text[2..])).count())
    });
    assert_eq!(task.await.unwrap(), (3, 2));
}
