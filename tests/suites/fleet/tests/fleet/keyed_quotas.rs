//! A quota for each key.

use std::time::Duration;

use fleet_tests::{Admitted, Instance, Load, Server, admitted_between, busiest_ten_seconds, micros, quota, until};
use redis::cluster::ClusterClient;
use resilience::Config;
use resilience::fleet::Store;
use tests::{hinted, ms, secs};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::SECOND;
use crate::quota::{RUN, assert_quota_is_kept_and_used, load};

/// What is admitted of this load on each instance.
pub async fn offer(fleet: &[Instance], key: &str, load: Load, length: Duration) -> Vec<Admitted> {
    let on = |instance: &Instance| {
        let (policy, key) = (instance.policy.clone(), key.to_owned());
        async move {
            let mut calls = Vec::new();
            load.offer_for(Some(&key), policy, length, |call| calls.push(call)).await;
            calls
        }
    };
    fleet.iter().map(on).collect::<JoinSet<_>>().join_all().await.concat()
}

async fn until_at_rest(fleet: &[Instance]) {
    until("the keys are at rest", || fleet.iter().all(|instance| instance.shared_keys() == Default::default())).await;
}

fn hashes(server: &Server) -> Vec<String> {
    server.query(&["KEYS", "test:v1:key-quota:*"])
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_loud_key_keeps_to_its_own_quota_and_uses_it_and_a_quiet_one_loses_no_call() {
    let server = Server::start();
    let (fleet, start) = (Instance::fleet(&server, 4, &quota("rate = 100")).await, micros());
    let (everywhere, on_one, quiet) = tokio::join!(
        offer(&fleet, "loud", load(100.0, 1), RUN),
        offer(&fleet[..1], "sticky", load(200.0, 1), RUN),
        offer(&fleet, "quiet", load(5.0, 1), ms(11_900)),
    );
    assert_quota_is_kept_and_used(&everywhere, start, 100, 100);
    assert_quota_is_kept_and_used(&on_one, start, 100, 100);
    let rejected = fleet.iter().map(|instance| instance.registry.snapshot().policies[0].rejected).sum::<u64>();
    assert!(quiet.len() == 4 * 60 && rejected > 0, "{}", quiet.len());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_on_twenty_instances_uses_its_quota() {
    let server = Server::start();
    let (fleet, start) = (Instance::fleet(&server, 20, &quota("rate = 100")).await, micros());
    assert_quota_is_kept_and_used(&offer(&fleet, "loud", load(10.0, 1), RUN).await, start, 100, 100);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quiet_key_in_use_can_burst_as_it_could_at_rest() {
    let server = Server::start();
    let instance = Instance::join(&server.url(), 20, &quota("rate = 100"));
    for _ in 0..3 {
        for _ in 0..5 {
            assert_eq!(instance.call("quiet", Ok(())).await, Ok(()));
        }
        sleep(secs(2)).await;
        assert_eq!(instance.shared_keys().in_sync, 1);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_has_spent_its_quota_gains_nothing_by_moving_to_other_instances() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 10, &quota("rate = 100")).await;
    let moved = async {
        sleep(ms(9500)).await;
        offer(&fleet[1..], "loud", load(500.0, 1), secs(2)).await
    };
    let (first, moved) = tokio::join!(offer(&fleet[..1], "loud", load(500.0, 1), ms(11_500)), moved);
    assert!(moved.len() >= 9 * 10, "{}", moved.len());
    let most = busiest_ten_seconds(&[first, moved].concat());
    assert!(most <= 1100, "{most}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_daily_quota_that_is_spent_stays_spent_when_its_key_rests_and_when_redis_forgets_it() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 40, per = \"24h\"")).await;
    assert_eq!(offer(&fleet, "acme", load(20.0, 1), secs(3)).await.len(), 40);
    until_at_rest(&fleet).await;
    assert!(server.query::<i64>(&["TTL", &hashes(&server)[0]]) > 86_000);
    assert_eq!(fleet[0].registry.snapshot().rate_limits[0].keys_exhausted, 1);

    server.query::<()>(&["FLUSHALL"]);
    assert_eq!(offer(&fleet, "acme", load(20.0, 1), secs(1)).await.len(), 0);
    assert_eq!(fleet[0].call("initech", Ok(())).await, Ok(()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_gives_back_its_stock_when_it_rests_and_its_next_call_is_admitted_at_once() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 40, per = \"24h\"")).await;
    for instance in &fleet {
        assert_eq!(instance.call("acme", Ok(())).await, Ok(()));
    }
    until_at_rest(&fleet).await;
    for instance in &fleet {
        assert_eq!(instance.call("acme", Ok(())).await, Ok(()));
    }
    assert_eq!(offer(&fleet, "acme", load(20.0, 1), secs(3)).await.len(), 36);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_debt_and_a_hint_that_come_after_a_long_call_reach_only_that_keys_other_instances() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 100, per = \"1h\"")).await;
    let long = fleet[0].policy.run_once(async {
        until_at_rest(&fleet).await;
        tests::Outcome::Err(hinted(secs(60)))
    });
    assert_eq!(fleet[0].call("indebted", Ok(())).await, Ok(()));
    long.key("paused").await.unwrap_err();
    fleet[0].registry.rate_limit("api").unwrap().settle_key("indebted", 1, 200);
    sleep(secs(1)).await;

    for key in ["paused", "indebted", "other"] {
        assert_eq!(fleet[1].call(key, Ok(())).await, Ok(()), "a first call");
    }
    until("they are in sync", || fleet[1].shared_keys().in_sync == 3).await;
    for key in ["paused", "indebted", "other"] {
        assert_eq!(fleet[1].call(key, Ok(())).await.is_ok(), key == "other", "{key}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_redis_a_key_keeps_its_share_and_idle_keys_make_room_for_new_ones() {
    let mut server = Server::start();
    let fleet = Instance::fleet(&server, 2, &format!("{}\nmax_keys = 20", quota("rate = 100"))).await;
    for tenant in 0..19 {
        assert_eq!(fleet[0].call(&format!("early{tenant}"), Ok(())).await, Ok(()));
    }
    let (start, loud) = (micros(), offer(&fleet, "loud", load(100.0, 1), RUN));
    let (calls, ()) = tokio::join!(loud, async {
        sleep(secs(2)).await;
        server.kill();
        until("only the loud key is in use", || fleet[0].shared_keys().alone == 1).await;
        sleep(secs(2)).await;
        for tenant in 0..19 {
            assert_eq!(fleet[0].call(&format!("late{tenant}"), Ok(())).await, Ok(()));
        }
        assert_eq!(fleet[0].shared_keys().alone, 20, "none is in the overflow");
    });
    assert_quota_is_kept_and_used(&calls, start, 100, 100);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_redis_a_new_key_has_its_share_from_the_start() {
    let mut server = Server::start();
    let fleet = Instance::fleet(&server, 2, &quota("rate = 100, burst = 40")).await;
    server.kill();
    until("it is on its own", || !fleet[0].is_in_sync()).await;
    assert_eq!(offer(&fleet[..1], "new", load(40.0, 1), secs(3)).await.len(), 120);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_text_is_a_key_of_its_own_and_every_instance_spells_it_alike_on_a_cluster() {
    let nodes = Server::cluster().await;
    let connection = ClusterClient::new([nodes[0].url()]).unwrap().get_async_connection().await.unwrap();
    let file = quota("rate = 8, per = \"24h\"");
    let fleet = [(); 2].map(|()| Instance::join_through(Store::connection(connection.clone()), 2, &file));
    let odd =
        ["", " ", "{}", "{a}", "}{", "a:b", "a\r\nDEL x", "\0", "é✓", "'); redis.call('FLUSHALL') --", "i:1", "state"];
    let long = ["a", "b"].map(|end| "k".repeat(100) + end);
    let keys: Vec<String> =
        odd.map(str::to_owned).into_iter().chain(long).chain((0..50).map(|n| n.to_string())).collect();

    let mut admitted = vec![0; keys.len()];
    for instance in fleet.iter().cycle().take(60) {
        for (key, admitted) in keys.iter().zip(&mut admitted) {
            *admitted += u32::from(instance.call(key, Ok(())).await.is_ok());
        }
        sleep(ms(80)).await;
    }
    assert!(admitted.iter().all(|admitted| *admitted == 8), "{admitted:?}");
    let stored = nodes.each_ref().map(hashes);
    assert!(stored.iter().all(|hashes| !hashes.is_empty()));
    let stored = stored.concat();
    assert_eq!(stored.len(), keys.len());
    // A key may be a secret, so only its digest is stored. That is what `sha1sum` gives, here for "a:b" and a long key.
    let digests: Vec<&str> = stored.iter().map(|hash| hash.split_once("}:api:").unwrap().1).collect();
    assert!(digests.iter().all(|digest| digest.len() == 40 && digest.bytes().all(|byte| byte.is_ascii_hexdigit())));
    assert!(digests.contains(&"dcea6d9ccd3d20ba1549f6d9b5dde60742158882"));
    assert!(digests.contains(&"231ab41784c5809e26be2fc14acb2c65471b09e1"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hash_that_holds_something_else_spoils_no_other_key_of_its_batch() {
    let server = Server::start();
    let hash = |tag, digest| format!("test:v1:key-quota:{{{tag}}}:api:{digest}");
    let [t0, t1] =
        [hash(5, "f503ccbc3d52af6e56a47a212e2cde219f9f9d70"), hash(5, "e5353879bd69bfddcb465dad176ff52db8319d6f")];
    server.query::<()>(&["SET", &t0, "text"]);
    server.query::<()>(&["HSET", &t1, "state", "{"]);
    let fleet = Instance::fleet(&server, 1, &quota("rate = 10")).await;
    for tenant in 0..200 {
        assert_eq!(fleet[0].call(&format!("t{tenant}"), Ok(())).await, Ok(()));
    }
    until("the others are in sync", || fleet[0].shared_keys().in_sync == 198).await;
    assert!(fleet[0].shared_keys().alone == 2 && fleet[0].is_in_sync());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_reload_starts_and_stops_sharing_the_keys_that_there_are() {
    let server = Server::start();
    let file = |shared| format!("[policies.api]\nrate_limit = {{ rate = 100, shared = {shared} }}");
    let fleet = [(); 2].map(|()| Instance::join(&server.url(), 2, &file(false)));
    let admitted_with = async |shared| {
        fleet.iter().for_each(|instance| instance.registry.apply(Config::from_toml(&file(shared)).unwrap()).unwrap());
        let start = micros();
        admitted_between(&offer(&fleet, "loud", load(200.0, 1), secs(4)).await, start + 2 * SECOND..start + 4 * SECOND)
    };
    let admitted = [admitted_with(false).await, admitted_with(true).await, admitted_with(false).await];
    assert!(admitted[0] > 350 && (150..=250).contains(&admitted[1]) && admitted[2] > 350, "{admitted:?}");
    assert_eq!(fleet[0].registry.snapshot().rate_limits[0].shared_keys, None);
}
