//! The header that carries a deadline.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::Router;
use axum::http::{Request, Response};
use http_tests::*;
use resilience::axum::{Failure, PolicyLayer};
use resilience::grpc::{ChannelLayer, DeadlineLayer};
use resilience::{RejectionKind, remaining, with_deadline};
use tests::{Recorder, ms, secs};
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;
use tower::{Layer, ServiceExt, service_fn};

const HEADER: &str = "http.deadline_header = 'X-Timeout-Ms'";

/// The values that the server has had, in seconds, rounded up to tens.
fn sent(server: &Server) -> Vec<Option<u64>> {
    let value = |request: &Request<_>| request.headers().get("x-timeout-ms")?.to_str().unwrap().parse::<u64>().ok();
    server.requests.take().iter().map(|request| value(request).map(|millis| millis.div_ceil(10_000) * 10)).collect()
}

#[tokio::test]
async fn a_client_sends_the_least_of_its_limits_and_only_if_it_is_asked_to() {
    let server = Server::always(200).await;
    for (options, own, expected) in [
        ([HEADER, "deadline = '300s'"], None, Some(300)),
        ([HEADER, "deadline = '300s'\ntimeout = '200s'\nhedge.after = '100s'"], None, Some(200)),
        ([HEADER, "deadline = '300s'"], Some("100000"), Some(100)),
        ([HEADER, "deadline = '300s'"], Some("900000"), Some(300)),
        ([HEADER, "deadline = '300s'"], Some("junk"), Some(300)),
        ([HEADER, ""], None, None),
        (["", "deadline = '300s'"], None, None),
    ] {
        let request = Setup::new(&options).client().get(&server.url);
        own.into_iter().fold(request, |request, own| request.header("x-timeout-ms", own)).send().await.unwrap();
        assert_eq!(sent(&server), [expected], "{options:?} {own:?}");
    }
}

#[tokio::test]
async fn each_attempt_sends_what_is_left_by_then() {
    let slow_failure = async |_| {
        tokio::time::pause();
        tokio::time::advance(secs(100)).await;
        tokio::time::resume();
        status(503)
    };
    let (server, setup) = (Server::new(slow_failure).await, Setup::new(&[HEADER, RETRY]));
    with_deadline(secs(900), setup.client().get(&server.url).send()).await.unwrap().unwrap();
    assert_eq!(sent(&server), [Some(900), Some(800), Some(700)]);
}

#[tokio::test]
async fn a_server_takes_the_header_but_never_beyond_its_own_deadline() {
    for (header, value, expected) in [
        (HEADER, "100000", "100"),
        (HEADER, "900000", "300"),
        (HEADER, "18446744073709551615", "300"),
        (HEADER, "-1", "300"),
        (HEADER, "soon", "300"),
        ("", "100000", "300"),
    ] {
        let left = async || (remaining().unwrap().as_secs().div_ceil(10) * 10).to_string();
        let layer = PolicyLayer::new(Setup::new(&[header, "deadline = '300s'"]).policy);
        let request = plain_client().get(serve(Router::new().fallback(left).layer(layer)).await);
        assert_eq!(request.header("x-timeout-ms", value).send().await.unwrap().text().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn an_impatient_client_gets_504_and_opens_no_circuit_in_a_server_or_a_proxy() {
    let (server, proxy) = (Setup::new(&[HEADER, TOUCHY, "timeout = '1h'"]), Setup::new(&[HEADER, TOUCHY, RETRY]));
    let url = serve(Router::new().fallback(pending::<()>).layer(PolicyLayer::new(server.policy.clone()))).await;
    for (millis, attempts) in [(0, 0), (20, 1)] {
        let response = plain_client().get(&url).header("x-timeout-ms", millis).send().await.unwrap();
        assert_eq!((response.status().as_u16(), server.counts().attempts), (504, attempts));
    }
    for millis in [0, 1, 20, 20, 20] {
        let forwarded = proxy.client().get(&url).header("x-timeout-ms", millis).send().await;
        assert_eq!(rejected(forwarded), RejectionKind::DeadlineExceeded);
    }
    assert_eq!((server.is_open(), proxy.is_open()), (false, false));
}

#[tokio::test]
async fn one_deadline_goes_through_an_http_hop_and_then_a_grpc_hop() {
    const LEFT: Duration = Duration::from_secs(2);
    const WORK: Duration = Duration::from_millis(200);
    let [client, front, channel] = [(); 3].map(|()| Setup::new(&[HEADER, TOUCHY, ONE_SLOT, "deadline = '1h'"]));

    let seen = Recorder::default();
    let log = seen.clone();
    let method = service_fn(move |_: Request<Body>| {
        log.push(remaining());
        pending::<Result<Response<Body>, Infallible>>()
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{}", incoming.local_addr().unwrap()));
    tokio::spawn(tonic::transport::Server::builder().layer(DeadlineLayer::new()).serve_with_incoming(method, incoming));

    let backend = ChannelLayer::new(channel.policy.clone()).layer(endpoint.unwrap().connect().await.unwrap());
    let handler = async move || {
        tokio::time::sleep(WORK).await;
        let response = backend.oneshot(Request::post("/test.Service/Method").body(Body::empty()).unwrap()).await?;
        Err::<(), Failure>(tonic::Status::from_header_map(response.headers()).unwrap().into())
    };
    let url = serve(Router::new().fallback(handler).layer(PolicyLayer::new(front.policy.clone()))).await;

    let (result, took) = tests::timed(with_deadline(LEFT, client.client().get(url).send())).await;
    assert_eq!(result.unwrap_err().kind(), RejectionKind::DeadlineExceeded);
    let [Some(at_backend)] = seen.take()[..] else { panic!("the backend had no deadline") };
    assert!(
        took >= LEFT && at_backend > Duration::ZERO && at_backend <= LEFT - WORK + ms(2),
        "{took:?} {at_backend:?}"
    );
    for hop in [client, front, channel] {
        until(|| hop.counts().calls == 1).await;
        assert_eq!((hop.in_flight(), hop.is_open()), (0, false));
    }
}
