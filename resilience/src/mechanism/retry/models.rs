//! Loom runs each of these races of the real budget in every order.

use std::sync::Arc;

use loom::thread;

use super::{Allowance, Budget};
use crate::runtime::clock::Time;

const NOW: Time = Time::MIN;

fn allowance() -> Allowance {
    Allowance::new(0.5, 3)
}

fn with_balance(balance: u32) -> Arc<Budget> {
    let budget = Budget::default();
    (balance..100).for_each(|_| _ = budget.fail(allowance(), true, 0, NOW));
    Arc::new(budget)
}

#[test]
fn of_two_retries_that_fail_together_on_a_balance_of_two_one_may_go_on() {
    loom::model(|| {
        let budget = with_balance(2);
        let threads =
            [budget.clone(), budget.clone()].map(|b| thread::spawn(move || b.fail(allowance(), true, 0, NOW)));
        let [one, other] = threads.map(|thread| thread.join().unwrap());
        assert_ne!(one, other);
        assert_eq!(budget.balance(allowance(), 0, NOW), 0.0);
    });
}

#[test]
fn a_thread_that_brings_an_older_count_of_calls_has_none_paid_in_twice() {
    loom::model(|| {
        let budget = with_balance(10);
        let threads = [(budget.clone(), 4), (budget.clone(), 6)]
            .map(|(budget, calls)| thread::spawn(move || budget.fail(allowance(), true, calls, NOW)));
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [true, true]);
        assert_eq!(budget.balance(allowance(), 6, NOW), 10.0 + 3.0 - 2.0);
    });
}
