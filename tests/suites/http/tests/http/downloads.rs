//! Responses whose bodies stall, trickle or break off.

use std::error::Error;

use http_tests::*;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use resilience::{Classify, RejectionKind, Verdict};
use tests::{ms, secs};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

const WHOLE: &str = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwhole";
const HALF: &str = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwh";
const CHUNK: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nwh\r\n";

/// Once the head is in, the clock stops, so that an hour's limit is reached at once and only by waiting.
async fn read_rest(client: &ClientWithMiddleware, url: &str) -> Option<reqwest::Result<String>> {
    let response = client.get(url).send().await.unwrap();
    tokio::time::pause();
    let text = timeout(secs(100_000), response.text()).await.ok();
    tokio::time::resume();
    text
}

#[tokio::test]
async fn a_silent_body_of_known_length_fails_after_the_first_limit_that_is_set_and_is_counted() {
    let url = scripted(&[HALF], Then::Hang).await;
    for (limits, hours) in [
        ("stream.idle = '3h'\ntimeout = '1h'\ndeadline = '2h'", 3),
        ("timeout = '1h'\ndeadline = '2h'", 1),
        ("deadline = '2h'", 2),
    ] {
        for repeats in [RETRY, "hedge.after = '1m'"] {
            let setup = Setup::new(&[TOUCHY.replace("1000s", "100h").as_str(), repeats, limits]);
            let (text, took) = tests::timed(read_rest(&setup.client(), &url)).await;
            assert!(text.as_ref().unwrap().as_ref().is_err_and(reqwest::Error::is_timeout));
            assert_eq!((rejected(text.unwrap()), took.as_secs() / 3_600), (RejectionKind::TimedOut, hours), "{limits}");
            let counts = setup.counts();
            assert_eq!((counts.calls, counts.succeeded, counts.timeouts, setup.is_open()), (1, 0, 1, true), "{limits}");
        }
    }
}

#[tokio::test]
async fn a_quiet_stream_is_cut_only_under_idle_or_hold_body() {
    let url = scripted(&[CHUNK], Then::Hang).await;
    for (limits, holds, is_cut) in [
        ("timeout = '1h'\ndeadline = '2h'", false, false),
        ("timeout = '1h'\nhedge.after = '1m'", false, false),
        ("stream.idle = '1h'", false, true),
        ("timeout = '1h'", true, true),
    ] {
        let setup = Setup::new(&[TOUCHY, limits]);
        let middleware = if holds { setup.middleware().hold_body() } else { setup.middleware() };
        let text = read_rest(&client(middleware), &url).await;
        assert_eq!(text.map(rejected), is_cut.then_some(RejectionKind::TimedOut), "{limits}");
        assert_eq!((setup.counts().succeeded, setup.is_open()), ((!is_cut).into(), is_cut), "{limits}");
    }
}

#[tokio::test]
async fn a_download_that_flows_outlasts_the_deadline_holds_no_slot_and_is_one_success() {
    let url = serve_raw(async |mut socket, _| {
        read_head(&mut socket).await;
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 30\r\n\r\n").await.unwrap();
        for _ in 0..30 {
            sleep(ms(50)).await;
            socket.write_all(b"x").await.unwrap();
        }
    });
    let setup = Setup::new(&[ONE_SLOT, "timeout = '1s'\ndeadline = '1s'"]);
    let url = url.await + "/a?b";
    let response = setup.client().get(&url).send().await.unwrap();
    assert_eq!((setup.in_flight(), response.content_length(), response.url().as_str()), (0, Some(30), &*url));
    assert_eq!(response.text().await.unwrap().len(), 30);
    assert_eq!((setup.counts().calls, setup.counts().succeeded), (1, 1));
}

#[tokio::test]
async fn a_readers_own_delay_is_no_silence_and_a_body_that_is_dropped_is_a_success() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[TOUCHY, "timeout = '1h'"]));
    drop(setup.client().get(&server.url).send().await.unwrap());
    let response = setup.client().get(&server.url).send().await.unwrap();
    tokio::time::pause();
    sleep(secs(10_000)).await;
    tokio::time::resume();
    assert_eq!((response.text().await.unwrap().as_str(), setup.counts().succeeded), ("answer 1", 2));
}

#[tokio::test]
async fn the_silent_body_of_an_error_ends_too_and_the_call_is_counted_once() {
    for head in ["HTTP/1.1 404 No\r\ncontent-length: 5\r\n\r\n", "HTTP/1.1 503 No\r\ncontent-length: 5\r\n\r\n"] {
        let (url, setup) = (scripted(&[head], Then::Hang).await, Setup::new(&[RETRY, ONE_SLOT, "deadline = '1h'"]));
        assert_eq!(rejected(read_rest(&setup.client(), &url).await.unwrap()), RejectionKind::TimedOut);
        assert_eq!((setup.counts().calls, setup.counts().failed, setup.in_flight()), (1, 1, 0));
    }
}

#[tokio::test]
async fn a_buffered_body_that_breaks_off_or_stalls_is_fetched_again_but_not_for_a_post() {
    for (first, then) in [(HALF, Then::Close), (CHUNK, Then::Close), (HALF, Then::Hang)] {
        for repeats in [RETRY, "hedge.after = '900ms'"] {
            let (url, setup) = (scripted(&[first, WHOLE], then).await, Setup::new(&[repeats, "timeout = '1s'"]));
            let response = client(setup.middleware().buffer_body(5)).get(&url).send().await.unwrap();
            assert_eq!((setup.counts().attempts, setup.counts().succeeded), (2, 1));
            assert_eq!(response.text().await.unwrap(), "whole");
        }
    }
    let (url, setup) = (scripted(&[HALF, WHOLE], Then::Close).await, Setup::new(&[RETRY, TOUCHY]));
    let error = client(setup.middleware().buffer_body(5)).post(url + "/secret").send().await.unwrap_err();
    assert_eq!((setup.counts().attempts, setup.is_open()), (1, true));
    assert!(!format!("{error} {error:?}").contains("secret"), "{error:?}");
}

#[tokio::test]
async fn a_body_beyond_the_buffers_limit_arrives_whole() {
    let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nwh\r\n2\r\nol\r\n1\r\ne\r\n0\r\n\r\n";
    for answer in [WHOLE, chunked] {
        let (url, setup) = (scripted(&[answer], Then::Close).await, Setup::new(&[]));
        for limit in 0..=6 {
            let client = client(setup.middleware().buffer_body(limit));
            assert_eq!(client.get(&url).send().await.unwrap().text().await.unwrap(), "whole", "{limit}");
        }
    }
    let (url, setup) = (scripted(&[CHUNK], Then::Hang).await, Setup::new(&["timeout = '60s'"]));
    let mut endless = client(setup.middleware().buffer_body(1)).get(&url).send().await.unwrap();
    assert_eq!(endless.chunk().await.unwrap().unwrap(), "wh");
}

#[tokio::test]
async fn a_bodys_error_has_only_the_origin_under_hide_url_and_always_in_the_text_that_we_keep() {
    let (url, setup) = (scripted(&[HALF], Then::Close).await, Setup::new(&[]));
    let read = async |client: ClientWithMiddleware| {
        client.get(format!("{url}/secret?secret")).send().await.unwrap().text().await.unwrap_err()
    };
    let hidden = read(client(setup.middleware().hide_url())).await;
    let said = format!("{hidden} {hidden:?} {}", read(setup.client()).await.describe().unwrap());
    assert!(said.contains(&url) && !said.contains("secret"), "{said}");
}

#[tokio::test]
async fn a_truncated_gzip_body_is_transient_and_a_corrupt_one_permanent_whatever_the_clients_timeout() {
    // A gzip header, and the start of a stored block of five bytes.
    let truncated = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x01\x05\0\xfa\xffwh";
    for (body, verdict) in [(&truncated[..], Verdict::transient()), (b"this is not gzip at all", Verdict::permanent())]
    {
        let server = Server::new(move |_| async move { ([("content-encoding", "gzip")], body) }).await;
        for limit in [None, Some(secs(60))] {
            let mut request = plain_client().get(&server.url).build().unwrap();
            *request.timeout_mut() = limit;
            let error = plain_client().execute(request).await.unwrap().text().await.unwrap_err();
            assert_eq!(error.classify(), verdict, "{error:?}");
            assert_eq!(Box::<dyn Error>::from(error).classify(), verdict);
        }
    }
}

#[test]
fn only_a_body_that_is_watched_costs_more_allocations() {
    use futures_util::{FutureExt, future::BoxFuture};
    type Sent = reqwest_middleware::Result<reqwest::Response>;
    fn echo<'a>(request: reqwest::Request, _: &'a mut axum::http::Extensions, _: Next<'a>) -> BoxFuture<'a, Sent> {
        let body = if request.url().path() == "/empty" { "" } else { "short" };
        Box::pin(std::future::ready(Ok(axum::http::Response::new(body).into())))
    }
    let allocations = |options, path| {
        let client = ClientBuilder::from_client(Setup::new(&[options]).client()).with(echo).build();
        let get = || drop(client.get(format!("http://127.0.0.1/{path}")).send().now_or_never().unwrap().unwrap());
        get();
        allocation_counter::measure(get).count_total
    };
    let (plain, timed) = (allocations("", "empty"), "circuit = {}\ntimeout = '1s'");
    assert_eq!([allocations("", "short"), allocations(timed, "empty")], [plain; 2]);
    let watched = allocations(timed, "short");
    assert!(watched <= plain + 8, "{plain} and {watched}");
}
