//! Waiters for tokens or a slot that are not being polled.

mod runtimes;

use std::task::{Context, Waker};

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use tests::{Call, Fault, Outcome, Recorder, Script, Subject, both, let_tasks_run, ms, secs, timed};
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// How long a waiter's turn is kept for it, in milliseconds.
const GRACE: u64 = 10;
/// The milliseconds for which a call holds its slot, and in which a token is made.
const TURN: u64 = 200;
/// A bucket makes up for this many milliseconds of a late start, so that coarse timers do not lower its rate.
const SLACK: u64 = 2;

/// Polls a call once, so that it takes a place in the queue, and then leaves it alone.
fn neglect<T>(mut call: Call<T>) -> Call<T> {
    assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    call
}

/// Calls that each take one [`TURN`] of their subject.
struct Line {
    subject: Subject,
    script: Script,
    tasks: Vec<JoinHandle<Result<usize, Fault>>>,
    neglected: Vec<Call<usize>>,
}

impl Line {
    /// One call that runs, and behind it runs of neglected waiters, with a waiting task after each run but the last.
    async fn new(subject: &Subject, runs: &[usize]) -> Self {
        let (script, mut tasks, mut neglected) = (Script::new([(TURN, Ok(()))]), Vec::new(), Vec::new());
        for run in runs {
            tasks.push(subject.spawn(&script).await);
            neglected.extend((0..*run).map(|_| neglect(subject.play(&script))));
        }
        Self { subject: subject.clone(), script, tasks, neglected }
    }

    /// The milliseconds from each start to the next, once every task has succeeded.
    async fn gaps(&mut self) -> Vec<u64> {
        for task in self.tasks.drain(..) {
            task.await.unwrap().unwrap();
        }
        self.script.starts().windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// Polls the neglected waiters again, all in one instant, and adds as many newcomers.
    fn resume(&mut self) {
        for call in std::mem::take(&mut self.neglected) {
            self.tasks.extend([call, self.subject.play(&self.script)].map(tokio::spawn));
        }
    }
}

async fn tasks_pass_neglected_waiters_and_all_keep_to_the_limit(subject: Subject) {
    let lines: [(&[usize], u64); 7] = [
        (&[0, 0, 1], 0),
        (&[0, 0, 400], 0),
        (&[1, 0, 0], 1),
        (&[0, 1, 0, 0], 1),
        (&[1; 12], 1),
        (&[400, 0, 0], 8),
        (&[150, 0, 150, 1, 150], 7),
    ];
    for (runs, graces) in lines {
        let mut line = Line::new(&subject, runs).await;
        let gaps = line.gaps().await;
        assert_eq!(gaps.len(), runs.len() - 1);
        let allowed = TURN - SLACK..=TURN + graces * GRACE;
        assert!(gaps.iter().all(|gap| allowed.contains(gap)), "{runs:?}: {gaps:?}");
        assert!(gaps.iter().sum::<u64>() >= TURN * gaps.len() as u64, "{runs:?}: {gaps:?}");

        sleep(secs(100)).await;
        line.resume();
        assert_eq!(line.gaps().await, vec![TURN; 2 * runs.iter().sum::<usize>() - 1], "{runs:?}");
        sleep(secs(1)).await;
    }
}

async fn a_waiter_that_was_passed_over_goes_before_those_that_came_after_it(subject: Subject) {
    let order = Recorder::default();
    let call = |name: &'static str| {
        let order = order.clone();
        subject.once(async move {
            order.push(name);
            sleep(ms(TURN)).await;
            Ok(())
        })
    };
    let mut tasks = vec![tokio::spawn(call("first"))];
    let_tasks_run().await;
    let (older, younger) = (neglect(call("older")), neglect(call("younger")));
    tasks.extend(["passes", "waits"].map(call).map(tokio::spawn));
    sleep(ms(TURN + TURN / 2)).await;
    tasks.extend([call("newcomer"), younger, older].map(tokio::spawn));
    assert!(join_all(tasks).await.into_iter().all(|result| result.unwrap().is_ok()));
    assert_eq!(order.take(), ["first", "passes", "older", "younger", "waits", "newcomer"]);
}

/// Runs each case on a queue for a slot and on one for tokens.
macro_rules! on_each_queue {
    ($($case:ident),*) => {$(
        mod $case {
            use tests::{Subject, both};

            both!(
                #[policy(bulkhead(concurrency = 1, queue = 1000, max_wait = "1h"))]
                async fn slot(subject: Subject) {
                    crate::unpolled::$case(subject).await;
                }

                #[policy(rate_limit(rate = 5, burst = 1, max_wait = "1h"))]
                async fn tokens(subject: Subject) {
                    crate::unpolled::$case(subject).await;
                }
            );
        }
    )*};
}

on_each_queue!(
    tasks_pass_neglected_waiters_and_all_keep_to_the_limit,
    a_waiter_that_was_passed_over_goes_before_those_that_came_after_it
);

both!(
    #[policy(rate_limit(rate = 5, burst = 1, max_wait = "1h"))]
    async fn a_busy_reader_of_buffered_calls_holds_up_no_tokens(subject: Subject) {
        let calls = stream::iter([(); 4].map(|()| subject.slow(ms(1), Ok(()))));
        let busy = |result| sleep(secs(20)).map(|()| result);
        let reader = tokio::spawn(calls.buffered(4).then(busy).collect::<Vec<Outcome>>());
        let_tasks_run().await;
        let (result, took) = timed(subject.call(Ok(()))).await;
        assert!(result.is_ok() && took <= ms(TURN + 2 * GRACE), "{result:?} after {took:?}");
        assert_eq!(reader.await.unwrap(), vec![Ok(()); 4]);
    }

    #[policy(rate_limit(rate = 5, burst = 3, max_wait = "1h"))]
    async fn late_waiters_start_no_more_than_the_burst_at_once(subject: Subject) {
        assert_eq!(subject.admitted(2).await, 2);
        let mut line = Line::new(&subject, &[4]).await;
        line.gaps().await;
        sleep(secs(100)).await;
        line.resume();
        assert_eq!(line.gaps().await, [0, 0, TURN, TURN, TURN, TURN, TURN]);
    }

    #[policy(bulkhead(concurrency = 3, max_wait = "1h"))]
    async fn late_waiters_run_no_more_than_the_concurrency_at_once(subject: Subject) {
        let mut line = Line::new(&subject, &[0, 0, 4]).await;
        line.gaps().await;
        sleep(secs(100)).await;
        line.resume();
        assert_eq!((line.gaps().await, subject.load()), (vec![0, 0, TURN, 0, 0, TURN, 0], (0, 0)));
    }

    #[policy(rate_limit(rate = 5, burst = 1, max_wait = "1h"), deadline = "1250ms")]
    async fn no_task_misses_a_deadline_that_it_would_have_met_behind_polled_waiters(subject: Subject) {
        assert_eq!(Line::new(&subject, &[1, 0, 1, 0]).await.gaps().await.len(), 3);
    }

    #[policy(bulkhead(concurrency = 1, queue = 1000, max_wait = "1h"))]
    async fn a_lent_slot_passes_neglected_siblings_whoever_else_waits(subject: Subject) {
        for (strangers, siblings) in [(0, 1), (0, 200), (1, 1), (5, 1), (5, 200)] {
            let inner = subject.clone();
            let family = tokio::spawn(subject.once(async move {
                sleep(ms(1)).await;
                let first = neglect(inner.slow(ms(TURN), Ok(())));
                let late = Vec::from_iter((0..siblings).map(|_| neglect(inner.slow(ms(TURN), Ok(())))));
                let (results, took) = timed(join_all([first, inner.call(Ok(())), inner.call(Ok(()))])).await;
                assert!(took <= ms(TURN + 8 * GRACE), "{strangers} strangers, {siblings} siblings: {took:?}");
                assert_eq!(timed(join_all(late)).await, (vec![Ok(()); siblings], ms(TURN * siblings as u64)));
                results.into_iter().collect()
            }));
            let_tasks_run().await;
            assert_eq!(join_all((0..strangers).map(|_| subject.call(Ok(())))).await, vec![Ok(()); strangers]);
            assert_eq!((family.await.unwrap(), subject.load()), (Ok(()), (0, 0)));
        }
    }
);
