//! The circuit breaker.
//!
//! All decisions are the [`Machine`]'s, under a lock. Three things are published so that the usual call needs no lock:
//! the *gate*, which says that every call may pass; the *pause*, during which every call is refused; and the *lease*,
//! during which a success can change nothing, so that each thread just counts it on its own stripe. Whoever takes the
//! lock first closes the stripes and hands their counts to the machine, which therefore always decides on exact totals.

mod machine;
#[cfg(test)]
mod models;
mod window;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use machine::Sample;
use machine::{Admission, Machine, ProbeId, time_left};
pub(crate) use window::Totals;

use crate::classify::Health;
use crate::clock::{self, Time};
use crate::event::{Cause, CircuitState, Event};
use crate::family::State;
use crate::hub::Hub;
use crate::options::{CircuitSettings, Counts, Options};
use crate::sync::{AtomicU64, Deferred, Mutex, Ordering, Stripe, Striped};

// The gate and the stripes hold the machine's epoch in their high half.
const EPOCH: u64 = !0 << 32;
/// In the gate: every call is admitted.
const CLEAR: u64 = 1;
/// In the gate: the circuit is open, and enforces it.
const BLOCKED: u64 = 2;
/// In the gate: `counts = "calls"`.
const PER_CALL: u64 = 4;
/// In the gate: `slow_after` is set.
const TIMED: u64 = 8;
/// In a stripe: successes may be counted, in the bits below this one.
const LEASED: u64 = 1 << 31;

/// The right to make one call and report its outcome.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    epoch: u32,
    flags: u8,
    /// False for a call that `mode = "observe"` let through an open circuit.
    counted: bool,
    probe: Option<ProbeId>,
}

impl Ticket {
    #[inline]
    fn new(gate: u64) -> Self {
        Self { epoch: (gate >> 32) as u32, flags: gate as u8, counted: true, probe: None }
    }

    pub fn is_probe(self) -> bool {
        self.probe.is_some()
    }

    /// Whether the ticket lasts for the call's retries too.
    #[inline]
    pub fn is_per_call(self) -> bool {
        u64::from(self.flags) & PER_CALL != 0
    }

    /// Whether the circuit cares how long the call takes.
    #[inline]
    pub fn is_timed(self) -> bool {
        u64::from(self.flags) & TIMED != 0
    }
}

/// A range of time that is read without a lock. Relaxed: whatever mix of old and new ends a reader sees, it acts only
/// together with the gate or a stripe, and falls back on the lock.
#[derive(Default)]
struct Published([AtomicU64; 2]);

impl Published {
    #[inline]
    fn get(&self) -> Range<Time> {
        Time(self.0[0].load(Ordering::Relaxed))..Time(self.0[1].load(Ordering::Relaxed))
    }

    fn set(&self, range: Option<Range<Time>>) {
        let range = range.unwrap_or(Time(0)..Time(0));
        publish(&self.0[0], range.start.0, Ordering::Relaxed);
        publish(&self.0[1], range.end.0, Ordering::Relaxed);
    }
}

/// Stores under the lock, unless nothing changes: a store would take the cache line from every reader.
fn publish(cell: &AtomicU64, value: u64, ordering: Ordering) {
    if cell.load(Ordering::Relaxed) != value {
        cell.store(value, ordering);
    }
}

pub(crate) struct Breaker {
    /// Released after the pause is set, and acquired before it is read.
    gate: AtomicU64,
    pause: Published,
    lease: Published,
    /// The length of `slow_after`. Relaxed: a call that races with a reload may use either.
    slow_after: AtomicU64,
    /// Relaxed: each is a count of its own, changed only by read-modify-write while it is leased.
    successes: Striped<AtomicU64>,
    locked: Mutex<Locked>,
    name: Arc<str>,
    keyed: bool,
    hub: Arc<Hub>,
}

struct Locked {
    machine: Machine,
    /// The stripes that are leased.
    leased: u64,
    changes: u64,
}

/// A circuit at one moment.
pub(crate) struct Status {
    pub state: CircuitState,
    pub age: Duration,
    pub cause: Cause,
    pub retry_after: Option<Duration>,
    pub window: Totals,
    pub changes: u64,
}

impl Breaker {
    fn create(name: &Arc<str>, machine: Machine, keyed: bool, hub: &Arc<Hub>) -> Self {
        let breaker = Self {
            gate: AtomicU64::new(0),
            pause: Published::default(),
            lease: Published::default(),
            slow_after: AtomicU64::new(0),
            successes: if keyed { Striped::narrow() } else { Striped::wide() },
            locked: Mutex::new(Locked { machine, leased: 0, changes: 0 }),
            name: name.clone(),
            keyed,
            hub: hub.clone(),
        };
        breaker.publish(&breaker.locked.lock().machine);
        breaker
    }

    /// A ticket, if every call is admitted.
    #[inline]
    pub fn admit_if_clear(&self) -> Option<Ticket> {
        let gate = self.gate.load(Ordering::Acquire);
        (gate & CLEAR != 0).then(|| Ticket::new(gate))
    }

    /// A ticket, or the time until there may be one.
    pub fn admit(&self, now: Time) -> Result<Ticket, Option<Duration>> {
        if self.is_open() {
            let pause = self.pause.get();
            if pause.contains(&now) {
                return Err(time_left(&pause, now));
            }
        }
        self.decide(now, None, &mut Deferred::default(), |machine| {
            let admission = machine.admit(now);
            let ticket = Ticket::new(gate_of(machine));
            match admission {
                Admission::Call => Ok(ticket),
                Admission::Probe(id) => Ok(Ticket { probe: Some(id), ..ticket }),
                Admission::Refused(wait) if machine.enforces() => Err(wait),
                Admission::Refused(_) => Ok(Ticket { counted: false, ..ticket }),
            }
        })
    }

    /// Whether calls are being refused, probes aside.
    pub fn is_open(&self) -> bool {
        self.gate.load(Ordering::Acquire) & BLOCKED != 0
    }

    /// Whether a ticket that has waited is still good.
    pub fn honours(&self, ticket: Ticket) -> bool {
        let gate = self.gate.load(Ordering::Acquire);
        Ticket::new(gate).epoch == ticket.epoch && gate & BLOCKED == 0
    }

    pub fn is_slow(&self, latency: Duration) -> bool {
        clock::nanos(latency) >= self.slow_after.load(Ordering::Relaxed)
    }

    /// Counts a success that came no later than `time`, if that takes no decision.
    #[inline]
    pub fn count_success(&self, ticket: Ticket, stripe: Stripe, time: Time) -> bool {
        let empty = u64::from(ticket.epoch) << 32 | LEASED;
        let count = |word: u64| (word.wrapping_sub(empty) < LEASED - 1).then(|| word + 1);
        self.lease.get().contains(&time)
            && ticket.counted
            && self.successes.get(stripe).fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok()
    }

    /// Hands in a ticket. Each is handed in once, or counted by [`count_success`](Self::count_success).
    pub fn record(&self, ticket: Ticket, sample: Sample, stripe: Stripe, now: impl FnOnce() -> Time) {
        let says_nothing = sample == Sample { health: Health::Unknown, slow: false };
        if !ticket.counted || (says_nothing && !ticket.is_probe()) {
            return;
        }
        let now = now();
        if sample == (Sample { health: Health::Success, slow: false }) && self.count_success(ticket, stripe, now) {
            return;
        }
        self.decide(now, Some(stripe), &mut Deferred::default(), |machine| {
            if machine.epoch == ticket.epoch {
                machine.record(ticket.probe, sample, now, &self.hub.random);
            }
        });
    }

    pub fn force(&self, state: CircuitState, now: Time, later: &mut Deferred) {
        self.decide(now, None, later, |machine| machine.force(state, now));
    }

    pub fn reset(&self, now: Time, later: &mut Deferred) {
        self.decide(now, None, later, |machine| machine.reset(now));
    }

    #[cfg(feature = "testing")]
    pub fn trip(&self, now: Time, later: &mut Deferred) {
        self.decide(now, None, later, |machine| machine.open(Cause::Forced, now, &self.hub.random));
    }

    pub fn state(&self) -> CircuitState {
        self.locked.lock().machine.state()
    }

    pub fn status(&self, now: Time) -> Status {
        let status = self.decide(now, None, &mut Deferred::default(), |machine| Status {
            state: machine.state(),
            age: now.since(machine.since),
            cause: machine.cause,
            retry_after: machine.pause().and_then(|pause| time_left(&pause, now)),
            window: machine.totals(),
            changes: 0,
        });
        Status { changes: self.locked.lock().changes, ..status }
    }

    /// Runs a step of the machine on exact totals, then publishes the result and leases `stripe` too if it can.
    fn decide<R>(
        &self,
        now: Time,
        stripe: Option<Stripe>,
        later: &mut Deferred,
        step: impl FnOnce(&mut Machine) -> R,
    ) -> R {
        let mut locked = self.locked.lock();
        let Locked { machine, leased, changes } = &mut *locked;
        let counts = self.successes.among(*leased).map(|word| word.swap(0, Ordering::Relaxed) & (LEASED - 1));
        machine.catch_up(counts.sum(), now);

        let from = machine.state();
        let result = step(machine);
        let (to, cause) = (machine.state(), machine.cause);

        let lease = machine.lease();
        *leased = if lease.is_some() { *leased | stripe.map_or(0, |stripe| self.successes.bit(stripe)) } else { 0 };
        self.lease.set(lease);
        let empty = gate_of(machine) & EPOCH | LEASED;
        self.successes.among(*leased).for_each(|word| word.store(empty, Ordering::Relaxed));
        self.publish(machine);

        if from != to {
            *changes += 1;
            let event = Event::StateChanged { circuit: self.name.clone(), from, to, cause, keyed: self.keyed };
            let hub = self.hub.clone();
            later.push(move || hub.events.emit(&event));
        }
        result
    }

    fn publish(&self, machine: &Machine) {
        self.pause.set(machine.pause());
        publish(&self.slow_after, machine.settings.slow_after.map_or(u64::MAX, clock::nanos), Ordering::Relaxed);
        publish(&self.gate, gate_of(machine), Ordering::Release);
    }
}

fn gate_of(machine: &Machine) -> u64 {
    let flag = |flag: u64, set: bool| if set { flag } else { 0 };
    u64::from(machine.epoch) << 32
        | flag(CLEAR, machine.admits_all())
        | flag(BLOCKED, machine.pause().is_some() && machine.enforces())
        | flag(PER_CALL, machine.settings.counts == Counts::Calls)
        | flag(TIMED, machine.settings.slow_after.is_some())
}

impl State for Breaker {
    type Settings = CircuitSettings;

    fn settings(options: &Options) -> (CircuitSettings, Option<bool>) {
        let settings = CircuitSettings::read(options);
        let per_key = settings.per_key;
        (settings, Some(per_key))
    }

    fn new(name: &Arc<str>, settings: Arc<CircuitSettings>, hub: &Arc<Hub>) -> Self {
        Self::create(name, Machine::new(settings, None, clock::now()), false, hub)
    }

    fn for_key(&self) -> Self {
        let machine = &self.locked.lock().machine;
        Self::create(&self.name, Machine::new(machine.settings.clone(), machine.forced, clock::now()), true, &self.hub)
    }

    fn configure(&self, settings: &Arc<CircuitSettings>, later: &mut Deferred) {
        let now = clock::now();
        self.decide(now, None, later, |machine| machine.configure(settings.clone(), now));
    }

    fn is_idle(&self, now: Time) -> bool {
        self.locked.lock().machine.is_idle(now)
    }
}
