//! One instance of a service, as a process: `instance URL INSTANCES FILE CALLS_PER_SECOND`.
//!
//! It makes calls until its input ends. Each line of input says how they end from then on: `ok`, `fail` or `hang`. It
//! prints `call BEFORE AFTER` for each that is admitted, and `state` and `sync` lines when these change.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fleet_tests::{Instance, micros};
use tests::TRANSIENT;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [url, instances, file, per_second] = std::env::args().skip(1).collect::<Vec<_>>().try_into().unwrap();
    let instance = Instance::join(&url, instances.parse().unwrap(), &file);
    let per_second: f64 = per_second.parse().unwrap();

    let ending = Arc::new(Mutex::new("ok".to_owned()));
    let told = ending.clone();
    std::thread::spawn(move || {
        std::io::stdin().lines().for_each(|line| *told.lock().unwrap() = line.unwrap());
        std::process::exit(0);
    });

    let (start, mut made, mut last) = (Instant::now(), 0.0, [String::new(), String::new()]);
    loop {
        while made < start.elapsed().as_secs_f64() * per_second {
            made += 1.0;
            let (policy, ending) = (instance.policy.clone(), ending.lock().unwrap().clone());
            tokio::spawn(async move {
                let before = micros();
                let body = async {
                    println!("call {before} {}", micros());
                    match ending.as_str() {
                        "ok" => Ok(()),
                        "fail" => Err(TRANSIENT),
                        _ => pending().await,
                    }
                };
                policy.run_once(body).await
            });
        }
        let state = instance.registry.circuit("api").map_or("none", |circuit| circuit.state().as_str());
        let now = [format!("state {state}"), format!("sync {}", instance.is_in_sync())];
        now.iter().zip(&last).filter(|(now, last)| now != last).for_each(|(line, _)| println!("{line}"));
        last = now;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
