//! A `redis-server` on a free loopback port, which ends with its handle.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use redis::FromRedisValue;
use tempfile::TempDir;

pub struct Server {
    process: Option<Child>,
    port: u16,
    options: Vec<String>,
    directory: TempDir,
}

impl Server {
    pub fn start() -> Self {
        Self::with_options(&[])
    }

    pub fn with_options(options: &[&str]) -> Self {
        let options = options.iter().map(|&option| option.to_owned()).collect();
        let mut server = Self { process: None, port: 0, options, directory: TempDir::new().unwrap() };
        // Another test may take the port before the server does.
        for _ in 0..10 {
            server.port = Self::free_port();
            if server.launch() {
                return server;
            }
        }
        panic!("redis-server does not start");
    }

    pub fn free_port() -> u16 {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
    }

    /// Whether it came up. Its own log says so, since whoever answers on the port could be someone else.
    fn launch(&mut self) -> bool {
        let log = self.directory.path().join("log");
        std::fs::write(&log, "").unwrap();
        let process = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &self.port.to_string(), "--save", "", "--logfile", "log"])
            .args(&self.options)
            .current_dir(&self.directory)
            .stdout(Stdio::null())
            .spawn();
        let process = self.process.insert(process.expect("redis-server is installed"));
        while process.try_wait().unwrap().is_none() {
            if std::fs::read_to_string(&log).unwrap().contains("Ready to accept connections") {
                return true;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    }

    /// A figure from `INFO`.
    pub fn figure(&self, name: &str) -> f64 {
        self.query::<redis::InfoDict>(&["INFO"]).get(name).unwrap()
    }

    /// The scripts that it has run.
    pub fn exchanges(&self) -> u64 {
        let line: Option<String> = self.query::<redis::InfoDict>(&["INFO", "commandstats"]).get("cmdstat_evalsha");
        line.map_or(0, |line| line.split(['=', ',']).nth(1).unwrap().parse().unwrap())
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// On the same port, with nothing stored.
    pub fn restart(&mut self) {
        self.kill();
        assert!((0..10).any(|_| self.launch()), "redis-server does not start again");
    }

    pub fn freeze(&self) {
        self.signal("STOP");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    fn signal(&self, signal: &str) {
        let id = self.process.as_ref().unwrap().id();
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {id}")]).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
