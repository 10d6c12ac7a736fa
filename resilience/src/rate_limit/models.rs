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

fn limiter(burst: u32) -> Arc<Limiter> {
    Arc::new(Limiter::new(&"model".into(), settings(burst), &Arc::default()))
}

fn take(limiter: &Limiter, cost: u32) -> bool {
    matches!(limiter.take(cost, || Time::NEVER, None), Tokens::Taken)
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn queue(limiter: &Limiter, cost: u32) -> (WaiterId, Arc<Woken>) {
    let woken = Arc::<Woken>::default();
    let Tokens::Queued(id, _) = limiter.take(cost, || Time::NEVER, Some(&woken.clone().into())) else {
        panic!("not queued")
    };
    (id, woken)
}

fn was_served(limiter: &Limiter, (id, woken): &(WaiterId, Arc<Woken>)) -> bool {
    woken.0.load(Ordering::SeqCst) && matches!(limiter.collect(*id, Waker::noop()), Progress::Taken)
}

fn spawn<T: Send + 'static>(limiter: &Arc<Limiter>, work: fn(&Limiter) -> T) -> thread::JoinHandle<T> {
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
        assert!(was_served(&limiter, &waiter));
    });
}

#[test]
fn a_waiter_that_leaves_as_it_is_served_loses_no_token() {
    loom::model(|| {
        let limiter = limiter(1);
        assert!(take(&limiter, 1));
        let ((leaver, _), next) = (queue(&limiter, 1), queue(&limiter, 1));
        let refund = spawn(&limiter, |limiter| limiter.settle(1, 0));
        if limiter.leave(leaver, 1).is_ok() {
            limiter.settle(1, 0);
        }
        refund.join().unwrap();
        assert!(was_served(&limiter, &next) && !take(&limiter, 1));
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
