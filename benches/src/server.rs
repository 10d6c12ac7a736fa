//! An axum router that is called in memory.

use axum::body::Body;
use axum::extract::Request as HttpRequest;
use axum::routing::get;
use axum::{Extension, Router};
use http::StatusCode;
use tower::Service;

use crate::contender::{Caller, Contender};
use crate::dependency::{Request, Unavailable, serve};

pub fn unprotected() -> Contender {
    with("no policy", |router| router)
}

pub fn with(name: &'static str, protect: impl FnOnce(Router) -> Router) -> Contender {
    let handler = async |Extension(request): Extension<Request>| {
        serve::<Unavailable>(request).await.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::OK)
    };
    Contender::new(name, Server(protect(Router::new().route("/orders/{id}", get(handler))).with_state(())))
}

#[derive(Clone)]
struct Server(Router);

impl Caller for Server {
    type Error = Unavailable;

    async fn call(&mut self, request: Request) -> Result<u32, Unavailable> {
        let mut get = HttpRequest::new(Body::empty());
        *get.uri_mut() = http::Uri::from_static("/orders/7");
        get.extensions_mut().insert(request);
        let Ok(response) = self.0.call(get).await;
        if response.status().is_success() { Ok(request.id) } else { Err(Unavailable) }
    }
}
