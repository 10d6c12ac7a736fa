//! What everything in one registry shares.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::event::Events;
use crate::random::Random;

#[derive(Default)]
pub(crate) struct Hub {
    pub events: Events,
    pub random: Random,
    /// Set when the registry joins a fleet: whether the last exchange with Redis succeeded.
    pub fleet: OnceLock<AtomicBool>,
}

impl Hub {
    pub fn redis_reachable(&self) -> Option<bool> {
        self.fleet.get().map(|reachable| reachable.load(Ordering::SeqCst))
    }
}
