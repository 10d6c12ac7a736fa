//! `--admin`, and `--redis`, which decides how far an operator's changes reach.

use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::Command;

use crate::harness::{Gateway, PATIENCE, command, write_policy};

/// An address that is ours, and that refuses connections.
fn nowhere() -> SocketAddr {
    static SOCKET: LazyLock<TcpSocket> = LazyLock::new(|| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        socket
    });
    SOCKET.local_addr().unwrap()
}

struct Operator {
    gateway: Gateway,
    dashboard: String,
    token: String,
}

impl Operator {
    async fn of_shop(policy: &str, arguments: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let mut command = command(&["--admin", "127.0.0.1:0", "--upstream", &format!("shop=http://{}", nowhere())]);
        command.arg("--config").arg(write_policy(&directory, policy)).args(arguments);
        let mut gateway = Gateway::start(command.env("GATEWAY_ADMIN_TOKEN", "sesame"), directory).await;
        Self { dashboard: printed(&mut gateway, "dashboard on ").await, token: "sesame".to_owned(), gateway }
    }

    async fn of_demo() -> Self {
        let mut gateway = Gateway::demo().await;
        let dashboard = printed(&mut gateway, "dashboard on ").await;
        Self { dashboard, token: printed(&mut gateway, "admin token: ").await, gateway }
    }

    async fn send(&self, request: reqwest::RequestBuilder) -> Value {
        let response = request.bearer_auth(&self.token).send().await.unwrap().error_for_status().unwrap();
        serde_json::from_str(&response.text().await.unwrap()).unwrap()
    }

    async fn force_open(&self) -> Value {
        let request = self.gateway.client.post(format!("{}/circuits/shop/force", self.dashboard));
        self.send(request.header("content-type", "application/json").body(r#"{"state": "open"}"#)).await
    }

    async fn wait_until(&self, holds: impl Fn(&Value) -> bool) {
        let seen = async {
            while !holds(&self.send(self.gateway.client.get(format!("{}/snapshot", self.dashboard))).await) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(PATIENCE, seen).await.unwrap();
    }
}

async fn printed(gateway: &mut Gateway, start: &str) -> String {
    gateway.output.next_line().await.unwrap().unwrap().strip_prefix(start).unwrap().to_owned()
}

#[tokio::test]
async fn a_force_with_the_given_token_stops_requests_and_that_token_is_not_printed() {
    let mut operator = Operator::of_shop("circuit = {}", &[]).await;
    let anonymous = operator.gateway.client.get(format!("{}/circuits", operator.dashboard)).send().await;
    assert_eq!(anonymous.unwrap().status(), 401);
    assert_eq!(operator.gateway.get("/circuits").await.status(), 404);

    assert_eq!(operator.force_open().await["scope"], "instance");
    assert_eq!(operator.gateway.get("/shop").await.headers()["x-circuit-breaker"], "open");
    operator.gateway.process.kill().await.unwrap();
    assert_eq!(operator.gateway.output.next_line().await.unwrap(), None);
}

#[tokio::test]
async fn without_upstreams_it_has_a_random_token_and_traffic_of_its_own() {
    let (first, second) = (Operator::of_demo().await, Operator::of_demo().await);
    assert!(first.token.len() == 32 && first.token != second.token);
    first.wait_until(|snapshot| snapshot["policies"][0]["succeeded"].as_u64() > Some(0)).await;
}

#[tokio::test]
async fn an_empty_token_and_bad_fleet_arguments_are_refused_with_their_cause() {
    for (arguments, cause) in [
        (&["--admin", "127.0.0.1:0"][..], "the admin token is empty"),
        (&["--instances", "3"], "--redis"),
        (&["--redis", &format!("redis://{}", nowhere()), "--instances", "0"], "at least 1"),
        (&["--redis", &format!("http://:hunter2@{}", nowhere())], "Redis URL"),
    ] {
        let output = command(arguments).env("GATEWAY_ADMIN_TOKEN", "").output().await.unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && complaint.contains(cause) && !complaint.contains("hunter2"), "{complaint}");
    }
}

#[tokio::test]
async fn without_word_from_redis_a_gateway_takes_its_part_of_a_quota() {
    let redis = format!("redis://{}", nowhere());
    for (instances, part) in [(&[][..], 60.0), (&["--instances", "4"], 30.0)] {
        let policy = "rate_limit = { rate = 120, per = '1h', shared = true }";
        let operator = Operator::of_shop(policy, &[&["--redis", &redis], instances].concat()).await;
        let snapshot = operator.send(operator.gateway.client.get(format!("{}/snapshot", operator.dashboard))).await;
        assert_eq!(snapshot["rate_limits"][0]["tokens"].as_f64().unwrap().round(), part);
        assert_eq!(snapshot["redis_reachable"], false);
    }
}

#[cfg(unix)]
#[tokio::test]
#[ignore = "needs redis-server: run .ci/with-redis"]
async fn a_force_on_one_gateway_reaches_another_through_redis() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("redis");
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).stdout(Stdio::null());
    let _server = server.kill_on_drop(true).spawn().unwrap();

    let arguments = ["--redis", &format!("redis+unix://{}", socket.display())];
    let start = || Operator::of_shop("circuit = { shared = true }", &arguments);
    let (here, there) = (start().await, start().await);
    here.wait_until(|snapshot| snapshot["circuits"][0]["in_sync"] == true).await;
    assert_eq!(here.force_open().await["scope"], "fleet");
    there.wait_until(|snapshot| snapshot["circuits"][0]["force"]["seconds_left"].as_f64() > Some(600.0)).await;
    assert_eq!(there.gateway.get("/shop").await.headers()["x-circuit-breaker"], "open");
}
