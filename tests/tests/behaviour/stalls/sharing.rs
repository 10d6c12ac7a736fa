//! One dependency hangs, and shares its bulkhead with others that do not.

use resilience::telemetry::Status;
use resilience::{Bulkhead, Cause, CircuitState, Policy, Registry};
use tests::{Subject, both, secs};
use tokio::join;
use tokio::time::sleep;

use super::world::Condition::{Losing, Up};
use super::world::{Dependency, QUICK, guarded, health, offer, openings, start_all};

async fn the_living_are_served(dead: &Subject, living: &Subject, rate: u32) {
    let (down, up) = (Dependency::known_to(dead, QUICK).await, Dependency::known_to(living, QUICK).await);
    let both = async |length| join!(offer(rate, length, || down.call(dead)), offer(20, length, || up.call(living)));

    down.set(Losing);
    both(secs(32)).await;
    let (_, served) = both(secs(40)).await;
    assert_eq!((openings(dead), health(dead)), (vec![Cause::Stalled], Status::Degraded));
    assert_eq!(served.unserved().await, 0);

    down.set(Up);
    both(secs(5)).await;
    let (first, second) = both(secs(1)).await;
    assert_eq!((first.unserved().await, second.unserved().await), (0, 0));
    assert_eq!((openings(dead), health(dead)), (vec![], Status::Healthy));
}

fn sharers(slots: u32) -> [Subject; 2] {
    let (registry, bulkhead) = (Registry::seeded(1), Bulkhead::new().name("pool").concurrency(slots));
    ["dead", "living"].map(|name| Subject::built(guarded(Policy::builder(name), bulkhead), &registry))
}

both! {
    #[policy(circuit, retry, bulkhead(name = "hosts"))]
    #[takes(key)]
    async fn a_dead_key_gives_a_named_bulkhead_back(subject: Subject) {
        the_living_are_served(&subject.key("dead"), &subject.key("living"), 200).await;
    }

    #[policy(circuit, retry, bulkhead)]
    #[takes(key)]
    async fn a_dead_key_with_its_own_bulkhead(subject: Subject) {
        let (dead, living) = (subject.key("dead"), subject.key("living"));
        let dependency = Dependency::known_to(&living, QUICK).await;
        let (_, served) = join!(offer(50, secs(60), || dead.hang()), offer(5, secs(60), || dependency.call(&living)));
        assert_eq!((openings(&subject), health(&subject)), (vec![Cause::Stalled], Status::Degraded));
        assert_eq!(served.unserved().await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_policy_gives_a_shared_bulkhead_back() {
    let [dead, living] = sharers(100);
    the_living_are_served(&dead, &living, 200).await;
    assert_eq!(living.state(), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_a_dead_policy_do_not_fill_a_smaller_bulkhead_again() {
    let [dead, living] = sharers(25);
    the_living_are_served(&dead, &living, 200).await;
}

#[tokio::test(start_paused = true)]
async fn a_policy_with_no_circuit_gets_a_slot_from_one_that_hangs() {
    let [dead, _] = sharers(10);
    let plain = Subject::built(Policy::builder("plain").bulkhead("pool"), &dead.registry);
    Dependency::known_to(&dead, QUICK).await;
    let _hung = start_all(10, || dead.hang()).await;
    sleep(secs(60)).await;
    assert_eq!(plain.call(Ok(())).await, Ok(()));
}
