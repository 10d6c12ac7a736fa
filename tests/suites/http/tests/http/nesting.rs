//! What a request means for the calls around it.

use std::error::Error;
use std::io;

use http_tests::*;
use reqwest_middleware::RequestBuilder;
use resilience::http::Idempotent;
use resilience::reqwest::error_for_status;
use resilience::{Hedge, Rejection, RejectionKind, Retry, resilient};
use tests::{Subject, ms};

type Sent = Result<(), Box<dyn Error + Send + Sync>>;

async fn send(request: RequestBuilder) -> Sent {
    error_for_status(request.send().await?)?;
    Ok(())
}

/// A caller with two retries.
fn retrying() -> Subject {
    Subject::build(|policy| policy.retry(Retry::new().max(2).delay(ms(1))))
}

#[tokio::test]
async fn a_post_under_the_readmes_attribute_is_sent_once_whether_or_not_its_own_policy_retries() {
    #[resilient(circuit = "orders", retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn pay(setup: &Setup, url: &str) -> Sent {
        send(setup.client().post(url).body("10 EUR")).await
    }
    let server = Server::always(503).await;
    for options in ["", RETRY, "hedge = { after = '1ms' }"] {
        pay(&Setup::new(&[options]), &server.url).await.unwrap_err();
        assert_eq!(server.hits(), 1, "{options}");
    }
}

#[tokio::test]
async fn a_post_that_hangs_is_not_repeated_by_an_outer_hedge_or_timeout() {
    let hedging = Subject::build(|policy| policy.hedge(Hedge::new().after(ms(1))).timeout(ms(100)));
    let timing_out = Subject::build(|policy| policy.retry(Retry::new().delay(ms(1))).timeout(ms(100)));
    for outer in [hedging, timing_out] {
        let (server, client) = (Server::hung().await, Setup::new(&[]).client());
        let error = outer.policy().run(|| send(client.post(&server.url))).await.unwrap_err();
        let rejection = Rejection::find(&*error).unwrap();
        assert_eq!((rejection.kind(), rejection.may_have_run()), (RejectionKind::TimedOut, true));
        assert_eq!(outer.counts().attempts, 1);
        assert!(server.hits() <= 1);
    }
}

#[tokio::test]
async fn a_post_that_succeeds_is_not_repeated_for_a_get_that_fails_beside_it() {
    let (payments, stock, client) = (Server::always(200).await, Server::always(503).await, Setup::new(&[]).client());
    let check_out = || async {
        let (paid, counted) = tokio::join!(send(client.post(&payments.url)), send(client.get(&stock.url)));
        paid.and(counted)
    };
    retrying().policy().run(check_out).await.unwrap_err();
    assert_eq!((payments.hits(), stock.hits()), (1, 1));
}

#[tokio::test]
async fn a_safe_request_leaves_its_caller_free_to_retry_even_if_its_body_cannot_be_replayed() {
    let (server, client) = (Server::always(503).await, Setup::new(&[KEYED]).client());
    for request in [
        client.get(&server.url),
        client.get(&server.url).body("longer than the limit"),
        client.post(&server.url).header("idempotency-key", "k"),
        client.post(&server.url).with_extension(Idempotent),
    ] {
        retrying().policy().run(|| send(request.try_clone().unwrap())).await.unwrap_err();
        assert_eq!(server.hits(), 3, "{request:?}");
    }
}

#[tokio::test]
async fn a_marked_post_is_retried_by_the_middleware_unless_its_policy_is_not_idempotent() {
    let server = Server::always(503).await;
    for (options, attempts) in [(RETRY, 3), ("retry = { idempotent = false }", 1)] {
        send(Setup::new(&[options]).client().post(&server.url).with_extension(Idempotent)).await.unwrap_err();
        assert_eq!(server.hits(), attempts);
    }
}

#[tokio::test]
async fn a_caller_that_vouches_repeats_a_post() {
    let (server, client) = (Server::always(503).await, Setup::new(&[]).client());
    let outer = Subject::build(|policy| policy.retry(Retry::new().max(2).delay(ms(1)).idempotent(true)));
    outer.policy().run(|| send(client.post(&server.url))).await.unwrap_err();
    assert_eq!(server.hits(), 3);
}

#[tokio::test]
async fn a_post_that_finds_no_connection_is_retried_by_its_caller_where_no_redirect_is_followed() {
    let ((_socket, url), setup) = (closed_port(), Setup::new(&[]));
    let direct = setup.middleware().client_without_redirects(reqwest::Client::builder().no_proxy()).unwrap();
    for (client, attempts) in [(direct, 3), (setup.client(), 1)] {
        let outer = retrying();
        outer.policy().run(|| send(client.post(&url).body("10 EUR"))).await.unwrap_err();
        assert_eq!(outer.counts().attempts, attempts);
    }
}

#[tokio::test]
async fn a_post_that_is_refused_leaves_its_caller_free_to_retry() {
    let (server, setup, outer) = (Server::always(200).await, Setup::new(&[TOUCHY]), retrying());
    setup.registry.circuit("p").unwrap().force_open();
    let pay = || async { send(setup.client().post(&server.url)).await.map_err(|_| io::Error::other("later")) };
    outer.policy().run(pay).await.unwrap_err();
    assert_eq!((outer.counts().attempts, server.hits()), (3, 0));
}
