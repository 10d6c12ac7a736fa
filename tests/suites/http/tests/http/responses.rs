//! What statuses and hints mean, whose state a request meets, and the fallback.

use axum::http::Response;
use http_tests::*;
use resilience::http::{Cost, Key};
use resilience::reqwest::PolicyMiddleware;
use resilience::{CircuitState, Event, RejectionKind, Verdict};
use tests::{record_events, secs};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The attempts that a GET gets, and whether the circuit counts them as failures.
async fn treatment(code: u16, http: &str) -> (usize, bool) {
    let (server, setup) = (Server::always(code).await, Setup::new(&[RETRY, "circuit = {}", http]));
    assert_eq!(setup.client().get(&server.url).send().await.unwrap().status(), code);
    (server.hits(), setup.snapshot().circuits[0].failures > 0)
}

#[tokio::test]
async fn statuses_are_retried_and_counted_as_the_defaults_say() {
    for (codes, expected) in [
        (&[200, 204, 304, 400, 401, 403, 404, 409, 413, 501, 505, 511][..], (1, false)),
        (&[408, 421, 425, 429], (3, false)),
        (&[500, 502, 503, 504, 599], (3, true)),
    ] {
        for &code in codes {
            assert_eq!(treatment(code, "").await, expected, "{code}");
        }
    }
}

#[tokio::test]
async fn the_lists_of_statuses_replace_the_defaults() {
    let http = "http = { retry_statuses = [429, 202], failure_statuses = [429, 500] }";
    for (code, expected) in
        [(202, (3, false)), (204, (1, false)), (429, (3, true)), (500, (1, true)), (503, (1, false))]
    {
        assert_eq!(treatment(code, http).await, expected, "{code}");
    }
}

#[tokio::test]
async fn the_last_response_is_returned_as_it_came() {
    let server = Server::always(503).await;
    let response = Setup::new(&[RETRY]).client().get(format!("{}/a?b", server.url)).send().await.unwrap();
    assert_eq!(response.url().as_str(), format!("{}/a?b", server.url));
    assert_eq!(response.text().await.unwrap(), "answer 2");
}

#[tokio::test]
async fn retry_after_sets_the_least_wait_in_seconds_or_as_a_date_and_junk_sets_none() {
    let date = [("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), ("date", "Sun, 06 Nov 1994 08:49:30 GMT")];
    for (headers, least) in [(&[("retry-after", "5")][..], 5), (&date, 7), (&[("retry-after", "soon")], 0)] {
        let (server, setup) = (Server::with_headers(429, headers).await, Setup::new(&[RETRY]));
        let events = record_events(&setup.registry);
        let _call = tokio::spawn(setup.client().get(&server.url).send());
        until(|| setup.counts().retries > 0).await;
        let Event::Retry { wait, .. } = events.take().remove(0) else { panic!("no retry") };
        assert!(wait >= secs(least) && wait < secs(least + 2), "{wait:?}");
    }
}

#[tokio::test]
async fn a_403_or_413_that_names_a_wait_is_a_throttle_and_no_other_answer_is() {
    let spent = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "0.05")];
    let unspent = [("x-ratelimit-remaining", "9"), ("x-ratelimit-reset", "0.05")];
    let wait = [("retry-after", "0.05")];
    for (code, headers, attempts) in
        [(403, &wait[..], 3), (413, &wait, 3), (403, &spent, 3), (403, &unspent, 1), (404, &wait, 1), (404, &spent, 1)]
    {
        let (server, setup) = (Server::with_headers(code, headers).await, Setup::new(&[RETRY, TOUCHY]));
        let (_, took) = tests::timed(setup.client().get(&server.url).send()).await;
        assert_eq!((server.hits(), setup.is_open()), (attempts, false), "{code} {headers:?}");
        assert!(took >= tests::ms(50) * (attempts as u32 - 1));
    }
}

#[tokio::test]
async fn a_server_may_forbid_the_retry_and_its_failure_still_counts() {
    for (code, is_counted) in [(503, true), (429, false)] {
        let server = Server::with_headers(code, &[("x-should-retry", "false")]).await;
        let setup = Setup::new(&[RETRY, "circuit = {}"]);
        assert_eq!(setup.client().get(&server.url).send().await.unwrap().status(), code);
        let circuit = setup.snapshot().circuits.remove(0);
        assert_eq!((server.hits(), circuit.calls, circuit.failures), (1, is_counted.into(), is_counted.into()));
    }
}

#[tokio::test]
async fn a_success_that_spends_the_servers_quota_pauses_the_rate_limit() {
    for (field, is_paused) in [("hourly;r=1;t=200", false), ("hourly;r=0;t=200", true)] {
        let server = Server::with_headers(200, &[("ratelimit", field)]).await;
        let client = Setup::new(&["rate_limit = { rate = 100 }"]).client();
        assert_eq!(client.get(&server.url).send().await.unwrap().status(), 200);
        assert_eq!(client.get(&server.url).send().await.is_err(), is_paused);
    }
}

#[tokio::test]
async fn classify_overrules_the_usual_verdict_and_sees_each_attempt_once() {
    for repeats in [RETRY, "hedge = { after = '1h', max = 2 }"] {
        let server = Server::new(async |number| status([200, 503, 404][number])).await;
        let (setup, seen) = (Setup::new(&[repeats, "circuit = {}"]), tests::Recorder::default());
        let log = seen.clone();
        let middleware = setup.middleware().classify(move |result| {
            log.push(resilience::attempt());
            (result.as_ref().ok()?.status() == 200).then_some(Verdict::transient())
        });
        assert_eq!(client(middleware).get(&server.url).send().await.unwrap().status(), 404);
        assert_eq!((seen.take(), setup.snapshot().circuits[0].failures), (vec![Some(1), Some(2), Some(3)], 2));
    }
}

#[tokio::test]
async fn classify_judges_errors_too_but_makes_no_post_safe_to_repeat() {
    let ((_socket, closed), setup) = (closed_port(), Setup::new(&[RETRY, TOUCHY]));
    client(setup.middleware().classify(|_| Verdict::permanent())).get(&closed).send().await.unwrap_err();
    let server = Server::always(200).await;
    client(setup.middleware().classify(|_| Verdict::conflict())).post(&server.url).send().await.unwrap();
    assert_eq!((setup.counts().attempts, setup.is_open()), (2, false));
}

#[tokio::test]
async fn a_hint_beyond_the_cap_ends_the_call_with_that_response() {
    for hint in ["3600", "99999999999999999999999999"] {
        let server = Server::with_headers(503, &[("retry-after", hint)]).await;
        let setup = Setup::new(&[RETRY, "rate_limit = { rate = 100 }"]);
        assert_eq!(setup.client().get(&server.url).send().await.unwrap().headers()["retry-after"], hint);
        assert_eq!(server.hits(), 1);
    }
}

#[tokio::test]
async fn a_discarded_response_frees_its_connection_before_the_backoff() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let setup = Setup::new(&["retry = { delay = '1h' }"]);
    let call = tokio::spawn(setup.client().get(format!("http://{}", listener.local_addr().unwrap())).send());
    let (mut stream, _) = listener.accept().await.unwrap();
    stream.read_u8().await.unwrap();
    stream.write_all(b"HTTP/1.1 503 No\r\nContent-Length: 1000\r\n\r\nunfinished").await.unwrap();
    tokio::time::timeout(secs(60), stream.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    assert!(!call.is_finished());
}

#[tokio::test]
async fn each_origin_has_one_circuit_whose_key_holds_no_secret() {
    let (down, up, setup) = (Server::always(500).await, Server::always(200).await, Setup::new(&[TOUCHY]));
    let client = client(PolicyMiddleware::new(setup.policy.clone()));
    let with_password = down.url.replace("://", "://user:secret@").parse().unwrap();
    client.execute(reqwest::Request::new(reqwest::Method::GET, with_password)).await.unwrap();

    for rest in ["", "/other", "/a?b=/c#d", "?", "#"] {
        assert_eq!(rejected(client.get(format!("{}{rest}", down.url)).send().await), RejectionKind::CircuitOpen);
    }
    assert_eq!(client.get(&up.url).send().await.unwrap().status(), 200);
    assert_eq!(setup.registry.circuit("p").unwrap().open_keys(), [down.url]);
}

#[tokio::test]
async fn a_client_is_shown_as_down_while_its_only_origin_or_every_origin_is() {
    let (first, second, up) = (Server::always(500).await, Server::always(500).await, Server::always(200).await);
    let setup = Setup::new(&[TOUCHY]);
    setup.registry.set_critical(["p"]);
    let client = client(PolicyMiddleware::new(setup.policy.clone()));
    for (server, is_down) in [(first, true), (second, true), (up, false)] {
        client.get(&server.url).send().await.unwrap();
        let gauge = format!("resilience_circuit_state{{name=\"p\",state=\"open\"}} {}", u8::from(is_down));
        let metrics = resilience::telemetry::prometheus::scrape(&setup.registry);
        assert!(metrics.contains(&gauge), "{metrics}");
        assert_eq!(setup.registry.health().is_ready(), !is_down);
    }
}

#[tokio::test]
async fn without_a_circuit_per_origin_a_client_shares_the_policys() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[TOUCHY]));
    tests::calls(&setup.policy, 1, Err(tests::TRANSIENT)).await;
    assert_eq!(rejected(setup.client().get(&server.url).send().await), RejectionKind::CircuitOpen);
    assert_eq!(server.hits(), 0);
}

#[tokio::test]
async fn a_test_s_trip_reaches_an_origin_that_has_not_been_called() {
    let (server, guard) = (Server::always(200).await, resilience::testing::isolate());
    let policy = resilience::Policy::builder("api").circuit("api").build().unwrap();
    guard.trip("api");
    let response = client(PolicyMiddleware::new(policy)).get(&server.url).send().await;
    assert_eq!((rejected(response), server.hits()), (RejectionKind::CircuitOpen, 0));
}

#[tokio::test]
async fn a_request_may_name_its_key_and_its_cost() {
    let (server, setup) = (Server::always(200).await, Setup::new(&["rate_limit = { rate = 10, per = '1h' }"]));
    let client = client(PolicyMiddleware::new(setup.policy.clone()));
    let send = |key, cost| client.get(&server.url).with_extension(Key::new(key)).with_extension(Cost(cost)).send();
    send("a", 8).await.unwrap();
    assert_eq!(rejected(send("a", 3).await), RejectionKind::RateLimited);
    send("a", 2).await.unwrap();
    send("b", 10).await.unwrap();
}

#[tokio::test]
async fn an_integer_key_is_its_decimal_text_and_allocates_nothing() {
    let (server, setup) = (Server::always(500).await, Setup::new(&[TOUCHY]));
    let long = "é".repeat(21);
    for key in [Key::new(i128::MIN), Key::new(7), Key::new(&long)] {
        setup.client().get(&server.url).with_extension(key).send().await.unwrap();
    }
    assert_eq!(setup.registry.circuit("p").unwrap().open_keys(), [i128::MIN.to_string(), "7".into(), long]);
    assert_eq!(allocation_counter::measure(|| assert_eq!(Key::new(7), Key::new("7"))).count_total, 0);
}

#[tokio::test]
async fn the_fallback_covers_a_final_5xx_and_an_open_circuit() {
    let (server, setup) = (Server::always(502).await, Setup::new(&[RETRY, "circuit = { consecutive_failures = 3 }"]));
    let client = client(setup.middleware().fallback(|| Response::new("spare")));
    for attempts in [3, 0] {
        let response = client.get(format!("{}/a", server.url)).send().await.unwrap();
        assert_eq!(response.url().as_str(), format!("{}/a", server.url));
        assert_eq!((response.text().await.unwrap().as_str(), server.hits()), ("spare", attempts));
    }
    assert_eq!(setup.registry.circuit("p").unwrap().state(), CircuitState::Open);
    assert_eq!(setup.counts().fallbacks, 2);
}

#[tokio::test]
async fn the_fallback_covers_nothing_else() {
    let get = |options, url: &str| {
        client(Setup::new(&[options]).middleware().fallback(|| Response::new("spare"))).get(url).send()
    };
    assert_eq!(get("", &Server::always(429).await.url).await.unwrap().status(), 429);
    assert_eq!(rejected(get("timeout = '20ms'", &Server::hung().await.url).await), RejectionKind::TimedOut);
    let (_socket, closed) = closed_port();
    assert!(get("", &closed).await.unwrap_err().is_connect());
}
