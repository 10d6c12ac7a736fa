//! What the tests share: the [`Subject`], an error of every verdict, calls that end on command, and recorders.

mod load;
mod script;
pub mod subject;
pub mod ways;

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use resilience::{Classify, Config, Event, Policy, Registry, Rejection, RejectionKind, Verdict};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::DefaultGuard;
use tracing::{Dispatch, Level};

pub use crate::load::{Load, Server};
pub use crate::script::{HANG, Script};
pub use crate::subject::{Call, Subject};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const HOUR: Duration = secs(3_600);

/// An error that carries its verdict.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the dependency failed")]
    Judged(Verdict),
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

pub const TRANSIENT: Fault = Fault::Judged(Verdict::transient());
pub const PERMANENT: Fault = Fault::Judged(Verdict::permanent());
pub const FATAL: Fault = Fault::Judged(Verdict::fatal());
pub const CONFLICT: Fault = Fault::Judged(Verdict::conflict());

/// A transient fault with the server's hint.
pub const fn hinted(hint: Duration) -> Fault {
    Fault::Judged(Verdict::transient().retry_after(hint))
}

impl Classify for Fault {
    fn classify(&self) -> Verdict {
        match self {
            Self::Judged(verdict) => *verdict,
            Self::Rejected(rejection) => rejection.classify(),
        }
    }
}

pub type Outcome = Result<(), Fault>;

#[track_caller]
pub fn rejection<T: std::fmt::Debug>(result: Result<T, Fault>) -> Rejection {
    match result {
        Err(Fault::Rejected(rejection)) => rejection,
        other => panic!("expected a rejection, got {other:?}"),
    }
}

#[track_caller]
pub fn kind<T: std::fmt::Debug>(result: Result<T, Fault>) -> RejectionKind {
    rejection(result).kind()
}

/// A call each of whose attempts ends at once with `outcome`.
pub async fn call(policy: &Policy, outcome: Outcome) -> Outcome {
    policy.run(|| std::future::ready(outcome.clone())).await
}

/// `count` such calls, one after the other.
pub async fn calls(policy: &Policy, count: usize, outcome: Outcome) {
    for _ in 0..count {
        let _ = call(policy, outcome.clone()).await;
    }
}

pub fn attempt() -> u32 {
    resilience::attempt().expect("a body runs in an attempt")
}

/// A future's output, and the time that it took.
pub async fn timed<F: Future>(future: F) -> (F::Output, Duration) {
    let start = tokio::time::Instant::now();
    (future.await, start.elapsed())
}

pub async fn panics() -> Outcome {
    panic!("the body panics")
}

/// Runs its closure when it is dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[track_caller]
pub fn apply(registry: &Registry, toml: &str) {
    registry.apply(Config::from_toml(toml).unwrap()).unwrap();
}

/// Lets the other tasks of a current-thread runtime run until they wait, without moving a paused clock.
pub async fn let_tasks_run() {
    for _ in 0..16 {
        tokio::task::yield_now().await;
    }
}

/// A single-attempt call in a task of its own, whose body ends when told to.
pub struct Parked {
    started: oneshot::Receiver<()>,
    outcome: oneshot::Sender<Outcome>,
    task: JoinHandle<Outcome>,
}

impl Parked {
    /// Returns once the call is running, queued or refused.
    pub async fn new(policy: &Policy) -> Self {
        Self::under(|body| policy.run_once(body)).await
    }

    /// As [`new`](Self::new), for a call that `protect` makes of the body.
    pub async fn under<F>(protect: impl FnOnce(BoxFuture<'static, Outcome>) -> F) -> Self
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let ((start, started), (outcome, told)) = (oneshot::channel(), oneshot::channel());
        let task = tokio::spawn(protect(Box::pin(async {
            let _ = start.send(());
            told.await.unwrap_or(Ok(()))
        })));
        let_tasks_run().await;
        Self { started, outcome, task }
    }

    /// Whether its body has started.
    pub fn has_started(&self) -> bool {
        !self.started.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// What the caller gets, where the body returns `outcome` if it runs.
    pub async fn finish(self, outcome: Outcome) -> Outcome {
        let _ = self.outcome.send(outcome);
        let result = self.task.await.unwrap();
        let_tasks_run().await;
        result
    }

    /// Drops the call's future.
    pub async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
        let_tasks_run().await;
    }
}

/// A list that tasks and listeners add to.
#[derive(Debug)]
pub struct Recorder<T>(Arc<Mutex<Vec<T>>>);

impl<T> Recorder<T> {
    pub fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    /// What was added since the last time.
    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T> Default for Recorder<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Recorder<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub fn record_events(registry: &Registry) -> Recorder<Event> {
    let events = Recorder::default();
    let listener = events.clone();
    registry.on_event(move |event| listener.push(event.clone()));
    events
}

impl io::Write for Recorder<String> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Records this thread's log lines up to `level`, while the guard lives.
pub fn record_logs(level: Level) -> (Recorder<String>, DefaultGuard) {
    // While there is only one subscriber, the first thread to reach a log line decides for all whether it is wanted.
    static SECOND: OnceLock<Dispatch> = OnceLock::new();
    SECOND.get_or_init(|| tracing_subscriber::fmt().with_max_level(LevelFilter::OFF).into());
    let lines = Recorder::default();
    let writer = lines.clone();
    let subscriber = tracing_subscriber::fmt().with_max_level(level).without_time().with_ansi(false);
    (lines, tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish()))
}
