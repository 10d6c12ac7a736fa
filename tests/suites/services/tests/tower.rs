//! The tower layer, around real services.

use std::future::{pending, ready};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, poll};
use resilience::tower::PolicyLayer;
use resilience::{Bulkhead, Classify, Hedge, RateLimit, Rejection, RejectionKind, Retry, Verdict};
use services_tests::{guarded, refusing_retries, retrying};
use tests::{Fault, Outcome, PERMANENT, Recorder, TRANSIENT, kind, ms, secs};
use tokio::time::{Instant, sleep};
use tower::limit::{ConcurrencyLimit, RateLimitLayer};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};

/// Records each request, and gives `outcome` a second later.
fn slow<Req: Send + 'static>(
    seen: &Recorder<Req>,
    outcome: Outcome,
) -> impl Service<Req, Response = (), Error = Fault, Future: Send> + Clone + Send + use<Req> {
    let seen = seen.clone();
    service_fn(move |request| {
        seen.push(request);
        let outcome = outcome.clone();
        sleep(secs(1)).map(|()| outcome)
    })
}

/// Each instance is ready at its second poll, and panics if it is called unready or used after it has died.
#[derive(Default)]
struct Strict {
    polls: u32,
    is_dead: bool,
    deaths_left: Arc<AtomicU32>,
    calls: Arc<AtomicU32>,
}

impl Clone for Strict {
    fn clone(&self) -> Self {
        Self { deaths_left: self.deaths_left.clone(), calls: self.calls.clone(), ..Self::default() }
    }
}

impl Service<()> for Strict {
    type Response = ();
    type Error = Fault;
    type Future = BoxFuture<'static, Outcome>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        assert!(!self.is_dead, "polled after an error");
        self.is_dead = self.deaths_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
        self.polls += 1;
        cx.waker().wake_by_ref();
        match self.polls {
            _ if self.is_dead => Poll::Ready(Err(TRANSIENT)),
            1 => Poll::Pending,
            _ => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, (): ()) -> Self::Future {
        assert!(std::mem::take(&mut self.polls) > 1, "called before it was ready");
        self.calls.fetch_add(1, SeqCst);
        sleep(secs(1)).map(|()| Err(TRANSIENT)).boxed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_is_sent_once_unless_the_layer_was_told_that_it_is_safe() {
    struct NotClone;
    let hedging = guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(3)));
    let timing_out = guarded(|policy| policy.retry(Retry::new()).timeout(ms(1)));
    for subject in [retrying(), hedging, timing_out] {
        for fault in [TRANSIENT, Fault::Judged(Verdict::transient().not_sent())] {
            let seen = Recorder::default();
            let service = PolicyLayer::new(subject.policy().clone()).layer(slow(&seen, Err(fault)));
            assert!(service.oneshot(NotClone).await.is_err());
            assert_eq!(seen.take().len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_requests_that_are_safe_are_retried_or_hedged() {
    for subject in [retrying(), guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(3)))] {
        let seen = Recorder::default();
        let layer = PolicyLayer::idempotent_if(subject.policy().clone(), |request| *request == "read");
        for request in ["write", "read"] {
            assert_eq!(layer.layer(slow(&seen, Err(TRANSIENT))).oneshot(request).await, Err(TRANSIENT));
        }
        assert_eq!(seen.take(), ["write", "read", "read", "read", "read"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_not_safe_is_not_repeated_by_its_caller_unless_it_was_not_sent() {
    let (inner, not_sent) = (guarded(|policy| policy), Fault::Judged(Verdict::transient().not_sent()));
    let once = PolicyLayer::new(inner.policy().clone());
    let reads = PolicyLayer::idempotent_if(inner.policy().clone(), |request| *request == "read");
    for (layer, request, fault, sends) in [
        (&once, "read", TRANSIENT, 1),
        (&once, "write", not_sent, 4),
        (&reads, "write", TRANSIENT, 1),
        (&reads, "read", TRANSIENT, 4),
    ] {
        for outer in [retrying(), guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(3)))] {
            let seen = Recorder::default();
            inner.circuit().reset();
            let service = layer.layer(slow(&seen, Err(fault.clone())));
            assert_eq!(outer.policy().run(|| service.clone().oneshot(request)).await, Err(fault.clone()));
            assert_eq!(seen.take().len(), sends, "{request}, {fault:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn on_retry_sees_errors_and_timeouts() {
    let (subject, seen) = (guarded(|policy| policy.retry(Retry::new().max(2)).timeout(secs(1))), Recorder::default());
    let answer = async |()| match tests::attempt() {
        1 => Err(BoxError::from("reset")),
        2 => pending().await,
        _ => Ok(()),
    };
    let layer = PolicyLayer::idempotent(subject.policy().clone()).on_retry(|error: &BoxError, retry| {
        seen.push((retry.attempt, Rejection::find(&**error).map(|rejection| rejection.kind())));
    });
    layer.layer(service_fn(answer)).oneshot(()).await.unwrap();
    assert_eq!(seen.take(), [(1, None), (2, Some(RejectionKind::TimedOut))]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_retry_tells_the_caller_what_came_before_it() {
    let service = service_fn(|()| ready(Err::<(), BoxError>("disk failed".into())));
    let layer = PolicyLayer::idempotent(refusing_retries().policy().clone());
    let error = layer.layer(service).oneshot(()).await.unwrap_err();
    let rejection = Rejection::find(&*error).unwrap();
    assert_eq!((rejection.attempts(), rejection.may_have_run()), (1, true));
    assert!(error.describe().unwrap().ends_with("disk failed"));
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_is_not_idempotent_overrules_the_layer() {
    let (subject, seen) = (guarded(|policy| policy.retry(Retry::new().idempotent(false))), Recorder::default());
    let service = PolicyLayer::idempotent(subject.policy().clone()).layer(slow(&seen, Err(TRANSIENT)));
    assert_eq!(service.oneshot(7).await, Err(TRANSIENT));
    assert_eq!(seen.take(), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_permanent_error_is_not_retried_and_counts_as_an_answer() {
    let (subject, seen) = (retrying(), Recorder::default());
    let service = PolicyLayer::idempotent(subject.policy().clone()).layer(slow(&seen, Err(PERMANENT)));
    assert_eq!(service.oneshot(7).await, Err(PERMANENT));
    assert_eq!((seen.take(), subject.window()), (vec![7], (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn every_attempt_calls_the_instance_that_became_ready() {
    for backpressure in [false, true] {
        for subject in [retrying(), guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(3)))] {
            let (layer, inner) = (PolicyLayer::idempotent(subject.policy().clone()), Strict::default());
            let layer = if backpressure { layer.backpressure() } else { layer };
            assert_eq!(layer.layer(inner.clone()).oneshot(()).await, Err(TRANSIENT));
            assert_eq!(inner.calls.load(SeqCst), 4);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_fails_to_get_ready_is_a_failed_attempt_and_is_never_used_again() {
    let (subject, inner) = (retrying(), Strict::default());
    inner.deaths_left.store(2, SeqCst);
    let service = PolicyLayer::idempotent(subject.policy().clone()).layer(inner.clone());
    assert_eq!(service.oneshot(()).await, Err(TRANSIENT));
    assert_eq!((inner.calls.load(SeqCst), subject.window()), (2, (4, 4)));
}

#[tokio::test(start_paused = true)]
async fn the_timeout_covers_a_service_that_never_gets_ready() {
    let (subject, start) = (guarded(|policy| policy.timeout(secs(2))), Instant::now());
    let inner = ConcurrencyLimit::new(service_fn(|()| ready(Outcome::Ok(()))), 0);
    assert_eq!(
        kind(PolicyLayer::new(subject.policy().clone()).layer(inner).oneshot(()).await),
        RejectionKind::TimedOut
    );
    assert_eq!(start.elapsed().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_refuses_from_the_future_and_leaves_the_service_alive() {
    let (subject, seen) = (retrying(), Recorder::default());
    let mut service = PolicyLayer::new(subject.policy().clone()).layer(slow(&seen, Ok(())));
    subject.circuit().force_open();
    assert_eq!(kind(service.ready().await.unwrap().call(1).await), RejectionKind::CircuitOpen);
    subject.registry.reset_all();
    assert_eq!(service.ready().await.unwrap().call(2).await, Ok(()));
    assert_eq!(seen.take(), [2]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_five_is_five_however_the_layer_is_applied_and_cloned() {
    let (subject, seen) = (guarded(|p| p.bulkhead(Bulkhead::new().concurrency(5).queue(0))), Recorder::default());
    let layer = PolicyLayer::new(subject.policy().clone());
    let services =
        [layer.clone(), layer, PolicyLayer::new(subject.policy().clone())].map(|l| l.layer(slow(&seen, Ok(()))));
    let results = join_all((0..30).map(|id| services[id % 3].clone().oneshot(id))).await;
    assert_eq!(seen.take(), [0, 1, 2, 3, 4]);
    assert!(results.into_iter().skip(5).all(|result| kind(result) == RejectionKind::BulkheadFull));
}

#[tokio::test(start_paused = true)]
async fn dropping_a_call_frees_its_slot_and_the_inner_service() {
    let subject = guarded(|policy| policy.bulkhead(Bulkhead::new()));
    let mut inner = ConcurrencyLimit::new(service_fn(|()| pending::<Outcome>()), 1);
    let mut call = Box::pin(PolicyLayer::new(subject.policy().clone()).layer(inner.clone()).oneshot(()));
    assert!(poll!(&mut call).is_pending());
    assert_eq!(subject.slots().in_flight, 1);
    drop(call);
    assert_eq!((subject.slots().in_flight, subject.window()), (0, (0, 0)));
    assert!(poll!(inner.ready()).is_ready());
}

#[tokio::test(start_paused = true)]
async fn backpressure_passes_on_the_readiness_of_the_inner_service() {
    let inner = ConcurrencyLimit::new(slow(&Recorder::default(), Ok(())), 1);
    let mut service = PolicyLayer::new(retrying().policy().clone()).backpressure().layer(inner);
    let first = service.ready().await.unwrap().call(());
    assert!(poll!(service.ready()).is_pending());
    assert_eq!(first.await, Ok(()));
    assert!(poll!(service.ready()).is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_queued_call_gives_back_what_the_inner_service_reserved_for_it() {
    let subject = guarded(|policy| policy.bulkhead(Bulkhead::new().concurrency(1)));
    let holder = tests::Parked::new(subject.policy()).await;
    let mut inner = ConcurrencyLimit::new(slow(&Recorder::default(), Ok(())), 1);
    let mut queued = pin!(PolicyLayer::new(subject.policy().clone()).backpressure().layer(inner.clone()).oneshot(()));
    assert!(poll!(&mut queued).is_pending());
    assert!(poll!(inner.ready()).is_ready());
    drop(inner);
    holder.cancel().await;
    assert_eq!(queued.await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_limit_and_a_request_takes_its_cost() {
    let subject = guarded(|policy| policy.rate_limit(RateLimit::new().rate(10).per(secs(3600))));
    let layer =
        PolicyLayer::<(String, u32)>::new(subject.policy().clone()).key(|(key, _)| key.into()).cost(|(_, cost)| *cost);
    let service = layer.layer(slow(&Recorder::default(), Ok(())));
    let send = |key: &str, cost| service.clone().oneshot((key.to_owned(), cost));
    assert_eq!(send("a", 8).await, Ok(()));
    assert_eq!(kind(send("a", 8).await), RejectionKind::RateLimited);
    assert_eq!(send("b", 8).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_higher_request_takes_the_place_of_a_lower_one() {
    use resilience::Priority::{High, Low};
    let subject = guarded(|policy| policy.bulkhead(resilience::Bulkhead::new().concurrency(1).queue(1)));
    let layer = PolicyLayer::new(subject.policy().clone()).priority(|priority| *priority);
    let service = layer.layer(slow(&Recorder::default(), Ok(())));
    let send = |priority| service.clone().oneshot(priority);
    let (first, second, third) = tokio::join!(send(Low), send(Low), send(High));
    assert_eq!((first, kind(second), third), (Ok(()), RejectionKind::BulkheadFull, Ok(())));
}

#[tokio::test(start_paused = true)]
async fn hooks_serve_an_error_type_that_knows_nothing_of_us() {
    let subject = retrying();
    let service = PolicyLayer::idempotent(subject.policy().clone())
        .classify(|result| if *result == Ok(3) { Verdict::success() } else { Verdict::transient() })
        .on_reject(|rejection| rejection.kind().as_str())
        .layer(service_fn(|()| ready(resilience::attempt().ok_or("outside"))));
    assert_eq!(service.clone().oneshot(()).await, Ok(3));
    subject.circuit().force_open();
    assert_eq!(service.oneshot(()).await, Err("circuit_open"));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_not_clone_works_behind_a_buffer_and_keeps_its_verdicts() {
    let subject = retrying();
    let service = ServiceBuilder::new()
        .layer(PolicyLayer::idempotent(subject.policy().clone()))
        .buffer(1)
        .layer(RateLimitLayer::new(1, secs(1)))
        .service_fn(|kind: io::ErrorKind| ready(io::Result::<()>::Err(kind.into())));
    for (kind, attempts) in [(io::ErrorKind::NotFound, 1), (io::ErrorKind::ConnectionReset, 1 + 4)] {
        let mut service = service.clone();
        tokio::spawn(async move { service.ready().await?.call(kind).await }).await.unwrap().unwrap_err();
        assert_eq!(subject.counts().attempts, attempts);
    }
    subject.circuit().force_open();
    let error: BoxError = service.oneshot(io::ErrorKind::Other).await.unwrap_err();
    assert_eq!(Rejection::find(&*error).unwrap().kind(), RejectionKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_successful_call_allocates_nothing() {
    let subject = guarded(|policy| policy.retry(Retry::new()).bulkhead(Bulkhead::new()).timeout(secs(1)));
    let mut service =
        PolicyLayer::idempotent(subject.policy().clone()).layer(service_fn(|id| ready(Ok::<u32, Fault>(id))));
    let mut call =
        || assert_eq!(pin!(service.call(7)).poll(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(7)));
    (0..100).for_each(|_| call());
    assert_eq!(allocation_counter::measure(|| (0..100).for_each(|_| call())).count_total, 0);
}

#[tokio::test(start_paused = true)]
async fn the_fallback_runs_last_for_a_rejection_or_an_error_that_is_not_permanent() {
    let subject = retrying();
    let service = PolicyLayer::idempotent(subject.policy().clone())
        .fallback(|error: BoxError| sleep(secs(1)).map(move |()| Ok(error.to_string())))
        .layer(service_fn(|kind: io::ErrorKind| ready(Err::<String, BoxError>(io::Error::new(kind, "failed").into()))));
    let call = async |kind| tokio::spawn(service.clone().oneshot(kind)).await.unwrap().ok();
    assert_eq!(call(io::ErrorKind::NotFound).await, None);
    assert_eq!(call(io::ErrorKind::ConnectionReset).await.unwrap(), "failed");
    subject.circuit().force_open();
    assert_eq!(call(io::ErrorKind::NotFound).await.unwrap(), "circuit `subject` is open; retry after 30.0s");
    assert_eq!((subject.counts().attempts, subject.counts().fallbacks), (1 + 4, 2));
}
