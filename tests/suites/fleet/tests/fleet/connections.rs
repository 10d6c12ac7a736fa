//! How the task gets to Redis, and what shows when it cannot.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use fleet_tests::{Instance, Server, quota, until};
use redis::Client;
use redis::sentinel::{SentinelClient, SentinelServerType};
use resilience::fleet::Store;
use resilience::telemetry::Status;
use tempfile::TempDir;
use tests::{call, ms, record_logs, secs};
use tokio::time::sleep;
use tracing::Level;

use crate::process::Process;

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn a_rediss_url_needs_only_the_feature_and_a_certificate_that_is_trusted() {
    let directory = TempDir::new().unwrap();
    let [key, certificate] =
        ["key.pem", "certificate.pem"].map(|name| directory.path().join(name).display().to_string());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let made = Command::new("openssl").args(request.split(' ')).args(["-keyout", &key, "-out", &certificate]).output();
    assert!(made.unwrap().status.success());
    let port = Server::free_port().to_string();
    let tls =
        ["--tls-port", &port, "--tls-key-file", &key, "--tls-cert-file", &certificate, "--tls-auth-clients", "no"];
    let (server, url) = (Server::with_options(&tls), format!("rediss://127.0.0.1:{port}"));

    let (log, _recording) = record_logs(Level::WARN);
    let wary = Instance::join(&url, 2, &quota("rate = 10"));
    until("it says why not", || log.take().iter().any(|line| line.contains("certificate"))).await;
    assert!(!wary.is_in_sync() && server.exchanges() == 0);

    let mut command = Command::new(env!("CARGO_BIN_EXE_instance"));
    command.env("SSL_CERT_FILE", &certificate);
    let trusting = Process::start_as(command, &url, 2, &quota("rate = 10"), 0.0);
    until("it is in sync", || trusting.seen().in_sync).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_store_that_asks_sentinel_follows_a_failover_and_keeps_what_was_spent() {
    let primary = Server::with_options(&["--repl-diskless-sync-delay", "0"]);
    let replica = Server::with_options(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    until("it has a replica", || primary.query::<String>(&["INFO", "replication"]).contains("state=online")).await;
    let sentinel = Server::sentinel_of(&primary);
    let store = |url: String| {
        Store::connect_with(move || {
            let client = SentinelClient::build(vec![url.clone()], "main", None, SentinelServerType::Master);
            async move { client?.get_async_connection().await }
        })
    };
    let fleet = [(); 2].map(|()| Instance::join_through(store(sentinel.url()), 2, &quota("rate = 40, per = \"24h\"")));
    let spend = async |calls| {
        for instance in fleet.iter().cycle().take(calls) {
            let _ = call(&instance.policy, Ok(())).await;
            sleep(ms(50)).await;
        }
    };
    spend(20).await;

    let mut operator = Client::open(sentinel.url()).unwrap().get_connection().unwrap();
    until("a failover begins", || redis::cmd("SENTINEL").arg(&["FAILOVER", "main"]).exec(&mut operator).is_ok()).await;
    let address = || sentinel.query::<(String, u16)>(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
    until("the replica is promoted", || address().1 == replica.port()).await;
    // Sentinel takes 8 s over this, and also closes the connections, which would make it easy.
    primary.query::<()>(&["REPLICAOF", "127.0.0.1", &replica.port().to_string()]);
    let members = || replica.query::<String>(&["CLIENT", "LIST"]).matches("cmd=evalsha").count();
    until("both have moved", || members() == 2 && fleet.iter().all(Instance::is_in_sync)).await;
    spend(80).await;
    assert_eq!(fleet.iter().map(|instance| instance.registry.snapshot().policies[0].succeeded).sum::<u64>(), 40);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wrong_password_is_tried_ever_more_seldom_until_it_is_right() {
    let server = Server::start();
    let instance = Instance::join(&server.url().replace("//", "//app:secret@"), 2, &quota("rate = 10"));
    let before = server.figure("total_connections_received");
    sleep(secs(7)).await;
    let tries = server.figure("total_connections_received") - before - 1.0;
    assert!((2.0..=4.0).contains(&tries), "{tries}");

    server.query::<()>(&["ACL", "SETUSER", "app", "on", ">secret", "~test:*", "+@all"]);
    assert!(until("it is in sync", || instance.is_in_sync()).await < secs(6));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_connection_that_takes_more_than_a_second_is_waited_for() {
    let server = Server::start();
    let before = server.figure("total_connections_received");
    server.freeze();
    let instance = Instance::join(&server.url(), 2, &quota("rate = 10"));
    sleep(ms(1300)).await;
    server.thaw();
    until("it is in sync", || instance.is_in_sync()).await;
    assert_eq!(server.figure("total_connections_received") - before - 1.0, 1.0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_panic_in_the_task_is_logged_once_and_reported_and_the_task_goes_on() {
    let (server, (log, _recording)) = (Server::start(), record_logs(Level::ERROR));
    let (client, is_mended, tries) =
        (Client::open(server.url()).unwrap(), Arc::new(AtomicBool::new(false)), Arc::new(AtomicU32::new(0)));
    let (mended, tried) = (is_mended.clone(), tries.clone());
    let store = Store::connect_with(move || {
        tried.fetch_add(1, Ordering::SeqCst);
        assert!(mended.load(Ordering::SeqCst), "a panic that the test expects");
        let client = client.clone();
        async move { client.get_multiplexed_async_connection().await }
    });
    let instance = Instance::join_through(store, 2, &quota("rate = 10"));
    until("it has panicked twice", || tries.load(Ordering::SeqCst) >= 2).await;
    assert!(instance.registry.check().unwrap_err().to_string().contains("panicked"));
    assert_eq!(instance.registry.health().status, Status::Degraded);
    assert_eq!(log.take().iter().filter(|line| line.contains("panicked")).count(), 1);

    is_mended.store(true, Ordering::SeqCst);
    until("it is in sync", || instance.is_in_sync()).await;
    instance.registry.check().unwrap();
}

#[test]
#[ignore = "needs redis-server"]
fn a_task_that_ends_with_its_runtime_is_logged_and_reported_and_holds_no_key() {
    let (server, (log, _recording)) = (Server::start(), record_logs(Level::WARN));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let file = format!("{}\nmax_keys = 10", quota("rate = 1000"));
    let instance = runtime().block_on(Instance::fleet(&server, 1, &file)).remove(0);
    assert!(log.take().iter().any(|line| line.contains("ended with its runtime")));
    assert!(instance.registry.check().unwrap_err().to_string().contains("ended with its runtime"));
    let snapshot = instance.registry.snapshot();
    assert_eq!((snapshot.redis_reachable, snapshot.rate_limits[0].in_sync), (Some(false), Some(false)));

    runtime().block_on(async {
        for tenant in 0..30 {
            assert_eq!(instance.call(&tenant.to_string(), Ok(())).await, Ok(()));
            sleep(ms(5)).await;
        }
    });
    instance.registry.rate_limit("api").unwrap().settle_key("29", 0, 2000);
    assert_eq!(instance.registry.snapshot().rate_limits[0].keys_exhausted, 1, "the last key has a limit of its own");
}
