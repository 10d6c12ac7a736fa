//! Replaying a request's body, the caller's own faults, and holding a call to the end of its response.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Router;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_tests::*;
use reqwest::Body;
use reqwest::multipart::Form;
use reqwest_middleware::RequestBuilder;
use resilience::RejectionKind;
use resilience::reqwest::forward_body;
use tokio::sync::mpsc;

/// A body of a stated length, whose parts come from the test.
struct Fed(u64, mpsc::UnboundedReceiver<io::Result<&'static str>>);

impl http_body::Body for Fed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.1.poll_recv(cx).map_ok(|part| Frame::data(part.into()))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0)
    }
}

fn fed(length: u64, first: &'static str) -> (mpsc::UnboundedSender<io::Result<&'static str>>, Body) {
    let (feed, parts) = mpsc::unbounded_channel();
    feed.send(Ok(first)).unwrap();
    (feed, forward_body(Fed(length, parts)))
}

fn keyed_post(setup: &Setup, url: &str) -> RequestBuilder {
    setup.client().post(url).header("idempotency-key", "k")
}

#[tokio::test]
async fn a_body_is_replayed_up_to_the_limit_and_beyond_it_is_sent_once_whole() {
    let (server, setup) = (Server::always(503).await, Setup::new(&[RETRY, KEYED]));
    for (text, attempts) in [("", 3), ("0123456789", 3), ("0123456789a", 1)] {
        for body in [Body::from(text), Body::wrap(text.to_owned())] {
            assert_eq!(keyed_post(&setup, &server.url).body(body).send().await.unwrap().status(), 503);
            assert_eq!(server.bodies(), vec![text; attempts]);
        }
    }
}

#[tokio::test]
async fn a_stream_or_a_multipart_form_is_sent_once_whole() {
    let (server, setup) = (Server::always(503).await, Setup::new(&[RETRY, "http = { retry_methods = ['POST'] }"]));
    let stream = Body::wrap_stream(futures_util::stream::iter(["a", "b"].map(io::Result::Ok)));
    setup.client().post(&server.url).body(stream).send().await.unwrap();
    assert_eq!(server.bodies(), ["ab"]);

    setup.client().post(&server.url).multipart(Form::new().text("field", "value")).send().await.unwrap();
    let [form] = &server.bodies()[..] else { panic!("not exactly one request") };
    assert!(str::from_utf8(form).unwrap().contains("name=\"field\"\r\n\r\nvalue\r\n"));
}

#[tokio::test]
async fn a_retry_replays_what_has_arrived_and_goes_on_with_the_rest() {
    let refused_once = std::sync::Arc::new(std::sync::Once::new());
    let url = serve(Router::new().fallback(async move |request: axum::extract::Request| {
        let mut first = false;
        refused_once.call_once(|| first = true);
        let body = if first { Bytes::new() } else { axum::body::to_bytes(request.into_body(), 10).await.unwrap() };
        (status(if first { 503 } else { 200 }), body)
    }));
    let (setup, (feed, body)) = (Setup::new(&[RETRY, KEYED]), fed(10, "01234"));
    let sent = tokio::spawn(keyed_post(&setup, &url.await).body(body).send());
    until(|| setup.counts().retries > 0).await;
    feed.send(Ok("56789")).unwrap();
    assert_eq!(sent.await.unwrap().unwrap().text().await.unwrap(), "0123456789");
}

#[tokio::test]
async fn a_body_that_is_longer_than_it_says_is_refused_and_not_cut_short() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[RETRY, KEYED, TOUCHY]));
    keyed_post(&setup, &server.url).body(fed(4, "too long").1).send().await.unwrap_err();
    assert_eq!((server.hits(), setup.is_open()), (0, false));
}

#[tokio::test]
async fn the_callers_broken_body_is_neither_counted_nor_retried() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[RETRY, KEYED, TOUCHY]));
    let (feed, short) = fed(10, "01234");
    feed.send(Err(io::ErrorKind::ConnectionReset.into())).unwrap();
    for body in [short, forward_body(broken_body())] {
        keyed_post(&setup, &server.url).body(body).send().await.unwrap_err();
    }
    assert_eq!((setup.counts().attempts, setup.is_open()), (2, false));
}

#[tokio::test]
async fn the_callers_stalled_body_is_not_counted_whichever_limit_ends_it() {
    let server = Server::always(200).await;
    for options in [
        [RETRY, "timeout = '300ms'"],
        [RETRY, "deadline = '300ms'"],
        ["hedge = { after = '10ms' }", "timeout = '300ms'"],
        [RETRY, ""],
    ] {
        let (setup, (_feed, short)) = (Setup::new(&[options[0], options[1], KEYED, TOUCHY]), fed(10, "01234"));
        for body in [short, forward_body(stalled_body())] {
            let request = keyed_post(&setup, &server.url).body(body).timeout(tests::ms(400));
            request.send().await.unwrap_err();
            assert!(!setup.is_open(), "{options:?}");
        }
    }
}

#[tokio::test]
async fn a_server_that_hangs_after_a_streamed_upload_is_counted() {
    let (server, setup) = (Server::hung().await, Setup::new(&[TOUCHY, "timeout = '100ms'"]));
    let sent = setup.client().post(&server.url).body(Body::wrap("all of it".to_owned())).send().await;
    assert_eq!((rejected(sent), setup.is_open()), (RejectionKind::TimedOut, true));
}

#[tokio::test]
async fn a_server_that_stops_reading_an_upload_is_counted() {
    static PART: [u8; 1 << 16] = [0; 1 << 16];
    let url = serve(Router::new().fallback(async |_unread: axum::extract::Request| std::future::pending::<()>().await));
    let setup = Setup::new(&[TOUCHY, "timeout = '200ms'"]);
    let endless = Body::wrap_stream(futures_util::stream::repeat_with(|| io::Result::Ok(&PART[..])));
    let sent = setup.client().post(url.await).body(endless).send().await;
    assert_eq!((rejected(sent), setup.is_open()), (RejectionKind::TimedOut, true));
}

#[tokio::test]
async fn the_slot_is_freed_at_the_head_unless_the_body_is_held() {
    let (server, setup) = (Server::new(async |_| stalled_body()).await, Setup::new(&[ONE_SLOT]));
    let _unread = setup.client().get(&server.url).send().await.unwrap();
    assert_eq!(setup.in_flight(), 0);

    let holding = client(setup.middleware().hold_body());
    let held = holding.get(&server.url).send().await.unwrap();
    assert_eq!(rejected(holding.get(&server.url).send().await), RejectionKind::BulkheadFull);
    drop(held);
    assert_eq!((setup.in_flight(), setup.counts().succeeded), (0, 2));
}

#[tokio::test]
async fn a_held_response_keeps_its_url_and_length_and_frees_its_slot_at_its_end() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[ONE_SLOT]));
    let url = format!("{}/a?b=c", server.url);
    let mut response = client(setup.middleware().hold_body()).get(&url).send().await.unwrap();
    assert_eq!((response.url().as_str(), response.content_length()), (&*url, Some(8)));
    assert!(response.remote_addr().is_some());
    while response.chunk().await.unwrap().is_some() {}
    assert_eq!((setup.in_flight(), setup.counts().succeeded), (0, 1));
}

#[tokio::test]
async fn a_held_body_that_idles_or_breaks_is_a_failure_and_is_not_retried() {
    for (body, idles) in [(stalled_body as fn() -> _, true), (broken_body, false)] {
        let server = Server::new(move |_| async move { body() }).await;
        let setup = Setup::new(&[ONE_SLOT, TOUCHY, RETRY, if idles { "stream = { idle = '50ms' }" } else { "" }]);
        let response = client(setup.middleware().hold_body()).get(&server.url).send().await.unwrap();
        let error = response.text().await.unwrap_err();
        assert_eq!(resilience::Rejection::find(&error).map(|r| r.kind()), idles.then_some(RejectionKind::TimedOut));
        assert_eq!((server.hits(), setup.in_flight(), setup.is_open()), (1, 0, true));
    }
}

#[tokio::test]
async fn a_held_body_that_idles_because_the_caller_does_is_not_counted() {
    let url = serve(Router::new().fallback(async |request: axum::extract::Request| request.into_body())).await;
    let setup = Setup::new(&[TOUCHY, "stream = { idle = '50ms' }"]);
    let request = client(setup.middleware().hold_body()).post(url).body(forward_body(stalled_body()));
    assert_eq!(rejected(request.send().await.unwrap().text().await), RejectionKind::TimedOut);
    assert!(!setup.is_open());
}

#[tokio::test]
async fn a_held_body_that_nobody_reads_frees_its_slot_at_the_deadline_and_is_not_counted() {
    let (server, setup) =
        (Server::new(async |_| stalled_body()).await, Setup::new(&[ONE_SLOT, TOUCHY, "deadline = '1h'"]));
    let mut response = client(setup.middleware().hold_body()).get(&server.url).send().await.unwrap();
    assert_eq!((response.chunk().await.unwrap().unwrap(), setup.in_flight()), ("first".into(), 1));
    tokio::time::pause();
    tokio::time::sleep(tests::HOUR + tests::secs(1)).await;
    assert_eq!((setup.in_flight(), setup.counts().rejected), (0, 1));
    assert_eq!(rejected(response.chunk().await), RejectionKind::DeadlineExceeded);
    assert_eq!(response.chunk().await.unwrap(), None);
    assert_eq!((setup.counts().calls, setup.is_open()), (1, false));
}
