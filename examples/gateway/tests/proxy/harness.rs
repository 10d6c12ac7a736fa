//! The real binary, in front of a real server.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use axum::Router;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

/// Only so that a fault fails a test, and does not hang it.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Gateway {
    pub address: SocketAddr,
    pub process: Child,
    pub client: reqwest::Client,
    pub output: Lines<BufReader<ChildStdout>>,
    log: Lines<BufReader<ChildStderr>>,
    directory: TempDir,
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gateway"));
    command.args(["--listen", "127.0.0.1:0"]).args(arguments).env_remove("GATEWAY_ADMIN_TOKEN").kill_on_drop(true);
    command
}

impl Gateway {
    pub async fn demo() -> Self {
        Self::start(&mut command(&[]), TempDir::new().unwrap()).await
    }

    /// The service `shop` is `upstream` under `/base`, with these options.
    pub async fn before(upstream: Router, policy: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, upstream).into_future());
        Self::before_address(address, policy).await
    }

    pub async fn before_address(upstream: SocketAddr, policy: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let config = write_policy(&directory, policy);
        let upstream = format!("shop=http://{upstream}/base/");
        Self::start(&mut command(&["--config", config.to_str().unwrap(), "--upstream", &upstream]), directory).await
    }

    pub async fn start(command: &mut Command, directory: TempDir) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        let address = loop {
            let Some(line) = output.next_line().await.unwrap() else { panic!("{:?}", log.next_line().await) };
            if let Some(address) = line.strip_prefix("listening on http://") {
                break address.parse().unwrap();
            }
        };
        let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        Self { address, process, client: client.timeout(PATIENCE).build().unwrap(), output, log, directory }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.client.get(self.url(path)).send().await.unwrap()
    }

    /// Sends a request exactly as it is written, but for the line ends. The answer is in lower case.
    pub async fn raw(&self, head: &str, body: &str) -> String {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        let request = format!("{head}\nHost: gateway\nConnection: close\n\n{body}").replace('\n', "\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        tokio::time::timeout(PATIENCE, stream.read_to_string(&mut answer)).await.unwrap().unwrap();
        answer.to_lowercase()
    }

    pub fn edit_policy(&self, policy: &str) {
        write_policy(&self.directory, policy);
    }

    pub async fn wait_for_log(&mut self, words: &str) {
        let found = async { while !self.log.next_line().await.unwrap().unwrap().contains(words) {} };
        tokio::time::timeout(PATIENCE, found).await.unwrap();
    }
}

pub fn write_policy(directory: &TempDir, policy: &str) -> PathBuf {
    let path = directory.path().join("policies.toml");
    std::fs::write(&path, format!("[policies.shop]\n{policy}")).unwrap();
    path
}
