//! Connections that fail through no fault of the server's.

use std::sync::Arc;

use futures_util::future::join_all;
use http_tests::*;
use resilience::reqwest::error_for_status;
use resilience::{Classify, Verdict};
use tokio::io::AsyncWriteExt;
use tokio::sync::Barrier;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

/// The first `stale` connections answer once, all together, and are closed or reset at their next request.
async fn forgetful(stale: usize, resets: bool) -> String {
    let all_in = Arc::new(Barrier::new(stale));
    serve_raw(move |mut socket, number| {
        let all_in = all_in.clone();
        async move {
            if number < stale {
                read_head(&mut socket).await;
                all_in.wait().await;
                socket.write_all(OK).await.unwrap();
                read_head(&mut socket).await;
                if resets {
                    socket.set_zero_linger().unwrap();
                }
            } else {
                while read_head(&mut socket).await.is_some() && socket.write_all(OK).await.is_ok() {}
            }
        }
    })
    .await
}

#[tokio::test]
async fn a_pool_of_stale_connections_loses_no_call_and_opens_no_circuit() {
    for resets in [false, true] {
        let (url, setup) = (forgetful(24, resets).await, Setup::new(&["retry.delay = '1ms'", "circuit = {}"]));
        let client = setup.client();
        for _ in 0..2 {
            assert!(join_all((0..24).map(|_| client.get(&url).send())).await.iter().all(Result::is_ok));
        }
        let (counts, circuit) = (setup.counts(), setup.snapshot().circuits.remove(0));
        // Two connections may share a place in the table of those that have answered.
        assert!(counts.retries >= 20 && circuit.failures <= 4 && circuit.outages == 0, "{counts:?} {circuit:?}");
    }
}

#[tokio::test]
async fn a_post_on_a_stale_connection_is_not_counted_and_not_repeated() {
    let (url, setup) = (forgetful(1, false).await, Setup::new(&[RETRY, TOUCHY]));
    let client = setup.client();
    client.get(&url).send().await.unwrap();
    client.post(&url).send().await.unwrap_err();
    assert_eq!((setup.counts().attempts, setup.is_open()), (2, false));
}

#[tokio::test]
async fn a_function_knows_a_stale_connection_through_error_for_status() {
    let (url, client) = (forgetful(1, false).await, plain_client());
    error_for_status(client.get(&url).send().await.unwrap()).unwrap();
    assert_eq!(client.get(&url).send().await.unwrap_err().classify(), Verdict::conflict());
}

#[tokio::test]
async fn a_server_that_hangs_up_on_new_connections_is_counted() {
    let (url, setup) = (scripted(&[""], Then::Close).await, Setup::new(&[TOUCHY]));
    setup.client().get(&url).send().await.unwrap_err();
    assert!(setup.is_open());
}

#[tokio::test]
async fn https_in_a_client_without_tls_is_neither_retried_nor_counted() {
    let (server, setup) = (Server::always(200).await, Setup::new(&[RETRY, TOUCHY]));
    let without_redirects = setup.middleware().client_without_redirects(reqwest::Client::builder().no_proxy());
    for client in [setup.client(), without_redirects.unwrap()] {
        assert!(client.get(server.url.replace("http:", "https:")).send().await.unwrap_err().is_connect());
    }
    assert_eq!((setup.counts().attempts, setup.snapshot().circuits[0].calls), (2, 0));
}
