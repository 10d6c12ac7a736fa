//! Real servers on loopback, for the tests of the HTTP adapters.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use resilience::report::{PolicySnapshot, Snapshot};
use resilience::reqwest::PolicyMiddleware;
use resilience::{Config, Policy, Registry, Rejection, RejectionKind};
use tests::Recorder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub const RETRY: &str = "retry = { max = 2, delay = '1ms' }\n";
pub const KEYED: &str = "http = { idempotency_header = 'Idempotency-Key', replay_limit = 10 }\n";
/// A circuit that opens at its first failure.
pub const TOUCHY: &str = "circuit = { consecutive_failures = 1, open_for = '1000s', open_jitter = 0 }\n";
pub const ONE_SLOT: &str = "bulkhead = { concurrency = 1, queue = 0 }\n";

/// The policy `p`, in a registry of its own.
pub struct Setup {
    pub registry: Registry,
    pub policy: Policy,
}

impl Setup {
    pub fn new(options: &[&str]) -> Self {
        let registry = Registry::new();
        registry.apply(Config::from_toml(&format!("[policies.p]\n{}", options.join("\n"))).unwrap()).unwrap();
        Self { policy: registry.policy("p").unwrap(), registry }
    }

    /// Without keys, so that the snapshot shows its state.
    pub fn middleware(&self) -> PolicyMiddleware {
        PolicyMiddleware::new(self.policy.clone()).per_origin(false)
    }

    pub fn client(&self) -> ClientWithMiddleware {
        client(self.middleware())
    }

    pub fn snapshot(&self) -> Snapshot {
        self.registry.snapshot()
    }

    pub fn counts(&self) -> PolicySnapshot {
        self.snapshot().policies.remove(0)
    }

    pub fn is_open(&self) -> bool {
        self.registry.circuit("p").unwrap().state() == resilience::CircuitState::Open
    }

    pub fn in_flight(&self) -> u64 {
        self.snapshot().bulkheads[0].in_flight
    }
}

pub fn plain_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub fn client(middleware: PolicyMiddleware) -> ClientWithMiddleware {
    ClientBuilder::new(plain_client()).with(middleware).build()
}

#[track_caller]
pub fn rejected<T: std::fmt::Debug, E: std::error::Error + 'static>(result: Result<T, E>) -> RejectionKind {
    let error = result.unwrap_err();
    Rejection::find(&error).unwrap_or_else(|| panic!("expected a rejection, got {error:?}")).kind()
}

/// Returns the server's origin.
pub async fn serve(app: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    origin
}

/// Gives `handle` each connection and its number, from 0. Returns the server's origin.
pub async fn serve_raw<F>(handle: impl Fn(TcpStream, usize) -> F + Send + 'static) -> String
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(handle(socket, number));
        }
    });
    origin
}

/// `None` if the client has left.
pub async fn read_head(socket: &mut TcpStream) -> Option<()> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.ok()?);
    }
    Some(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Close,
    /// Until the client leaves.
    Hang,
}

/// Each connection gets the next answer as soon as a request's head is in, and the last is repeated.
pub async fn scripted(answers: &[&'static str], then: Then) -> String {
    let answers = answers.to_vec();
    serve_raw(move |mut socket, number| {
        let answer = answers[number.min(answers.len() - 1)];
        async move {
            read_head(&mut socket).await;
            if socket.write_all(answer.as_bytes()).await.is_ok() && then == Then::Hang {
                let _ = socket.read_to_end(&mut Vec::new()).await;
            }
        }
    })
    .await
}

/// A port that refuses connections, and that nothing else can take while the socket lives.
pub fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let origin = format!("http://{}", socket.local_addr().unwrap());
    (socket, origin)
}

/// A server that reads each request whole, records it, and answers by its number, from 0.
pub struct Server {
    pub url: String,
    pub requests: Recorder<Request<Bytes>>,
}

impl Server {
    pub async fn new<F, R>(answer: F) -> Self
    where
        F: Fn(usize) -> R + Clone + Send + Sync + 'static,
        R: Future<Output: IntoResponse> + Send,
    {
        let (requests, count) = (Recorder::default(), Arc::new(AtomicUsize::new(0)));
        let seen = requests.clone();
        let handler = async move |head: axum::http::request::Parts, body: Bytes| {
            seen.push(Request::from_parts(head, body));
            answer(count.fetch_add(1, Ordering::SeqCst)).await.into_response()
        };
        Self { url: serve(Router::new().fallback(handler)).await, requests }
    }

    pub async fn always(code: u16) -> Self {
        Self::new(move |number| async move { (status(code), format!("answer {number}")) }).await
    }

    pub async fn with_headers(code: u16, headers: &[(&'static str, &'static str)]) -> Self {
        let headers: HeaderMap = headers.iter().map(|(n, v)| (n.parse().unwrap(), v.parse().unwrap())).collect();
        Self::new(move |_| std::future::ready((status(code), headers.clone()))).await
    }

    pub async fn hung() -> Self {
        Self::new(|_| std::future::pending::<Response>()).await
    }

    /// The bodies of the requests since the last time.
    pub fn bodies(&self) -> Vec<Bytes> {
        self.requests.take().into_iter().map(Request::into_body).collect()
    }

    pub fn hits(&self) -> usize {
        self.requests.take().len()
    }
}

pub fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).unwrap()
}

/// A body that begins and never ends.
pub fn stalled_body() -> Body {
    Body::from_stream(stream::iter([Ok::<_, Infallible>("first")]).chain(stream::pending()))
}

/// A body that begins and then fails.
pub fn broken_body() -> Body {
    // The pause lets the head go out before the failure.
    let failure = stream::once(async {
        tokio::task::yield_now().await;
        Err(std::io::Error::other("disk failed"))
    });
    Body::from_stream(stream::iter([Ok("first")]).chain(failure))
}

/// Waits for something that another task is bound to do.
pub async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("it never came about");
}
