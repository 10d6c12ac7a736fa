//! Values that the builder refuses, and extreme ones that it takes.

use std::time::Duration;

use resilience::{Backoff, Bulkhead, Circuit, Policy, PolicyBuilder, Registry, Retry};
use tests::{Subject, TRANSIENT, hinted, ms, secs};
use tokio::time::{advance, sleep};

fn policy() -> PolicyBuilder {
    Policy::builder("orders")
}

#[track_caller]
fn assert_refused(builder: PolicyBuilder, option: &str, accepts: &str) {
    let registry = Registry::new();
    let message = builder.build_in(&registry).unwrap_err().to_string();
    for part in ["`orders`", &format!("`{option}`"), accepts, file!()] {
        assert!(message.contains(part), "{part} is not in: {message}");
    }
    assert!(registry.policy_names().is_empty() && registry.circuits().is_empty());
}

#[test]
fn a_ratio_must_be_above_zero_and_at_most_one() {
    for ratio in [0.0, -0.0, -0.5, 1.000_001, f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        let accepts = "above 0 and at most 1";
        assert_refused(policy().circuit(Circuit::new().failure_ratio(ratio)), "circuit.failure_ratio", accepts);
        assert_refused(policy().retry(Retry::new().budget(ratio)), "retry.budget", accepts);
    }
}

#[test]
fn a_jitter_must_be_from_zero_to_one() {
    for jitter in [-0.001, 1.001, f64::NAN, f64::INFINITY] {
        assert_refused(policy().circuit(Circuit::new().open_jitter(jitter)), "circuit.open_jitter", "from 0 to 1");
        assert_refused(policy().retry(Retry::new().jitter(jitter)), "retry.jitter", "from 0 to 1");
    }
}

#[test]
fn a_multiplier_must_be_finite_and_not_shrink_the_wait() {
    for multiplier in [0.0, 0.5, -2.0, f64::NAN, f64::INFINITY] {
        assert_refused(policy().retry(Retry::new().multiplier(multiplier)), "retry.multiplier", "at least 1");
    }
}

#[test]
fn a_count_must_be_at_least_one() {
    assert_refused(policy().circuit(Circuit::new().min_calls(0)), "circuit.min_calls", "from 1");
    assert_refused(policy().circuit(Circuit::new().probes(0)), "circuit.probes", "from 1");
    assert_refused(policy().circuit(Circuit::new().failure_count(0)), "circuit.failure_count", "from 1");
    assert_refused(policy().bulkhead(Bulkhead::new().concurrency(0)), "bulkhead.concurrency", "from 1");
}

#[test]
fn a_duration_must_be_above_zero() {
    let zero = Duration::ZERO;
    assert_refused(policy().timeout(zero), "timeout", "above 0");
    assert_refused(policy().deadline(zero), "deadline", "above 0");
    assert_refused(policy().circuit(Circuit::new().window(zero)), "circuit.window", "above 0");
    assert_refused(policy().circuit(Circuit::new().open_for(zero)), "circuit.open_for", "above 0");
    assert_refused(policy().circuit(Circuit::new().outage_after(zero)), "circuit.outage_after", "or false");
    assert_refused(policy().retry(Retry::new().delay(zero).max_delay(zero)), "retry.max_delay", "above 0");
}

#[test]
fn a_cap_below_the_delay_is_refused() {
    assert_refused(policy().retry(Retry::new().delay(secs(2)).max_delay(secs(1))), "retry.max_delay", "`retry.delay`");
    assert_refused(policy().retry(Retry::new().max_delay(ms(50))), "retry.max_delay", "built-in default");
}

#[test]
fn a_name_must_be_neither_empty_nor_huge() {
    assert_refused(policy().circuit(""), "circuit.name", "1 to 250 bytes");
    assert_refused(policy().bulkhead("é".repeat(1_000).as_str()), "bulkhead.name", "1 to 250 bytes");
    assert!(Policy::builder("").build_in(Registry::new()).unwrap_err().to_string().contains("must not be empty"));
}

#[test]
fn the_mistakes_of_all_groups_are_reported_together() {
    let builder = policy().circuit(Circuit::new().probes(0)).retry(Retry::new().jitter(2.0)).timeout(Duration::ZERO);
    assert_eq!(builder.build_in(Registry::new()).unwrap_err().problems().len(), 3);
}

/// Mostly in strides: left to itself, the clock would stop at each of 10,000 attempts that time out at once.
async fn pass_ten_seconds() {
    sleep(ms(2_500)).await;
    for _ in 0..75 {
        advance(ms(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_mix_of_extreme_values_panics_or_waits_beyond_the_cap() {
    let (mut random, registry) = (fastrand::Rng::with_seed(1), Registry::seeded(1));
    let (mut retries, mut longest) = (0, 0);
    for _ in 0..400 {
        let spans =
            [Duration::from_nanos(1), secs(1), secs(9_999_999_999), Duration::from_nanos(u64::MAX), Duration::MAX];
        let mut span = || random.choice(spans).unwrap();
        let [window, open_for, outage_after, max_wait, hint] = [(); 5].map(|()| span());
        let [[delay, max_delay], [per_attempt, per_call]] =
            [(); 2].map(|()| [span(), span()]).map(|[a, b]| [a.min(b), a.max(b)]);
        let [min_calls, probes, failure_count, concurrency, queue] =
            [(); 5].map(|()| random.choice([1, u32::MAX]).unwrap());
        let [ratio, budget, jitter] = [(); 3].map(|()| random.choice([f64::MIN_POSITIVE, 1.0]).unwrap());
        let backoffs = [Backoff::Exp, Backoff::Linear, Backoff::Constant, Backoff::Decorrelated];

        let circuit = Circuit::new().window(window).open_for(open_for).outage_after(outage_after).open_jitter(jitter);
        let retry = Retry::new().delay(delay).max_delay(max_delay).jitter(jitter).budget(budget);
        let retry = retry.backoff(random.choice(backoffs).unwrap()).multiplier(random.choice([1.0, f64::MAX]).unwrap());
        // Each round rebuilds the policy of the last, so its states meet the changes too.
        let builder = policy()
            .circuit(circuit.min_calls(min_calls).probes(probes).failure_count(failure_count).failure_ratio(ratio))
            .retry(retry.max(random.choice([0, 3, u32::MAX]).unwrap()))
            .bulkhead(Bulkhead::new().concurrency(concurrency).queue(queue).max_wait(max_wait))
            .timeout(per_attempt)
            .deadline(per_call);
        let subject = Subject::built(builder, &registry);

        let failing = subject.script([Err(TRANSIENT), Err(hinted(hint)), Err(TRANSIENT), Ok(())]);
        let calls = async { tokio::join!(failing, subject.hang(), subject.call(Ok(()))) };
        tokio::select! { biased; _ = calls => {}, () = pass_ten_seconds() => {} }
        let waits = subject.waits();
        assert!(waits.iter().all(|wait| *wait <= max_delay), "{waits:?} pass {max_delay:?}");
        assert!(subject.counts().budget.unwrap().is_finite() && subject.load() == (0, 0));
        (retries, longest) = (retries + waits.len(), longest.max(waits.len()));
        if random.bool() {
            registry.reset_all();
        }
    }
    // Doubling overflows an `f64` after 1,024 steps.
    assert!(retries > longest + 100 && longest > 1_024, "only {retries} retries, at most {longest} in a round");
}
