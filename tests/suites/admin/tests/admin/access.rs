use axum::Router;
use resilience::admin::Admin;
use resilience::{CircuitState, Registry};
use serde_json::json;
use tests::record_logs;
use tracing::Level;

use crate::{Service, TOKEN};

const FILE: &str = "policies.orders.circuit = {}";
const JSON: (&str, &str) = ("content-type", "application/json");
const FORCE: &str = r#"{"state": "open"}"#;

#[tokio::test]
async fn every_endpoint_but_the_page_and_health_needs_the_token() {
    let service = Service::new(FILE);
    let reads = ["/metrics", "/snapshot", "/settings", "/settings/orders", "/events", "/circuits", "/circuits/orders"];
    let others = [
        ("GET", "/overrides"),
        ("POST", "/overrides"),
        ("DELETE", "/overrides/1"),
        ("POST", "/circuits/orders/force"),
        ("POST", "/circuits/orders/reset"),
        ("POST", "/circuits/missing/reset"),
    ];
    let (longer, lower, basic) =
        (format!("Bearer {TOKEN}x"), format!("Bearer {TOKEN}").to_lowercase(), format!("Basic {TOKEN}"));
    for (method, path) in reads.map(|path| ("GET", path)).into_iter().chain(others) {
        let answer = service.send(method, &format!("{path}?token={TOKEN}"), &[JSON], FORCE).await;
        assert_eq!(answer.headers["www-authenticate"], "Bearer");
        answer.assert_refused(401, "Authorization: Bearer");
        for wrong in ["Bearer", "Bearer ", "Bearer s3cret", &longer, &lower, &basic, TOKEN] {
            service.send(method, path, &[JSON, ("authorization", wrong)], FORCE).await.assert_refused(401, "token");
        }
    }
    assert_eq!(service.registry.circuit("orders").unwrap().state(), CircuitState::Closed);
    service.send("GET", "/circuits", &[("authorization", &format!("bearer {TOKEN}"))], "").await.ok();
}

#[tokio::test]
async fn without_the_token_the_page_and_health_name_nothing() {
    let service = Service::new("policies.invoices.circuit = {}");
    for headers in [&[][..], &[("authorization", "Bearer wrong")]] {
        assert_eq!(service.send("GET", "/health", headers, "").await.ok(), json!({ "status": "healthy" }));
    }
    let page = service.send("GET", "/", &[], "").await;
    assert_eq!(page.status, 200);
    assert!(!page.text.contains("invoices") && !page.text.contains(TOKEN));
}

#[tokio::test]
async fn the_page_runs_only_its_own_script_under_a_fresh_nonce() {
    let service = Service::new(FILE);
    let mut nonces = Vec::new();
    for _ in 0..2 {
        let page = service.send("GET", "/", &[], "").await;
        let policy = page.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none';") && policy.contains("frame-ancestors 'none'"));
        assert!(!policy.contains("unsafe") && !page.text.contains("://"));
        let nonce = policy.split("'nonce-").nth(1).unwrap().split('\'').next().unwrap();
        assert_eq!(page.text.matches(&format!("nonce=\"{nonce}\"")).count(), 2);
        assert_eq!(page.headers["cache-control"], "no-store");
        nonces.push(nonce.to_owned());
    }
    assert_ne!(nonces[0], nonces[1]);
}

#[test]
fn a_token_that_is_empty_or_cannot_be_sent_is_an_error() {
    let error = |token| Admin::new(&Registry::new(), token).unwrap_err().to_string();
    assert!(error("").contains("empty"));
    for token in [" ", "hunter2\n", "hunter2 x", "hunter2é"] {
        assert!(error(token).contains("visible ASCII") && !error(token).contains("hunter2"));
    }
}

#[tokio::test]
async fn going_without_a_token_opens_everything() {
    let mut service = Service::new(FILE);
    service.router = Admin::without_token(&service.registry).router();
    assert_eq!(service.send("POST", "/circuits/orders/force", &[JSON], FORCE).await.ok()["state"], "forced_open");
    assert_eq!(service.send("GET", "/health", &[], "").await.ok()["circuits"][0]["name"], "orders");
}

#[tokio::test]
async fn a_post_that_a_form_could_send_is_refused() {
    let service = Service::new(FILE);
    let bearer = ("authorization", &*format!("Bearer {TOKEN}"));
    for path in ["/circuits/orders/force", "/circuits/orders/reset", "/overrides"] {
        service.send("POST", path, &[bearer], FORCE).await.assert_refused(415, "application/json");
        for media in ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"] {
            let answer = service.send("POST", path, &[bearer, ("content-type", media)], FORCE).await;
            answer.assert_refused(415, "application/json");
        }
    }
    let with_charset = [bearer, ("content-type", "Application/JSON; charset=utf-8")];
    service.send("POST", "/circuits/orders/force", &with_charset, FORCE).await.ok();
}

#[tokio::test]
async fn a_large_body_and_a_wrong_method_are_refused() {
    let service = Service::new(FILE);
    service.ask("POST", "/overrides", &" ".repeat(20_000)).await.assert_refused(413, "16384 bytes");
    service.ask("PUT", "/overrides", "{}").await.assert_refused(405, "method");
}

#[tokio::test]
async fn the_token_is_in_no_log() {
    let (logs, _guard) = record_logs(Level::TRACE);
    let service = Service::new(FILE);
    service.ask("POST", "/circuits/orders/force", FORCE).await.ok();
    service.send("GET", "/circuits", &[("authorization", &format!("Bearer {TOKEN}x"))], "").await;
    let logged = format!("{}{:?}", logs.take().concat(), Admin::new(&service.registry, TOKEN));
    assert!(logged.contains("forces a circuit") && !logged.contains(TOKEN), "{logged}");
}

#[tokio::test]
async fn it_works_under_a_path_with_parameters_and_leaves_the_rest_of_the_app_alone() {
    for nest in [Router::nest, Router::nest_service::<Router>] {
        let mut service = Service::new(FILE);
        service.router = nest(Router::new(), "/{region}/admin", service.router).fallback(async || "the app");
        assert_eq!(service.send("GET", "/eu/admin", &[], "").await.headers["content-type"], "text/html; charset=utf-8");
        assert_eq!(service.ask("POST", "/eu/admin/circuits/orders/force", FORCE).await.ok()["state"], "forced_open");
        assert_eq!(service.send("GET", "/eu/shop", &[], "").await.text, "the app");
    }
}
