//! Nested calls that run one at a time, with no backoff.

use std::collections::{HashMap, HashSet};

use tests::{Outcome, PERMANENT, TRANSIENT};

use crate::nesting::{Body, NOT_SENT, Node, Request};

#[derive(Default)]
struct Attempt {
    times_out: u64,
    vouches: bool,
    unsafe_steps: i32,
    is_stopped: bool,
    /// The policies that have used up their retries in this attempt.
    spent: HashSet<usize>,
    /// Those that did in an earlier one.
    denied: HashSet<usize>,
}

#[derive(Default)]
pub struct Model {
    pub now: u64,
    runs: HashMap<usize, usize>,
    /// The outermost first.
    attempts: Vec<Attempt>,
}

impl Model {
    pub fn runs(&self, request: &Request) -> usize {
        self.runs.get(&request.id).copied().unwrap_or(0)
    }

    /// `None` if an enclosing attempt times out first.
    pub fn call(&mut self, node: &Node) -> Option<Outcome> {
        let options = node.options;
        let (is_unsafe, vouches) = (options.idempotent == Some(false), options.idempotent == Some(true));
        let (mut denied, mut retries) = (HashSet::new(), 0);
        loop {
            self.count_steps(is_unsafe.into());
            let times_out = self.now + options.timeout;
            self.attempts.push(Attempt { times_out, vouches, denied, ..Attempt::default() });
            let outcome = self.run(&node.body);
            let attempt = self.attempts.pop().unwrap();
            let outcome = outcome.or((self.now >= times_out).then_some(Err(TRANSIENT)))?;
            match &outcome {
                Ok(()) => self.attempts.iter_mut().for_each(|outer| _ = outer.denied.remove(&options.id)),
                Err(fault) if *fault == NOT_SENT => self.count_steps(-i32::from(is_unsafe)),
                Err(_) => {}
            }
            if outcome.is_ok() || outcome == Err(PERMANENT) {
                return Some(outcome);
            }
            let has_retries = retries < options.max && !self.attempts.iter().any(|a| a.denied.contains(&options.id));
            let has_stepped = (attempt.unsafe_steps > 0 && !vouches) || (is_unsafe && outcome != Err(NOT_SENT));
            if has_retries && (attempt.is_stopped || has_stepped) {
                return Some(outcome);
            }
            if !has_retries || self.now >= self.cutoff() {
                if retries > 0 {
                    let heeds = |outer: &&mut Attempt| !outer.denied.contains(&options.id);
                    self.attempts.iter_mut().filter(heeds).for_each(|outer| _ = outer.spent.insert(options.id));
                }
                return Some(outcome);
            }
            (denied, retries) = (&attempt.denied | &attempt.spent, retries + 1);
        }
    }

    fn run(&mut self, body: &Body) -> Option<Outcome> {
        match body {
            Body::Request(request) => {
                self.attempts.iter_mut().for_each(|attempt| attempt.is_stopped |= request.stops_retries);
                let (millis, outcome) = request.answer(self.runs(request));
                *self.runs.entry(request.id).or_default() += 1;
                let ends = self.now + millis;
                self.now = ends.min(self.cutoff());
                (self.now == ends).then_some(outcome)
            }
            Body::InTurn { calls, persists } => {
                let mut outcome = Ok(());
                for node in calls {
                    if outcome.is_ok() || *persists {
                        outcome = outcome.and(self.call(node)?);
                    }
                }
                Some(outcome)
            }
            Body::Joined(_) | Body::Spawned(_) => unreachable!("nothing overlaps in the plain model"),
        }
    }

    fn cutoff(&self) -> u64 {
        self.attempts.iter().map(|attempt| attempt.times_out).min().unwrap_or(u64::MAX)
    }

    fn count_steps(&mut self, change: i32) {
        for attempt in self.attempts.iter_mut().rev() {
            attempt.unsafe_steps += change;
            if attempt.vouches {
                break;
            }
        }
    }
}
