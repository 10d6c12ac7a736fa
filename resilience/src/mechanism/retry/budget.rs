//! The balance that stops retries and hedges once they no longer help.
//!
//! Calls are not paid in one by one, which would be a shared write. The policy counts them anyway, and the balance is
//! brought up to date from that count whenever it is needed. Between two withdrawals it only rises, so the result is
//! the same.

use std::time::Duration;

use crate::runtime::clock::Time;
use crate::runtime::sync::Mutex;

/// One retry, in the units of the balance. Whole units keep five deposits of 0.2 from summing to less than 1.
const ONE: u64 = 1_000_000_000;
const LEAST_CAPACITY: u32 = 100;
const REFILL_AFTER: Duration = Duration::from_secs(60);

/// The budget's parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Allowance {
    per_call: u64,
    capacity: u64,
}

impl Allowance {
    pub fn new(per_call: f64, max: u32) -> Self {
        Self { per_call: (per_call * ONE as f64).ceil() as u64, capacity: u64::from(max.max(LEAST_CAPACITY)) * ONE }
    }
}

#[derive(Default)]
pub(crate) struct Budget(Mutex<Balance>);

#[derive(Clone, Copy, Default)]
struct Balance {
    /// How far the balance is below its capacity.
    spent: u64,
    /// The calls that are paid in.
    calls: u64,
    last_failure: Option<Time>,
}

impl Budget {
    /// Notes a failure, takes 1 if it was a `futile` retry or hedge, and says whether another may start. `calls` is the
    /// number of calls ever made.
    pub fn fail(&self, allowance: Allowance, futile: bool, calls: u64, now: Time) -> bool {
        let mut balance = self.0.lock();
        balance.update(allowance, calls, now);
        balance.last_failure = Some(now);
        balance.spent = balance.spent.saturating_add(if futile { ONE } else { 0 });
        balance.spent <= allowance.capacity - ONE
    }

    /// Pays in the calls so far, before the allowance changes.
    pub fn pay_in(&self, allowance: Allowance, calls: u64) {
        self.0.lock().pay_in(allowance, calls);
    }

    /// The balance, which may be negative. Reading it changes nothing, since the reader may be on another clock.
    pub fn balance(&self, allowance: Allowance, calls: u64, now: Time) -> f64 {
        let mut balance = *self.0.lock();
        balance.update(allowance, calls, now);
        (i128::from(allowance.capacity) - i128::from(balance.spent)) as f64 / ONE as f64
    }
}

impl Balance {
    fn pay_in(&mut self, allowance: Allowance, calls: u64) {
        // The count was read before the lock was taken, so another thread may have brought a later one.
        self.spent = self.spent.saturating_sub(calls.saturating_sub(self.calls).saturating_mul(allowance.per_call));
        self.calls = self.calls.max(calls);
    }

    fn update(&mut self, allowance: Allowance, calls: u64, now: Time) {
        self.pay_in(allowance, calls);
        if self.last_failure.is_some_and(|last| now.since(last) >= REFILL_AFTER) {
            self.spent = 0;
        }
    }
}
