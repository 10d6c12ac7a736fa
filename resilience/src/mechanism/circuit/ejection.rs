//! The outage of one replica: a circuit's machine from its opening to its closing, with probes that go a few at a time.

use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::Lazy;

use super::gate::{Ticket, gate_of};
use super::machine::{Decision, Machine, Sample};
use crate::base::classify::Health;
use crate::base::event::{Cause, CircuitState};
use crate::options::{CircuitSettings, Group, Options};
use crate::runtime::clock::Time;
use crate::runtime::random::Random;

/// A replica that fails half of its requests passes five probes in one try of 32.
const PROBES: u32 = 5;
/// Others serve meanwhile, but with less to spare.
const LONGEST_BREAK: Duration = Duration::from_secs(10);

static SETTINGS: Lazy<Arc<CircuitSettings>> = Lazy::new(|| {
    let mut options = Options::default();
    options.fill(Group::Circuit, &Options::default());
    Arc::new(CircuitSettings { probes: PROBES, max_open_for: Some(LONGEST_BREAK), ..CircuitSettings::read(&options) })
});

pub(crate) struct Ejection {
    machine: Machine,
    pub cause: Cause,
    pub began: Time,
    /// The probes since the last break that are out, and those that have passed.
    running: u32,
    passed: u32,
}

impl Ejection {
    /// If the replica fails again within this time of its return, its outage goes on, and so do the longer breaks.
    pub const RELAPSE: Duration = LONGEST_BREAK;

    pub fn new(cause: Cause, outage_began: Time, now: Time, random: &Random) -> Self {
        let mut machine = Machine::new(SETTINGS.clone(), None, now);
        machine.open(cause, now, random);
        if let Some(outage) = &mut machine.outage {
            outage.began = outage_began;
            outage.begin_break(outage.luck, now);
        }
        Self { machine, cause, began: now, running: 0, passed: 0 }
    }

    pub fn state(&self) -> CircuitState {
        self.machine.state()
    }

    /// As many may be out as have passed, so a replica that hangs is sent one for each break.
    pub fn next_probe(&self) -> Time {
        match (self.machine.pause(), self.machine.current_outage()) {
            (Some(pause), _) => pause.end,
            (None, Some(outage)) if self.running >= self.passed.max(1) => {
                outage.latest_step() + self.machine.base_break()
            }
            _ => self.began,
        }
    }

    /// Refusals shorten the break.
    pub fn add_refusal(&mut self) {
        self.machine.outage.iter_mut().for_each(|outage| outage.add_refusals(1));
    }

    pub fn admit(&mut self, now: Time) -> Option<Ticket> {
        let Decision::Probe(id) = (now >= self.next_probe()).then(|| self.machine.admit(false, now))? else {
            return None;
        };
        self.running += 1;
        Some(Ticket::new(gate_of(&self.machine)).for_probe(id))
    }

    /// Whether the probe was admitted since the last break.
    pub fn is_current(&self, probe: Ticket) -> bool {
        probe.epoch() == self.machine.epoch
    }

    /// Takes the outcome of a current probe.
    pub fn record(&mut self, probe: Ticket, health: Health, now: Time, random: &Random) {
        let sample = Sample { health, slow: false, is_repeat: false, timed_out_from: None };
        self.machine.record(probe.probe(), sample, now, random);
        (self.running, self.passed) = match health {
            Health::Failure => (0, 0),
            _ => (self.running.saturating_sub(1), self.passed + u32::from(health.is_answer())),
        };
    }
}
