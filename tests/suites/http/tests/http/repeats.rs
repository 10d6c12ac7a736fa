//! Which requests are sent again.

use std::time::Duration;

use axum::Router;
use axum::http::{Extensions, Method};
use axum::response::{IntoResponse, Redirect};
use futures_util::future::BoxFuture;
use http_tests::*;
use reqwest_middleware::{ClientBuilder, Next};
use resilience::RejectionKind;
use tokio::io::AsyncReadExt;

const HEDGE: &str = "hedge = { after = '10ms' }";

fn no_redirects(setup: &Setup) -> reqwest_middleware::ClientWithMiddleware {
    setup.middleware().client_without_redirects(reqwest::Client::builder().no_proxy()).unwrap()
}

#[tokio::test]
async fn only_safe_methods_are_retried() {
    let (server, setup) = (Server::always(503).await, Setup::new(&[RETRY]));
    for client in [setup.client(), no_redirects(&setup)] {
        for (methods, attempts) in [(["GET", "HEAD", "OPTIONS", "TRACE"], 3), (["POST", "PUT", "PATCH", "DELETE"], 1)] {
            for method in methods {
                client.request(method.parse().unwrap(), &server.url).send().await.unwrap();
                assert_eq!(server.hits(), attempts, "{method}");
            }
        }
    }
}

#[tokio::test]
async fn retry_methods_replaces_the_list() {
    let (server, setup) = (Server::always(503).await, Setup::new(&[RETRY, "http = { retry_methods = ['PUT'] }"]));
    for (method, attempts) in [(Method::PUT, 3), (Method::GET, 1)] {
        setup.client().request(method, &server.url).send().await.unwrap();
        assert_eq!(server.hits(), attempts);
    }
}

#[tokio::test]
async fn a_post_with_the_idempotency_header_is_repeated_unchanged() {
    let (server, client) = (Server::always(503).await, Setup::new(&[RETRY, KEYED]).client());
    let request = client.post(format!("{}/pay?to=7", server.url)).header("idempotency-key", "k1");
    request.header("x-tag", "a").header("x-tag", "b").bearer_auth("t").body("10 euros").send().await.unwrap();

    let seen: Vec<_> = server.requests.take().iter().map(|request| format!("{request:?}")).collect();
    assert_eq!(seen, vec![seen[0].clone(); 3]);
    assert!(["POST", "/pay?to=7", "k1", "10 euros"].iter().all(|part| seen[0].contains(part)), "{seen:?}");
}

#[tokio::test]
async fn a_key_that_is_empty_or_that_the_policy_does_not_name_allows_nothing() {
    let server = Server::always(503).await;
    for (options, key) in [([RETRY, KEYED], ""), ([RETRY, KEYED], " "), ([RETRY, ""], "k1")] {
        Setup::new(&options).client().post(&server.url).header("idempotency-key", key).send().await.unwrap();
        assert_eq!(server.hits(), 1);
    }
}

#[tokio::test]
async fn a_post_that_times_out_is_not_repeated_and_a_get_is() {
    let server = Server::hung().await;
    for (method, attempts) in [(Method::POST, 1), (Method::GET, 3)] {
        let setup = Setup::new(&[RETRY, "timeout = '30ms'"]);
        assert_eq!(rejected(no_redirects(&setup).request(method, &server.url).send().await), RejectionKind::TimedOut);
        assert_eq!(setup.counts().attempts, attempts);
    }
}

#[tokio::test]
async fn a_post_whose_connection_breaks_is_not_repeated_and_a_get_is() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.read_u8().await;
        }
    });
    for (method, attempts) in [(Method::POST, 1), (Method::GET, 3)] {
        let setup = Setup::new(&[RETRY]);
        no_redirects(&setup).request(method, &url).send().await.unwrap_err();
        assert_eq!(setup.counts().attempts, attempts);
    }
}

#[tokio::test]
async fn a_refused_post_is_retried_where_no_redirect_is_followed() {
    let ((socket, url), setup) =
        (closed_port(), Setup::new(&["retry = { max = 1000, delay = '1ms', budget = false }"]));
    let sent = tokio::spawn(no_redirects(&setup).post(url).body("once").send());
    until(|| setup.counts().retries > 0).await;
    let echo = Router::new().fallback(async |body: String| body);
    tokio::spawn(axum::serve(socket.listen(8).unwrap(), echo).into_future());
    assert_eq!(sent.await.unwrap().unwrap().text().await.unwrap(), "once");
}

#[tokio::test]
async fn a_post_is_not_repeated_when_the_target_of_its_redirect_refuses() {
    let (_socket, target) = closed_port();
    let server = Server::new(move |_| std::future::ready(Redirect::to(&target))).await;
    let setup = Setup::new(&[RETRY]);
    assert!(setup.client().post(&server.url).body("once").send().await.unwrap_err().is_connect());
    assert_eq!(server.hits(), 1);

    assert_eq!(no_redirects(&setup).post(&server.url).send().await.unwrap().status(), 303);
    assert_eq!(server.hits(), 1);
}

#[tokio::test]
async fn a_post_is_not_repeated_when_an_inner_middleware_fails_to_connect_after_sending_it() {
    type Sent = reqwest_middleware::Result<reqwest::Response>;
    fn audit<'a>(request: reqwest::Request, extensions: &'a mut Extensions, next: Next<'a>) -> BoxFuture<'a, Sent> {
        Box::pin(async move {
            next.run(request, extensions).await?;
            let (_socket, audit_log) = closed_port();
            Ok(plain_client().get(audit_log).send().await?)
        })
    }
    let (server, setup) = (Server::always(200).await, Setup::new(&[RETRY]));
    let client = ClientBuilder::from_client(no_redirects(&setup)).with(audit).build();
    client.post(&server.url).send().await.unwrap_err();
    assert_eq!(server.hits(), 1);
}

#[tokio::test]
async fn a_requests_own_timeout_holds_for_every_attempt() {
    let (server, setup) = (Server::hung().await, Setup::new(&[RETRY, "deadline = '60s'"]));
    assert!(setup.client().get(&server.url).timeout(Duration::from_millis(20)).send().await.unwrap_err().is_timeout());
    assert_eq!(setup.counts().attempts, 3);
}

#[tokio::test]
async fn attempts_share_the_callers_extensions() {
    type Sent = reqwest_middleware::Result<reqwest::Response>;
    fn count<'a>(request: reqwest::Request, extensions: &'a mut Extensions, next: Next<'a>) -> BoxFuture<'a, Sent> {
        *extensions.get_or_insert(0_u32) += 1;
        next.run(request, extensions)
    }
    let server = Server::always(503).await;
    let client = ClientBuilder::from_client(Setup::new(&[RETRY]).client()).with(count).build();
    let mut extensions = Extensions::new();
    client.execute_with_extensions(client.get(&server.url).build().unwrap(), &mut extensions).await.unwrap();
    assert_eq!(extensions.get(), Some(&3_u32));
}

async fn first_hangs() -> Server {
    Server::new(async |number| if number == 0 { std::future::pending().await } else { "quick".into_response() }).await
}

#[tokio::test]
async fn a_safe_request_is_hedged_with_the_same_body() {
    for body in [reqwest::Body::from("same"), reqwest::Body::wrap("same".to_owned())] {
        let (server, client) = (first_hangs().await, Setup::new(&[HEDGE, KEYED]).client());
        let response = client.post(&server.url).header("idempotency-key", "k").body(body).send().await.unwrap();
        assert_eq!(response.text().await.unwrap(), "quick");
        assert_eq!(server.bodies(), ["same", "same"]);
    }
}

#[tokio::test]
async fn a_409_is_retried_only_if_it_answers_a_later_attempt_with_a_key() {
    for (codes, key, last) in [([503, 409, 200], "k", 200), ([409, 200, 200], "k", 409), ([503, 409, 200], "", 409)] {
        let server = Server::new(move |number| async move { status(codes[number]) }).await;
        let request = Setup::new(&[RETRY, KEYED]).client().get(&server.url).header("idempotency-key", key);
        assert_eq!(request.send().await.unwrap().status(), last, "{codes:?} {key}");
    }
}

#[tokio::test]
async fn a_hedge_that_gets_409_leaves_the_original_to_finish() {
    let setup = std::sync::Arc::new(Setup::new(&[HEDGE, KEYED, TOUCHY]));
    let watched = setup.clone();
    let server = Server::new(move |number| {
        let setup = watched.clone();
        async move {
            until(|| number > 0 || setup.counts().attempts == 1).await;
            status(if number == 0 { 201 } else { 409 })
        }
    });
    let response = setup.client().post(&server.await.url).header("idempotency-key", "k").send().await.unwrap();
    assert_eq!((response.status().as_u16(), setup.counts().hedges, setup.is_open()), (201, 1, false));
}

#[tokio::test]
async fn a_post_is_never_hedged() {
    let (server, setup) = (first_hangs().await, Setup::new(&[HEDGE, "timeout = '100ms'"]));
    for client in [setup.client(), no_redirects(&setup)] {
        let _ = client.post(&server.url).send().await;
    }
    assert_eq!((setup.counts().attempts, setup.counts().hedges), (2, 0));
}

#[tokio::test]
async fn a_file_has_a_builder_s_safe_requests_retried_and_no_others() {
    let setup = Setup::new(&[RETRY]);
    resilience::Policy::builder("p").build_in(&setup.registry).unwrap();
    let server = Server::always(503).await;
    setup.client().get(&server.url).send().await.unwrap();
    assert_eq!(server.hits(), 3);
    setup.client().post(&server.url).send().await.unwrap();
    assert_eq!(server.hits(), 1);
}
