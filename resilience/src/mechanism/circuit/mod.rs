//! The circuit breaker.
//!
//! All decisions are the [`Machine`]'s, under a lock. Three things are published so that the usual call needs no lock:
//! the *gate*, which says that every call may pass; the *pause*, during which every call is refused; and the *fast window*,
//! during which a success can change nothing, so that each thread just counts it on its own stripe. Whoever takes the
//! lock hands the stripes' counts to the machine first. A success that races with that is picked up the next time, which
//! is as if it had come just after.

mod ejection;
mod gate;
mod machine;
#[cfg(test)]
mod models;
mod outage;
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only a fleet calls it"))]
mod peers;
mod ready;
mod silence;
mod stripe_counts;
mod waiters;
mod window;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use ejection::Ejection;
pub(crate) use gate::Ticket;
use gate::{BLOCKED, CLEAR, NOTICES_STALLS, OBSERVING, TIMED, gate_of};
use machine::{Decision, Machine, time_left};
pub(crate) use machine::{Force, Sample};
use peers::Order;
#[cfg(feature = "redis")]
pub(crate) use peers::{FleetBreak, FleetPhase, News, Report};
pub(crate) use silence::Unanswered;
use stripe_counts::StripeCounts;
pub(crate) use waiters::{Turn, TurnEnd, Waiters};
pub(crate) use window::Totals;

use crate::base::classify::{FailureKind, Health};
use crate::base::event::{Cause, CircuitState, Event};
use crate::base::failures::Detail;
use crate::mechanism::failures::{Failure, FailureLog, FailureSummary};
use crate::mechanism::keyed::State;
use crate::options::{CircuitSettings, Mode, Options, StallAfter};
use crate::runtime::clock::{self, OptionalDuration, Time};
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{AtomicU64, Deferred, Mutex, Ordering, Published, Stripe, StripeSet, Wakers, publish};

/// What a refused call is told, where the circuit is forced open with no end.
const RETRY_AFTER_A_FORCE: Duration = Duration::from_secs(30);
/// The most that it is told, where a probe is out.
pub(crate) const RETRY_AFTER_A_PROBE: Duration = Duration::from_secs(1);

pub(crate) struct CircuitBreaker {
    /// Released after the pause is set, and acquired before it is read.
    gate: AtomicU64,
    pause: Published,
    fast_window: Published,
    /// The length of `slow_after`. Relaxed: a call that races with a reload may use either.
    slow_after: AtomicU64,
    /// A stripe that has counted this many refusals has the break worked out again. Relaxed: it only sets the pace.
    refusals_that_matter: AtomicU64,
    counts: StripeCounts,
    locked: Mutex<Locked>,
    /// Made by the first patient call that has to wait.
    waiters: OnceLock<Waiters>,
    name: Arc<str>,
    keyed: bool,
    context: Arc<RegistryContext>,
}

struct Locked {
    machine: Machine,
    /// The stripes that count for this epoch.
    enrolled: StripeSet,
    changes: u64,
    outages: u64,
    /// Boxed, since each key has a circuit.
    failures: Option<Box<FailureLog>>,
}

/// A circuit at one moment.
pub(crate) struct Status {
    pub state: CircuitState,
    pub mode: Mode,
    /// While it is open or half-open, this and the cause are those of its first opening.
    pub age: Duration,
    pub cause: Cause,
    pub retry_after: Option<Duration>,
    pub is_down: bool,
    pub force: Option<Force>,
    pub window: Totals,
    pub changes: u64,
    pub outages: u64,
    /// `None` unless it is shared.
    pub in_sync: Option<bool>,
}

impl Status {
    /// Its state, but half-open from the moment that the next call would be a probe.
    pub fn state_by_clock(&self) -> CircuitState {
        let is_due = self.state == CircuitState::Open && self.retry_after == Some(Duration::ZERO);
        if is_due { CircuitState::HalfOpen } else { self.state }
    }
}

impl CircuitBreaker {
    fn create(name: &Arc<str>, machine: Machine, narrow: bool, context: &Arc<RegistryContext>) -> Self {
        let breaker = Self {
            gate: AtomicU64::new(0),
            pause: Published::default(),
            fast_window: Published::default(),
            slow_after: AtomicU64::new(0),
            refusals_that_matter: AtomicU64::new(0),
            counts: StripeCounts::new(narrow),
            locked: Mutex::new(Locked {
                machine,
                enrolled: StripeSet::default(),
                changes: 0,
                outages: 0,
                failures: None,
            }),
            waiters: OnceLock::new(),
            name: name.clone(),
            keyed: false,
            context: context.clone(),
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

    /// As [`admit_if_clear`](Self::admit_if_clear), unless the ticket would be timed.
    #[inline]
    pub fn admit_if_untimed(&self) -> Option<Ticket> {
        let gate = self.gate.load(Ordering::Acquire);
        (gate & (CLEAR | TIMED) == CLEAR).then(|| Ticket::new(gate))
    }

    /// Refuses a new call, if that takes no decision and no exact clock, with the time until there may be a ticket. That
    /// may be a tick too long.
    #[inline(always)]
    pub fn refuse_deep_in_break(&self) -> Option<OptionalDuration> {
        let about = self.is_open().then(clock::about)?;
        let pause = Some(self.pause.get()).filter(|pause| pause.contains(about.end()) && self.count_refusal())?;
        let now = pause.start.max(*about.start());
        let end = if pause.end == Time::MAX { now + RETRY_AFTER_A_FORCE } else { pause.end };
        Some(OptionalDuration::between(now, end))
    }

    /// A ticket, or the time until there may be one. `has_probed` is as in [`Machine::admit`].
    #[inline]
    pub fn admit(&self, has_probed: bool, now: Time) -> Result<Ticket, Duration> {
        match self.break_left(now).filter(|_| has_probed || self.count_refusal()) {
            Some(left) => Err(left.unwrap_or(RETRY_AFTER_A_FORCE)),
            None => self.ask_machine(has_probed, u64::from(!has_probed), now),
        }
    }

    /// Says whether that could be done without the lock.
    #[inline(always)]
    fn count_refusal(&self) -> bool {
        self.counts.count_refusal(Stripe::current(), self.refusals_that_matter.load(Ordering::Relaxed))
    }

    /// A ticket for a call that will wait if it gets none, and so is no refusal. It overtakes no waiter, unless it `has_turn`.
    pub fn admit_patient(&self, has_turn: bool, now: Time) -> Option<Ticket> {
        let is_next = || has_turn || self.refuses_nothing() || self.waiters.get().is_none_or(Waiters::is_empty);
        (self.break_left(now).is_none() && is_next()).then(|| self.ask_machine(false, 0, now).ok())?
    }

    /// It follows the circuit from here on.
    pub fn waiters(&self) -> &Waiters {
        if let Some(waiters) = self.waiters.get() {
            return waiters;
        }
        let waiters = self.waiters.get_or_init(Waiters::new);
        self.decide(clock::now(), None, &mut Deferred::default(), |_| ());
        waiters
    }

    #[inline(never)]
    fn ask_machine(&self, has_probed: bool, refusals: u64, now: Time) -> Result<Ticket, Duration> {
        self.decide(now, None, &mut Deferred::default(), |machine| {
            let decision = machine.admit(has_probed, now);
            let ticket = Ticket::new(gate_of(machine));
            match decision {
                Decision::Call => Ok(ticket),
                Decision::Probe(id) => Ok(ticket.for_probe(id)),
                Decision::Refused(wait) => {
                    machine.outage.iter_mut().for_each(|outage| outage.add_refusals(refusals));
                    let wait = wait.unwrap_or_else(|| machine.base_break().min(RETRY_AFTER_A_PROBE));
                    if machine.enforces() { Err(wait) } else { Ok(ticket.uncounted()) }
                }
            }
        })
    }

    /// `Some` during a break that is enforced, with the time left of it unless it has no end.
    #[inline]
    pub fn break_left(&self, now: Time) -> Option<Option<Duration>> {
        let pause = self.is_open().then(|| self.pause.get()).filter(|pause| pause.contains(&now))?;
        Some(time_left(&pause, now))
    }

    /// Whether calls are being refused, probes aside.
    pub fn is_open(&self) -> bool {
        self.gate.load(Ordering::Acquire) & BLOCKED != 0
    }

    /// Whether no call can be refused at present.
    pub fn refuses_nothing(&self) -> bool {
        self.gate.load(Ordering::Acquire) & (CLEAR | OBSERVING) != 0
    }

    /// Whether a ticket that has waited is still good.
    pub fn honours(&self, ticket: Ticket) -> bool {
        let gate = self.gate.load(Ordering::Acquire);
        Ticket::new(gate).epoch() == ticket.epoch() && gate & BLOCKED == 0
    }

    /// The time since the first failure after the last answer.
    pub fn failing_for(&self, now: Time) -> Duration {
        let Locked { machine, enrolled, .. } = &mut *self.locked.lock();
        machine.add_successes(self.counts.collect(*enrolled));
        machine.streak.map_or(Duration::ZERO, |streak| now.since(streak.began))
    }

    pub fn is_slow(&self, latency: Duration) -> bool {
        clock::nanos(latency) >= self.slow_after.load(Ordering::Relaxed)
    }

    /// Counts a success that came no later than `time`, if that takes no decision.
    #[inline]
    pub fn count_success(&self, ticket: Ticket, stripe: Stripe, time: Time) -> bool {
        // A ticket that is not counted is an open circuit's, and no stripe ever counts for such an epoch.
        self.fast_window.get().contains(&time) && self.counts.count(ticket.epoch(), stripe, time)
    }

    /// Hands in a ticket. Each is handed in once, or counted by [`count_success`](Self::count_success).
    pub fn record(&self, ticket: Ticket, sample: Sample, stripe: Stripe, now: impl FnOnce() -> Time) {
        let says_nothing = sample.health == Health::Unknown && !sample.slow;
        if !ticket.is_counted() || (says_nothing && !ticket.is_probe()) {
            return;
        }
        let now = now();
        if sample.health.is_answer() && !sample.slow && self.count_success(ticket, stripe, now) {
            return;
        }
        self.decide(now, Some(stripe), &mut Deferred::default(), |machine| {
            if machine.epoch == ticket.epoch() {
                machine.record(ticket.probe(), sample, now, &self.context.random);
            } else if sample.health.is_answer() && !sample.slow {
                machine.record_late_answer(now);
            }
        });
    }

    #[inline]
    pub fn notices_stalls(&self) -> bool {
        self.gate.load(Ordering::Relaxed) & NOTICES_STALLS != 0
    }

    pub fn stall_after(&self) -> StallAfter {
        self.locked.lock().machine.settings.stall_after
    }

    /// `key` is for telemetry.
    pub fn note_unanswered(&self, report: Unanswered, key: Option<Arc<str>>) {
        let now = clock::now();
        self.decide_with_log(now, None, &mut Deferred::default(), |machine, failures| {
            let before = machine.epoch;
            machine.note_unanswered(report, now, &self.context.random);
            if machine.epoch != before {
                let stalled = Failure { kind: FailureKind::STALLED, at: now, text: None, key };
                failures.get_or_insert_default().add_many(&stalled, machine.min_calls(), machine.settings.window);
            }
        });
    }

    /// Keeps a failure for telemetry, before its ticket is handed in.
    pub fn note_failure(&self, failure: Failure) {
        let Locked { machine, failures, .. } = &mut *self.locked.lock();
        failures.get_or_insert_default().add(failure, machine.settings.window);
    }

    /// Adds the failures in its window, or those that keep it open however old they are.
    pub fn add_failures_to(&self, summary: &mut FailureSummary, now: Time) {
        let Locked { machine, failures: Some(failures), .. } = &*self.locked.lock() else { return };
        summary.add(failures, machine.current_outage().map_or(now.before(machine.settings.window), |_| Time::MIN));
    }

    pub fn context(&self) -> &RegistryContext {
        &self.context
    }

    pub fn excuse_silence(&self) {
        let now = clock::now();
        self.decide(now, None, &mut Deferred::default(), |machine| machine.excuse_silence(now));
    }

    /// Forces the circuit, or with `None` resets it: on every instance, if it is shared.
    pub fn steer(&self, force: Option<Force>, now: Time, later: &mut Deferred) {
        self.decide(now, None, later, |machine| {
            // One order covers all keys.
            if let Some(peers) = machine.peers.as_mut().filter(|_| !self.keyed) {
                peers.order = Some(Order { given: now, force: force.clone() });
            }
            machine.steer(force, now);
        });
    }

    #[cfg(feature = "testing")]
    pub fn trip(&self, now: Time, later: &mut Deferred) {
        self.decide(now, None, later, |machine| machine.open(Cause::Forced, now, &self.context.random));
    }

    /// Joins the force that `other` is under, or the break that a test has started there. It gives the fleet no order.
    pub fn take_over_force(&self, other: &Self, later: &mut Deferred) {
        let (force, tripped) = {
            let machine = &other.locked.lock().machine;
            let trip = machine.current_outage().filter(|outage| outage.cause == Cause::Forced);
            (machine.forced.as_deref().cloned(), trip.map(|outage| outage.began))
        };
        let now = clock::now();
        self.decide(now, None, later, |machine| match (force, tripped) {
            (Some(force), _) => machine.steer(Some(force), now),
            (None, Some(began)) => machine.open(Cause::Forced, began, &self.context.random),
            (None, None) => {}
        });
    }

    pub fn state(&self) -> CircuitState {
        let machine = &self.locked.lock().machine;
        machine.state_at(clock::now)
    }

    /// Moves neither the window nor the break, since the reader may be on another clock than the calls.
    pub fn status(&self, now: Time) -> Status {
        if self.locked.lock().machine.force_has_ended(now) {
            self.decide(now, None, &mut Deferred::default(), |_| ());
        }
        let Locked { machine, enrolled, changes, outages, .. } = &mut *self.locked.lock();
        machine.add_successes(self.counts.collect(*enrolled));
        Status {
            state: machine.state(),
            mode: machine.settings.mode,
            age: now.since(machine.current_outage().map_or(machine.since, |outage| outage.began)),
            cause: machine.current_outage().map_or(machine.cause, |outage| outage.cause),
            is_down: machine.is_down(now),
            retry_after: machine.pause().and_then(|pause| time_left(&pause, now.max(machine.since))),
            force: machine.forced.as_deref().cloned(),
            window: machine.totals_at(now),
            changes: *changes,
            outages: *outages,
            in_sync: machine.peers.as_ref().map(|peers| peers.is_in_sync(now)),
        }
    }

    /// Runs a step of the machine on exact totals, then publishes the result, and enrols `stripe` if it is closed.
    fn decide<R>(
        &self,
        now: Time,
        stripe: Option<Stripe>,
        later: &mut Deferred,
        step: impl FnOnce(&mut Machine) -> R,
    ) -> R {
        self.decide_with_log(now, stripe, later, |machine, _| step(machine))
    }

    fn decide_with_log<R>(
        &self,
        now: Time,
        stripe: Option<Stripe>,
        later: &mut Deferred,
        step: impl FnOnce(&mut Machine, &mut Option<Box<FailureLog>>) -> R,
    ) -> R {
        let mut locked = self.locked.lock();
        let Locked { machine, enrolled, changes, outages, failures } = &mut *locked;
        let (from, epoch) = (machine.state(), machine.epoch);
        machine.catch_up(self.counts.collect(*enrolled), now);
        self.collect_refusals(machine);
        let result = step(machine, failures);

        if machine.epoch != epoch {
            *enrolled = StripeSet::default();
        }
        let fast_window = machine.fast_window();
        // Even before there is a fast window, so that the stripes are allocated by the first call and not by a later one.
        if let Some(stripe) = stripe.filter(|_| fast_window.is_some() || machine.admits_all()) {
            self.counts.enrol(stripe, machine.epoch, enrolled);
        }
        self.fast_window.set(fast_window);
        self.publish(machine);
        if let Some(waiters) = self.waiters.get() {
            let mut wakers = Wakers::default();
            waiters.follow(machine.admits(), &mut wakers);
            later.wake(wakers);
        }

        if from != machine.state() {
            *changes += 1;
            let event = self.change_from(from, machine, failures.as_deref_mut());
            *outages += u64::from(event.begins_outage());
            let context = self.context.clone();
            later.push(move || context.events.emit(&event));
        }
        result
    }

    /// The event for a change of state. The failures of an outage end with it.
    fn change_from(&self, from: CircuitState, machine: &Machine, log: Option<&mut FailureLog>) -> Event {
        let (to, switches, mut summary) = (machine.state(), &self.context.switches, FailureSummary::default());
        let key = log.as_ref().filter(|_| self.keyed).and_then(|log| switches.show(Detail::Keys, log.key()));
        match (to, log) {
            (CircuitState::Open, Some(log)) => {
                // Slow calls or the fleet may open it long after its last failure.
                log.forget_before(machine.since.before(machine.settings.window));
                summary.add(log, Time::MIN);
            }
            (CircuitState::Closed | CircuitState::ForcedClosed, Some(log)) => log.clear(),
            _ => {}
        }
        Event::StateChanged {
            circuit: self.name.clone(),
            from,
            to,
            cause: machine.cause,
            keyed: self.keyed,
            key,
            failures: summary.finish(switches),
            reason: machine.forced.as_ref().and_then(|force| force.reason.clone()),
        }
    }

    fn collect_refusals(&self, machine: &mut Machine) {
        machine.outage.iter_mut().for_each(|outage| outage.add_refusals(self.counts.collect_refusals()));
    }

    fn publish(&self, machine: &Machine) {
        let matter = machine.outage.as_ref().map_or(u64::MAX, |outage| outage.refusals_that_matter(&machine.settings));
        publish(&self.refusals_that_matter, matter, Ordering::Relaxed);
        self.pause.set(machine.pause());
        publish(&self.slow_after, machine.settings.slow_after.map_or(u64::MAX, clock::nanos), Ordering::Relaxed);
        publish(&self.gate, gate_of(machine), Ordering::Release);
    }
}

impl State for CircuitBreaker {
    type Settings = CircuitSettings;

    fn settings(options: &Options) -> (CircuitSettings, Option<bool>) {
        let settings = CircuitSettings::read(options);
        let per_key = settings.per_key;
        (settings, Some(per_key))
    }

    fn new(name: &Arc<str>, settings: Arc<CircuitSettings>, context: &Arc<RegistryContext>) -> Self {
        Self::create(name, Machine::new(settings, None, clock::now()), false, context)
    }

    fn for_key(&self, pinned: bool) -> Self {
        let model = &self.locked.lock().machine;
        let now = clock::now();
        // A break that a test has started is for the keys to come as well.
        let is_tripped = cfg!(feature = "testing")
            && (model.state(), model.cause) == (CircuitState::Open, Cause::Forced)
            && model.pause().is_some_and(|pause| now < pause.end);
        let machine =
            if is_tripped { model.copy() } else { Machine::new(model.settings.clone(), model.forced.clone(), now) };
        Self { keyed: true, ..Self::create(&self.name, machine, !pinned, &self.context) }
    }

    fn copy_for_key(&self, pinned: bool) -> Self {
        let Locked { machine, enrolled, .. } = &mut *self.locked.lock();
        machine.add_successes(self.counts.collect(*enrolled));
        Self { keyed: true, ..Self::create(&self.name, machine.copy(), !pinned, &self.context) }
    }

    fn configure(&self, settings: &Arc<CircuitSettings>, later: &mut Deferred) {
        let now = clock::now();
        self.decide(now, None, later, |machine| machine.configure(settings.clone(), now));
    }

    fn is_idle(&self, now: Time) -> bool {
        self.locked.lock().machine.is_idle(now)
    }

    fn is_as_new(&self, now: Time) -> bool {
        self.locked.lock().machine.is_as_new(now)
    }
}
