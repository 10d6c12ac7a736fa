//! What reqwest's errors mean to functions and policies, and what they give away.

use std::error::Error;
use std::future::ready;

use axum::response::Redirect;
use http_tests::*;
use resilience::reqwest::error_for_status;
use resilience::{Classify, Policy, Registry, Retry, Verdict, resilient};
use tests::{Fault, ms, record_logs, secs};

#[tokio::test]
async fn a_failed_connection_is_transient_and_is_no_proof_that_nothing_was_sent() {
    let (_socket, closed) = closed_port();
    let refused = plain_client().post(closed).send().await.unwrap_err();
    assert_eq!(refused.classify(), Verdict::transient());
    assert_eq!(Box::<dyn Error>::from(refused).classify(), Verdict::transient());

    let timed_out = plain_client().get(Server::hung().await.url).timeout(ms(10)).send().await.unwrap_err();
    assert_eq!(timed_out.classify(), Verdict::transient());
}

#[tokio::test]
async fn a_body_that_breaks_off_or_stalls_is_transient_and_one_that_does_not_parse_is_permanent() {
    let read = async |server: Server| {
        let response = plain_client().get(server.url).timeout(secs(1)).send().await.unwrap();
        response.json::<u32>().await.unwrap_err().classify()
    };
    assert_eq!(read(Server::new(async |_| broken_body()).await).await, Verdict::transient());
    assert_eq!(read(Server::new(async |_| stalled_body()).await).await, Verdict::transient());
    assert_eq!(read(Server::always(200).await).await, Verdict::permanent());
}

#[tokio::test]
async fn a_bad_url_and_a_redirect_loop_are_permanent_and_only_the_first_was_not_sent() {
    let (client, looping) = (plain_client(), Server::new(async |_| Redirect::to("/")).await);
    for (url, verdict) in [("not a url", Verdict::permanent().not_sent()), (&looping.url, Verdict::permanent())] {
        let error = client.get(url).send().await.unwrap_err();
        assert_eq!(error.classify(), verdict, "{error:?}");
        assert_eq!(Box::<dyn Error>::from(reqwest_middleware::Error::from(error)).classify(), verdict);
    }
}

#[tokio::test]
async fn a_broken_body_and_an_unusable_scheme_end_the_call_uncounted_and_may_have_been_sent() {
    let (client, server) = (plain_client(), Server::new(async |_| Redirect::to("ftp://127.0.0.1/")).await);
    let reading = Server::always(200).await;
    let broken = resilience::reqwest::forward_body(broken_body());
    for request in [client.post(&reading.url).body(broken), client.get("ftp://127.0.0.1/"), client.get(&server.url)] {
        let error = request.send().await.unwrap_err();
        let verdict = error.classify();
        assert_ne!(verdict, verdict.not_sent(), "{error:?}");
        assert_eq!(Box::<dyn Error>::from(reqwest_middleware::Error::from(error)).classify(), verdict);

        let registry = Registry::new();
        let policy = Policy::builder("upload").circuit("upload").retry(Retry::new()).build_in(&registry).unwrap();
        let result = policy.run(|| ready(Err(Fault::Judged(verdict)))).fallback(|_| ready(Ok(()))).await;
        assert_eq!(result, Err(Fault::Judged(verdict)));
        let snapshot = registry.snapshot();
        assert_eq!((snapshot.policies[0].attempts, snapshot.circuits[0].calls), (1, 0));
    }
}

#[tokio::test]
async fn error_for_status_keeps_the_hint_and_the_response_where_reqwests_own_keeps_the_status() {
    for (code, verdict) in [(404, Verdict::permanent()), (429, Verdict::conflict()), (503, Verdict::transient())] {
        let server = Server::with_headers(code, &[("retry-after", "7")]).await;
        let response = plain_client().get(&server.url).send().await.unwrap();
        assert_eq!(response.error_for_status_ref().unwrap_err().classify(), verdict);

        let error = error_for_status(response).unwrap_err();
        assert_eq!(error.classify(), if code == 404 { verdict } else { verdict.retry_after(secs(7)) });
        assert_eq!(error.into_response().headers()["retry-after"], "7");
    }
}

#[tokio::test]
async fn an_annotated_function_retries_a_503_and_not_a_404() {
    #[resilient(retry(max = 2, delay = "1ms"))]
    async fn fetch(url: &str) -> Result<String, Box<dyn Error>> {
        Ok(error_for_status(plain_client().get(url).send().await?)?.text().await?)
    }
    for (code, attempts) in [(200, 1), (404, 1), (503, 3)] {
        let server = Server::always(code).await;
        assert_eq!((fetch(&server.url).await.is_ok(), server.hits()), (code == 200, attempts));
    }
}

#[tokio::test]
async fn no_error_and_no_log_line_holds_more_of_a_url_than_its_origin() {
    let (logs, _guard) = record_logs(tracing::Level::TRACE);
    let ((_socket, closed), failing) = (closed_port(), Server::always(500).await);
    let secret = |origin: &str| origin.replace("://", "://secret:secret@") + "/secret?secret#secret";
    let client = Setup::new(&[RETRY, "circuit = { consecutive_failures = 6 }"]).client();

    let refused = client.execute(reqwest::Request::new(reqwest::Method::GET, secret(&closed).parse().unwrap())).await;
    let refused = refused.unwrap_err();
    assert_eq!(refused.url().unwrap().as_str(), format!("{closed}/"));
    let status = error_for_status(client.get(secret(&failing.url)).send().await.unwrap()).unwrap_err();
    let open = client.get(secret(&failing.url)).send().await.unwrap_err();

    let logs: String = logs.take().into_iter().filter(|line| line.contains("resilience")).collect();
    let said = format!("{refused} {refused:?} {status} {status:?} {open} {open:?} {logs}");
    assert!(!said.contains("secret"), "{said}");
}

#[tokio::test]
async fn a_failures_kind_is_its_status_or_what_became_of_the_connection() {
    let (setup, (_socket, closed)) = (Setup::new(&["circuit = {}"]), closed_port());
    let (busy, broken, hung) = (Server::always(503).await, Server::always(500).await, Server::hung().await);
    for url in [&busy.url, &broken.url, &closed] {
        let _ = setup.client().get(url).send().await;
    }
    setup.client().get(&hung.url).timeout(ms(10)).send().await.unwrap_err();
    let expected = ["HTTP 500", "HTTP 503", "connect(ConnectionRefused)", "timeout"];
    assert_eq!(setup.counts().failures, expected.map(|kind| (kind, 1)));
}
