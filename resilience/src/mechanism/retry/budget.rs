//! The balance that holds retries and hedges back once they no longer help.
//!
//! Calls and answers are not told to it one by one, which would be a shared write. The policy counts them anyway, and the
//! balance is brought up to date from those counts whenever it is needed. Between two failures it only rises, so the
//! result is the same.

use std::time::Duration;

use crate::runtime::clock::Time;
use crate::runtime::sync::Mutex;

/// One retry, in the units of the balance. Whole units keep five deposits of 0.2 from summing to less than 1.
const ONE: u64 = 1_000_000_000;
const LEAST_CAPACITY: u32 = 100;
/// How much of the balance the retries of several calls at once may use, while they are likely to fail.
const SHARED_RESERVE: u64 = 10 * ONE;
/// Calls are taken to retry side by side for this long after one has been held back.
const CROWDED_FOR: Duration = Duration::from_secs(10);
const REFILL_AFTER: Duration = Duration::from_secs(60);
/// A run of this many answers, or of this many failures, is not luck.
const RUN: u64 = 8;
/// The weight that each outcome leaves to those before it, in the recent share of failures.
const MEMORY: f64 = 15.0 / 16.0;
/// Above this share, a retry is likely enough to fail that it is paid for before it goes.
const LIKELY_TO_FAIL: f64 = 0.45;
/// The time between the retries of the trickle is a quarter of the trouble's age, within these bounds.
const TRICKLE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));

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

/// What a policy has had so far, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub calls: u64,
    pub answers: u64,
    pub now: Time,
}

/// What the budget says of a retry. The most hopeful is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Permission {
    Denied,
    /// Not yet, but another retry is out, and will show whether the trouble is over.
    Undecided,
    Granted,
}

#[derive(Default)]
pub(crate) struct Budget(Mutex<Balance>);

#[derive(Clone, Copy, Default)]
struct Balance {
    /// How far it is below its capacity.
    spent: u64,
    /// The calls that are paid in.
    calls: u64,
    /// The retries that have been granted and have no outcome yet.
    outstanding: u64,
    last_granted: Option<Time>,
    last_denied: Option<Time>,
    trouble: Option<Trouble>,
}

/// How things stood at the last failure.
#[derive(Clone, Copy)]
struct Trouble {
    began: Time,
    last_failure: Time,
    answers: u64,
    failures_in_a_row: u64,
    failure_share: f64,
}

impl Budget {
    /// Notes a failure, and takes 1 if it was a `futile` retry or hedge.
    pub fn fail(&self, allowance: Allowance, futile: bool, traffic: Traffic) {
        let balance = &mut *self.0.lock();
        balance.update(allowance, traffic);
        balance.spent = balance.spent.saturating_add(if futile { ONE } else { 0 });
        let (run, before) = (balance.run_of_answers(traffic), balance.trouble);
        balance.trouble = Some(Trouble {
            began: before.filter(|_| run < RUN).map_or(traffic.now, |trouble| trouble.began),
            last_failure: traffic.now,
            answers: before.map_or(0, |trouble| trouble.answers).max(traffic.answers),
            failures_in_a_row: 1 + before.filter(|_| run == 0).map_or(0, |trouble| trouble.failures_in_a_row),
            failure_share: 1.0 - MEMORY * (1.0 - balance.failure_share(traffic)),
        });
    }

    /// A retry that goes must then be [granted](Self::grant).
    pub fn ask(&self, allowance: Allowance, traffic: Traffic) -> Permission {
        let balance = &mut *self.0.lock();
        balance.update(allowance, traffic);
        let Some(trouble) = balance.trouble else { return Permission::Granted };

        let is_alone =
            balance.outstanding == 0 && balance.last_denied.is_none_or(|last| traffic.now.since(last) >= CROWDED_FOR);
        let is_affordable = if is_alone || balance.failure_share(traffic) <= LIKELY_TO_FAIL {
            balance.spent <= allowance.capacity - ONE
        } else {
            balance.spent.saturating_add(balance.outstanding * ONE) <= SHARED_RESERVE - ONE
        };
        let is_over = balance.run_of_answers(traffic) >= if trouble.failures_in_a_row >= RUN { 1 } else { RUN };
        let pause = balance.last_granted.map_or(Duration::MAX, |last| traffic.now.since(last));
        if is_affordable || is_over || pause >= (traffic.now.since(trouble.began) / 4).clamp(TRICKLE.0, TRICKLE.1) {
            return Permission::Granted;
        }
        balance.last_denied = Some(traffic.now);
        if balance.outstanding > 0
            && balance.last_granted >= Some(trouble.last_failure)
            && traffic.now.since(trouble.last_failure) < TRICKLE.1
        {
            Permission::Undecided
        } else {
            Permission::Denied
        }
    }

    /// Counts a retry as outstanding, until it is [returned](Self::take_back).
    pub fn grant(&self, now: Time) {
        let mut balance = self.0.lock();
        (balance.outstanding, balance.last_granted) = (balance.outstanding + 1, Some(now));
    }

    pub fn take_back(&self) {
        self.0.lock().outstanding -= 1;
    }

    /// Pays in the calls so far, before the allowance changes.
    pub fn pay_in(&self, allowance: Allowance, calls: u64) {
        self.0.lock().pay_in(allowance, calls);
    }

    /// The balance, which may be negative. Reading it changes nothing, since the reader may be on another clock.
    pub fn balance(&self, allowance: Allowance, traffic: Traffic) -> f64 {
        let mut balance = *self.0.lock();
        balance.update(allowance, traffic);
        (i128::from(allowance.capacity) - i128::from(balance.spent)) as f64 / ONE as f64
    }
}

impl Balance {
    fn pay_in(&mut self, allowance: Allowance, calls: u64) {
        // The count was read before the lock was taken, so another thread may have brought a later one.
        self.spent = self.spent.saturating_sub(calls.saturating_sub(self.calls).saturating_mul(allowance.per_call));
        self.calls = self.calls.max(calls);
    }

    fn update(&mut self, allowance: Allowance, traffic: Traffic) {
        self.pay_in(allowance, traffic.calls);
        if self.trouble.take_if(|trouble| traffic.now.since(trouble.last_failure) >= REFILL_AFTER).is_some() {
            self.spent = 0;
        }
    }

    /// The answers since the last failure.
    fn run_of_answers(&self, traffic: Traffic) -> u64 {
        self.trouble.map_or(u64::MAX, |trouble| traffic.answers.saturating_sub(trouble.answers))
    }

    fn failure_share(&self, traffic: Traffic) -> f64 {
        let run = self.run_of_answers(traffic).min(1_000) as i32;
        self.trouble.map_or(0.0, |trouble| trouble.failure_share * MEMORY.powi(run))
    }
}
