//! Health, the event stream, and the metrics through each exporter's real backend.

mod backends;
mod causes;
mod exporters;
mod health;
mod latency;
mod manual;
mod noise;
mod replicas;
mod server;
mod spans;
mod stream;

use resilience::{Circuit, Policy, Registry};
use tests::secs;

/// Names that would end a label early, or add one, if they were not escaped.
const AWKWARD_NAMES: [&str; 5] = ["a\"b", "x\",evil=\"1", "two\nlines", "ends\\", "заказы 订单 🧾"];

const GOOD_FILE: &str = "circuits.p.min_calls = 3";
/// It parses, and only the registry can tell that it is wrong.
const BAD_FILE: &str = "policies.p.extends = 'p'";

fn reload(registry: &Registry, text: &str) {
    assert_eq!(registry.apply(resilience::Config::from_toml(text).unwrap()).is_ok(), text == GOOD_FILE);
}

/// A policy whose circuit, of the same name, opens at the first failure for exactly 30 s.
fn fragile(registry: &Registry, name: &str) -> Policy {
    Policy::builder(name).circuit(fragile_circuit(name)).build_in(registry).unwrap()
}

fn fragile_circuit(name: &str) -> Circuit {
    Circuit::named(name).consecutive_failures(1).open_for(secs(30)).open_jitter(0.0)
}

/// A registry in a fleet whose Redis is a socket of ours that hangs up, once it has found that out.
async fn stranded() -> Registry {
    let redis = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let store = resilience::fleet::Store::url(&format!("redis://{}", redis.local_addr().unwrap())).unwrap();
    let registry = Registry::new();
    Policy::builder("search")
        .circuit(Circuit::new().shared(true))
        .rate_limit(resilience::RateLimit::new().rate(10).shared(true))
        .build_in(&registry)
        .unwrap();
    registry.join_fleet(store, "test", 2).unwrap();
    // The second connection shows that the first has failed.
    for _ in 0..2 {
        drop(redis.accept().await.unwrap());
    }
    tokio::spawn(async move { while redis.accept().await.is_ok() {} });
    registry
}
