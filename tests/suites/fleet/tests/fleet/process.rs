//! Instances in processes of their own.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

use fleet_tests::{Admitted, Server, until};

pub struct Process {
    child: Child,
    seen: Arc<Mutex<Seen>>,
}

/// What it has printed so far.
#[derive(Default)]
pub struct Seen {
    pub calls: Vec<Admitted>,
    pub state: String,
    pub in_sync: bool,
}

impl Process {
    pub fn start(server: &Server, expected: usize, file: &str, calls_per_second: f64) -> Self {
        Self::start_as(Command::new(env!("CARGO_BIN_EXE_instance")), &server.url(), expected, file, calls_per_second)
    }

    pub fn start_as(mut command: Command, url: &str, expected: usize, file: &str, calls_per_second: f64) -> Self {
        let mut child = command
            .args([url, &expected.to_string(), file, &calls_per_second.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, seen) = (BufReader::new(child.stdout.take().unwrap()), Arc::<Mutex<Seen>>::default());
        let written = seen.clone();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                let mut seen = written.lock().unwrap();
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["call", before, after] => {
                        seen.calls.push(Admitted { during: before.parse().unwrap()..after.parse().unwrap(), cost: 1 });
                    }
                    ["state", state] => state.clone_into(&mut seen.state),
                    ["sync", in_sync] => seen.in_sync = in_sync == "true",
                    _ => panic!("an instance printed {line:?}"),
                }
            }
        });
        Self { child, seen }
    }

    /// One for each load, in calls a second, once all are in sync.
    pub async fn fleet(server: &Server, file: &str, loads: &[f64]) -> Vec<Self> {
        let fleet: Vec<Self> = loads.iter().map(|load| Self::start(server, loads.len(), file, *load)).collect();
        until("all are in sync", || fleet.iter().all(|process| process.seen().in_sync)).await;
        fleet
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    /// `ok`, `fail` or `hang`.
    pub fn end_calls_with(&self, ending: &str) {
        self.tell(ending);
    }

    /// One of those, `force` or `reset`.
    pub fn tell(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn calls_of(fleet: &[Process]) -> Vec<Admitted> {
    fleet.iter().flat_map(|process| process.seen().calls.clone()).collect()
}

pub fn all_in(fleet: &[Process], state: &str) -> bool {
    fleet.iter().all(|process| process.seen().state == state)
}
