//! Help for your own tests: a fresh registry for each, so that they can run in parallel.
//!
//! ```
//! use resilience::{CircuitState, Rejection, RejectionKind, resilient};
//!
//! #[resilient(circuit = "orders")]
//! async fn fetch_order() -> std::io::Result<u32> {
//!     Ok(7)
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! // In a #[tokio::test(start_paused = true)]:
//! let guard = resilience::testing::isolate();
//! guard.trip("orders");
//! let error = fetch_order().await.unwrap_err();
//! assert_eq!(Rejection::find(&error).unwrap().kind(), RejectionKind::CircuitOpen);
//!
//! tokio::time::sleep(std::time::Duration::from_secs(33)).await;
//! assert_eq!(fetch_order().await.unwrap(), 7);
//! assert_eq!(guard.registry().circuit("orders").unwrap().state(), CircuitState::Closed);
//! assert_eq!(guard.events().len(), 4); // Open, rejected, half-open, closed.
//! # }
//! ```

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use crate::base::event::Event;
use crate::registry::{CircuitHandle, Registry, isolation};

/// The most events that an [`Isolation`] keeps.
const MAX_EVENTS: usize = 100_000;

/// Gives the current tokio runtime, spawned tasks included, a fresh registry until the guard is dropped. Annotated
/// functions, [`registry`](crate::registry()) and [`build`](crate::PolicyBuilder::build) all use it, and its jitter is
/// the same on every run.
///
/// A [`Policy`](crate::Policy) stays in the registry that it was built in, so build yours after this. A thread or a
/// second runtime that the test starts is not isolated. Outside a runtime it isolates the current thread.
pub fn isolate() -> Isolation {
    isolate_with_seed(0)
}

/// As [`isolate`], with other jitter.
pub fn isolate_with_seed(seed: u64) -> Isolation {
    let isolation = Isolation { registry: isolation::begin(seed), events: Arc::default() };
    let events = isolation.events.clone();
    isolation.registry.on_event(move |event| {
        let mut events = events.lock().unwrap_or_else(PoisonError::into_inner);
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(event.clone());
    });
    isolation
}

/// Keeps a runtime on its own registry. Bind it to a name: `let _ = isolate()` drops it at once.
#[derive(Debug)]
#[must_use = "the isolation ends when this is dropped"]
pub struct Isolation {
    registry: Registry,
    events: Arc<Mutex<VecDeque<Event>>>,
}

impl Isolation {
    /// The runtime's registry.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Opens a circuit for every key, seen or not, with the cause `Forced`. After its `open_for`, or else up to 30 s, it
    /// admits a probe.
    ///
    /// # Panics
    ///
    /// If no policy uses a circuit of this name, so that a misspelt name fails the test.
    #[track_caller]
    pub fn trip(&self, circuit: &str) {
        let Some(handle) = self.registry.circuit(circuit) else {
            let circuits = self.registry.circuits();
            let names: Vec<&str> = circuits.iter().map(CircuitHandle::name).collect();
            panic!("there is no circuit `{circuit}`, only {names:?}");
        };
        handle.trip();
    }

    /// The events so far, oldest first; of a very long test, the last 100,000.
    pub fn events(&self) -> Vec<Event> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }
}

impl Drop for Isolation {
    fn drop(&mut self) {
        isolation::end(&self.registry);
    }
}
