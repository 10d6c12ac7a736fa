//! An integer is the same key as its decimal text.

use std::borrow::Cow;
use std::future::ready;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use resilience::{CircuitState, RejectionKind, resilient, testing};
use tests::{Outcome, TRANSIENT, kind};

use super::{TOUCHY, from_file};

#[tokio::test(start_paused = true)]
async fn in_the_attribute() {
    #[resilient(circuit(name = "numbered", consecutive_failures = 1), key = id)]
    async fn owned(id: u64) -> Outcome {
        Err(TRANSIENT)
    }
    #[resilient(circuit = "numbered", key = id)]
    async fn borrowed(id: &i8) -> Outcome {
        Err(TRANSIENT)
    }
    #[resilient(circuit = "numbered", key = id)]
    async fn text(id: impl AsRef<str>) -> Outcome {
        Err(TRANSIENT)
    }
    let guard = testing::isolate();
    assert_eq!([owned(7).await, borrowed(&-7).await], [Err(TRANSIENT), Err(TRANSIENT)]);
    assert_eq!([kind(borrowed(&7).await), kind(text("7").await)], [RejectionKind::CircuitOpen; 2]);
    assert_eq!(guard.registry().circuit("numbered").unwrap().open_keys(), ["-7", "7"]);
}

#[tokio::test(start_paused = true)]
async fn in_calls_streams_and_handles() {
    let subject = from_file(10, &format!("{TOUCHY}\nrate_limit = {{ rate = 1, per = '1h' }}"));
    let (policy, circuit) = (subject.policy(), subject.circuit());
    let run = |outcome: Outcome| policy.run_once(ready(outcome));
    assert_eq!(run(Err(TRANSIENT)).key(i128::MIN).await, Err(TRANSIENT));
    let items = policy.stream(|| ready(Ok(stream::iter([Outcome::Err(TRANSIENT)])))).key(7);
    assert_eq!(items.collect::<Vec<_>>().await, [Err(TRANSIENT)]);
    assert_eq!(circuit.open_keys(), [i128::MIN.to_string(), "7".into()]);

    let (owned, shared) = (String::from("7"), Arc::<str>::from("7"));
    let states = [7_usize.to_string(), owned.clone()].map(|key| circuit.key_state(key));
    let others = [circuit.key_state(7), circuit.key_state(&owned), circuit.key_state(shared)];
    assert_eq!((states, others), ([Some(CircuitState::Open); 2], [Some(CircuitState::Open); 3]));

    assert_eq!(run(Ok(())).key(Cow::from("8")).await, Ok(()));
    assert_eq!(kind(run(Ok(())).key(8_u8).await), RejectionKind::RateLimited);
    subject.registry.rate_limit("a").unwrap().settle_key(8, 1, 0);
    assert_eq!(run(Ok(())).key(8_u8).await, Ok(()));
}
