//! Outside tokio, every kind of wait sleeps until it is woken.

use std::future::{pending, poll_fn, ready};
use std::pin::{Pin, pin};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use resilience::{Bulkhead, Circuit, Hedge, RateLimit, RejectionKind, Retry, with_deadline};
use tests::{Subject, TRANSIENT, attempt, kind, ms};

const WAIT: Duration = ms(40);

/// Futures that each wait for [`WAIT`] from when they are first polled.
fn waits() -> Vec<(&'static str, BoxFuture<'static, ()>)> {
    macro_rules! wait {
        ($name:literal, |$policy:ident| $options:expr, |$subject:ident| $body:block) => {{
            let $subject = Subject::build(|$policy| $options);
            ($name, async move { $body }.boxed())
        }};
    }
    vec![
        wait!("backoff", |policy| policy.retry(Retry::new().delay(WAIT)), |subject| {
            subject.script([Err(TRANSIENT), Ok(())]).await.unwrap()
        }),
        wait!("timeout", |policy| policy.timeout(WAIT), |subject| {
            assert_eq!(kind(subject.hang().await), RejectionKind::TimedOut)
        }),
        wait!("hedge", |policy| policy.hedge(Hedge::new().after(WAIT)), |subject| {
            subject.run(|| async { if attempt() == 1 { pending().await } else { Ok(()) } }).await.unwrap()
        }),
        wait!("tokens", |policy| policy.rate_limit(RateLimit::new().rate(1).per(WAIT).max_wait(ms(999))), |subject| {
            assert_eq!(subject.admitted(2).await, 2)
        }),
        wait!("slot", |policy| policy.bulkhead(Bulkhead::new().concurrency(1)).timeout(WAIT), |subject| {
            join(subject.hang(), subject.call(Ok(()))).await.1.unwrap()
        }),
        wait!("circuit", |policy| policy.circuit(Circuit::new()).patience(Duration::MAX), |subject| {
            subject.circuit().force_open_for(WAIT, "");
            subject.call(Ok(())).await.unwrap()
        }),
        wait!(
            "behind a waiter that is not polled",
            |policy| policy.circuit(Circuit::new()).patience(Duration::MAX),
            |subject| {
                subject.circuit().force_open_for(WAIT, "");
                let mut unpolled = subject.call(Ok(()));
                let _ = (&mut unpolled).now_or_never();
                subject.call(Ok(())).await.unwrap()
            }
        ),
        ("inline", Retry::new().max(1).delay(WAIT).run(|| ready(Err::<(), _>(()))).map(drop).boxed()),
        (
            "with_deadline",
            async {
                with_deadline(WAIT, pending::<()>()).await.map(drop).unwrap_err();
            }
            .boxed(),
        ),
    ]
}

fn assert_sleeps(block_on: fn(Pin<&mut dyn Future<Output = ()>>)) {
    for (name, mut wait) in waits() {
        let (began, mut polls) = (Instant::now(), 0);
        block_on(pin!(poll_fn(|cx| {
            polls += 1;
            wait.as_mut().poll(cx)
        })));
        assert!(began.elapsed() >= WAIT && polls <= 6, "{name}: {polls} polls in {:?}", began.elapsed());
    }
}

#[test]
fn no_wait_spins_on_smol() {
    assert_sleeps(|future| smol::block_on(smol::LocalExecutor::new().run(future)));
}

#[test]
fn no_wait_spins_on_the_executor_of_futures() {
    assert_sleeps(|future| futures_executor::block_on(future));
}
