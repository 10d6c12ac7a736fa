//! Whole calls, one after another: their retries, time limits, budget and fallback, with a circuit for each key.

use std::collections::BTreeMap;

use resilience::RejectionKind::{self, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Backoff, CircuitState, Counts};

use super::circuit::{self, Circuit};

/// One retry. The balance is in tenths.
const ONE: i64 = 10;
const FULL: i64 = 100 * ONE;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub circuit: circuit::Options,
    pub counts: Counts,
    pub max: u32,
    pub backoff: Backoff,
    pub delay: u64,
    pub max_delay: u64,
    pub idempotent: bool,
    /// In tenths.
    pub budget: i64,
    pub timeout: u64,
    pub deadline: u64,
}

/// How an attempt ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Success,
    Transient,
    Hinted(u64),
    NotSent,
    Conflict,
    Fatal,
    Permanent,
    Rejected(RejectionKind),
}

/// All that can be seen of a call.
#[derive(Debug, Default, PartialEq)]
pub struct Story {
    /// When each attempt started, and the time that it had.
    pub attempts: Vec<(u64, u64)>,
    /// `None` if it was cancelled.
    pub answer: Option<Answer>,
    pub fell_back: bool,
    pub ended: u64,
}

pub type Key = Option<&'static str>;

pub struct Model {
    pub options: Options,
    pub circuits: BTreeMap<Key, Circuit>,
    pub now: u64,
    balance: i64,
    last_failure: u64,
}

impl Answer {
    fn is_retried(self) -> bool {
        matches!(self, Self::Transient | Self::Hinted(_) | Self::NotSent | Self::Conflict | Self::Rejected(TimedOut))
    }

    /// Whether it is a failure, if the circuit counts it.
    fn failed(self) -> Option<bool> {
        (!matches!(self, Self::Permanent | Self::Conflict)).then_some(self != Self::Success)
    }
}

impl Model {
    pub fn new(options: Options) -> Self {
        let circuits = BTreeMap::from([(None, Circuit::new(options.circuit, 0))]);
        Self { options, circuits, now: 0, balance: FULL, last_failure: 0 }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.circuits.values_mut().for_each(|circuit| circuit.configure(options.circuit));
    }

    pub fn balance(&self) -> i64 {
        if self.now - self.last_failure >= 60_000 { FULL } else { self.balance }
    }

    /// A call whose attempts would take this long and end so, and whose caller gives up after `patience`.
    pub fn call(&mut self, key: Key, script: &[(u64, Answer)], patience: u64) -> Story {
        let mut circuit = self.circuits.remove(&key).unwrap_or_else(|| Circuit::new(self.options.circuit, self.now));
        let (mut attempts, gives_up) = (Vec::new(), self.now + patience);
        self.balance = (self.balance() + self.options.budget).min(FULL);
        let answer = match circuit.admit(0, self.now) {
            true => self.attempt(&mut circuit, script, gives_up, &mut attempts),
            false => Some(Answer::Rejected(CircuitOpen)),
        };
        self.now = self.now.min(gives_up);
        let counts = self.options.counts == Counts::Calls && !attempts.is_empty();
        circuit.leave(0, answer.and_then(Answer::failed).filter(|_| counts), self.now);
        self.circuits.insert(key, circuit);
        let fell_back = answer.is_some_and(|answer| !matches!(answer, Answer::Success | Answer::Permanent));
        Story { attempts, answer, fell_back, ended: self.now }
    }

    fn attempt(
        &mut self,
        circuit: &mut Circuit,
        script: &[(u64, Answer)],
        gives_up: u64,
        attempts: &mut Vec<(u64, u64)>,
    ) -> Option<Answer> {
        let (options, deadline) = (self.options, self.now + self.options.deadline);
        for (retries, &(length, answer)) in (0..).zip(script) {
            let allowed = options.timeout.min(deadline - self.now);
            attempts.push((self.now, allowed));
            self.now += length.min(allowed);
            if self.now > gives_up {
                return None;
            }
            let cut = Answer::Rejected(if self.now == deadline { DeadlineExceeded } else { TimedOut });
            let answer = if length > allowed { cut } else { answer };
            if options.counts == Counts::Attempts {
                circuit.leave(0, answer.failed(), self.now);
            }
            if !matches!(answer, Answer::Success | Answer::Permanent) {
                (self.balance, self.last_failure) = (self.balance() - if retries > 0 { ONE } else { 0 }, self.now);
            }

            let wait = self.backoff(retries).max(if let Answer::Hinted(hint) = answer { hint } else { 0 });
            let goes_on = answer.is_retried()
                && retries < options.max
                && (options.idempotent || answer == Answer::NotSent)
                && circuit.state != CircuitState::Open
                && self.balance >= ONE
                && wait <= options.max_delay
                && self.now + wait < deadline;
            if !goes_on {
                return Some(answer);
            }
            self.now += wait;
            if self.now > gives_up {
                return None;
            }
            assert!(options.counts == Counts::Calls || circuit.admit(0, self.now));
        }
        unreachable!("the script is longer than `max`")
    }

    fn backoff(&self, retries: u32) -> u64 {
        let factor = match self.options.backoff {
            Backoff::Exp => 1 << retries,
            Backoff::Linear => 1 + u64::from(retries),
            _ => 1,
        };
        (self.options.delay * factor).min(self.options.max_delay)
    }
}
