//! A circuit that keeps every outcome.

use fastrand::Rng;
use resilience::CircuitState::{self, Closed, HalfOpen, Open};
use tests::ms;

use crate::pick;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    window: u64,
    window_calls: Option<u32>,
    min_calls: u32,
    failure_ratio: f64,
    failure_count: Option<u32>,
    consecutive_failures: Option<u32>,
    outage_after: u64,
    open_for: u64,
    max_open_for: Option<u64>,
    probes: u32,
}

impl Options {
    pub fn random(rng: &mut Rng) -> Self {
        Self {
            window: pick(rng, [50, 300, 3_600_000]),
            window_calls: pick(rng, [None, None, Some(3), Some(8)]),
            min_calls: rng.u32(1..8),
            failure_ratio: pick(rng, [0.25, 0.5, 0.75, 1.0]),
            failure_count: pick(rng, [None, None, Some(3)]),
            consecutive_failures: pick(rng, [None, None, Some(2)]),
            outage_after: pick(rng, [20, 3000]),
            open_for: pick(rng, [10, 50]),
            max_open_for: pick(rng, [None, Some(150)]),
            probes: rng.u32(1..4),
        }
    }

    /// Others for a reload. A time window keeps neither the order nor the moments of its outcomes, so it stays as it is.
    pub fn changed(self, rng: &mut Rng) -> Self {
        let new = Self::random(rng);
        Self { window: self.window, window_calls: self.window_calls.map(|old| new.window_calls.unwrap_or(old)), ..new }
    }

    /// The same, but so that it never opens.
    pub fn lenient(self) -> Self {
        Self { min_calls: u32::MAX, window_calls: None, consecutive_failures: None, ..self }
    }

    pub fn real(self, name: &str) -> resilience::Circuit {
        use resilience::Circuit;
        let circuit = Circuit::named(name).window(ms(self.window)).min_calls(self.min_calls).probes(self.probes);
        let circuit = circuit.failure_ratio(self.failure_ratio).outage_after(ms(self.outage_after));
        let circuit = circuit.open_for(ms(self.open_for)).open_jitter(0.0).stall_after(false);
        let circuit = self.window_calls.into_iter().fold(circuit, Circuit::window_calls);
        let circuit = self.failure_count.into_iter().fold(circuit, Circuit::failure_count);
        let circuit = self.consecutive_failures.into_iter().fold(circuit, Circuit::consecutive_failures);
        self.max_open_for.map(ms).into_iter().fold(circuit, Circuit::max_open_for)
    }
}

/// An outcome that counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Counted {
    Success,
    PermanentError,
    /// One that timed out has been failing `since` its start.
    Failure {
        is_repeat: bool,
        since: u64,
    },
}

#[derive(Clone)]
pub struct Circuit {
    pub options: Options,
    pub state: CircuitState,
    /// Its changes of state.
    pub changes: u32,
    changed_at: u64,
    /// When each outcome came, and whether it was a failure.
    outcomes: Vec<(u64, bool)>,
    emptied_at: u64,
    /// The failures since the last answer: since when each was failing, and whether it was a retry or a hedge.
    streak: Vec<(u64, bool)>,
    /// A permanent error has closed it, and nothing has confirmed that yet.
    in_doubt: bool,
    /// Each probe's call, and when it was admitted.
    probes: Vec<(usize, u64)>,
    probes_passed: usize,
    probes_failed: u32,
}

impl Circuit {
    pub fn new(options: Options, now: u64) -> Self {
        Self {
            options,
            state: Closed,
            changes: 0,
            changed_at: now,
            outcomes: Vec::new(),
            emptied_at: now,
            streak: Vec::new(),
            in_doubt: false,
            probes: Vec::new(),
            probes_passed: 0,
            probes_failed: 0,
        }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.trim();
    }

    pub fn close(&mut self, now: u64) {
        *self = Self { changes: self.changes + 1, ..Self::new(self.options, now) };
    }

    /// The outcomes in the window, and the failures among them.
    pub fn counts(&self, now: u64) -> (u32, u32) {
        let bucket = |time: u64| (time - self.emptied_at) / (self.options.window / 10);
        let counts = |(time, _): &&(u64, bool)| self.options.window_calls.is_some() || bucket(now) < bucket(*time) + 10;
        let window = self.outcomes.iter().filter(counts);
        (window.clone().count() as u32, window.filter(|(_, failed)| *failed).count() as u32)
    }

    pub fn break_left(&self, now: u64) -> Option<u64> {
        let Options { open_for, max_open_for, .. } = self.options;
        let length = max_open_for.map_or(open_for, |cap| cap.min(open_for << self.probes_failed.min(20)));
        (self.state == Open).then(|| (self.changed_at + length).saturating_sub(now))
    }

    pub fn admit(&mut self, call: usize, now: u64) -> bool {
        match self.break_left(now) {
            Some(0) => self.enter(HalfOpen, now),
            Some(_) => return false,
            None => {}
        }
        if self.state == HalfOpen {
            self.probes.retain(|(_, admitted)| now - admitted < self.options.open_for);
            if !self.probes.is_empty() && self.probes_passed + self.probes.len() >= self.options.probes as usize {
                return false;
            }
            self.probes.push((call, now));
        }
        true
    }

    pub fn leave(&mut self, call: usize, outcome: Option<Counted>, now: u64) {
        self.probes.retain(|(probe, _)| *probe != call);
        match outcome {
            None => {}
            Some(Counted::Failure { .. }) if self.state == HalfOpen => self.fail_probe(now),
            Some(answer) if self.state == HalfOpen => {
                self.probes_passed += 1;
                if self.probes_passed >= self.options.probes as usize {
                    let probes_failed = self.probes_failed;
                    self.close(now);
                    (self.in_doubt, self.probes_failed) = (answer == Counted::PermanentError, probes_failed);
                }
            }
            Some(outcome) => self.count(outcome, now),
        }
    }

    fn fail_probe(&mut self, now: u64) {
        self.probes_failed += 1;
        self.enter(Open, now);
    }

    fn count(&mut self, outcome: Counted, now: u64) {
        match outcome {
            Counted::Failure { is_repeat, since } => self.streak.push((since, is_repeat)),
            _ => self.streak.clear(),
        }
        let failed = !self.streak.is_empty();
        self.outcomes.push((now, failed));
        self.trim();
        self.in_doubt &= now - self.changed_at < self.options.window;
        if failed && self.in_doubt {
            return self.fail_probe(now);
        }
        self.in_doubt &= outcome != Counted::Success && self.counts(now).0 < self.enough();
        if self.should_open(now) {
            self.probes_failed = 0;
            self.enter(Open, now);
        }
    }

    fn enough(&self) -> u32 {
        self.options.min_calls.min(self.options.window_calls.unwrap_or(u32::MAX))
    }

    fn should_open(&self, now: u64) -> bool {
        let (options, (calls, failures), in_a_row) = (self.options, self.counts(now), self.streak.len() as u32);
        let (enough, callers) = (self.enough(), self.streak.iter().filter(|(_, is_repeat)| !is_repeat).count() as u32);
        let too_many = f64::from(failures) >= options.failure_ratio * f64::from(calls)
            || options.failure_count.is_some_and(|limit| failures >= limit);
        (calls >= enough && too_many)
            || options.consecutive_failures.is_some_and(|limit| in_a_row >= limit)
            || (in_a_row >= enough && callers >= enough.min(3) && now - self.streak[0].0 >= options.outage_after)
    }

    fn trim(&mut self) {
        let kept = self.options.window_calls.map_or(usize::MAX, |calls| calls as usize);
        self.outcomes.drain(..self.outcomes.len().saturating_sub(kept));
    }

    fn enter(&mut self, state: CircuitState, now: u64) {
        (self.state, self.changes, self.changed_at) = (state, self.changes + 1, now);
        (self.probes, self.probes_passed) = Default::default();
    }
}
