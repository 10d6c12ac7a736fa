//! Whole calls, one after another: their retries, time limits, budget and fallback, with a circuit for each key.

use std::collections::BTreeMap;

use resilience::RejectionKind::{self, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Backoff, CircuitState, Counts};

use super::circuit::{self, Circuit};
use super::hedges;
use super::streams::Step;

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
    /// Takes the place of the retries.
    pub hedge: Option<hedges::Options>,
    pub first_item: u64,
    pub idle: u64,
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
    /// By a nested policy.
    Refused,
    Rejected(RejectionKind),
}

#[derive(Debug)]
pub struct Case {
    pub key: Key,
    /// How long each attempt would take, and how it would end. For a stream, a success is its first item.
    pub script: Vec<(u64, Answer)>,
    pub stream: Option<Vec<Step>>,
    /// The caller gives up after this long.
    pub patience: u64,
}

/// All that can be seen of a call.
#[derive(Debug, Default, PartialEq)]
pub struct Story {
    /// When each attempt started, and the time that it had.
    pub attempts: Vec<(u64, u64)>,
    /// When a stream's reader got each item.
    pub items: Vec<u64>,
    /// Whether the stream had its slot each time that the reader came back.
    pub held: Vec<bool>,
    /// `None` if it was cancelled.
    pub answer: Option<Answer>,
    pub fell_back: bool,
    pub ended: u64,
}

pub type Key = Option<&'static str>;

#[derive(Clone)]
pub struct Model {
    pub options: Options,
    pub circuits: BTreeMap<Key, Circuit>,
    pub now: u64,
    /// Two things happened in one instant, and the manual does not say in which order.
    pub met_a_tie: bool,
    /// Those of the latest call.
    pub(super) deadline: u64,
    pub(super) gives_up: u64,
    balance: i64,
    last_failure: u64,
}

impl Answer {
    pub(super) const PAST_DEADLINE: Self = Self::Rejected(DeadlineExceeded);

    pub(super) fn is_retried(self) -> bool {
        matches!(self, Self::Transient | Self::Hinted(_) | Self::NotSent | Self::Conflict | Self::Rejected(TimedOut))
    }

    /// Whether it is a failure, if the circuit counts it.
    pub(super) fn failed(self) -> Option<bool> {
        (!matches!(self, Self::Permanent | Self::Conflict | Self::Refused)).then_some(self != Self::Success)
    }
}

impl Model {
    pub fn new(options: Options) -> Self {
        let circuits = BTreeMap::from([(None, Circuit::new(options.circuit, 0))]);
        Self { options, circuits, now: 0, met_a_tie: false, deadline: 0, gives_up: 0, balance: FULL, last_failure: 0 }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.circuits.values_mut().for_each(|circuit| circuit.configure(options.circuit));
    }

    pub fn balance(&self) -> i64 {
        if self.now - self.last_failure >= 60_000 { FULL } else { self.balance }
    }

    pub(super) fn has_budget(&self) -> bool {
        self.balance() >= ONE
    }

    /// Notes an attempt that failed or lost.
    pub(super) fn charge(&mut self, is_extra: bool) {
        (self.balance, self.last_failure) = (self.balance() - if is_extra { ONE } else { 0 }, self.now);
    }

    pub fn call(&mut self, case: &Case) -> Story {
        let new = || Circuit::new(self.options.circuit, self.now);
        let (mut circuit, mut story) = (self.circuits.remove(&case.key).unwrap_or_else(new), Story::default());
        (self.deadline, self.gives_up) = (self.now + self.options.deadline, self.now + case.patience);
        self.balance = (self.balance() + self.options.budget).min(FULL);
        let first = match (circuit.admit(0, self.now), self.options.hedge) {
            (true, None) => self.retry(&mut circuit, case, &mut story),
            (true, Some(hedge)) => self.race(hedge, &mut circuit, case, &mut story),
            (false, _) => Some(Answer::Rejected(CircuitOpen)),
        };
        self.now = self.now.min(self.gives_up);
        let succeeded = first == Some(Answer::Success);
        let (answer, failed) = match &case.stream {
            Some(steps) if succeeded => self.read(steps, &mut story),
            _ => (first, first.and_then(Answer::failed)),
        };
        let counts = succeeded || self.options.counts == Counts::Calls;
        self.count(&mut circuit, failed.filter(|_| counts));
        self.circuits.insert(case.key, circuit);
        let fell_back = first.is_some_and(|answer| !matches!(answer, Answer::Success | Answer::Permanent));
        Story { answer, fell_back, ended: self.now, ..story }
    }

    /// When the next attempt will end if nothing drops it, and how.
    pub(super) fn start_attempt(&self, case: &Case, story: &mut Story) -> (u64, Answer) {
        let (length, answer) = case.script[story.attempts.len()];
        let first_item = if case.stream.is_some() { self.options.first_item } else { u64::MAX };
        let allowed = self.options.timeout.min(first_item).min(self.deadline - self.now);
        story.attempts.push((self.now, allowed));
        let ends = self.now + length.min(allowed);
        let cut = if ends == self.deadline { Answer::PAST_DEADLINE } else { Answer::Rejected(TimedOut) };
        (ends, if length > allowed { cut } else { answer })
    }

    /// A success is left for the end of the call, since a stream may yet fail.
    pub(super) fn end_attempt(&mut self, circuit: &mut Circuit, answer: Answer, is_extra: bool) {
        if self.options.counts == Counts::Attempts && answer != Answer::Success {
            self.count(circuit, answer.failed());
        }
        if !matches!(answer, Answer::Success | Answer::Permanent | Answer::Refused) {
            self.charge(is_extra);
        }
    }

    /// An open circuit has either refused the attempt, or changed its state since it admitted it.
    fn count(&self, circuit: &mut Circuit, failed: Option<bool>) {
        circuit.leave(0, failed.filter(|_| circuit.state != CircuitState::Open), self.now);
    }

    fn retry(&mut self, circuit: &mut Circuit, case: &Case, story: &mut Story) -> Option<Answer> {
        let options = self.options;
        for retries in 0.. {
            let answer;
            (self.now, answer) = self.start_attempt(case, story);
            if self.now > self.gives_up {
                return None;
            }
            self.end_attempt(circuit, answer, retries > 0);

            let wait = self.backoff(retries).max(if let Answer::Hinted(hint) = answer { hint } else { 0 });
            let goes_on = answer.is_retried()
                && retries < options.max
                && (options.idempotent || answer == Answer::NotSent)
                && circuit.state != CircuitState::Open
                && self.has_budget()
                && wait <= options.max_delay
                && self.now + wait < self.deadline;
            if !goes_on {
                return Some(answer);
            }
            self.now += wait;
            if self.now > self.gives_up {
                return None;
            }
            assert!(options.counts == Counts::Calls || circuit.admit(0, self.now));
        }
        unreachable!("`max` ends it")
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
