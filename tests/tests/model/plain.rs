//! A circuit, a rate limit and a bulkhead as plainly as they can be written. Times are in milliseconds.

use resilience::CircuitState::{self, Closed, HalfOpen, Open};
use resilience::RejectionKind::{self, BulkheadFull, CircuitOpen, RateLimited};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub window_calls: Option<u32>,
    pub min_calls: u32,
    pub failure_ratio: f64,
    pub failure_count: Option<u32>,
    pub consecutive_failures: Option<u32>,
    pub outage_after: u64,
    pub open_for: u64,
    pub max_open_for: Option<u64>,
    pub probes: u32,
    pub rate: u32,
    pub burst: u32,
    pub concurrency: u32,
    pub queue: u32,
    pub max_wait: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Queued { until: u64 },
    Running,
    Refused(RejectionKind),
    Over,
}

pub struct Call {
    pub stage: Stage,
    cost: u32,
    /// The circuit's changes of state when it admitted the call.
    admitted_in: u32,
}

pub struct Model {
    pub options: Options,
    /// In order of arrival.
    pub calls: Vec<Call>,
    pub state: CircuitState,
    /// Whether each outcome was a failure.
    pub window: Vec<bool>,
    /// In thousandths.
    pub tokens: u64,
    now: u64,
    changes: u32,
    changed_at: u64,
    /// When each failure since the last success came.
    streak: Vec<u64>,
    /// Each probe's call, and when it was admitted.
    probes: Vec<(usize, u64)>,
    probes_passed: usize,
    probes_failed: u32,
}

impl Model {
    pub fn new(options: Options) -> Self {
        let (calls, window, streak, probes) = Default::default();
        let (now, changes, changed_at, probes_passed, probes_failed) = Default::default();
        let (state, tokens) = (Closed, u64::from(options.burst) * 1000);
        Self {
            options,
            calls,
            state,
            window,
            tokens,
            now,
            changes,
            changed_at,
            streak,
            probes,
            probes_passed,
            probes_failed,
        }
    }

    pub fn running(&self) -> u64 {
        self.calls.iter().filter(|call| call.stage == Stage::Running).count() as u64
    }

    pub fn queued(&self) -> Vec<usize> {
        (0..self.calls.len()).filter(|&id| matches!(self.calls[id].stage, Stage::Queued { .. })).collect()
    }

    pub fn begin(&mut self, cost: u32) {
        let (id, price) = (self.calls.len(), u64::from(cost) * 1000);
        self.calls.push(Call { stage: Stage::Over, cost: 0, admitted_in: 0 });
        if !self.admit(id) {
            return self.leave(id, Stage::Refused(CircuitOpen));
        }
        if self.tokens < price {
            return self.leave(id, Stage::Refused(RateLimited));
        }
        (self.tokens, self.calls[id].cost) = (self.tokens - price, cost);
        if self.running() < self.options.concurrency.into() {
            self.calls[id].stage = Stage::Running;
        } else if self.queued().len() < self.options.queue as usize {
            self.calls[id].stage = Stage::Queued { until: self.now + self.options.max_wait };
        } else {
            self.leave(id, Stage::Refused(BulkheadFull));
        }
    }

    /// Ends a call, with whether it `failed` if its outcome is one that counts.
    pub fn end(&mut self, id: usize, failed: Option<bool>) {
        if let Some(failed) = failed.filter(|_| self.calls[id].admitted_in == self.changes) {
            self.record(failed);
        }
        self.leave(id, Stage::Over);
        self.serve();
    }

    pub fn advance(&mut self, millis: u64) {
        self.now += millis;
        self.add_tokens(millis * u64::from(self.options.rate));
        for id in self.queued() {
            if matches!(self.calls[id].stage, Stage::Queued { until } if until <= self.now) {
                self.leave(id, Stage::Refused(BulkheadFull));
            }
        }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.add_tokens(0);
        self.trim_window();
        self.serve();
    }

    pub fn close(&mut self) {
        (self.window, self.streak, self.probes_failed) = Default::default();
        self.enter(Closed);
    }

    pub fn break_left(&self) -> Option<u64> {
        let Options { open_for, max_open_for, .. } = self.options;
        let length = max_open_for.map_or(open_for, |cap| cap.min(open_for << self.probes_failed.min(20)));
        (self.state == Open).then(|| (self.changed_at + length).saturating_sub(self.now))
    }

    fn add_tokens(&mut self, thousandths: u64) {
        self.tokens = (self.tokens + thousandths).min(u64::from(self.options.burst) * 1000);
    }

    fn leave(&mut self, id: usize, stage: Stage) {
        self.probes.retain(|(probe, _)| *probe != id);
        if std::mem::replace(&mut self.calls[id].stage, stage) != Stage::Running {
            self.add_tokens(u64::from(self.calls[id].cost) * 1000);
        }
    }

    fn serve(&mut self) {
        for id in self.queued() {
            if self.running() >= self.options.concurrency.into() {
                break;
            } else if self.calls[id].admitted_in == self.changes || self.admit(id) {
                self.calls[id].stage = Stage::Running;
            } else {
                self.leave(id, Stage::Refused(CircuitOpen));
            }
        }
    }

    fn admit(&mut self, id: usize) -> bool {
        match self.break_left() {
            Some(0) => self.enter(HalfOpen),
            Some(_) => return false,
            None => {}
        }
        if self.state == HalfOpen {
            self.probes.retain(|(_, admitted)| self.now - admitted < self.options.open_for);
            if !self.probes.is_empty() && self.probes_passed + self.probes.len() >= self.options.probes as usize {
                return false;
            }
            self.probes.push((id, self.now));
        }
        self.calls[id].admitted_in = self.changes;
        true
    }

    fn record(&mut self, failed: bool) {
        if self.state == HalfOpen {
            self.probes_passed += 1;
            if failed {
                self.probes_failed += 1;
                self.enter(Open);
            } else if self.probes_passed >= self.options.probes as usize {
                self.close();
            }
            return;
        }
        if failed {
            self.streak.push(self.now)
        } else {
            self.streak.clear()
        }
        self.window.push(failed);
        self.trim_window();
        if self.should_open() {
            self.enter(Open);
        }
    }

    fn should_open(&self) -> bool {
        let options = self.options;
        let (calls, in_a_row) = (self.window.len() as u32, self.streak.len() as u32);
        let failures = self.window.iter().filter(|failed| **failed).count() as u32;
        let enough = options.min_calls.min(options.window_calls.unwrap_or(u32::MAX));
        let too_many = f64::from(failures) >= options.failure_ratio * f64::from(calls)
            || options.failure_count.is_some_and(|limit| failures >= limit);
        (calls >= enough && too_many)
            || options.consecutive_failures.is_some_and(|limit| in_a_row >= limit)
            || (in_a_row.min(failures) >= enough && self.now - self.streak[0] >= options.outage_after)
    }

    fn trim_window(&mut self) {
        let kept = self.options.window_calls.map_or(usize::MAX, |calls| calls as usize);
        self.window.drain(..self.window.len().saturating_sub(kept));
    }

    fn enter(&mut self, state: CircuitState) {
        (self.state, self.changes, self.changed_at) = (state, self.changes + 1, self.now);
        (self.probes, self.probes_passed) = Default::default();
    }
}
