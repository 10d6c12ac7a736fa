//! Loom runs each of these races of the real rate limit in every order.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;

use loom::thread;

use super::*;
use crate::options::Group;

/// So long that the real time which a model takes adds no token.
const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn settings(burst: u32) -> Arc<RateLimitSettings> {
    let mut options = Options::default();
    options.fill(Group::RateLimit, &Options::default());
    let defaults = RateLimitSettings::read(&options);
    Arc::new(RateLimitSettings { rate: Some(1), burst: Some(burst), per: YEAR, max_wait: 10 * YEAR, ..defaults })
}

fn limiter(burst: u32) -> Arc<RateLimiter> {
    Arc::new(RateLimiter::new(&"model".into(), settings(burst), &Arc::default()))
}

fn take(limiter: &RateLimiter, cost: u32) -> bool {
    limiter.take_batched(cost) || matches!(limiter.take(cost, Default::default(), || None, None), Tokens::Taken)
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn queue(limiter: &RateLimiter, cost: u32) -> (WaiterId, Arc<Woken>) {
    let woken = Arc::<Woken>::default();
    let Tokens::Queued { id, .. } = limiter.take(cost, Default::default(), || None, Some(&woken.clone().into())) else {
        panic!("not queued")
    };
    (id, woken)
}

fn was_served(limiter: &RateLimiter, (id, woken): &(WaiterId, Arc<Woken>), cost: u32) -> bool {
    woken.0.load(Ordering::SeqCst) && matches!(limiter.collect(*id, cost, Waker::noop()), Progress::Taken)
}

fn spawn<T: Send + 'static>(limiter: &Arc<RateLimiter>, work: fn(&RateLimiter) -> T) -> thread::JoinHandle<T> {
    let limiter = limiter.clone();
    thread::spawn(move || work(&limiter))
}

#[test]
fn of_two_callers_one_gets_the_last_token() {
    loom::model(|| {
        let limiter = limiter(1);
        let other = spawn(&limiter, |limiter| take(limiter, 1));
        assert_ne!(take(&limiter, 1), other.join().unwrap());
    });
}

#[test]
fn a_newcomer_never_gets_a_refunded_token_that_a_waiter_is_saving_up() {
    loom::model(|| {
        let limiter = limiter(2);
        assert!(take(&limiter, 2));
        let waiter = queue(&limiter, 2);
        let refunds = spawn(&limiter, |limiter| (0..2).for_each(|_| limiter.settle(1, 0)));
        assert!(!take(&limiter, 1));
        refunds.join().unwrap();
        assert!(was_served(&limiter, &waiter, 2));
    });
}

#[test]
fn a_waiter_that_leaves_as_it_is_served_loses_no_token() {
    loom::model(|| {
        let limiter = limiter(1);
        assert!(take(&limiter, 1));
        let ((leaver, _), next) = (queue(&limiter, 1), queue(&limiter, 1));
        let refund = spawn(&limiter, |limiter| limiter.settle(1, 0));
        limiter.leave(leaver, 1);
        refund.join().unwrap();
        assert!(was_served(&limiter, &next, 1) && !take(&limiter, 1));
    });
}

#[test]
fn a_token_that_is_refunded_as_a_higher_call_comes_to_a_full_queue_goes_to_that_call() {
    loom::model(|| {
        let settings = Arc::new(RateLimitSettings { max_wait: YEAR, ..(*settings(1)).clone() });
        let limiter = Arc::new(RateLimiter::new(&"model".into(), settings, &Arc::default()));
        assert!(take(&limiter, 1));
        let ((lower, lower_woken), woken) = (queue(&limiter, 1), Arc::<Woken>::default());
        let refund = spawn(&limiter, |limiter| limiter.settle(1, 0));
        let high = Standing { priority: Priority::High, patience: None };
        let Tokens::Queued { id, .. } = limiter.take(1, high, || None, Some(&woken.clone().into())) else {
            panic!("not queued")
        };
        refund.join().unwrap();
        assert!(lower_woken.0.load(Ordering::SeqCst));
        assert!(!matches!(limiter.collect(lower, 1, Waker::noop()), Progress::Taken));
        assert!(was_served(&limiter, &(id, woken), 1) && !take(&limiter, 1));
    });
}

#[test]
fn a_reload_that_races_with_a_caller_makes_no_tokens() {
    loom::model(|| {
        let limiter = limiter(1);
        let caller = spawn(&limiter, |limiter| take(limiter, 1));
        limiter.configure(&settings(5), &mut Deferred::default());
        assert!(caller.join().unwrap() && !take(&limiter, 1));
    });
}

/// One of `instances` that share a quota.
fn shared(burst: u32, instances: u32) -> Arc<RateLimiter> {
    let limiter = limiter(burst);
    limiter.configure(&shared_settings(burst), &mut Deferred::default());
    limiter.share_among(instances);
    limiter
}

fn shared_settings(burst: u32) -> Arc<RateLimitSettings> {
    Arc::new(RateLimitSettings { shared: true, ..(*settings(burst)).clone() })
}

#[test]
fn a_large_cost_is_still_recent_after_small_ones_that_race_with_the_fleets_questions() {
    loom::model(|| {
        let limiter = shared(100, 1);
        assert!(take(&limiter, 50));
        let fleet = spawn(&limiter, |limiter| limiter.usage().unwrap().spent);
        assert!(take(&limiter, 1));
        let (told, usage) = (fleet.join().unwrap(), limiter.usage().unwrap());
        assert_eq!((told + usage.spent, usage.unit), (51, 50));
    });
}

#[test]
fn a_caller_that_races_with_a_pause_asks_the_fleet_for_no_tokens_that_are_in_quota() {
    loom::model(|| {
        let limiter = shared(1, 1);
        let server = spawn(&limiter, |limiter| limiter.pause(YEAR));
        let taken = take(&limiter, 1);
        server.join().unwrap();
        let usage = limiter.usage().unwrap();
        assert_eq!((usage.spent, usage.refused), (taken.into(), 0));
    });
}

#[test]
fn a_reload_that_keeps_the_quota_loses_none_of_a_top_up_that_races_with_it() {
    loom::model(|| {
        let limiter = shared(100, 4);
        let fleet = spawn(&limiter, |limiter| {
            let (pause, next, lapses) = (Duration::ZERO, Time::MAX, Time::MAX);
            limiter.top_up(local_quota::TopUp {
                tokens: 50.0,
                keep: 100.0,
                share: 0.25,
                pace: 1.0,
                capacity: 0.0,
                pause,
                next,
                lapses,
            });
        });
        limiter.configure(&shared_settings(100), &mut Deferred::default());
        fleet.join().unwrap();
        assert!(take(&limiter, 25 + 50) && !take(&limiter, 1));
    });
}

/// Runs a model on a clock that stands still.
fn paused(model: impl Fn() + Send + Sync + 'static) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _clock = runtime.enter();
    loom::model(model);
}

/// Runs a model of a limit whose last 2 tokens are out as a batch.
fn batched(model: fn(Arc<RateLimiter>)) {
    paused(move || {
        let fast = RateLimitSettings { rate: Some(10), per: Duration::from_millis(1), ..(*settings(4)).clone() };
        let limiter = Arc::new(RateLimiter::create(Arc::new(fast)));
        assert!(take(&limiter, 1) && take(&limiter, 1) && limiter.locked.lock().batched == 2);
        model(limiter);
    });
}

#[test]
fn a_batched_token_goes_to_one_of_a_caller_with_the_lock_and_one_without() {
    batched(|limiter| {
        let small = spawn(&limiter, |limiter| take(limiter, 1));
        let large = matches!(limiter.take(2, Default::default(), || None, None), Tokens::Taken);
        assert_ne!(small.join().unwrap(), large);
        assert_eq!(limiter.status().unwrap().tokens, if large { 0.0 } else { 1.0 });
    });
}

#[test]
fn a_reader_that_ends_a_batch_costs_its_callers_no_token() {
    batched(|limiter| {
        let callers = [(); 2].map(|()| spawn(&limiter, |limiter| take(limiter, 1)));
        limiter.status();
        assert_eq!(callers.map(|caller| caller.join().unwrap()), [true, true]);
        assert!(!take(&limiter, 1));
    });
}

#[test]
fn a_batched_token_is_taken_while_another_thread_holds_the_lock() {
    batched(|limiter| {
        let _locked = limiter.locked.lock();
        // Loom fails the model if this would wait for ever.
        assert!(spawn(&limiter, |limiter| take(limiter, 1)).join().unwrap());
    });
}

#[test]
fn a_refusal_that_races_with_a_refund_leaves_the_bucket_not_marked_empty() {
    paused(|| {
        let impatient = RateLimitSettings { max_wait: Duration::ZERO, ..(*settings(1)).clone() };
        let limiter = Arc::new(RateLimiter::create(Arc::new(impatient)));
        assert!(take(&limiter, 1) && !take(&limiter, 1) && !limiter.empty_until.get().is_empty());
        let refund = spawn(&limiter, |limiter| limiter.settle(1, 0));
        let racer = take(&limiter, 1);
        refund.join().unwrap();
        assert_ne!(racer, take(&limiter, 1));
    });
}
