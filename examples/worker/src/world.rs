//! Stand-ins for a job queue and a mail server.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job(pub u32);

pub struct Queue(Mutex<Range<u32>>);

impl Queue {
    pub fn of(jobs: u32) -> Self {
        Self(Mutex::new(0..jobs))
    }

    pub fn take(&self) -> Option<Job> {
        self.0.lock().unwrap().next().map(Job)
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

pub struct MailServer {
    started: Instant,
    outage: Range<Duration>,
    delivered: Mutex<Vec<Job>>,
    failed: AtomicU32,
}

impl MailServer {
    pub fn down_during(outage: Range<Duration>) -> Self {
        Self { started: Instant::now(), outage, delivered: Mutex::default(), failed: AtomicU32::new(0) }
    }

    pub fn is_up(&self) -> bool {
        !self.outage.contains(&self.started.elapsed())
    }

    pub async fn send(&self, job: Job) -> io::Result<()> {
        sleep(Duration::from_millis(15)).await;
        if !self.is_up() {
            self.failed.fetch_add(1, SeqCst);
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        self.delivered.lock().unwrap().push(job);
        Ok(())
    }

    pub fn delivered(&self) -> Vec<Job> {
        self.delivered.lock().unwrap().clone()
    }

    pub fn failed(&self) -> u32 {
        self.failed.load(SeqCst)
    }
}
