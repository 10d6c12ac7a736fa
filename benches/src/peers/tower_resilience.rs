//! With a count window, since its time window stores every call, and the bulkhead in its faster, backpressure mode.

use std::time::Duration;

use tower::{ServiceBuilder, service_fn};
use tower_resilience::bulkhead::BulkheadLayer;
use tower_resilience::circuitbreaker::{CircuitBreakerLayer, SlidingWindowType};
use tower_resilience::retry::RetryLayer;
use tower_resilience::timelimiter::TimeLimiterLayer;

use super::tower::PerThread;
use crate::contender::Contender;
use crate::dependency::{Request, Unavailable, serve};
use crate::work::{CONCURRENCY, DEADLINE, RETRIES, TIMEOUT};

const NAME: &str = "tower-resilience";

pub fn standard() -> Contender {
    let stack = ServiceBuilder::new().layer(retry()).layer(circuit()).layer(bulkhead());
    Contender::new(NAME, PerThread(stack.service(service_fn(serve::<Unavailable>))))
}

pub fn full() -> Contender {
    let stack = ServiceBuilder::new()
        .layer(timeout(DEADLINE))
        .layer(retry())
        .layer(circuit())
        .layer(bulkhead())
        .layer(timeout(TIMEOUT));
    Contender::new(NAME, PerThread(stack.service(service_fn(serve::<Unavailable>))))
}

pub fn closed_circuit() -> Contender {
    Contender::new(NAME, PerThread(ServiceBuilder::new().layer(circuit()).service(service_fn(serve::<Unavailable>))))
}

// Each event clones its layer's name, which allocates unless the name is empty.

fn retry<E>() -> RetryLayer<Request, u32, E> {
    RetryLayer::builder().name("").max_attempts(RETRIES as usize + 1).build()
}

fn circuit() -> CircuitBreakerLayer {
    let circuit = CircuitBreakerLayer::builder().name("").sliding_window_type(SlidingWindowType::CountBased);
    circuit.build().expect("a valid circuit")
}

fn bulkhead() -> BulkheadLayer {
    let bulkhead = BulkheadLayer::builder().name("").max_concurrent_calls(CONCURRENCY as usize);
    bulkhead.backpressure().build().expect("a valid bulkhead")
}

fn timeout(limit: Duration) -> TimeLimiterLayer {
    TimeLimiterLayer::builder().name("").timeout_duration(limit).build()
}
