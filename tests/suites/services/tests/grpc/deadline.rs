use std::future::{pending, ready};
use std::time::Duration;

use resilience::grpc::{self, DeadlineLayer};
use resilience::{Retry, Streaming};
use services_tests::{guarded, retrying};
use tests::{Subject, ms, secs};
use tokio::time::Instant;
use tonic::body::Body;
use tonic::{Code, Request, Status};
use tower::{Layer, ServiceExt, service_fn};

use crate::{Port, Protect, hello, reply, serve, unary};

fn with_timeout(timeout: Duration) -> Request<String> {
    let mut request = Request::new(hello());
    request.set_timeout(timeout);
    request
}

/// Answers with the time that it has, in minutes, rounded up.
async fn minutes_left() -> crate::Answer {
    reply(resilience::remaining().map_or("no limit".into(), |left| left.as_millis().div_ceil(60_000).to_string()))
}

/// Runs `handler` as a server would for a request with this `grpc-timeout`, and gives the code of the answer.
async fn handle(timeout: &str, handler: impl Future<Output = Result<(), Status>>) -> Code {
    let request = http::Request::builder().header("grpc-timeout", timeout.as_bytes()).body(handler).unwrap();
    let service = service_fn(|request: http::Request<_>| async {
        Ok::<_, ()>(Result::err(request.into_body().await).unwrap_or(Status::ok("")).into_http::<Body>())
    });
    let response = DeadlineLayer::new().layer(service).oneshot(request).await.unwrap();
    Status::from_header_map(response.headers()).unwrap().code()
}

#[tokio::test]
async fn the_server_is_told_the_nearest_limit_on_the_whole_call() {
    let (channel, minutes) = (serve(minutes_left).0, Duration::from_mins);
    let send = |subject: &Subject, request| unary(subject.protect(channel.clone()), request);
    let timeout = guarded(|policy| policy.timeout(minutes(5)).deadline(minutes(9)));
    let deadline = guarded(|policy| policy.deadline(minutes(3)));
    let head_only = guarded(|policy| policy.stream(Streaming::new().first_item(minutes(1))));

    assert_eq!(send(&timeout, Request::new(hello())).await.unwrap(), "5");
    assert_eq!(send(&deadline, Request::new(hello())).await.unwrap(), "3");
    assert_eq!(send(&timeout, with_timeout(minutes(2))).await.unwrap(), "2");
    assert_eq!(send(&timeout, with_timeout(minutes(7))).await.unwrap(), "5");
    assert_eq!(deadline.policy().run(|| send(&timeout, Request::new(hello()))).await.unwrap(), "3");
    assert_eq!(send(&head_only, Request::new(hello())).await.unwrap(), "no limit");
    assert_eq!(send(&head_only, with_timeout(minutes(100_000))).await.unwrap(), "100000");
}

#[tokio::test]
async fn a_request_made_in_a_protected_body_carries_its_time() {
    let (channel, subject) = (serve(minutes_left).0, guarded(|policy| policy.timeout(secs(300))));
    let send = |request| unary(channel.clone(), grpc::request::<String>(request));
    assert_eq!(subject.policy().run(|| send(Request::new(hello()))).await.unwrap(), "5");
    assert_eq!(subject.policy().run(|| send(with_timeout(secs(120)))).await.unwrap(), "2");
    assert_eq!(subject.policy().run(|| send(with_timeout(secs(420)))).await.unwrap(), "5");
    assert_eq!(send(Request::new(hello())).await.unwrap(), "no limit");
}

#[tokio::test]
async fn a_deadline_crosses_two_hops() {
    let (back, middle) = (serve(minutes_left).0, retrying());
    let back = middle.protect(back);
    let (front, _) = serve(move || {
        let call = unary(back.clone(), hello());
        async { reply(call.await?) }
    });
    assert_eq!(unary(front, with_timeout(secs(240))).await.unwrap(), "4");
}

#[tokio::test]
async fn the_callers_own_timeout_bounds_the_retries() {
    let (subject, port) = (guarded(|policy| policy.retry(Retry::new().delay(secs(3600)))), Port::new());
    let status = unary(subject.protect(port.endpoint().connect_lazy()), with_timeout(secs(60))).await.unwrap_err();
    assert_eq!((status.code(), subject.counts().attempts), (Code::Unavailable, 1));
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_timeout_ends_a_call_under_a_policy_with_no_limit() {
    let silent = service_fn(|_: http::Request<Body>| pending::<Result<http::Response<Body>, Status>>());
    let channel = grpc::ChannelLayer::new(guarded(|policy| policy).policy().clone()).layer(silent);
    let request = http::Request::builder().header("grpc-timeout", "2S").body(Body::empty()).unwrap();
    let start = Instant::now();
    let answer = tokio::time::timeout(secs(60), channel.oneshot(request)).await.expect("it has ended");
    assert_eq!((answer.err().unwrap().code(), start.elapsed().as_secs()), (Code::DeadlineExceeded, 2));
}

#[tokio::test]
async fn an_impatient_caller_cannot_open_the_circuit_of_a_dependency() {
    let (subject, (channel, _)) = (retrying(), serve(pending));
    for _ in 0..10 {
        let through_layer = async { unary(subject.protect(channel.clone()), hello()).await.map(drop) };
        assert_eq!(handle("5m", through_layer).await, Code::DeadlineExceeded);
        let in_body = subject.policy().run(|| unary(channel.clone(), grpc::request(hello())));
        assert_ne!(handle("5m", async { in_body.await.map(drop) }).await, Code::Ok);
    }
    assert_eq!((subject.counts().attempts, subject.window()), (20, (0, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_handler_has_the_time_in_any_unit_and_a_malformed_one_sets_no_limit() {
    let valid =
        [("2H", 7_200_000), ("2M", 120_000), ("2S", 2_000), ("2m", 2), ("2000u", 2), ("2000000n", 2), ("0m", 0)];
    let malformed = ["", "m", "2", "2s", "-2S", "2.5S", "123456789S", "99999999999999999999999H", "2é"];
    let cases = valid.map(|(text, millis)| (text, Some(ms(millis)))).into_iter().chain(malformed.map(|t| (t, None)));
    for (text, left) in cases {
        let handler = async {
            assert_eq!((resilience::remaining(), resilience::attempt()), (left, None), "{text}");
            Ok(())
        };
        assert_eq!(handle(text, handler).await, Code::Ok);
    }
    assert_eq!(handle("99999999H", ready(Ok(()))).await, Code::Ok);
    assert_eq!(resilience::remaining(), None);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_cut_at_its_deadline_and_begins_no_backoff_that_would_outlast_it() {
    let start = Instant::now();
    assert_eq!(handle("2S", pending()).await, Code::DeadlineExceeded);
    assert_eq!(start.elapsed().as_secs(), 2);

    let subject = guarded(|policy| policy.retry(Retry::new().delay(secs(3))));
    assert_eq!(handle("2S", subject.policy().run(|| ready(Err(Status::unavailable(""))))).await, Code::Unavailable);
    assert_eq!(subject.counts().attempts, 1);
}

#[tokio::test]
async fn a_requests_own_timeout_is_not_counted_and_with_none_left_nothing_is_sent() {
    for (timeout, attempts) in [(ms(5), 12), (Duration::ZERO, 0)] {
        let (subject, (channel, _)) = (retrying(), serve(pending));
        for _ in 0..12 {
            let status = unary(subject.protect(channel.clone()), with_timeout(timeout)).await.unwrap_err();
            assert_eq!(status.code(), Code::DeadlineExceeded);
        }
        assert!(subject.counts().attempts <= attempts);
        assert_eq!(subject.window(), (0, 0));
    }
}

#[tokio::test]
async fn a_callers_deadline_reaches_the_server_and_ends_a_call_in_a_task_that_outlives_it() {
    let (subject, left) = (guarded(|policy| policy), Duration::from_mins(3));
    let channel = subject.protect(serve(minutes_left).0);
    assert_eq!(resilience::with_deadline(left, unary(channel.clone(), hello())).await.unwrap().unwrap(), "3");
    assert_eq!(retrying().policy().run(|| unary(channel.clone(), hello())).deadline(left).await.unwrap(), "3");

    let mut task = None;
    let silent = unary(subject.protect(serve(pending).0), hello());
    resilience::with_deadline(ms(500), async { task = Some(resilience::spawn(silent)) }).await.unwrap();
    tokio::time::timeout(secs(30), task.unwrap()).await.expect("it has ended").unwrap().unwrap_err();
    assert_eq!(subject.window(), (2, 0));
}
