//! Forwards requests. Retries, circuits and limits are all in the middleware of each service's client.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, CONTENT_LENGTH, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION};
use axum::http::header::{TE, TRANSFER_ENCODING, UPGRADE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest_middleware::ClientWithMiddleware;
use resilience::axum::Failure;
use resilience::reqwest::{PolicyMiddleware, forward_body};
use resilience::{Registry, Replicas};

/// `NAME=URL`.
#[derive(Clone)]
pub struct Upstream {
    name: String,
    url: Url,
}

impl FromStr for Upstream {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, url) = text.split_once('=').context("expected NAME=URL")?;
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(is_plain && !name.is_empty(), "a name is made of letters, digits, `-`, `_` and `.`");
        let url = Url::parse(url)?;
        ensure!(url.scheme() == "http", "the URL must begin with http://, since this example is built without TLS");
        ensure!(url.query().is_none() && url.fragment().is_none(), "the URL must have no query and no fragment");
        ensure!(url.username().is_empty() && url.password().is_none(), "the URL must have no user and no password");
        Ok(Self { name: name.to_owned(), url })
    }
}

struct Service {
    url: Url,
    client: ClientWithMiddleware,
}

/// Fixed at start-up, so that no request creates state or takes the registry's lock.
type Services = HashMap<String, Service>;

/// Stands for the replicas of a service, in its own client. It is never looked up.
const REPLICAS: &str = "replicas.invalid";

impl Service {
    fn new(registry: &Registry, name: &str, urls: &[&Url]) -> anyhow::Result<Self> {
        let policy = registry.policy(name).with_context(|| format!("the configuration has no [policies.{name}]"))?;
        // A response that is still arriving takes a connection, so it keeps its slot.
        let middleware = PolicyMiddleware::new(policy).per_origin(false).hold_body();
        let (url, middleware) = if let [only] = urls {
            ((*only).clone(), middleware)
        } else {
            let named = |url: &&Url| ([url.authority(), url.path().trim_end_matches('/')].concat(), (*url).clone());
            let replicas = Replicas::new_in(registry, name, urls.iter().map(named));
            (Url::parse(&format!("http://{REPLICAS}"))?, middleware.replicas(REPLICAS, replicas))
        };
        let as_sent = reqwest::Client::builder().no_proxy().no_gzip().no_brotli().no_zstd().no_deflate();
        Ok(Self { url, client: middleware.client_without_redirects(as_sent)? })
    }
}

/// The upstreams that have the same name are replicas of one service.
pub fn router(registry: &Registry, upstreams: &[Upstream]) -> anyhow::Result<Router> {
    let mut urls: BTreeMap<&str, Vec<&Url>> = BTreeMap::new();
    for Upstream { name, url } in upstreams {
        let earlier = urls.entry(name).or_default();
        ensure!(!earlier.contains(&url), "the upstream `{name}={url}` is given twice");
        earlier.push(url);
    }
    let services = urls.iter().map(|(name, urls)| Ok((name.to_string(), Service::new(registry, name, urls)?)));
    Ok(Router::new().fallback(forward).with_state(Arc::new(services.collect::<anyhow::Result<Services>>()?)))
}

async fn forward(State(services): State<Arc<Services>>, request: Request) -> Result<Response, Failure> {
    let (mut head, body) = request.into_parts();
    let path = head.uri.path().strip_prefix('/').unwrap_or_default();
    let (name, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    let Some(service) = services.get(name) else {
        return Ok((StatusCode::NOT_FOUND, "no such service\n").into_response());
    };
    if climbs(rest) {
        return Ok((StatusCode::BAD_REQUEST, "`..` is not allowed in a path\n").into_response());
    }
    let mut url = service.url.clone();
    url.set_path(&[service.url.path().trim_end_matches('/'), rest].concat());
    url.set_query(head.uri.query());

    strip_hop_by_hop(&mut head.headers);
    head.headers.remove(HOST);
    if body.size_hint().exact().is_none() {
        // Without this, the body of a GET would be left out.
        head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    let mut request = reqwest::Request::new(head.method, url);
    *request.headers_mut() = head.headers;
    *request.body_mut() = (!body.is_end_stream()).then(|| forward_body(body));
    let sent = service.client.execute(request).await;

    let mut response = Response::<reqwest::Body>::from(sent.map_err(|error| Failure::from(error).service(name))?);
    strip_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::default();
    Ok(response.map(Body::new))
}

/// Whether a path has `..` in any spelling that a server might resolve: `%2e%2e`, `..%2f`, `..\` or `..;`.
fn climbs(path: &str) -> bool {
    percent_decode_str(path).decode_utf8_lossy().split(['/', '\\', ';']).any(|segment| segment == "..")
}

/// Removes the headers that are about one connection, as RFC 9110 asks in section 7.6.1.
fn strip_hop_by_hop(headers: &mut HeaderMap) {
    static ALWAYS: [HeaderName; 8] = [
        CONNECTION,
        HeaderName::from_static("keep-alive"),
        HeaderName::from_static("proxy-connection"),
        PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION,
        TE,
        TRANSFER_ENCODING,
        UPGRADE,
    ];
    let listed = headers.get_all(CONNECTION).iter().flat_map(|names| names.as_bytes().split(|byte| *byte == b','));
    let listed: Vec<_> = listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    for name in ALWAYS.iter().chain(&listed) {
        headers.remove(name);
    }
}
