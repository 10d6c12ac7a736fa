//! A key keeps to its limits as it moves from the overflow to a state of its own.

use resilience::CircuitState;
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, RateLimited};
use tests::{TRANSIENT, apply, kind, ms, rejection, secs, timed};
use tokio::time::advance;

use super::{TOUCHY, from_file, keyed};

#[tokio::test(start_paused = true)]
async fn a_key_stays_in_the_overflow_until_its_calls_there_have_ended() {
    let subject = from_file(1, "bulkhead = { concurrency = 2, queue = 0 }");
    let (owner, guest) = (subject.key("a").park().await, subject.key("b"));
    let (first, second) = (guest.park().await, guest.park().await);
    owner.cancel().await;
    assert_eq!(kind(guest.call(Ok(())).await), BulkheadFull);
    // A key that has not overflowed takes the room.
    assert_eq!(keyed(&subject, "c", Ok(())).await, Ok(()));

    first.cancel().await;
    let third = guest.park().await;
    assert!(third.has_started());
    assert_eq!(kind(guest.call(Ok(())).await), BulkheadFull);
    second.cancel().await;
    third.cancel().await;

    // With two slots of its own, it leaves the overflow's to others.
    let calls = [guest.park().await, guest.park().await, subject.key("d").park().await];
    assert!(calls.iter().all(|call| call.has_started()));
}

#[tokio::test(start_paused = true)]
async fn a_key_leaves_the_overflow_with_the_tokens_that_it_had_there() {
    let subject = from_file(1, "rate_limit = { rate = 1, burst = 10 }");
    keyed(&subject, "a", Ok(())).await.unwrap();
    assert_eq!(subject.key("b").admitted(20).await, 10);
    advance(secs(2)).await;
    assert_eq!(subject.key("b").admitted(20).await, 2);
    // It spent those two from a bucket of its own.
    assert_eq!(subject.key("c").admitted(20).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_for_the_overflows_tokens_gets_no_others_meanwhile() {
    let subject = from_file(1, "rate_limit = { rate = 1, burst = 5, max_wait = '1m' }");
    keyed(&subject, "a", Ok(())).await.unwrap();
    let guest = subject.key("b");
    guest.cost(5).call(Ok(())).await.unwrap();
    let _waiter = guest.cost(5).park().await;
    advance(secs(2)).await;
    assert_eq!(timed(guest.call(Ok(()))).await, (Ok(()), secs(4)));
}

#[tokio::test(start_paused = true)]
async fn a_key_leaves_the_overflow_with_the_pause_that_its_server_asked_for() {
    let subject = from_file(1, "rate_limit = { rate = 1 }");
    keyed(&subject, "a", Ok(())).await.unwrap();
    keyed(&subject, "b", Err(tests::hinted(secs(8)))).await.unwrap_err();
    advance(secs(2)).await;
    let refused = rejection(keyed(&subject, "b", Ok(())).await);
    assert_eq!((refused.kind(), refused.retry_after()), (RateLimited, Some(secs(6))));
}

#[tokio::test(start_paused = true)]
async fn a_key_leaves_the_overflow_with_its_break_and_other_keys_start_closed() {
    let subject = from_file(1, TOUCHY);
    for key in ["a", "b"] {
        keyed(&subject, key, Err(TRANSIENT)).await.unwrap_err();
    }
    apply(&subject.registry, &format!("[policies.a]\nmax_keys = 10\n{TOUCHY}"));
    advance(secs(10)).await;
    let refused = rejection(keyed(&subject, "b", Ok(())).await);
    assert_eq!((refused.kind(), refused.retry_after()), (CircuitOpen, Some(secs(20))));
    assert_eq!(subject.circuit().open_keys(), ["a", "b"]);
    assert_eq!(keyed(&subject, "c", Ok(())).await, Ok(()));

    advance(secs(20) + ms(1)).await;
    assert_eq!(keyed(&subject, "b", Ok(())).await, Ok(()));
    assert_eq!(subject.circuit().key_state("b"), Some(CircuitState::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_leaves_the_overflow_does_not_wait_for_another_keys_probe() {
    let subject = from_file(1, TOUCHY);
    for key in ["a", "b"] {
        keyed(&subject, key, Err(TRANSIENT)).await.unwrap_err();
    }
    advance(secs(31)).await;
    let probe = subject.key("c").park().await;
    assert!(probe.has_started());
    apply(&subject.registry, &format!("[policies.a]\nmax_keys = 10\n{TOUCHY}"));
    assert_eq!(kind(keyed(&subject, "c", Ok(())).await), CircuitOpen);
    assert_eq!(keyed(&subject, "b", Ok(())).await, Ok(()));
}
