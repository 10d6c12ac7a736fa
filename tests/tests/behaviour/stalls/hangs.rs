//! A dependency hangs and comes back, under the README's options and no timeout.

use std::future::pending;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt, stream};
use resilience::telemetry::Status;
use resilience::{Bulkhead, Cause, CircuitState};
use tests::{Call, Subject, attempt, both, ms, secs};

use super::world::Condition::{self, Frozen, Losing, Up};
use super::world::{Dependency, QUICK, assert_slots_usable, guarded, health, offer, openings};

struct Hang {
    condition: Condition,
    latency: Duration,
    rate: u32,
    length: Duration,
    /// The time from its end until every call is served.
    lag: Duration,
    slots: u32,
}

const LONG: Hang = Hang { condition: Losing, latency: QUICK, rate: 50, length: secs(120), lag: secs(10), slots: 100 };

impl Hang {
    async fn is_survived_by(&self, subject: &Subject) {
        self.is_survived(subject, |dependency| dependency.call(subject)).await;
    }

    async fn is_survived(&self, subject: &Subject, call: impl Fn(&Dependency) -> Call) {
        let dependency = Dependency::new(self.latency);
        let traffic = |length| offer(self.rate, length, || call(&dependency));
        traffic(secs(1) + self.latency).await;

        dependency.set(self.condition);
        traffic(self.length).await;
        assert_eq!(openings(subject), [Cause::Stalled]);
        assert_eq!(health(subject), Status::Degraded);

        dependency.set(Up);
        traffic(self.lag).await;
        assert_eq!((subject.state(), health(subject)), (CircuitState::Closed, Status::Healthy));
        assert_eq!(traffic(secs(1)).await.unserved().await, 0);
        assert!(dependency.peak() <= self.slots as usize, "{} ran at once", dependency.peak());
        if self.condition == Losing {
            tokio::time::sleep(secs(30)).await;
        }
        assert_slots_usable(subject, self.slots).await;
        assert_eq!(openings(subject), []);
    }
}

both! {
    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn a_freeze_of_five_seconds_in_heavy_traffic(subject: Subject) {
        Hang { condition: Frozen, rate: 5_000, length: ms(5_300), lag: ms(300), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn a_freeze_of_minutes_ends_with_its_first_answer(subject: Subject) {
        Hang { condition: Frozen, lag: ms(100), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn five_seconds_of_lost_requests_hold_the_slots_only_until_they_may_be_cut(subject: Subject) {
        Hang { rate: 300, length: ms(5_300), lag: secs(26), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn a_few_seconds_of_lost_requests_in_light_traffic(subject: Subject) {
        Hang { rate: 2, length: secs(7), lag: secs(4), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn minutes_of_lost_requests(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
    async fn an_hour_of_lost_requests_in_light_traffic(subject: Subject) {
        Hang { rate: 2, length: secs(3_600), lag: secs(31), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead(concurrency = 10))]
    async fn with_ten_slots(subject: Subject) {
        Hang { slots: 10, ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead(queue = 0))]
    async fn with_no_queue(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead(queue = 1000, max_wait = "1h"))]
    async fn with_a_long_queue(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead(adaptive = true))]
    async fn with_an_adaptive_limit(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit(counts = "calls"), retry, bulkhead)]
    async fn where_the_circuit_counts_calls(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit(probes = 3), retry, bulkhead)]
    async fn where_several_probes_must_pass(subject: Subject) {
        LONG.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn where_answers_take_a_second(subject: Subject) {
        Hang { latency: secs(1), lag: secs(25), ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn where_answers_are_ready_at_once(subject: Subject) {
        Hang { latency: Duration::ZERO, ..LONG }.is_survived_by(&subject).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn service_returns_soon_whenever_the_hang_ends(subject: Subject) {
        let dependency = Dependency::known_to(&subject, QUICK).await;
        let traffic = |length| offer(30, length, || dependency.call(&subject));
        for length in (31..60).step_by(4) {
            dependency.set(Losing);
            traffic(secs(length)).await;
            dependency.set(Up);
            traffic(secs(9)).await;
            assert_eq!(traffic(secs(1)).await.unserved().await, 0, "after {length} s");
        }
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_few_requests_are_lost(subject: Subject) {
        a_few_hang_and_the_rest_are_served(&subject, 1).await;
    }

    #[policy(circuit, retry, bulkhead)]
    async fn a_few_calls_hang_at_every_attempt(subject: Subject) {
        a_few_hang_and_the_rest_are_served(&subject, u32::MAX).await;
    }
}

async fn a_few_hang_and_the_rest_are_served(subject: &Subject, attempts: u32) {
    let doomed = move || async move { if attempt() <= attempts { pending().await } else { Ok(()) } };
    let few = async {
        for _ in 0..500 {
            tokio::spawn(subject.run(doomed));
            tokio::time::sleep(secs(2)).await;
        }
    };
    let ((), rest) = tokio::join!(few, offer(20, secs(1_000), || subject.slow(ms(100), Ok(()))));
    assert_eq!((rest.unserved().await, openings(subject), health(subject)), (0, vec![], Status::Healthy));
    assert!(subject.counts().timeouts > 300, "the bulkhead has been full");
}

#[tokio::test(start_paused = true)]
async fn streams_that_get_no_first_item() {
    let subject = Subject::build(|policy| guarded(policy, Bulkhead::new()));
    let read = |dependency: &Dependency| {
        let dependency = dependency.clone();
        let open = move || std::future::ready(Ok(stream::once(dependency.clone().request())));
        subject.policy().stream(open).try_collect::<()>().boxed()
    };
    LONG.is_survived(&subject, read).await;
}
