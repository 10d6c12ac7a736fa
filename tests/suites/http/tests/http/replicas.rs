//! Several origins for one service.

use http_tests::{RETRY, Server, Setup, TOUCHY, client, closed_port, rejected};
use reqwest::Url;
use resilience::reqwest::PolicyMiddleware;
use resilience::{RejectionKind, Replicas};

/// Requests name it with a closed port, so one that is not routed fails.
const HOST: &str = "localhost";

fn replicas(setup: &Setup, urls: &[&str]) -> Replicas<Url> {
    let named = urls.iter().enumerate().map(|(place, url)| (place.to_string(), url.parse().unwrap()));
    Replicas::new_in(&setup.registry, "shop", named)
}

#[tokio::test]
async fn requests_for_the_host_are_spread_over_its_replicas_and_others_are_left_alone() {
    let (a, b, other) = (Server::always(200).await, Server::always(200).await, Server::always(200).await);
    let (setup, (_socket, closed)) = (Setup::new(&[RETRY]), closed_port());
    let hosts = replicas(&setup, &[&format!("{}/v1/?no=1", a.url), &b.url.replace("://", "://me:secret@")]);
    let client = client(setup.middleware().replicas(HOST.to_uppercase(), hosts));
    for _ in 0..60 {
        client.get(closed.replace("127.0.0.1", HOST) + "/a%2Fb?id=7").send().await.unwrap();
    }
    for (server, target) in [(&a, "/v1/a%2Fb?id=7"), (&b, "/a%2Fb?id=7")] {
        let request = server.requests.take().pop().unwrap();
        assert_eq!(request.uri(), target);
        assert_eq!(request.headers()["host"], server.url.strip_prefix("http://").unwrap());
        assert!(!request.headers().contains_key("authorization"));
    }
    client.get(&other.url).send().await.unwrap();
    assert_eq!((other.hits(), a.hits() + b.hits()), (1, 0));
}

#[tokio::test]
async fn retries_and_hedges_pass_over_bad_replicas_and_the_circuit_stays_closed() {
    let (failing, hung, good) = (Server::always(503).await, Server::hung().await, Server::always(200).await);
    let (_socket, closed) = closed_port();
    for (repeats, bad) in [(RETRY, &closed), ("hedge = { after = '5ms', max = 2 }", &hung.url)] {
        let setup = Setup::new(&[repeats, TOUCHY]);
        let hosts = replicas(&setup, &[bad, &failing.url, &good.url]).in_order();
        let client = client(PolicyMiddleware::new(setup.policy.clone()).replicas(HOST, hosts));
        for _ in 0..8 {
            assert_eq!(client.get(closed.replace("127.0.0.1", HOST)).send().await.unwrap().status(), 200);
        }
        let snapshot = setup.snapshot();
        let shown = &snapshot.replica_sets[0].replicas;
        assert_eq!(Vec::from_iter(shown.iter().map(|one| (one.ejections, one.in_flight))), [(1, 0), (1, 0), (0, 0)]);
        assert_eq!((snapshot.circuits[0].keys, snapshot.circuits[0].keys_in_break), (1, 0));
    }
}

#[tokio::test]
async fn a_post_goes_to_a_second_replica_only_if_it_cannot_have_reached_the_first() {
    let (failing, good, (_socket, closed)) = (Server::always(503).await, Server::always(200).await, closed_port());
    for (first, status, hits) in [(&closed, 200, 1), (&failing.url, 503, 0)] {
        let setup = Setup::new(&[RETRY]);
        let middleware = setup.middleware().replicas(HOST, replicas(&setup, &[first, &good.url]).in_order());
        let client = middleware.client_without_redirects(reqwest::Client::builder().no_proxy()).unwrap();
        let response = client.post(closed.replace("127.0.0.1", HOST)).body("pay").send().await.unwrap();
        assert_eq!((response.status().as_u16(), good.hits()), (status, hits));
    }
}

#[tokio::test]
async fn an_empty_set_is_a_rejection() {
    let (setup, (_socket, closed)) = (Setup::new(&[RETRY, TOUCHY]), closed_port());
    let client = client(setup.middleware().replicas(HOST, replicas(&setup, &[])));
    assert_eq!(rejected(client.get(closed.replace("127.0.0.1", HOST)).send().await), RejectionKind::NoReplicas);
    assert_eq!((setup.counts().attempts, setup.is_open()), (1, false));
}
