//! On the real clock: with several threads, and with no timer.

use resilience::{Bulkhead, Cause, Circuit, CircuitState};
use tests::{Subject, let_tasks_run, ms};
use tokio::runtime::Builder;

use super::world::Condition::{Frozen, Up};
use super::world::{Dependency, guarded, offer, openings};

const IMPATIENT: Circuit = Circuit::new().const_stall_after(ms(400));

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_several_threads() {
    let subject = Subject::build(|policy| guarded(policy, Bulkhead::new().concurrency(20)).circuit(IMPATIENT));
    let dependency = Dependency::known_to(&subject, ms(1)).await;
    let traffic_until = async |is_closed| {
        for _ in 0..400 {
            if (subject.state() == CircuitState::Closed) != is_closed {
                offer(1_000, ms(50), || dependency.call(&subject)).await;
            }
        }
    };

    dependency.set(Frozen);
    traffic_until(false).await;
    assert_eq!(subject.circuit_snapshot().cause, Cause::Stalled);
    dependency.set(Up);
    traffic_until(true).await;
    assert_eq!((dependency.call(&subject).await, dependency.peak()), (Ok(()), 20));
}

#[test]
fn with_no_timer() {
    Builder::new_current_thread().build().unwrap().block_on(async {
        let subject = Subject::build(|policy| policy.circuit(IMPATIENT).bulkhead(Bulkhead::new().queue(0)));
        let dependency = Dependency::known_to(&subject, ms(0)).await;
        dependency.set(Frozen);
        for _ in 0..1_000 {
            if subject.state() == CircuitState::Closed {
                tokio::spawn(dependency.call(&subject));
                let_tasks_run().await;
                std::thread::sleep(ms(10));
            }
        }
        assert_eq!(openings(&subject), [Cause::Stalled]);
        dependency.set(Up);
        let_tasks_run().await;
        assert_eq!(subject.state(), CircuitState::Closed);
    });
}
