//! A `redis-server` on a free loopback port, which ends with its handle.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use redis::FromRedisValue;
use tempfile::TempDir;

pub struct Server {
    process: Option<Child>,
    port: u16,
    options: Vec<String>,
    directory: TempDir,
}

/// What a server has done.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub scripts: f64,
    /// With those of the scripts.
    pub commands: f64,
    pub bytes: f64,
    /// In seconds.
    pub cpu: f64,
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

    /// A Sentinel that knows the server as `main`.
    pub fn sentinel_of(primary: &Self) -> Self {
        let watch = format!("monitor main 127.0.0.1 {} 1", primary.port);
        Self::with_options(&["--sentinel"].into_iter().chain(watch.split(' ')).collect::<Vec<_>>())
    }

    /// Two nodes, each with half of the slots.
    pub async fn cluster() -> [Self; 2] {
        let buses = [(); 2].map(|()| Self::free_port().to_string());
        let nodes =
            buses.each_ref().map(|bus| Self::with_options(&["--cluster-enabled", "yes", "--cluster-port", bus]));
        nodes[0].query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "8191"]);
        nodes[1].query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "8192", "16383"]);
        nodes[0].query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &nodes[1].port.to_string(), &buses[1]]);
        let is_up = |node: &Self| node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok");
        crate::until("the cluster is up", || nodes.iter().all(is_up)).await;
        nodes
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn free_port() -> u16 {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
    }

    /// Whether it came up. Its own log says so, since whoever answers on the port could be someone else.
    fn launch(&mut self) -> bool {
        let log = self.directory.path().join("log");
        std::fs::write(&log, "").unwrap();
        // A Sentinel needs a file to write to.
        let file = self.directory.path().join("redis.conf");
        std::fs::write(&file, "").unwrap();
        let process = Command::new("redis-server")
            .arg(file)
            .args(["--bind", "127.0.0.1", "--port", &self.port.to_string(), "--save", "", "--logfile", "log"])
            .args(&self.options)
            .current_dir(&self.directory)
            .stdout(Stdio::null())
            .spawn();
        let process = self.process.insert(process.expect("redis-server is installed"));
        while process.try_wait().unwrap().is_none() {
            let log = std::fs::read_to_string(&log).unwrap();
            if log.contains("Ready to accept connections") || log.contains("+monitor") {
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
        scripts_in(&self.query(&["INFO", "commandstats"]))
    }

    /// For each second of the coming time. The questions that it takes are left out.
    pub async fn work_over(&self, length: Duration) -> Work {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let mut read = || {
            let text: String =
                redis::cmd("INFO").arg(&["stats", "cpu", "commandstats"]).query(&mut connection).unwrap();
            let info = redis::InfoDict::new(&text);
            let sum = |names: &[&str]| names.iter().map(|name| info.get::<f64>(name).unwrap()).sum::<f64>();
            let bytes = sum(&["total_net_input_bytes", "total_net_output_bytes"]);
            let figures = [
                scripts_in(&info) as f64,
                sum(&["total_commands_processed"]),
                bytes,
                sum(&["used_cpu_user", "used_cpu_sys"]),
            ];
            (figures, text.len() as f64, Instant::now())
        };
        let (before, answer, start) = read();
        tokio::time::sleep(length).await;
        let (after, _, end) = read();
        let own = [0.0, 1.0, answer, 0.0];
        let [scripts, commands, bytes, cpu] =
            std::array::from_fn(|n| (after[n] - before[n] - own[n]) / (end - start).as_secs_f64());
        Work { scripts, commands, bytes, cpu }
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// On the same port, with nothing stored but what `SAVE` has written.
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

fn scripts_in(info: &redis::InfoDict) -> u64 {
    info.get::<String>("cmdstat_evalsha").map_or(0, |line| line.split(['=', ',']).nth(1).unwrap().parse().unwrap())
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
