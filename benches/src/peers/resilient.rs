//! Its pipeline does less than the others: it runs the body even when the circuit is open or the bulkhead is full.

use resilient::pipeline::Pipeline;
use resilient::timeout::TimeoutError;
use resilient::{BreakerPolicy, Bulkhead, RetryPolicy, TimeoutPolicy};

use super::tokio::within;
use crate::contender::{Contender, leak};
use crate::dependency::{Unavailable, serve};
use crate::work::{CONCURRENCY, DEADLINE, RETRIES, TIMEOUT};

const NAME: &str = "resilient";

pub fn standard() -> Contender {
    let pipeline = leak(standard_pipeline());
    Contender::new(NAME, move |request| pipeline.run(move || serve::<Unavailable>(request)))
}

pub fn full() -> Contender {
    let pipeline = leak(standard_pipeline().with_timeout(TimeoutPolicy::default().with_timeout(TIMEOUT)));
    // Its own `max_duration` cuts no attempt short, so the deadline is tokio's.
    Contender::new(NAME, move |request| within(DEADLINE, move || pipeline.run(move || serve(request))))
}

fn standard_pipeline() -> Pipeline {
    Pipeline::new()
        .with_retry(RetryPolicy::default().with_max_retries(RETRIES as usize))
        .with_circuit_breaker(BreakerPolicy::default())
        .with_bulkhead(Bulkhead::new(CONCURRENCY as usize))
}

impl From<TimeoutError> for Unavailable {
    fn from(_: TimeoutError) -> Self {
        Self
    }
}
