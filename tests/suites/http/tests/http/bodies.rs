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

/// One byte at a time, with no stated length.
fn streamed(text: &'static str) -> Body {
    Body::wrap_stream(futures_util::stream::iter(text.as_bytes().chunks(1).map(io::Result::Ok)))
}

/// A body of unknown length, whose parts come from the test.
fn piped(first: &'static str) -> (mpsc::UnboundedSender<io::Result<&'static str>>, Body) {
    let (feed, mut parts) = mpsc::unbounded_channel();
    feed.send(Ok(first)).unwrap();
    (feed, Body::wrap_stream(futures_util::stream::poll_fn(move |cx| parts.poll_recv(cx))))
}

#[tokio::test]
async fn a_stream_is_replayed_up_to_the_limit_and_beyond_it_is_sent_once_whole() {
    for repeats in [RETRY, "hedge = { after = '1h', max = 2 }"] {
        for (text, attempts) in [("", 3), ("0123456789", 3), ("0123456789a", 1), ("0123456789abcdef", 1)] {
            for body in [Body::wrap(text.to_owned()), streamed(text)] {
                let (server, setup) = (Server::always(503).await, Setup::new(&[repeats, KEYED]));
                assert_eq!(keyed_post(&setup, &server.url).body(body).send().await.unwrap().status(), 503);
                assert_eq!(server.bodies(), vec![text; attempts], "{repeats}");
            }
        }
    }
}

#[tokio::test]
async fn a_body_in_memory_is_replayed_whatever_its_length() {
    let (server, body) = (Server::always(503).await, Bytes::from(vec![7; 100_000]));
    keyed_post(&Setup::new(&[RETRY, KEYED]), &server.url).body(body.clone()).send().await.unwrap();
    assert!(server.bodies() == vec![body; 3]);
}

#[tokio::test]
async fn a_multipart_form_is_replayed_within_the_limit() {
    for (limit, attempts) in [("http.replay_limit = 10", 1), ("", 3)] {
        let (server, setup) = (Server::always(503).await, Setup::new(&[RETRY, "http.retry_methods = ['POST']", limit]));
        setup.client().post(&server.url).multipart(Form::new().text("field", "value")).send().await.unwrap();
        let forms = server.bodies();
        assert_eq!(forms, vec![forms[0].clone(); attempts]);
        assert!(str::from_utf8(&forms[0]).unwrap().contains("name=\"field\"\r\n\r\nvalue\r\n"));
    }
}

#[tokio::test]
async fn a_stream_that_outgrows_the_limit_during_the_backoff_reaches_the_retry_whole() {
    let (refused_once, unread) = (std::sync::Arc::new(std::sync::Once::new()), tests::Recorder::default());
    let url = serve(Router::new().fallback(async move |request: axum::extract::Request| {
        let mut first = false;
        refused_once.call_once(|| first = true);
        if first {
            // The first attempt's connection stays open, and goes on asking for the body.
            unread.push(request);
            return (status(503), Bytes::new());
        }
        (status(200), axum::body::to_bytes(request.into_body(), 100).await.unwrap())
    }));
    let (setup, (feed, body)) = (Setup::new(&["retry.delay = '300ms'", KEYED]), piped("01234"));
    let sent = tokio::spawn(keyed_post(&setup, &url.await).body(body).send());
    until(|| setup.counts().retries > 0).await;
    ["56789", "abcde", "fghij"].into_iter().for_each(|part| feed.send(Ok(part)).unwrap());
    drop(feed);
    assert_eq!(sent.await.unwrap().unwrap().text().await.unwrap(), "0123456789abcdefghij");
}

#[tokio::test]
async fn a_stream_of_unknown_length_is_hedged_once_it_has_ended() {
    let server = Server::new(async |number| if number == 0 { std::future::pending().await } else { "quick" }).await;
    let (setup, (feed, body)) = (Setup::new(&["hedge.after = '1ms'", KEYED]), piped("01234"));
    let sent = tokio::spawn(keyed_post(&setup, &server.url).body(body).send());
    tokio::time::sleep(tests::ms(50)).await;
    assert_eq!(setup.counts().hedges, 0);
    drop(feed);
    assert_eq!(sent.await.unwrap().unwrap().text().await.unwrap(), "quick");
    assert_eq!(server.bodies(), ["01234"; 2]);
}

#[tokio::test]
async fn a_stalled_upload_is_not_counted_when_it_is_the_hedge_that_times_out() {
    let url = scripted(&["HTTP/1.1 408 Slow\r\nconnection: close\r\ncontent-length: 0\r\n\r\n", ""], Then::Hang).await;
    let (setup, (_feed, body)) =
        (Setup::new(&["hedge.after = '1h'", KEYED, TOUCHY, "timeout = '300ms'"]), fed(10, "01"));
    assert_eq!(rejected(keyed_post(&setup, &url).body(body).send().await), RejectionKind::TimedOut);
    assert_eq!((setup.counts().hedges, setup.is_open()), (1, false));
}

#[tokio::test]
async fn stalled_uploads_whose_callers_leave_are_no_hang_of_the_servers_on_either_side() {
    const WATCHFUL: &str = "circuit = { min_calls = 3, stall_after = '50ms', open_for = '1h' }";
    for repeats in [RETRY, "hedge.after = '1h'"] {
        let (server, setup) = (Setup::new(&[WATCHFUL]), Setup::new(&[WATCHFUL, repeats]));
        let layer = resilience::axum::PolicyLayer::new(server.policy.clone());
        let url = serve(Router::new().fallback(async |body: Bytes| body).layer(layer)).await;
        let upload = || setup.client().post(&url).body(forward_body(stalled_body())).send();
        let uploads = [500, 500, 500, 900, 900, 900].map(|wait| tokio::time::timeout(tests::ms(wait), upload()));
        assert!(futures_util::future::join_all(uploads).await.iter().all(Result::is_err));
        until(|| server.counts().calls == 6).await;
        assert_eq!((setup.is_open(), server.is_open()), (false, false), "{repeats}");
    }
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
