//! The part to copy: a policy for each provider, and one around them that fails over.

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
use resilience::{
    Circuit, Classify, Http, Policy, RateLimit, Rejection, RejectionKind, Replicas, Retry, Streaming, Verdict,
};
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
    pub fn new(name: &'static str, url: String) -> anyhow::Result<Self> {
        const FAILURES: &[u16] = &[429, 500, 501, 502, 503, 504, 505, 529];
        let seconds = Duration::from_secs;
        let policy = Policy::builder(name)
            .retry(Retry::new().max(2).delay(Duration::from_millis(250)))
            .rate_limit(RateLimit::new().rate(60_000).per(seconds(60)))
            .timeout(seconds(10))
            .stream(Streaming::new().idle(seconds(10)))
            .http(Http::new().retry_statuses(FAILURES).failure_statuses(FAILURES).idempotency_header(IDEMPOTENCY_KEY))
            .build()?;
        let middleware = PolicyMiddleware::new(policy).per_origin(false).hold_body().fallback(unavailable);
        Ok(Self { name, url, client: middleware.client_without_redirects(reqwest::Client::builder().no_proxy())? })
    }

    async fn ask(&self, completion: &Completion, key: Option<&HeaderValue>) -> Sent {
        let mut request = self.client.post(&self.url).json(completion).with_extension(Cost(completion.tokens()));
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        Ok((self.name, request.send().await?))
    }
}

/// A response, with the name of the provider that gave it.
type Sent = reqwest_middleware::Result<(&'static str, reqwest::Response)>;

/// Stands in for a final 5xx.
fn unavailable() -> Response<&'static str> {
    let mut response = Response::new(r#"{"error":"Provider unavailable."}"#);
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Another provider is asked only if this one has said no, or was never asked. After a timeout or a broken connection it
/// may still be at work, and asking another would pay for the answer twice.
fn judge(sent: &Sent) -> Verdict {
    let is_limited = |error| Rejection::find(error).is_some_and(|found| found.kind() == RejectionKind::RateLimited);
    match sent {
        Ok((_, answer)) if answer.status() == StatusCode::SERVICE_UNAVAILABLE => Verdict::transient(),
        // A spent quota is no outage, so the circuit does not count it.
        Ok((_, answer)) if answer.status() == StatusCode::TOO_MANY_REQUESTS => Verdict::conflict(),
        Err(error) if is_limited(error) => Verdict::conflict(),
        Ok(_) => Verdict::success(),
        Err(error) if error.is_connect() => Verdict::transient(),
        Err(error) if error.classify().is_retryable() => Verdict::fatal(),
        Err(error) => error.classify(),
    }
}

#[derive(Clone)]
struct Gateway {
    providers: Replicas<Provider>,
    failover: Policy,
}

/// The providers are in order of preference. The circuit opens, for `open_for`, only when none of them can serve.
pub fn router(providers: Vec<Provider>, open_for: Duration) -> anyhow::Result<Router> {
    let others = u32::try_from(providers.len().saturating_sub(1))?;
    let failover = Policy::builder("completions")
        // A POST would stop the retries of the call around it, but `judge` asks for none that is unsafe.
        .retry(Retry::new().max(others).delay(Duration::ZERO).idempotent(true))
        .circuit(Circuit::new().failure_ratio(0.25).min_calls(20).open_for(open_for))
        .build()?;
    let providers = Replicas::new("providers", providers.into_iter().map(|provider| (provider.name, provider)));
    Ok(Router::new().route(PATH, post(complete)).with_state(Gateway { providers: providers.in_order(), failover }))
}

async fn complete(
    State(Gateway { providers, failover }): State<Gateway>,
    headers: HeaderMap,
    Json(completion): Json<Completion>,
) -> Result<Response, Failure> {
    let (key, refused) = (headers.get(IDEMPOTENCY_KEY), reqwest_middleware::Error::middleware::<Rejection>);
    let ask = || async { providers.pick().map_err(refused)?.ask(&completion, key).await };
    let (provider, answer) = failover.run(ask).classify(judge).on_reject(refused).await?;

    // The provider's other headers are about our account, so they stay here.
    let mut response = Response::builder().status(answer.status()).header("X-Provider", provider);
    for (name, value) in answer.headers().iter().filter(|(name, _)| [CONTENT_TYPE, RETRY_AFTER].contains(name)) {
        response = response.header(name, value);
    }
    Ok(response.body(Body::new(reqwest::Body::from(answer)))?)
}
