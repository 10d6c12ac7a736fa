//! The bounded stream of events.

use std::future::ready;

use futures_util::{FutureExt, StreamExt};
use resilience::telemetry::{EventStream, Lost};
use resilience::{CircuitState, Event, Policy, Registry, Retry};
use tests::{Outcome, TRANSIENT, calls, let_tasks_run, ms};

use crate::{BAD_FILE, GOOD_FILE, fragile, reload};

const CAPACITY: usize = EventStream::CAPACITY;

fn drain(stream: &mut EventStream) -> Vec<Result<Event, Lost>> {
    std::iter::from_fn(|| stream.try_recv()).map(|next| next.map(|record| record.event)).collect()
}

fn shut(registry: &Registry) -> Policy {
    let policy = fragile(registry, "shut");
    registry.circuit("shut").unwrap().force_open();
    policy
}

fn flood(policy: &Policy, count: usize) {
    calls(policy, count, Ok(())).now_or_never().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_waiting_reader_is_woken_and_gets_events_in_order() {
    let registry = Registry::new();
    let policy = fragile(&registry, "db");
    let reader = tokio::spawn(registry.events().map(|next| next.unwrap().event).take(3).collect::<Vec<_>>());
    let_tasks_run().await;
    calls(&policy, 2, Err(TRANSIENT)).await;
    registry.reset_all();
    let events = reader.await.unwrap();
    use {CircuitState::*, Event::*};
    assert!(matches!(events[..], [StateChanged { to: Open, .. }, Rejected { .. }, StateChanged { to: Closed, .. }]));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_told_how_many_it_lost_and_gets_the_newest() {
    let registry = Registry::new();
    let retry = Retry::new().max(CAPACITY as u32 + 7).delay(ms(0)).budget(false);
    let policy = Policy::builder("p").retry(retry).build_in(&registry).unwrap();
    let mut stream = registry.events();
    calls(&policy, 1, Err(TRANSIENT)).await;
    assert_eq!(stream.recv().await, Err(Lost(7)));
    let attempts = drain(&mut stream).into_iter().map(|event| match event {
        Ok(Event::Retry { attempt, .. }) => attempt as usize,
        other => panic!("{other:?}"),
    });
    assert!(attempts.eq(8..CAPACITY + 8));
}

#[test]
fn a_flood_of_rejections_and_keys_allocates_nothing_and_spares_the_change_that_explains_it() {
    let registry = Registry::new();
    let mut stream = registry.events();
    let (policy, keyed) = (shut(&registry), fragile(&registry, "keyed"));
    for key in 0..2 * CAPACITY {
        keyed.run(|| ready(Outcome::Err(TRANSIENT))).key(key.to_string()).now_or_never().unwrap().unwrap_err();
    }
    flood(&policy, 1);
    assert_eq!(allocation_counter::measure(|| flood(&policy, 50_000)).count_total, 0);

    let events = drain(&mut stream);
    assert_eq!((events.len(), &events[0]), (CAPACITY + 2, &Err(Lost(50_001 + CAPACITY as u64))));
    assert!(matches!(events[1], Ok(Event::StateChanged { to: CircuitState::ForcedOpen, .. })));
}

#[test]
fn a_flood_that_never_lets_up_does_not_starve_the_reader() {
    let registry = Registry::new();
    let (policy, mut stream) = (shut(&registry), registry.events());
    flood(&policy, CAPACITY);
    let reads = [(); 4].map(|()| {
        flood(&policy, 5);
        stream.try_recv().unwrap().map(drop)
    });
    assert_eq!(reads, [Err(Lost(5)), Ok(()), Err(Lost(9)), Ok(())]);
}

#[test]
fn every_event_of_many_threads_is_either_read_or_counted_as_lost() {
    let registry = Registry::new();
    let (policy, mut stream) = (shut(&registry), registry.events());
    let mut accounted = 0;
    let mut read = || {
        accounted += drain(&mut stream).iter().map(|next| next.as_ref().map_or_else(|lost| lost.0, |_| 1)).sum::<u64>()
    };
    std::thread::scope(|scope| {
        let workers = [(); 4].map(|()| scope.spawn(|| flood(&policy, 10_000)));
        while !workers.iter().all(|worker| worker.is_finished()) {
            read();
        }
    });
    read();
    assert_eq!(accounted, 40_000);
}

#[test]
fn a_stream_of_changes_has_no_events_of_calls_even_beside_one_that_does() {
    let registry = Registry::new();
    let (mut changes, mut all) = (registry.changes(), registry.events());
    flood(&shut(&registry), 3);
    assert!(matches!(drain(&mut changes)[..], [Ok(Event::StateChanged { .. })]));
    assert_eq!(drain(&mut all).len(), 4);

    drop(all);
    registry.reset_all();
    assert_eq!(drain(&mut changes).len(), 1);
}

#[test]
fn reloads_come_in_both_kinds_of_stream() {
    let registry = Registry::new();
    fragile(&registry, "p");
    for mut stream in [Registry::changes, Registry::events].into_iter().map(|open| open(&registry)) {
        reload(&registry, BAD_FILE);
        reload(&registry, GOOD_FILE);
        assert!(matches!(drain(&mut stream)[..], [Ok(Event::ReloadFailed { .. }), Ok(Event::Reloaded { .. })]));
    }
}

#[test]
fn dropping_a_stream_removes_its_listener() {
    let registry = Registry::new();
    let policy = shut(&registry);
    let come_and_go = || {
        let _stream = registry.events();
        flood(&policy, 10);
    };
    come_and_go();
    assert_eq!(allocation_counter::measure(|| (0..100).for_each(|_| come_and_go())).bytes_current, 0);
}

#[test]
fn a_listener_that_panics_or_reads_health_costs_the_stream_nothing() {
    let registry = Registry::new();
    let inner = registry.clone();
    registry.on_event(move |_| panic!("{:?}", inner.health().status));
    let mut stream = registry.events();
    flood(&shut(&registry), 1);
    assert_eq!(drain(&mut stream).len(), 2);
}
