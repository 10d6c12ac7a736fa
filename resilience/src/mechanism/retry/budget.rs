//! The balance that holds retries and hedges back once they no longer help.
//!
//! Calls and answers are not told to it one by one, which would be a shared write. The policy counts them anyway, and the
//! balance is brought up to date from those counts whenever it is needed. Between two failures it only rises, so the
//! result is the same.

use std::time::Duration;

use super::outlook::Outlook;
use crate::runtime::clock::Time;
use crate::runtime::sync::Mutex;

/// One retry, in the units of the balance. Whole units keep five deposits of 0.2 from summing to less than 1.
const ONE: u64 = 1_000_000_000;
const LEAST_CAPACITY: u32 = 100;
/// How many retries of several calls at once may be out or have failed, while they are likely to fail.
const SHARED_RESERVE: u64 = 10;
/// Calls are taken to retry side by side for this long after one has been held back.
const CROWDED_FOR: Duration = Duration::from_secs(10);
const REFILL_AFTER: Duration = Duration::from_secs(60);
const SAVINGS_HALVE_IN: Duration = Duration::from_secs(60);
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
    /// Answers are coming, but as many retries are out as they justify.
    Soon,
    /// On the balance, or as the trickle.
    Granted,
    /// Because answers are coming.
    Welcome,
}

/// How many retries have been granted, and how many of those are over.
#[derive(Clone, Copy, Default)]
pub(crate) struct Grants {
    pub made: u64,
    pub ended: u64,
}

/// It allocates when it is first changed, since most policies never need theirs.
#[derive(Default)]
pub(crate) struct Budget(Mutex<Option<Box<Balance>>>);

#[derive(Clone, Copy, Default)]
struct Balance {
    /// How far it is below its capacity.
    spent: u64,
    /// What retries may use beyond the balance, while most attempts are answered.
    savings: f64,
    /// The calls that are paid in.
    calls: u64,
    updated: Option<Time>,
    grants: Grants,
    last_granted: Option<Time>,
    /// Of the retries.
    answered_in_a_row: u64,
    last_denied: Option<Time>,
    last_beyond_doubt: Option<Time>,
    /// `None` while nothing has failed.
    outlook: Option<Outlook>,
}

impl Budget {
    /// Notes a failure, and takes 1 if it was a `futile` retry or hedge.
    pub fn fail(&self, allowance: Allowance, futile: bool, traffic: Traffic) {
        let mut locked = self.0.lock();
        let balance = locked.get_or_insert_default();
        balance.update(allowance, traffic);
        if futile {
            balance.spent = balance.spent.saturating_add(ONE);
        } else if balance.spent == 0 {
            // A batch pays in before its retries fail, when there is no room for that.
            balance.savings += allowance.per_call as f64;
        }
        balance.outlook = Some(Outlook::after_failure(balance.outlook, traffic.answers, traffic.now));
    }

    /// Asks for a retry that has been held back for `waited`. One that goes must then be [granted](Self::grant).
    pub fn ask(&self, allowance: Allowance, traffic: Traffic, waited: Duration) -> Permission {
        let (mut locked, Traffic { answers, now, .. }) = (self.0.lock(), traffic);
        let balance = locked.get_or_insert_default();
        balance.update(allowance, traffic);
        let Some(outlook) = balance.outlook else { return Permission::Granted };
        let out = balance.grants.made - balance.grants.ended;
        let committed = balance.spent.saturating_add((out + 1) * ONE);

        // Where failures are quicker than answers, the first retries to go make things look bad again for the rest.
        let was_well = balance.last_beyond_doubt.is_some_and(|last| now.since(last) < waited);
        let likely = if was_well { u64::MAX } else { outlook.wave_if_likely(answers, balance.answered_in_a_row) };
        let is_affordable = committed.saturating_sub(balance.savings as u64) <= allowance.capacity;
        let wave = outlook.wave_if_over(answers).max(if is_affordable { likely } else { 0 });
        if out < wave {
            return Permission::Welcome;
        }
        let is_alone = out == 0 && balance.last_denied.is_none_or(|last| now.since(last) >= CROWDED_FOR);
        let reserve = if is_alone { allowance.capacity } else { SHARED_RESERVE * ONE };
        if committed <= reserve || balance.until_trickle(now).is_zero() {
            return Permission::Granted;
        }
        balance.last_denied = Some(now);
        if wave > 0 || likely > 0 || balance.answered_in_a_row > 0 { Permission::Soon } else { Permission::Denied }
    }

    /// Counts a retry as out, until it is [returned](Self::take_back).
    pub fn grant(&self, now: Time) {
        let mut locked = self.0.lock();
        let balance = locked.get_or_insert_default();
        (balance.grants.made, balance.last_granted) = (balance.grants.made + 1, Some(now));
    }

    pub fn take_back(&self, was_answered: bool) {
        let mut locked = self.0.lock();
        let balance = locked.get_or_insert_default();
        balance.grants.ended += 1;
        if was_answered {
            balance.answered_in_a_row += 1;
            balance.savings += (ONE / 2) as f64;
            // The trickle goes on without a pause for as long as it is answered.
            balance.last_granted = None;
        } else {
            balance.answered_in_a_row = 0;
        }
    }

    /// The grants so far, and the time until the trickle makes another.
    pub fn grants(&self, now: Time) -> (Grants, Duration) {
        let balance = self.read();
        (balance.grants, balance.until_trickle(now))
    }

    /// Pays in the calls so far, before the allowance changes.
    pub fn pay_in(&self, allowance: Allowance, calls: u64) {
        self.0.lock().get_or_insert_default().pay_in(allowance, calls);
    }

    /// The balance, which may be negative. Reading it changes nothing, since the reader may be on another clock.
    pub fn balance(&self, allowance: Allowance, traffic: Traffic) -> f64 {
        let mut balance = self.read();
        balance.update(allowance, traffic);
        (i128::from(allowance.capacity) - i128::from(balance.spent)) as f64 / ONE as f64
    }

    fn read(&self) -> Balance {
        self.0.lock().as_deref().copied().unwrap_or_default()
    }
}

impl Balance {
    fn pay_in(&mut self, allowance: Allowance, calls: u64) {
        // The count was read before the lock was taken, so another thread may have brought a later one.
        let deposit = calls.saturating_sub(self.calls).saturating_mul(allowance.per_call);
        self.spent = self.spent.saturating_sub(deposit);
        self.calls = self.calls.max(calls);
    }

    fn update(&mut self, allowance: Allowance, Traffic { calls, answers, now }: Traffic) {
        self.pay_in(allowance, calls);
        let elapsed = self.updated.replace(now).map_or(Duration::ZERO, |last| now.since(last));
        self.savings *= 0.5_f64.powf(elapsed.div_duration_f64(SAVINGS_HALVE_IN));
        if self.outlook.take_if(|outlook| now.since(outlook.last_failure) >= REFILL_AFTER).is_some() {
            self.spent = 0;
        }
        if self.outlook.is_some_and(|outlook| outlook.is_beyond_doubt(answers)) {
            self.last_beyond_doubt = Some(now);
        }
    }

    fn until_trickle(&self, now: Time) -> Duration {
        let (Some(outlook), Some(last)) = (self.outlook, self.last_granted) else { return Duration::ZERO };
        (now.since(outlook.trouble_began) / 4).clamp(TRICKLE.0, TRICKLE.1).saturating_sub(now.since(last))
    }
}

#[cfg(test)]
mod tests {
    use super::Permission::{Denied, Granted, Soon, Welcome};
    use super::*;
    use crate::mechanism::fixtures::{alone, assert_near, at, ms};

    const ALLOWANCE: Allowance = Allowance { per_call: ONE / 5, capacity: 100 * ONE };

    fn traffic(answers: u64, millis: u64) -> Traffic {
        Traffic { calls: 0, answers, now: at(millis) }
    }

    /// After this many retries have failed, with one more out.
    fn after_futile(retries: u32) -> Budget {
        let budget = Budget::default();
        (0..retries).for_each(|_| budget.fail(ALLOWANCE, true, traffic(0, 0)));
        budget.grant(at(0));
        budget
    }

    fn ask(budget: &Budget, answers: u64, millis: u64) -> Permission {
        budget.ask(ALLOWANCE, traffic(answers, millis), Duration::ZERO)
    }

    #[test]
    fn side_by_side_ten_retries_may_be_out_or_have_failed_and_then_a_trickle_goes() {
        alone(|| {
            assert_eq!(ask(&after_futile(8), 0, 0), Granted);
            assert_eq!([99, 100].map(|millis| ask(&after_futile(9), 0, millis)), [Denied, Granted]);
        });
    }

    #[test]
    fn a_retry_is_soon_to_go_while_anything_is_answered() {
        alone(|| {
            let budget = after_futile(9);
            assert_eq!(ask(&budget, 1, 0), Welcome);
            (0..3).for_each(|_| budget.grant(at(0)));
            assert_eq!(ask(&budget, 1, 0), Soon);

            budget.take_back(true);
            budget.grant(at(0));
            assert_eq!(ask(&budget, 0, 0), Soon);
            budget.take_back(false);
            assert_eq!(ask(&budget, 0, 0), Denied);
        });
    }

    #[test]
    fn a_likely_answer_welcomes_only_a_retry_that_the_balance_and_the_savings_can_pay_for() {
        alone(|| {
            let after_four_answered = |futile| {
                let budget = after_futile(futile);
                for _ in 0..4 {
                    budget.take_back(true);
                    budget.grant(at(0));
                }
                ask(&budget, 0, 0)
            };
            assert_eq!([100, 101].map(after_four_answered), [Welcome, Soon]);
        });
    }

    #[test]
    fn a_retry_is_welcome_if_all_was_well_at_some_time_while_it_was_held_back() {
        alone(|| {
            let budget = after_futile(1);
            (0..9).for_each(|_| budget.fail(ALLOWANCE, true, traffic(100, 0)));
            assert_eq!([50, 51].map(|waited| budget.ask(ALLOWANCE, traffic(100, 50), ms(waited))), [Denied, Welcome]);
        });
    }

    #[test]
    fn first_failures_save_what_a_full_balance_has_no_room_for_and_savings_halve_in_a_minute() {
        alone(|| {
            let budget = Budget::default();
            [false, false, true, false].into_iter().for_each(|futile| budget.fail(ALLOWANCE, futile, traffic(0, 0)));
            assert_near(budget.read().savings, 0.4 * ONE as f64);
            budget.fail(ALLOWANCE, true, traffic(0, 60_000));
            assert_near(budget.read().savings, 0.2 * ONE as f64);
        });
    }

    #[test]
    fn calls_before_a_change_of_the_allowance_pay_in_at_the_old_one() {
        alone(|| {
            let budget = after_futile(50);
            budget.pay_in(ALLOWANCE, 10);
            assert_eq!(budget.balance(Allowance::new(1.0, 3), Traffic { calls: 11, ..traffic(0, 0) }), 53.0);
        });
    }
}
