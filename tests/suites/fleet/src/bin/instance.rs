//! One instance of a service, as a process: `instance URL INSTANCES FILE CALLS_PER_SECOND`.
//!
//! It makes calls until its input ends. Each line of input says how they end from then on: `ok`, `fail` or `hang`; or
//! it is an order to the circuit: `force` or `reset`. It prints `call BEFORE AFTER` for each call that is admitted, and
//! `state` and `sync` lines when these change.
//!
//! `build-released` builds it against version 0.1.0 too, so it uses only what that has.

use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use resilience::fleet::Store;
use resilience::{Config, Registry};

fn micros() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

fn is_in_sync(registry: &Registry) -> bool {
    let snapshot = registry.snapshot();
    let circuits = snapshot.circuits.iter().map(|circuit| circuit.in_sync);
    circuits.chain(snapshot.rate_limits.iter().map(|limit| limit.in_sync)).all(|flag| flag == Some(true))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [url, instances, file, per_second] = std::env::args().skip(1).collect::<Vec<_>>().try_into().unwrap();
    let registry = Registry::new();
    registry.apply(Config::from_toml(&file).unwrap()).unwrap();
    registry.join_fleet(Store::url(&url).unwrap(), "test", instances.parse().unwrap()).unwrap();
    let (policy, circuit) = (registry.policy("api").unwrap(), registry.circuit("api"));
    let per_second: f64 = per_second.parse().unwrap();

    let ending = Arc::new(Mutex::new("ok".to_owned()));
    let (told, ordered) = (ending.clone(), circuit.clone());
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map(Result::unwrap) {
            match (line.as_str(), &ordered) {
                ("force", Some(circuit)) => circuit.force_open(),
                ("reset", Some(circuit)) => circuit.reset(),
                _ => *told.lock().unwrap() = line,
            }
        }
        std::process::exit(0);
    });

    let (start, mut made, mut last) = (Instant::now(), 0.0, [String::new(), String::new()]);
    loop {
        while made < start.elapsed().as_secs_f64() * per_second {
            made += 1.0;
            let (policy, ending) = (policy.clone(), ending.lock().unwrap().clone());
            tokio::spawn(async move {
                let before = micros();
                let body = async {
                    println!("call {before} {}", micros());
                    match ending.as_str() {
                        "ok" => Ok(()),
                        "fail" => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
                        _ => pending().await,
                    }
                };
                policy.run_once(body).await
            });
        }
        let state = circuit.as_ref().map_or("none", |circuit| circuit.state().as_str());
        let now = [format!("state {state}"), format!("sync {}", is_in_sync(&registry))];
        now.iter().zip(&last).filter(|(now, last)| now != last).for_each(|(line, _)| println!("{line}"));
        last = now;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
