//! One outage looks like one, however many probes it takes.

use std::future::pending;
use std::time::Duration;

use resilience::telemetry::Status;
use resilience::{Circuit, Policy, Registry};
use tests::{Outcome, PERMANENT, TRANSIENT, call, calls, ms, record_logs, secs};
use tokio::time::{Instant, sleep, timeout};
use tracing::Level;

use crate::backends;

#[derive(Clone, Copy, Debug)]
enum Dependency {
    Well,
    Fails,
    Hangs,
    /// It hangs, and each caller leaves after 200 ms.
    Abandoned,
}

#[derive(Debug)]
struct Case {
    trouble: Dependency,
    per_second: u32,
    keyed: bool,
    open_for: Option<Duration>,
}

impl Case {
    /// Calls for `length`, and runs `look` about every 100 ms.
    async fn offer(&self, policy: &Policy, dependency: Dependency, length: Duration, mut look: impl FnMut()) {
        let (start, mut made) = (Instant::now(), 0);
        while start.elapsed() < length {
            while secs(made) / self.per_second <= start.elapsed() {
                made += 1;
                tokio::spawn(one_call(policy.clone(), dependency, self.keyed));
            }
            sleep(ms(100)).await;
            look();
        }
    }

    /// The gauges `open`, `half_open` and `down`.
    fn gauges(&self, registry: &Registry) -> [f64; 3] {
        let series = backends::scrape(registry)();
        let names = if self.keyed { ["circuit_keys", "circuit_keys_down"] } else { ["circuit_state", "circuit_down"] };
        let state = |state| series.get(names[0], &[("name", "db"), ("state", state)]);
        [state("open"), state("half_open"), series.get(names[1], &[("name", "db")])].map(Option::unwrap)
    }

    async fn check(&self) {
        let (logs, _guard) = record_logs(Level::INFO);
        let registry = Registry::new();
        let circuit = self.open_for.map_or(Circuit::new(), |length| Circuit::new().open_for(length));
        let policy = Policy::builder("db").circuit(circuit).build_in(&registry).unwrap();
        registry.set_critical(["db"]);
        self.offer(&policy, Dependency::Well, secs(2), || ()).await;
        self.offer(&policy, self.trouble, secs(30), || ()).await;

        let (first, start) = (registry.health().circuits.remove(0), Instant::now());
        let look = || {
            let circuit = registry.health().circuits.remove(0);
            let expected = if self.keyed { (Status::Degraded, 1) } else { (Status::NotReady, 0) };
            assert_eq!((circuit.status, circuit.keys_in_break), expected, "{self:?}");
            assert_eq!((circuit.age, circuit.cause), (first.age + start.elapsed(), first.cause), "{self:?}");
        };
        self.offer(&policy, self.trouble, secs(40), look).await;
        let [open, half_open, down] = self.gauges(&registry);
        assert_eq!((open + half_open, down), (1.0, 1.0), "{self:?}");

        sleep(secs(36)).await;
        assert_eq!(self.gauges(&registry), [0.0, 1.0, 0.0], "{self:?}");
        assert!(registry.health().is_ready(), "{self:?}");

        self.offer(&policy, Dependency::Well, secs(1), || ()).await;
        assert_eq!(registry.health().status, Status::Healthy, "{self:?}");
        assert_eq!(registry.snapshot().circuits[0].outages, u64::from(!self.keyed), "{self:?}");
        assert_eq!(levels(&logs.take()), ["WARN", "INFO"], "{self:?}");
    }
}

async fn one_call(policy: Policy, dependency: Dependency, keyed: bool) {
    let run = policy.run_once(async move {
        match dependency {
            Dependency::Well => Outcome::Ok(()),
            Dependency::Fails => Err(TRANSIENT),
            Dependency::Hangs | Dependency::Abandoned => pending().await,
        }
    });
    let patience = if matches!(dependency, Dependency::Abandoned) { ms(200) } else { tests::HOUR };
    let _ = timeout(patience, if keyed { run.key("host") } else { run }).await;
}

fn levels(lines: &[String]) -> Vec<&str> {
    lines.iter().map(|line| line.split_whitespace().next().unwrap()).collect()
}

async fn check_all(trouble: Dependency, rates: [u32; 3]) {
    for per_second in rates {
        for (keyed, open_for) in [(false, None), (true, None), (false, Some(secs(2)))] {
            Case { trouble, per_second, keyed, open_for }.check().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_whose_probes_fail_is_reported_once_and_steadily_and_not_when_idle() {
    check_all(Dependency::Fails, [1, 30, 1000]).await;
}

#[tokio::test(start_paused = true)]
async fn so_is_one_whose_probes_hang() {
    check_all(Dependency::Hangs, [1, 30, 1000]).await;
}

#[tokio::test(start_paused = true)]
async fn so_is_one_whose_probes_are_abandoned() {
    check_all(Dependency::Abandoned, [5, 30, 1000]).await;
}

#[tokio::test(start_paused = true)]
async fn a_false_recovery_is_logged_as_reopening_but_is_no_new_outage() {
    let (logs, _guard) = record_logs(Level::INFO);
    let registry = Registry::new();
    let policy = Policy::builder("db").circuit(Circuit::new()).build_in(&registry).unwrap();
    calls(&policy, 10, Err(TRANSIENT)).await;
    sleep(secs(2)).await;
    assert_eq!(call(&policy, Err(PERMANENT)).await, Err(PERMANENT));
    calls(&policy, 1, Err(TRANSIENT)).await;
    let (circuit, logs) = (registry.snapshot().circuits.remove(0), logs.take());
    assert_eq!((circuit.age, circuit.outages, levels(&logs)), (secs(2), 1, vec!["WARN", "INFO", "INFO"]));
    assert!(logs[2].contains("circuit is open"), "{logs:?}");

    sleep(secs(30)).await;
    calls(&policy, 1, Ok(())).await;
    calls(&policy, 10, Err(TRANSIENT)).await;
    assert_eq!(backends::scrape(&registry)().get("circuit_outages_total", &[("name", "db")]), Some(2.0));
}
