use std::time::Duration;

use failsafe::failure_policy::{consecutive_failures, success_rate_over_time_window};
use failsafe::{Config, FailurePolicy, backoff};

use crate::contender::{Contender, leak};
use crate::dependency::{Unavailable, serve};
use crate::work::OPEN_FOR;

pub fn closed_circuit() -> Contender {
    circuit(success_rate_over_time_window(0.5, 10, Duration::from_secs(30), backoff::constant(OPEN_FOR)))
}

pub fn open_circuit() -> Contender {
    // Its time window cannot trip until a whole window has passed. Once open, the failure policy plays no part.
    circuit(consecutive_failures(10, backoff::constant(OPEN_FOR))).tripped()
}

fn circuit(policy: impl FailurePolicy + Send + Sync + 'static) -> Contender {
    let circuit = leak(Config::new().failure_policy(policy).build());
    // Drives the state machine directly, since `call` clones an `Arc` for each future.
    Contender::new("failsafe", move |request| async move {
        if !circuit.is_call_permitted() {
            return Err(Unavailable);
        }
        serve(request).await.inspect(|_| circuit.on_success()).inspect_err(|_| circuit.on_error())
    })
}
