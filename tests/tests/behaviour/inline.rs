//! `Retry::run`, `run_with` and `blocking`: retries with no policy.

use std::cell::Cell;
use std::future::ready;
use std::time::Duration;

use resilience::{Backoff, Retry, Verdict, resilient, stop_retries, with_deadline};
use tests::{Fault, Outcome, Script, TRANSIENT, attempt, ms, record_logs, secs, timed};

const EXACT: Retry = Retry::new().jitter(0.0);

#[tokio::test(start_paused = true)]
async fn any_error_is_retried_with_the_default_backoff_and_the_last_is_returned() {
    let mut runs = 0;
    let (result, took) = timed(EXACT.run(|| {
        runs += 1;
        ready(Err::<(), _>(runs))
    }))
    .await;
    assert_eq!((result, took), (Err(4), ms(700)));
}

#[tokio::test(start_paused = true)]
async fn each_option_of_the_backoff_is_kept() {
    for (retry, starts) in [
        (EXACT.max(0), vec![0]),
        (EXACT.backoff(Backoff::Linear), vec![0, 100, 300, 600]),
        (EXACT.backoff(Backoff::Constant).delay(secs(2)).max(2), vec![0, 2_000, 4_000]),
        (EXACT.backoff(Backoff::Exp).multiplier(10.0).max_delay(secs(5)), vec![0, 100, 1_100, 6_100]),
        (EXACT.max_delay(ms(20)), vec![0, 20, 40, 60]),
    ] {
        let script = Script::new([(0, Err(TRANSIENT))]);
        assert_eq!(retry.run(|| script.attempt()).await, Err(TRANSIENT));
        assert_eq!(script.starts(), starts);
    }
    let mut waits = Vec::new();
    let decorrelated = EXACT.backoff(Backoff::Decorrelated).max(50);
    let _ = decorrelated.run(|| ready(Err::<(), _>(()))).on_retry(|(), retry| waits.push(retry.wait)).await;
    assert!(waits.windows(2).any(|pair| pair[1] < pair[0]));
    let endless = EXACT.forever().run(|| ready(if attempt() < 1_000 { Err(()) } else { Ok(attempt()) }));
    assert_eq!(endless.await, Ok(1_000));
}

#[tokio::test(start_paused = true)]
async fn an_option_out_of_range_is_logged_and_has_its_default() {
    let (logs, _guard) = record_logs(tracing::Level::ERROR);
    let (_, took) = timed(EXACT.multiplier(f64::NAN).run(|| ready(Err::<(), _>(())))).await;
    let logs = logs.take();
    assert!(took == ms(700) && logs.len() == 1 && logs[0].contains("`retry.multiplier` must be"), "{logs:?}");
}

#[tokio::test(start_paused = true)]
async fn when_picks_the_errors_and_on_retry_sees_those_that_are_retried() {
    let mut seen = Vec::new();
    let result = (EXACT.run(|| ready(Err::<(), _>(attempt()))))
        .when(|error| *error < 3)
        .on_retry(|error, retry| seen.push((*error, retry.attempt, retry.wait)))
        .await;
    assert_eq!((result, seen), (Err(3), vec![(1, 1, ms(100)), (2, 2, ms(200))]));
}

#[tokio::test(start_paused = true)]
async fn classify_can_retry_a_value_and_give_a_hint() {
    let busy = Verdict::transient().retry_after(secs(3));
    let call = EXACT.run(|| ready(Ok::<_, ()>(attempt())));
    let call = call.classify(|result| if *result == Ok(1) { busy } else { Verdict::success() });
    assert_eq!(timed(call).await, (Ok(2), secs(3)));
}

#[tokio::test(start_paused = true)]
async fn a_backoff_of_zero_lets_other_tasks_run() {
    let other = tokio::spawn(async {});
    let result = EXACT.delay(Duration::ZERO).run(|| ready(other.is_finished().then_some(()).ok_or(()))).await;
    assert_eq!(result, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn no_wait_is_begun_that_would_outlast_an_enclosing_deadline() {
    let call = with_deadline(ms(250), EXACT.run(|| ready(Err::<(), _>(attempt()))));
    assert_eq!(timed(call).await, (Ok(Err(2)), ms(100)));
}

#[tokio::test(start_paused = true)]
async fn an_unsafe_step_is_taken_once_inside_or_around_an_inline_retry() {
    #[resilient(retry(idempotent = false))]
    async fn charge(charges: &Cell<u32>) -> Outcome {
        charges.set(charges.get() + 1);
        Err(TRANSIENT)
    }
    #[resilient(retry)]
    async fn check_out(charges: &Cell<u32>) -> Outcome {
        let send = || {
            charges.set(charges.get() + 1);
            ready(Err(TRANSIENT))
        };
        EXACT.idempotent(false).run(send).await
    }
    let (_isolation, charges) = (resilience::testing::isolate(), Cell::new(0));
    let _ = EXACT.run(|| charge(&charges)).await;
    assert_eq!(charges.take(), 1);
    let _ = check_out(&charges).await;
    assert_eq!(charges.take(), 1);
    let _ = EXACT.idempotent(true).run(|| charge(&charges)).await;
    assert_eq!(charges.take(), 4);
    let stopped = EXACT.idempotent(true).run(|| async {
        stop_retries();
        Err::<(), _>(attempt())
    });
    assert_eq!(stopped.await, Err(1));
}

#[tokio::test(start_paused = true)]
async fn three_layers_make_ten_requests() {
    #[resilient(retry)]
    async fn middle(script: &Script) -> Result<usize, Fault> {
        EXACT.run(|| script.attempt()).await
    }
    let (_isolation, script) = (resilience::testing::isolate(), Script::new([(0, Err(TRANSIENT))]));
    let _ = EXACT.run(|| middle(&script)).await;
    assert_eq!(script.starts().len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_task_may_lend_a_connection_to_each_attempt_and_join_calls_with_hooks() {
    type Boxed = Box<dyn std::error::Error + Send + Sync>;
    struct Connection<'a>(Vec<&'a str>);
    impl<'a> Connection<'a> {
        async fn query(&mut self, sql: &'a str) -> Result<&'a str, Boxed> {
            self.0.push(sql);
            if self.0.len() < 3 { Err("busy".into()) } else { Ok(sql) }
        }
    }
    let task = tokio::spawn(async {
        let text = "select".to_owned();
        let (sql, mut connection) = (text.as_str(), Connection(Vec::new()));
        let (lent, plain) = tokio::join!(
            EXACT.run_with(&mut connection, |it| async move { (it.query(sql).await, it) }).when(|_| true),
            EXACT
                .run(|| async { Ok::<_, Boxed>(sql) })
                .when(|_| true)
                .classify(|_| Verdict::success())
                .on_retry(|_, _| ()),
        );
        (lent.unwrap().len(), plain.unwrap().len(), connection.0.len())
    });
    assert_eq!(task.await.unwrap(), (6, 6, 3));
}

#[test]
fn blocking_code_is_retried_with_no_runtime() {
    let (began, mut seen) = (std::time::Instant::now(), Vec::new());
    let call = EXACT.delay(ms(5)).blocking(|| Err::<(), _>(attempt()));
    assert_eq!(call.when(|error| *error < 3).on_retry(|error, _| seen.push(*error)).call(), Err(3));
    assert!(seen == [1, 2] && began.elapsed() >= ms(15));
}
