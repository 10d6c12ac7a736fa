//! Loom runs each of these races of a reload with the calls that it must not disturb, in every order.
//!
//! Loom's threads share the real thread-locals, so each model has one caller.

use std::sync::Arc;

use loom::thread;

use super::{Bindings, Plan, PlanCell, PolicyState};
use crate::options::{Group, Options};

/// Plans are told apart by their `max_keys`.
fn plan(number: u32) -> Plan {
    let mut options = Options::default();
    [Group::Policy, Group::Stream, Group::Http].into_iter().for_each(|group| options.fill(group, &Options::default()));
    let mut plan = Plan::new(
        Arc::new(PolicyState::new("model".into(), &Arc::default())),
        &options,
        Bindings::default(),
        None,
        super::Consent::Repeats,
    );
    plan.policy.max_keys = number;
    plan
}

fn next_calls_plan(plans: &PlanCell) -> u32 {
    plans.call().plan().policy.max_keys
}

fn reload(plans: &Arc<PlanCell>, number: u32) -> thread::JoinHandle<()> {
    let (plans, plan) = (plans.clone(), plan(number));
    thread::spawn(move || plans.replace(plan))
}

#[test]
fn calls_that_race_with_a_reload_never_go_back_to_the_old_plan_and_later_ones_have_the_new() {
    for has_called in [false, true] {
        loom::model(move || {
            let plans = Arc::new(PlanCell::new(plan(1)));
            let earlier = has_called.then(|| plans.call());
            let reload = reload(&plans, 2);
            let racers = [(); 2].map(|()| next_calls_plan(&plans));
            reload.join().unwrap();
            assert!(racers.is_sorted(), "{racers:?}");
            // The call in flight keeps its plan, and ending leaves it to no other.
            assert!(earlier.is_none_or(|call| call.plan().policy.max_keys == 1));
            assert_eq!(next_calls_plan(&plans), 2);
        });
    }
}

#[test]
fn after_two_reloads_that_race_with_a_call_the_next_call_has_the_plan_that_won() {
    loom::model(|| {
        let plans = Arc::new(PlanCell::new(plan(1)));
        let reloads = [2, 3].map(|number| reload(&plans, number));
        next_calls_plan(&plans);
        reloads.into_iter().for_each(|reload| reload.join().unwrap());
        assert_eq!(next_calls_plan(&plans), plans.plan().policy.max_keys);
    });
}
