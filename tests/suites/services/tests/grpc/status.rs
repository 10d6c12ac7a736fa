use std::future::{pending, ready};

use resilience::{Classify, RateLimit, Rejection, RejectionKind, Retry, Verdict, resilient};
use services_tests::{assert_verdict_survives_wrapping, guarded, retrying};
use tests::{ms, secs};
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::{Port, hello, reply, serve, unary};

/// The status as a client receives it.
async fn over_the_wire(status: Status) -> Status {
    unary(serve(move || ready(Err(status.clone()))).0, hello()).await.unwrap_err()
}

fn pushed_back(code: Code, value: &str) -> Status {
    let mut status = Status::new(code, "");
    status.metadata_mut().insert("grpc-retry-pushback-ms", value.parse().unwrap());
    status
}

#[tokio::test]
async fn every_code_has_its_verdict_in_any_wrapper() {
    for code in (2..=16).map(Code::from_i32) {
        let verdict = match code {
            Code::Unavailable | Code::DeadlineExceeded => Verdict::transient(),
            Code::ResourceExhausted | Code::Aborted => Verdict::conflict(),
            Code::Internal | Code::Unknown | Code::DataLoss => Verdict::fatal(),
            _ => Verdict::permanent(),
        };
        let status = over_the_wire(Status::new(code, "no")).await;
        assert_verdict_survives_wrapping(|| status.clone(), verdict);
        let kind = if code == Code::DeadlineExceeded { "timeout".to_owned() } else { format!("gRPC {code:?}") };
        assert_eq!(status.classify().kind(), Some(&*kind));
    }
}

#[tokio::test]
async fn cancelled_is_neither_retried_nor_counted() {
    let (subject, status) = (retrying(), over_the_wire(Status::cancelled("no")).await);
    assert_verdict_survives_wrapping(|| status.clone(), status.classify());
    let call = subject.policy().run(|| ready(Err::<(), _>(status.clone())));
    assert_eq!(call.fallback(|_| ready(Ok(()))).await.unwrap_err().code(), Code::Cancelled);
    assert_eq!((subject.counts().attempts, subject.window()), (1, (0, 0)));
}

#[tokio::test]
async fn pushback_is_a_hint_and_makes_nothing_retryable() {
    let status = over_the_wire(pushed_back(Code::Unavailable, "1500")).await;
    assert_verdict_survives_wrapping(|| status.clone(), Verdict::transient().retry_after(ms(1500)));
    assert_eq!(pushed_back(Code::NotFound, "1500").classify(), Verdict::permanent());
}

#[tokio::test]
async fn pushback_that_is_negative_unreadable_or_endless_stops_retries() {
    for value in ["-1", "soon", "", "1.5", "18446744073709551615", "99999999999999999999999"] {
        for (code, failures) in [(Code::Unavailable, 1), (Code::ResourceExhausted, 0)] {
            let (subject, (channel, received)) = (retrying(), serve(move || ready(Err(pushed_back(code, value)))));
            assert_eq!(subject.policy().run(|| unary(channel.clone(), hello())).await.unwrap_err().code(), code);
            assert_eq!((received.take().len(), subject.window().1), (1, failures), "{value}");
        }
    }
}

#[tokio::test]
async fn a_refused_connection_is_transient_here_and_over_the_wire() {
    let port = Port::new();
    let refused = unary(port.endpoint().connect_lazy(), hello()).await.unwrap_err();
    assert_verdict_survives_wrapping(|| refused.clone(), Verdict::transient());
    assert_eq!(over_the_wire(refused).await.classify(), Verdict::transient());
}

#[tokio::test]
async fn a_timeout_of_tonic_is_transient_though_its_code_is_cancelled() {
    let port = Port::new();
    let channel = port.endpoint().timeout(ms(10)).connect_lazy();
    port.serve(pending);
    let status = unary(channel, hello()).await.unwrap_err();
    assert_eq!((status.code(), status.classify()), (Code::Cancelled, Verdict::transient()));
    assert_eq!(over_the_wire(status).await.classify(), Verdict::transient());
}

#[tokio::test]
async fn a_nested_refusal_in_a_status_is_neither_retried_nor_counted() {
    let (inner, outer) = (retrying(), retrying());
    inner.circuit().force_open();
    let status = outer.policy().run(|| inner.policy().run(|| ready(Ok::<(), Status>(())))).await.unwrap_err();
    assert_eq!((status.code(), outer.counts().attempts, outer.window()), (Code::Unavailable, 1, (0, 0)));
    let rejection = Rejection::find(&status).unwrap();
    assert_eq!(rejection.kind(), RejectionKind::CircuitOpen);
    assert_verdict_survives_wrapping(|| status.clone(), rejection.classify());
}

#[tokio::test]
async fn a_rate_limit_reaches_the_client_with_the_time_left() {
    let subject = guarded(|policy| policy.rate_limit(RateLimit::new().rate(1).per(secs(60))));
    let call = || subject.policy().run(|| ready(Ok::<(), Status>(())));
    call().await.unwrap();
    let refused = call().await.unwrap_err();
    let left = Rejection::find(&refused).unwrap().retry_after().unwrap();
    let received = over_the_wire(refused).await;
    assert_eq!(received.code(), Code::ResourceExhausted);
    assert_eq!(received.classify(), Verdict::conflict().retry_after(ms(left.as_nanos().div_ceil(1_000_000) as u64)));
}

#[tokio::test]
async fn an_annotated_function_retries_a_method_until_it_answers() {
    #[resilient(circuit, retry(delay = "1ms"))]
    async fn read(channel: &Channel) -> Result<String, Status> {
        unary(channel.clone(), resilience::attempt().unwrap().to_string()).await
    }
    let answers = std::sync::Arc::new(std::sync::Mutex::new(vec![reply("well"), Err(Status::unavailable(""))]));
    let (channel, received) = serve(move || ready(answers.lock().unwrap().pop().unwrap()));
    assert_eq!(read(&channel).await.unwrap(), "well");
    assert_eq!(Vec::from_iter(received.take().into_iter().flat_map(|request| request.messages)), ["1", "2"]);
}

#[tokio::test]
async fn a_write_that_is_not_idempotent_is_not_repeated_when_a_later_call_cannot_connect() {
    let subject = guarded(|policy| policy.retry(Retry::new().delay(ms(1)).idempotent(false)));
    let (up, down) = (Port::new(), Port::new());
    let first = up.endpoint().connect_lazy();
    let received = up.serve(|| ready(Err(Status::already_exists(""))));
    let both = || async {
        unary(first.clone(), hello()).await.unwrap_err();
        unary(down.endpoint().connect_lazy(), hello()).await
    };
    assert_eq!(subject.policy().run(both).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!((subject.counts().attempts, received.take().len()), (1, 1));
}

#[test]
fn a_message_that_is_too_large_is_permanent_in_the_words_of_each_library() {
    for message in [
        "grpc: received message larger than max (9 vs. 4)",
        "Attempted to send message with a size larger than 4",
        "gRPC message exceeds maximum size 4: 9",
        "Received message exceeds the maximum configured message size.",
        "message size 9 is larger than configured max 4",
        "Error decompressing: size limit, of 4 bytes, exceeded while decompressing message",
    ] {
        assert_eq!(Status::resource_exhausted(message).classify(), Verdict::permanent(), "{message}");
    }
    assert_eq!(Status::resource_exhausted("quota exceeded for messages").classify(), Verdict::conflict());
}
