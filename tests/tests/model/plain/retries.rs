//! Whole calls, one after another: their retries, time limits, budget and fallback, with a circuit for each key.

use std::collections::BTreeMap;

use resilience::RejectionKind::{self, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Backoff, CircuitState, Counts};

use super::budget::{Budget, ONE};
use super::circuit::{self, Circuit, Counted};
use super::hedges;
use super::streams::Step;

/// The failures that it takes for a key that has answered to be taken for dead.
const LIVES: u32 = 7;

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
    key: Key,
    /// The attempt that ended last.
    last: Attempt,
    /// That of all calls, and that of the keys that are answering.
    budgets: [Budget; 2],
    lives: BTreeMap<Key, u32>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Attempt {
    pub ends: u64,
    pub is_extra: bool,
    /// When it started, if it ran until its timeout.
    timed_out_from: Option<u64>,
}

impl Answer {
    pub(super) const PAST_DEADLINE: Self = Self::Rejected(DeadlineExceeded);

    pub(super) fn is_retried(self) -> bool {
        matches!(self, Self::Transient | Self::Hinted(_) | Self::NotSent | Self::Conflict | Self::Rejected(TimedOut))
    }

    fn is_answer(self) -> bool {
        matches!(self, Self::Success | Self::Permanent)
    }
}

impl Model {
    pub fn new(options: Options) -> Self {
        let circuits = BTreeMap::from([(None, Circuit::new(options.circuit, 0))]);
        let (now, met_a_tie, deadline, gives_up, key, last, budgets, lives) = Default::default();
        Self { options, circuits, now, met_a_tie, deadline, gives_up, key, last, budgets, lives }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.circuits.values_mut().for_each(|circuit| circuit.configure(options.circuit));
    }

    pub fn balance(&self) -> i64 {
        self.budgets[0].balance(self.now)
    }

    pub(super) fn can_afford_hedge(&self) -> bool {
        self.balance() >= ONE
    }

    /// The budgets that the latest call may use.
    fn own_budgets(&mut self) -> &mut [Budget] {
        let is_answering = self.lives.get(&self.key).is_some_and(|lives| *lives > 0);
        &mut self.budgets[..1 + usize::from(is_answering)]
    }

    /// Notes an attempt that failed or lost.
    pub(super) fn charge(&mut self, is_extra: bool) {
        let now = self.now;
        self.own_budgets().iter_mut().for_each(|budget| budget.fail(is_extra, now));
        self.lives.entry(self.key).and_modify(|lives| *lives = lives.saturating_sub(1));
    }

    pub fn call(&mut self, case: &Case) -> Story {
        let new = || Circuit::new(self.options.circuit, self.now);
        let (mut circuit, mut story) = (self.circuits.remove(&case.key).unwrap_or_else(new), Story::default());
        (self.deadline, self.gives_up) = (self.now + self.options.deadline, self.now + case.patience);
        self.key = case.key;
        self.budgets.iter_mut().for_each(|budget| budget.pay_in(self.options.budget));
        let first = match (circuit.admit(0, self.now), self.options.hedge) {
            (true, None) => self.retry(&mut circuit, case, &mut story),
            (true, Some(hedge)) => self.race(hedge, &mut circuit, case, &mut story),
            (false, _) => Some(Answer::Rejected(CircuitOpen)),
        };
        self.now = self.now.min(self.gives_up);
        let succeeded = first == Some(Answer::Success);
        let (answer, counted) = match &case.stream {
            Some(steps) if succeeded => {
                if circuit.state == CircuitState::HalfOpen {
                    self.count(&mut circuit, first);
                }
                self.last.timed_out_from = None;
                let (answer, counted) = self.read(steps, &mut story);
                (answer, counted.filter(|_| circuit.state == CircuitState::Closed))
            }
            _ => (first, first),
        };
        self.count(&mut circuit, counted.filter(|_| succeeded || self.options.counts == Counts::Calls));
        self.circuits.insert(case.key, circuit);
        let fell_back = first.is_some_and(|answer| !answer.is_answer());
        Story { answer, fell_back, ended: self.now, ..story }
    }

    /// When the next attempt will end if nothing drops it, and how.
    pub(super) fn start_attempt(&self, case: &Case, story: &mut Story) -> (Attempt, Answer) {
        let ((length, answer), is_extra) = (case.script[story.attempts.len()], !story.attempts.is_empty());
        let timeout = self.options.timeout.min(if case.stream.is_some() { self.options.first_item } else { u64::MAX });
        let allowed = timeout.min(self.deadline - self.now);
        story.attempts.push((self.now, allowed));
        let ends = self.now + length.min(allowed);
        let cut = if ends == self.deadline { Answer::PAST_DEADLINE } else { Answer::Rejected(TimedOut) };
        let timed_out_from = (ends == self.now + timeout).then_some(self.now);
        (Attempt { ends, is_extra, timed_out_from }, if length > allowed { cut } else { answer })
    }

    /// A success is left for the end of the call, since a stream may yet fail.
    pub(super) fn end_attempt(&mut self, circuit: &mut Circuit, attempt: Attempt, answer: Answer) {
        self.last = attempt;
        if self.options.counts == Counts::Attempts && answer != Answer::Success {
            self.count(circuit, Some(answer));
        }
        if answer.is_answer() {
            self.budgets.iter_mut().for_each(|budget| budget.answer(self.now));
            self.lives.extend(self.key.map(|key| (Some(key), LIVES)));
        } else if answer != Answer::Refused {
            self.charge(attempt.is_extra);
        }
    }

    /// An open circuit has either refused the attempt, or changed its state since it admitted it.
    fn count(&self, circuit: &mut Circuit, answer: Option<Answer>) {
        let counted = answer.filter(|_| circuit.state != CircuitState::Open).and_then(|answer| match answer {
            Answer::Success => Some(Counted::Success),
            Answer::Permanent => Some(Counted::PermanentError),
            Answer::Conflict | Answer::Refused => None,
            _ => Some(Counted::Failure {
                is_repeat: self.last.is_extra && self.options.counts == Counts::Attempts,
                since: self.last.timed_out_from.unwrap_or(self.now),
            }),
        });
        circuit.leave(0, counted, self.now);
    }

    fn retry(&mut self, circuit: &mut Circuit, case: &Case, story: &mut Story) -> Option<Answer> {
        // The waits that it has begun, and the budgets that have granted its latest attempt.
        let (mut waits, mut granted_by) = (0, 0);
        loop {
            let (attempt, answer) = self.start_attempt(case, story);
            self.now = attempt.ends;
            let was_answered = answer.is_answer() && self.now <= self.gives_up;
            self.budgets[..granted_by].iter_mut().for_each(|budget| budget.end_retry(was_answered));
            if self.now > self.gives_up {
                return None;
            }
            self.end_attempt(circuit, attempt, answer);
            if !answer.is_retried() {
                return Some(answer);
            }

            let goes = self.budget_allows() && circuit.break_left(self.now).is_none();
            let hint = if let Answer::Hinted(hint) = answer { hint } else { 0 };
            let wait = self.next_wait(circuit, &mut waits, hint);
            let Some(wait) = wait.filter(|_| self.options.idempotent || answer == Answer::NotSent) else {
                return Some(answer);
            };
            if goes {
                granted_by = self.grant();
                self.now += wait;
                if self.now > self.gives_up {
                    self.budgets[..granted_by].iter_mut().for_each(|budget| budget.end_retry(false));
                    return None;
                }
                assert!(self.admits(circuit));
            } else if self.hold_back(circuit, &mut waits, wait)? {
                granted_by = self.grant();
            } else {
                self.last.timed_out_from = None;
                return Some(answer);
            }
        }
    }

    /// Whether the retry goes in the end, or `None` if the caller gives up first.
    fn hold_back(&mut self, circuit: &mut Circuit, waits: &mut u32, mut wait: u64) -> Option<bool> {
        loop {
            self.sleep(wait)?;
            let is_admitted = self.admits(circuit);
            let is_probe = is_admitted && circuit.state == CircuitState::HalfOpen;
            if is_probe || (self.budget_allows() && is_admitted) {
                return Some(true);
            }
            match self.next_wait(circuit, waits, 0) {
                Some(next) => wait = next,
                None if is_admitted && self.budgets[0].trickles_within(wait, self.now) => return self.overtime(wait),
                None => return Some(false),
            }
        }
    }

    fn overtime(&mut self, last_wait: u64) -> Option<bool> {
        let (ends, look) = ((self.now + self.options.max_delay).min(self.deadline - 1), (last_wait / 4).max(10));
        self.met_a_tie |= look % 2 == 1 || (look > 10 && !last_wait.is_multiple_of(4));
        while self.now + look <= ends {
            self.sleep(look)?;
            if self.budget_allows() {
                return Some(true);
            }
        }
        Some(false)
    }

    fn sleep(&mut self, wait: u64) -> Option<()> {
        self.now += wait;
        (self.now < self.gives_up).then_some(())
    }

    fn admits(&self, circuit: &mut Circuit) -> bool {
        self.options.counts == Counts::Calls || circuit.admit(0, self.now)
    }

    fn budget_allows(&mut self) -> bool {
        let now = self.now;
        let said = Vec::from_iter(self.own_budgets().iter_mut().map(|budget| budget.allows(now)));
        self.met_a_tie |= said.contains(&None);
        said.contains(&Some(true))
    }

    /// Returns how many budgets have granted the retry.
    fn grant(&mut self) -> usize {
        let now = self.now;
        self.own_budgets().iter_mut().for_each(|budget| budget.grant(now));
        self.own_budgets().len()
    }

    /// Takes the next wait of the backoff, unless there is none or no retry could follow it.
    fn next_wait(&self, circuit: &Circuit, waits: &mut u32, hint: u64) -> Option<u64> {
        let (wait, break_left) = (self.backoff(*waits).max(hint), circuit.break_left(self.now).unwrap_or(0));
        let rest: u64 = (*waits..self.options.max).map(|step| self.backoff(step)).sum();
        let goes_on = *waits < self.options.max
            && wait <= self.options.max_delay
            && break_left <= rest.max(wait)
            && self.now + wait.max(break_left) < self.deadline;
        *waits += 1;
        goes_on.then_some(wait)
    }

    fn backoff(&self, step: u32) -> u64 {
        let factor = match self.options.backoff {
            Backoff::Exp => 1 << step,
            Backoff::Linear => 1 + u64::from(step),
            _ => 1,
        };
        (self.options.delay * factor).min(self.options.max_delay)
    }
}
