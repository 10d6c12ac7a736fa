//! The word that a circuit publishes for its calls, and the ticket that a call makes of it.
//!
//! ```text
//! 63         32 31             8 7     0
//! |   epoch    | probe, or zero | flags |
//! ```

use std::num::NonZeroU64;

use super::machine::{Machine, ProbeId};
use crate::options::{Counts, StallAfter};

/// Every call is admitted.
pub(super) const CLEAR: u64 = 1;
/// The circuit is open, and enforces it.
pub(super) const BLOCKED: u64 = 2;
/// Refusals are only observed.
pub(super) const OBSERVING: u64 = 4;
/// `counts = "calls"`.
const PER_CALL: u64 = 8;
/// `slow_after` is set.
pub(super) const TIMED: u64 = 16;
/// Only in a ticket: `mode = "observe"` let the call through an open circuit.
const UNCOUNTED: u64 = 32;
/// `stall_after` is not off.
pub(super) const NOTICES_STALLS: u64 = 128;
/// In every ticket.
const ISSUED: NonZeroU64 = NonZeroU64::new(64).unwrap();

pub(super) fn gate_of(machine: &Machine) -> u64 {
    let flag = |flag: u64, set: bool| if set { flag } else { 0 };
    u64::from(machine.epoch) << 32
        | flag(CLEAR, machine.admits_all())
        | flag(BLOCKED, machine.pause().is_some() && machine.enforces())
        | flag(PER_CALL, machine.settings.counts == Counts::Calls)
        | flag(OBSERVING, !machine.enforces())
        | flag(NOTICES_STALLS, machine.settings.stall_after != StallAfter::Off)
        | flag(TIMED, machine.settings.slow_after.is_some())
}

/// The right to make one call and report its outcome.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(NonZeroU64);

impl Ticket {
    #[inline]
    pub(super) fn new(gate: u64) -> Self {
        Self(ISSUED | gate)
    }

    pub(super) fn for_probe(self, probe: ProbeId) -> Self {
        Self(self.0 | u64::from(probe.get()) << 8)
    }

    pub(super) fn uncounted(self) -> Self {
        Self(self.0 | UNCOUNTED)
    }

    #[inline]
    pub(super) fn epoch(self) -> u32 {
        (self.0.get() >> 32) as u32
    }

    #[inline]
    pub(super) fn probe(self) -> Option<ProbeId> {
        ProbeId::new(self.0.get() as u32 >> 8)
    }

    #[inline]
    pub fn is_probe(self) -> bool {
        self.probe().is_some()
    }

    pub(super) fn is_counted(self) -> bool {
        self.0.get() & UNCOUNTED == 0
    }

    /// Whether the ticket lasts for the call's retries too.
    #[inline]
    pub fn is_per_call(self) -> bool {
        self.0.get() & PER_CALL != 0
    }

    /// Whether the circuit cares how long the call takes.
    #[inline]
    pub fn is_timed(self) -> bool {
        self.0.get() & TIMED != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_keeps_its_epoch_and_its_probe_apart() {
        let (ticket, probe) = (Ticket::new(7 << 32 | CLEAR | NOTICES_STALLS), ProbeId::new(0xff_ffff).unwrap());
        assert_eq!((ticket.epoch(), ticket.is_probe()), (7, false));
        assert_eq!((ticket.for_probe(probe).epoch(), ticket.for_probe(probe).probe()), (7, Some(probe)));
    }
}
