//! Runs each request of a router under its route's policy.

use std::convert::Infallible;
use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::failure::{Failure, Judged};
use super::routes::Routes;
use crate::adapters::http::{Briefed, GuardedBody, Upload, adopt_deadline, fall_back, http_kind, read_extensions};
use crate::api::policy::Policy;
use crate::base::classify::Verdict;
use crate::base::rejection::Rejection;
use crate::engine::{Call, Outcome, Repeat, StreamGuard};

type Classifier = dyn Fn(&Response) -> Option<Verdict> + Send + Sync;

/// Runs handlers under policies, and answers a refused request as a [`Failure`] does.
///
/// A handler runs at most once, whatever `retry` or `hedge` say. Its response is judged by the policy's
/// [`Http`](crate::Http) options. An outer middleware may add the request extensions [`Key`](crate::http::Key),
/// [`Cost`](crate::http::Cost) and [`Priority`](crate::Priority). The state is the policy's, so a limit of 5 is 5 however
/// many routes have the layer.
#[derive(Clone)]
#[must_use = "a layer does nothing until it is added to a router"]
pub struct PolicyLayer {
    routes: Routes,
    holds_body: bool,
    classify: Option<Arc<Classifier>>,
    fallback: Option<Arc<dyn Fn() -> Response + Send + Sync>>,
}

impl PolicyLayer {
    /// Uses this policy for every request that no [`service`](Self::service) or [`endpoint`](Self::endpoint) covers.
    /// Add it with `Router::route_layer` to leave out those that match no route.
    pub fn new(policy: Policy) -> Self {
        let mut layer = Self::by_route();
        layer.routes.rest = Some(policy);
        layer
    }

    /// Lets the requests pass that no [`service`](Self::service) or [`endpoint`](Self::endpoint) covers. It goes by
    /// the matched route, so add it with `Router::layer`, not around the router.
    pub fn by_route() -> Self {
        Self { routes: Routes::default(), holds_body: false, classify: None, fallback: None }
    }

    /// Sets the policy of a service. A request's service is the `{service}` parameter of its route if there is one,
    /// and else the first segment that is a service's name: `orders` for `/orders/{id}` and `/api/v1/orders`.
    ///
    /// A layer cannot list its router's routes, so a name that matches none shows only as requests come. It is logged
    /// once at `WARN`: when a request passes whose route has nearly that name, or after 1,000 that no service covered.
    pub fn service(mut self, name: impl AsRef<str>, policy: Policy) -> Self {
        self.routes.service(name.as_ref()).policy = Some(policy);
        self
    }

    /// Sets the policy of one of a service's routes, in place of the service's. `route` is as in the router, and may
    /// leave out the service and what comes before it: `/api/orders/{id}`, `/orders/{id}` or `/{id}`. The names of
    /// its parameters don't matter.
    pub fn endpoint(mut self, service: impl AsRef<str>, route: impl Into<String>, policy: Policy) -> Self {
        self.routes.service(service.as_ref()).set_endpoint(route.into(), policy);
        self
    }

    /// Keeps the slot and the verdict of a good response until its body ends, fails or is dropped. The policy's
    /// `deadline` and `stream.idle` then cover the body. Otherwise a call ends when the handler returns.
    pub fn hold_body(self) -> Self {
        Self { holds_body: true, ..self }
    }

    /// Judges each response. It returns a [`Verdict`], or an `Option` in which `None` leaves the usual one. Only a
    /// hint that it gives pauses the rate limit, since a handler's `Retry-After` is for one client.
    ///
    /// ```
    /// # use resilience::{Policy, Verdict, axum::PolicyLayer};
    /// # let policy = Policy::builder("search").circuit("search").build()?;
    /// let layer = PolicyLayer::new(policy)
    ///     .classify(|response| response.headers().contains_key("x-degraded").then_some(Verdict::transient()));
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn classify<V: Into<Option<Verdict>>>(self, classify: impl Fn(&Response) -> V + Send + Sync + 'static) -> Self {
        Self { classify: Some(Arc::new(move |response| classify(response).into())), ..self }
    }

    /// Answers in place of an open circuit or a handler's 5xx. Other rejections and timeouts are answered as usual.
    pub fn fallback<R: IntoResponse>(self, fallback: impl Fn() -> R + Send + Sync + 'static) -> Self {
        Self { fallback: Some(Arc::new(move || fallback().into_response())), ..self }
    }

    /// Not an `async fn`, whose future would hold the request twice.
    #[expect(clippy::manual_async_fn)]
    fn serve<S>(
        self: Arc<Self>,
        mut handler: S,
        mut request: Request,
    ) -> impl Future<Output = Result<Response, Infallible>>
    where
        S: Service<Request, Response: IntoResponse, Error = Infallible>,
    {
        async move {
            let (service, policy) = match self.routes.find(&mut request).await {
                Ok(Some(found)) => found,
                Ok(None) => return Ok(handler.call(request).await.into_response()),
                Err(unreadable) => return Ok(unreadable.into_response()),
            };
            let mut call = policy.plans.call();
            call.terms().limit_repeats(Repeat::Never);
            read_extensions(&mut call, request.extensions());
            adopt_deadline(&mut call, request.headers());
            if self.holds_body {
                call.set_streaming();
            }
            let upload = watch(request.body_mut());
            let outcome = {
                let run = pin!(async { Ok(handler.call(request).await.into_response()) });
                Briefed::new(call.attempt(run), |attempt| attempt.call().set_caller_is_slow(upload.is_late())).await
            };
            Ok(self.answer(&mut call, outcome, upload, service))
        }
    }

    #[inline(always)]
    fn judge(&self, call: &Call, response: &Response) -> Verdict {
        let chosen = self.classify.as_ref().and_then(|classify| classify(response));
        let chosen = chosen.map(|verdict| verdict.or_kind(|| http_kind(response.status())));
        let of_cause = || response.extensions().get().map(|Judged(verdict)| *verdict);
        chosen.or_else(of_cause).unwrap_or_else(|| call.plan().http.judge(response.status()))
    }

    /// Ends the call, and makes what the client gets.
    #[inline(always)]
    fn answer(
        &self,
        call: &mut Call,
        outcome: Outcome<Response, Rejection>,
        upload: Upload,
        service: &str,
    ) -> Response {
        let verdict = match &outcome {
            Ok(Ok(response)) => upload.judge_response(self.judge(call, response)),
            _ => Verdict::transient(),
        };
        let result = call.settle_last(outcome, |_| verdict, |rejection| rejection, |_| None).result;

        let outcome = result.as_ref().map(Response::status).map_err(|rejection| Some(rejection.kind()));
        if let Some(response) = self.fallback.as_ref().and_then(|fallback| fall_back(call, outcome, || fallback())) {
            return response;
        }
        match (result, StreamGuard::take(call)) {
            (Ok(response), None) => response,
            (Ok(response), Some(guard)) => response.map(|body| Body::new(GuardedBody::new(body, guard, upload))),
            (Err(rejection), _) => Failure::from(rejection).service(service).into_response(),
        }
    }
}

fn watch(body: &mut Body) -> Upload {
    if body.is_end_stream() {
        return Upload::default();
    }
    // axum looks for an exceeded length limit only so many wrappers deep.
    let (upload, watched) = Upload::watch(std::mem::take(body), axum::Error::into_inner);
    *body = Body::new(watched);
    upload
}

impl<S> Layer<S> for PolicyLayer {
    type Service = PolicyService<S>;

    fn layer(&self, inner: S) -> PolicyService<S> {
        PolicyService { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service that a [`PolicyLayer`] makes.
#[derive(Clone, Debug)]
pub struct PolicyService<S> {
    inner: S,
    layer: Arc<PolicyLayer>,
}

impl<S> Service<Request> for PolicyService<S>
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send> + Clone + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // The instance that became ready is the one to call.
        let Self { inner, layer } = std::mem::replace(self, self.clone());
        Box::pin(layer.serve(inner, request))
    }
}

impl fmt::Debug for PolicyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyLayer").field("routes", &self.routes).finish_non_exhaustive()
    }
}
