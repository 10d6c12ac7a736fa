//! What the layer can be told: safe methods, keys, costs, verdicts and a fallback.

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::{StreamExt, TryStreamExt, stream};
use resilience::grpc::ChannelLayer;
use resilience::http::{Cost, Key};
use resilience::{CircuitState, Classify, Hedge, RateLimit, Retry, Verdict};
use services_tests::{guarded, retrying};
use tests::{HOUR, Recorder, Subject, ms};
use tokio::sync::Notify;
use tonic::client::Grpc;
use tonic::{Code, Request, Status};
use tower::Layer;

use crate::{Answer, METHOD, Protect, Text, hello, reply, serve, streaming, unary};

fn layer(subject: &Subject) -> ChannelLayer {
    ChannelLayer::new(subject.policy().clone())
}

fn safe(subject: &Subject) -> ChannelLayer {
    layer(subject).idempotent_if(|method| method == METHOD.path())
}

/// Tells the requests that a server gets apart, from 0.
fn counter() -> impl Fn() -> u32 + Clone {
    let count = Arc::new(AtomicU32::new(0));
    move || count.fetch_add(1, SeqCst)
}

fn failing_after_its_head(status: Status) -> Answer {
    Ok(reply("first")?.chain(stream::iter([Err(status)])).boxed())
}

#[tokio::test]
async fn a_safe_method_is_retried_whole_and_the_server_is_told_of_earlier_attempts() {
    let (subject, next, large) = (retrying(), counter(), "x".repeat(1 << 20));
    let (channel, received) = serve(move || ready(if next() < 2 { Err(Status::unavailable("")) } else { reply("ok") }));
    assert_eq!(unary(safe(&subject).layer(channel), large.clone()).await.unwrap(), "ok");
    let received = received.take();
    assert!(received.iter().all(|request| request.messages == [&*large]));
    let told = received.iter().map(|request| request.metadata.get("grpc-previous-rpc-attempts")?.to_str().ok());
    assert_eq!((Vec::from_iter(told), subject.window()), (vec![None, Some("1"), Some("2")], (3, 2)));
}

#[tokio::test]
async fn another_method_and_a_policy_that_is_not_idempotent_are_sent_once() {
    let never = guarded(|policy| policy.retry(Retry::new().idempotent(false)));
    for layer in [layer(&retrying()).idempotent_if(|method| method.ends_with("/Get")), safe(&never)] {
        let (channel, received) = serve(|| ready(Err(Status::unavailable(""))));
        assert_eq!(unary(layer.layer(channel), hello()).await.unwrap_err().code(), Code::Unavailable);
        assert_eq!(received.take().len(), 1);
    }
}

#[tokio::test]
async fn a_safe_method_is_not_retried_once_its_response_has_begun_or_its_stream_is_too_long() {
    let (channel, received) = serve(|| ready(failing_after_its_head(Status::unavailable(""))));
    assert_eq!(unary(safe(&retrying()).layer(channel), hello()).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(received.take().len(), 1);

    for (length, requests) in [(40_000, 4), (70_000, 1)] {
        let (message, (channel, received)) = ("x".repeat(length), serve(|| ready(Err(Status::unavailable("")))));
        let status = streaming(safe(&retrying()).layer(channel), &[&message, &message]).await.unwrap_err();
        let whole = received.take().into_iter().filter(|request| request.messages == [&*message; 2]);
        assert_eq!((status.code(), whole.count()), (Code::Unavailable, requests));
    }
}

#[tokio::test]
async fn a_safe_method_that_is_slow_is_hedged() {
    let (subject, next) = (guarded(|policy| policy.hedge(Hedge::new().after(ms(100)))), counter());
    let (channel, received) = serve(move || {
        let is_first = next() == 0;
        async move { if is_first { pending().await } else { reply("second") } }
    });
    assert_eq!(unary(safe(&subject).layer(channel), hello()).await.unwrap(), "second");
    assert_eq!(Vec::from_iter(received.take().into_iter().flat_map(|request| request.messages)), ["hello"; 2]);
    assert_eq!((subject.counts().hedges, subject.window()), (1, (1, 0)));
}

#[tokio::test]
async fn a_hedged_stream_that_outgrows_the_limit_goes_on_whole_in_one_attempt() {
    let (subject, hedged) = (guarded(|policy| policy.hedge(Hedge::new().after(ms(10)))), Arc::new(Notify::new()));
    let announce = hedged.clone();
    subject.registry.on_event(move |_| announce.notify_one());
    let rest = Vec::from_iter((0..20).map(|index| index.to_string().repeat(20_000)));
    let sent = rest.clone();
    let later = stream::once(async move {
        hedged.notified().await;
        tokio::time::sleep(ms(20)).await;
        stream::iter(sent)
    });
    let (channel, received) = serve(|| ready(reply("stored")));
    let mut client = Grpc::new(safe(&subject).layer(channel));
    let request = Request::new(stream::iter([hello()]).chain(later.flatten()));
    assert_eq!(client.client_streaming(request, METHOD, Text).await.unwrap().into_inner(), "stored");
    let whole = received.take().into_iter().filter(|request| request.messages[1..] == rest);
    assert_eq!((whole.count(), subject.counts().hedges, subject.window()), (1, 1, (1, 0)));
}

#[tokio::test]
async fn a_requests_key_picks_its_circuit_and_its_cost_its_tokens() {
    let subject = guarded(|policy| policy.rate_limit(RateLimit::new().rate(100).per(HOUR)));
    let channel = subject.protect(serve(|| ready(Err(Status::unavailable("")))).0);
    let send = async |key: &str, cost| {
        let mut request = Request::new(hello());
        request.extensions_mut().insert(Key::new(key));
        request.extensions_mut().insert(Cost(cost));
        unary(channel.clone(), request).await.unwrap_err().code()
    };
    for _ in 0..10 {
        send("a", 1).await;
    }
    assert_eq!((send("b", 60).await, send("b", 60).await), (Code::Unavailable, Code::ResourceExhausted));
    let [a, b] = ["a", "b"].map(|key| subject.circuit().key_state(key).unwrap());
    assert!(a != CircuitState::Closed && b == CircuitState::Closed);
}

#[tokio::test]
async fn classify_judges_a_status_with_its_details_in_the_head_and_in_the_trailers() {
    for (in_trailers, counted) in [(false, (4, 4)), (true, (1, 1))] {
        let (channel, _) = serve(move || {
            let status = Status::with_details(Code::FailedPrecondition, "", "no leader".into());
            ready(if in_trailers { failing_after_its_head(status) } else { Err(status) })
        });
        let subject = retrying();
        let layer = safe(&subject)
            .classify(|status| if status.details() == b"no leader" { Verdict::transient() } else { status.classify() });
        assert_eq!(unary(layer.layer(channel), hello()).await.unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(subject.window(), counted);
    }
}

#[tokio::test]
async fn the_fallback_answers_last_for_an_error_that_is_not_permanent_or_a_rejection() {
    let (subject, seen) = (retrying(), Recorder::default());
    let log = seen.clone();
    let layer = safe(&subject).fallback(move |request, status| {
        log.push((request.uri.path().to_owned(), status.code()));
        async move { if status.code() == Code::Internal { Err(status) } else { Ok("cached") } }
    });
    let answered = |code| layer.layer(serve(move || ready(Err(Status::new(code, "")))).0);
    assert_eq!(unary(answered(Code::NotFound), hello()).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(unary(answered(Code::Internal), hello()).await.unwrap_err().code(), Code::Internal);
    assert_eq!(unary(answered(Code::Aborted), hello()).await.unwrap(), "cached");
    let begun = layer.layer(serve(|| ready(failing_after_its_head(Status::unavailable("")))).0);
    assert_eq!(unary(begun, hello()).await.unwrap_err().code(), Code::Unavailable);
    subject.circuit().force_open();
    let messages = streaming(answered(Code::NotFound), &[]).await.unwrap();
    assert_eq!(messages.try_collect::<Vec<_>>().await.unwrap(), ["cached"]);

    let expected = [Code::Internal, Code::Aborted, Code::Unavailable].map(|code| (METHOD.to_string(), code));
    assert_eq!((seen.take(), subject.counts().fallbacks), (expected.into(), 3));
}
