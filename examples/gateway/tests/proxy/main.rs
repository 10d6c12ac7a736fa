mod admin;
mod harness;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::Redirect;
use futures_util::{StreamExt, stream};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use harness::{Gateway, PATIENCE, command, write_policy};

const RETRY: &str = "retry = { max = 2, delay = '1ms' }\nhttp = { idempotency_header = 'Idempotency-Key' }";
const TOUCHY: &str = "circuit = { consecutive_failures = 1, open_for = '1000s', open_jitter = 0 }\n";

fn echo() -> Router {
    Router::new().fallback(async |head: Parts, body: String| {
        let hop_by_hop = [("connection", "x-private"), ("x-private", "1"), ("keep-alive", "timeout=5")];
        (hop_by_hop, [("x-public", "1")], format!("{} {} {:?} <{body}>", head.method, head.uri, head.headers))
    })
}

/// Answers 503, and keeps the body of each request.
fn failing() -> (Router, Arc<Mutex<Vec<Bytes>>>) {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let seen = bodies.clone();
    let handler = async move |body: Bytes| {
        seen.lock().unwrap().push(body);
        (StatusCode::SERVICE_UNAVAILABLE, "not now")
    };
    (Router::new().fallback(handler), bodies)
}

#[tokio::test]
async fn the_rest_of_the_path_and_the_query_go_under_the_upstreams_url() {
    let gateway = Gateway::before(Router::new().fallback(async |uri: Uri| uri.to_string()), "").await;
    for (asked, forwarded) in [
        ("/shop", "/base"),
        ("/shop/", "/base/"),
        ("/shop?a=1", "/base?a=1"),
        ("/shop/a%2Fb/c..d?x=../%20&y", "/base/a%2Fb/c..d?x=../%20&y"),
        ("/shop//@127.0.0.1:1/", "/base//@127.0.0.1:1/"),
    ] {
        assert_eq!(gateway.get(asked).await.text().await.unwrap(), forwarded);
    }
}

#[tokio::test]
async fn an_unknown_service_is_404_and_no_spelling_of_dot_dot_reaches_the_upstream() {
    let (upstream, seen) = failing();
    let gateway = Gateway::before(upstream, "").await;
    for path in ["/", "/shops", "//shop", "/../shop"] {
        assert!(gateway.raw(&format!("GET {path} HTTP/1.1"), "").await.starts_with("http/1.1 404"), "{path}");
    }
    for rest in ["..", "../x", "a/../../x", "%2e%2E/x", ".%2e", "..%2fx", "..\\x", "a%5c..%5cx", "..;/x", "..?x"] {
        assert!(gateway.raw(&format!("GET /shop/{rest} HTTP/1.1"), "").await.starts_with("http/1.1 400"), "{rest}");
    }
    assert!(seen.lock().unwrap().is_empty());
}

#[tokio::test]
async fn hop_by_hop_headers_are_stripped_both_ways_and_the_others_pass() {
    let gateway = Gateway::before(echo(), "").await;
    let head = "GET /shop HTTP/1.1\nConnection: X-Mine, te\nX-Mine: 1\nTE: trailers\nProxy-Authorization: a\nX-Ours: 1";
    let answer = gateway.raw(head, "").await;
    for gone in ["x-mine", "trailers", "proxy-authorization", "\"gateway\"", "x-private", "keep-alive"] {
        assert!(!answer.contains(gone), "{gone} in {answer}");
    }
    assert!(answer.contains("\"x-ours\": \"1\"") && answer.contains("x-public: 1"), "{answer}");
}

#[tokio::test]
async fn a_body_arrives_whole_whatever_its_method_and_framing() {
    let gateway = Gateway::before(echo(), RETRY).await;
    for method in ["GET", "POST", "DELETE"] {
        for (framing, body) in [
            ("Content-Length: 5", "hello"),
            ("Content-Length: 5\nConnection: content-length", "hello"),
            ("Transfer-Encoding: chunked", "2\nhe\n3\nllo\n0\n\n"),
        ] {
            let answer = gateway.raw(&format!("{method} /shop HTTP/1.1\n{framing}"), body).await;
            assert!(answer.ends_with("<hello>"), "{answer}");
        }
    }
}

#[tokio::test]
async fn the_answer_to_head_keeps_its_length() {
    let gateway = Gateway::before(Router::new().fallback(async || "hello"), "").await;
    let answer = gateway.raw("HEAD /shop HTTP/1.1", "").await;
    assert!(answer.contains("content-length: 5\r\n") && answer.ends_with("\r\n\r\n"), "{answer}");
}

#[tokio::test]
async fn a_redirect_goes_to_the_client() {
    let gateway = Gateway::before(Router::new().fallback(async || Redirect::temporary("/elsewhere")), "").await;
    let response = gateway.get("/shop").await;
    assert_eq!(response.status(), 307);
    assert_eq!(response.headers()["location"], "/elsewhere");
}

#[tokio::test]
async fn a_post_is_repeated_only_with_a_key_and_a_body_within_the_limit() {
    let (upstream, seen) = failing();
    let gateway = Gateway::before(upstream, RETRY).await;
    for (key, length, attempts) in [("", 10, 1), ("k", 0, 3), ("k", 65_536, 3), ("k", 65_537, 1)] {
        let body = Bytes::from_iter((0..length).map(|index: u32| index as u8));
        let request = gateway.client.post(gateway.url("/shop")).header("Idempotency-Key", key).body(body.clone());
        assert_eq!(request.send().await.unwrap().text().await.unwrap(), "not now");
        assert!(std::mem::take(&mut *seen.lock().unwrap()) == vec![body; attempts], "{key} {length}");
    }
}

#[tokio::test]
async fn an_upstream_that_refuses_connections_gives_503_and_then_an_open_circuit() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut gateway = Gateway::before_address(closed.local_addr().unwrap(), TOUCHY).await;
    for reason in ["unavailable", "circuit_open"] {
        let response = gateway.get("/shop/?token=secret").await;
        assert_eq!(response.status(), 503);
        assert_eq!(response.headers().contains_key("x-circuit-breaker"), reason == "circuit_open");
        let text = response.text().await.unwrap();
        let body: serde_json::Value = serde_json::from_str(&text).unwrap();
        assert_eq!((&body["service"], &body["reason"]), (&"shop".into(), &reason.into()));
        assert!(!text.contains("secret") && !text.contains("127.0.0.1"), "{text}");
    }
    gateway.wait_for_log("circuit is open").await;
}

#[tokio::test]
async fn a_client_that_stalls_or_garbles_its_upload_opens_no_circuit() {
    let gateway = Gateway::before(echo(), &format!("{TOUCHY}timeout = '1s'")).await;
    let stalled = gateway.raw("POST /shop HTTP/1.1\nContent-Length: 10", "half").await;
    assert!(stalled.starts_with("http/1.1 504"), "{stalled}");
    let garbled = gateway.raw("POST /shop HTTP/1.1\nTransfer-Encoding: chunked", "2\nhe\nnonsense\n").await;
    assert!(garbled.starts_with("http/1.1 400"), "{garbled}");
    assert_eq!(gateway.get("/shop").await.status(), 200);
}

fn stalling() -> Router {
    Router::new()
        .fallback(async || Body::from_stream(stream::iter([Ok::<_, Infallible>("a")]).chain(stream::pending())))
}

#[tokio::test]
async fn a_hundred_stalled_bodies_keep_to_the_bulkhead() {
    let gateway = Gateway::before(stalling(), "bulkhead = { concurrency = 20, queue = 0 }").await;
    let responses = futures_util::future::join_all((0..100).map(|_| gateway.get("/shop"))).await;
    let count = |status| responses.iter().filter(|response| response.status() == status).count();
    assert_eq!((count(200), count(503)), (20, 80));
}

#[tokio::test]
async fn a_stalled_body_is_cut_off_at_the_timeout_and_counted() {
    let gateway = Gateway::before(stalling(), &format!("{TOUCHY}timeout = '1s'")).await;
    assert!(!gateway.get("/shop").await.text().await.unwrap_err().is_timeout());
    assert_eq!(gateway.get("/shop").await.headers()["x-circuit-breaker"], "open");
}

#[tokio::test]
async fn a_post_whose_connection_breaks_after_delivery_is_502() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::before_address(listener.local_addr().unwrap(), RETRY).await;
    tokio::spawn(async move { listener.accept().await.unwrap().0.read_u8().await });
    assert!(gateway.raw("POST /shop HTTP/1.1\nContent-Length: 3", "pay").await.starts_with("http/1.1 502"));
}

#[tokio::test]
async fn bodies_flow_both_ways_before_either_has_ended() {
    let gateway = Gateway::before(Router::new().fallback(async |request: Request| request.into_body()), RETRY).await;
    let mut stream = TcpStream::connect(gateway.address).await.unwrap();
    stream.write_all(b"POST /shop HTTP/1.1\r\nHost: gateway\r\nTransfer-Encoding: chunked\r\n\r\n").await.unwrap();
    for word in ["ping", "pong"] {
        stream.write_all(format!("4\r\n{word}\r\n").as_bytes()).await.unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(word.as_bytes()) {
            answer.push(tokio::time::timeout(PATIENCE, stream.read_u8()).await.unwrap().unwrap());
        }
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_gigabyte_each_way_leaves_memory_flat() {
    static MEGABYTE: [u8; 1 << 20] = [7; 1 << 20];
    let upstream = Router::new().fallback(async |request: Request| request.into_body());
    let gateway = Gateway::before(upstream, RETRY).await;
    let peak_after = async |megabytes: usize| {
        let parts = stream::repeat(Ok::<_, Infallible>(&MEGABYTE[..])).take(megabytes);
        let request = gateway.client.post(gateway.url("/shop")).header("Idempotency-Key", "k");
        let request = request.header("Content-Length", megabytes << 20).timeout(PATIENCE * 5);
        let body = resilience::reqwest::forward_body(Body::from_stream(parts));
        let (mut response, mut received) = (request.body(body).send().await.unwrap(), 0);
        while let Some(part) = response.chunk().await.unwrap() {
            received += part.len();
        }
        assert_eq!(received, megabytes << 20);
        let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.process.id().unwrap())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    let (small, large) = (peak_after(16).await, peak_after(1024).await);
    assert!(large < small + 16 * 1024, "{small} kB, then {large} kB");
}

#[tokio::test]
async fn an_edit_of_the_file_applies_and_a_bad_one_changes_nothing() {
    let mut gateway = Gateway::before(echo(), "").await;
    gateway.wait_for_log("configuration applied").await;
    assert_eq!(gateway.get("/shop").await.status(), 200);

    gateway.edit_policy("circuit = { mode = 'open' }");
    gateway.wait_for_log("configuration applied").await;
    assert_eq!(gateway.get("/shop").await.status(), 503);

    gateway.edit_policy("circuit = { mode = 'ajar' }");
    gateway.wait_for_log("configuration refused").await;
    assert_eq!(gateway.get("/shop").await.status(), 503);
}

#[tokio::test]
async fn bad_arguments_are_refused_with_their_cause() {
    let directory = TempDir::new().unwrap();
    let config = write_policy(&directory, "");
    for (upstreams, cause) in [
        (&["shop"][..], "expected NAME=URL"),
        (&["a/b=http://127.0.0.1"], "a name is made of"),
        (&["shop=https://127.0.0.1"], "must begin with http://"),
        (&["shop=http://127.0.0.1?a"], "no query"),
        (&["shop=http://me@127.0.0.1"], "no user"),
        (&["bank=http://127.0.0.1"], "no [policies.bank]"),
        (&["shop=http://127.0.0.1", "shop=http://127.0.0.1"], "given twice"),
    ] {
        let output = command(&["--config", config.to_str().unwrap(), "--upstream"]).args(upstreams).output().await;
        let output = output.unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && complaint.contains(cause), "{complaint}");
    }
}

#[tokio::test]
async fn a_name_that_is_repeated_has_replicas_and_a_dead_one_costs_no_request() {
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let mut upstreams = vec![format!("shop=http://{}", dead.local_addr().unwrap())];
    for base in ["a", "b"] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        upstreams.push(format!("shop=http://{}/{base}", listener.local_addr().unwrap()));
        let echo = Router::new().fallback(async |uri: axum::http::Uri, body: String| format!("{uri} {body}"));
        tokio::spawn(axum::serve(listener, echo).into_future());
    }
    let directory = tempfile::TempDir::new().unwrap();
    let config = write_policy(&directory, "circuit = {}\nretry = { delay = '1ms' }");
    let mut command = command(&["--config", config.to_str().unwrap(), "--upstream"]);
    let mut gateway = Gateway::start(command.args(upstreams), directory).await;

    let mut answers = std::collections::BTreeSet::new();
    for _ in 0..100 {
        let sent = gateway.client.post(gateway.url("/shop/orders?id=7")).body("pay").send();
        answers.insert(sent.await.unwrap().text().await.unwrap());
    }
    assert_eq!(Vec::from_iter(answers), ["/a/orders?id=7 pay", "/b/orders?id=7 pay"]);
    gateway.wait_for_log("a replica is ejected").await;
}

#[tokio::test]
async fn without_upstreams_it_starts_its_own_and_prints_commands() {
    let mut gateway = Gateway::demo().await;
    while !gateway.output.next_line().await.unwrap().unwrap().contains(&format!("curl {}", gateway.url("/steady"))) {}
    assert_eq!(gateway.get("/steady/").await.text().await.unwrap(), "hello from steady\n");
    assert_eq!(gateway.get("/flaky/1").await.text().await.unwrap(), "hello from flaky\n");
    assert_eq!(gateway.get("/slow/").await.status(), 504);
    for _ in 0..3 {
        gateway.get("/down/").await;
    }
    assert_eq!(gateway.get("/down/").await.headers()["x-circuit-breaker"], "open");
}
