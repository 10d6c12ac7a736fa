//! A call may keep its outcome while its retry is held back, but its future is `Send` whatever it returns.

use std::error::Error;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use resilience::testing::isolate;
use resilience::{Verdict, resilient};
use tests::{Fault, TRANSIENT, ms, timed};

use crate::fail_twice;

/// The future's output and its time, once it has proved to be `Send`.
async fn sendable<T>(future: impl Future<Output = T> + Send) -> (T, Duration) {
    timed(future).await
}

fn again_if_odd<E>(result: &Result<Rc<u32>, E>) -> Verdict {
    if result.as_ref().is_ok_and(|number| **number % 2 == 0) { Verdict::success() } else { Verdict::transient() }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_is_not_send_is_retried() {
    #[resilient(retry(jitter = 0.0))]
    async fn boxed() -> Result<u32, Box<dyn Error>> {
        fail_twice().await.map_err(|_| "not yet")?;
        Ok(7)
    }
    #[resilient(retry(jitter = 0.0))]
    async fn counted() -> Result<u32, Rc<str>> {
        fail_twice().await.map_err(|_| "not yet")?;
        Ok(7)
    }
    let _isolation = isolate();
    let (result, took) = sendable(boxed()).await;
    assert_eq!((result.unwrap(), took), (7, ms(300)));
    assert_eq!(sendable(counted()).await, (Ok(7), ms(300)));
}

#[tokio::test(start_paused = true)]
async fn an_error_that_is_not_send_ends_its_call_where_another_would_be_kept() {
    #[resilient(circuit(consecutive_failures = 1, open_for = "200ms"), retry)]
    async fn boxed() -> Result<u32, Box<dyn Error>> {
        fail_twice().await.map_err(|_| "not yet")?;
        Ok(7)
    }
    let _isolation = isolate();
    let (result, took) = sendable(boxed()).await;
    assert_eq!((result.unwrap_err().to_string(), took), ("not yet".into(), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_value_is_not_send_sits_out_a_break() {
    #[resilient(circuit(consecutive_failures = 1, open_for = "200ms"), retry)]
    async fn counted() -> Result<Rc<u32>, Fault> {
        fail_twice().await.map(|()| Rc::new(7))
    }
    #[resilient(circuit(consecutive_failures = 1, open_for = "200ms"), retry)]
    async fn opaque() -> Result<impl Display, Fault> {
        fail_twice().await.map(|()| Rc::new(7))
    }
    let _isolation = isolate();
    assert_eq!(sendable(counted()).await.0, Ok(Rc::new(7)));
    assert_eq!(sendable(opaque()).await.0.unwrap().to_string(), "7");
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_not_send_can_be_judged_and_retried() {
    #[resilient(retry(jitter = 0.0), classify = again_if_odd)]
    async fn counted() -> Result<Rc<u32>, Fault> {
        tokio::task::yield_now().await;
        resilience::attempt().map(Rc::new).ok_or(TRANSIENT)
    }
    let _isolation = isolate();
    assert_eq!(sendable(counted()).await, (Ok(Rc::new(2)), ms(100)));
}

#[tokio::test(start_paused = true)]
async fn a_generic_function_is_send_with_an_error_that_is_not() {
    #[resilient(retry, classify = |result| if result.is_ok() { Verdict::success() } else { Verdict::transient() })]
    async fn generic<T: Default, E: From<&'static str>>() -> Result<T, E> {
        fail_twice().await.map_err(|_| "not yet")?;
        Ok(T::default())
    }
    let _isolation = isolate();
    assert_eq!(sendable(generic::<Rc<u32>, Rc<str>>()).await.0, Ok(Rc::new(0)));
}
