//! Loom runs each of these races of the real budget in every order.

use std::sync::Arc;

use loom::thread;

use super::{Allowance, Budget, Traffic};
use crate::runtime::clock::Time;

fn allowance() -> Allowance {
    Allowance::new(0.5, 3)
}

fn after(calls: u64) -> Traffic {
    Traffic { calls, answers: 0, now: Time::MIN }
}

fn with_balance(balance: u32) -> Arc<Budget> {
    let budget = Budget::default();
    (balance..100).for_each(|_| budget.fail(allowance(), true, after(0)));
    Arc::new(budget)
}

#[test]
fn two_retries_that_fail_together_are_both_paid_for() {
    loom::model(|| {
        let budget = with_balance(2);
        let threads =
            [budget.clone(), budget.clone()].map(|b| thread::spawn(move || b.fail(allowance(), true, after(0))));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(budget.balance(allowance(), after(0)), 0.0);
    });
}

#[test]
fn a_thread_that_brings_an_older_count_of_calls_has_none_paid_in_twice() {
    loom::model(|| {
        let budget = with_balance(2);
        let threads = [(budget.clone(), 4), (budget.clone(), 6)]
            .map(|(budget, calls)| thread::spawn(move || budget.fail(allowance(), true, after(calls))));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(budget.balance(allowance(), after(6)), 2.0 + 3.0 - 2.0);
    });
}
