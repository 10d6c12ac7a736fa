//! The admin router: asked directly, so that time can be paused, and through a browser.

mod access;
mod browser;
mod circuits;
mod overrides;
mod reloads;
mod reports;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request};
use resilience::admin::Admin;
use resilience::{Config, Policy, Registry};
use serde_json::Value;
use tower_service::Service as _;

const TOKEN: &str = "s3cret-Token";

/// A registry with its router.
struct Service {
    registry: Registry,
    router: Router,
}

#[derive(Debug)]
struct Answer {
    status: u16,
    headers: HeaderMap,
    text: String,
}

impl Service {
    fn new(file: &str) -> Self {
        let registry = Registry::new();
        registry.apply(Config::from_toml(file).unwrap()).unwrap();
        Self::of(registry)
    }

    fn of(registry: Registry) -> Self {
        Self { router: Admin::new(&registry, TOKEN).unwrap().router(), registry }
    }

    fn policy(&self, name: &str) -> Policy {
        self.registry.policy(name).unwrap()
    }

    /// An effective option, as a file would spell it.
    fn setting(&self, name: &str, option: &str) -> String {
        self.registry.explain(name).unwrap().get(option).unwrap().value.clone()
    }

    async fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let request = Request::builder().method(method).uri(path);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = self.router.clone().call(request.body(Body::from(body.to_owned())).unwrap()).await.unwrap();
        let (head, body) = response.into_parts();
        let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        Answer { status: head.status.as_u16(), headers: head.headers, text }
    }

    /// With the token, and as JSON.
    async fn ask(&self, method: &str, path: &str, body: &str) -> Answer {
        let bearer = format!("Bearer {TOKEN}");
        self.send(method, path, &[("authorization", &bearer), ("content-type", "application/json")], body).await
    }

    async fn get(&self, path: &str) -> Value {
        self.ask("GET", path, "").await.ok()
    }

    async fn post(&self, path: &str, body: Value) -> Answer {
        self.ask("POST", path, &body.to_string()).await
    }

    /// The options that are overridden, oldest first.
    async fn overridden(&self) -> Vec<String> {
        let listed = self.get("/overrides").await;
        listed.as_array().unwrap().iter().map(|entry| entry["option"].as_str().unwrap().to_owned()).collect()
    }
}

impl Answer {
    fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    #[track_caller]
    fn assert_refused(self, status: u16, cause: &str) {
        assert_eq!(self.status, status, "{}", self.text);
        assert!(self.json()["error"].as_str().unwrap().contains(cause), "`{cause}` is not in {}", self.text);
    }
}
