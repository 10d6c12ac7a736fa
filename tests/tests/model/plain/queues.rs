//! Overlapping calls of one attempt each, under a circuit, a rate limit and a bulkhead.

use std::cmp::Reverse;

use resilience::RejectionKind::{self, BulkheadFull, CircuitOpen, RateLimited};
use resilience::{CircuitState, Priority};

use super::circuit::{self, Circuit, Counted};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub circuit: circuit::Options,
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
    pub priority: Priority,
    /// The circuit's changes of state when it admitted the call.
    admitted_in: u32,
    /// It queued as a probe.
    is_ahead: bool,
}

pub struct Model {
    pub options: Options,
    /// In order of arrival.
    pub calls: Vec<Call>,
    pub circuit: Circuit,
    /// In thousandths.
    pub tokens: u64,
    pub now: u64,
}

impl Model {
    pub fn new(options: Options) -> Self {
        let (circuit, tokens) = (Circuit::new(options.circuit, 0), u64::from(options.burst) * 1000);
        Self { options, calls: Vec::new(), circuit, tokens, now: 0 }
    }

    pub fn running(&self) -> u64 {
        self.calls.iter().filter(|call| call.stage == Stage::Running).count() as u64
    }

    /// In the order in which they are served.
    pub fn queued(&self) -> Vec<usize> {
        let mut queued =
            Vec::from_iter((0..self.calls.len()).filter(|&id| matches!(self.calls[id].stage, Stage::Queued { .. })));
        queued.sort_by_key(|&id| (!self.calls[id].is_ahead, Reverse(self.calls[id].priority)));
        queued
    }

    pub fn begin(&mut self, cost: u32, priority: Priority) {
        let (id, price) = (self.calls.len(), u64::from(cost) * 1000);
        self.calls.push(Call { stage: Stage::Over, cost: 0, priority, admitted_in: 0, is_ahead: false });
        if !self.admit(id) {
            return self.leave(id, Stage::Refused(CircuitOpen), None);
        }
        if self.tokens < price {
            return self.leave(id, Stage::Refused(RateLimited), None);
        }
        (self.tokens, self.calls[id].cost) = (self.tokens - price, cost);
        if self.running() < self.options.concurrency.into() {
            self.calls[id].stage = Stage::Running;
        } else if self.queued().len() < self.options.queue as usize || self.displace_below(priority) {
            self.calls[id].is_ahead = self.circuit.state != CircuitState::Closed;
            self.calls[id].stage = Stage::Queued { until: self.now + self.options.max_wait };
        } else {
            self.leave(id, Stage::Refused(BulkheadFull), None);
        }
    }

    fn displace_below(&mut self, priority: Priority) -> bool {
        let last = self.queued().into_iter().rev().min_by_key(|&id| self.calls[id].priority);
        let lower = last.filter(|&id| self.calls[id].priority < priority);
        lower.inspect(|&id| self.leave(id, Stage::Refused(BulkheadFull), None)).is_some()
    }

    /// Ends a call, with its outcome if that is one that counts.
    pub fn end(&mut self, id: usize, outcome: Option<Counted>) {
        self.leave(id, Stage::Over, outcome.filter(|_| self.calls[id].admitted_in == self.circuit.changes));
        self.serve();
    }

    pub fn advance(&mut self, millis: u64) {
        self.now += millis;
        self.add_tokens(millis * u64::from(self.options.rate));
        for id in self.queued() {
            if matches!(self.calls[id].stage, Stage::Queued { until } if until <= self.now) {
                self.leave(id, Stage::Refused(BulkheadFull), None);
            }
        }
    }

    pub fn configure(&mut self, options: Options) {
        self.options = options;
        self.circuit.configure(options.circuit);
        self.add_tokens(0);
        self.serve();
    }

    fn add_tokens(&mut self, thousandths: u64) {
        self.tokens = (self.tokens + thousandths).min(u64::from(self.options.burst) * 1000);
    }

    fn leave(&mut self, id: usize, stage: Stage, outcome: Option<Counted>) {
        self.circuit.leave(id, outcome, self.now);
        if std::mem::replace(&mut self.calls[id].stage, stage) != Stage::Running {
            self.add_tokens(u64::from(self.calls[id].cost) * 1000);
        }
    }

    fn serve(&mut self) {
        for id in self.queued() {
            if self.running() >= self.options.concurrency.into() {
                break;
            } else if self.calls[id].admitted_in == self.circuit.changes || self.admit(id) {
                self.calls[id].stage = Stage::Running;
            } else {
                self.leave(id, Stage::Refused(CircuitOpen), None);
            }
        }
    }

    fn admit(&mut self, id: usize) -> bool {
        let admitted = self.circuit.admit(id, self.now);
        self.calls[id].admitted_in = self.circuit.changes;
        admitted
    }
}
