use std::future::{pending, ready};
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use resilience::{Bulkhead, Classify, Event, Hedge, Rejection, RejectionKind, Retry, Streaming, Verdict};
use services_tests::{guarded, retrying};
use tests::{Recorder, ms, secs};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::{Code, ConnectError, Request, Status};
use tower::{BoxError, ServiceExt, service_fn};

use crate::{Answer, METHOD, Port, Protect, Text, hello, reply, serve, streaming, unary};

fn then_silence() -> Answer {
    Ok(reply("first")?.chain(stream::pending()).boxed())
}

fn kind(status: &Status) -> Option<RejectionKind> {
    Rejection::find(status).map(|rejection| rejection.kind())
}

#[tokio::test]
async fn a_call_passes_through_with_its_metadata_and_counts_as_a_success() {
    let (subject, (channel, received)) = (retrying(), serve(|| ready(reply("hi"))));
    let mut request = Request::new(hello());
    request.metadata_mut().insert("tenant", "a".parse().unwrap());
    assert_eq!(tokio::spawn(unary(subject.protect(channel), request)).await.unwrap().unwrap(), "hi");
    let request = received.take().remove(0);
    assert_eq!(request.messages, ["hello"]);
    assert_eq!(request.metadata.get("tenant").unwrap(), "a");
    assert!(!request.metadata.contains_key("grpc-timeout"));
    assert_eq!(subject.window(), (1, 0));
}

#[tokio::test]
async fn a_status_is_judged_in_the_head_or_in_the_trailers_and_the_call_is_never_repeated() {
    for in_trailers in [false, true] {
        for (code, counted) in [(Code::Unavailable, (1, 1)), (Code::Internal, (1, 1)), (Code::NotFound, (1, 0))] {
            let (channel, received) = serve(move || async move {
                let status = Status::with_details(code, "why", "details".into());
                if in_trailers { Ok(reply("first")?.chain(stream::iter([Err(status)])).boxed()) } else { Err(status) }
            });
            let subject = retrying();
            let status = unary(subject.protect(channel), hello()).await.unwrap_err();
            assert_eq!((status.code(), status.message(), status.details()), (code, "why", &b"details"[..]));
            assert_eq!((received.take().len(), subject.window()), (1, counted));
        }
    }
}

#[tokio::test]
async fn a_call_that_is_slow_is_neither_hedged_nor_retried() {
    let hedging = guarded(|policy| policy.hedge(Hedge::new().after(ms(1))).timeout(ms(50)));
    for subject in [hedging, guarded(|policy| policy.retry(Retry::new()).timeout(ms(50)))] {
        let status = unary(subject.protect(serve(pending).0), hello()).await.unwrap_err();
        assert_eq!((status.code(), kind(&status)), (Code::DeadlineExceeded, Some(RejectionKind::TimedOut)));
        assert_eq!((subject.counts().attempts, subject.window()), (1, (1, 1)));
    }
}

#[tokio::test]
async fn a_connection_that_breaks_after_the_request_arrived_is_counted_and_not_repeated() {
    let (arrived, back, front) = (Arc::new(Notify::new()), Port::new(), Port::new());
    let (address, channel, listener) = (back.address, front.endpoint().connect_lazy(), front.listen());
    let announce = arrived.clone();
    let received = back.serve(move || {
        announce.notify_one();
        pending()
    });
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(address).await.unwrap();
            tokio::select! {
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                () = arrived.notified() => {}
            }
        }
    });
    let subject = retrying();
    assert_eq!(unary(subject.protect(channel), hello()).await.unwrap_err().classify(), Verdict::transient());
    assert_eq!((received.take().len(), subject.window()), (1, (1, 1)));
}

#[tokio::test]
async fn a_stream_of_messages_waits_for_a_server_that_is_starting_and_arrives_once_and_whole() {
    let (subject, port, received) = (retrying(), Port::new(), Recorder::default());
    let (channel, port, log) = (port.endpoint().connect_lazy(), Mutex::new(Some(port)), received.clone());
    subject.registry.on_event(move |event| {
        if let Event::Retry { attempt: 2, .. } = event {
            log.push(port.lock().unwrap().take().unwrap().serve(|| ready(reply("stored"))));
        }
    });
    let large = "x".repeat(1 << 20);
    let answers = streaming(subject.protect(channel), &["a", &large, "c"]).await.unwrap();
    assert_eq!(answers.try_collect::<Vec<_>>().await.unwrap(), ["stored"]);
    let requests = Vec::from_iter(received.take()[0].take().into_iter().map(|request| request.messages));
    assert!(requests == [["a", &large, "c"]]);
    assert_eq!(subject.window(), (3, 2));
}

#[tokio::test]
async fn a_server_that_stays_down_gives_the_last_failure_to_connect() {
    for subject in [retrying(), guarded(|policy| policy.hedge(Hedge::new().after(secs(1)).max(3)))] {
        let port = Port::new();
        let status = unary(subject.protect(port.endpoint().connect_lazy()), hello()).await.unwrap_err();
        assert_eq!((status.code(), kind(&status), subject.window()), (Code::Unavailable, None, (4, 4)));
    }
}

#[tokio::test]
async fn a_failure_to_connect_is_not_believed_once_the_request_has_been_read() {
    let (subject, (channel, received)) = (retrying(), serve(|| ready(reply("stored"))));
    let second_hop =
        channel.map_result(|_| Err::<http::Response<Body>, BoxError>(ConnectError("refused".into()).into()));
    assert_eq!(unary(subject.protect(second_hop), hello()).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!((received.take().len(), subject.counts().attempts), (1, 1));
}

#[tokio::test]
async fn an_open_circuit_refuses_without_a_request() {
    let (subject, (channel, received)) = (retrying(), serve(|| ready(Err(Status::unavailable("")))));
    for _ in 0..10 {
        assert_eq!(kind(&unary(subject.protect(channel.clone()), hello()).await.unwrap_err()), None);
    }
    let status = unary(subject.protect(channel), hello()).await.unwrap_err();
    assert_eq!((status.code(), kind(&status)), (Code::Unavailable, Some(RejectionKind::CircuitOpen)));
    assert_eq!(received.take().len(), 10);
}

#[tokio::test]
async fn a_stream_holds_its_slot_until_it_is_dropped() {
    let subject = guarded(|policy| policy.bulkhead(Bulkhead::new().concurrency(1).queue(0)));
    let channel = subject.protect(serve(|| ready(then_silence())).0);
    let mut open = streaming(channel.clone(), &[]).await.unwrap();
    assert_eq!(open.message().await.unwrap().unwrap(), "first");
    assert_eq!(kind(&streaming(channel, &[]).await.unwrap_err()), Some(RejectionKind::BulkheadFull));
    drop(open);
    assert_eq!((subject.slots().in_flight, subject.window()), (0, (1, 0)));
}

#[tokio::test]
async fn a_response_that_stalls_after_its_head_is_cut_by_each_kind_of_limit() {
    let limits: [fn(_) -> _; 3] = [
        |policy: resilience::PolicyBuilder| policy.timeout(secs(60)),
        |policy| policy.deadline(secs(60)),
        |policy| policy.stream(Streaming::new().idle(secs(60))),
    ];
    for limit in limits {
        let subject = guarded(|policy| limit(policy).bulkhead(Bulkhead::new()));
        let mut open = streaming(subject.protect(serve(|| ready(then_silence())).0), &[]).await.unwrap();
        assert_eq!(open.message().await.unwrap().unwrap(), "first");
        tokio::time::pause();
        let status = open.message().await.unwrap_err();
        tokio::time::resume();
        assert!(status.code() == Code::DeadlineExceeded && kind(&status).is_some(), "{status:?}");
        assert_eq!((subject.slots().in_flight, subject.window()), (0, (1, 1)));
    }
}

#[tokio::test]
async fn a_response_that_nobody_reads_frees_its_slot_at_the_deadline_and_is_not_counted() {
    let subject = guarded(|policy| policy.deadline(secs(600)).bulkhead(Bulkhead::new()));
    let mut open = streaming(subject.protect(serve(|| ready(then_silence())).0), &[]).await.unwrap();
    assert_eq!((open.message().await.unwrap().unwrap(), subject.load()), ("first".into(), (1, 0)));
    tokio::time::pause();
    tokio::time::sleep(secs(601)).await;
    assert_eq!((subject.load(), subject.counts().rejected), ((0, 0), 1));
    let status = open.message().await.unwrap_err();
    assert_eq!((status.code(), kind(&status)), (Code::DeadlineExceeded, Some(RejectionKind::DeadlineExceeded)));
    // tonic repeats a body's error once before the end.
    assert!(matches!(open.collect::<Vec<_>>().await[..], [] | [Err(_)]));
    assert_eq!((subject.counts().calls, subject.window()), (1, (0, 0)));
}

#[tokio::test]
async fn a_timeout_while_the_callers_own_stream_stalls_is_not_the_servers_fault() {
    let subject = guarded(|policy| policy.timeout(ms(500)));
    let mut client = Grpc::new(subject.protect(serve(pending).0));
    client.ready().await.unwrap();
    let stalling = stream::iter([hello()]).chain(stream::pending());
    let status = client.client_streaming(Request::new(stalling), METHOD, Text).await.unwrap_err();
    assert_eq!((kind(&status), subject.window()), (Some(RejectionKind::TimedOut), (0, 0)));
}

#[tokio::test]
async fn a_message_that_the_caller_cannot_encode_is_not_the_servers_fault() {
    let subject = retrying();
    let mut client = Grpc::new(subject.protect(serve(pending).0)).max_encoding_message_size(1);
    client.ready().await.unwrap();
    client.unary(Request::new(hello()), METHOD, Text).await.unwrap_err();
    assert_eq!((subject.counts().failed, subject.window()), (1, (0, 0)));
}

#[tokio::test]
async fn an_answer_without_a_grpc_status_is_judged_by_its_http_status() {
    for (http_status, counted) in [(503, (1, 1)), (429, (0, 0)), (404, (1, 0)), (500, (1, 1)), (200, (1, 1))] {
        let proxy = service_fn(move |_| ready(http::Response::builder().status(http_status).body(Body::empty())));
        let (subject, port) = (retrying(), Port::new());
        let channel = port.endpoint().connect_lazy();
        let incoming = tonic::transport::server::TcpIncoming::from(port.listen());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(proxy, incoming));
        unary(subject.protect(channel), hello()).await.unwrap_err();
        assert_eq!((subject.counts().attempts, subject.window()), (1, counted), "{http_status}");
    }
}

#[tokio::test]
async fn a_proxys_429_is_unavailable_by_its_code_but_is_retried_and_not_counted() {
    for page in ["", "<html>Slow down</html>"] {
        let answer = move || http::Response::builder().status(429).header("retry-after", "7");
        let proxy = service_fn(move |_| ready(answer().body(Body::new(page.to_owned()))));
        let (subject, port) = (retrying(), Port::new());
        let channel = port.endpoint().connect_lazy();
        let incoming = tonic::transport::server::TcpIncoming::from(port.listen());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(proxy, incoming));
        assert_eq!(unary(channel.clone(), hello()).await.unwrap_err().classify(), Verdict::conflict());
        let status = unary(subject.protect(channel), hello()).await.unwrap_err();
        assert_eq!((status.code(), status.classify()), (Code::Unavailable, Verdict::conflict().retry_after(secs(7))));
        assert_eq!(subject.window(), (0, 0));
    }
}
