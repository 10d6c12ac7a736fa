//! The callers: they arrive at random, whether or not earlier calls have ended.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use resilience::{CircuitState, Event, Policy, PolicyBuilder, Registry, Rejection, RejectionKind};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::record::{Record, Second};
use crate::server::{Reply, Server, Shape, Stage};

/// How calls are made.
#[derive(Clone, Debug)]
pub enum Client {
    /// One attempt.
    NoPolicy,
    /// Up to three retries, 100 ms apart.
    RetryLoop,
    /// This many processes, each with its own copy of the policy, which take the calls in turn.
    Resilience(Box<PolicyBuilder>, usize),
}

/// Everything about a run but its client.
#[derive(Clone, Debug)]
pub struct World {
    /// Decides the arrivals, the server's luck and the policy's jitter.
    pub seed: u64,
    /// Every client's limit on one attempt.
    pub timeout: Duration,
    /// What happens, in order. There is at least one.
    pub stages: Vec<Stage>,
}

impl World {
    /// The seconds during which calls arrive.
    pub fn length(&self) -> usize {
        self.stages.last().map_or(0, |stage| stage.until)
    }

    /// Runs until every call has ended.
    pub fn run(&self, client: &Client) -> Record {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime without I/O needs nothing of the system").block_on(self.drive(client))
    }

    async fn drive(&self, client: &Client) -> Record {
        let mut rng = Rng::with_seed(self.seed);
        let record = Record { seconds: vec![Second::default(); self.length()], openings: 0 };
        let server = Mutex::new(Server::new(&self.stages, rng.fork()));
        let run = Arc::new(Run { began: Instant::now(), timeout: self.timeout, server, record: Mutex::new(record) });
        let mut jitter = rng.fork();
        let processes: Vec<(Registry, Policy)> = match client {
            Client::Resilience(policy, count) => (0..*count).map(|_| run.process(policy, jitter.u64(..))).collect(),
            _ => Vec::new(),
        };
        let retries = if matches!(client, Client::RetryLoop) { 3 } else { 0 };

        let mut policies = processes.iter().map(|(_, policy)| policy).cycle();
        let mut calls = JoinSet::new();
        for second in 0..self.length() {
            let start = Duration::from_secs(second as u64);
            run.wait_until(start).await;
            let bulkheads = processes.iter().flat_map(|(registry, _)| registry.snapshot().bulkheads);
            let limit = bulkheads.map(|bulkhead| bulkhead.limit).sum();
            run.record().seconds[second].limit = limit;

            let rate = Stage::at(&self.stages, start).rate;
            let mut offset = Shape::Exponential.draw(&mut rng) / rate;
            while offset < 1.0 {
                run.wait_until(start + Duration::from_secs_f64(offset)).await;
                calls.spawn(run.clone().call(second, policies.next().cloned(), retries));
                offset += Shape::Exponential.draw(&mut rng) / rate;
            }
            while let Some(ended) = calls.try_join_next() {
                ended.expect("no call panics");
            }
        }
        calls.join_all().await;
        run.record().clone()
    }
}

/// What the calls of a run share.
struct Run {
    began: Instant,
    timeout: Duration,
    server: Mutex<Server>,
    record: Mutex<Record>,
}

impl Run {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("no call panics")
    }

    async fn wait_until(&self, time: Duration) {
        if time > self.began.elapsed() {
            sleep_until(self.began + time).await;
        }
    }

    fn process(self: &Arc<Self>, policy: &PolicyBuilder, seed: u64) -> (Registry, Policy) {
        let (registry, run) = (Registry::seeded(seed), self.clone());
        registry.on_event(move |event| {
            if matches!(event, Event::StateChanged { to: CircuitState::Open, .. }) {
                run.record().openings += 1;
            }
        });
        let policy = policy.clone().timeout(self.timeout).build_in(&registry).expect("the scenario's policy is valid");
        (registry, policy)
    }

    async fn call(self: Arc<Self>, second: usize, policy: Option<Policy>, retries: u32) {
        let arrived = Instant::now();
        let result = match policy {
            Some(policy) => policy.run(|| self.attempt()).await,
            None => self.by_hand(retries).await,
        };
        let second = &mut self.record().seconds[second];
        second.offered += 1;
        match result {
            Ok(()) => second.latencies.push(arrived.elapsed().as_secs_f32() * 1e3),
            Err(error) => {
                let kind = Rejection::find(&error).map(|rejection| rejection.kind());
                second.shed += usize::from(kind == Some(RejectionKind::BulkheadFull));
            }
        }
    }

    async fn by_hand(&self, retries: u32) -> io::Result<()> {
        for _ in 0..retries {
            if let Ok(Ok(())) = timeout(self.timeout, self.attempt()).await {
                return Ok(());
            }
            sleep(Duration::from_millis(100)).await;
        }
        timeout(self.timeout, self.attempt()).await?
    }

    async fn attempt(&self) -> io::Result<()> {
        let now = self.began.elapsed();
        if let Some(second) = self.record().seconds.get_mut(now.as_secs() as usize) {
            second.attempts += 1;
        }
        let reply = self.server.lock().expect("no call panics").request(now);
        match reply {
            Reply::At(end) => self.wait_until(end).await,
            Reply::Error => {
                sleep(Duration::from_millis(1)).await;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            Reply::Silence => std::future::pending().await,
        }
        Ok(())
    }
}
