//! Many overlapping calls, with retries or hedges, timeouts and queues. Whatever their order, the rules must hold.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use fastrand::Rng;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use resilience::{Backoff, Bulkhead, Circuit, CircuitState, Counts, Event, Hedge, Policy, RateLimit, Registry, Retry};
use tests::{CONFLICT, FATAL, Fault, Outcome, PERMANENT, TRANSIENT, call, hinted, ms, record_events, secs};
use tokio::time::{Instant, sleep, timeout};

use crate::{for_seeds, pick};

const NAME: &str = "storm";
const CALLS: u64 = 80;
const MAX_DELAY: Duration = ms(40);

/// What every rebuild keeps, so that it can be checked throughout.
#[derive(Clone, Copy)]
struct Limits {
    concurrency: u32,
    rate: u32,
    burst: u32,
    extra_attempts: u32,
    deadline: Duration,
}

fn build(limits: Limits, rng: &mut Rng, registry: &Registry) -> Policy {
    let circuit = Circuit::new().min_calls(rng.u32(2..20)).window(ms(200)).open_for(ms(20)).probes(rng.u32(1..3));
    let circuit = circuit.counts(pick(rng, [Counts::Attempts, Counts::Calls]));
    let circuit = if rng.bool() { circuit.slow_after(ms(30)).max_open_for(ms(80)).ramp_up(ms(20)) } else { circuit };
    let backoff = pick(rng, [Backoff::Exp, Backoff::Linear, Backoff::Constant, Backoff::Decorrelated]);
    let retry = Retry::new().backoff(backoff).delay(ms(rng.u64(0..30))).max_delay(MAX_DELAY).jitter(rng.f64());
    let builder = Policy::builder(NAME)
        .circuit(circuit)
        .rate_limit(RateLimit::new().rate(limits.rate).burst(limits.burst).max_wait(ms(pick(rng, [0, 50]))))
        .bulkhead(Bulkhead::new().concurrency(limits.concurrency).queue(rng.u32(0..5)).max_wait(ms(rng.u64(0..50))))
        .timeout(ms(rng.u64(10..50)))
        .deadline(limits.deadline);
    let builder = match rng.bool() {
        true => builder.retry(retry.max(limits.extra_attempts)),
        false => builder.hedge(Hedge::new().after(ms(rng.u64(1..20))).max(limits.extra_attempts)),
    };
    builder.build_in(registry).unwrap()
}

/// The dependency, which checks each attempt as it starts.
struct Witness {
    limits: Limits,
    registry: Registry,
    rng: RefCell<Rng>,
    began: Instant,
    running: Cell<u32>,
    attempts: Cell<u64>,
}

struct Visit<'a>(&'a Cell<u32>);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.update(|running| running - 1);
    }
}

impl Witness {
    async fn attempt(&self, of_this_call: &Cell<u32>) -> Result<Visit<'_>, Fault> {
        let Limits { concurrency, rate, burst, extra_attempts, .. } = self.limits;
        let visit = Visit(&self.running);
        self.running.update(|running| running + 1);
        self.attempts.update(|attempts| attempts + 1);
        of_this_call.update(|attempts| attempts + 1);
        let produced = u64::from(burst) + u64::from(rate) * self.began.elapsed().as_millis() as u64 / 1000;
        assert!(self.running.get() <= concurrency, "over the bulkhead's limit");
        assert!(self.attempts.get() <= produced, "over the rate limit");
        assert!(of_this_call.get() <= 1 + extra_attempts, "too many attempts");
        assert_ne!(self.registry.circuit(NAME).unwrap().state(), CircuitState::Open, "started while open");

        let millis = pick(&mut self.rng.borrow_mut(), [0, 0, 3, 10, 25, 100]);
        let fault =
            pick(&mut self.rng.borrow_mut(), [TRANSIENT, TRANSIENT, CONFLICT, FATAL, PERMANENT, hinted(ms(15))]);
        if millis > 0 {
            sleep(ms(millis)).await;
        }
        if self.rng.borrow_mut().bool() { Ok(visit) } else { Err(fault) }
    }

    /// A call or a stream, which may be cancelled.
    async fn client(&self, policy: &Policy, mut rng: Rng) {
        sleep(ms(rng.u64(0..500))).await;
        if rng.u32(0..20) == 0 {
            build(self.limits, &mut rng, &self.registry);
        }
        let (began, attempts, streams) = (Instant::now(), Cell::new(0), rng.u32(0..4) == 0);
        let open = || async {
            let visit = self.attempt(&attempts).await?;
            let items = stream::iter([0, 5, 5]).then(|millis| sleep(ms(millis)));
            Ok(items.map(move |()| Ok::<_, Fault>(visit.0.get())))
        };
        let work = async {
            match streams {
                true => drop(policy.stream(open).count().await),
                false => drop(policy.run(|| async { self.attempt(&attempts).await.map(drop) }).await),
            }
        };
        let _ = timeout(ms(pick(&mut rng, [0, 5, 20, 10_000, 10_000, 10_000])), work).await;
        assert!(began.elapsed() <= self.limits.deadline, "past the deadline");
    }
}

#[test]
fn no_interleaving_breaks_a_limit_or_loses_a_permit_or_a_count() {
    for_seeds(200, async |mut rng| {
        let limits = Limits {
            concurrency: rng.u32(1..6),
            rate: pick(&mut rng, [70, 300, 5000]),
            burst: rng.u32(1..8),
            extra_attempts: rng.u32(1..4),
            deadline: ms(rng.u64(50..150)),
        };
        let registry = Registry::seeded(rng.u64(..));
        let (policy, events) = (build(limits, &mut rng, &registry), record_events(&registry));
        let (running, attempts) = Default::default();
        let witness = Witness { limits, registry, rng: rng.fork().into(), began: Instant::now(), running, attempts };
        FuturesUnordered::from_iter((0..CALLS).map(|_| witness.client(&policy, rng.fork()))).count().await;

        let (snapshot, events) = (witness.registry.snapshot(), events.take());
        let (counts, bulkhead) = (snapshot.policy(NAME).unwrap(), snapshot.bulkhead(NAME).unwrap());
        assert_eq!((counts.calls, counts.attempts), (CALLS, witness.attempts.get()));
        assert_eq!((bulkhead.in_flight, bulkhead.queued, snapshot.rate_limit(NAME).unwrap().queued), (0, 0, 0));
        let waits = events.iter().filter_map(|e| if let Event::Retry { wait, .. } = e { Some(*wait) } else { None });
        assert_eq!(waits.filter(|wait| *wait <= MAX_DELAY).count() as u64, counts.retries, "a wait above max_delay");
        assert_eq!(events.iter().filter(|event| matches!(event, Event::Hedge { .. })).count() as u64, counts.hedges);

        for _ in 0..3 {
            sleep(secs(1)).await;
            assert_eq!(call(&policy, Outcome::Ok(())).await, Ok(()));
        }
        assert_eq!(witness.registry.circuit(NAME).unwrap().state(), CircuitState::Closed);
    });
}
