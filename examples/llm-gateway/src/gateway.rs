//! The part to copy: a policy for each provider, and failover between them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use reqwest_middleware::ClientWithMiddleware;
use resilience::axum::Failure;
use resilience::http::Cost;
use resilience::reqwest::PolicyMiddleware;
use resilience::{Circuit, Http, Policy, RateLimit, Rejection, RejectionKind, Retry, Streaming};
use serde::{Deserialize, Serialize};

pub const PATH: &str = "/v1/completions";
pub const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

#[derive(Deserialize, Serialize)]
pub struct Completion {
    pub prompt: String,
    pub max_tokens: u32,
}

impl Completion {
    /// The most that it can use, at about four bytes to a token.
    fn tokens(&self) -> u32 {
        u32::try_from(self.prompt.len().div_ceil(4)).unwrap_or(u32::MAX).saturating_add(self.max_tokens)
    }
}

pub struct Provider {
    name: &'static str,
    url: String,
    client: ClientWithMiddleware,
}

impl Provider {
    pub fn new(name: &'static str, url: String, open_for: Duration) -> anyhow::Result<Self> {
        const FAILURES: &[u16] = &[429, 500, 501, 502, 503, 504, 505, 529];
        let seconds = Duration::from_secs;
        let policy = Policy::builder(name)
            .retry(Retry::new().max(2).delay(Duration::from_millis(250)))
            .circuit(Circuit::new().failure_ratio(0.25).min_calls(20).window(seconds(30)).open_for(open_for))
            .rate_limit(RateLimit::new().rate(60_000).per(seconds(60)))
            .timeout(seconds(10))
            .stream(Streaming::new().idle(seconds(10)))
            .http(Http::new().retry_statuses(FAILURES).failure_statuses(FAILURES).idempotency_header(IDEMPOTENCY_KEY))
            .build()?;
        let middleware = PolicyMiddleware::new(policy).per_origin(false).hold_body().fallback(unavailable);
        Ok(Self { name, url, client: middleware.client_without_redirects(reqwest::Client::builder().no_proxy())? })
    }

    async fn send(&self, completion: &Completion, key: Option<&HeaderValue>) -> Sent {
        let mut request = self.client.post(&self.url).json(completion).with_extension(Cost(completion.tokens()));
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        request.send().await
    }

    /// Streams the answer on. The provider's other headers are about our account, so they stay here.
    fn relay(&self, sent: Sent) -> Result<Response, Failure> {
        let answer = sent.map_err(|error| Failure::from(error).service(self.name))?;
        let mut response = Response::builder().status(answer.status()).header("X-Provider", self.name);
        for (name, value) in answer.headers().iter().filter(|(name, _)| [CONTENT_TYPE, RETRY_AFTER].contains(name)) {
            response = response.header(name, value);
        }
        Ok(response.body(Body::new(reqwest::Body::from(answer)))?)
    }
}

type Sent = reqwest_middleware::Result<reqwest::Response>;

/// Stands in for an open circuit or a final 5xx.
fn unavailable() -> Response<&'static str> {
    let mut response = Response::new(r#"{"error":"Provider unavailable."}"#);
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Whether the provider has said no, or was never asked. After a timeout or a broken connection it may still be at
/// work, and asking another would pay for the answer twice.
fn has_declined(sent: &Sent) -> bool {
    let is_limited = |error| Rejection::find(error).is_some_and(|found| found.kind() == RejectionKind::RateLimited);
    match sent {
        Ok(answer) => matches!(answer.status(), StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS),
        Err(error) => error.is_connect() || is_limited(error),
    }
}

/// The providers are in order of preference.
pub fn router(providers: Vec<Provider>) -> Router {
    Router::new().route(PATH, post(complete)).with_state(providers.into())
}

async fn complete(
    State(providers): State<Arc<[Provider]>>,
    headers: HeaderMap,
    Json(completion): Json<Completion>,
) -> Result<Response, Failure> {
    let (last, preferred) = providers.split_last().ok_or("there is no provider")?;
    let key = headers.get(IDEMPOTENCY_KEY);
    for provider in preferred {
        let sent = provider.send(&completion, key).await;
        if !has_declined(&sent) {
            return provider.relay(sent);
        }
    }
    last.relay(last.send(&completion, key).await)
}
