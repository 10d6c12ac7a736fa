//! An HTTP client whose last middleware answers in memory.

use http::header::{ACCEPT, AUTHORIZATION};
use http::{Extensions, StatusCode};
use reqwest::{Response, ResponseBuilderExt};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};

use crate::contender::{Contender, leak};
use crate::dependency::{Request, Unavailable, serve};

pub fn unprotected() -> Contender {
    contender("no policy", builder())
}

pub fn with(name: &'static str, middleware: impl Middleware) -> Contender {
    contender(name, builder().with(middleware))
}

fn builder() -> ClientBuilder {
    ClientBuilder::new(reqwest::Client::new())
}

/// Each call is a GET with two headers.
fn contender(name: &'static str, client: ClientBuilder) -> Contender {
    let client = leak(client.with(InMemory).build());
    let get = client.get("http://orders.test/orders/7").header(ACCEPT, "application/json");
    let get = leak(get.header(AUTHORIZATION, "Bearer 0123456789").build().expect("a valid request"));
    Contender::new(name, move |request: Request| async move {
        let mut extensions = Extensions::new();
        extensions.insert(request);
        let get = get.try_clone().expect("a request without a body");
        let response = client.execute_with_extensions(get, &mut extensions).await.map_err(|_| Unavailable)?;
        if response.status().is_success() { Ok(request.id) } else { Err(Unavailable) }
    })
}

struct InMemory;

#[async_trait::async_trait]
impl Middleware for InMemory {
    async fn handle(&self, get: reqwest::Request, extensions: &mut Extensions, _: Next<'_>) -> Result<Response, Error> {
        let request = *extensions.get::<Request>().expect("each call brings its request");
        let status = serve::<Unavailable>(request).await.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::OK);
        let response = http::Response::builder().status(status).url(get.url().clone()).body("");
        Ok(response.expect("a valid response").into())
    }
}
