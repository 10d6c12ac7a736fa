//! Each `Self` type of a default method or a generic impl has a policy of its own.

use std::cell::Cell;

use async_trait::async_trait;
use futures_util::FutureExt;
use resilience::testing::isolate;
use resilience::{CircuitState, Registry, RejectionKind, registry, resilient};
use tests::{Outcome, TRANSIENT, apply, attempt, kind, secs};
use tokio::time::sleep;

use crate::value;

const HERE: &str = "registry::implementors::";

struct Primary;
struct Standby;

trait Provider {
    #[resilient(circuit(consecutive_failures = 1))]
    async fn charge(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    #[resilient(bulkhead(concurrency = 1, queue = 0))]
    async fn hold(&self) -> Outcome {
        std::future::pending().await
    }

    #[resilient(circuit(consecutive_failures = 1), key = tenant)]
    async fn keyed(&self, tenant: &str, outcome: Outcome) -> Outcome {
        outcome
    }

    #[resilient(circuit(name = "providers", consecutive_failures = 1), rate_limit(rate = 1, per = "1h"))]
    async fn named_circuit(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    #[resilient(policy = "provider", circuit(consecutive_failures = 1))]
    async fn named_policy(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    #[resilient(extends = "provider")]
    async fn extending(&self, outcome: Outcome) -> Outcome {
        outcome
    }

    #[resilient(retry(max = 1))]
    async fn retried(&self, attempts: &Cell<u32>) -> Outcome {
        attempts.set(attempt());
        Err(TRANSIENT)
    }

    #[resilient(retry(idempotent = false))]
    async fn once(&self, attempts: &Cell<u32>) -> Outcome {
        attempts.set(attempt());
        Err(TRANSIENT)
    }
}

impl Provider for Primary {}
impl Provider for Standby {}

fn name(method: &str, implementor: &str) -> String {
    format!("{HERE}Provider::{method}[{HERE}{implementor}]")
}

async fn attempts(call: impl AsyncFnOnce(&Cell<u32>) -> Outcome) -> u32 {
    let attempts = Cell::new(0);
    assert_eq!(call(&attempts).await, Err(TRANSIENT));
    attempts.get()
}

#[tokio::test(start_paused = true)]
async fn one_implementors_outage_spares_the_other_in_the_global_registry_and_in_an_isolated_one() {
    for isolated in [false, true] {
        let _isolation = isolated.then(isolate);
        assert_eq!(Primary.charge(Err(TRANSIENT)).await, Err(TRANSIENT));
        assert_eq!(Standby.charge(Ok(())).await, Ok(()));
        assert_eq!(kind(Primary.charge(Ok(())).await), RejectionKind::CircuitOpen);

        let state = |implementor| registry().circuit(&name("charge", implementor)).unwrap().state();
        assert_eq!([state("Primary"), state("Standby")], [CircuitState::Open, CircuitState::Closed]);
        let calls = |implementor| registry().snapshot().policy(&name("charge", implementor)).unwrap().calls;
        assert_eq!([calls("Primary"), calls("Standby")], [2, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn each_has_its_own_bulkhead_and_rate_limit() {
    let _isolation = isolate();
    let mut running = Box::pin(Primary.hold());
    assert_eq!(running.as_mut().now_or_never(), None);
    assert_eq!(kind(Primary.hold().await), RejectionKind::BulkheadFull);
    assert_eq!(Standby.hold().now_or_never(), None);

    assert_eq!(Primary.named_circuit(Ok(())).await, Ok(()));
    assert_eq!(kind(Primary.named_circuit(Ok(())).await), RejectionKind::RateLimited);
    assert_eq!(Standby.named_circuit(Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn each_has_its_own_retry_budget() {
    let isolation = isolate();
    let budget = |implementor| isolation.registry().snapshot().policy(&name("retried", implementor)).unwrap().budget;
    assert_eq!(attempts(async |seen| Standby.retried(seen).await).await, 2);
    let before = budget("Standby").unwrap();
    futures_util::future::join_all((0..500).map(|_| attempts(async |seen| Primary.retried(seen).await))).await;
    assert!(budget("Primary").unwrap() < before && before <= budget("Standby").unwrap());
}

#[tokio::test(start_paused = true)]
async fn keys_split_an_implementors_circuit_further() {
    let _isolation = isolate();
    assert_eq!(Primary.keyed("a", Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(Primary.keyed("a", Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!([Primary.keyed("b", Ok(())).await, Standby.keyed("a", Ok(())).await], [Ok(()), Ok(())]);
}

#[tokio::test(start_paused = true)]
async fn what_has_a_name_is_shared() {
    let _isolation = isolate();
    assert_eq!(Primary.named_circuit(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(Standby.named_circuit(Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(Primary.named_policy(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert_eq!(kind(Standby.named_policy(Ok(())).await), RejectionKind::CircuitOpen);
    assert_eq!(kind(Standby.extending(Ok(())).await), RejectionKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_file_that_names_the_function_reaches_implementors_old_and_new() {
    let isolation = isolate();
    assert_eq!(attempts(async |seen| Primary.retried(seen).await).await, 2);
    assert_eq!(Primary.charge(Ok(())).await, Ok(()));
    let file =
        format!("policies.'{HERE}Provider::retried'.retry.max = 3\ncircuits.'{HERE}Provider::charge'.mode = 'open'");
    apply(isolation.registry(), &file);
    assert_eq!(attempts(async |seen| Primary.retried(seen).await).await, 4);
    assert_eq!(attempts(async |seen| Standby.retried(seen).await).await, 4);
    assert_eq!([Primary.charge(Ok(())).await, Standby.charge(Ok(())).await].map(kind), [RejectionKind::CircuitOpen; 2]);

    apply(isolation.registry(), &format!("policies.'{HERE}Provider::charge'.circuit = 'together'"));
    assert_eq!(value(isolation.registry(), &name("charge", "Standby"), "circuit.name"), "\"together\"");
}

#[tokio::test(start_paused = true)]
async fn a_file_tunes_one_implementor_but_cannot_make_it_repeat_what_is_unsafe() {
    let isolation = isolate();
    let file = [
        format!("policies.'{}'.retry.max = 3", name("retried", "Primary")),
        format!("policies.'{}'.retry.idempotent = true", name("once", "Primary")),
        format!("policies.'{}'.extends = 'lax'\npolicies.lax.retry = true", name("once", "Standby")),
    ];
    apply(isolation.registry(), &file.join("\n"));
    assert_eq!(attempts(async |seen| Primary.retried(seen).await).await, 4);
    assert_eq!(attempts(async |seen| Standby.retried(seen).await).await, 2);
    assert_eq!(attempts(async |seen| Primary.once(seen).await).await, 1);
    assert_eq!(attempts(async |seen| Standby.once(seen).await).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_force_on_the_function_reaches_implementors_old_and_new_until_it_ends() {
    let _isolation = isolate();
    let function = registry().circuit(&format!("{HERE}Provider::keyed")).unwrap();
    let both = async || [Primary.keyed("a", Ok(())).await, Standby.keyed("a", Ok(())).await];
    assert_eq!(Primary.keyed("a", Ok(())).await, Ok(()));
    function.force_open_for(secs(60), "drill");
    sleep(secs(59)).await;
    assert_eq!(both().await.map(kind), [RejectionKind::CircuitOpen; 2]);
    sleep(secs(1)).await;
    assert_eq!(both().await, [Ok(()), Ok(())]);

    assert_eq!(Standby.keyed("a", Err(TRANSIENT)).await, Err(TRANSIENT));
    function.reset();
    assert_eq!(both().await, [Ok(()), Ok(())]);
}

#[tokio::test(start_paused = true)]
async fn one_implementor_can_be_let_out_of_its_functions_force_and_a_reload_leaves_it_so() {
    let _isolation = isolate();
    registry().circuit(&format!("{HERE}Provider::charge")).unwrap().force_open();
    assert_eq!(kind(Standby.charge(Ok(())).await), RejectionKind::CircuitOpen);
    registry().circuit(&name("charge", "Standby")).unwrap().reset();
    apply(&registry(), "defaults.circuit.probes = 2");
    assert_eq!(Standby.charge(Ok(())).await, Ok(()));
    assert_eq!(kind(Primary.charge(Ok(())).await), RejectionKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_trip_of_the_function_gives_implementors_old_and_new_the_same_break() {
    let isolation = isolate();
    let both = async || [Primary.charge(Ok(())).await, Standby.charge(Ok(())).await];
    assert_eq!(Primary.charge(Ok(())).await, Ok(()));
    isolation.trip(&format!("{HERE}Provider::charge"));
    sleep(secs(29)).await;
    assert_eq!(both().await.map(kind), [RejectionKind::CircuitOpen; 2]);
    sleep(secs(1)).await;
    assert_eq!(both().await, [Ok(()), Ok(())]);
}

#[tokio::test(start_paused = true)]
async fn a_critical_function_makes_each_implementor_critical() {
    let _isolation = isolate();
    registry().set_critical([format!("{HERE}Provider::charge")]);
    assert_eq!(Primary.charge(Ok(())).await, Ok(()));
    assert!(registry().health().is_ready());
    assert_eq!(Standby.charge(Err(TRANSIENT)).await, Err(TRANSIENT));
    assert!(!registry().health().is_ready());
}

struct Client<T>(T);

impl<T> Client<T> {
    #[resilient(circuit)]
    async fn connect<Reply>(_: Option<Reply>) -> Outcome {
        Ok(())
    }
}

mod elsewhere {
    use super::{Client, Decode, Outcome, resilient};

    impl<T> Client<T> {
        #[resilient(hedge(after = "1s"))]
        pub async fn hedged(&self) -> Outcome {
            Ok(())
        }
    }

    impl<T, Reply> Decode<Reply> for Client<T> {
        #[resilient(circuit)]
        async fn decode(&self, _: Reply) -> Outcome {
            Ok(())
        }
    }
}

trait Ping {
    async fn ping(&self) -> Outcome;
}

impl<T> Ping for T {
    #[tracing::instrument(skip_all)]
    #[resilient(circuit)]
    async fn ping(&self) -> Outcome {
        Ok(())
    }
}

#[async_trait]
trait Boxed: Sync {
    #[resilient(circuit)]
    async fn send(&self) -> Outcome {
        Ok(())
    }
}

impl Boxed for Primary {}
impl Boxed for Standby {}

trait Decode<Reply> {
    async fn decode(&self, reply: Reply) -> Outcome;
}

impl<Reply> Decode<Reply> for Primary {
    #[resilient(circuit)]
    async fn decode(&self, _: Reply) -> Outcome {
        Ok(())
    }
}

struct Borrowed<'a>(&'a str);

impl Borrowed<'_> {
    #[resilient(circuit)]
    async fn get(&self, _: impl Sized) -> Outcome {
        self.0.parse::<u8>().map(drop).map_err(|_| TRANSIENT)
    }
}

#[resilient(circuit)]
async fn fetch<Reply>(_: Option<Reply>) -> Outcome {
    Ok(())
}

/// The policies that have had calls, with their number.
fn called(registry: &Registry) -> Vec<String> {
    let policies = registry.snapshot().policies.into_iter().filter(|policy| policy.calls > 0);
    policies.map(|policy| format!("{} {}", policy.name.replace(HERE, ""), policy.calls)).collect()
}

#[tokio::test]
async fn every_kind_of_generic_self_is_told_apart() {
    let isolation = isolate();
    Client::<u8>::connect::<u8>(None).await.unwrap();
    Client::<u8>::connect::<fn() -> Vec<u8>>(None).await.unwrap();
    Client::<fn() -> u8>::connect::<u8>(None).await.unwrap();
    Client(1_u8).hedged().await.unwrap();
    Client(1_u8).decode(1).await.unwrap();
    Client(1_u8).decode("one").await.unwrap();
    Primary.ping().await.unwrap();
    (1_u8, [Standby]).ping().await.unwrap();
    for boxed in [&Primary as &dyn Boxed, &Standby] {
        boxed.send().await.unwrap();
    }
    let expected = [
        "<_ as Ping>::ping[(u8, [Standby; 1])] 1",
        "<_ as Ping>::ping[Primary] 1",
        "Boxed::send[Primary] 1",
        "Boxed::send[Standby] 1",
        "Client<_>::connect[Client<fn() -> u8>] 1",
        "Client<_>::connect[Client<u8>] 2",
        "elsewhere::<impl Client<_>>::hedged[Client<u8>] 1",
        "elsewhere::<impl Decode<_> for Client<_>>::decode[Client<u8>] 2",
    ];
    assert_eq!(called(isolation.registry()), expected);
}

#[tokio::test]
async fn lifetimes_and_the_parameters_of_a_function_or_a_trait_split_nothing() {
    let isolation = isolate();
    fetch::<u8>(None).await.unwrap();
    fetch::<fn() -> Vec<u8>>(None).await.unwrap();
    Primary.decode(1).await.unwrap();
    Primary.decode("one").await.unwrap();
    Borrowed("1").get(1).await.unwrap();
    Borrowed("1").get(|| "one").await.unwrap();
    assert_eq!(called(isolation.registry()), ["<Primary as Decode<_>>::decode 2", "Borrowed<'_>::get 2", "fetch 2"]);
}
