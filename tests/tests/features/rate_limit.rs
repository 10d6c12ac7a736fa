use std::future::ready;
use std::time::Duration;

use futures_util::future::join_all;
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, RateLimited};
use resilience::{Bulkhead, Circuit, Policy, RateLimit, Retry, Verdict, settle_cost};
use tests::{Fault, Outcome, Parked, TRANSIENT, call, hinted, kind, let_tasks_run, ms, rejection, secs};
use tokio::time::sleep;

use crate::support::{HOUR, NAME, Script, Subject, timed};

fn rate(per_second: u32) -> RateLimit {
    RateLimit::new().rate(per_second)
}

fn limited(limit: RateLimit) -> Subject {
    Subject::new(|p| p.rate_limit(limit))
}

async fn spend(policy: &Policy, cost: u32) -> Outcome {
    policy.run(|| ready(Ok(()))).cost(cost).await
}

async fn keyed(policy: &Policy, key: &str, outcome: Outcome) -> Outcome {
    policy.run(|| ready(outcome.clone())).key(key).await
}

#[tokio::test(start_paused = true)]
async fn a_new_or_idle_limit_admits_exactly_its_burst() {
    let subject = limited(rate(10).burst(3));
    assert_eq!(subject.admitted(20).await, 3);
    sleep(HOUR).await;
    assert_eq!(subject.admitted(20).await, 3);
    assert_eq!(limited(rate(10)).admitted(20).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_rate_that_does_not_divide_its_period_does_not_drift() {
    let subject = limited(rate(7).per(secs(3)));
    let mut admitted = subject.admitted(10).await;
    for _ in 0..3000 {
        sleep(ms(10)).await;
        admitted += subject.admitted(1).await;
    }
    assert_eq!(admitted, 7 + 70);
}

#[tokio::test(start_paused = true)]
async fn a_rejection_names_the_limit_and_the_real_wait() {
    let subject = limited(RateLimit::named("search").rate(10));
    spend(&subject, 10).await.unwrap();
    sleep(ms(30)).await;
    let refused = rejection(spend(&subject, 4).await);
    assert_eq!((refused.kind(), refused.name(), refused.retry_after()), (RateLimited, "search", Some(ms(370))));
    sleep(ms(369)).await;
    assert_eq!(kind(spend(&subject, 4).await), RateLimited);
    sleep(ms(1)).await;
    assert_eq!(spend(&subject, 4).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_burst_is_refused_at_once_and_takes_nothing() {
    let subject = limited(rate(10).max_wait(HOUR));
    let (result, took) = timed(spend(&subject, 11)).await;
    let refused = rejection(result);
    assert_eq!((refused.retry_after(), took, subject.bucket().tokens), (None, ms(0), 10.0));
    assert!(refused.to_string().ends_with("its cost is above `burst`"), "{refused}");
}

#[tokio::test(start_paused = true)]
async fn a_free_attempt_passes_an_empty_bucket() {
    let subject = limited(rate(1));
    spend(&subject, 1).await.unwrap();
    assert_eq!(spend(&subject, 0).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn each_attempt_pays_and_a_refusal_is_neither_retried_nor_counted() {
    let subject = Subject::new(|p| p.rate_limit(rate(6).per(HOUR)).retry(Retry::new().max(9)).circuit(Circuit::new()));
    let script = Script::new([(0, Err(TRANSIENT))]);
    assert_eq!(kind(subject.run(|| script.attempt()).cost(3).await), RateLimited);
    assert_eq!((script.starts().len(), subject.counts().retries, subject.window().calls), (2, 2, 2));
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_so_that_cheap_ones_do_not_starve_a_costly_one() {
    let subject = limited(rate(10).max_wait(ms(700)));
    let waits = join_all([10, 5, 1, 1, 1].map(|cost| timed(spend(&subject, cost)))).await;
    assert_eq!(waits[..4], [0, 500, 600, 700].map(|wait| (Ok(()), ms(wait))));
    assert_eq!((rejection(waits[4].0.clone()).retry_after(), waits[4].1), (Some(ms(800)), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn waiters_get_the_full_rate_though_it_is_finer_than_the_timer() {
    for (per_second, calls, last) in [(10_000, 1001, ms(100)), (3, 31, secs(10))] {
        let subject = limited(rate(per_second).burst(1).max_wait(last));
        let (results, took) = timed(join_all((0..calls).map(|_| spend(&subject, 1)))).await;
        assert_eq!((results.iter().flatten().count(), took), (calls, last));
        assert_eq!(subject.bucket().tokens, 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_cancelled_gives_its_turn_to_the_next() {
    let (subject, script) = (limited(rate(1).max_wait(HOUR)), Script::new([(0, Ok(()))]));
    spend(&subject, 1).await.unwrap();
    let (first, second) = (Parked::new(&subject).await, subject.spawn(&script).await);
    sleep(ms(500)).await;
    first.cancel().await;
    second.await.unwrap().unwrap();
    assert_eq!((script.starts(), subject.bucket().queued), (vec![1000], 0));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_would_pass_its_own_or_an_enclosing_deadline_is_not_begun() {
    let subject = Subject::new(|p| p.rate_limit(rate(1).max_wait(HOUR)).deadline(ms(900)));
    spend(&subject, 1).await.unwrap();
    let (result, took) = timed(spend(&subject, 1)).await;
    assert_eq!((kind(result), took), (RateLimited, ms(0)));

    subject.rebuild(|p| p.rate_limit(rate(1).max_wait(HOUR)));
    let (result, took) = timed(Subject::new(|p| p.deadline(ms(900))).run(|| spend(&subject, 1))).await;
    assert_eq!((kind(result), took), (RateLimited, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_tokens_is_no_part_of_the_timeout() {
    let subject = Subject::new(|p| p.rate_limit(rate(1).max_wait(HOUR)).timeout(ms(100)));
    let script = Script::new([(90, Ok(()))]);
    assert_eq!(join_all([(); 2].map(|()| subject.run(|| script.attempt()))).await, [Ok(0), Ok(1)]);
}

#[tokio::test(start_paused = true)]
async fn tokens_return_if_the_attempt_never_starts_and_only_then() {
    let subject = Subject::new(|p| p.rate_limit(rate(5)).bulkhead(Bulkhead::new().concurrency(1).queue(1)));
    let (running, queued) = (Parked::new(&subject).await, Parked::new(&subject).await);
    assert_eq!(kind(spend(&subject, 2).await), BulkheadFull);
    assert_eq!(subject.bucket().tokens, 3.0);
    queued.cancel().await;
    running.cancel().await;
    assert_eq!(subject.bucket().tokens, 4.0);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_does_not_start_once_the_circuit_has_opened() {
    let subject = Subject::new(|p| p.rate_limit(rate(1).max_wait(HOUR)).circuit(Circuit::new()));
    spend(&subject, 1).await.unwrap();
    let waiter = Parked::new(&subject).await;
    subject.circuit().force_open();
    assert_eq!(kind(waiter.finish(Ok(())).await), CircuitOpen);
    assert_eq!(kind(spend(&subject, 1).await), CircuitOpen);
    assert_eq!(subject.bucket().tokens, 1.0);
}

#[tokio::test(start_paused = true)]
async fn settling_an_estimate_returns_the_surplus_or_leaves_a_debt() {
    let subject = limited(rate(5000));
    let complete = async |used| {
        let body = async {
            settle_cost(used);
            Outcome::Ok(())
        };
        subject.run_once(body).cost(4000).await
    };
    complete(900).await.unwrap();
    assert_eq!(subject.bucket().tokens, 4100.0);
    complete(6100).await.unwrap();
    assert_eq!(rejection(spend(&subject, 500).await).retry_after(), Some(ms(500)));
}

#[tokio::test(start_paused = true)]
async fn settling_reaches_past_a_nested_call_that_has_no_limit() {
    let (outer, inner) = (limited(rate(100)), Subject::new(|p| p.timeout(HOUR)));
    let body = async {
        settle_cost(10);
        Outcome::Ok(())
    };
    outer.run_once(inner.run_once(body)).cost(50).await.unwrap();
    assert_eq!(outer.bucket().tokens, 90.0);
}

#[tokio::test(start_paused = true)]
async fn settling_afterwards_serves_a_waiter_and_never_passes_the_burst() {
    let subject = limited(rate(10).max_wait(HOUR));
    let limit = subject.registry.rate_limit(NAME).unwrap();
    spend(&subject, 10).await.unwrap();
    let waiter = Parked::new(&subject).await;
    limit.settle(10, 7);
    let_tasks_run().await;
    assert_eq!((waiter.has_started(), subject.bucket().tokens), (true, 2.0));
    limit.settle(u32::MAX, 0);
    assert_eq!(subject.bucket().tokens, 10.0);
}

#[tokio::test(start_paused = true)]
async fn keys_split_an_unnamed_limit_and_share_a_named_one_unless_told_otherwise() {
    let named = || RateLimit::named("api").rate(1);
    for (limit, split) in
        [(rate(1), true), (named(), false), (rate(1).per_key(false), false), (named().per_key(true), true)]
    {
        let subject = limited(limit);
        keyed(&subject, "a", Ok(())).await.unwrap();
        assert_eq!(kind(keyed(&subject, "a", Ok(())).await), RateLimited);
        assert_eq!(keyed(&subject, "b", Ok(())).await.is_ok(), split);
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttled_key_outlasts_a_flood_of_others_and_can_be_settled() {
    let subject = Subject::new(|p| p.rate_limit(rate(1)).max_keys(4));
    keyed(&subject, "greedy", Ok(())).await.unwrap();
    for key in 0..100 {
        let _ = keyed(&subject, &key.to_string(), Ok(())).await;
    }
    assert_eq!((kind(keyed(&subject, "greedy", Ok(())).await), subject.bucket().keys), (RateLimited, 4));
    subject.registry.rate_limit(NAME).unwrap().settle_key("greedy", 1, 0);
    assert_eq!(keyed(&subject, "greedy", Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_hint_pauses_that_key_for_all_its_callers() {
    let subject = limited(rate(100));
    keyed(&subject, "a", Err(hinted(secs(2)))).await.unwrap_err();
    assert_eq!(rejection(keyed(&subject, "a", Ok(())).await).retry_after(), Some(secs(2)));
    assert_eq!(keyed(&subject, "b", Ok(())).await, Ok(()));
    sleep(secs(2)).await;
    assert_eq!(keyed(&subject, "a", Ok(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_no_longer_than_max_delay() {
    let retrying = Subject::new(|p| p.rate_limit(rate(9)).retry(Retry::new().max_delay(secs(3))));
    for (subject, longest) in [(retrying, secs(3)), (limited(rate(9)), secs(10))] {
        call(&subject, Err(hinted(Duration::MAX))).await.unwrap_err();
        assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(longest));
    }
}

#[tokio::test(start_paused = true)]
async fn the_retry_that_follows_a_hint_is_not_refused_by_its_own_pause() {
    let subject = Subject::new(|p| p.rate_limit(rate(9)).retry(Retry::new().jitter(0.0)));
    let script = Script::new([(0, Err(hinted(secs(2)))), (0, Ok(()))]);
    assert_eq!((subject.run(|| script.attempt()).await, script.starts()), (Ok(1), vec![0, 2000]));
}

#[tokio::test(start_paused = true)]
async fn the_wait_behind_a_pause_allows_for_the_tokens_that_the_bucket_cannot_hold() {
    let subject = limited(rate(1).burst(2).max_wait(secs(6)));
    call(&subject, Err(Fault::Judged(Verdict::permanent().retry_after(secs(5))))).await.unwrap_err();
    let waits = join_all([(); 4].map(|()| timed(spend(&subject, 1)))).await;
    assert_eq!(waits[..3], [5, 5, 6].map(|wait| (Ok(()), secs(wait))));
    assert_eq!((rejection(waits[3].0.clone()).retry_after(), waits[3].1), (Some(secs(7)), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_a_pause_holds_up_leaves_at_max_wait() {
    let subject = limited(rate(1).max_wait(secs(2)));
    let (running, waiter) = (Parked::new(&subject).await, Parked::new(&subject).await);
    running.finish(Err(hinted(secs(5)))).await.unwrap_err();
    let (result, took) = timed(waiter.finish(Ok(()))).await;
    assert_eq!((rejection(result).retry_after(), took, subject.bucket().queued), (Some(secs(3)), secs(2), 0));
}

#[tokio::test(start_paused = true)]
async fn new_settings_keep_the_balance_and_the_pause() {
    let subject = limited(rate(10));
    spend(&subject, 5).await.unwrap();
    call(&subject, Err(hinted(secs(1)))).await.unwrap_err();
    subject.rebuild(|p| p.rate_limit(rate(600).per(secs(60))));
    assert_eq!((subject.bucket().tokens, rejection(spend(&subject, 1).await).retry_after()), (4.0, Some(secs(1))));
    subject.rebuild(|p| p.rate_limit(rate(2)));
    assert_eq!(subject.bucket().tokens, 2.0);
}

#[tokio::test(start_paused = true)]
async fn new_settings_reach_those_who_already_wait() {
    let subject = limited(rate(10).per(secs(10)).max_wait(HOUR));
    spend(&subject, 10).await.unwrap();
    let change = async { subject.rebuild(|p| p.rate_limit(rate(10).burst(5).max_wait(HOUR))) };
    let (costly, cheap, ()) = tokio::join!(biased; timed(spend(&subject, 8)), timed(spend(&subject, 2)), change);
    assert_eq!((kind(costly.0), costly.1, cheap), (RateLimited, ms(0), (Ok(()), ms(200))));
}

#[tokio::test(start_paused = true)]
async fn extreme_values_neither_panic_nor_pass_the_burst() {
    for per in [Duration::from_nanos(1), Duration::MAX] {
        for (tokens, burst) in [(1, 1), (1, u32::MAX), (u32::MAX, 1), (u32::MAX, u32::MAX)] {
            let subject = limited(rate(tokens).per(per).burst(burst));
            assert_eq!((spend(&subject, burst).await, kind(spend(&subject, 1).await)), (Ok(()), RateLimited));
            (0..4).for_each(|_| subject.registry.rate_limit(NAME).unwrap().settle(0, u32::MAX));
            subject.rebuild(|p| p.rate_limit(rate(1).per(Duration::MAX).burst(burst).max_wait(HOUR)));
            assert_eq!(kind(spend(&subject, burst).await), RateLimited);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_on_a_success_pauses_the_limit_too() {
    let subject = limited(rate(100));
    subject.run_once(ready(Outcome::Ok(()))).classify(|_| Verdict::success().retry_after(secs(2))).await.unwrap();
    assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(secs(2)));
}

#[tokio::test(start_paused = true)]
async fn a_high_rate_is_exact_although_most_calls_skip_the_lock() {
    let subject = limited(rate(50_000).burst(500));
    // These leave part of a ration, which must be neither a bonus later nor a loss.
    assert_eq!(subject.admitted(10).await, 10);
    sleep(HOUR).await;
    assert_eq!(subject.admitted(600).await, 500);
    sleep(ms(2)).await;
    assert_eq!(subject.admitted(10).await, 10);
    assert_eq!((spend(&subject, 90).await, kind(spend(&subject, 1).await)), (Ok(()), RateLimited));
}

#[tokio::test(start_paused = true)]
async fn a_hint_stops_a_high_rate_at_once() {
    let subject = limited(rate(50_000));
    assert_eq!(subject.admitted(10).await, 10);
    call(&subject, Err(hinted(secs(1)))).await.unwrap_err();
    assert_eq!(subject.admitted(10).await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_on_the_real_clock_get_the_burst_and_never_more_than_the_rate_adds() {
    let start = std::time::Instant::now();
    let subject = limited(rate(20_000).burst(30_000));
    let tasks = (0..4).map(|_| {
        let policy = Policy::clone(&subject);
        tokio::spawn(async move {
            let outcomes = join_all((0..20_000).map(|_| spend(&policy, 1))).await;
            outcomes.iter().filter(|outcome| outcome.is_ok()).count()
        })
    });
    let admitted: usize = join_all(tasks).await.into_iter().map(Result::unwrap).sum();
    let most = 30_000 + (20_000.0 * start.elapsed().as_secs_f64()) as usize;
    assert!((30_000..=most).contains(&admitted), "{admitted} of at most {most}");
}

#[tokio::test(start_paused = true)]
async fn a_flood_is_told_the_real_wait_and_admitted_as_soon_as_there_is_a_token() {
    let subject = limited(rate(1));
    assert_eq!(subject.admitted(5).await, 1);
    for left in [700, 400, 100] {
        sleep(ms(300)).await;
        assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(ms(left)));
    }
    sleep(ms(100)).await;
    assert_eq!(subject.admitted(5).await, 1);
    assert_eq!(spend(&subject, 0).await, Ok(()));
    assert_eq!(subject.admitted(5).await, 0);
    subject.registry.rate_limit(NAME).unwrap().settle(1, 0);
    assert_eq!(subject.admitted(5).await, 1);
}
