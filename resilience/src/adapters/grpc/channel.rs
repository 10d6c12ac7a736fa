//! A policy around a client's channel.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::BoxError;
use super::call::ChannelFuture;
use super::response::ResponseBody;
use crate::adapters::http::{Idempotent, read_extensions};
use crate::api::policy::Policy;
use crate::base::classify::{Classify, Verdict};
use crate::engine::Retrying;

type Question<T, Answer> = Arc<dyn Fn(&T) -> Answer + Send + Sync>;
type OnRetry = Arc<dyn Fn(&Status, Retrying) + Send + Sync>;
type Fallback = Arc<dyn Fn(&Parts, Status) -> FallbackFuture + Send + Sync>;
pub(super) type FallbackFuture = Pin<Box<dyn Future<Output = Result<Bytes, Status>> + Send>>;

/// Runs every call of a client under a policy: `OrdersClient::new(ChannelLayer::new(policy).layer(channel))`.
///
/// - A call is judged by its final status, and holds its slot until then.
/// - One that the server never saw, as when it closes a connection gracefully, is sent again at once under any policy.
/// - One that may have reached the server is never repeated, and neither are the calls around it, unless its method is
///   [safe](Self::idempotent_if) or its request has the extension [`Idempotent`].
/// - The extensions [`Key`](crate::http::Key) and [`Cost`](crate::http::Cost) set a call's key and cost.
/// - `timeout` and `deadline` cover the whole response, and go to the server as `grpc-timeout`. For a stream that may go
///   on for ever, set `stream.first_item`, which limits the wait for the response's head, and `stream.idle`.
#[derive(Clone)]
pub struct ChannelLayer {
    policy: Policy,
    hooks: Hooks,
}

/// They are no type parameters, so that a client's type can still be written down.
#[derive(Clone, Default)]
pub(super) struct Hooks {
    is_safe: Option<Question<str, bool>>,
    classify: Option<Question<Status, Verdict>>,
    pub on_retry: Option<OnRetry>,
    pub fallback: Option<Fallback>,
}

impl Hooks {
    pub fn classify(&self, status: &Status) -> Verdict {
        self.classify.as_ref().map_or_else(|| status.classify(), |classify| classify(status))
    }
}

impl ChannelLayer {
    /// A layer whose channels all share the state of `policy`.
    pub fn new(policy: Policy) -> Self {
        Self { policy, hooks: Hooks::default() }
    }

    /// Lets the policy retry or hedge the methods that `is_safe` accepts. It is given a path such as `/shop.Orders/Get`.
    ///
    /// A call is repeated only until its response begins, and only while its messages after the first fit in
    /// `http.replay_limit`. This does not overrule a policy with `idempotent = false`.
    #[must_use]
    pub fn idempotent_if(mut self, is_safe: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.is_safe = Some(Arc::new(is_safe));
        self
    }

    /// Judges each error status, in the head or the trailers, in place of its [`Classify`].
    #[must_use]
    pub fn classify(mut self, classify: impl Fn(&Status) -> Verdict + Send + Sync + 'static) -> Self {
        self.hooks.classify = Some(Arc::new(classify));
        self
    }

    /// Is told of each failure that another attempt is to follow.
    #[must_use]
    pub fn on_retry(mut self, on_retry: impl Fn(&Status, Retrying) + Send + Sync + 'static) -> Self {
        self.hooks.on_retry = Some(Arc::new(on_retry));
        self
    }

    /// Runs once, last, on a rejection or an error that is not permanent, unless the response has begun. It is given the
    /// request's head, and returns one encoded message, as from prost's `encode_to_vec`, or an error.
    ///
    /// ```
    /// # fn layer(policy: resilience::Policy) -> resilience::grpc::ChannelLayer {
    /// resilience::grpc::ChannelLayer::new(policy).fallback(|request, status| {
    ///     let is_optional = request.uri.path() == "/shop.Offers/List";
    ///     // In protobuf, no bytes are a message with every field at its default.
    ///     async move { if is_optional { Ok(Vec::new()) } else { Err(status) } }
    /// })
    /// # }
    /// ```
    #[must_use]
    pub fn fallback<Fut, M>(mut self, fallback: impl Fn(&Parts, Status) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<M, Status>> + Send + 'static,
        M: Into<Bytes>,
    {
        self.hooks.fallback = Some(Arc::new(move |request, status| {
            let message = fallback(request, status);
            Box::pin(async { message.await.map(M::into) })
        }));
        self
    }
}

impl fmt::Debug for ChannelLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelLayer").field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for ChannelLayer {
    type Service = PolicyChannel<S>;

    fn layer(&self, inner: S) -> PolicyChannel<S> {
        PolicyChannel { inner, layer: self.clone() }
    }
}

/// The channel of a [`ChannelLayer`].
#[derive(Clone, Debug)]
pub struct PolicyChannel<S> {
    inner: S,
    layer: ChannelLayer,
}

impl<S, B> Service<Request<Body>> for PolicyChannel<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    type Response = Response<ResponseBody<B>>;
    type Error = Status;
    type Future = ChannelFuture<S, B>;

    /// Each attempt waits for the inner channel, within its timeout.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let ChannelLayer { policy, hooks } = &self.layer;
        let mut call = policy.plans.call();
        read_extensions(&mut call, request.extensions());
        let is_safe_method = || hooks.is_safe.as_ref().is_some_and(|is_safe| is_safe(request.uri().path()));
        if request.extensions().get::<Idempotent>().is_none() && !is_safe_method() {
            call.terms().set_unsafe();
        }
        if hooks.fallback.is_some() {
            call.set_fallback();
        }
        ChannelFuture::new(call, self.inner.clone(), request, hooks.clone())
    }
}
