//! The axum layer, and the answers to failed calls.

use std::future::pending;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::map_request;
use axum::response::IntoResponse;
use axum::routing::{any, get};
use http_tests::*;
use resilience::axum::{Failure, PolicyLayer};
use resilience::http::Key;
use resilience::reqwest::{error_for_status, forward_body};
use resilience::{Policy, Priority, Registry, Verdict};
use serde_json::{Value, json};
use tests::{Fault, Recorder, TRANSIENT, ms, record_logs};

async fn serve_under(setup: &Setup, app: Router) -> String {
    serve(app.layer(PolicyLayer::new(setup.policy.clone()))).await
}

async fn fetch(url: impl reqwest::IntoUrl) -> reqwest::Response {
    plain_client().get(url).send().await.unwrap()
}

async fn status_and_reason(response: reqwest::Response) -> (u16, String) {
    (response.status().as_u16(), response.json::<Value>().await.unwrap()["reason"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn an_open_circuit_is_503_with_its_headers_and_a_body_that_names_the_service() {
    let setup = Setup::new(&[TOUCHY]);
    let layer = PolicyLayer::by_route().service("or\"ders", setup.policy.clone());
    let url = serve(Router::new().route("/{service}", get(async || status(500))).layer(layer)).await + "/or%22ders";
    assert_eq!(fetch(&url).await.status(), 500);

    let response = fetch(&url).await;
    assert_eq!(response.status(), 503);
    assert_eq!(response.headers()["x-circuit-breaker"], "open");
    assert_eq!(response.headers()["content-type"], "application/json");
    let seconds: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    let body = json!({"error": "Service Unavailable", "reason": "circuit_open", "service": "or\"ders", "retry_after": seconds});
    assert_eq!(response.json::<Value>().await.unwrap(), body);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_the_time_really_left_rounded_up_and_half_a_minute_where_there_is_no_end() {
    let setup = Setup::new(&[TOUCHY]);
    let answer = async || tests::rejection(tests::call(&setup.policy, Ok(())).await).into_response();
    tests::calls(&setup.policy, 1, Err(TRANSIENT)).await;
    for (passes, left) in [(0, "1000"), (400_500, "600"), (599_499, "1")] {
        tokio::time::advance(ms(passes)).await;
        assert_eq!(answer().await.headers()["retry-after"], left);
    }
    setup.registry.circuit("p").unwrap().force_open();
    assert_eq!(answer().await.headers()["retry-after"], "30");
}

#[tokio::test]
async fn a_limit_is_one_total_over_all_routes_and_a_full_bulkhead_is_503() {
    let setup = Setup::new(&[ONE_SLOT]);
    let app = Router::new().route("/a", get(pending::<()>)).route("/b", get(async || ()));
    let url = serve_under(&setup, app).await;
    let holder = tokio::spawn(fetch(format!("{url}/a")));
    until(|| setup.in_flight() == 1).await;
    assert_eq!(status_and_reason(fetch(format!("{url}/b")).await).await, (503, "bulkhead_full".into()));

    holder.abort();
    until(|| setup.in_flight() == 0).await;
    assert_eq!(fetch(format!("{url}/b")).await.status(), 200);
}

#[tokio::test]
async fn a_request_with_a_higher_priority_takes_the_place_of_one_that_waits() {
    let setup = Setup::new(&["bulkhead = { concurrency = 1, queue = 1 }"]);
    let app = Router::new().route("/hang", get(pending::<()>)).route("/{any}", get(async || ()));
    let rank = async |mut request: Request| {
        if request.uri().path() == "/pay" {
            request.extensions_mut().insert(Priority::High);
        }
        request
    };
    let url = serve(app.layer(PolicyLayer::new(setup.policy.clone())).layer(map_request(rank))).await;
    let holder = tokio::spawn(fetch(format!("{url}/hang")));
    until(|| setup.in_flight() == 1).await;
    let browse = tokio::spawn(fetch(format!("{url}/browse")));
    until(|| setup.registry.snapshot().bulkheads[0].queued == 1).await;

    let pay = tokio::spawn(fetch(format!("{url}/pay")));
    assert_eq!(status_and_reason(browse.await.unwrap()).await, (503, "bulkhead_full".into()));
    holder.abort();
    assert_eq!(pay.await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_rate_limit_is_429_for_each_key_apart() {
    let setup = Setup::new(&["rate_limit = { rate = 1, per = '1h' }"]);
    let by_path = map_request(async |mut request: Request| {
        let key = Key::new(request.uri().path());
        request.extensions_mut().insert(key);
        request
    });
    let url = serve(Router::new().fallback(async || ()).layer(PolicyLayer::new(setup.policy)).layer(by_path)).await;
    for path in ["a", "b"] {
        assert_eq!(fetch(format!("{url}/{path}")).await.status(), 200);
        let limited = fetch(format!("{url}/{path}")).await;
        assert!(limited.headers().contains_key("retry-after") && !limited.headers().contains_key("x-circuit-breaker"));
        assert_eq!(status_and_reason(limited).await, (429, "rate_limited".into()));
    }
}

#[tokio::test]
async fn a_handler_runs_once_whatever_the_policy_says_and_a_timeout_is_504() {
    for repeats in [RETRY, "hedge = { after = '1ms' }"] {
        let (setup, runs) = (Setup::new(&[repeats, "timeout = '50ms'"]), Recorder::default());
        let recorder = runs.clone();
        let handler = async move |request: Request| {
            recorder.push(());
            if request.uri() == "/hang" { pending().await } else { status(503) }
        };
        let url = serve_under(&setup, Router::new().fallback(handler)).await;
        assert_eq!(fetch(&url).await.status(), 503);
        assert_eq!(status_and_reason(fetch(url + "/hang").await).await, (504, "timed_out".into()));
        assert_eq!(runs.take().len(), 2);
    }
}

#[tokio::test]
async fn the_policy_is_the_endpoints_or_else_the_services_and_unknown_routes_leave_no_trace() {
    let registry = Registry::new();
    let policy = |name| Policy::builder(name).circuit(name).build_in(&registry).unwrap();
    let layer = PolicyLayer::by_route()
        .service("orders", policy("orders"))
        .endpoint("orders", "/orders/{id}/pay", policy("pay"))
        .service("stock", policy("stock"))
        .endpoint("till", "/{*path}", policy("pay"));
    let ok = || any(async || ());
    let app = Router::new()
        .nest("/orders", Router::new().route("/{id}", ok()).route("/{id}/pay", ok()))
        .route("/proxy/{service}/{*rest}", ok())
        .route("/health", ok());
    let url = serve(app.layer(layer)).await;

    let calls = || registry.snapshot().policies.iter().map(|policy| policy.calls).collect::<Vec<_>>();
    for (path, code, expected) in [
        ("/orders/1", 200, [1, 0, 0]),
        ("/orders/2/pay", 200, [1, 1, 0]),
        ("/proxy/stock/x", 200, [1, 1, 1]),
        ("/proxy/%73tock/x", 200, [1, 1, 2]),
        ("/proxy/stock/%ff", 400, [1, 1, 2]),
        ("/proxy/other/x", 200, [1, 1, 2]),
        ("/health", 200, [1, 1, 2]),
        ("/orders/1/2/3", 404, [1, 1, 2]),
        ("/proxy/till/x", 200, [1, 2, 2]),
    ] {
        assert_eq!((fetch(format!("{url}{path}")).await.status().as_u16(), calls()), (code, expected.into()), "{path}");
    }
    assert!(registry.snapshot().circuits.iter().map(|circuit| circuit.keys).eq([0; 3]));
}

#[tokio::test]
async fn a_route_is_protected_however_it_is_nested_or_spelt() {
    for (service, endpoint) in [
        ("orders", "/api/v1/orders/{id}/pay"),
        ("orders", "/orders/{id}/pay"),
        ("orders", "/{id}/pay"),
        ("orders", "orders/{order}/pay/"),
        ("/orders/", "/orders/:id/pay"),
    ] {
        for is_outside in [true, false] {
            let registry = Registry::new();
            let policy = |name| Policy::builder(name).build_in(&registry).unwrap();
            let layer =
                PolicyLayer::by_route().service(service, policy("orders")).endpoint(service, endpoint, policy("pay"));
            let paths = ["/orders/{id}", "/orders/{id}/pay", "/orders/{id}/items/{item}/pay", "/stock/{id}/pay"];
            let routes = paths.into_iter().fold(Router::new(), |routes, path| routes.route(path, any(async || ())));
            let url = serve(match is_outside {
                true => Router::new().nest("/api/v1", routes).layer(layer),
                false => Router::new().nest("/api/v1", routes.layer(layer)),
            })
            .await;
            for (path, expected) in paths.into_iter().zip([[1, 0], [1, 1], [2, 1], [2, 1]]) {
                assert_eq!(fetch(format!("{url}/api/v1{}", path.replace(['{', '}'], ""))).await.status(), 200);
                let calls = registry.snapshot().policies.iter().map(|policy| policy.calls).collect::<Vec<_>>();
                assert_eq!(calls, expected, "{path} under {endpoint}");
            }
        }
    }
}

#[tokio::test]
async fn a_failure_answers_by_its_cause_and_tells_the_client_nothing_else() {
    let ((_socket, closed), hung) = (closed_port(), Server::hung().await);
    let call = |url: String, timeout| {
        get(async move || Ok::<_, Failure>(plain_client().get(url + "/secret").timeout(timeout).send().await?.status()))
    };
    let app = Router::new()
        .route("/503", call(closed, ms(60_000)))
        .route("/504", call(hung.url, ms(10)))
        .route("/500", get(async || Failure::from("secret")));
    let url = serve(app).await;
    for code in [500, 503, 504] {
        let response = fetch(format!("{url}/{code}")).await;
        assert_eq!(response.status(), code);
        assert!(!response.text().await.unwrap().contains("secret"));
    }
}

#[tokio::test]
async fn only_what_did_not_run_is_answered_503() {
    let answer = |failure: Failure| failure.into_response().status().as_u16();
    let (hangs_up, client) = (scripted(&[""], Then::Close).await, Setup::new(&[]).client());
    assert_eq!(answer(plain_client().post(&hangs_up).send().await.unwrap_err().into()), 502);
    assert_eq!(answer(client.post(&hangs_up).send().await.unwrap_err().into()), 502);
    assert_eq!(answer(client.post(closed_port().1).send().await.unwrap_err().into()), 503);
    for (upstream, ours) in [(500, 502), (502, 502), (503, 503), (504, 504), (429, 503), (404, 500)] {
        let response = client.post(Server::always(upstream).await.url).send().await.unwrap();
        assert_eq!(answer(response.error_for_status_ref().unwrap_err().into()), ours);
        assert_eq!(answer(error_for_status(response).unwrap_err().into()), ours);
    }
    for (kind, ours) in [(std::io::ErrorKind::ConnectionReset, 502), (std::io::ErrorKind::ConnectionRefused, 503)] {
        assert_eq!(answer(std::io::Error::from(kind).into()), ours);
    }
    assert_eq!(answer(tonic::Status::deadline_exceeded("late").into()), 504);
    assert_eq!(answer(tonic::Status::unavailable("down").into()), 503);
}

#[tokio::test]
async fn a_refusal_is_502_once_the_handler_has_sent_a_post() {
    let upstream = Server::always(200).await.url;
    let handler = async move |method: axum::http::Method| {
        Setup::new(&[]).client().request(method, &upstream).send().await?;
        Ok::<_, Failure>(Setup::new(&["circuit.mode = 'open'"]).client().get(&upstream).send().await?.status())
    };
    let url = serve_under(&Setup::new(&[]), Router::new().fallback(handler)).await;
    assert_eq!(fetch(&url).await.status(), 503);
    assert_eq!(status_and_reason(plain_client().post(&url).send().await.unwrap()).await, (502, "circuit_open".into()));
}

#[tokio::test]
async fn a_hint_for_one_client_pauses_no_other() {
    let (setup, upstream) =
        (Setup::new(&["rate_limit = { rate = 100 }"]), Server::with_headers(429, &[("retry-after", "200")]).await);
    let app = Router::new()
        .route("/429", get(async || (status(429), [("retry-after", "200")])))
        .route("/503", get(async || (status(503), [("retry-after", "200")])))
        .route("/passed", get(async move || Failure::from(error_for_status(fetch(upstream.url).await).unwrap_err())))
        .route("/", get(async || ()));
    let url = serve_under(&setup, app).await;
    for path in ["429", "503", "passed"] {
        fetch(format!("{url}/{path}")).await;
        assert_eq!(fetch(&url).await.status(), 200, "after {path}");
    }
}

#[tokio::test]
async fn classify_overrules_the_status_or_leaves_it() {
    for (code, is_open) in [(200, true), (500, false), (503, true), (404, false)] {
        let setup = Setup::new(&[TOUCHY]);
        let layer = PolicyLayer::new(setup.policy.clone()).classify(|response| match response.status().as_u16() {
            200 => Some(Verdict::transient()),
            500 => Some(Verdict::permanent()),
            _ => None,
        });
        let response = fetch(serve(Router::new().fallback(async move || status(code)).layer(layer)).await).await;
        assert_eq!((response.status().as_u16(), setup.is_open()), (code, is_open));
    }
}

#[tokio::test]
async fn a_service_that_matches_no_route_is_warned_of_once_and_one_that_does_never() {
    use tower::ServiceExt;
    let (policy, (logs, _guard)) = (Setup::new(&[]).policy, record_logs(tracing::Level::WARN));
    let services = ["ordres", "Stock", "invoicing", "users"];
    let layer = services.into_iter().fold(PolicyLayer::by_route(), |layer, name| layer.service(name, policy.clone()));
    let routes = ["/api/orders", "/to/{service}", "/billing", "/users", "/health"];
    let app = routes.into_iter().fold(Router::new(), |app, path| app.route(path, get(async || ()))).layer(layer);
    for (path, times, warned) in [
        ("/health", 2, None),
        ("/users", 1, None),
        ("/api/orders", 2, Some("ordres")),
        ("/to/stock", 2, Some("Stock")),
        ("/billing", 2_000, Some("invoicing")),
    ] {
        for _ in 0..times {
            app.clone().oneshot(Request::get(path).body(axum::body::Body::empty()).unwrap()).await.unwrap();
        }
        let lines = logs.take();
        assert_eq!(lines.len(), warned.iter().len(), "{path}: {lines:?}");
        assert!(lines.iter().zip(warned).all(|(line, service)| line.contains(service)), "{lines:?}");
    }
}

#[tokio::test]
async fn a_refusal_that_a_handler_passes_on_is_not_counted_against_its_route() {
    let (route, dependency) = (Setup::new(&[TOUCHY]), Setup::new(&["circuit = { mode = 'open' }"]));
    let handler = async move || Ok::<_, Failure>(dependency.policy.run(|| async { Ok::<_, Fault>(()) }).await?);
    let response = fetch(serve_under(&route, Router::new().fallback(handler)).await).await;
    assert_eq!((status_and_reason(response).await, route.is_open()), ((503, "circuit_open".into()), false));
}

#[tokio::test]
async fn a_client_that_stalls_or_breaks_its_upload_is_not_counted() {
    let setup = Setup::new(&[TOUCHY, "timeout = '200ms'"]);
    let careless = async |request: Request| axum::body::to_bytes(request.into_body(), 100).await.or(Err(status(500)));
    let url = serve_under(&setup, Router::new().fallback(careless)).await;
    for body in [stalled_body(), broken_body()] {
        let _ = plain_client().post(&url).body(forward_body(body)).send().await;
    }
    until(|| setup.counts().calls == 2).await;
    assert!(!setup.is_open());
}

#[tokio::test]
async fn a_length_limit_on_either_side_of_the_layer_is_still_413() {
    let setup = Setup::new(&[]);
    let app = || Router::new().fallback(async |body: String| body);
    let limited = map_request(async |request: Request| axum::RequestExt::with_limited_body(request));
    let layer = PolicyLayer::new(setup.policy);
    for app in [app().layer(layer.clone()), app().layer(layer).layer(limited)] {
        let url = serve(app.layer(DefaultBodyLimit::max(4))).await;
        assert_eq!(plain_client().post(url).body("too long").send().await.unwrap().status(), 413);
    }
}

#[tokio::test]
async fn a_held_body_keeps_its_slot_until_the_client_leaves() {
    let setup = Setup::new(&[ONE_SLOT]);
    let layer = PolicyLayer::new(setup.policy.clone()).hold_body();
    let response = fetch(serve(Router::new().fallback(async || stalled_body()).layer(layer)).await).await;
    assert_eq!(setup.in_flight(), 1);
    drop(response);
    until(|| setup.in_flight() == 0).await;
}

#[tokio::test]
async fn the_fallback_covers_a_5xx_and_an_open_circuit_but_no_timeout() {
    let setup = Setup::new(&["circuit = { consecutive_failures = 2 }", "timeout = '50ms'"]);
    let app = Router::new().route("/hang", get(pending::<()>)).route("/", get(async || status(500)));
    let url = serve(app.layer(PolicyLayer::new(setup.policy.clone()).fallback(|| "spare"))).await;
    assert_eq!(fetch(format!("{url}/hang")).await.status(), 504);
    for _ in 0..2 {
        assert_eq!(fetch(&url).await.text().await.unwrap(), "spare");
    }
    assert_eq!((setup.counts().attempts, setup.counts().fallbacks), (2, 2));
}
