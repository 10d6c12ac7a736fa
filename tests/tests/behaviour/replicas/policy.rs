//! What the policy's circuit, budget and hints make of one replica's trouble.

use resilience::{Circuit, CircuitState, Counts, Policy, Retry};
use tests::{FATAL, HOUR, TRANSIENT, hinted, ms, secs, timed};

use super::Service;

#[tokio::test(start_paused = true)]
async fn no_call_is_lost_and_the_circuit_stays_closed_while_one_replica_serves() {
    for service in [Service::of, Service::in_order] {
        for (latency, outcome) in [(ms(1), Err(TRANSIENT)), (ms(500), Err(TRANSIENT)), (HOUR, Ok(()))] {
            let service = service("abc");
            let policy = service.policy(|policy| policy.circuit("stock").retry(Retry::new()).timeout(secs(1)));
            service.traffic(&policy, 20, ms(1)).await;
            service.tell("ab", latency, outcome);
            assert_eq!(service.traffic(&policy, 1_500, ms(2)).await, 0, "{latency:?}");
            assert_eq!((service.outages(), service.ejected()), (0, "ab".into()), "{latency:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failures_that_are_not_retried_do_not_open_it_either_but_are_reported() {
    for counts in [Counts::Attempts, Counts::Calls] {
        let service = Service::in_order("ab");
        let policy = service.policy(|policy| policy.circuit(Circuit::named("stock").counts(counts)));
        service.tell("a", ms(100), Err(FATAL));
        assert_eq!(service.traffic(&policy, 50, ms(1)).await, 50);
        assert_eq!((service.outages(), service.call(&policy).await), (0, Ok(())));
        assert_eq!(service.registry.snapshot().policies[0].failures, [("Fault", 50)]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_circuit_opens_when_all_fail_and_closes_for_good_when_one_is_back() {
    for (latency, outcome) in [(ms(1), Err(TRANSIENT)), (HOUR, Ok(()))] {
        let service = Service::of("abc");
        let policy = service.policy(|policy| policy.circuit("stock").retry(Retry::new()).timeout(secs(1)));
        service.traffic(&policy, 100, ms(5)).await;
        service.sent();
        service.tell("abc", latency, outcome);
        service.traffic(&policy, 2_000, ms(5)).await;
        let sent = service.sent().len();
        assert!(service.outages() == 1 && sent < 400, "{sent} requests, {} outages", service.outages());

        service.mend("b");
        service.traffic(&policy, 1_000, ms(10)).await;
        assert_eq!(service.traffic(&policy, 200, ms(5)).await, 0);
        assert_eq!((service.registry.circuit("stock").unwrap().state(), service.outages()), (CircuitState::Closed, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_budget_holds_when_all_fail() {
    let service = Service::of("abc");
    service.kill("abc");
    service.traffic(&service.policy(|policy| policy.retry(Retry::new())), 2_000, ms(5)).await;
    let sent = service.sent().len();
    assert!(sent < 2_600, "{sent}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_fails_after_its_nested_call_was_answered_has_failed_by_itself() {
    let service = Service::of("abc");
    let (outer, inner) = (service.policy(|policy| policy.circuit("stock")), Policy::builder("inner"));
    let inner = inner.build_in(&service.registry).unwrap();
    for _ in 0..10 {
        outer.run(|| async { service.call(&inner).await.and(Err::<(), _>(TRANSIENT)) }).await.unwrap_err();
    }
    assert_eq!(service.outages(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_hint_holds_only_for_the_replica_that_gave_it() {
    let service = Service::in_order("ab");
    let policy = service.policy(|policy| policy.retry(Retry::new().jitter(0.0)));
    service.tell("a", ms(0), Err(hinted(HOUR)));
    assert_eq!(timed(service.call(&policy)).await, (Ok(()), ms(110)));
    assert_eq!(service.sent(), "ab");

    service.tell("a", ms(0), Err(hinted(secs(3))));
    service.kill("b");
    let policy = service.policy(|policy| policy.retry(Retry::new().max(2).jitter(0.0)));
    assert_eq!((timed(service.call(&policy)).await.1, service.sent()), (secs(3), "aba".into()));
}
