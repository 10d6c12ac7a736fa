//! Whatever a peer puts in a header, the call ends with the peer's answer, and nothing waits beyond its cap.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use fastrand::Rng;
use http::{Extensions, HeaderMap, HeaderValue, Request, Response, StatusCode};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};
use resilience::grpc::{self, ChannelLayer, DeadlineLayer};
use resilience::reqwest::PolicyMiddleware;
use resilience::{Circuit, Policy, RateLimit, Registry, Retry};
use tests::{call, rejection, secs};
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};
use tower::{Layer, ServiceExt, service_fn};

use crate::{for_inputs, garble, pick};

const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const CAP: Duration = secs(10);
const NUMBERS: [&str; 4] = ["1", "1500", "18446744073709551615", "-1"];
const TIMEOUTS: [&str; 6] = ["99999999H", "99999999M", "2S", "0m", "2000u", "1n"];
const DATES: [&str; 5] = [
    "Sun, 06 Nov 1994 08:49:37 GMT",
    "Sunday, 06-Nov-94 08:49:30 GMT",
    "Tue Feb 29 23:59:59 2000",
    "Thu, 01 Jan 1970 00:00:00 GMT",
    "Fri, 31 Dec 9999 23:59:59 GMT",
];

/// Each header has one of its samples, more often than not garbled.
fn headers(rng: &mut Rng, samples: &[(&'static str, &[&str])]) -> HeaderMap {
    let header = |(name, samples): &(&'static str, &[&str])| {
        let sample = pick(rng, samples);
        let mut bytes = if rng.u8(..3) == 0 { sample.into() } else { garble(rng, sample) };
        bytes.retain(|byte| *byte == b'\t' || !byte.is_ascii_control());
        (name.parse().unwrap(), HeaderValue::from_bytes(&bytes).unwrap())
    };
    samples.iter().map(header).collect()
}

fn policy() -> Policy {
    let builder = Policy::builder("p").circuit(Circuit::new()).retry(Retry::new().max_delay(CAP));
    builder.rate_limit(RateLimit::new().rate(100)).build_in(Registry::new()).unwrap()
}

/// Whether a hint has paused the policy's rate limit. It must work again within 5 minutes.
async fn was_paused(policy: &Policy) -> bool {
    let Err(refused) = call(policy, Ok(())).await else { return false };
    let wait = rejection::<()>(Err(refused)).retry_after().unwrap();
    assert!(wait <= LONGEST_PAUSE, "{wait:?}");
    tokio::time::advance(wait).await;
    call(policy, Ok(())).await.unwrap();
    true
}

/// Answers each request with a 503 that has these headers.
struct Unavailable(HeaderMap);

#[async_trait::async_trait]
impl Middleware for Unavailable {
    async fn handle(&self, _: reqwest::Request, _: &mut Extensions, _: Next<'_>) -> Result<reqwest::Response, Error> {
        let mut response = Response::new("");
        (*response.status_mut(), *response.headers_mut()) = (StatusCode::SERVICE_UNAVAILABLE, self.0.clone());
        Ok(response.into())
    }
}

async fn retry_after_is_heeded(headers: &HeaderMap) -> bool {
    let policy = policy();
    let middleware = PolicyMiddleware::new(policy.clone()).per_origin(false);
    let client = ClientBuilder::new(reqwest::Client::new()).with(middleware).with(Unavailable(headers.clone())).build();
    // A POST is sent once, so that no retry sits out the pause.
    let response = client.post("http://127.0.0.1/").send().await.unwrap();
    assert_eq!((response.status(), response.headers()), (StatusCode::SERVICE_UNAVAILABLE, headers));
    was_paused(&policy).await
}

#[test]
fn any_retry_after_in_seconds_is_a_bounded_hint_or_none() {
    for_inputs(300, |rng| headers(rng, &[("retry-after", &NUMBERS)]), retry_after_is_heeded);
}

#[test]
fn any_retry_after_as_a_date_is_a_bounded_hint_or_none_whatever_the_servers_date() {
    for_inputs(700, |rng| headers(rng, &[("retry-after", &DATES), ("date", &DATES)]), retry_after_is_heeded);
}

#[test]
fn any_grpc_pushback_is_a_bounded_hint_or_none_whatever_the_status() {
    let samples: [(_, &[&str]); 4] = [
        ("grpc-retry-pushback-ms", &NUMBERS),
        ("grpc-status", &["14", "8"]),
        ("grpc-message", &["try%20later"]),
        ("grpc-status-details-bin", &["CA4="]),
    ];
    let make = |rng: &mut Rng| headers(rng, &samples);
    for_inputs(700, make, async |headers| {
        let server = service_fn(|_| {
            let mut response = Response::new(Body::empty());
            *response.headers_mut() = headers.clone();
            ready(Ok::<_, Status>(response))
        });
        let policy = policy();
        let response = ChannelLayer::new(policy.clone()).layer(server).oneshot(Request::default()).await.unwrap();
        assert_eq!(response.headers(), headers);
        was_paused(&policy).await
    });
}

#[test]
fn any_grpc_timeout_is_a_deadline_that_is_passed_on_or_is_ignored() {
    let make = |rng: &mut Rng| headers(rng, &[("grpc-timeout", &TIMEOUTS)]);
    for_inputs(1_000, make, async |headers| {
        let handler = service_fn(async |request: Request<()>| {
            // A proxy that hands the caller's own header on.
            let mut onward = tonic::Request::new(());
            *onward.metadata_mut() = MetadataMap::from_headers(request.into_parts().0.headers);
            assert!(grpc::request::<()>(onward).metadata().contains_key("grpc-timeout"));
            let code = if resilience::remaining().is_some() { Code::Aborted } else { Code::Ok };
            Ok::<_, Infallible>(Status::new(code, "").into_http::<Body>())
        });
        let mut request = Request::new(());
        *request.headers_mut() = headers.clone();
        let response = DeadlineLayer::new().layer(handler).oneshot(request).await.unwrap();
        Status::from_header_map(response.headers()).unwrap().code() != Code::Ok
    });
}
