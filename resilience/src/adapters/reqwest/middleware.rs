//! Runs each request of a client under a policy.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use http::Extensions;
use reqwest::{Body, Request, Response, Url, redirect};
use reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next};

use super::exchange::{Exchange, Sent};
use super::failure::Failure;
use super::route::Route;
use crate::api::policy::Policy;
use crate::api::replicas::Replicas;
use crate::base::classify::Verdict;
use crate::engine::Retrying;

type Hook = dyn Fn(&Error, Retrying) + Send + Sync;
type Classifier = dyn Fn(&Sent) -> Option<Verdict> + Send + Sync;

/// A [reqwest-middleware](https://docs.rs/reqwest-middleware) middleware that runs each request under a policy.
///
/// - A request is retried or hedged only if the policy's [`Http`](crate::Http) options say that it is safe to send
///   twice or it is marked [`Idempotent`](crate::http::Idempotent), and its body is in memory or within `replay_limit`.
/// - Once a request that is not safe may have been sent, the calls around it are not retried or hedged either.
/// - The last response is returned as it came, whatever its status. A [`Rejection`](crate::Rejection) is an
///   [`Error::Middleware`], in which [`find`](crate::Rejection::find) finds it. An error's URL is cut down to its origin.
/// - A response's body of known length fails if it is silent for `stream.idle`, or else `timeout`, or else `deadline`.
///   So does any other if `stream.idle` is set. The call is then counted when that body ends or is dropped.
/// - Each origin is a key: it has its own circuit, and its own bulkhead and rate limit where these are unnamed. The
///   request extensions [`Key`](crate::http::Key) and [`Cost`](crate::http::Cost) set another key, and the tokens.
///
/// Middleware that is added after this one runs for each attempt, so add anything that makes an idempotency key before
/// it. Retries share the request's middleware extensions, and each hedged attempt has a copy.
///
/// `resilience_circuit_state`, the dashboard and readiness show the circuit of a client's only origin. With several
/// origins they show it open once all are, and `resilience_circuit_keys` counts each.
#[derive(Clone)]
#[must_use = "a middleware does nothing until it is added to a client"]
pub struct PolicyMiddleware {
    policy: Policy,
    pub(super) per_origin: bool,
    pub(super) holds_body: bool,
    pub(super) hides_url: bool,
    pub(super) may_redirect: bool,
    buffer_limit: Option<usize>,
    pub(super) classify: Option<Arc<Classifier>>,
    pub(super) fallback: Option<Arc<dyn Fn() -> http::Response<Body> + Send + Sync>>,
    on_retry: Option<Arc<Hook>>,
    pub(super) routes: Vec<Route>,
}

impl PolicyMiddleware {
    /// The middleware for this policy. It follows every change to the policy.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            per_origin: true,
            holds_body: false,
            hides_url: false,
            may_redirect: true,
            buffer_limit: None,
            classify: None,
            fallback: None,
            on_retry: None,
            routes: Vec::new(),
        }
    }

    /// With `false`, all origins use the policy's own states, and so share them with functions and layers.
    pub fn per_origin(self, per_origin: bool) -> Self {
        Self { per_origin, ..self }
    }

    /// Sends each attempt of a request for `host`, whatever its scheme and port, to one of these [`Replicas`]. The host need
    /// not exist, and has one circuit for all of them. Call it once for each service.
    ///
    /// A replica's URL gives the scheme, the host and the port, and its path goes before the request's. The rest of it is
    /// ignored. A request that is not safe to repeat goes to a second replica only as it would be retried on one server: see
    /// [`client_without_redirects`](Self::client_without_redirects).
    ///
    /// ```
    /// # use resilience::{Policy, Replicas, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("inventory").retry(Retry::new()).build()?;
    /// let (a, b) = ("http://10.0.0.1:8080/v1".parse()?, "http://10.0.0.2:8080/v1".parse()?);
    /// let middleware = PolicyMiddleware::new(policy).replicas("inventory", Replicas::new("inventory", [("a", a), ("b", b)]));
    /// let client = middleware.client_without_redirects(reqwest::Client::builder())?;
    /// let request = client.get("http://inventory/stock/7"); // To /v1/stock/7 on either.
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn replicas(mut self, host: impl AsRef<str>, replicas: Replicas<Url>) -> Self {
        self.routes.insert(0, Route::new(host.as_ref(), replicas));
        self
    }

    /// Keeps the slot of a good response until its body ends, fails or is dropped. The policy's `deadline` then covers
    /// the body, and the limit on silence holds whatever its length. Otherwise the slot is freed at the response's head.
    pub fn hold_body(self) -> Self {
        Self { holds_body: true, ..self }
    }

    /// Reads up to `limit` bytes of a good response's body within the attempt. `timeout` then covers the body, and a
    /// request that is safe to repeat is sent again if the body breaks off or stalls. A longer body is not lost: the
    /// caller reads it as usual. Do not use it for event streams.
    ///
    /// ```
    /// # use resilience::{Policy, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("catalog").retry(Retry::new()).build()?;
    /// let middleware = PolicyMiddleware::new(policy).buffer_body(1 << 20);
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn buffer_body(self, limit: usize) -> Self {
        Self { buffer_limit: Some(limit), ..self }
    }

    /// Cuts each response's [`url`](Response::url) down to its origin. reqwest prints that URL in the errors of
    /// `text()`, `json()` and `error_for_status()`, with or without this middleware, so use this where a path or a query
    /// holds a secret. It is not the default, since `url()` would no longer say where a redirect has led.
    pub fn hide_url(self) -> Self {
        Self { hides_url: true, ..self }
    }

    /// Judges each attempt's response or error. It returns a [`Verdict`], or an `Option` in which `None` leaves the
    /// usual one. It does not make a request safe to repeat, and is overruled where the request's own body is at fault.
    ///
    /// ```
    /// # use resilience::{Policy, Retry, Verdict, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("search").retry(Retry::new()).build()?;
    /// let middleware = PolicyMiddleware::new(policy).classify(|result| {
    ///     result.as_ref().ok()?.headers().contains_key("x-partial-results").then_some(Verdict::transient())
    /// });
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn classify<V: Into<Option<Verdict>>>(
        self,
        classify: impl Fn(&Result<Response, Error>) -> V + Send + Sync + 'static,
    ) -> Self {
        Self { classify: Some(Arc::new(move |sent| classify(sent).into())), ..self }
    }

    /// Answers in place of an open circuit or a final 5xx. Other rejections, timeouts and transport errors propagate.
    ///
    /// ```
    /// # use resilience::{Policy, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("recommendations").circuit("recommendations").build()?;
    /// let middleware = PolicyMiddleware::new(policy).fallback(|| http::Response::new("[]"));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn fallback<B: Into<Body>>(self, fallback: impl Fn() -> http::Response<B> + Send + Sync + 'static) -> Self {
        Self { fallback: Some(Arc::new(move || fallback().map(Into::into))), ..self }
    }

    /// Is told of each failure that another attempt is to follow: an error, a timeout, or a response, which comes as an
    /// error with its [`status`](Error::status).
    ///
    /// ```
    /// # use resilience::{Policy, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("prices").retry(Retry::new()).build()?;
    /// let middleware = PolicyMiddleware::new(policy).on_retry(|error, retry| eprintln!("{}: {error}", retry.attempt));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn on_retry(self, on_retry: impl Fn(&Error, Retrying) + Send + Sync + 'static) -> Self {
        Self { on_retry: Some(Arc::new(on_retry)), ..self }
    }

    /// Builds a client with this middleware that follows no redirects. Only then does a failure to connect prove that
    /// nothing was sent, so this client retries it for every method.
    ///
    /// ```
    /// # use resilience::{Policy, Retry, reqwest::PolicyMiddleware};
    /// # let policy = Policy::builder("payments").retry(Retry::new()).build()?;
    /// let client = PolicyMiddleware::new(policy).client_without_redirects(reqwest::Client::builder())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If reqwest cannot build the client.
    pub fn client_without_redirects(self, client: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        let client = client.redirect(redirect::Policy::none()).build()?;
        Ok(reqwest_middleware::ClientBuilder::new(client).with(Self { may_redirect: false, ..self }).build())
    }

    /// How much of this response's body is read within the attempt, if any.
    #[inline]
    pub(super) fn buffer_limit_for(&self, response: &Response) -> Option<usize> {
        let fits = |limit: &usize| response.content_length().is_none_or(|length| length <= *limit as u64);
        self.buffer_limit.filter(|limit| response.status().is_success() && fits(limit))
    }

    #[inline]
    pub(super) fn changes_responses(&self) -> bool {
        self.holds_body || self.hides_url
    }

    pub(super) fn report(&self, failure: &Failure, retrying: Retrying) {
        if let Some(on_retry) = &self.on_retry {
            failure.show(|error| on_retry(error, retrying));
        }
    }
}

// Without `async_trait`, whose future would hold the request three times over, and be too large to allocate quickly.
impl Middleware for PolicyMiddleware {
    fn handle<'m, 'e, 'n, 'f>(
        &'m self,
        mut request: Request,
        extensions: &'e mut Extensions,
        next: Next<'n>,
    ) -> Pin<Box<dyn Future<Output = Result<Response, Error>> + Send + 'f>>
    where
        'm: 'f,
        'e: 'f,
        'n: 'f,
    {
        let mut call = self.policy.plans.call();
        let exchange = Exchange::new(self, &mut call, &mut request, extensions);
        if call.plan().hedge.is_some() {
            Box::pin(exchange.hedge(call, request, extensions, next))
        } else {
            Box::pin(exchange.retry(call, request, extensions, next))
        }
    }
}

impl fmt::Debug for PolicyMiddleware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyMiddleware").field("policy", &self.policy).finish_non_exhaustive()
    }
}
