//! Through its own `layered` services, which box nothing, with its coarse clock. The bulkhead is tokio's.
//! The `tower_` contenders are the same layers as tower services.

use std::time::Duration;

use layered::{Execute, Layer, Service};
use seatbelt::breaker::Breaker;
use seatbelt::retry::Retry;
use seatbelt::timeout::Timeout;
use seatbelt::{RecoveryInfo, ResilienceContext};
use tick::Clock;
use tokio::sync::Semaphore;
use tower::service_fn;

use super::tokio::{in_slot, slots};
use super::tower::PerThread;
use crate::contender::{Contender, leak};
use crate::dependency::{Request, Unavailable, serve};
use crate::work::{DEADLINE, RETRIES, TIMEOUT};

type Outcome = Result<u32, Unavailable>;
type Context = ResilienceContext<Request, Outcome>;

trait Stack: Service<Request, Out = Outcome> + 'static {}
impl<S: Service<Request, Out = Outcome> + 'static> Stack for S {}

pub fn standard() -> Contender {
    contender(standard_around(&context(), Bulkhead::new(Execute::new(serve))))
}

pub fn full() -> Contender {
    let context = &context();
    let inner = Bulkhead::new(timeout(context, TIMEOUT, Execute::new(serve)));
    contender(timeout(context, DEADLINE, standard_around(context, inner)))
}

pub fn closed_circuit() -> Contender {
    contender(circuit(&context(), Execute::new(serve)))
}

// The slot is taken in the body. tower's `ConcurrencyLimit` would panic, as `Retry` calls a clone that is not ready.

pub fn tower_standard() -> Contender {
    let slots = slots();
    let inner = service_fn(move |request| in_slot(slots, move || serve(request)));
    Contender::new("seatbelt", PerThread(standard_around(&context(), inner)))
}

pub fn tower_full() -> Contender {
    let (context, slots) = (&context(), slots());
    let inner = timeout(context, TIMEOUT, service_fn(move |request| in_slot(slots, move || serve(request))));
    Contender::new("seatbelt", PerThread(timeout(context, DEADLINE, standard_around(context, inner))))
}

pub fn tower_circuit() -> Contender {
    Contender::new("seatbelt", PerThread(circuit(&context(), service_fn(serve))))
}

fn contender(stack: impl Stack) -> Contender {
    let stack = leak(stack);
    Contender::new("seatbelt", move |request| stack.execute(request))
}

fn context() -> Context {
    let clock = Clock::new_tokio().with_fast_instant(true);
    let context = ResilienceContext::new(&clock);
    // Arming the clock's earliest timer wakes its driver on another thread. As in a busy service, keep an earlier one.
    tokio::spawn(async move {
        loop {
            clock.delay(TIMEOUT / 2).await;
        }
    });
    context
}

fn standard_around<S>(context: &Context, bulkhead: S) -> Retry<Request, Outcome, Breaker<Request, Outcome, S>> {
    Retry::layer("retry", context)
        .max_retry_attempts(RETRIES)
        .clone_input()
        .recovery_with(|outcome, _| recovery(outcome))
        .layer(circuit(context, bulkhead))
}

fn circuit<S>(context: &Context, inner: S) -> Breaker<Request, Outcome, S> {
    Breaker::layer("circuit", context)
        .recovery_with(|outcome, _| recovery(outcome))
        .rejected_input_error(|_, _| Unavailable)
        .layer(inner)
}

fn timeout<S>(context: &Context, limit: Duration, inner: S) -> Timeout<Request, Outcome, S> {
    Timeout::layer("timeout", context).timeout(limit).timeout_error(|_| Unavailable).layer(inner)
}

fn recovery(outcome: &Outcome) -> RecoveryInfo {
    if outcome.is_ok() { RecoveryInfo::never() } else { RecoveryInfo::retry() }
}

struct Bulkhead<S> {
    slots: &'static Semaphore,
    inner: S,
}

impl<S> Bulkhead<S> {
    fn new(inner: S) -> Self {
        Self { slots: slots(), inner }
    }
}

impl<S: Stack> Service<Request> for Bulkhead<S> {
    type Out = Outcome;

    fn execute(&self, request: Request) -> impl Future<Output = Outcome> + Send {
        in_slot(self.slots, move || self.inner.execute(request))
    }
}
