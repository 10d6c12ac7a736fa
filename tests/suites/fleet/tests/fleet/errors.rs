//! What the errors of a program's own Redis commands mean.

use std::error::Error;

use fleet_tests::Server;
use redis::aio::MultiplexedConnection;
use redis::{Client, RedisError, RedisResult};
use resilience::{Classify, Rejection, RejectionKind, Verdict, resilient};

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Transparent(RedisError);

#[track_caller]
fn assert_verdict<T: std::fmt::Debug>(result: RedisResult<T>, verdict: Verdict) {
    let error = result.unwrap_err();
    let in_anyhow = anyhow::Error::from(error.clone()).context("caching").classify();
    let in_box = Box::<dyn Error>::from(error.clone()).classify();
    assert_eq!([error.classify(), in_anyhow, in_box], [verdict; 3], "{error}");
    assert_eq!(error.describe(), Some(error.to_string()));
}

fn reply(line: &str) -> RedisResult<redis::Value> {
    redis::parse_redis_value(format!("-{line}\r\n").as_bytes())?.extract_error()
}

#[test]
fn replies_of_a_cluster_or_a_busy_server_are_retried_and_a_bad_address_is_not() {
    for line in ["LOADING wait", "BUSY a script runs", "CLUSTERDOWN down", "MASTERDOWN down"] {
        assert_verdict(reply(line), Verdict::transient());
    }
    for line in ["TRYAGAIN later", "MOVED 1 127.0.0.1:1", "ASK 1 127.0.0.1:1"] {
        assert_verdict(reply(line), Verdict::conflict());
    }
    assert_verdict(Client::open("no address"), Verdict::permanent().not_sent());
    let hidden = Transparent(reply("WRONGTYPE not a list").unwrap_err());
    assert_eq!(anyhow::Error::from(hidden).classify(), Verdict::permanent());
}

#[test]
#[ignore = "needs redis-server"]
fn a_real_server_s_errors_have_their_verdicts() {
    let mut server = Server::start();
    let client = Client::open(server.url()).unwrap();
    let connection = &mut client.get_connection().unwrap();
    let command = |line: &str| {
        let mut command = redis::Cmd::new();
        command.arg(line.split(' ').collect::<Vec<_>>());
        command
    };
    command("SET text a").exec(connection).unwrap();
    for line in ["LPUSH text a", "INCR text", "NONSENSE", "EVALSHA 0 0", "AUTH nobody wrong"] {
        assert_verdict(command(line).exec(connection), Verdict::permanent());
    }
    assert_verdict(command("GET missing").query::<String>(connection), Verdict::permanent());
    assert_verdict(redis::pipe().get("text").lpush("text", 1).exec(connection), Verdict::permanent());

    for (trouble, mend, verdict) in [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", Verdict::fatal()),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", Verdict::transient()),
        (&format!("REPLICAOF 127.0.0.1 {}", Server::free_port()), "REPLICAOF NO ONE", Verdict::transient()),
    ] {
        command(trouble).exec(connection).unwrap();
        assert_verdict(command("SET text b").exec(connection), verdict);
        assert_verdict(redis::pipe().set("text", 1).exec(connection), verdict);
        assert_verdict(redis::pipe().atomic().set("text", 1).exec(connection), verdict);
        command(mend).exec(connection).unwrap();
    }
    command("CONFIG SET maxclients 1").exec(connection).unwrap();
    assert_verdict(client.get_connection().and_then(|mut one| command("PING").exec(&mut one)), Verdict::transient());

    server.kill();
    assert_verdict(command("PING").exec(connection), Verdict::transient());
    // Equal to the plain verdict, so not `not_sent`: the body may have written before it.
    assert_verdict(client.get_connection().map(drop), Verdict::transient());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn wrong_types_leave_a_cache_s_circuit_closed_and_an_outage_opens_it() {
    #[resilient(circuit(name = "cache", consecutive_failures = 3))]
    async fn read(connection: &mut MultiplexedConnection) -> RedisResult<String> {
        redis::cmd("GET").arg("list").query_async(connection).await
    }
    let mut server = Server::start();
    server.query::<()>(&["LPUSH", "list", "a"]);
    let connection = &mut Client::open(server.url()).unwrap().get_multiplexed_async_connection().await.unwrap();
    for _ in 0..20 {
        assert_eq!(read(connection).await.unwrap_err().code(), Some("WRONGTYPE"));
    }
    server.kill();
    for _ in 0..3 {
        assert_eq!(Rejection::find(&read(connection).await.unwrap_err()), None);
    }
    let refused = read(connection).await.unwrap_err();
    assert_eq!(Rejection::find(&refused).unwrap().kind(), RejectionKind::CircuitOpen);
    assert!(!refused.classify().is_retryable());
}

#[test]
fn a_failures_kind_is_a_known_reply_or_what_became_of_the_connection() {
    let kind = |error: RedisError| error.classify().kind();
    assert_eq!(kind(reply("LOADING wait").unwrap_err()), Some("Redis LOADING"));
    assert_eq!(kind(reply("ALICE has no credit").unwrap_err()), None);
    assert_eq!(kind(std::io::Error::from(std::io::ErrorKind::TimedOut).into()), Some("timeout"));
}
