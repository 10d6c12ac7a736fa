//! Many patient calls in an outage, and after it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use resilience::{Circuit, CircuitState, Event};
use tests::{Call, Load, OnDrop, Subject, TRANSIENT, both, let_tasks_run, ms, secs, timed};
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Fails,
    Hangs,
}

/// It is in trouble from its first second until `back_at`.
struct Mail {
    began: Instant,
    back_at: Duration,
    trouble: Trouble,
    running: AtomicUsize,
    /// Each request's time, and how many were running with it.
    requests: Mutex<Vec<(Duration, usize)>>,
}

impl Mail {
    fn new(trouble: Trouble, back_at: Duration) -> Arc<Self> {
        let (running, requests) = Default::default();
        Arc::new(Self { began: Instant::now(), back_at, trouble, running, requests })
    }

    fn deliver(self: &Arc<Self>, subject: &Subject) -> Call {
        let mail = self.clone();
        subject.run(move || {
            let (mail, at) = (mail.clone(), mail.began.elapsed());
            async move {
                mail.requests.lock().unwrap().push((at, mail.running.fetch_add(1, SeqCst) + 1));
                let _done = OnDrop(|| _ = mail.running.fetch_sub(1, SeqCst));
                sleep(ms(20)).await;
                match mail.trouble {
                    _ if !(secs(1)..mail.back_at).contains(&at) => Ok(()),
                    Trouble::Fails => Err(TRANSIENT),
                    Trouble::Hangs => std::future::pending().await,
                }
            }
        })
    }

    fn requests_in(&self, span: std::ops::Range<Duration>) -> usize {
        self.requests.lock().unwrap().iter().filter(|(at, _)| span.contains(at)).count()
    }

    fn most_at_once(&self) -> usize {
        self.requests.lock().unwrap().iter().map(|(_, running)| *running).max().unwrap()
    }
}

/// When the circuit first opens.
fn opening(subject: &Subject) -> impl Fn() -> Duration + use<> {
    let (began, opened) = (Instant::now(), Arc::new(std::sync::OnceLock::new()));
    let listener = opened.clone();
    subject.registry.on_event(move |event| {
        if matches!(event, Event::StateChanged { to: CircuitState::Open, .. }) {
            listener.get_or_init(|| began.elapsed());
        }
    });
    move || *opened.get().unwrap()
}

both! {
    #[policy(circuit, retry(max = "forever"), bulkhead(concurrency = 16), patience = "forever")]
    async fn ten_thousand_jobs_ride_out_ten_minutes_with_few_probes_and_no_stampede(subject: Subject) {
        let (mail, opened) = (Mail::new(Trouble::Fails, secs(601)), opening(&subject));
        let (losses, took) = timed(Load::batch(10_000).losses(|_| mail.deliver(&subject))).await;
        assert_eq!((losses, mail.most_at_once()), (vec![], 16));
        let probes = mail.requests_in(opened() + ms(1)..secs(601));
        assert!((1..40).contains(&probes), "{probes}");
        // A break, and the 12 s of work.
        assert!(took < secs(601 + 30 + 13), "{took:?}");
        assert_eq!((subject.counts().rejected, subject.counts().patient_waiters), (0, 0));
    }

    #[policy(circuit, retry(max = "forever"), patience = "forever")]
    async fn sixteen_workers_lose_no_job(subject: Subject) {
        let mail = Mail::new(Trouble::Fails, secs(6));
        let results = stream::iter(0..10_000).map(|_| mail.deliver(&subject)).buffer_unordered(16);
        let (lost, took) = timed(results.filter(|result| std::future::ready(result.is_err())).count()).await;
        assert_eq!(lost, 0);
        assert!(took < secs(13 + 5 + 10), "{took:?}");
    }

    #[policy(circuit, retry(max = "forever"), bulkhead(concurrency = 16), patience = "forever")]
    async fn jobs_get_past_requests_that_hang_for_good_with_no_timeout_set(subject: Subject) {
        let mail = Mail::new(Trouble::Hangs, secs(5));
        (0..2_000).for_each(|_| drop(tokio::spawn(mail.deliver(&subject))));
        sleep(secs(90)).await;
        // An attempt whose slot nobody needed is left to run.
        let (counts, hung) = (subject.counts(), subject.load().0);
        assert_eq!((counts.succeeded + hung, counts.rejected, counts.patient_waiters), (2_000, 0, 0));
        assert!(hung < 16 && mail.most_at_once() == 16, "{hung}");
    }

    #[policy(circuit, bulkhead(concurrency = 2), patience = "forever")]
    async fn a_backlog_behind_hung_attempts_that_may_not_be_cut_shows_as_stuck(subject: Subject) {
        (0..10).for_each(|_| drop(tokio::spawn(subject.hang())));
        sleep(secs(29)).await;
        assert!(!subject.slots().stuck);
        sleep(secs(5)).await;
        assert!(subject.slots().stuck);
    }

    #[policy(circuit, retry(max = "forever"), rate_limit(rate = 200, burst = 10), patience = "forever")]
    async fn the_rate_limit_holds_when_the_server_is_back(subject: Subject) {
        let mail = Mail::new(Trouble::Fails, secs(60));
        assert_eq!(Load::batch(3_000).losses(|_| mail.deliver(&subject)).await, []);
        let busiest = (0..120).map(|second| mail.requests_in(secs(second)..secs(second + 1))).max().unwrap();
        assert!((200..=210).contains(&busiest), "{busiest}");
    }

    #[policy(circuit, patience = "forever")]
    async fn waiters_go_in_batches_that_double_with_the_answers(subject: Subject) {
        let mail = Mail::new(Trouble::Fails, secs(0));
        mail.deliver(&subject).await.unwrap();
        subject.circuit().force_open_for(ms(80), "");
        assert_eq!(Load::batch(255).losses(|_| mail.deliver(&subject)).await, []);
        let batches = Vec::from_iter((0..8).map(|round| mail.requests_in(ms(100 + 20 * round)..ms(120 + 20 * round))));
        assert_eq!(batches, [1, 2, 4, 8, 16, 32, 64, 128]);
    }

    #[policy(circuit(stall_after = false), patience = "forever")]
    async fn a_waiter_that_hangs_holds_up_the_next_for_a_second(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open_for(secs(1), "");
        let _hung = tokio::spawn(subject.hang());
        let_tasks_run().await;
        assert_eq!(timed(subject.call(Ok(()))).await, (Ok(()), secs(2)));
    }

    #[policy(circuit, patience = "forever")]
    async fn a_waiter_that_is_not_polled_holds_up_no_other(subject: Subject) {
        subject.call(Ok(())).await.unwrap();
        subject.circuit().force_open_for(secs(1), "");
        let mut unpolled = subject.call(Ok(()));
        assert!(futures_util::poll!(&mut unpolled).is_pending());
        let (result, waited) = timed(subject.call(Ok(()))).await;
        assert!(result.is_ok() && waited < ms(1_050), "{waited:?}");
        assert_eq!(unpolled.await, Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_thousand_waiters_are_each_polled_a_few_times_however_long_the_outage() {
    let subject = Subject::build(|policy| policy.circuit(Circuit::new()).patience(Duration::MAX));
    subject.circuit().force_open_for(secs(86_400), "");
    let polls = Arc::new(AtomicUsize::new(0));
    let counted = |_| -> Call {
        let (mut call, polls) = (subject.call(Ok(())), polls.clone());
        Box::pin(std::future::poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            call.as_mut().poll(cx)
        }))
    };
    assert_eq!(Load::batch(100_000).losses(counted).await, []);
    assert!(polls.load(SeqCst) <= 300_000, "{polls:?}");
}
