//! When a replica is left out, and when it comes back.

use std::cell::RefCell;
use std::time::Duration;

use resilience::report::ReplicaSnapshot;
use resilience::{Cause, CircuitState, Hedge};
use tests::{HOUR, Outcome, TRANSIENT, ms, record_logs, secs};
use tokio::time::{sleep, timeout};
use tracing::Level;

use super::{Service, share};

#[tokio::test(start_paused = true)]
async fn four_failures_eject_a_replica_and_five_probes_bring_it_back() {
    let (logs, _guard) = record_logs(Level::INFO);
    let service = Service::in_order("ab");
    let policy = service.protected();
    service.kill("a");
    for _ in 0..6 {
        service.call(&policy).await.unwrap();
    }
    assert_eq!(service.sent(), "ababababbb");
    let a = service.replica("a");
    assert_eq!((a.state, a.cause, a.failures, a.ejections), (CircuitState::Open, Some(Cause::FailureRatio), 4, 1));

    sleep(a.retry_after.unwrap()).await;
    service.traffic(&policy, 3, ms(150)).await;
    assert_eq!(service.sent(), "abbb", "a probe fails");
    service.mend("a");
    sleep(secs(10)).await;
    service.traffic(&policy, 4, ms(20)).await;
    assert_eq!(service.replica("a").state, CircuitState::HalfOpen);
    service.call(&policy).await.unwrap();
    assert_eq!((service.sent(), service.ejected()), ("aaaaa".into(), String::new()));
    let logs = logs.take();
    assert_eq!(logs.len(), 2, "{logs:?}");
    assert!(logs[0].contains(r#"a replica is ejected replicas="stock" replica="a" cause="failure_ratio""#), "{logs:?}");
    assert!(logs[1].contains("a replica is back"), "{logs:?}");
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_fails_again_soon_after_its_return_goes_on_with_its_longer_breaks() {
    for (well_for, is_relapse) in [(secs(9), true), (secs(11), false)] {
        let service = Service::in_order("ab");
        let policy = service.protected();
        service.kill("a");
        service.traffic(&policy, 4, ms(5)).await;
        sleep(secs(30)).await;
        service.mend("a");
        service.traffic(&policy, 5, ms(20)).await;
        assert_eq!(service.ejected(), "");
        sleep(well_for).await;
        service.kill("a");
        service.traffic(&policy, 4, ms(5)).await;
        let left = service.replica("a").retry_after.unwrap();
        assert!(if is_relapse { left > secs(5) } else { left < secs(2) }, "{left:?} after {well_for:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_was_ejected_for_failing_is_forgiven_one_slow_probe_but_not_two() {
    let service = Service::of("ab");
    let policy = service.protected();
    service.kill("a");
    service.traffic(&policy, 200, ms(5)).await;
    service.tell("a", ms(200), Ok(()));
    sleep(secs(10)).await;
    service.sent();
    for state in [CircuitState::HalfOpen, CircuitState::Open] {
        while !service.sent().contains('a') {
            service.call(&policy).await.unwrap();
        }
        assert_eq!(service.replica("a").state, state);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_replica_is_ejected_but_not_when_all_are_slow() {
    let service = Service::of("abc");
    let policy = service.protected();
    service.traffic(&policy, 200, ms(5)).await;
    service.tell("a", ms(200), Ok(()));
    service.traffic(&policy, 400, ms(5)).await;
    assert_eq!((service.ejected(), service.replica("a").cause), ("a".into(), Some(Cause::SlowCalls)));
    service.tell("bc", ms(200), Ok(()));
    service.traffic(&policy, 200, ms(5)).await;
    assert_eq!(service.ejected(), "");
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_attempts_are_overtaken_by_their_hedges_is_ejected() {
    let service = Service::of("abc");
    let policy = service.policy(|policy| policy.hedge(Hedge::new().after(ms(15))));
    service.tell("a", HOUR, Ok(()));
    assert_eq!(service.traffic(&policy, 100, ms(5)).await, 0);
    assert_eq!((service.ejected(), service.replica("a").in_flight), ("a".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_first_replica_that_hangs_with_no_timeout_is_ejected() {
    for patience in [secs(1), secs(60)] {
        let service = Service::in_order("ab");
        let policy = service.protected();
        service.traffic(&policy, 20, ms(5)).await;
        service.tell("a", HOUR, Ok(()));
        let call = async |number| {
            sleep(ms(100) * number).await;
            timeout(patience, service.call(&policy)).await == Ok(Ok(()))
        };
        let served = futures_util::future::join_all((0..200).map(call)).await;
        assert!(served[70..].iter().filter(|served| !**served).count() <= 4, "{served:?}");
        assert_eq!((service.ejected(), service.outages()), ("a".into(), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn when_the_rest_fail_too_none_is_ejected_and_all_share_the_recovery() {
    let service = Service::of("abc");
    let policy = service.policy(|policy| policy);
    for name in ["a", "b", "c"] {
        service.kill(name);
        service.traffic(&policy, 100, ms(5)).await;
        assert_eq!(service.ejected(), ["a", "ab", ""][usize::from(name.as_bytes()[0] - b'a')]);
    }
    service.mend("abc");
    service.sent();
    service.traffic(&policy, 300, ms(2)).await;
    let sent = service.sent();
    assert!("abc".chars().all(|name| share(&sent, name) > 0.25), "{sent}");
}

#[tokio::test(start_paused = true)]
async fn errors_that_all_share_eject_none_for_long() {
    for failing in [0.02, 0.1, 0.3, 0.6] {
        let service = Service::of("abc");
        let (policy, mut rng) = (service.policy(|policy| policy), fastrand::Rng::with_seed(1));
        let mut calls_without_one = 0;
        for _ in 0..3_000 {
            service.tell("abc", ms(10), if rng.f64() < failing { Err(TRANSIENT) } else { Ok(()) });
            let _ = service.call(&policy).await;
            calls_without_one += usize::from(!service.ejected().is_empty());
        }
        assert!(calls_without_one < 150, "{calls_without_one} at {failing}");
    }
}

/// A thousand calls a second for 30 s, of which each replica answers a share of its own late.
async fn with_late_answers(service: Service, shares: [f64; 3], late: Duration) -> [ReplicaSnapshot; 3] {
    let (policy, rng) = (service.policy(|policy| policy.timeout(secs(1))), RefCell::new(fastrand::Rng::with_seed(1)));
    let request = async || -> Outcome {
        let share = shares[*service.replicas.pick()? as usize - 'a' as usize];
        let is_late = rng.borrow_mut().f64() < share;
        sleep(if is_late { late } else { ms(5) }).await;
        Ok(())
    };
    let call = async |number| {
        sleep(ms(number)).await;
        policy.run(request).await
    };
    futures_util::future::join_all((0..30_000).map(call)).await;
    ["a", "b", "c"].map(|name| service.replica(name))
}

#[tokio::test(start_paused = true)]
async fn slow_answers_and_timeouts_that_all_share_hardly_ever_eject_one_however_many_are_in_flight() {
    for (share, late) in [(0.2, ms(100)), (0.2, HOUR), (0.02, HOUR)] {
        let ejections = with_late_answers(Service::of("abc"), [share; 3], late).await.map(|replica| replica.ejections);
        assert!(ejections.iter().sum::<u64>() <= 2, "{ejections:?} where {share} take {late:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_alone_loses_half_of_its_requests_gets_few() {
    let [a, b, c] = with_late_answers(Service::of("abc"), [0.5, 0.0, 0.0], HOUR).await;
    assert!(a.attempts < 600 && b.ejections + c.ejections == 0, "{a:?} {b:?} {c:?}");
}

/// Its load cannot turn calls away from it, and it has them all for the second that a timeout takes.
#[tokio::test(start_paused = true)]
async fn a_first_replica_that_loses_half_of_its_requests_is_ejected_at_its_first_timeouts() {
    let [a, ..] = with_late_answers(Service::in_order("abc"), [0.5, 0.0, 0.0], HOUR).await;
    assert!((1..=3).contains(&a.ejections) && a.attempts < 1_100 * a.ejections, "{a:?}");
}

#[tokio::test(start_paused = true)]
async fn a_call_turns_to_an_ejected_replica_when_the_last_that_serves_keeps_failing() {
    let service = Service::in_order("ab");
    let policy = service.protected();
    service.kill("a");
    service.traffic(&policy, 4, ms(1)).await;
    service.mend("a");
    service.kill("b");
    service.sent();
    service.call(&policy).await.unwrap();
    assert_eq!(service.sent(), "bba");
}

#[tokio::test(start_paused = true)]
async fn attempts_from_before_its_return_do_not_eject_it_again() {
    let service = Service::in_order("ab");
    let policy = service.policy(|policy| policy);
    service.tell("a", secs(30), Err(TRANSIENT));
    tokio::join!(service.traffic(&policy, 10, ms(1)), async {
        sleep(secs(1)).await;
        service.kill("a");
        service.traffic(&policy, 4, ms(5)).await;
        service.mend("a");
        service.traffic(&policy, 100, ms(50)).await;
    });
    assert_eq!((service.ejected(), service.replica("a").ejections), (String::new(), 1));
}

#[tokio::test(start_paused = true)]
async fn those_that_serve_share_the_calls_of_one_that_is_ejected() {
    let service = Service::of("abc");
    let policy = service.protected();
    service.kill("a");
    service.traffic(&policy, 100, ms(5)).await;
    assert_eq!((service.ejected(), service.sent().is_empty()), ("a".into(), false));
    service.traffic(&policy, 300, ms(2)).await;
    let sent = service.sent();
    assert!(share(&sent, 'b') > 0.4 && share(&sent, 'c') > 0.4, "{sent}");
}

#[tokio::test(start_paused = true)]
async fn quick_probes_do_not_make_up_for_one_that_hangs() {
    let service = Service::in_order("ab");
    let policy = service.protected();
    service.kill("a");
    service.traffic(&policy, 4, ms(5)).await;
    sleep(secs(10)).await;
    service.mend("a");
    service.traffic(&policy, 2, ms(20)).await;
    service.tell("a", HOUR, Ok(()));
    let mut hung = Box::pin(service.call(&policy));
    timeout(ms(1), &mut hung).await.unwrap_err();
    service.mend("a");
    service.sent();
    service.traffic(&policy, 5, ms(20)).await;
    assert_eq!((service.sent(), service.replica("a").state), ("aabbb".into(), CircuitState::HalfOpen));
}
