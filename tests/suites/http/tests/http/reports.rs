//! Who learns of a failed attempt: `on_retry` and the caller, and nobody else.

use std::error::Error;
use std::io;

use axum::Router;
use http_tests::*;
use reqwest_middleware::ClientWithMiddleware;
use resilience::axum::Failure;
use resilience::reqwest::error_for_status;
use resilience::{Classify, Rejection, RejectionKind};
use tests::{Recorder, record_events, record_logs};

/// The first retry is refused.
const ONE_TOKEN: &str = "rate_limit = { rate = 1, per = '1000s' }";

/// A client that notes each retry's attempt, and what `note` makes of its error.
fn noting<T: Send + 'static>(
    setup: &Setup,
    note: fn(&reqwest_middleware::Error) -> T,
) -> (ClientWithMiddleware, Recorder<(u32, T)>) {
    let notes = Recorder::default();
    let log = notes.clone();
    (client(setup.middleware().on_retry(move |error, retry| log.push((retry.attempt, note(error))))), notes)
}

fn whole_text(error: &(dyn Error + 'static)) -> String {
    error.describe().unwrap()
}

#[tokio::test]
async fn on_retry_sees_a_status_as_an_error_with_only_the_origin_and_the_caller_gets_the_last_response() {
    for options in [RETRY, "hedge = { after = '1000s', max = 2 }"] {
        let server = Server::always(503).await;
        let (client, notes) = noting(&Setup::new(&[options]), |error| (error.status(), error.url().cloned()));
        let response = client.get(format!("{}/secret?secret", server.url)).send().await.unwrap();
        assert_eq!((response.url().path(), response.status()), ("/secret", status(503)));
        assert_eq!(response.text().await.unwrap(), "answer 2");
        let seen = (Some(status(503)), server.url.parse().ok());
        assert_eq!(notes.take(), [(1, seen.clone()), (2, seen)]);
    }
}

#[tokio::test]
async fn on_retry_sees_a_listed_status_that_is_no_error_to_reqwest() {
    let setup = Setup::new(&["retry = { max = 1, delay = '1ms' }", "http = { retry_statuses = [202] }"]);
    let (client, notes) = noting(&setup, ToString::to_string);
    assert_eq!(client.get(Server::always(202).await.url).send().await.unwrap().status(), 202);
    assert_eq!(notes.take(), [(1, "the server answered 202 Accepted".into())]);
}

#[tokio::test]
async fn on_retry_sees_a_failure_to_connect_with_only_the_origin() {
    for options in [RETRY, "hedge = { after = '1000s', max = 2 }"] {
        let (_socket, closed) = closed_port();
        let (client, notes) = noting(&Setup::new(&[options]), |error| (error.is_connect(), error.url().cloned()));
        client.get(format!("{closed}/secret")).send().await.unwrap_err();
        assert_eq!(notes.take(), [1, 2].map(|attempt| (attempt, (true, closed.parse().ok()))));
    }
}

#[tokio::test]
async fn on_retry_sees_a_timeout() {
    let setup = Setup::new(&[RETRY, "timeout = '20ms'"]);
    let (client, notes) = noting(&setup, |error| Rejection::find(error).map(|rejection| rejection.kind()));
    client.get(Server::hung().await.url).send().await.unwrap_err();
    assert_eq!(notes.take(), [1, 2].map(|attempt| (attempt, Some(RejectionKind::TimedOut))));
}

#[tokio::test]
async fn a_refused_retry_tells_the_caller_what_came_before_it() {
    let (server, (_socket, closed)) = (Server::always(503).await, closed_port());
    for (origin, text, may_have_run) in [(&server.url, "answered 503", true), (&closed, "refused", false)] {
        let middleware = Setup::new(&[RETRY, ONE_TOKEN]).middleware();
        let client = middleware.client_without_redirects(reqwest::Client::builder().no_proxy()).unwrap();
        let error = client.get(format!("{origin}/secret")).send().await.unwrap_err();
        let rejection = Rejection::find(&error).unwrap();
        assert_eq!((rejection.attempts(), rejection.may_have_run()), (1, may_have_run));
        let said = whole_text(&error);
        assert!(said.contains(text) && !said.contains("secret"), "{said}");
    }
}

#[tokio::test]
async fn each_error_type_describes_itself() {
    let (_socket, closed) = closed_port();
    let refused = plain_client().get(closed).send().await.unwrap_err();
    assert!(refused.describe().unwrap().contains("refused"));
    let response = plain_client().get(Server::always(404).await.url).send().await.unwrap();
    assert_eq!(error_for_status(response).unwrap_err().describe().unwrap(), "the server answered 404 Not Found");
}

#[tokio::test]
async fn an_earlier_errors_text_reaches_no_response_no_event_and_no_log() {
    let ((logs, _guard), setup) = (record_logs(tracing::Level::TRACE), Setup::new(&[RETRY, ONE_TOKEN]));
    let (events, policy, told) = (record_events(&setup.registry), setup.policy.clone(), Recorder::default());
    let caller = told.clone();
    let handler = async move || {
        let error = policy.run(|| async { io::Result::<()>::Err(io::Error::other("secret")) }).await.unwrap_err();
        caller.push(whole_text(&error));
        Failure::from(error)
    };
    let response = plain_client().get(serve(Router::new().fallback(handler)).await).send().await.unwrap();
    assert_eq!(response.status(), 429);
    assert!(told.take()[0].contains("secret"));

    let head = format!("{response:?}");
    let said = format!("{head} {} {:?} {:?}", response.text().await.unwrap(), events.take(), logs.take());
    assert!(said.contains("RateLimited") && !said.contains("secret"), "{said}");
}
