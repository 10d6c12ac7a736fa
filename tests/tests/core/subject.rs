//! One test, run twice: on an annotated function, and on a policy that the builder makes of the same options.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use resilience::report::{CircuitSnapshot, PolicySnapshot};
use resilience::{Backoff, CircuitHandle, CircuitState, Counts, Event, PolicyBuilder, Registry};
use tests::{Outcome, Parked, Recorder, record_events};

/// Makes the tests `attribute` and `builder` of each function. `#[policy(..)]` takes the attribute's options.
macro_rules! both {
    ($(
        #[policy($($word:ident $(($($option:ident = $value:tt),*))? $(= $direct:tt)?),*)]
        async fn $test:ident($subject:ident: $type:ty) $body:block
    )*) => {$(
        async fn $test($subject: $type) $body

        mod $test {
            use $crate::subject::{Body, Subject};

            #[resilience::resilient($($word $(($($option = $value),*))? $(= $direct)?),*)]
            async fn protected(body: Body) -> tests::Outcome {
                body().await
            }

            const NAME: &str = concat!(module_path!(), "::protected");

            #[tokio::test(start_paused = true)]
            async fn attribute() {
                let isolation = resilience::testing::isolate();
                super::$test(Subject::new(isolation.registry(), NAME, |body| Box::pin(protected(body)))).await;
            }

            #[tokio::test(start_paused = true)]
            async fn builder() {
                let builder = resilience::Policy::builder(NAME);
                $(let builder = option!(builder, $word $(($($option = $value),*))? $(= $direct)?);)*
                super::$test(Subject::built(builder, &resilience::Registry::seeded(0))).await;
            }
        }
    )*};
}

macro_rules! option {
    ($builder:ident, $word:ident = $value:tt) => {
        $builder.$word(typed!($word, $value))
    };
    ($builder:ident, $group:ident $(($($option:ident = $value:tt),*))?) => {
        $builder.$group(group!($group) $($(.$option(typed!($option, $value)))*)?)
    };
}

macro_rules! group {
    (circuit) => {
        resilience::Circuit::new()
    };
    (retry) => {
        resilience::Retry::new()
    };
    (bulkhead) => {
        resilience::Bulkhead::new()
    };
}

macro_rules! typed {
    (backoff, $word:tt) => {
        $crate::subject::backoff($word)
    };
    (counts, $word:tt) => {
        $crate::subject::counts($word)
    };
    ($option:ident, $literal:tt) => {
        $crate::subject::Literal::typed($literal)
    };
}

pub fn backoff(word: &str) -> Backoff {
    match word {
        "exp" => Backoff::Exp,
        "linear" => Backoff::Linear,
        "constant" => Backoff::Constant,
        _ => Backoff::Decorrelated,
    }
}

pub fn counts(word: &str) -> Counts {
    if word == "calls" { Counts::Calls } else { Counts::Attempts }
}

/// A literal of the attribute, as the builder takes it.
pub trait Literal<T> {
    fn typed(self) -> T;
}

impl Literal<Duration> for &str {
    fn typed(self) -> Duration {
        humantime::parse_duration(self).unwrap()
    }
}

macro_rules! as_written {
    ($($type:ty),*) => {$(
        impl Literal<$type> for $type {
            fn typed(self) -> Self {
                self
            }
        }
    )*};
}

as_written!(u32, f64, bool);

pub type Call = BoxFuture<'static, Outcome>;
pub type Body = Arc<dyn Fn() -> Call + Send + Sync>;

/// A policy under test, in a registry of its own.
#[derive(Clone)]
pub struct Subject {
    pub registry: Registry,
    pub name: String,
    pub events: Recorder<Event>,
    protect: Arc<dyn Fn(Body) -> Call + Send + Sync>,
}

impl Subject {
    pub fn new(registry: &Registry, name: &str, protect: impl Fn(Body) -> Call + Send + Sync + 'static) -> Self {
        let events = record_events(registry);
        Self { registry: registry.clone(), name: name.to_owned(), events, protect: Arc::new(protect) }
    }

    pub fn built(builder: PolicyBuilder, registry: &Registry) -> Self {
        let policy = builder.build_in(registry).unwrap();
        let name = policy.name().to_owned();
        Self::new(registry, &name, move |body| policy.run(move || body()).boxed())
    }

    pub fn run<F>(&self, body: impl Fn() -> F + Send + Sync + 'static) -> Call
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        (self.protect)(Arc::new(move || body().boxed()))
    }

    /// A call each of whose attempts ends at once with `outcome`.
    pub fn call(&self, outcome: Outcome) -> Call {
        self.script([outcome])
    }

    pub async fn calls(&self, count: usize, outcome: Outcome) {
        for _ in 0..count {
            let _ = self.call(outcome.clone()).await;
        }
    }

    /// A call whose attempts end with these outcomes in turn, and then with the last.
    pub fn script<const N: usize>(&self, outcomes: [Outcome; N]) -> Call {
        self.run(move || std::future::ready(outcomes[(attempt() as usize).min(N) - 1].clone()))
    }

    /// A call each of whose attempts ends with `outcome` after this long.
    pub fn slow(&self, latency: Duration, outcome: Outcome) -> Call {
        self.run(move || {
            let outcome = outcome.clone();
            tokio::time::sleep(latency).map(|()| outcome)
        })
    }

    pub fn hang(&self) -> Call {
        self.run(std::future::pending)
    }

    /// A call whose first attempt ends when told to. Any later attempt succeeds.
    pub async fn park(&self) -> Parked {
        Parked::under(|first| {
            let first = Mutex::new(Some(first));
            self.run(move || first.lock().unwrap().take().unwrap_or_else(|| async { Ok(()) }.boxed()))
        })
        .await
    }

    pub fn circuit(&self) -> CircuitHandle {
        self.registry.circuit(&self.name).unwrap()
    }

    pub fn state(&self) -> CircuitState {
        self.circuit().state()
    }

    /// The counted outcomes in the circuit's window, and the failures among them.
    pub fn window(&self) -> (u64, u64) {
        let CircuitSnapshot { calls, failures, .. } = *self.registry.snapshot().circuit(&self.name).unwrap();
        (calls, failures)
    }

    /// The bulkhead's slots in use, and its waiters.
    pub fn load(&self) -> (u64, u64) {
        self.registry.snapshot().bulkhead(&self.name).map(|bulkhead| (bulkhead.in_flight, bulkhead.queued)).unwrap()
    }

    pub fn counts(&self) -> PolicySnapshot {
        self.registry.snapshot().policy(&self.name).unwrap().clone()
    }

    /// The backoffs that were decided on since the events were last taken.
    pub fn waits(&self) -> Vec<Duration> {
        let wait = |event| if let Event::Retry { wait, .. } = event { Some(wait) } else { None };
        self.events.take().into_iter().filter_map(wait).collect()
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
