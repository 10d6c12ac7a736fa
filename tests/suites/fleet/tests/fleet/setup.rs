//! Joining a fleet, and what is refused or reported.

use std::io;

use fleet_tests::{Instance, Load, Server, circuit, quota, until};
use redis::cluster::ClusterClient;
use resilience::fleet::Store;
use resilience::{Circuit, CircuitState, Config, Policy, RateLimit, Registry, resilient};
use tests::{Outcome, calls, ms, record_logs};

use crate::circuit::open;

/// No test lets its task run, so it is never connected to.
fn unused_store() -> Store {
    Store::url("redis+unix:///nonexistent/redis.sock").unwrap()
}

#[tokio::test]
async fn with_no_store_a_shared_state_is_local_and_check_says_so() {
    let registry = Registry::new();
    let limit = RateLimit::new().rate(5).per(tests::secs(3600)).shared(true);
    let policy = Policy::builder("api").rate_limit(limit).circuit("other").build_in(&registry).unwrap();
    let error = registry.check().unwrap_err().to_string();
    assert!(error.contains("`api`") && error.contains("no store") && error.contains("join_fleet"), "{error}");

    calls(&policy, 10, Ok(())).await;
    let snapshot = registry.snapshot();
    assert_eq!(snapshot.policies[0].succeeded, 5);
    assert_eq!(snapshot.redis_reachable, None);
    assert_eq!((snapshot.rate_limits[0].in_sync, snapshot.circuits[0].in_sync), (Some(false), None));

    registry.join_fleet(unused_store(), "test", 2).unwrap();
    registry.check().unwrap();
}

#[tokio::test]
async fn a_limit_that_is_defined_after_joining_starts_with_its_part_of_the_quota() {
    let registry = Registry::new();
    registry.join_fleet(unused_store(), "test", 5).unwrap();
    let limit = RateLimit::new().rate(50).per(tests::secs(3600)).shared(true);
    calls(&Policy::builder("api").rate_limit(limit).build_in(&registry).unwrap(), 50, Ok(())).await;
    assert_eq!(registry.snapshot().policies[0].succeeded, 10);
}

#[test]
fn joining_is_refused_without_instances_without_a_runtime_and_a_second_time() {
    let registry = Registry::new();
    let join = |instances| registry.join_fleet(unused_store(), "test", instances).map_err(|error| error.to_string());
    assert!(join(2).unwrap_err().contains("tokio runtime"));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _inside = runtime.enter();
    assert!(join(0).unwrap_err().contains("at least 1"));
    join(2).unwrap();
    assert!(join(2).unwrap_err().contains("already"));
}

#[resilient(policy = "tenants", circuit = "split", rate_limit(name = "total", rate = 5), key = tenant)]
async fn by_tenant(tenant: &str) -> io::Result<usize> {
    Ok(tenant.len())
}

#[tokio::test]
async fn a_functions_key_splits_a_shared_circuit_and_a_named_limit_stays_one_total() {
    let (isolation, file) =
        (resilience::testing::isolate(), "circuits.split.shared = true\nrate_limits.total.shared = true");
    tests::apply(isolation.registry(), file);
    isolation.registry().join_fleet(unused_store(), "test", 1).unwrap();
    assert_eq!((by_tenant("acme").await.unwrap(), by_tenant("initech").await.unwrap()), (4, 7));
    let snapshot = isolation.registry().snapshot();
    assert_eq!((snapshot.circuit("split").unwrap().keys, snapshot.rate_limit("total").unwrap().keys), (2, 0));

    Policy::builder("api").circuit(Circuit::new().shared(true).per_key(true)).build_in(Registry::new()).unwrap();
}

#[tokio::test]
async fn each_key_starts_with_a_part_of_its_own_quota_and_at_least_one_call() {
    let instance = Instance::join_through(unused_store(), 4, &quota("rate = 80, per = \"1h\""));
    let call = async |key, cost| instance.policy.run(|| async { Outcome::Ok(()) }).key(key).cost(cost).await.is_ok();
    for tenant in ["a", "b"] {
        for nth in 0..20 {
            assert_eq!(call(tenant, 1).await, nth < 10);
        }
    }
    assert!(call("heavy", 50).await && !call("heavy", 1).await);
    instance.registry.check().unwrap();
    let limit = &instance.registry.snapshot().rate_limits[0];
    let keys = limit.shared_keys.unwrap();
    assert_eq!((limit.keys, limit.keys_exhausted, keys.alone, keys.in_sync), (3, 3, 3, 0));
}

#[test]
fn a_key_whose_first_exchange_is_late_takes_only_the_room_kept_for_it_and_then_goes_on_alone() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let (never_run, running) = (runtime(), runtime());
    running.block_on(async {
        let instance = {
            let _inside = never_run.enter();
            Instance::join_through(unused_store(), 10, &quota("rate = 100"))
        };
        let admitted_in = async |length| {
            let (load, mut admitted) = (Load { per_second: 100.0, cost: 1 }, 0);
            load.offer_for(Some("acme"), instance.policy.clone(), length, |_| admitted += 1).await;
            admitted
        };
        assert_eq!(admitted_in(ms(2250)).await, 12, "a first stock, and its part of the rate for 250 ms");
        assert_eq!(admitted_in(ms(3000)).await, 30);
    });
}

#[test]
fn a_bad_url_is_refused_without_being_repeated() {
    for url in ["http://:hunter2@localhost", "redis://:hunter2@localhost:port", "redis://:hunter2@h/x", "hunter2"] {
        let error = Store::url(url).unwrap_err().to_string();
        assert!(error.contains("Redis URL") && !error.contains("hunter2"), "{error}");
    }
    assert!(!format!("{:?}", Store::url("redis://:hunter2@localhost")).contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_is_used_and_never_logged() {
    let with = |server: &Server, password| server.url().replace("//", &format!("//:{password}@"));
    let server = Server::with_options(&["--requirepass", "hunter2"]);
    // This one quotes the arguments of a command that it does not know.
    let quoting = Server::with_options(&["--rename-command", "AUTH", ""]);
    let ((log, _recording), mut text) = (record_logs(tracing::Level::TRACE), String::new());
    let urls = [with(&server, "hunter2"), with(&server, "hunter3"), with(&quoting, "hunter4")];
    let fleet = urls.map(|url| Instance::join(&url, 2, &quota("rate = 10")));
    until("one is in sync, and two say why not", || {
        text.extend(log.take());
        fleet[0].is_in_sync() && text.matches("WARN").count() >= 2
    })
    .await;
    assert!(!fleet[1].is_in_sync() && !text.contains("hunter"), "{text}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keys_have_a_version_and_a_time_to_live_and_forget_an_instance_that_is_dropped() {
    let server = Server::start();
    let name = "a {b}:\\n é";
    let file = format!("{}\nrate_limit = {{ name = \"{name}\", rate = 10, shared = true }}", circuit("min_calls = 10"));
    let mut fleet = Instance::fleet(&server, 2, &file).await;
    let mut keys: Vec<String> = server.query(&["KEYS", "*"]);
    keys.sort();
    assert_eq!(keys, ["test:v1:circuit:api", "test:v1:quota:a {b}:\n é"]);
    assert!(keys.iter().all(|key| server.query::<i64>(&["TTL", key]) > 0));

    let members = |key| server.query::<Vec<String>>(&["HKEYS", key]).iter().filter(|f| f.starts_with("i:")).count();
    assert!(keys.iter().all(|key| members(key) == 2));
    fleet.pop();
    until("it is forgotten", || keys.iter().all(|key| members(key) == 1)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_reload_starts_and_stops_sharing() {
    let server = Server::start();
    let file =
        |shared| format!("[policies.api]\ncircuit.shared = {shared}\nrate_limit = {{ rate = 9, shared = {shared} }}");
    let instance = Instance::join(&server.url(), 2, &file(false));
    until("Redis has answered", || instance.registry.snapshot().redis_reachable == Some(true)).await;
    assert_eq!(server.exchanges(), 0);

    instance.registry.apply(Config::from_toml(&file(true)).unwrap()).unwrap();
    until("it is in sync", || instance.is_in_sync()).await;
    instance.registry.apply(Config::from_toml(&file(false)).unwrap()).unwrap();
    calls(&instance.policy, 9, Ok(())).await;
    let snapshot = instance.registry.snapshot();
    assert_eq!((snapshot.circuits[0].in_sync, snapshot.rate_limits[0].in_sync), (None, None));
    assert_eq!(snapshot.policies[0].succeeded, 9);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_holds_something_else_leaves_only_its_own_state_alone() {
    let server = Server::start();
    server.query::<()>(&["SET", "test:v1:quota:api", "something else"]);
    let file = format!("{}\nrate_limit = {{ rate = 10, shared = true }}", circuit("min_calls = 10"));
    let instance = Instance::join(&server.url(), 2, &file);
    until("the circuit is in sync", || instance.circuit().in_sync() == Some(true)).await;
    assert_eq!(instance.registry.snapshot().rate_limits[0].in_sync, Some(false));
    assert_eq!(tests::call(&instance.policy, Ok(())).await, Ok(()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn states_are_shared_through_a_cluster_whose_nodes_each_hold_some() {
    let nodes = Server::cluster().await;
    let connection = ClusterClient::new([nodes[0].url()]).unwrap().get_async_connection().await.unwrap();
    let limits: String = (0..8).map(|n| format!("\n[rate_limits.n{n}]\nrate = 10\nshared = true")).collect();
    let file = circuit("min_calls = 10") + &limits;
    let fleet = [(); 2].map(|()| Instance::join_through(Store::connection(connection.clone()), 2, &file));
    until("all are in sync", || fleet.iter().all(Instance::is_in_sync)).await;
    open(&fleet).await;
    assert_eq!(fleet[1].state(), CircuitState::Open);
    assert!(nodes.iter().all(|node| node.query::<u64>(&["DBSIZE"]) > 0));
}
