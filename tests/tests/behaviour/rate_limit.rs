//! Tokens: who gets them, who waits, and what a hint or a settlement changes.

use std::future::ready;
use std::time::Duration;

use futures_util::future::join_all;
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, RateLimited, UnknownPolicy};
use resilience::testing::isolate;
use resilience::{Policy, RateLimit, Registry, Retry, Verdict, resilient, settle_cost};
use tests::{
    Fault, HOUR, Outcome, Script, Subject, TRANSIENT, apply, both, hinted, kind, let_tasks_run, ms, rejection, secs,
    timed,
};
use tokio::time::sleep;

fn rate(per_second: u32) -> RateLimit {
    RateLimit::new().rate(per_second)
}

fn limited(limit: RateLimit) -> Subject {
    Subject::build(|p| p.rate_limit(limit))
}

async fn spend(subject: &Subject, cost: u32) -> Outcome {
    subject.cost(cost).call(Ok(())).await
}

async fn keyed(subject: &Subject, key: &str, outcome: Outcome) -> Outcome {
    subject.key(key).call(outcome).await
}

both!(
    #[policy(rate_limit(rate = 10, burst = 3))]
    async fn a_new_or_idle_limit_admits_exactly_its_burst(subject: Subject) {
        assert_eq!(subject.admitted(20).await, 3);
        sleep(HOUR).await;
        assert_eq!(subject.admitted(20).await, 3);
        assert_eq!(limited(rate(10)).admitted(20).await, 10);
    }

    #[policy(rate_limit(rate = 7, per = "3s"))]
    async fn a_rate_that_does_not_divide_its_period_does_not_drift(subject: Subject) {
        let mut admitted = subject.admitted(10).await;
        for _ in 0..3000 {
            sleep(ms(10)).await;
            admitted += subject.admitted(1).await;
        }
        assert_eq!(admitted, 7 + 70);
    }

    #[policy(rate_limit(name = "search", rate = 10))]
    #[takes(cost)]
    async fn a_rejection_names_the_limit_and_the_real_wait(subject: Subject) {
        spend(&subject, 10).await.unwrap();
        sleep(ms(30)).await;
        let refused = rejection(spend(&subject, 4).await);
        assert_eq!((refused.kind(), refused.name(), refused.retry_after()), (RateLimited, "search", Some(ms(370))));
        sleep(ms(369)).await;
        assert_eq!(kind(spend(&subject, 4).await), RateLimited);
        sleep(ms(1)).await;
        assert_eq!(spend(&subject, 4).await, Ok(()));
    }

    #[policy(rate_limit(rate = 10, max_wait = "1h"))]
    #[takes(cost)]
    async fn a_cost_above_the_burst_is_refused_at_once_and_takes_nothing(subject: Subject) {
        let (result, took) = timed(spend(&subject, 11)).await;
        let refused = rejection(result);
        assert_eq!((refused.retry_after(), took, subject.bucket().tokens), (None, ms(0), 10.0));
        assert!(refused.to_string().ends_with("its cost is above `burst`"), "{refused}");
    }

    #[policy(rate_limit(rate = 1))]
    #[takes(cost)]
    async fn a_free_attempt_passes_an_empty_bucket(subject: Subject) {
        spend(&subject, 1).await.unwrap();
        assert_eq!(spend(&subject, 0).await, Ok(()));
    }

    #[policy(rate_limit(rate = 6, per = "1h"), retry(max = 9), circuit)]
    #[takes(cost)]
    async fn each_attempt_pays_and_a_refusal_is_neither_retried_nor_counted(subject: Subject) {
        let script = Script::new([(0, Err(TRANSIENT))]);
        assert_eq!(kind(subject.cost(3).play(&script).await), RateLimited);
        assert_eq!((script.starts().len(), subject.counts().retries, subject.circuit_snapshot().calls), (2, 2, 2));
    }

    #[policy(rate_limit(rate = 10, max_wait = "700ms"))]
    #[takes(cost)]
    async fn waiters_are_served_in_order_so_that_cheap_ones_do_not_starve_a_costly_one(subject: Subject) {
        let waits = join_all([10, 5, 1, 1, 1].map(|cost| timed(spend(&subject, cost)))).await;
        assert_eq!(waits[..4], [0, 500, 600, 700].map(|wait| (Ok(()), ms(wait))));
        assert_eq!((rejection(waits[4].0.clone()).retry_after(), waits[4].1), (Some(ms(800)), ms(0)));
    }

    #[policy(rate_limit(rate = 1, max_wait = "1h"))]
    #[takes(cost)]
    async fn a_waiter_that_is_cancelled_gives_its_turn_to_the_next(subject: Subject) {
        let script = Script::new([(0, Ok(()))]);
        spend(&subject, 1).await.unwrap();
        let (first, second) = (subject.park().await, subject.spawn(&script).await);
        sleep(ms(500)).await;
        first.cancel().await;
        second.await.unwrap().unwrap();
        assert_eq!((script.starts(), subject.bucket().queued), (vec![1000], 0));
    }

    #[policy(rate_limit(rate = 1, max_wait = "1h"), timeout = "100ms")]
    async fn the_wait_for_tokens_is_no_part_of_the_timeout(subject: Subject) {
        let script = Script::new([(90, Ok(()))]);
        assert_eq!(join_all([(); 2].map(|()| subject.play(&script))).await, [Ok(0), Ok(1)]);
    }

    #[policy(rate_limit(rate = 5), bulkhead(concurrency = 1, queue = 1))]
    #[takes(cost)]
    async fn tokens_return_if_the_attempt_never_starts_and_only_then(subject: Subject) {
        let (running, queued) = (subject.park().await, subject.park().await);
        assert_eq!(kind(spend(&subject, 2).await), BulkheadFull);
        assert_eq!(subject.bucket().tokens, 3.0);
        queued.cancel().await;
        running.cancel().await;
        assert_eq!(subject.bucket().tokens, 4.0);
    }

    #[policy(rate_limit(rate = 1, max_wait = "1h"), circuit)]
    #[takes(cost)]
    async fn a_waiter_does_not_start_once_the_circuit_has_opened(subject: Subject) {
        spend(&subject, 1).await.unwrap();
        let waiter = subject.park().await;
        subject.circuit().force_open();
        assert_eq!(kind(waiter.finish(Ok(())).await), CircuitOpen);
        assert_eq!(kind(spend(&subject, 1).await), CircuitOpen);
        assert_eq!(subject.bucket().tokens, 1.0);
    }

    #[policy(rate_limit(rate = 5000))]
    #[takes(cost)]
    async fn settling_an_estimate_returns_the_surplus_or_leaves_a_debt(subject: Subject) {
        let complete = async |used| {
            let body = async move {
                settle_cost(used);
                Outcome::Ok(())
            };
            subject.cost(4000).once(body).await
        };
        complete(900).await.unwrap();
        assert_eq!(subject.bucket().tokens, 4100.0);
        complete(6100).await.unwrap();
        assert_eq!(rejection(spend(&subject, 500).await).retry_after(), Some(ms(500)));
    }

    #[policy(rate_limit(rate = 100))]
    #[takes(cost)]
    async fn settling_reaches_past_a_nested_call_that_has_no_limit(subject: Subject) {
        let inner = Subject::build(|p| p.timeout(HOUR));
        let body = async {
            settle_cost(10);
            Outcome::Ok(())
        };
        subject.cost(50).once(inner.once(body)).await.unwrap();
        assert_eq!(subject.bucket().tokens, 90.0);
    }

    #[policy(rate_limit(rate = 10, max_wait = "1h"))]
    #[takes(cost)]
    async fn settling_afterwards_serves_a_waiter_and_never_passes_the_burst(subject: Subject) {
        let limit = subject.registry.rate_limit(&subject.name).unwrap();
        spend(&subject, 10).await.unwrap();
        let waiter = subject.park().await;
        limit.settle(10, 7);
        let_tasks_run().await;
        assert_eq!((waiter.has_started(), subject.bucket().tokens), (true, 2.0));
        limit.settle(u32::MAX, 0);
        assert_eq!(subject.bucket().tokens, 10.0);
    }

    #[policy(rate_limit(rate = 1), max_keys = 4)]
    #[takes(key)]
    async fn a_throttled_key_outlasts_a_flood_of_others_and_can_be_settled(subject: Subject) {
        keyed(&subject, "greedy", Ok(())).await.unwrap();
        for key in 0..100 {
            let _ = keyed(&subject, &key.to_string(), Ok(())).await;
        }
        assert_eq!((kind(keyed(&subject, "greedy", Ok(())).await), subject.bucket().keys), (RateLimited, 4));
        subject.registry.rate_limit(&subject.name).unwrap().settle_key("greedy", 1, 0);
        assert_eq!(keyed(&subject, "greedy", Ok(())).await, Ok(()));
    }

    #[policy(rate_limit(rate = 100))]
    #[takes(key)]
    async fn a_hint_pauses_that_key_for_all_its_callers(subject: Subject) {
        keyed(&subject, "a", Err(hinted(secs(2)))).await.unwrap_err();
        assert_eq!(rejection(keyed(&subject, "a", Ok(())).await).retry_after(), Some(secs(2)));
        assert_eq!(keyed(&subject, "b", Ok(())).await, Ok(()));
        sleep(secs(2)).await;
        assert_eq!(keyed(&subject, "a", Ok(())).await, Ok(()));
    }

    #[policy(rate_limit(rate = 9), retry(jitter = 0.0))]
    async fn the_retry_that_follows_a_hint_is_not_refused_by_its_own_pause(subject: Subject) {
        let script = Script::new([(0, Err(hinted(secs(2)))), (0, Ok(()))]);
        assert_eq!((subject.play(&script).await, script.starts()), (Ok(1), vec![0, 2000]));
    }

    #[policy(rate_limit(rate = 1, burst = 2, max_wait = "6s"))]
    #[takes(cost)]
    async fn the_wait_behind_a_pause_allows_for_the_tokens_that_the_bucket_cannot_hold(subject: Subject) {
        subject.call(Err(Fault::Judged(Verdict::permanent().retry_after(secs(5))))).await.unwrap_err();
        let waits = join_all([(); 4].map(|()| timed(spend(&subject, 1)))).await;
        assert_eq!(waits[..3], [5, 5, 6].map(|wait| (Ok(()), secs(wait))));
        assert_eq!((rejection(waits[3].0.clone()).retry_after(), waits[3].1), (Some(secs(7)), ms(0)));
    }

    #[policy(rate_limit(rate = 1, max_wait = "2s"))]
    async fn a_waiter_that_a_pause_holds_up_leaves_at_max_wait(subject: Subject) {
        let (running, waiter) = (subject.park().await, subject.park().await);
        running.finish(Err(hinted(secs(5)))).await.unwrap_err();
        let (result, took) = timed(waiter.finish(Ok(()))).await;
        assert_eq!((rejection(result).retry_after(), took, subject.bucket().queued), (Some(secs(3)), secs(2), 0));
    }

    #[policy(rate_limit(rate = 50_000, burst = 500))]
    #[takes(cost)]
    async fn a_high_rate_is_exact_although_most_calls_skip_the_lock(subject: Subject) {
        // These leave part of a ration, which must be neither a bonus later nor a loss.
        assert_eq!(subject.admitted(10).await, 10);
        sleep(HOUR).await;
        assert_eq!(subject.admitted(600).await, 500);
        sleep(ms(2)).await;
        assert_eq!(subject.admitted(10).await, 10);
        assert_eq!((spend(&subject, 90).await, kind(spend(&subject, 1).await)), (Ok(()), RateLimited));
    }

    #[policy(rate_limit(rate = 50_000))]
    async fn a_hint_stops_a_high_rate_at_once(subject: Subject) {
        assert_eq!(subject.admitted(10).await, 10);
        subject.call(Err(hinted(secs(1)))).await.unwrap_err();
        assert_eq!(subject.admitted(10).await, 0);
    }

    #[policy(rate_limit(rate = 1))]
    #[takes(cost)]
    async fn a_flood_is_told_the_real_wait_and_admitted_as_soon_as_there_is_a_token(subject: Subject) {
        assert_eq!(subject.admitted(5).await, 1);
        for left in [700, 400, 100] {
            sleep(ms(300)).await;
            assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(ms(left)));
        }
        sleep(ms(100)).await;
        assert_eq!(subject.admitted(5).await, 1);
        assert_eq!(spend(&subject, 0).await, Ok(()));
        assert_eq!(subject.admitted(5).await, 0);
        subject.registry.rate_limit(&subject.name).unwrap().settle(1, 0);
        assert_eq!(subject.admitted(5).await, 1);
    }
);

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
async fn a_wait_that_would_pass_its_own_or_an_enclosing_deadline_is_not_begun() {
    let subject = Subject::build(|p| p.rate_limit(rate(1).max_wait(HOUR)).deadline(ms(900)));
    spend(&subject, 1).await.unwrap();
    let (result, took) = timed(spend(&subject, 1)).await;
    assert_eq!((kind(result), took), (RateLimited, ms(0)));

    subject.rebuild(|p| p.rate_limit(rate(1).max_wait(HOUR)));
    let (result, took) = timed(Subject::build(|p| p.deadline(ms(900))).policy().run(|| spend(&subject, 1))).await;
    assert_eq!((kind(result), took), (RateLimited, ms(0)));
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
async fn a_pause_lasts_for_the_whole_hint_up_to_five_minutes_whatever_max_delay() {
    let retrying = Subject::build(|p| p.rate_limit(rate(9)).retry(Retry::new().max_delay(secs(3))));
    for subject in [retrying.key("a"), retrying, limited(rate(9))] {
        for (hint, pause) in [(secs(47), secs(47)), (secs(300), secs(300)), (Duration::MAX, secs(300))] {
            assert_eq!(subject.call(Err(hinted(hint))).await, Err(hinted(hint)));
            assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(pause));
            sleep(pause - ms(1)).await;
            assert_eq!(kind(spend(&subject, 1).await), RateLimited);
            sleep(ms(1)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn new_settings_keep_the_balance_and_the_pause() {
    let subject = limited(rate(10));
    spend(&subject, 5).await.unwrap();
    subject.call(Err(hinted(secs(1)))).await.unwrap_err();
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
            (0..4).for_each(|_| subject.registry.rate_limit(&subject.name).unwrap().settle(0, u32::MAX));
            subject.rebuild(|p| p.rate_limit(rate(1).per(Duration::MAX).burst(burst).max_wait(HOUR)));
            assert_eq!(kind(spend(&subject, burst).await), RateLimited);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_on_a_success_pauses_the_limit_too() {
    let subject = limited(rate(100));
    subject
        .policy()
        .run_once(ready(Outcome::Ok(())))
        .classify(|_| Verdict::success().retry_after(secs(2)))
        .await
        .unwrap();
    assert_eq!(rejection(spend(&subject, 1).await).retry_after(), Some(secs(2)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_on_the_real_clock_get_the_burst_and_never_more_than_the_rate_adds() {
    let start = std::time::Instant::now();
    // Not a `Subject`, whose listener would make the threads take turns.
    let policy = Policy::builder("busy").rate_limit(rate(20_000).burst(30_000)).build_in(Registry::new()).unwrap();
    let tasks = (0..4).map(|_| {
        let policy = policy.clone();
        tokio::spawn(async move {
            let outcomes = join_all((0..20_000).map(|_| policy.run(|| ready(Outcome::Ok(()))).cost(1))).await;
            outcomes.iter().filter(|outcome| outcome.is_ok()).count()
        })
    });
    let admitted: usize = join_all(tasks).await.into_iter().map(Result::unwrap).sum();
    let most = 30_000 + (20_000.0 * start.elapsed().as_secs_f64()) as usize;
    assert!((30_000..=most).contains(&admitted), "{admitted} of at most {most}");
}

#[tokio::test(start_paused = true)]
async fn a_function_pays_waits_and_settles_under_its_key() {
    #[resilient(rate_limit(rate = 100, per = "10s", burst = 50, max_wait = "1s"), key = tenant, cost = estimate)]
    async fn complete(tenant: &str, estimate: u32, used: u32) -> Outcome {
        settle_cost(used);
        Ok(())
    }
    let _isolation = isolate();
    assert_eq!(timed(complete("a", 50, 20)).await, (Ok(()), ms(0)));
    assert_eq!(timed(complete("a", 40, 40)).await, (Ok(()), secs(1)));
    assert_eq!(rejection(complete("a", 11, 0).await).retry_after(), Some(ms(1100)));
    assert_eq!(timed(complete("b", 50, 50)).await, (Ok(()), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_function_is_refused_until_a_file_defines_its_rate_limit() {
    #[resilient(rate_limit = "annotated.quota")]
    async fn fetch() -> Outcome {
        Ok(())
    }
    let isolation = isolate();
    assert_eq!(kind(fetch().await), UnknownPolicy);
    apply(isolation.registry(), "rate_limits.'annotated.quota'.rate = 1");
    assert_eq!((fetch().await, rejection(fetch().await).retry_after()), (Ok(()), Some(secs(1))));
}

#[tokio::test(start_paused = true)]
async fn calls_with_no_cost_of_their_own_can_settle_one_too_however_fast_they_come() {
    let subject = limited(rate(100_000));
    for _ in 0..20 {
        let body = async {
            settle_cost(10);
            Outcome::Ok(())
        };
        subject.once(body).await.unwrap();
    }
    assert_eq!(subject.bucket().tokens, 99_800.0);
}
