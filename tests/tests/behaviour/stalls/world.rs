//! A dependency that can hang, and the traffic that it gets.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use resilience::telemetry::Status;
use resilience::{Bulkhead, Cause, Circuit, CircuitState, Event, Policy, PolicyBuilder, Retry};
use tests::{Call, OnDrop, Outcome, Recorder, Subject, let_tasks_run, ms, secs};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

pub const QUICK: Duration = ms(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Up,
    /// Requests are answered once it is up again.
    Frozen,
    /// Requests are never answered.
    Losing,
}

#[derive(Clone)]
pub struct Dependency {
    latency: Duration,
    condition: watch::Sender<Condition>,
    running: Arc<AtomicUsize>,
    peak: Arc<AtomicUsize>,
}

impl Dependency {
    pub fn new(latency: Duration) -> Self {
        Self { latency, condition: watch::Sender::new(Condition::Up), running: Arc::default(), peak: Arc::default() }
    }

    /// One that has answered some of the subject's calls.
    pub async fn known_to(subject: &Subject, latency: Duration) -> Self {
        let dependency = Self::new(latency);
        for _ in 0..20 {
            assert_eq!(dependency.call(subject).await, Ok(()));
        }
        dependency
    }

    pub fn set(&self, condition: Condition) {
        self.condition.send_replace(condition);
    }

    pub async fn request(self) -> Outcome {
        self.peak.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        let _running = OnDrop(|| _ = self.running.fetch_sub(1, SeqCst));
        let condition = *self.condition.borrow();
        match condition {
            Condition::Up => {}
            Condition::Frozen => drop(self.condition.subscribe().wait_for(|now| *now == Condition::Up).await),
            Condition::Losing => pending().await,
        }
        if !self.latency.is_zero() {
            sleep(self.latency).await;
        }
        Ok(())
    }

    pub fn call(&self, subject: &Subject) -> Call {
        let dependency = self.clone();
        subject.run(move || dependency.clone().request())
    }

    /// The most requests whose futures have existed at once.
    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}

/// The calls of one stretch of traffic. They go on after it.
#[derive(Default)]
pub struct Tally {
    pub offered: usize,
    served: Arc<AtomicUsize>,
}

impl Tally {
    /// The calls that have not succeeded, once those that are under way have had a few seconds.
    pub async fn unserved(&self) -> usize {
        sleep(secs(3)).await;
        self.offered - self.served.load(SeqCst)
    }
}

/// Starts `rate` calls a second, evenly and each in its own task, for this long.
pub async fn offer<F>(rate: u32, length: Duration, mut call: impl FnMut() -> F) -> Tally
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let (began, mut tally) = (Instant::now(), Tally::default());
    for due in (0..).map(|index| secs(index) / rate).take_while(|due| *due < length) {
        if began.elapsed() < due {
            sleep_until(began + due).await;
        }
        let (call, served) = (call(), tally.served.clone());
        tokio::spawn(async move { served.fetch_add(call.await.is_ok().into(), SeqCst) });
        tally.offered += 1;
    }
    sleep_until(began + length).await;
    tally
}

/// Calls under another circuit, as a service has. They wake the attempts that wait, and tell their circuit nothing.
pub fn keep_busy(subject: &Subject) {
    let other = Subject::built(Policy::builder("other").circuit(Circuit::new()), &subject.registry);
    tokio::spawn(async move {
        while other.slow(ms(200), Ok(())).await.is_ok() {
            other.events.take();
        }
    });
}

/// Calls that each take a set time at every attempt.
#[derive(Clone, Default)]
pub struct Jobs {
    runs: Arc<AtomicU32>,
    outcomes: Recorder<JoinHandle<Outcome>>,
}

/// What became of some [`Jobs`].
#[derive(Debug, Default, PartialEq)]
pub struct Harm {
    pub lost: usize,
    pub rerun: u32,
}

pub const NO_HARM: Harm = Harm { lost: 0, rerun: 0 };

impl Jobs {
    pub fn call(&self, subject: &Subject, length: Duration) -> Call {
        let reruns = self.runs.clone();
        subject.run(move || {
            reruns.fetch_add((tests::attempt() > 1).into(), SeqCst);
            async move {
                sleep(length).await;
                Ok(())
            }
        })
    }

    pub fn start(&self, subject: &Subject, count: usize, length: Duration) {
        (0..count).for_each(|_| self.outcomes.push(tokio::spawn(self.call(subject, length))));
    }

    /// Waits for the jobs that have been started.
    pub async fn harm(&self) -> Harm {
        let outcomes = join_all(self.outcomes.take()).await;
        let lost = outcomes.into_iter().filter(|outcome| !matches!(outcome, Ok(Ok(())))).count();
        Harm { lost, rerun: self.runs.load(SeqCst) }
    }
}

/// The README's options, with this bulkhead.
pub fn guarded(builder: PolicyBuilder, bulkhead: Bulkhead) -> PolicyBuilder {
    builder.circuit(Circuit::new()).retry(Retry::new()).bulkhead(bulkhead)
}

pub async fn start_all(count: usize, mut call: impl FnMut() -> Call) -> Vec<JoinHandle<Outcome>> {
    let tasks = Vec::from_iter((0..count).map(|_| tokio::spawn(call())));
    let_tasks_run().await;
    tasks
}

pub fn ended<T>(tasks: &[JoinHandle<T>]) -> usize {
    tasks.iter().filter(|task| task.is_finished()).count()
}

pub fn health(subject: &Subject) -> Status {
    subject.registry.health().status
}

/// Why a closed circuit has opened, since the events were last taken.
pub fn openings(subject: &Subject) -> Vec<Cause> {
    let cause = |event| match event {
        Event::StateChanged { from: CircuitState::Closed, cause, .. } => Some(cause),
        _ => None,
    };
    subject.events.take().into_iter().filter_map(cause).collect()
}

/// Asserts that this many calls can run at once, after a moment for stalled attempts to make way.
pub async fn assert_slots_usable(subject: &Subject, slots: u32) {
    let busy = || subject.slow(secs(1), Ok(()));
    offer(slots, secs(10), busy).await;
    sleep(secs(15)).await;
    let (calls, took) = tests::timed(join_all((0..slots).map(|_| busy()))).await;
    assert_eq!((calls.iter().flatten().count(), took), (slots as usize, secs(1)));
}
