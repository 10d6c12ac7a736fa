//! A fleet in which some instances are of version 0.1.0.

use fleet_tests::{Instance, Server, circuit, until};
use resilience::CircuitState::{Closed, ForcedOpen, Open};
use tests::{PERMANENT, TRANSIENT, call, calls, ms, secs};
use tokio::time::{Instant, sleep};

use crate::circuit::{break_ends, let_news_spread, open, until_all};

/// The epoch, whether it is open, the end of the break, and the failed probes.
type Phase = (u64, u64, u64, u64);
type Answer = (u64, u64, Phase, (u64, u64, u64, String));

/// An instance of that version, as Redis sees it.
struct Released<'a> {
    server: &'a Server,
    id: &'static str,
    serial: u64,
    phase: Phase,
    now: u64,
    may_probe: bool,
}

const QUIET: &str = "stamp 0 force 0 force_ends 0 calls 0 failures 0 slow 0 successes 0 streak 0 own_open 0 \
    wants_probe 0 probing 0 probes_passed 0 probe_failed 0 min_calls 10 failure_ratio 0.5 slow_ratio 0.5 \
    failure_count 0 consecutive_failures 0 outage_after 3000 open_for 30000 max_open_for 30000";
const FAILING: &str = "calls 5 failures 5 streak 5";

impl<'a> Released<'a> {
    fn join(server: &'a Server, id: &'static str) -> Self {
        let mut instance = Self { server, id, serial: 0, phase: Phase::default(), now: 0, may_probe: false };
        instance.report("");
        instance
    }

    /// `news` has the names and numbers that differ from those of a quiet instance.
    fn report(&mut self, news: &str) {
        self.serial += 1;
        let (serial, (epoch, open, ends, failed)) = (self.serial, self.phase);
        let report = format!(
            "serial {serial} epoch {epoch} open {open} break_ends {ends} failed_probes {failed} {QUIET} {news}"
        );
        let mut words = vec!["EVAL", include_str!("released.lua"), "1", "test:v1:circuit:api", self.id, ""];
        words.extend(report.split_whitespace());
        let (now, permit, phase, _): Answer = self.server.query(&words);
        (self.now, self.may_probe, self.phase) = (now, permit > 0, phase);
    }

    async fn report_until(&mut self, news: &str, condition: impl Fn(&Self) -> bool) {
        until("the old instance hears of it", || {
            self.report(news);
            condition(self)
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_break_and_a_force_that_the_released_version_stored_are_adopted_whole() {
    let server = Server::start();
    let mut old = ["a", "b"].map(|id| Released::join(&server, id));
    old.iter_mut().for_each(|instance| instance.report(FAILING));
    let ends = Instant::now() + secs(30);

    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    until_all(&fleet, Open).await;
    calls(&fleet[0].policy, 1000, Ok(())).await;
    let_news_spread(&server, &fleet).await;
    assert!(fleet.iter().all(|instance| break_ends(instance).max(ends) - break_ends(instance).min(ends) < ms(500)));

    let stamp = old[1].now + 1;
    old[0].report(&format!("stamp {stamp} force 1"));
    until_all(&fleet, ForcedOpen).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn old_and_new_instances_pool_their_failures_and_an_old_ones_probe_closes_all() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 1, &circuit("")).await;
    let mut old = Released::join(&server, "old");
    old.report(FAILING);
    calls(&fleet[0].policy, 5, Err(TRANSIENT)).await;
    until_all(&fleet, Open).await;

    old.report_until("wants_probe 1", |old| old.may_probe).await;
    old.report("probes_passed 1");
    until_all(&fleet, Closed).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_instances_probe_closes_an_old_one_even_if_the_recovery_is_in_doubt() {
    let server = Server::start();
    let fleet = Instance::fleet(&server, 2, &circuit("")).await;
    let mut old = Released::join(&server, "old");
    open(&fleet).await;
    old.report_until("", |old| old.phase.1 == 1).await;
    for _ in 0..100 {
        let _ = call(&fleet[0].policy, Err(PERMANENT)).await;
        sleep(ms(20)).await;
    }
    old.report_until("", |old| old.phase.1 == 0).await;
    until_all(&fleet, Closed).await;
}
