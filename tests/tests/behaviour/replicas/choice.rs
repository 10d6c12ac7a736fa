//! Which replica is picked, and how a set changes.

use resilience::{Hedge, RejectionKind, Replicas, Retry};
use tests::{HOUR, PERMANENT, kind, ms, secs};

use super::{Service, members, share, sorted};

#[tokio::test(start_paused = true)]
async fn equal_replicas_share_light_and_heavy_traffic() {
    let service = Service::of("abc");
    for gap in [ms(50), ms(1)] {
        service.traffic(&service.protected(), 900, gap).await;
        let sent = service.sent();
        assert!("abc".chars().all(|name| (0.28..0.39).contains(&share(&sent, name))), "{sent}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_somewhat_slower_gets_less_and_stays() {
    let service = Service::of("abc");
    service.tell("a", ms(35), Ok(()));
    service.traffic(&service.protected(), 1_500, ms(3)).await;
    assert!((0.03..0.17).contains(&share(&service.sent(), 'a')));
    assert_eq!(service.replica("a").ejections, 0);
}

#[tokio::test(start_paused = true)]
async fn quick_permanent_errors_draw_no_traffic_and_eject_nobody() {
    let service = Service::of("abc");
    service.tell("a", ms(0), Err(PERMANENT));
    service.traffic(&service.protected(), 2_000, ms(1)).await;
    let drawn = share(&service.sent(), 'a');
    assert!(drawn < 0.37, "{drawn}");
    assert_eq!((service.ejected(), service.replica("a").latency), (String::new(), None));
}

#[tokio::test(start_paused = true)]
async fn retries_try_every_replica_before_any_again() {
    for earlier in 0..20 {
        let service = Service::of("abc");
        service.traffic(&service.protected(), earlier, ms(1)).await;
        service.sent();
        service.kill("abc");
        service.call(&service.policy(|policy| policy.retry(Retry::new().max(5)))).await.unwrap_err();
        let sent = service.sent();
        assert_eq!((&*sorted(&sent[..3]), &sent[..3]), ("abc", &sent[3..]));
    }
}

#[tokio::test(start_paused = true)]
async fn hedges_go_to_other_replicas() {
    let service = Service::of("abc");
    service.tell("abc", secs(1), Ok(()));
    service.call(&service.policy(|policy| policy.hedge(Hedge::new().after(ms(10)).max(2)))).await.unwrap();
    assert_eq!(sorted(&service.sent()), "abc");
}

#[tokio::test(start_paused = true)]
async fn in_order_keeps_to_the_first_however_slow_and_retries_down_the_list() {
    let service = Service::in_order("cab");
    let policy = service.protected();
    service.traffic(&policy, 50, ms(1)).await;
    service.tell("c", secs(2), Ok(()));
    service.traffic(&policy, 50, ms(100)).await;
    assert_eq!(service.sent(), "c".repeat(100));
    service.kill("ca");
    service.call(&policy).await.unwrap();
    assert_eq!(service.sent(), "cab");
}

#[tokio::test(start_paused = true)]
async fn the_retry_of_an_enclosing_call_avoids_what_a_nested_one_tried() {
    let service = Service::in_order("abc");
    service.kill("a");
    service.tell("b", HOUR, Ok(()));
    let inner = resilience::Policy::builder("inner").build_in(&service.registry).unwrap();
    let outer = service.policy(|policy| policy.retry(Retry::new()).timeout(secs(1)));
    outer.run(|| service.call(&inner)).await.unwrap();
    assert_eq!(service.sent(), "abc");

    let twice = || async { service.call(&inner).await.and(service.call(&inner).await) };
    service.mend("a");
    outer.run(twice).await.unwrap();
    assert_eq!(service.sent(), "aa", "calls side by side are not tries of each other");
}

#[tokio::test(start_paused = true)]
async fn an_empty_set_is_a_rejection_that_is_neither_retried_nor_counted() {
    let service = Service::of("");
    let policy = service.protected();
    assert_eq!(kind(service.call(&policy).await), RejectionKind::NoReplicas);
    assert_eq!(service.replicas.pick().unwrap_err().to_string(), "`stock` has no replicas");
    let snapshot = service.registry.snapshot();
    assert_eq!((snapshot.policies[0].attempts, snapshot.circuits[0].calls), (1, 0));
    assert_eq!(policy.run(|| service.request()).fallback(|_| async { Ok(()) }).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn those_that_stay_keep_their_state_and_one_of_them_always_serves() {
    let service = Service::of("abc");
    let policy = service.protected();
    service.kill("a");
    service.traffic(&policy, 60, ms(5)).await;
    service.replicas.clone().set(members("dad"));
    assert_eq!((service.ejected(), service.registry.snapshot().replica_sets[0].replicas.len()), ("a".into(), 2));
    service.sent();
    service.traffic(&policy, 20, ms(5)).await;
    assert_eq!(service.sent(), "d".repeat(20));

    service.replicas.set([("a", 'e')]);
    service.call(&policy).await.unwrap();
    assert_eq!((service.sent(), service.ejected()), ("e".into(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_outlives_its_replica_and_its_set() {
    let service = Service::of("a");
    let run = service.policy(|policy| policy).run(|| async {
        let replicas = Replicas::new_in(&service.registry, "brief", [("a", String::from("value"))]);
        let picked = replicas.pick()?;
        drop(replicas);
        assert_eq!(*picked, "value");
        Err::<(), _>(tests::TRANSIENT)
    });
    assert_eq!(run.await, Err(tests::TRANSIENT));
    assert!(service.registry.snapshot().replica_set("brief").is_none());
}

#[test]
fn sets_of_one_name_have_their_own_state_and_are_shown_as_one() {
    let service = Service::of("ab");
    let twin = Replicas::new_in(&service.registry, "stock", members("bc")).in_order();
    let _held = [twin.pick().unwrap(), twin.pick().unwrap()];
    let sets = service.registry.snapshot().replica_sets;
    let shown: Vec<_> = sets.iter().flat_map(|set| &set.replicas).map(|one| (&*one.name, one.in_flight)).collect();
    assert_eq!(shown, [("a", 0), ("b", 2), ("c", 0)]);
}

#[test]
fn threads_pick_while_the_set_changes_and_no_load_is_left() {
    let service = Service::of("abc");
    let policy = service.policy(|policy| policy.retry(Retry::new().delay(ms(0))));
    let request = || if *service.replicas.pick()? == 'b' { Err(tests::TRANSIENT) } else { Ok(()) };
    std::thread::scope(|scope| {
        let callers = [(); 3].map(|()| scope.spawn(|| (0..2_000).all(|_| policy.blocking(request).call().is_ok())));
        for names in ["abd", "cba", "a", "abc"].into_iter().cycle().take(400) {
            service.replicas.set(members(names));
        }
        assert!(callers.into_iter().all(|caller| caller.join().unwrap()));
    });
    assert_eq!(["a", "b", "c"].map(|name| service.replica(name).in_flight), [0; 3]);
}
